"""How many cores this process may use."""

import math
import os
from contextlib import suppress


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *_quotas()]))


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""


def _quotas(mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> list[int]:
    """Return the CPU quotas of this process's cgroup and of those above it, in versions 1 and 2."""
    limits = []
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        parts = path.rstrip("/").split("/")
        for group in ("/".join(parts[: depth + 1]) for depth in range(len(parts))):
            if not controllers:
                limits.append(_read(f"{mount}{group}/cpu.max").split())
            elif "cpu" in controllers.split(","):
                limits.append(
                    [_read(f"{mount}/cpu{group}/cpu.cfs_{it}_us").strip() for it in ("quota", "period")]
                )
    return [math.ceil(int(it[0]) / int(it[1])) for it in limits if len(it) == 2 and all(map(str.isdigit, it))]
