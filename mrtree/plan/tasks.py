"""The two tasks, and what they leave behind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_128_digest

from mrtree.blocks.codec import Run
from mrtree.blocks.keys import Rank


def fingerprint(*parts: object) -> bytes:
    """Of strings, bytes, numbers, None, and lists or tuples of these."""
    return xxh3_128_digest(ascii(parts).encode())


class Cause(NamedTuple):
    error: str  # one line
    detail: str = ""  # a traceback, or a command's stderr
    sort: str = ""  # equal for calls that failed the same way


class TaskFailure(NamedTuple):
    """Positions that gave nothing, or with `key`, a key that a merge lost."""

    start: int
    stop: int
    cause: Cause
    whole: bool = False  # the item itself failed, so none of its calls count
    final: bool = False  # trying again cannot help
    key: str | None = None

    @property
    def in_merge(self) -> bool:
        return self.start == self.stop


@dataclass(frozen=True)
class Checkpoint:
    """What the calls from `start` to `stop` gave. It is a checkpoint: a leaf is made of pieces."""

    start: int
    stop: int
    runs: tuple[Run, ...] = ()
    sealed: bool = True  # whether its one run can be a leaf's partial as it is
    calls: int = 0  # that succeeded
    failures: tuple[TaskFailure, ...] = ()  # failures that did not end the piece
    keeps: tuple[bytes, ...] = ()  # the stored results of its slow calls
    kept: bool = False  # whether older code made any of it
    lasting: bool = False  # whether it is worth keeping when its leaf is done
    address: bytes = b""  # in the store
    recalled: int = 0  # of its calls, those that this run found stored


@dataclass(frozen=True)
class Partial:
    """A shard's result. `identity` is what the parent's fingerprint is made from.

    It equals `fingerprint` unless something in this very shard failed.
    """

    fingerprint: bytes
    identity: bytes
    run: Run
    calls: int = 0
    failures: tuple[TaskFailure, ...] = ()
    keeps: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Map:
    id: int
    path: str
    start: int
    stop: int
    again: bool = False  # some of these calls were made before, in a worker that was lost
    alone: bool = False  # no other task may share its worker
    clean: bool = False  # and no other task may have used that worker


@dataclass(frozen=True)
class Merge:
    id: int
    path: str
    runs: tuple[Run, ...]
    low: Rank | None
    high: Rank | None
    leaf: bool
    root: bool
    alone: bool = False
    clean: bool = False


@dataclass(frozen=True)
class Death:
    """How a task ended that its worker could not end."""

    cause: Cause | None  # None if machinery was lost, which says nothing about the task
    calls: tuple[int, ...] = ()  # the positions that were in flight
    reading: int | None = None  # or the position of the item that was being read
    timed_out: bool = False  # the one call in flight is known to have taken too long
    key: str | None = None  # that a merge was on
