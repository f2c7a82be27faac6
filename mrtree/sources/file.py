"""`File` and `Chunk`: what a mapper is given for `each="file"` and `each="chunk"`.

A `File` records what its call read (`_reads`) and the hash of it (`_digest`), so that the result can be
reused for another file of the same content.
"""

from __future__ import annotations

import builtins
import codecs
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import repeat
from typing import IO, TYPE_CHECKING, Any, Literal, overload

from xxhash import xxh3_128, xxh3_128_digest

from mrtree.deps.reads import BYTES, CONTENT, NAME, PICKLED, STAMP
from mrtree.errors import CallError
from mrtree.sources import compression, stamps
from mrtree.sources.compression import BLOCK, MAGIC, STDIN, SUFFIXES
from mrtree.sources.inputs import Input, Sources, current, prefetched
from mrtree.sources.local import read_unchanged
from mrtree.sources.stamps import PACKED, TAR_MEMBER, Stamp
from mrtree.sources.streams import ARCHIVE, HEAD, UNSUPPORTED, Joined, Window, refuse_archive, undecodable
from mrtree.sources.urls import is_url

if TYPE_CHECKING:
    from pathlib import Path

_KEEP_THE_MARK = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")  # codecs that keep a BOM
_ITSELF = NAME | STAMP  # the call may have seen anything about this very file
# One match sends all that is not plain text to the slower path.
_unusual = re.compile(b"|".join((MAGIC, ARCHIVE, UNSUPPORTED, rb"\0")), re.DOTALL).match
_PICKLED_FIELDS = ("_bytes", "_encoding", "_location", "_name", "_stamp", "_text", "_verified")

# Where the relative names of inputs start, even after a call has changed folder.
job_folder: ContextVar[str] = ContextVar("mrtree folder")


class File:
    """One input. Nothing is read until it is asked for."""

    # Defaults on the class keep the making of a File cheap, which counts with many tiny inputs.
    _encoding: str | None = None
    _stamp: Stamp | None = None  # None for a File that the user made, which is read as it is now
    _source_input: Input | None = None  # set from the start for a URL or a member
    _bytes: builtins.bytes | None = None
    _text: str | None = None
    _reads = 0  # flags of `deps.reads`
    _task_reads: set[int] | None = None
    _digest: builtins.bytes | None = None  # of what the flags CONTENT and BYTES say was read
    _zeros = 0  # the zero bytes at its start that were left out of its text
    _verified = False  # whether `finish` has nothing to do
    _path_given = False
    _unfinished_streams = 0
    _copy: tuple[AbstractContextManager[str], str] | None = None

    def __init__(self, path: str | os.PathLike[str], encoding: str | None = None) -> None:
        self._name = self._location = os.fspath(path)
        self._encoding = encoding

    def __repr__(self) -> str:
        return f"File({self.name!r})"

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        self._reads |= _ITSELF | PICKLED
        if self._task_reads is not None:
            self._task_reads.add(_ITSELF | PICKLED)
        return None, {name: getattr(self, name) for name in _PICKLED_FIELDS}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        vars(self).update(state[1])
        stamp = state[1]["_stamp"]
        if stamp and len(stamp) == 4:  # stored by version 0.1, without device and inode
            self._stamp = (stamp[0], stamp[1], stamp[2], 0, 0, stamp[3])

    @property
    def name(self) -> str:
        """The input as it is listed: a path, a URL, or `archive.zip/dir/member.txt`."""
        self._reads |= NAME
        return self._name

    @property
    def path(self) -> Path:
        """A local path to the raw bytes.

        For a local file it is the path as the user spelled it. For stdin, a URL or a member of an archive,
        it is a copy that lasts until the call returns.
        """
        from pathlib import Path

        return Path(self._local())

    @property
    def bytes(self) -> builtins.bytes:
        """The raw bytes, not decompressed."""
        if self._bytes is None:
            self._bytes = self._read()
            self._record(BYTES, xxh3_128_digest(self._bytes))
        return self._bytes

    @property
    def text(self) -> str:
        """The text, decompressed and decoded, without a byte order mark. Every line end is `\\n`."""
        if self._text is None:
            data = self._bytes or self._read()
            try:
                if _unusual(data) or self._name[-4:].lower().endswith(SUFFIXES):
                    data = self._unpack(data)
                elif self._reads:
                    self._record(CONTENT, xxh3_128_digest(data))
                else:
                    self._reads, self._digest = CONTENT, xxh3_128_digest(data)
                self._text = _decode(data, self._encoding, self._zeros)
            except BaseException:
                self._reads |= _ITSELF  # the mapper may catch the error, and return something about it
                raise
        return self._text

    @overload
    def open(self, mode: Literal["r", "rt"] = "r") -> IO[str]: ...
    @overload
    def open(self, mode: Literal["rb"]) -> IO[builtins.bytes]: ...
    def open(self, mode: str = "r") -> IO[Any]:
        """Open a stream of the text, as in `.text`.

        With `"rb"` it is a stream of bytes, decompressed if the name ends in .gz, .bz2, .xz or .zst.
        """
        if mode not in ("r", "rt", "rb"):
            raise ValueError(f"an input opens with mode 'r' or 'rb', not {mode!r}")
        self._verified = False
        self._unfinished_streams += 1
        input = self._input
        if mode == "rb":
            if not input.compression:
                return io.BufferedReader(_RecordedFile(self, input, BYTES))
            self._reads |= NAME  # the name decides what the call gets
            if self._name == STDIN or compression.by_suffix(self._name):
                return io.BufferedReader(Joined(self._recorded(input.content())))
            return io.BufferedReader(_RecordedFile(self, input, BYTES))
        raw = (
            Joined(self._recorded(input.content()))
            if input.compression
            else _RecordedFile(self, input, CONTENT)
        )
        return self._as_text(io.BufferedReader(raw))

    @property
    def _input(self) -> Input:
        """The input behind this file. Reading through it is not recorded."""
        if self._source_input:
            return self._source_input
        if self._stamp:
            folder = job_folder.get("") if stamps.is_local(self._stamp) else ""
            self._source_input = Input(self._name, os.path.join(folder, self._location), self._stamp)
            return self._source_input
        if is_url(self._location):
            return current(self._location)
        return Input(self._name, self._location, stamps.from_status(os.stat(self._location)))

    def _local(self) -> str:
        """Return `path` as a string, spelled as it was given."""
        self._reads |= _ITSELF
        self._verified, self._path_given = False, True
        if self._stamp[3] < TAR_MEMBER if self._stamp else not is_url(self._location):
            return self._location
        if not self._copy:
            context = self._input.local_path()
            self._copy = context, context.__enter__()
        return self._copy[1]

    def _read(self) -> builtins.bytes:
        """Return the raw bytes, checked against the stamp."""
        stamp = self._stamp
        if self._source_input or not stamp or stamp[3] >= TAR_MEMBER:
            data = None
        else:
            data = read_unchanged(self._location, stamp)
        if data is None:
            try:
                with self._input.open() as file:
                    data = file.read()
            except BaseException:
                self._reads |= _ITSELF
                raise
        self._verified = not (self._path_given or self._unfinished_streams)
        return data

    def _record(self, flag: int, digest: builtins.bytes) -> None:
        """Note that the call read all of the content or all of the bytes."""
        if self._digest not in (None, digest):  # one hash cannot stand for two different things
            self._reads |= _ITSELF
        self._reads |= flag
        self._digest = digest

    def _unpack(self, data: builtins.bytes) -> builtins.bytes:
        """Decompress raw bytes, refuse an archive, and leave out leading zeros."""
        if kind := compression.detect(self._name, data):
            blocks = (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))
            content = compression.decompressed(blocks, kind)
            first = next(content, b"")
            refuse_archive(first[:HEAD])  # before a large tar is inflated in vain
            data = b"".join((first, *content))
        refuse_archive(data[:HEAD])
        self._record(CONTENT, xxh3_128_digest(data))
        if data.startswith(b"\0") and not _is_wide(self._encoding):
            self._zeros = len(data) - len(data := data.lstrip(b"\0"))
        return data

    def _recorded(self, content: Iterable[builtins.bytes]) -> Iterator[builtins.bytes]:
        """Pass decompressed blocks on, and record their hash if the last one is reached."""
        hasher = xxh3_128()
        for block in content:
            hasher.update(block)
            yield block
        self._record(CONTENT, hasher.digest())
        self._unfinished_streams -= 1

    def _as_text(self, file: io.BufferedReader[Any]) -> IO[str]:
        encoding = codecs.lookup(self._encoding or "utf-8").name
        try:
            refuse_archive(file.peek(HEAD)[:HEAD])
            self._zeros = 0
            while not _is_wide(encoding) and (ahead := file.peek(1)).startswith(b"\0"):
                self._zeros += len(file.read(len(ahead) - len(ahead.lstrip(b"\0"))))
            if encoding in _KEEP_THE_MARK and file.peek(4).startswith(mark := "\ufeff".encode(encoding)):
                file.read(len(mark))
        except BaseException:
            file.close()
            raise
        return io.TextIOWrapper(file, encoding, _REFUSE)


class _RecordedFile(Window):
    """The raw stream of a `File`. It records its hash if it is read from start to end without a gap."""

    def __init__(self, file: File, input: Input, flag: int) -> None:
        self._file, self._flag = file, flag
        self._hasher = xxh3_128()
        self._hashed: int | None = 0  # how many bytes; None once the hash is recorded
        super().__init__(input.reader())

    @property
    def name(self) -> str:
        return self._file._local()

    def fileno(self) -> int:
        descriptor = super().fileno()
        self._file._local()  # the descriptor tells as much as the path
        return descriptor

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell()
        data = super().read(size)
        if self._hashed is not None and start <= self._hashed:
            self._hasher.update(data[self._hashed - start :])
            self._hashed = max(self._hashed, start + len(data))
            if self._hashed == self.reader.stamp[0]:
                self._hashed = None
                self._file._record(self._flag, self._hasher.digest())
                self._file._unfinished_streams -= 1
        return data


def listed_file(
    name: str, location: str, encoding: str | None, stamp: Stamp, task_reads: set[int] | None = None
) -> File:
    """Make the `File` of one stamped input."""
    file = object.__new__(File)
    file._name = name
    file._location = location
    file._encoding = encoding
    file._stamp = stamp
    file._task_reads = task_reads
    return file


def listed_files(
    names: Sequence[str],
    locations: Iterable[str] | None,
    packed_stamps: bytes,
    encoding: str | None,
    sources: Sources | None = None,
    task_reads: set[int] | None = None,
) -> Iterator[File]:
    """Yield the `File` of each stamped input, while the next small remote ones are being downloaded.

    Pickling one of them adds its flags to `task_reads`, because that can happen after its call has ended.
    """
    each_stamp = PACKED.iter_unpack(packed_stamps)
    locations = names if locations is None else locations
    if max(memoryview(packed_stamps).cast("Q")[3::6], default=0) < TAR_MEMBER:
        return map(listed_file, names, locations, repeat(encoding), each_stamp, repeat(task_reads))
    inputs = map(Input, names, locations, each_stamp, repeat(sources or Sources()))
    return map(file_of, prefetched(inputs), repeat(encoding), repeat(task_reads))


def file_of(input: Input, encoding: str | None, task_reads: set[int] | None = None) -> File:
    """Make the `File` of an input."""
    file = listed_file(input.name, input.location, encoding, input.stamp, task_reads)
    file._source_input = input
    return file


def finish(file: File) -> None:
    """End a call's use of its file: remove any local copy, and raise if the file changed meanwhile.

    A mapper may have read a local file by its path, so one that mrtree did not read is checked too.
    """
    if file._verified:
        return
    if file._unfinished_streams:
        file._reads |= _ITSELF
    if file._copy:
        (context, _), file._copy = file._copy, None
        context.__exit__(None, None, None)
    elif file._stamp and stamps.is_local(file._stamp):
        stamps.verify_path(file._location, file._source_input.stamp if file._source_input else file._stamp)
    file._verified = True


class Chunk:
    """Whole lines of an input, or whole rows of a table under its header. `.bytes` is UTF-8."""

    __slots__ = ("bytes",)

    def __init__(self, data: builtins.bytes) -> None:
        self.bytes = data

    def __repr__(self) -> str:
        return f"<Chunk of {len(self.bytes):,} bytes>"

    @property
    def text(self) -> str:
        """The decoded text. Every line end is `\\n`."""
        return _decode(self.bytes, None, within=" of the chunk")


def _is_wide(encoding: str | None) -> bool:
    """Return whether a zero byte can be part of an ordinary character in this encoding."""
    return codecs.lookup(encoding or "utf-8").name.startswith(("utf-16", "utf-32"))


def _decode(data: bytes, encoding: str | None, offset: int = 0, within: str = "") -> str:
    try:
        text = data.decode(encoding) if encoding else data.decode()
    except UnicodeDecodeError as error:
        raise CallError(undecodable(encoding, f" at byte {offset + error.start}{within}")) from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff")


def _refuse(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    raise CallError(undecodable("UTF-8" if error.encoding == "utf-8" else "in the given encoding")) from None


# A text stream decodes inside the user's code, where only an error handler can word the failure.
_REFUSE = "mrtree.refuse"
codecs.register_error(_REFUSE, _refuse)
