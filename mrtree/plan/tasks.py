"""The tasks that the scheduler hands out, and what they leave behind: checkpoints, partials and failures."""

from __future__ import annotations

from typing import NamedTuple

from mrtree.blocks.codec import Run
from mrtree.blocks.keys import Rank
from mrtree.frozen import frozen

Tallies = tuple[tuple[str, int], ...]  # counts by name that belong to a result, such as lines left out


class Cause(NamedTuple):
    """Why a call failed."""

    error: str  # one line
    detail: str = ""  # a traceback, or a command's stderr
    sort: str = ""  # equal for calls that failed the same way


class TaskFailure(NamedTuple):
    """A failed range of calls, or one key that failed in a merge.

    Many failed lines of one item may be a single one of these: `calls` counts them, and `block` is where
    the store has the list. So they take no memory in the coordinator.
    """

    start: int
    stop: int
    cause: Cause
    whole: bool = False  # the item itself failed, so none of its calls count
    final: bool = False  # trying again cannot help
    key: str | None = None
    calls: int = 1
    block: bytes = b""

    @property
    def in_merge(self) -> bool:
        return self.start == self.stop


@frozen
class Checkpoint:
    """What the calls from `start` to `stop` gave. A leaf is made of checkpoints."""

    start: int
    stop: int
    runs: tuple[Run, ...] = ()
    sealed: bool = True  # whether its runs can be a leaf's partial as they are
    calls: int = 0  # that succeeded
    failures: tuple[TaskFailure, ...] = ()  # those that did not end the checkpoint
    needs: tuple[bytes, ...] = ()  # the addresses of its slow calls
    by_older_code: bool = False  # whether older code made any of it
    lasting: bool = False  # whether it is worth keeping when its leaf is done
    address: bytes = b""  # in the store
    cached_calls: int = 0  # of its calls, those that this run found in the call cache
    reads: int = 0  # `deps.reads` flags: what its calls read of their inputs
    digests: bytes = b""  # the hash of each of its files, if all were read whole
    tallies: Tallies = ()
    first_key: bytes = b""  # the cache keys of its first item, and of all its items
    items_key: bytes = b""


@frozen
class Partial:
    """A shard's result. It is stored under `fingerprint`, and the parent's is made from `identity`.

    The two differ if something in this very shard failed, or if it is also known by its files' content.
    """

    fingerprint: bytes
    identity: bytes
    run: Run
    calls: int = 0
    failures: tuple[TaskFailure, ...] = ()
    needs: tuple[bytes, ...] = ()  # the addresses of other entries to keep with it
    tallies: Tallies = ()
    reached: Rank | None = None  # of a key range that was merged only up to this key


@frozen
class Map:
    """A task that calls a stage's function at the positions from `start` to `stop` of one leaf."""

    id: int
    shard: int  # its number among `Scheduler.shards`
    start: int
    stop: int
    again: bool = False  # some of these calls were made before, in a worker that was lost
    alone: bool = False  # no other task may share its worker
    clean: bool = False  # and no other task may have used that worker
    last_try: bool = True  # no retries are left, so a batch that fails is halved


@frozen
class Merge:
    """A task that joins the keys from `low` up to `high` of some sorted runs."""

    id: int
    shard: int
    runs: tuple[Run, ...]
    low: Rank | None
    high: Rank | None
    leaf: bool
    root: bool
    alone: bool = False
    clean: bool = False


@frozen
class Death:
    """Why a task was lost (a crash, kill or time-out), and which calls were running."""

    cause: Cause | None  # None if a machine was lost, which says nothing about the task
    calls: tuple[int, ...] = ()  # the positions that were in flight
    reading: int | None = None  # or the position of the item that was being read
    timed_out: bool = False  # the one call in flight is known to have taken too long
    key: str | None = None  # that a merge was on
