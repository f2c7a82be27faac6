"""A shard's progress, the changes that the scheduler reports, and what it may ask of the result cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mrtree.blocks.codec import Run
from mrtree.blocks.keys import Rank
from mrtree.plan.events import ShardState
from mrtree.plan.positions import Spans
from mrtree.plan.tasks import Checkpoint, Partial, TaskFailure
from mrtree.plan.tree import Leaf, Shard


@dataclass(eq=False)
class ShardStatus:
    """A shard's progress. Only the scheduler changes it. A leaf has no path until the tree is built."""

    number: int
    shard: Shard
    leaf: Leaf  # of a shard above the leaves, an empty one
    spans: Spans
    parent: ShardStatus | None = None
    children: list[ShardStatus] = field(default_factory=list)
    state: ShardState = "waiting"
    done: float = 0.0
    reused: float = 0.0
    seconds: float = 0.0
    failures: list[TaskFailure] = field(default_factory=list)
    partial: Partial | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)
    unfinished: int = 0  # its pending ranges and tasks; or its children; or, in a merge, its key ranges
    merged: dict[Rank, Run] = field(default_factory=dict)  # by the low end of each finished key range
    key_ranges: int = 0

    @property
    def is_root(self) -> bool:
        return self.shard.path == "/"

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "failed")

    @property
    def failed_calls(self) -> int:
        return sum(failure.calls for failure in self.failures)


class PartialMade(NamedTuple):
    """Reports a new partial, to be stored."""

    partial: Partial
    start: int  # the position that its failures count from


class FailureRecorded(NamedTuple):
    """Reports a failure that will not be tried again."""

    shard: ShardStatus
    failure: TaskFailure


class RowsReady(NamedTuple):
    """Reports what the next positions in input order gave. Only a scheduler that `streams` does."""

    start: int
    stop: int
    runs: tuple[Run, ...]
    failures: tuple[TaskFailure, ...]


class TreeBuilt(NamedTuple):
    """Reports that all leaves are known, so that every shard has its path."""

    root: ShardStatus


StateChange = ShardStatus | PartialMade | FailureRecorded | RowsReady | TreeBuilt


class ResultCache(Protocol):
    """All that the scheduler may ask of the store. The scheduler makes no cache key itself."""

    def leaf(self, leaf: ShardStatus) -> Partial | list[Checkpoint]:
        """Return the leaf's stored result, or else its stored checkpoints, in order and not overlapping."""

    def new_leaf(self, leaf: ShardStatus, checkpoints: Sequence[Checkpoint]) -> Partial:
        """Return a partial with no rows yet, with the keys of a leaf that is made of these checkpoints."""

    def parent_key(self, shard: Shard, children: Sequence[bytes]) -> bytes: ...

    def key_range_key(self, identity: bytes, low: Rank | None, high: Rank | None) -> bytes: ...

    def broken_key(self, partial: Partial) -> bytes:
        """Return the cache key of a merge with failures. It is never looked up, so the merge is redone."""

    def partial(self, key: bytes) -> Partial | None: ...


class NoCache:
    """A `ResultCache` that has nothing, for work that is not stored."""

    def leaf(self, leaf: ShardStatus) -> list[Checkpoint]:
        return []

    def new_leaf(self, leaf: ShardStatus, checkpoints: Sequence[Checkpoint]) -> Partial:
        return Partial(b"", b"", ())

    def parent_key(self, shard: Shard, children: Sequence[bytes]) -> bytes:
        return b""

    def key_range_key(self, identity: bytes, low: Rank | None, high: Rank | None) -> bytes:
        return b""

    def broken_key(self, partial: Partial) -> bytes:
        return b""

    def partial(self, key: bytes) -> None:
        return None
