"""Makes text safe to show, and formats and parses sizes, times and rates."""

import os
import re
from typing import NamedTuple

from mrtree.errors import UsageError

# Control characters, line and paragraph separators, bidirectional overrides, and the lone surrogates
# that stand for bytes of a file name that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()


def printable(text: str) -> str:
    """Return `text` as one line with its control characters escaped, so that a terminal only shows it."""
    return _UNSAFE.sub(_escape, text)


def printable_lines(text: str) -> str:
    """Return `text` with its control characters escaped, except for line breaks."""
    return "\n".join(printable(line.expandtabs()) for line in text.replace("\r\n", "\n").split("\n"))


def shorten(text: str, limit: int) -> str:
    """Return `text` with its middle replaced by an ellipsis if it is longer than `limit`."""
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 2
    return f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"


def span(first: str, last: str) -> str:
    """Return a range of names such as `docs/a.txt … z.txt`, in which shared folders appear only once."""
    rest = last.removeprefix(shared_folder(first, last))
    return printable(first if first == last else f"{first} … {rest}")


def shared_folder(first: str, last: str) -> str:
    """Return the folder that both names start with, including its last slash."""
    return first[: os.path.commonprefix([first, last]).rfind("/") + 1]  # noqa: RUF071


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 file` or `2,000 files`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    """Return a number of bytes in a form such as `1.5 MB`."""
    for unit in ("B", "KB", "MB", "GB"):
        if number < 1024:
            return f"{number:.1f} {unit}" if number < 10 and unit != "B" else f"{number:.0f} {unit}"
        number /= 1024
    return f"{number:.1f} TB"


def duration(seconds: float) -> str:
    """Return a time in a form such as `0.4s`, `2m05s` or `1h30m`."""
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"


def brief_repr(value: object) -> str:
    """Return a value's `repr`, shortened to fit in a message."""
    return shorten(repr(value), 200)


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
    """Return the bytes in a size such as `65536`, `64K`, `400M` or `2G`."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])i?)?b?\s*", str(value).lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size < 1:
        raise UsageError(f"{option} must be a size such as 65536, 64K, 400M or 2G, not {value!r}")
    return size


def parse_duration(value: float | str, option: str) -> float:
    """Return the seconds in a time such as `30`, `90s`, `5m`, `12h` or `30d`."""
    match = re.fullmatch(_NUMBER + r"([a-z]*)\s*", str(value).lower())
    if not match or (match[2] or "s") not in _SECONDS:
        raise UsageError(f"{option} must be a time such as 30s, 5m, 12h or 30d, not {value!r}")
    return float(match[1]) * _SECONDS[match[2] or "s"]


def parse_rate(value: float | str) -> float:
    """Return the calls a second in a rate such as `10/s`, `600/min` or `5/10s`."""
    match = re.fullmatch(rf"{_NUMBER}(?:/(?:{_NUMBER})?\s*([a-z]+)\s*)?", str(value).lower())
    if not match or (match[3] or "s") not in _SECONDS or not float(match[1]) or not float(match[2] or 1):
        raise UsageError(f"rate must be like 10/s, 600/min or 1000/h, not {value!r}")
    return float(match[1]) / (float(match[2] or 1) * _SECONDS[match[3] or "s"])


class Tolerance(NamedTuple):
    """How many calls may fail in a stage that is still complete."""

    calls: int = 0
    percent: float = 0.0

    def allowed(self, total: int) -> int:
        """Return how many of `total` calls may fail."""
        return self.calls + int(round(total * self.percent / 100, 6))


def parse_tolerance(value: int | str) -> Tolerance:
    """Parse a count such as `10`, or a share such as `0.5%`."""
    if match := re.fullmatch(r"\s*(\d+)\s*", str(value)):
        return Tolerance(calls=int(match[1]))
    if (match := re.fullmatch(_NUMBER + r"%\s*", str(value))) and float(match[1]) <= 100:
        return Tolerance(percent=float(match[1]))
    raise UsageError(f"tolerate must be a count such as 10 or a share such as 0.5%, not {value!r}")
