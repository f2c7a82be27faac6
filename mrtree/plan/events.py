"""What a run tells its views. The live tree, plain lines and JSON all come from these events.

Text in an event is the user's own, unescaped: a view passes it through `mrtree.text.printable`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from mrtree.frozen import frozen
from mrtree.plan.tree import Shard

JobState = Literal["running", "complete", "incomplete", "interrupted", "failed"]

# "failed" is a shard that has ended with a failure in or below it that is not tolerated.
ShardState = Literal["waiting", "mapping", "reducing", "done", "failed"]


def shard_path(stage: int, path: str) -> str:
    """The name of a shard in the whole job: `/3/12` in the first stage, `2:/3/12` in the second."""
    return f"{stage + 1}:{path}" if stage else path


@dataclass(frozen=True)
class Failure:
    """A call that failed for good, or a record that could not be read."""

    shard: str  # as `shard_path` spells it
    input: str | None  # None when the call was a combiner's, a reducer's or a chained mapper's
    line: int | None
    error: str  # one line: "KeyError: 'date' (job.py:14)", "killed by SIGSEGV (3 tries)"
    key: str | None = None  # the repr of the key, when there is no input
    traceback: str = ""
    tolerated: bool = False  # settled when the stage ends
    lines: int | None = None  # how much of its input the call covered, if it was a chunk's
    bytes: int | None = None

    @property
    def place(self) -> str:
        if self.input is None:
            return f"key {self.key}" if self.key is not None else f"shard {self.shard}"
        return self.input if self.line is None else f"{self.input}:{self.line}"


@frozen
class RunStarted:
    id: str
    stages: tuple[str, ...]  # their names
    workers: int
    budget: float | None = None  # in dollars
    state_dir: str | None = None  # as it was given


@frozen
class ListingProgress:
    """The first stage's tree is not known yet, and mapping has begun. Sent on each tick until then."""

    inputs: int  # found so far
    done: int = 0
    reused: int = 0
    calls: tuple[str, ...] = ()  # the inputs that are being mapped


@frozen
class Listed:
    """The manifest is known. Until the first stage starts, its inputs are being looked at."""

    inputs: int
    hidden: int  # entries that a walk skipped


@frozen
class StageStarted:
    stage: int
    name: str
    root: Shard
    unit: str  # what `total` counts: "input", "range", "key", "pair" or "item"
    total: int  # progress in items is scaled to this
    bytes: int


@frozen
class ShardChanged:
    """A shard starts as "waiting" with nothing done, and no event says so."""

    stage: int
    path: str  # within the stage's tree
    state: ShardState
    done: float  # of a leaf: its items that are finished or failed. Of others: the share that is merged
    reused: float = 0.0  # the part of `done` that came from the store
    failures: int = 0  # in this shard itself
    seconds: float = 0.0  # of work in this shard itself


@frozen
class Working:
    """What the workers are on just now. It replaces the last such event."""

    stage: int
    calls: Mapping[str, str]  # a leaf's path -> the input that it is mapping
    ahead: Mapping[str, float]  # a leaf's path -> items that running tasks have passed, beyond `done`


@frozen
class Failed:
    stage: int
    path: str
    failure: Failure


@frozen
class Counted:
    """The job's own counters so far: tokens, calls reused, a streaming command's counters."""

    counters: Mapping[str, int]


@frozen
class Notice:
    text: str


@frozen
class RunEnded:
    """The last event, however the run ends. The result is written after it."""

    id: str
    state: JobState
    inputs: int
    reused: int  # inputs
    failed: int  # inputs with a failure that is not tolerated
    tolerated: int  # calls
    rows: int | None  # of the result, if there is one
    depth: int
    seconds: float
    held_up_by: str | None = None  # a sentence on the straggler or hot key, if there was one
    done: int | None = None  # inputs whose work is saved
    tallies: Mapping[str, int] = field(default_factory=dict)
    lost_lines: int = 0  # in chunks whose failure was tolerated
    lost_bytes: int = 0


Event = (
    RunStarted
    | ListingProgress
    | Listed
    | StageStarted
    | ShardChanged
    | Working
    | Failed
    | Counted
    | Notice
    | RunEnded
)


class View(Protocol):
    def __call__(self, event: Event, /) -> None:
        """Called from the coordinator's loop, so it must be quick.

        While tasks run, a `Working` event comes about five times a second, and serves as the clock tick.
        """
