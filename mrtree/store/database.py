"""One LMDB environment: checked values, writes in groups, and nothing that a crash can leave half done.

Writes wait in memory, where reads see them, until `commit`. They are committed together, so an entry is never
in the store without what was written before it. No transaction outlives the method that began it.

A value is framed as: a checksum of the key and the rest; the addresses that it needs; its payload.
"""

from __future__ import annotations

import os
import shutil
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lmdb
from xxhash import xxh3_64, xxh3_64_intdigest

from mrtree.errors import DamagedStore, MrtreeError
from mrtree.store import addresses

_HEAD = struct.Struct("<QI")  # checksum, how many addresses follow
_MAP_SIZES = (
    1 << 42,
    1 << 38,
    1 << 34,
    1 << 30,
    1 << 28,
)  # address space only; the file grows as it is written
_LOW_ON_SPACE = 64 << 20

# LMDB refuses a second handle in one process.
_open: dict[tuple[int, int], tuple[Any, int]] = {}
_opening = threading.Lock()


def damaged(folder: str, how: str) -> DamagedStore:
    id = os.path.basename(folder)
    return DamagedStore(
        f"the store of {id} is damaged: {how}. Its inputs and outputs are not affected.\n"
        f"Start over: add --fresh to the run command, or run: mrtree rm {id}"
    )


def open_environment(folder: str, readonly: bool) -> Any:
    if not os.path.exists(f"{folder}/lock.mdb") and shutil.disk_usage(folder).free < 1 << 18:
        raise MrtreeError(f"the disk that holds {folder} is full")  # or LMDB would die of SIGBUS
    for size in _MAP_SIZES:
        try:
            return lmdb.open(
                folder, size, readonly=readonly, create=False, mode=0o600, max_readers=2046, lib_version=0
            )
        except lmdb.MemoryError:  # under `ulimit -v`
            if size == _MAP_SIZES[-1]:
                raise
    raise AssertionError


class Database:
    def __init__(self, folder: str, *, readonly: bool = False) -> None:
        self.folder = folder
        self._pending: dict[bytes, bytes | None] = {}
        self.pending_bytes = 0
        self.commits = 0
        found = os.stat(folder)
        self._identity = found.st_dev, found.st_ino
        with _opening, self._errors():
            environment, users = _open.get(self._identity) or (open_environment(folder, readonly), 0)
            _open[self._identity] = environment, users + 1
        self._environment = environment

    def close(self) -> None:
        """Drops what is not committed."""
        if self._environment is None:
            return
        with _opening:
            environment, users = _open.pop(self._identity)
            if users > 1:
                _open[self._identity] = environment, users - 1
            else:
                environment.close()
        self._environment = None

    def get(self, key: bytes) -> bytes | None:
        return self.get_all([key])[0]

    def get_all(self, keys: Iterable[bytes]) -> list[bytes | None]:
        pending = self._pending
        with self._reading() as transaction:
            frames = ((key, pending[key] if key in pending else transaction.get(key)) for key in keys)
            return [None if frame is None else self._payload(key, frame) for key, frame in frames]

    def needs(self, keys: Iterable[bytes]) -> set[bytes]:
        """Of those of `keys` that are committed. No payload is read."""
        needs: set[bytes] = set()
        with self._reading() as transaction:
            for frame in filter(None, map(transaction.get, keys)):
                if count := _HEAD.unpack_from(frame)[1]:
                    listed = bytes(frame[_HEAD.size : _HEAD.size + count * addresses.LENGTH])
                    needs.update(
                        listed[at : at + addresses.LENGTH] for at in range(0, len(listed), addresses.LENGTH)
                    )
        return needs

    def keys(self, prefix: bytes, most: int | None = None) -> list[bytes]:
        """The committed ones, in order."""
        keys: list[bytes] = []
        with self._reading() as transaction:
            cursor = transaction.cursor()
            if cursor.set_range(prefix):
                for key in map(bytes, cursor.iternext(values=False)):
                    if not key.startswith(prefix) or len(keys) == most:
                        break
                    keys.append(key)
        return keys

    def values(self, prefix: bytes) -> list[bytes]:
        return [value for value in self.get_all(self.keys(prefix)) if value is not None]

    def put(self, key: bytes, payload: bytes, needs: Sequence[bytes] = ()) -> None:
        listed = b"".join(needs)
        hasher = xxh3_64(listed, xxh3_64_intdigest(key))
        hasher.update(payload)
        self._pending[key] = b"".join((_HEAD.pack(hasher.intdigest(), len(needs)), listed, payload))
        self.pending_bytes += len(payload) + len(listed) + 64

    def delete(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._pending[key] = None
            self.pending_bytes += 64

    def commit(self) -> None:
        if not self._pending:
            return
        with self._errors(), self._environment.begin(write=True) as transaction:
            for key, frame in self._pending.items():
                if frame is None:
                    transaction.delete(key)
                else:
                    transaction.put(key, frame)
        self.discard()
        self.commits += 1

    def discard(self) -> None:
        self._pending, self.pending_bytes = {}, 0

    def release_dead_readers(self) -> None:
        """A reader that was killed pins old pages, and the file would grow without end."""
        self._environment.reader_check()

    def copy_compact(self, folder: str) -> None:
        with self._errors():
            self._environment.copy(folder, compact=True)

    def _payload(self, key: bytes, frame: Any) -> bytes:
        view = memoryview(frame)
        if len(view) >= _HEAD.size:
            checksum, needs = _HEAD.unpack_from(view)
            if xxh3_64_intdigest(view[_HEAD.size :], xxh3_64_intdigest(key)) == checksum:
                return bytes(view[_HEAD.size + needs * addresses.LENGTH :])
        raise damaged(self.folder, "an entry does not match its checksum")

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        with self._errors():
            try:
                transaction = self._environment.begin(buffers=True)
            except lmdb.MapResizedError:
                self._environment.set_mapsize(0)
                transaction = self._environment.begin(buffers=True)
            with transaction:
                yield transaction

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.VersionMismatchError):
            raise damaged(self.folder, "LMDB cannot read it") from None
        except lmdb.Error as error:
            # LMDB reports a write that was cut short as an I/O error.
            full = shutil.disk_usage(self.folder).free < self.pending_bytes + _LOW_ON_SPACE
            cause = "the disk is full" if full else f"{error} (is a disk, a quota or `ulimit -f` full?)"
            raise MrtreeError(f"cannot write the store in {self.folder}: {cause}") from None


class StoredBlocks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, id: bytes) -> bytes:
        if (data := self._database.get(addresses.BLOCK + id)) is None:
            raise damaged(self._database.folder, "a block is missing")
        return data

    def put(self, data: bytes, holds: Sequence[bytes] = ()) -> bytes:
        id = addresses.block_id(data)
        self._database.put(addresses.BLOCK + id, data, [addresses.BLOCK + held for held in holds])
        return id
