"""Sizes, durations, rates and tolerances as people write them."""

import re
from typing import NamedTuple

from mrtree.errors import UsageError

_NUMBER = r"\s*(\d+(?:\.\d*)?|\.\d+)\s*"
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec second seconds",
        60: "m min minute minutes",
        3600: "h hr hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}


def parse_size(value: int | str, option: str) -> int:
    """Bytes, from `65536`, `64K`, `400M` or `2G`."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])i?)?b?\s*", str(value).lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size < 1:
        raise UsageError(f"{option} must be a size such as 65536, 64K, 400M or 2G, not {value!r}")
    return size


def parse_duration(value: float | str, option: str) -> float:
    """Seconds, from `30`, `90s`, `5m`, `12h` or `30d`."""
    match = re.fullmatch(_NUMBER + r"([a-z]*)\s*", str(value).lower())
    if not match or (match[2] or "s") not in _SECONDS:
        raise UsageError(f"{option} must be a time such as 30s, 5m, 12h or 30d, not {value!r}")
    return float(match[1]) * _SECONDS[match[2] or "s"]


def parse_rate(value: float | str) -> float:
    """Calls per second, from `10/s`, `600/min` or `5/10s`."""
    match = re.fullmatch(rf"{_NUMBER}(?:/(?:{_NUMBER})?\s*([a-z]+)\s*)?", str(value).lower())
    if not match or (match[3] or "s") not in _SECONDS or not float(match[1]) or not float(match[2] or 1):
        raise UsageError(f"rate must be like 10/s, 600/min or 1000/h, not {value!r}")
    return float(match[1]) / (float(match[2] or 1) * _SECONDS[match[3] or "s"])


class Tolerance(NamedTuple):
    """How many calls may fail in a stage that is still complete."""

    calls: int = 0
    percent: float = 0.0

    def allowed(self, total: int) -> int:
        return self.calls + int(round(total * self.percent / 100, 6))


def parse_tolerance(value: int | str) -> Tolerance:
    if match := re.fullmatch(r"\s*(\d+)\s*", str(value)):
        return Tolerance(calls=int(match[1]))
    if (match := re.fullmatch(_NUMBER + r"%\s*", str(value))) and float(match[1]) <= 100:
        return Tolerance(percent=float(match[1]))
    raise UsageError(f"tolerate must be a count such as 10 or a share such as 0.5%, not {value!r}")
