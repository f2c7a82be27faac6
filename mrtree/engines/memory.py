"""A worker's memory, for --memory. Mapped files do not count: the store and `shared` are such."""

from contextlib import suppress

import psutil


def anonymous_memory(pid: int) -> int:
    """Of a process and all its descendants."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in root, *root.children(recursive=True):
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
    return total
