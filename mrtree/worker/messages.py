"""What the coordinator and a worker say to each other. A worker's messages arrive in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from mrtree.blocks.codec import Run
    from mrtree.options import Options
    from mrtree.plan.limits import Request
    from mrtree.plan.stage import JobSpec, ModuleSources
    from mrtree.plan.tasks import Checkpoint, Death, Map, Merge, TaskFailure
    from mrtree.sources.items import Items

# To a worker


@dataclass(frozen=True)
class WorkerConfig:
    """The first message."""

    spec: JobSpec
    options: Options
    sources: ModuleSources
    folder: str  # the working folder
    path: list[str]  # `sys.path`
    store: str | None  # None if the worker may not open it, and must ask for what it needs
    run_id: str
    epoch: str
    env: Mapping[str, str | None] = field(default_factory=dict)  # the variables that the job depends on
    required_paths: Sequence[str] = ()  # some of the files that every worker must see


@dataclass(frozen=True)
class StageTask:
    """A `Map` or a `Merge`, with what the scheduler does not know of it."""

    id: int  # unique in the run
    task: Map | Merge
    stage: int
    timeout: float | None
    concurrency: int | None = None  # if this is a Map whose calls run side by side
    items: Items | None = None
    eras: tuple[bytes, ...] = ()  # of the function: see `store.ledger.Ledger`
    recall: bool = False  # whether to look each call up first
    shared: str | None = None  # the file that holds what `shared` made
    for_stage: bool = False  # whether a later stage reads this one's result

    @property
    def alone(self) -> bool:
        return self.task.alone


@dataclass(frozen=True)
class FunctionTask:
    """A function of mrtree's own, to be called in a worker."""

    id: int
    function: Callable[[Any], Any]
    argument: Any


Task = StageTask | FunctionTask


class Reply(NamedTuple):
    ticket: int
    value: Any


# From a worker


class Ready(NamedTuple):
    """It has loaded the job."""


class Put(NamedTuple):
    address: bytes
    data: bytes
    needs: Sequence[bytes] = ()


class Fetch(NamedTuple):
    addresses: Sequence[bytes]


class AddToCounter(NamedTuple):
    name: str
    amount: int


class Ask(NamedTuple):
    """Answered by a `Reply`."""

    ticket: int
    question: Fetch | AddToCounter | Request


class Release(NamedTuple):
    ticket: int  # of a permit


class Succeeded(NamedTuple):
    """A call has, though its piece may be long in coming."""


class Mapped(NamedTuple):
    id: int
    checkpoint: Checkpoint


class CallFailed(NamedTuple):
    id: int
    failure: TaskFailure


class Printed(NamedTuple):
    id: int
    text: bytes


class Dispatched(NamedTuple):
    """The task has no more calls to start, so the worker can take another."""

    id: int


class Done(NamedTuple):
    """The end of a `Map`, a `Merge` or an `Errand`."""

    id: int
    seconds: float = 0.0
    slowest: Sequence[tuple[float, int | str]] = ()  # (seconds, a position or a merge's key)
    run: Run = ()
    failures: Sequence[TaskFailure] = ()
    value: Any = None


class Fatal(NamedTuple):
    """The job cannot go on."""

    error: Exception


# From an engine, about a worker


class Died(NamedTuple):
    id: int
    death: Death


class Gone(NamedTuple):
    """Follows the `Died` of each of its tasks."""


Message = (
    Ready
    | Put
    | Ask
    | Release
    | Succeeded
    | Mapped
    | CallFailed
    | Printed
    | Dispatched
    | Done
    | Fatal
    | Died
    | Gone
)
