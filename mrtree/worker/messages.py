"""The messages between the coordinator and a worker. A worker's messages arrive in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree.frozen import frozen

if TYPE_CHECKING:
    from mrtree.blocks.codec import Run
    from mrtree.deps.format_1 import Format1Keys
    from mrtree.deps.modules import Import
    from mrtree.options import Options
    from mrtree.plan.limits import PermitRequest
    from mrtree.plan.stage import JobSpec, ModuleSources
    from mrtree.plan.tasks import Checkpoint, Death, Map, Merge, TaskFailure
    from mrtree.sources.items import LeafItems

# To a worker


@frozen
class WorkerConfig:
    """The first message of a run: all that a worker needs to load the job and reach the store."""

    spec: JobSpec
    options: Options
    sources: ModuleSources
    folder: str  # the working folder
    path: list[str]  # `sys.path`
    store: str | None  # None if the worker may not open it, and must ask for what it needs
    run_id: str
    generation: str  # of the cache; --fresh replaces it
    env: Mapping[str, str | None] = field(default_factory=dict)  # the variables that the job depends on
    required_paths: Sequence[str] = ()  # some of the files that every worker must see
    stdin: str | None = None  # the file that holds the input "-"
    job_folder: str | None = None  # the store's folder, if the worker is on the same machine
    first_input: str = ""  # the first INPUT argument, whose reader a worker may import ahead


class CallLookUp(NamedTuple):
    """How a map task looks its calls up in the call cache."""

    reads: tuple[int, ...]  # the `deps.reads` flags that stored results have
    format_1: Format1Keys | None = None


@frozen
class StageTask:
    """A `Map` or a `Merge`, with what the scheduler does not know of it."""

    id: int  # unique in the run
    task: Map | Merge
    stage: int
    timeout: float | None
    concurrency: int | None = None  # if this is a Map whose calls run side by side
    leaf: LeafItems | None = None  # of a Map, and of a Merge that writes an input's file
    first: int = 0  # the number of that leaf's first item
    versions: tuple[bytes, ...] = ()  # of the function: see `store.results.ReuseRules`
    look_up: CallLookUp | None = None  # None if no call is worth looking up
    shared: str | None = None  # the file that holds what `shared` made
    for_stage: bool = False  # whether a later stage reads this one's result
    streams: bool = False  # whether somebody waits for each result
    failed_inputs: bytes = b""  # the block that `context.failed_inputs` reads
    path: str = ""  # the shard's name, for messages

    @property
    def alone(self) -> bool:
        return self.task.alone


@frozen
class FunctionTask:
    """A task that is one call of a function of mrtree's own: List, Probe, Share or Encode."""

    id: int
    function: Callable[[Any], Any]
    argument: Any


Task = StageTask | FunctionTask


class Reply(NamedTuple):
    """The answer to an `Ask`."""

    ticket: int
    value: Any


# From a worker


class Ready(NamedTuple):
    """Reports that the worker has loaded the job."""


class Put(NamedTuple):
    """Asks the coordinator to store an entry."""

    address: bytes
    data: bytes
    needs: Sequence[bytes] = ()
    located: bool = False  # `data` is where the worker has written the entry in a pack file
    call_of: int | None = (
        None  # the number of its leaf, if it is what a checkpoint will name for one slow call
    )


class Fetch(NamedTuple):
    """Asks for entries of the store. With `located`, a `Location` may come in place of one's data."""

    addresses: Sequence[bytes]
    located: bool = False


class Location(NamedTuple):
    """Where an entry is in a pack file."""

    location: bytes


class AddToCounter(NamedTuple):
    """Adds to one of the run's counters, and asks for its total."""

    name: str
    amount: int


class Ask(NamedTuple):
    """A question, which is answered by a `Reply` with the same ticket."""

    ticket: int
    question: Fetch | AddToCounter | PermitRequest


class Release(NamedTuple):
    """Gives back a permit."""

    ticket: int


class Succeeded(NamedTuple):
    """Reports a successful call before its checkpoint is written."""


class Imported(NamedTuple):
    """Reports a local module that the job imported as it ran."""

    found: Import


class PageListed(NamedTuple):
    """Reports the next page of inputs that a List task has found."""

    page: Any


class Mapped(NamedTuple):
    """Reports a map task's next checkpoint."""

    id: int
    checkpoint: Checkpoint


class CallFailed(NamedTuple):
    """Reports that a map task's next call failed."""

    id: int
    failure: TaskFailure


class Printed(NamedTuple):
    """Reports what a task's calls printed."""

    id: int
    text: bytes


class Dispatched(NamedTuple):
    """Reports that a task has no more calls to start, so that the worker can take another."""

    id: int


class Done(NamedTuple):
    """Reports the end of a task."""

    id: int
    seconds: float = 0.0
    slowest: Sequence[tuple[float, int | str]] = ()  # (seconds, a position or a merge's key)
    run: Run = ()
    failures: Sequence[TaskFailure] = ()
    value: Any = None  # a function's result; of a merge that stopped early, the rank of the next key


class Fatal(NamedTuple):
    """Reports that the job cannot go on."""

    error: Exception


# From an engine, about a worker


class Died(NamedTuple):
    """Reports that a task was lost with its worker."""

    id: int
    death: Death


class Gone(NamedTuple):
    """Reports that a worker is gone. It follows the `Died` of each of its tasks."""


Message = (
    Ready
    | Put
    | Ask
    | Release
    | Succeeded
    | Imported
    | PageListed
    | Mapped
    | CallFailed
    | Printed
    | Dispatched
    | Done
    | Fatal
    | Died
    | Gone
)
