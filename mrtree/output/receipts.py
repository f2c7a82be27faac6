"""Receipts: the store's record of each file that a job wrote.

A receipt tells the job's own files from the user's, and an up-to-date file from a stale one. It outlives
`--fresh` and garbage collection, because the file does too.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from mrtree.deps import cache_key
from mrtree.sources.urls import is_url, resolved

if TYPE_CHECKING:
    from mrtree.store.database import Database

PREFIX = b"W"


class Receipt(NamedTuple):
    """One file that the job wrote. The last four fields are for `--map-output`."""

    path: str
    stamp: str
    # A receipt is stored just before the new file is renamed into place. After a kill between the two, the
    # file with this stamp is still there.
    replaced: str | None = None
    pattern: str | None = None
    input: str | None = None
    version: str = ""  # of the input and the code that made it
    folder: str = ""  # the working folder, where a relative `input` starts

    @property
    def address(self) -> bytes:
        return address(self.path)

    def dump(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def load(cls, data: bytes) -> Receipt:
        return cls(*json.loads(data))

    def covers(self, stamp: str | None) -> bool:
        """Whether a file with this stamp is one that the job wrote."""
        return stamp is not None and stamp in (self.stamp, self.replaced)


def address(path: str) -> bytes:
    return PREFIX + cache_key(path if is_url(path) else os.path.normpath(path))


def all_receipts(database: Database) -> list[Receipt]:
    return list(map(Receipt.load, database.values(PREFIX)))


def stamp_of(path: str) -> str | None:
    """Return a file's size and modification time, or an object's size and ETag. None if it is absent."""
    if is_url(path):
        from mrtree.output import remote

        return remote.version(path)
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return f"{found.st_size} {found.st_mtime_ns}"


def mark(path: str, owner: str, final: str) -> None:
    """Note on a local file itself who wrote it, for runs that lack its receipt, if that can be done.

    `owner` is a job's id or the name of a `{shard}` pattern, and `final` is the path that the file will have.
    """
    with suppress(OSError, AttributeError):  # only Linux has this function
        os.setxattr(path, _attribute(owner), cache_key(stamp_of(path), os.path.basename(final)))


def is_marked(path: str, owner: str) -> bool:
    """Return whether `owner` wrote a file, and it still has the name and stamp that it was written with."""
    try:
        return os.getxattr(path, _attribute(owner)) == cache_key(stamp_of(path), os.path.basename(path))
    except (OSError, AttributeError):
        return False


def _attribute(owner: str) -> str:
    return "user.mrtree." + cache_key(owner).hex()


def written_by(database: Database) -> Callable[[str], bool]:
    """Return a test for the files that this job wrote and nobody changed, however they are spelled."""
    known = all_receipts(database)

    def is_own(path: str) -> bool:
        stamp = stamp_of(path)
        return any(it.covers(stamp) and resolved(it.path) == resolved(path) for it in known)

    return is_own
