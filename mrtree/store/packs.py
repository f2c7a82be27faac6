"""Pack files: append-only files that hold large blocks, so that workers can write them without LMDB.

A pack is the blocks' bytes, one after another. A *location* names a pack, a range in it and the range's
checksum. Bytes count as stored only once the coordinator has committed their location to the database, so
whatever a killed worker leaves in a pack is merely garbage.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress

from xxhash import xxh3_64_intdigest

from mrtree.errors import MrtreeError
from mrtree.store.limits import damaged, unusable

LARGE = 16 << 10  # a smaller block is cheaper to keep in the database itself
FOLDER = "packs"
TEMPORARY = "temporary"  # a store that has this file is never synced to disk
LOCATION = struct.Struct("<8sQQQ")  # the pack's id, offset, length, checksum

_PACK_BYTES = 32 << 20
_WRITEBACK_BYTES = 256 << 10
_ID_BYTES = 8


def path(folder: str, pack: bytes) -> str:
    return f"{folder}/{FOLDER}/{pack.hex()}"


def pack_of(location: bytes) -> bytes:
    return location[:_ID_BYTES]


def length_of(location: bytes) -> int:
    length: int = LOCATION.unpack(location)[2]
    return length


class PackWriter:
    """Appends blocks to packs that no other writer uses. It makes no file until then, and is thread-safe."""

    def __init__(self, store_folder: str) -> None:
        self._folder = store_folder
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._pack = b""
        self._size = self._written_back = 0
        self._durable = True

    def append(self, data: bytes) -> bytes:
        """Write a block, and return its location. Any process can read it at once."""
        checksum = xxh3_64_intdigest(data)
        with self._lock:
            try:
                fd = self._current_pack()
                offset, rest = self._size, memoryview(data)
                while rest:
                    rest = rest[os.pwrite(fd, rest, offset + len(data) - len(rest)) :]
            except OSError as error:
                raise unusable(self._folder, "write", error) from None
            self._size += len(data)
            self._start_writeback(fd)
            return LOCATION.pack(self._pack, offset, len(data), checksum)

    def close(self) -> None:
        """End the current pack. A later `append` starts another."""
        if self._fd is not None:
            fd, self._fd = self._fd, None
            os.close(fd)

    def _current_pack(self) -> int:
        # A worker can outlive a run, and the garbage collection that ends a run can remove its pack.
        if self._fd is None or self._size >= _PACK_BYTES or not os.fstat(self._fd).st_nlink:
            self.close()
            with suppress(FileExistsError):
                os.mkdir(f"{self._folder}/{FOLDER}", 0o700)
            self._pack, self._size, self._written_back = os.urandom(_ID_BYTES), 0, 0
            self._durable = not os.path.exists(f"{self._folder}/{TEMPORARY}")
            self._fd = os.open(path(self._folder, self._pack), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        return self._fd

    def _start_writeback(self, fd: int) -> None:
        """Have the kernel start writing to disk now, so that the coordinator's sync finds little to do."""
        stop = self._size - self._size % _WRITEBACK_BYTES
        if self._durable and stop > self._written_back and hasattr(os, "posix_fadvise"):
            # Pages that are still dirty stay cached, so the merge that follows does not read the disk.
            with suppress(OSError):
                os.posix_fadvise(fd, self._written_back, stop - self._written_back, os.POSIX_FADV_DONTNEED)
            self._written_back = stop


def read(folder: str, location: bytes) -> bytes:
    """Return the block at a location, committed or not, after verifying its checksum."""
    pack, offset, length, checksum = LOCATION.unpack(location)
    try:
        fd = os.open(path(folder, pack), os.O_RDONLY)
        try:
            data = os.pread(fd, length, offset)
            while len(data) < length and (more := os.pread(fd, length - len(data), offset + len(data))):
                data += more  # one call reads at most 2 GB
        finally:
            os.close(fd)
    except FileNotFoundError:
        if not os.path.exists(f"{folder}/data.mdb"):
            raise MrtreeError(f"{os.path.basename(folder)} was removed while it was being read") from None
        raise damaged(folder, "a pack file is missing") from None
    except OSError as error:
        raise unusable(folder, "read", error) from None
    if xxh3_64_intdigest(data) != checksum:
        raise damaged(folder, "a pack file is cut short or overwritten")
    return data


def sync(folder: str, packs: Iterable[bytes], *, new: bool) -> None:
    """Wait until the packs are on disk. With `new`, sync their folder and the store's folder too."""
    paths = [path(folder, pack) for pack in packs] + [f"{folder}/{FOLDER}", folder] * new
    try:
        for name in paths:
            fd = os.open(name, os.O_RDONLY)
            try:
                getattr(os, "fdatasync", os.fsync)(fd)
            finally:
                os.close(fd)
    except OSError as error:
        raise unusable(folder, "write", error) from None


def sizes(folder: str) -> dict[bytes, int]:
    """Return the size of each pack in a store, by its id."""
    found = {}
    with suppress(FileNotFoundError), os.scandir(f"{folder}/{FOLDER}") as entries:
        for entry in entries:
            with suppress(ValueError, FileNotFoundError):  # not a pack, or collected just now
                found[bytes.fromhex(entry.name)] = entry.stat().st_size
    return found
