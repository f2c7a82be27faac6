"""Dropping superseded work: whatever cannot be reached from the latest complete run.

A run on some of a job's inputs must not drop the work on the others. So the store also remembers the widest
manifest, for as long as any of the inputs that later runs leave out still exists, and keeps what that needs.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from itertools import islice

from mrtree.store import addresses, records
from mrtree.store.database import Database

_WIDEST = b"#widest"


def begin(database: Database, names: list[str], manifest: bytes, exists: Callable[[str], bool]) -> None:
    """Note a run's manifest before its work starts."""
    if (data := database.get(_WIDEST)) and len(names) < (widest := json.loads(data))["inputs"]:
        present = set(names)
        before, _ = records.read_manifest(database, bytes.fromhex(widest["manifest"]))
        left_out = [name for name in before if name not in present]
        if any(map(exists, islice(left_out, 0, None, len(left_out) // 1000 + 1))):
            return
    database.put(_WIDEST, records.dump({"inputs": len(names), "manifest": manifest.hex(), "top": None}))


def sweep(database: Database, manifest: bytes, needs: list[bytes], epoch: str) -> None:
    """`needs` is all that the complete run of `manifest` stands on."""
    top = addresses.TOP + addresses.block_id(b"".join(needs))
    database.put(top, b"", [manifest, *needs])
    widest = json.loads(database.get(_WIDEST) or b"")
    if widest["manifest"] == manifest.hex():
        widest["top"] = top.hex()
        database.put(_WIDEST, records.dump(widest))
    database.commit()
    if widest["top"] is None:  # its run did not finish, so there is no telling what it will need
        return
    live = _reachable(database, [top, bytes.fromhex(widest["top"])])
    for kind in addresses.SWEPT:
        database.delete(key for key in database.keys(kind) if key not in live)
    current = addresses.notes(epoch)
    database.delete(key for key in database.keys(addresses.NOTE) if not key.startswith(current))
    database.commit()


def _reachable(database: Database, tops: Iterable[bytes]) -> set[bytes]:
    live: set[bytes] = set()
    fresh = set(tops)
    while fresh:
        live |= fresh
        fresh = database.needs(fresh) - live
    return live
