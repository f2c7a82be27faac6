"""Garbage collection: deleting the entries and pack files that the latest complete run does not use.

A run on some of a job's inputs must not drop the work on the others. So the store also remembers its widest
manifest, for as long as any input that later runs leave out still exists, and keeps the work on that too.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from mrtree.store import addresses, packs, records
from mrtree.store.database import Database
from mrtree.store.environment import explained
from mrtree.store.lock import without_readers

_WIDEST = b"#widest"
_READER_WAIT = 0.05  # seconds: enough for a `status`, and no delay that a user would notice
_NAMES_HELD = 50_000
_NAMES_TRIED = 1000  # of each `_NAMES_HELD` that are left out
_REPACK_BYTES = 16 << 20  # a run may copy this much, and as much again as it wrote
_SMALL_PACK = 1 << 20
_MOST_SMALL_PACKS = 64


def begin(database: Database, inputs: int, manifest: bytes, exists: Callable[[str], bool]) -> None:
    """Record a run's manifest, of so many `inputs`, as the widest, unless a wider one is still in use."""
    data = database.get(_WIDEST)
    widest = json.loads(data) if data else None
    if widest and inputs < widest["inputs"]:
        left_out = _left_out(database, bytes.fromhex(widest["manifest"]), manifest)
        if any(any(map(exists, names[:: len(names) // _NAMES_TRIED + 1])) for names in left_out):
            if widest["top"] is None:
                # Its run did not finish, so nothing lists what it needs. Keep all that is stored by now.
                kinds = (kind for kind in addresses.SWEPT if kind != addresses.TOP)
                stored = [key for kind in kinds for key in database.keys(kind)]
                widest["top"] = _put_top(database, bytes.fromhex(widest["manifest"]), stored).hex()
                database.put(_WIDEST, records.dump(widest))
            return
    database.put(_WIDEST, records.dump({"inputs": inputs, "manifest": manifest.hex(), "top": None}))


def _batches(names: Iterator[str]) -> Iterator[set[str]]:
    return iter(lambda: set(islice(names, _NAMES_HELD)), set())


def _left_out(database: Database, wider: bytes, narrower: bytes) -> Iterator[list[str]]:
    """Yield the names that only the wider manifest has, in batches, without holding either manifest."""

    def names(manifest: bytes) -> Iterator[str]:
        return records.read_manifest(database, manifest)

    def candidates() -> Iterator[str]:
        # Two manifests are mostly in the same order, so one pass rules out nearly every name.
        others = _batches(names(narrower))
        before: set[str] = set()
        here = next(others, set())
        for batch in _batches(names(wider)):
            after = next(others, set())
            yield from batch - here - before - after
            before, here = here, after

    for batch in _batches(candidates()):
        batch.difference_update(names(narrower))
        yield sorted(batch)


def _put_top(database: Database, manifest: bytes, needs: list[bytes]) -> bytes:
    top = addresses.TOP + addresses.block_id(b"".join([manifest, *needs]))
    database.put(top, b"", [manifest, *needs])
    return top


def collect(database: Database, manifest: bytes, needs: list[bytes], generation: str) -> None:
    """Delete what neither this complete run nor the widest run uses. `needs` lists this run's own entries.

    If the store is being read, nothing is deleted, and the next complete run does it.
    """
    top = _put_top(database, manifest, needs)
    widest = json.loads(database.get(_WIDEST) or b"")
    if widest["manifest"] == manifest.hex():
        widest["top"] = top.hex()
        database.put(_WIDEST, records.dump(widest))
    database.commit()
    with explained(database.folder, "clean"), without_readers(database.folder, _READER_WAIT) as alone:
        if not alone:
            return
        live = _reachable(database, [top, bytes.fromhex(widest["top"])])
        for kind in addresses.SWEPT:
            database.delete(key for key in database.keys(kind) if key not in live)
        current = addresses.notes(generation)
        database.delete(key for key in database.keys(addresses.NOTE) if not key.startswith(current))
        database.commit()
        collect_packs(database, most_dead=0.5, budget=_REPACK_BYTES + database.packed_bytes)


def _reachable(database: Database, tops: Iterable[bytes]) -> set[bytes]:
    live: set[bytes] = set()
    found = set(tops)
    while found:
        live |= found
        found = database.needs(found) - live
    return live


def collect_packs(database: Database, *, most_dead: float, budget: float) -> None:
    """Delete the packs that no entry names, and rewrite those whose share of garbage is over `most_dead`.

    At most `budget` bytes are copied. The caller has committed, and is `without_readers`.
    """
    database.end_pack()
    if not (sizes := packs.sizes(database.folder)):
        return
    locations = database.all_locations()
    used: Counter[bytes] = Counter()
    for location in locations.values():
        used[packs.pack_of(location)] += packs.length_of(location)
    for pack in sizes.keys() - used.keys():  # first, to make room for the copies
        os.unlink(packs.path(database.folder, pack))
        del sizes[pack]

    # Each rerun adds a few small packs. Merging them keeps their number from growing without end.
    merge_small = sum(size < _SMALL_PACK for size in sizes.values()) > _MOST_SMALL_PACKS
    chosen = set()
    for pack in sorted(sizes, key=used.__getitem__):
        wasteful = used[pack] < sizes[pack] * (1 - most_dead) or (merge_small and sizes[pack] < _SMALL_PACK)
        if wasteful and used[pack] <= budget:
            budget -= used[pack]
            chosen.add(pack)
    for key, location in locations.items():
        if packs.pack_of(location) in chosen:
            database.repack(key, location)
    database.commit()
    for pack in chosen:
        os.unlink(packs.path(database.folder, pack))
