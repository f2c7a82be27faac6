"""What is kept during a run, so that a compressed or remote input is inflated or downloaded only once.

Splitting such an input stores its ranges as files in a folder that all of a machine's workers share.
Nothing depends on them: a range that is not there is read from the input again.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from mrtree.errors import CallError

if TYPE_CHECKING:
    from mrtree.sources.inputs import Input

BUDGET = 2 << 30  # bytes of ranges in one folder
_SPARE_DISK = 1 << 30  # the store needs room too
_UNIT = 64 * 1024  # the budget is counted in these

T = TypeVar("T")


class Scratch:
    """One worker's handle on the scratch folder, with the little that it keeps in memory between reads."""

    def __init__(self, folder: str | None = None, budget: int = BUDGET) -> None:
        self._folder = folder and os.path.join(folder, "ranges")
        self._budget = budget
        self._inflater: _Inflater | None = None
        self._latest: dict[str, tuple[Hashable, Any]] = {}

    def close(self) -> None:
        """Release what this worker holds. Whoever made the folder removes it."""
        self._inflater = None
        self._latest.clear()

    def latest(self, slot: str, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gives, unless the last call for this slot had the same key."""
        if slot not in self._latest or self._latest[slot][0] != key:
            self._latest.pop(slot, None)  # so that the old and the new are never both in memory
            self._latest[slot] = key, make()
        value: T = self._latest[slot][1]
        return value

    def keep(self, digest: bytes, pieces: Sequence[bytes]) -> None:
        """Store a range, if the budget and the disk have room for it."""
        if not self._folder or os.path.exists(path := os.path.join(self._folder, digest.hex())):
            return
        unfinished = f"{path}.{os.getpid()}"
        try:
            os.makedirs(self._folder, exist_ok=True)
            if self._reserve(self._folder, sum(map(len, pieces))):
                with open(unfinished, "wb") as file:
                    file.writelines(pieces)
                os.replace(unfinished, path)
        except OSError:
            with suppress(OSError):
                os.unlink(unfinished)

    def _reserve(self, folder: str, size: int) -> bool:
        disk = os.statvfs(folder)
        if disk.f_bavail * disk.f_frsize < size + _SPARE_DISK:
            return False
        # This file has one byte for each unit in use. Appending is atomic, so the workers need no lock.
        with open(os.path.join(folder, "used"), "ab", buffering=0) as used:
            units, most = -(-size // _UNIT), self._budget // _UNIT
            if used.tell() + units > most:
                return False
            used.write(bytes(units))
            return used.tell() <= most

    def kept(self, digest: bytes) -> bytes | None:
        """Return a stored range, or None."""
        if self._folder:
            with suppress(OSError), open(os.path.join(self._folder, digest.hex()), "rb") as file:
                return file.read()
        return None

    def inflate(self, input: Input, start: int, stop: int) -> Iterator[bytes]:
        """Yield a range of a compressed input, going on from the last one if that lay before it."""
        inflater, self._inflater = self._inflater, None  # one that raises is not used again
        key = input.name, input.stamp[:5]
        if not inflater or inflater.key != key or inflater.position > start:
            inflater = _Inflater(key, input.content())
        while inflater.position < start:
            inflater.take(start - inflater.position)
        while inflater.position < stop:
            yield inflater.take(stop - inflater.position)
        self._inflater = inflater


class _Inflater:
    """The decompressed bytes of one input, which can only be read forwards."""

    def __init__(self, key: Hashable, blocks: Iterator[bytes]) -> None:
        self.key, self.position = key, 0
        self._blocks, self._rest = blocks, b""

    def take(self, most: int) -> bytes:
        if not (block := self._rest or next(self._blocks, b"")):
            raise CallError("changed during the run")
        block, self._rest = block[:most], block[most:]
        self.position += len(block)
        return block
