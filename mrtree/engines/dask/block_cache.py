"""Keeps on a host's own disk the blocks that its workers made, and `shared` files.

A merge reads a block here, or from the host that made it. Only if that fails does it ask the store.
"""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_CHUNK = 8 << 20
_MOST_BYTES = 4 << 30


class FileChunk(NamedTuple):
    """A part of a `shared` file that is being sent to or from a host."""

    name: str
    offset: int
    data: bytes

    def write_in(self, folder: str) -> None:
        with open(f"{folder}/{self.name}", "r+b" if self.offset else "wb") as file:
            file.seek(self.offset)
            file.write(self.data)


def chunks_of(path: str) -> Iterator[FileChunk]:
    with open(path, "rb") as file:
        while data := file.read(_CHUNK):
            yield FileChunk(os.path.basename(path), file.tell() - len(data), data)


class BlockCache:
    """A disk cache of blocks that evicts the oldest. Failed writes are ignored."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        self._used = 0

    def _path(self, address: bytes) -> str:
        return f"{self._folder}/{address.hex()}"

    def put(self, address: bytes, data: bytes) -> None:
        if address in self._sizes:
            return
        with suppress(OSError):
            with open(self._path(address), "wb") as file:
                file.write(data)
            self._sizes[address] = len(data)
            self._used += len(data)
            while self._used > _MOST_BYTES:
                oldest, size = self._sizes.popitem(last=False)
                self._used -= size
                os.unlink(self._path(oldest))

    def get(self, address: bytes) -> bytes | None:
        if address in self._sizes:
            with suppress(OSError), open(self._path(address), "rb") as file:
                return file.read()
        return None
