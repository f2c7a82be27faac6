"""A job's key-value store: checksummed entries, committed in groups, so that a crash leaves none half done.

Writes wait in memory, where reads see them, until `commit`. They are committed together, so an entry is never
in the store without what was written before it.

An entry is framed as: a checksum of the key and the rest; the addresses of the entries that it needs; and its
payload, or the payload's location in a pack file.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import Any

from xxhash import xxh3_64, xxh3_64_intdigest

from mrtree.store import addresses, packs
from mrtree.store.environment import Environment, explained
from mrtree.store.limits import damaged
from mrtree.store.lock import ReadLock

__all__ = ["FORMAT", "Database", "StoredBlocks", "damaged"]

FORMAT = 2
_HEAD = struct.Struct("<QI")  # the checksum; how many addresses follow, and the flag below
_IN_PACK = 1 << 31
_ENTRY_OVERHEAD = 64
_PAGE_BYTES = 1 << 19
_DELETES_HELD = 50_000


def _frame(key: bytes, body: bytes, needs: Sequence[bytes], flag: int) -> bytes:
    listed = b"".join(needs)
    hasher = xxh3_64(listed, xxh3_64_intdigest(key) ^ flag)
    hasher.update(body)
    return b"".join((_HEAD.pack(hasher.intdigest(), len(needs) | flag), listed, body))


def _needs(frame: Any) -> list[bytes]:
    count = _HEAD.unpack_from(frame)[1] & ~_IN_PACK
    listed = bytes(frame[_HEAD.size : _HEAD.size + count * addresses.LENGTH])
    return [listed[at : at + addresses.LENGTH] for at in range(0, len(listed), addresses.LENGTH)]


class Database:
    """One user's access to a store. There are three kinds of user.

    The coordinator is the only writer. A worker is `readonly`, and sees each commit as it is made. A command
    that inspects a job takes a `snapshot`: it sees the store as it was when opened, and whatever it puts
    stays in its own memory.
    """

    def __init__(
        self, folder: str, *, readonly: bool = False, snapshot: bool = False, durable: bool = True
    ) -> None:
        self.folder = folder
        self.format = FORMAT  # `opening` sets it to the format that the store was found in
        self.before_commit: Callable[[], None] | None = None  # may raise, to refuse the commit
        self.pending_bytes = 0
        self.packed_bytes = 0  # of all the locations that were put since the store was opened
        self.commits = 0
        self._is_writer, self._durable = not (readonly or snapshot), durable
        self._pending: dict[bytes, bytes | None] = {}
        self._pack_writer = packs.PackWriter(folder)
        self._unsynced_packs: set[bytes] = set()
        self._synced_packs: set[bytes] = set()
        self._snapshot: Any = None
        self._read_lock: ReadLock | None = None
        self._closed = True
        try:
            if snapshot:
                with explained(folder, "read"):
                    self._read_lock = ReadLock(folder)
            self._environment = Environment.acquire(
                folder, readonly=readonly, snapshot=snapshot, durable=durable
            )
            self._closed = False
            if snapshot:
                with explained(folder, "read"):
                    self._snapshot = self._environment.snapshot()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the store, dropping what is not committed."""
        if not self._closed:
            self._closed = True
            self._pack_writer.close()
            if self._snapshot is not None:
                self._snapshot.abort()
            self._environment.release()
        if self._read_lock:
            self._read_lock.release()
            self._read_lock = None

    def get(self, key: bytes) -> bytes | None:
        return self.get_all([key])[0]

    def get_all(self, keys: Iterable[bytes]) -> list[bytes | None]:
        """Return each key's verified payload, or None if there is no such entry."""
        pending = self._pending
        with self._reading() as transaction:
            frames = ((key, pending[key] if key in pending else transaction.get(key)) for key in keys)
            return [None if frame is None else self._payload(key, frame) for key, frame in frames]

    def has(self, keys: Iterable[bytes]) -> list[bool]:
        """Return whether each key has an entry, committed or pending. No payload is read."""
        pending = self._pending
        with self._reading() as transaction:
            return [(pending[key] if key in pending else transaction.get(key)) is not None for key in keys]

    def needs(self, keys: Iterable[bytes]) -> set[bytes]:
        """Return the addresses that the committed entries of `keys` need. No payload is read."""
        needs: set[bytes] = set()
        with self._reading() as transaction:
            for frame in filter(None, map(transaction.get, keys)):
                if _HEAD.unpack_from(frame)[1] & ~_IN_PACK:
                    needs.update(_needs(frame))
        return needs

    def keys(self, prefix: bytes, most: int | None = None, *, start: bytes = b"") -> list[bytes]:
        """Return the committed keys that begin with `prefix`, in order, from `start` on."""
        with self._reading() as transaction:
            cursor = transaction.cursor()
            if not cursor.set_range(max(prefix, start)):
                return []
            found = map(bytes, cursor.iternext(values=False))
            return list(islice(takewhile(lambda key: key.startswith(prefix), found), most))

    def items(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the committed keys that begin with `prefix` and their payloads, holding few at a time."""
        start = prefix
        while page := self._page(prefix, start):
            yield from page
            start = page[-1][0] + b"\0"

    def _page(self, prefix: bytes, start: bytes) -> list[tuple[bytes, bytes]]:
        page, size = [], 0
        with self._reading() as transaction:
            cursor = transaction.cursor()
            for found, stored in cursor.iternext() if cursor.set_range(start) else ():
                if size > _PAGE_BYTES or not (key := bytes(found)).startswith(prefix):
                    break
                if (frame := self._pending.get(key, stored)) is not None:
                    page.append((key, self._payload(key, frame)))
                    size += len(page[-1][1]) + _ENTRY_OVERHEAD
        return page

    def values(self, prefix: bytes) -> list[bytes]:
        return [payload for _, payload in self.items(prefix)]

    def locations(self, keys: Iterable[bytes]) -> list[bytes | None]:
        """Return each key's location in a pack, committed or pending, or None if it is in no pack."""
        pending = self._pending
        with self._reading() as transaction:
            frames = ((key, pending[key] if key in pending else transaction.get(key)) for key in keys)
            return [
                self._body(key, frame)[0] if frame and _HEAD.unpack_from(frame)[1] & _IN_PACK else None
                for key, frame in frames
            ]

    def all_locations(self) -> dict[bytes, bytes]:
        """Return the location of each committed entry whose payload is in a pack."""
        found = {}
        with self._reading() as transaction:
            cursor = transaction.cursor()
            # Addresses begin with a capital. The other keys are those of records, which can be millions.
            for key, frame in cursor.iternext() if cursor.set_range(b"A") else ():
                if key[0] > ord("Z"):
                    break
                if _HEAD.unpack_from(frame)[1] & _IN_PACK:
                    found[bytes(key)] = self._body(bytes(key), frame)[0]
        return found

    def put(self, key: bytes, payload: bytes, needs: Sequence[bytes] = ()) -> None:
        """Add an entry to the next commit. Garbage collection keeps `needs` for as long as it keeps it."""
        if len(payload) >= packs.LARGE and self._is_writer and key.startswith(addresses.BLOCK):
            self.put_located(key, self._pack_writer.append(payload), needs)
        else:
            self._add(key, _frame(key, payload, needs, 0))

    def put_located(self, key: bytes, location: bytes, needs: Sequence[bytes] = ()) -> None:
        """Add an entry whose payload a `PackWriter` has written. `key` must be an address."""
        self._add(key, _frame(key, location, needs, _IN_PACK))
        self._unsynced_packs.add(packs.pack_of(location))
        self.packed_bytes += packs.length_of(location)

    def repack(self, key: bytes, location: bytes) -> None:
        """Copy a committed entry's payload from its location to the writer's own pack."""
        copy = self._pack_writer.append(packs.read(self.folder, location))
        self.put_located(key, copy, sorted(self.needs([key])))

    def end_pack(self) -> None:
        """Stop appending to the writer's current pack, so that it can be collected like any other."""
        self._pack_writer.close()

    def _add(self, key: bytes, frame: bytes) -> None:
        self._pending[key] = frame
        self.pending_bytes += len(frame) + _ENTRY_OVERHEAD

    def delete(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._pending[key] = None
            self.pending_bytes += _ENTRY_OVERHEAD

    def delete_prefix(self, prefix: bytes) -> None:
        """Delete every committed entry whose key begins with `prefix`, committing as it goes if many do."""
        start, most = prefix, _DELETES_HELD
        while len(keys := self.keys(prefix, most, start=start)) == most:
            self.delete(keys)
            self.commit()
            start = keys[-1] + b"\0"
        self.delete(keys)

    def commit(self) -> None:
        """Make the pending writes permanent, after the packs that they name. A reader commits nothing."""
        if not self._pending or not self._is_writer:
            return
        if self.before_commit:
            self.before_commit()
        if self._durable and self._unsynced_packs:
            packs.sync(self.folder, self._unsynced_packs, new=not self._unsynced_packs <= self._synced_packs)
            self._synced_packs |= self._unsynced_packs
        with explained(self.folder, "write", self.pending_bytes):
            self._environment.write(self._pending)
        self.discard()
        self.commits += 1

    def discard(self) -> None:
        """Drop the pending writes."""
        self._pending, self.pending_bytes, self._unsynced_packs = {}, 0, set()

    def release_dead_readers(self) -> None:
        """Free the pages that killed readers still pin, without which the file would grow without end."""
        self._environment.lmdb.reader_check()

    def copy_compact(self, folder: str) -> None:
        """Write a copy of the LMDB file, without its free pages, into an empty folder."""
        with explained(self.folder, "compact", 1):
            self._environment.lmdb.copy(folder, compact=True)

    def _body(self, key: bytes, frame: Any) -> tuple[bytes, bool]:
        """Verify a frame. Return what follows its addresses, and whether that is a location."""
        view = memoryview(frame)
        if len(view) >= _HEAD.size:
            checksum, count = _HEAD.unpack_from(view)
            flag = count & _IN_PACK
            if xxh3_64_intdigest(view[_HEAD.size :], xxh3_64_intdigest(key) ^ flag) == checksum:
                return bytes(view[_HEAD.size + (count ^ flag) * addresses.LENGTH :]), bool(flag)
        raise damaged(self.folder, "an entry does not match its checksum")

    def _payload(self, key: bytes, frame: Any) -> bytes:
        body, in_pack = self._body(key, frame)
        return packs.read(self.folder, body) if in_pack else body

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        with explained(self.folder, "read"):
            if self._snapshot is not None:
                yield self._snapshot
            else:
                with self._environment.reading() as transaction:
                    yield transaction


class StoredBlocks:
    """The blocks of a database, by the hash of their content."""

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
