"""An input's bytes as they were when it was listed: as a file object, or as a stream of blocks."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from typing import Any

from mrtree.errors import CallError
from mrtree.sources.compression import BLOCK, compression, decompress
from mrtree.sources.stamps import CHANGED, Stamp, verify


class _Listed(io.RawIOBase):
    """A file that ends at its listed size, however it has grown since."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file = file
        self._size = size
        self.name = file.name

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._size - self._file.tell())])

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            return self._file.seek(self._size + offset)
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        return self._file.fileno()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()


class _Joined(io.RawIOBase):
    """Blocks, read as one file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        length = min(len(buffer), len(rest))
        buffer[:length], self._rest = rest[:length], rest[length:]
        return length

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._blocks = iter(())
        super().close()


def open_listed(name: str, location: str, size: int) -> io.BufferedReader:
    """The first `size` bytes of a file, decompressed."""
    kind = compression(name, location)
    file: io.BufferedReader = io.BufferedReader(_Listed(io.FileIO(location), size))
    return io.BufferedReader(_Joined(decompress(file, kind))) if kind else file


def span(fd: int, start: int, stop: int) -> Iterator[bytes]:
    while start < stop:
        if not (block := os.pread(fd, min(BLOCK, stop - start), start)):
            raise CallError(CHANGED)
        start += len(block)
        yield block


def content(name: str, location: str, stamp: Stamp) -> Iterator[bytes]:
    """A whole input, decompressed. After its last block, raises if the file was rewritten meanwhile."""
    with io.FileIO(location) as file:
        fd = file.fileno()
        try:
            if kind := compression(name, location):
                listed = _Listed(io.FileIO(fd, closefd=False), stamp[0])
                yield from decompress(io.BufferedReader(listed), kind)
            else:
                yield from span(fd, 0, stamp[0])
        except CallError:
            verify(fd, stamp)  # an archive that is being replaced is not a damaged one
            raise
        verify(fd, stamp)


def undecodable(encoding: str | None, where: str = "") -> str:
    return f"not {encoding or 'UTF-8'}{where}; pass --encoding"
