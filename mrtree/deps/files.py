"""Hashes of the files that a job depends on, and a check that none changes during a run."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from xxhash import xxh3_128

_CLOCK_TICK = 0.02  # seconds; file times move in steps no longer than this
_STORE_MARKER = "mrtree.lock"


def file_digest(path: str) -> bytes:
    """Return the hash of a file's bytes."""
    hasher = xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 17):
            hasher.update(block)
    return hasher.digest()


def files_in(path: str, entered: set[tuple[int, int]] | None = None) -> Iterator[str]:
    """Yield the file `path`, or the files below the folder `path` in sorted order, following links."""
    if not os.path.isdir(path):
        yield from filter(os.path.isfile, [path])
        return
    entered, status = entered or set(), os.stat(path)
    if (status.st_dev, status.st_ino) not in entered:
        entered.add((status.st_dev, status.st_ino))
        names = sorted(os.listdir(path))
        for name in () if _STORE_MARKER in names else names:  # a job's store changes with every run
            if name != "__pycache__":
                yield from files_in(os.path.join(path, name), entered)


def contents(path: str) -> list[tuple[str, bytes]]:
    """Return the name below `path` and the hash of each file in it."""
    return [(file[len(path) :], file_digest(file)) for file in files_in(path)]


def stamps(paths: Iterable[str]) -> list[tuple[str, int, int, int, int, int]]:
    """Return the name, device, inode, size, mtime and ctime of each file at or below `paths`."""
    found = []
    for path in paths:
        with suppress(OSError):  # what has vanished is missing from the list, which is a change too
            for file in files_in(path):
                it = os.stat(file)
                found.append((file, it.st_dev, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns))
    return found


class FileWatch:
    """Notices a change to the files of some dependencies. Make it before their digests are taken."""

    def __init__(self) -> None:
        self._watched: dict[str, tuple[tuple[str, ...], list[tuple[str, int, int, int, int, int]]]] = {}

    def add(self, label: str, paths: tuple[str, ...]) -> None:
        self._watched[label] = paths, (found := stamps(paths))
        # A second edit within the same tick of the clock would leave the same times.
        newest = max((stamp[-1] for stamp in found), default=0)
        time.sleep(min(_CLOCK_TICK, max(0.0, newest / 1e9 + _CLOCK_TICK - time.time())))

    def changed(self) -> str | None:
        """Return the label of a dependency whose files are not as they were, if there is one."""
        return next((label for label, (paths, then) in self._watched.items() if stamps(paths) != then), None)
