"""Inputs of any source: stamping names, and reading the stamped version of one."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from xxhash import xxh3_128

from mrtree.errors import CallError
from mrtree.sources import compression, stamps
from mrtree.sources.compression import BLOCK
from mrtree.sources.local import LocalFiles, LocalReader
from mrtree.sources.source import BytesReader, Reader, Source, blocks_of, pack, unpack
from mrtree.sources.stamps import OBJECT, Stamp, Stamps
from mrtree.sources.streams import HEAD, Window
from mrtree.sources.urls import is_url

if TYPE_CHECKING:
    from concurrent.futures import Future

    from mrtree.sources.archive import Archives
    from mrtree.sources.remote import RemoteObjects
    from mrtree.sources.scratch import ScratchFolder

_SMALL = 4 << 20  # a remote object or a member up to this size is fetched whole, and once
_AHEAD, _BYTES_AHEAD = 40, 32 << 20  # how far `prefetched` runs ahead


class Sources:
    """The sources that one process uses for one job, with their open connections and archives.

    `scratch` is a folder that all of a machine's workers share for the run. `indexes` is a folder that
    outlasts the run, where the member lists of tar archives are kept. Both may be None, which is slower.
    """

    def __init__(self, scratch: str | None = None, indexes: str | None = None) -> None:
        self.local = LocalFiles()
        self._folders = scratch, indexes
        # The others are slow to import, and are made on first use.
        self._scratch: ScratchFolder | None = None
        self._remote: RemoteObjects | None = None
        self._archives: Archives | None = None
        self._lock = threading.RLock()

    @property
    def scratch(self) -> ScratchFolder:
        from mrtree.sources.scratch import ScratchFolder

        with self._lock:
            self._scratch = self._scratch or ScratchFolder(self._folders[0])
            return self._scratch

    @property
    def remote(self) -> RemoteObjects:
        from mrtree.sources.remote import RemoteObjects

        with self._lock:
            self._remote = self._remote or RemoteObjects()
            return self._remote

    @property
    def archives(self) -> Archives:
        from mrtree.sources.archive import Archives

        with self._lock:
            self._archives = self._archives or Archives(self._of_name, self.scratch, self._folders[1])
            return self._archives

    def of(self, stamp: Stamp) -> Source:
        """Return the source that made a stamp."""
        if stamps.is_local(stamp):
            return self.local
        return self.remote if stamp[3] == OBJECT else self.archives

    def close(self) -> None:
        """Drop connections and open archives. They are made again if they are needed."""
        for opened in self._archives, self._remote, self._scratch:
            if opened:
                opened.close()
        self._archives = self._remote = self._scratch = None

    def _of_name(self, name: str) -> Source:
        return self.remote if is_url(name) else self.local


def stat(
    names: Sequence[str], locations: Sequence[str] | None = None, sources: Sources | None = None
) -> Stamps:
    """Stamp inputs of any source. `locations` differs from `names` only for stdin."""
    names, sources = locations or names, sources or Sources()
    if "://" in "\0".join(names):
        found: dict[str, Stamp | str] = {}
        for source, remote in (sources.local, False), (sources.remote, True):
            some = [name for name in names if is_url(name) == remote]
            found.update(zip(some, unpack(source.stat(some)), strict=True))
        stamped = pack(map(found.__getitem__, names))
    else:
        stamped = sources.local.stat(names)
    if not stamped.errors:
        return stamped
    # A name that is not a file may be that of a member of an archive.
    merged = unpack(stamped)
    members = unpack(sources.archives.stat([names[at] for at in stamped.errors]))
    for at, member in zip(stamped.errors, members, strict=True):
        merged[at] = member or merged[at]
    return pack(merged)


def current(name: str, sources: Sources | None = None) -> Input:
    """Stamp one name, and return it as an input. Raise `CallError` if it has no stamp."""
    sources = sources or Sources()
    [stamp] = unpack(stat([name], None, sources))
    if isinstance(stamp, str):
        raise CallError(stamp)
    return Input(name, name, stamp, sources)


class Input:
    """One version of one input: a local file, a remote object or a member of an archive.

    Every read either gives bytes of that version or raises `CallError`. Opening a local file may renew
    `stamp`, as `stamps.renew` describes.
    """

    __slots__ = ("_data", "_download", "_head", "_sources", "location", "name", "renewed", "stamp")

    def __init__(self, name: str, location: str, stamp: Stamp, sources: Sources | None = None) -> None:
        self.name = name
        self.location = location  # the same as `name`, except for stdin, whose data is in a file
        self.stamp = stamp
        self.renewed = False  # whether an open found that the file had grown, or had a new ctime
        self._sources = sources or Sources()
        self._head: bytes | None = None
        self._data: bytes | None = None  # all of a small remote object or member
        self._download: Future[bytes] | None = None

    @property
    def size(self) -> int:
        return self.stamp[0]

    @property
    def is_local(self) -> bool:
        """Whether `location` is a file on this machine, and so neither a URL nor a member."""
        return stamps.is_local(self.stamp)

    @property
    def is_remote(self) -> bool:
        """Whether reading it takes requests over a network."""
        return not self.is_local and is_url(self.name)

    @property
    def head(self) -> bytes:
        """The first 512 bytes, not decompressed."""
        if self._head is None:
            with self.open() as file:
                self._head = file.read(HEAD)
        return self._head

    @property
    def compression(self) -> str | None:
        """`gz`, `bz2`, `xz`, `zst` or None, by the first bytes."""
        return compression.detect(self.name, self.head)

    def open(self, start: int = 0, stop: int | None = None) -> Window:
        """Open the raw bytes as a seekable file that starts at position `start` and ends at `stop`."""
        return Window(self.reader(stop), start, stop)

    def reader(self, stop: int | None = None) -> Reader:
        """Open the raw bytes for reads by position. Nothing past `stop` is read ahead."""
        if (
            self.size <= _SMALL
            and not self.is_local
            and (stop in (None, self.size) or self._data or self._download)
        ):
            if self._data is None:
                download, self._download = self._download, None
                self._data = download.result() if download else self._fetch()
            return BytesReader(self._data, self.stamp)
        reader = self._sources.of(self.stamp).open(self.location, self.stamp, stop)
        self.stamp = reader.stamp
        self.renewed |= isinstance(reader, LocalReader) and reader.moved
        return reader

    def blocks(self) -> Iterator[bytes]:
        """Yield the raw bytes in blocks."""
        with closing(self.reader()) as reader:
            yield from blocks_of(reader)

    def content(self) -> Iterator[bytes]:
        """Yield the decompressed bytes in blocks, none of them empty."""
        with self.open() as file:
            first = file.read(BLOCK)
            self._head = first[:HEAD]

            def raw(block: bytes = first) -> Iterator[bytes]:
                while block:
                    yield block
                    block = file.read(BLOCK)

            kind = self.compression
            yield from compression.decompressed(raw(), kind) if kind else raw()

    def digest(self, raw: bool) -> bytes:
        """Return the 16-byte hash of the raw bytes, or else of the decompressed ones."""
        hasher = xxh3_128()
        for block in self.blocks() if raw else self.content():
            hasher.update(block)
        return hasher.digest()

    @contextmanager
    def local_path(self) -> Iterator[str]:
        """Give the path of a local file that holds the raw bytes.

        A local input is its own file, and is checked afterwards. Any other is copied under its own base
        name into a new folder, which is removed afterwards.
        """
        if self.is_local:
            yield self.location
            stamps.verify_path(self.location, self.stamp)
            return
        with self._sources.scratch.private_copy(self.name, self.blocks()) as path:
            yield path

    def _fetch(self) -> bytes:
        with closing(self._sources.of(self.stamp).open(self.location, self.stamp)) as reader:
            return reader.read_at(0, self.size)


def prefetched(inputs: Iterable[Input]) -> Iterator[Input]:
    """Yield the inputs in order, while the small remote objects among the next few are being downloaded.

    A download that fails raises when its input is read, so that the right input is blamed.
    """
    waiting: deque[Input] = deque()
    size = 0
    try:
        for input in inputs:
            if input.stamp[3] == OBJECT and 0 < input.size <= _SMALL and input._data is None:
                remote = input._sources.remote
                begun = remote.unclaimed.pop((input.name, input.stamp), None)
                input._download = begun or remote.threads.submit(input._fetch)
            elif not waiting:
                yield input
                continue
            waiting.append(input)
            size += input.size
            while len(waiting) > _AHEAD or size > _BYTES_AHEAD:
                size -= waiting[0].size
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()
    finally:
        # A task may end before its last input. The same worker's next task often goes on from there.
        if begun_for := [it for it in waiting if it._download and not it._download.cancel()]:
            begun_for[0]._sources.remote.unclaimed = {
                (it.name, it.stamp): it._download for it in begun_for if it._download
            }
        for input in waiting:
            input._download = None
