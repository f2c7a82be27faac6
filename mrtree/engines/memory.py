"""Measures a worker's memory for --memory. Mapped files, such as the store and `shared`, do not count."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil


def uses_more_than(limit: int, pid: int) -> bool:
    """Whether a process and its descendants hold more than `limit` bytes, with shared pages counted once.

    The exact measure is slow, so it is taken only when a quick upper bound is past the limit. It is taken
    twice, since a fork in the middle of it counts some pages again.
    """
    return all(_total(pid, measure) > limit for measure in (_resident, _proportional, _proportional))


def _total(pid: int, measure: Callable[[Any], int]) -> int:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in root, *root.children(recursive=True):
            with suppress(psutil.Error):
                total += measure(process)
    return total


def _resident(process: Any) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _proportional(process: Any) -> int:
    """Return a process's anonymous memory, where a page that n processes share counts as 1/n."""
    try:
        return sum(min(area.pss, area.anonymous) for area in process.memory_maps(grouped=False))
    except psutil.AccessDenied:
        return _resident(process)
