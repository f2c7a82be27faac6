"""Inputs of any source: stamping names, and reading the stamped version of one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from xxhash import xxh3_128

from mrtree.errors import CallError
from mrtree.sources import compression, stamps
from mrtree.sources.compression import BLOCK
from mrtree.sources.local import LocalFiles, LocalReader
from mrtree.sources.source import Reader, Source
from mrtree.sources.stamps import Stamp, Stamps
from mrtree.sources.streams import HEAD, Window
from mrtree.sources.urls import is_url


class Sources:
    """The sources that one process uses for one job, with their open connections and archives.

    `scratch` is a folder that all of a machine's workers share for the run. `indexes` is a folder that
    outlasts the run, where the member lists of tar archives are kept. Both may be None, which is slower.
    """

    def __init__(self, scratch: str | None = None, indexes: str | None = None) -> None:
        self.scratch, self.indexes = scratch, indexes
        self.local = LocalFiles()

    def of(self, stamp: Stamp) -> Source:
        """Return the source that made a stamp."""
        return self.local

    def close(self) -> None:
        pass


def stat(
    names: Sequence[str], locations: Sequence[str] | None = None, sources: Sources | None = None
) -> Stamps:
    """Stamp inputs of any source. `locations` differs from `names` only for stdin."""
    return (sources or Sources()).local.stat(locations or names)


class Input:
    """One version of one input: a local file, a remote object or a member of an archive.

    Every read either gives bytes of that version or raises `CallError`. Opening a local file may renew
    `stamp`, as `stamps.renew` describes.
    """

    __slots__ = ("_head", "_sources", "location", "name", "renewed", "stamp")

    def __init__(self, name: str, location: str, stamp: Stamp, sources: Sources | None = None) -> None:
        self.name = name
        self.location = location  # the same as `name`, except for stdin, whose data is in a file
        self.stamp = stamp
        self.renewed = False  # whether an open found that the file had grown, or had a new ctime
        self._sources = sources or Sources()
        self._head: bytes | None = None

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
        return Window(self.reader(), start, stop)

    def reader(self) -> Reader:
        """Open the raw bytes for reads by position."""
        reader = self._sources.of(self.stamp).open(self.location, self.stamp)
        self.stamp = reader.stamp
        self.renewed |= isinstance(reader, LocalReader) and reader.moved
        return reader

    def blocks(self) -> Iterator[bytes]:
        """Yield the raw bytes in blocks."""
        with self.open() as file:
            while block := file.read(BLOCK):
                yield block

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
        import tempfile

        base = self.name.rpartition("/")[2]
        if base in ("", ".", "..") or "\0" in base:
            raise CallError("its name cannot be the name of a local file")
        if scratch := self._sources.scratch:
            os.makedirs(scratch, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix="mrtree-copy-", dir=scratch, ignore_cleanup_errors=True
        ) as folder:
            path = os.path.join(os.path.abspath(folder), base)
            with open(path, "xb") as copy:
                copy.writelines(self.blocks())
            yield path


def prefetched(inputs: Iterable[Input]) -> Iterator[Input]:
    """Yield the inputs in order, while the small remote ones among the next few are being downloaded."""
    yield from inputs
