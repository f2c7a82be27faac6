"""What a mapper is given for `each="file"` and `each="chunk"`."""

from __future__ import annotations

import builtins
import codecs
import io
import os
from typing import IO, TYPE_CHECKING, Any, Literal, overload

from mrtree.errors import CallError
from mrtree.sources.compression import compression
from mrtree.sources.stamps import Stamp, verify
from mrtree.sources.streams import content, open_listed, span, undecodable

if TYPE_CHECKING:
    from pathlib import Path

_KEEP_THE_MARK = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")  # these codecs do


class File:
    """One input. Nothing is read until it is asked for."""

    __slots__ = ("_bytes", "_encoding", "_location", "_name", "_stamp", "_text", "_verified")

    def __init__(self, path: str | os.PathLike[str], encoding: str | None = None) -> None:
        self._name = self._location = os.fspath(path)
        self._encoding = encoding
        self._stamp: Stamp | None = None
        self._bytes: builtins.bytes | None = None
        self._text: str | None = None
        self._verified = False  # whether it was found unchanged after a read, which saves the caller a stat

    def __repr__(self) -> str:
        return f"File({self._name!r})"

    @property
    def path(self) -> Path:
        """As the user spelled it. For stdin, the file that holds its data."""
        from pathlib import Path

        return Path(self._location)

    @property
    def bytes(self) -> builtins.bytes:
        """The file as it is on disk, not decompressed."""
        if self._bytes is None:
            self._bytes = self._read()
        return self._bytes

    @property
    def text(self) -> str:
        """Decompressed and decoded, without a byte order mark. Every line end is `\\n`."""
        if self._text is None:
            if compression(self._name, self._location):
                data = b"".join(content(self._name, self._location, self._listed()))
                self._verified = True
            else:
                data = self._bytes or self._read()
            self._text = _decode(data, self._encoding)
        return self._text

    @overload
    def open(self, mode: Literal["r", "rt"] = "r") -> IO[str]: ...
    @overload
    def open(self, mode: Literal["rb"]) -> IO[builtins.bytes]: ...
    def open(self, mode: str = "r") -> IO[Any]:
        """A decompressed stream, of text as in `.text`, or of bytes with `"rb"`."""
        if mode not in ("r", "rt", "rb"):
            raise ValueError(f"an input opens with mode 'r' or 'rb', not {mode!r}")
        self._verified = False
        file = open_listed(self._name, self._location, self._listed()[0])
        if mode == "rb":
            return file
        encoding = codecs.lookup(self._encoding or "utf-8").name
        if encoding in _KEEP_THE_MARK and file.peek(4).startswith(mark := "\ufeff".encode(encoding)):
            file.read(len(mark))
        return io.TextIOWrapper(file, encoding, _REFUSE)

    def _listed(self) -> Stamp:
        if self._stamp:
            return self._stamp
        now = os.stat(self._location)
        return now.st_size, now.st_mtime_ns, now.st_ctime_ns, 0

    def _read(self) -> builtins.bytes:
        stamp = self._stamp or self._listed()
        fd = os.open(self._location, os.O_RDONLY)
        try:
            data = os.read(fd, stamp[0])
            if len(data) < stamp[0]:  # one read gives 2 GB at most
                data = b"".join((data, *span(fd, len(data), stamp[0])))
            verify(fd, stamp)
        finally:
            os.close(fd)
        self._verified = True
        return data


def listed_file(name: str, location: str, encoding: str | None, stamp: Stamp) -> File:
    """A `File` that ends at its listed size, and fails if it was rewritten since."""
    file = object.__new__(File)
    file._name = name
    file._location = location
    file._encoding = encoding
    file._stamp = stamp
    file._bytes = file._text = None
    file._verified = False
    return file


class Chunk:
    """Whole lines of an input; of a table, whole rows under its header. `.bytes` is UTF-8."""

    __slots__ = ("bytes",)

    def __init__(self, data: builtins.bytes) -> None:
        self.bytes = data

    def __repr__(self) -> str:
        return f"<Chunk of {len(self.bytes):,} bytes>"

    @property
    def text(self) -> str:
        """Decoded. Every line end is `\\n`."""
        return _decode(self.bytes, None, " of the chunk")


def _decode(data: bytes, encoding: str | None, within: str = "") -> str:
    try:
        text = data.decode(encoding) if encoding else data.decode()
    except UnicodeDecodeError as error:
        raise CallError(undecodable(encoding, f" at byte {error.start}{within}")) from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff")


def _refuse(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    raise CallError(undecodable("UTF-8" if error.encoding == "utf-8" else "in the given encoding")) from None


# A text stream decodes inside the user's code, where only an error handler can word the failure.
_REFUSE = "mrtree.refuse"
codecs.register_error(_REFUSE, _refuse)
