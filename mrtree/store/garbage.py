"""Garbage collection: deleting the entries and pack files that the latest complete run does not use.

A run on some of a job's inputs must not drop the work on the others. So the store also keeps the work of a
few earlier manifests, each for as long as one of its inputs still exists that later runs leave out.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from mrtree.store import addresses, packs, records
from mrtree.store.database import Database
from mrtree.store.environment import explained
from mrtree.store.lock import without_readers

_MANIFESTS = b"#widest"
_MOST_MANIFESTS = 8  # beyond that, the one with the fewest inputs is forgotten
_READER_WAIT = 0.05  # seconds: enough for a `status`, and no delay that a user would notice
_NAMES_HELD = 50_000
_NAMES_TRIED = 1000  # of each `_NAMES_HELD` that are left out
_REPACK_BYTES = 16 << 20  # a run may copy this much, and as much again as it wrote
_SMALL_PACK = 1 << 20
_MOST_SMALL_PACKS = 64


def begin(database: Database, inputs: int, manifest: bytes, exists: Callable[[str], bool]) -> None:
    """Remember a run's manifest, of so many `inputs`, and forget the earlier ones that add nothing to it."""
    remembered = _remembered(database)
    others = [
        it
        for it in remembered
        if it["manifest"] != manifest.hex()
        and any(
            any(map(exists, names[:: len(names) // _NAMES_TRIED + 1]))
            for names in _left_out(database, bytes.fromhex(it["manifest"]), manifest)
        )
    ]
    others = sorted(others, key=itemgetter("inputs"))[1 - _MOST_MANIFESTS :]
    for other in others:
        if other["top"] is None:
            # Its run did not finish, so nothing lists what it needs. Keep all that is stored by now.
            kinds = (kind for kind in addresses.COLLECTED if kind != addresses.TOP)
            stored = [key for kind in kinds for key in database.keys(kind)]
            other["top"] = _put_top(database, bytes.fromhex(other["manifest"]), stored).hex()
    latest = {"inputs": inputs, "manifest": manifest.hex(), "top": None}
    database.put(_MANIFESTS, records.dump([*others, latest]))


def _remembered(database: Database) -> list[dict[str, Any]]:
    """Return the remembered manifests, with the latest run's last. Format 1 had only one."""
    stored = json.loads(database.get(_MANIFESTS) or b"[]")
    return stored if isinstance(stored, list) else [stored]


def _batches(names: Iterator[str]) -> Iterator[set[str]]:
    return iter(lambda: set(islice(names, _NAMES_HELD)), set())


def _left_out(database: Database, earlier: bytes, latest: bytes) -> Iterator[list[str]]:
    """Yield the names that only the earlier manifest has, in batches, without holding either manifest."""

    def names(manifest: bytes) -> Iterator[str]:
        pages = records.manifest_pages(database, manifest, earlier if manifest == latest else latest)
        return chain.from_iterable(names for names, _ in pages)

    def candidates() -> Iterator[str]:
        # Two manifests are mostly in the same order, so one pass rules out nearly every name.
        others = _batches(names(latest))
        before: set[str] = set()
        here = next(others, set())
        for batch in _batches(names(earlier)):
            after = next(others, set())
            yield from batch - here - before - after
            before, here = here, after

    for batch in _batches(candidates()):
        batch.difference_update(names(latest))
        yield sorted(batch)


def _put_top(database: Database, manifest: bytes, needs: list[bytes]) -> bytes:
    top = addresses.TOP + addresses.block_id(b"".join([manifest, *needs]))
    database.put(top, b"", [manifest, *needs])
    return top


def collect(database: Database, manifest: bytes, needs: list[bytes], generation: str) -> None:
    """Delete what no remembered manifest's run uses. `needs` lists the entries of this complete run.

    If the store is being read, nothing is deleted, and the next complete run does it.
    """
    remembered = _remembered(database)
    remembered[-1]["top"] = _put_top(database, manifest, needs).hex()
    database.put(_MANIFESTS, records.dump(remembered))
    database.commit()
    with explained(database.folder, "clean"), without_readers(database.folder, _READER_WAIT) as alone:
        if not alone:
            return
        live = _reachable(database, [bytes.fromhex(it["top"]) for it in remembered])
        for kind in addresses.COLLECTED:
            database.delete(key for key in database.keys(kind) if key not in live)
        current = addresses.entries(generation)
        database.delete(key for key in database.keys(addresses.ENTRY) if not key.startswith(current))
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
