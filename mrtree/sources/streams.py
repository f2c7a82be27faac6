"""File objects over an input's bytes, and the checks that come before bytes are read as text."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from typing import Any

from mrtree.errors import CallError
from mrtree.sources.local import LocalReader
from mrtree.sources.source import Reader

HEAD = 512  # this many first bytes are enough to recognise any compression or archive

# An old tar has no magic, but the last byte of its name field is zero. Its checksum then decides.
ARCHIVE = rb"(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<tar>[^\0](?:.{98}\0|.{256}ustar(?:\0|  \0)))"
UNSUPPORTED = rb"(?P<lz4>\x04\x22\x4d\x18)|(?P<Z>\x1f\x9d)|(?P<_7z>7z\xbc\xaf\x27\x1c)|(?P<rar>Rar!\x1a\x07)"

_CONTAINER = re.compile(ARCHIVE + b"|" + UNSUPPORTED, re.DOTALL)


class Window(io.RawIOBase):
    """A seekable file over a `Reader`, from `start` to `stop`. Its positions are those of the input."""

    def __init__(self, reader: Reader, start: int = 0, stop: int | None = None) -> None:
        self.reader = reader
        self._position = start
        self._stop = reader.stamp[0] if stop is None else min(stop, reader.stamp[0])

    def read(self, size: int | None = -1) -> bytes:
        length = self._stop - self._position
        if size is not None and size >= 0:
            length = min(length, size)
        if length <= 0:
            return b""
        data = self.reader.read_at(self._position, length)
        self._position += length
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._stop)[whence]
        if position < 0:
            raise OSError(22, "Invalid argument")  # as a real file does, which zipfile relies on
        self._position = position
        return position

    def fileno(self) -> int:
        """Return the descriptor of a local file. Reads through it are not checked against its stamp."""
        if not isinstance(self.reader, LocalReader):
            raise io.UnsupportedOperation("fileno")
        return self.reader.fileno()

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self.reader.close()
        super().close()


class Joined(io.RawIOBase):
    """A file that reads a sequence of blocks, none of them empty, from first to last."""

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


def container(head: bytes) -> str | None:
    """Return `zip`, `tar`, or the name of a container that mrtree cannot open, from the first bytes."""
    match = _CONTAINER.match(head)
    if not match or not match.lastgroup:
        return None
    if match.lastgroup == "tar" and head[257:262] != b"ustar":
        checksum = b"%o" % (sum(head[:148]) + 8 * ord(" ") + sum(head[156:HEAD]))
        if head[148:156].strip(b" \0").lstrip(b"0") != checksum:
            return None
    return match.lastgroup.lstrip("_")


def refuse_archive(head: bytes) -> None:
    """Raise if the first decompressed bytes of an input show an archive, which must not be read as text."""
    kind = container(head)
    if kind in ("zip", "tar"):
        raise CallError(f"is a {kind} archive, not text; pass --members to read the files in it")
    if kind:
        raise CallError(f"is a .{kind} archive, which mrtree cannot read; unpack it first")


def undecodable(encoding: str | None, where: str = "") -> str:
    """Return the message for bytes that are not text in the job's encoding."""
    return f"not {encoding or 'UTF-8'}{where}; pass --encoding"
