"""The source of archive members, for `--members`. A member is named `archive.zip/dir/x.txt`.

A member's stamp says nothing of the archive around it, so its results outlast changes to the other members.
Every read is checked against the member's own checksum. A zip is read through its directory. A tar has none,
so listing it reads it once, and a compressed or remote one is then kept in the scratch folder as a plain tar.
"""

from __future__ import annotations

import io
import marshal
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from typing import IO

from xxhash import xxh3_128, xxh3_128_digest

from mrtree.deps import cache_key
from mrtree.errors import CallError
from mrtree.sources import compression, members, stamps
from mrtree.sources.local import read_range
from mrtree.sources.members import PATH_BITS, Members
from mrtree.sources.scratch import ScratchFolder
from mrtree.sources.source import BytesReader, Reader, Source, blocks_of, cause, pack, unpack
from mrtree.sources.stamps import CHANGED, TAR_MEMBER, Stamp, Stamps
from mrtree.sources.streams import HEAD, Window, container
from mrtree.sources.urls import is_url

_TAR_SUFFIXES = (
    ".tar",
    ".tgz",
    ".tbz",
    ".tbz2",
    ".txz",
    ".tzst",
    *(".tar" + it for it in compression.SUFFIXES),
)
# These are zip files that people think of as one document.
_DOCUMENTS = (".docx", ".docm", ".xlsx", ".xlsm", ".xlsb", ".pptx", ".odt", ".ods", ".odp", ".epub", ".npz")
_IN_MEMORY = 4 << 20  # a member up to this size is read at once
_OPEN_ARCHIVES = 4
_INDEX_REVISION = 1


def has_archive_suffix(name: str) -> bool:
    return name.lower().endswith((".zip", *_TAR_SUFFIXES))


class Archives:
    """The `Source` of members. `source_of` gives the source of an archive itself, from its name."""

    def __init__(
        self, source_of: Callable[[str], Source], scratch: ScratchFolder, indexes: str | None
    ) -> None:
        self._source_of, self._scratch, self._indexes = source_of, scratch, indexes
        self._open: dict[str, _Zip | _Tar] = {}  # the most recently used is last
        self._lock = threading.Lock()

    def close(self) -> None:
        self._open.clear()  # an archive is closed when its last member is

    def is_archive(self, name: str, stamp: Stamp | None = None) -> bool:
        """Return whether a file is a zip or a tar, by its suffix or else by its first bytes."""
        if has_archive_suffix(name):
            return True
        if name.lower().endswith(_DOCUMENTS):
            return False
        try:
            with closing(self._reader(name, stamp)) as reader:
                return container(next(_content(name, reader), b"")[:HEAD]) in ("zip", "tar")
        except (CallError, OSError, ValueError):  # it fails in the same way when it is mapped
            return False

    def list(self, name: str, stamp: Stamp | None = None) -> Members:
        """Return an archive's files, in the order of an unpacked folder. Raise if it is damaged."""
        stamp = stamp or self._stamp(name)
        index = self._indexes and os.path.join(self._indexes, _key(name))
        version = _INDEX_REVISION, stamp[:5]
        if index and (known := _load_index(index, version)) is not None:
            return known
        found = self._open_archive(name, stamp).members()
        found = {path: found[path] for path in sorted(found, key=lambda path: path.replace("/", "\0"))}
        if index:
            _save_index(index, version, found)
        return found

    def stat(self, names: Sequence[str]) -> Stamps:
        """Stamp members. A name that lies in no archive gets an empty error."""
        current = ""
        listed: Members = {}
        found: list[Stamp | str] = []
        for name in names:
            if not (current and name.startswith(current + "/")):
                current = self._archive_of(name)
                try:
                    listed, missing = (self.list(current), "is not in its archive") if current else ({}, "")
                except (CallError, OSError) as error:
                    listed, missing = {}, cause(error)
            found.append(listed.get(name[len(current) + 1 :], missing))
        return pack(found)

    def open(self, name: str, stamp: Stamp, stop: int | None = None) -> Reader:
        length = stamp[5] % (1 << PATH_BITS)
        archive_name, path = name[: -length - 1], name[-length:]
        with self._lock:
            known = self._open.pop(archive_name, None)
            archive = self._keep(
                archive_name, known or self._open_archive(archive_name, self._stamp(archive_name))
            )
            try:
                return archive.open(path, stamp)
            except CallError:
                # The archive that is open may be older than the listing, as in watch mode.
                if not known or (now := self._stamp(archive_name))[:5] == known.stamp[:5]:
                    raise
                return self._keep(archive_name, self._open_archive(archive_name, now)).open(path, stamp)

    def _keep(self, name: str, archive: _Zip | _Tar) -> _Zip | _Tar:
        self._open[name] = archive
        if len(self._open) > _OPEN_ARCHIVES:
            del self._open[next(iter(self._open))]
        return archive

    def _open_archive(self, name: str, stamp: Stamp) -> _Zip | _Tar:
        reader = self._reader(name, stamp)
        head = reader.read_at(0, min(HEAD, reader.stamp[0]))
        compressed = compression.detect(name, head) is not None
        kind = container(head) or ("zip" if name.lower().endswith(".zip") and not compressed else "tar")
        if kind == "zip":
            return _Zip(name, reader, self._scratch)
        return _Tar(name, reader, self._scratch, compressed)

    def _reader(self, name: str, stamp: Stamp | None) -> Reader:
        if stamp is None and not is_url(name) and os.path.isfile(name):
            stamp = stamps.from_status(os.stat(name))
        return self._source_of(name).open(name, stamp or self._stamp(name))

    def _stamp(self, name: str) -> Stamp:
        [stamp] = unpack(self._source_of(name).stat([name]))
        if isinstance(stamp, str):
            raise CallError(stamp)
        return stamp

    def _archive_of(self, name: str) -> str:
        """Return the start of a name that is an archive, or an empty string."""
        while name := name.rpartition("/")[0]:
            if is_url(name):
                if has_archive_suffix(name) and not self._source_of(name).stat([name]).errors:
                    return name
            elif os.path.exists(name):
                return name if os.path.isfile(name) and self.is_archive(name) else ""
        return ""


class _Zip:
    """An open zip archive."""

    def __init__(self, name: str, reader: Reader, scratch: ScratchFolder) -> None:
        self.stamp = reader.stamp
        self._name, self._scratch = name, scratch
        self._archive, self._files = members.open_zip(io.BufferedReader(Window(reader)), reader.stamp[0])

    def members(self) -> Members:
        return {path: members.zip_stamp(path, entry) for path, entry in self._files.items()}

    def open(self, path: str, stamp: Stamp) -> Reader:
        entry = self._files.get(path)
        if not entry or members.zip_stamp(path, entry) != stamp:
            raise CallError(CHANGED)
        blocks = members.zip_blocks(self._archive, entry)
        if stamp[0] <= _IN_MEMORY:
            return BytesReader(b"".join(blocks), stamp)
        # Several workers may each read a range of it, and a zip's member inflates only from its start.
        copy = self._scratch.shared_copy(_key(self._name, path, stamp), lambda file: file.writelines(blocks))
        return _MemberReader(Window(_CopyReader(copy)), 0, stamp)


class _Tar:
    """An open tar archive."""

    def __init__(self, name: str, reader: Reader, scratch: ScratchFolder, compressed: bool) -> None:
        self.stamp = reader.stamp
        self._name, self._scratch, self._compressed = name, scratch, compressed
        self._stored = Window(reader)  # a Window closes its reader when it is dropped
        self._plain = None if compressed or is_url(name) else self._stored
        self._checked: set[Stamp] = set()  # the large members whose hashes were found right

    def members(self) -> Members:
        found: list[Members] = []
        if not self._plain and self._scratch.has_room():
            self._copy(lambda file: found.append(self._scan(file))).close()
        return found[0] if found else self._scan(None)

    def open(self, path: str, stamp: Stamp) -> Reader:
        self._plain = self._plain or Window(_CopyReader(self._copy(self._scan)))
        size, offset = stamp[0], stamp[5] >> PATH_BITS
        if offset + size > self._plain.reader.stamp[0]:
            raise CallError(CHANGED)
        reader: Reader = _MemberReader(self._plain, offset, stamp)
        if size <= _IN_MEMORY:
            reader = BytesReader(reader.read_at(0, size), stamp)
        if stamp not in self._checked:
            hasher = xxh3_128()
            for block in blocks_of(reader):
                hasher.update(block)
            if stamps.from_digest(size, hasher.digest(), TAR_MEMBER, stamp[5]) != stamp:
                raise CallError(CHANGED)
            if size > _IN_MEMORY:
                self._checked.add(stamp)
        return reader

    def _copy(self, write: Callable[[IO[bytes]], object]) -> IO[bytes]:
        return self._scratch.shared_copy(_key(self._name, self.stamp[:5]), write)

    def _scan(self, copy: IO[bytes] | None) -> Members:
        """Read the whole archive and return its members, writing the plain tar to `copy` on the way."""

        def blocks() -> Iterator[bytes]:
            for block in _content(self._name, self._stored.reader):
                if copy:
                    copy.write(block)
                yield block

        return members.scan_tar(blocks(), self.stamp[0], self._compressed)


class _CopyReader:
    """The `Reader` of a file in the scratch folder, which never changes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.stamp = stamps.from_status(os.fstat(file.fileno()))

    def read_at(self, start: int, length: int) -> bytes:
        return read_range(self._file.fileno(), start, length)

    def close(self) -> None:
        self._file.close()


class _MemberReader:
    """The `Reader` of one range of an open file, which it keeps open."""

    def __init__(self, file: Window, offset: int, stamp: Stamp) -> None:
        self._file, self._offset, self.stamp = file, offset, stamp

    def read_at(self, start: int, length: int) -> bytes:
        return self._file.reader.read_at(self._offset + start, length)

    def close(self) -> None:
        pass


def _content(name: str, reader: Reader) -> Iterator[bytes]:
    """Return the decompressed blocks of an open file."""
    blocks = blocks_of(reader)
    first = next(blocks, b"")
    kind = compression.detect(name, first)
    blocks = chain([first] if first else [], blocks)
    return compression.decompressed(blocks, kind) if kind else blocks


def _key(name: str, *parts: object) -> str:
    return cache_key(name if is_url(name) else os.path.abspath(name), *parts).hex()


def _load_index(path: str, version: object) -> Members | None:
    """Return a stored member list, or None if it is missing, damaged or of another version of the archive."""
    with suppress(OSError, ValueError, EOFError), open(path, "rb") as file:
        digest, data = file.read(16), file.read()
        if digest == xxh3_128_digest(data):
            stored_version, found = marshal.loads(data)
            return found if stored_version == version else None
    return None


def _save_index(path: str, version: object, found: Members) -> None:
    data = marshal.dumps((version, found))  # type: ignore[arg-type]
    with suppress(OSError):  # without it, the next run reads the archive again
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.writelines((xxh3_128_digest(data), data))
