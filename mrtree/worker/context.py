"""What a call can ask of the run that it is part of. Only `source` is public.

A call reaches its run through the one context variable `current`. The other functions are for shell and
model jobs, which therefore need no pool, limit or cache of their own. They may block, so they are for
threads, not for an event loop.
"""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree.deps import keys, reads
from mrtree.plan.limits import PermitRequest
from mrtree.plan.positions import ITEM
from mrtree.sources.items import Items, ListedItems
from mrtree.store import addresses
from mrtree.worker.messages import AddToCounter, Fetch, Put, Release, StageTask, WorkerConfig

if TYPE_CHECKING:
    from pathlib import Path

    from mrtree.formats import Scratch
    from mrtree.options import Options
    from mrtree.plan.stage import Plan
    from mrtree.sources.inputs import Sources
    from mrtree.worker.link import Link

_FIELD_READS = {
    "path": reads.NAME | reads.STAMP,
    "line": reads.LINE,
    "root": reads.ROOT,
    "delimiter": reads.DELIMITER,
}
_SOURCE_READS = {
    **_FIELD_READS,
    **dict.fromkeys(("__dict__", "__getstate__"), sum(_FIELD_READS.values())),
    "name": reads.NAME,
}


class _Recorded:
    """Holds what a `SourceInfo` has beside its fields, where `vars` and `astuple` do not see it."""

    __slots__ = ("_name", "_note")


@dataclass(frozen=True)
class SourceInfo(_Recorded):
    """Where a mapper's argument came from. The result depends on just the fields that the mapper reads."""

    path: Path
    line: int | None  # of a line or a record
    root: str  # the INPUT argument, or the manifest file
    delimiter: str | None = None  # of a table

    @property
    def name(self) -> str:
        """The input as it is listed: a path, a URL, or a member of an archive."""
        return getattr(self, "_name", None) or str(self.path or "")

    def __getattribute__(self, name: str) -> Any:
        if name in _SOURCE_READS and (note := getattr(self, "_note", None)):
            note(_SOURCE_READS[name])
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceInfo, (self.path, self.line, self.root, self.delimiter)


class RunContext:
    """One process's handles on a run: the plan, the link to the coordinator, and the open sources."""

    def __init__(self, plan: Plan, config: WorkerConfig, link: Link, slot: int, scratch: str) -> None:
        self.plan, self.config, self.link, self.slot = plan, config, link, slot
        self.scratch = scratch  # a folder of this worker's own

    @property
    def _shared_scratch(self) -> str:
        folder = self.config.job_folder
        return f"{folder}/scratch" if folder else self.scratch

    @cached_property
    def sources(self) -> Sources:
        from mrtree.sources.inputs import Sources

        folder = self.config.job_folder
        return Sources(
            self._shared_scratch, f"{folder}/indexes" if folder and not self.config.options.fresh else None
        )

    @cached_property
    def reader_scratch(self) -> Scratch:
        from mrtree.formats import Scratch

        return Scratch(self._shared_scratch)

    def close(self) -> None:
        for name in "sources", "reader_scratch":
            if opened := vars(self).pop(name, None):
                opened.close()


@dataclass(eq=False, repr=False)
class TaskLog:
    """What the calls of one task have read of `source()`, and what they have tallied."""

    reads: set[int] = field(default_factory=set)  # `deps.reads` flags
    tallies: list[tuple[int, str, int]] = field(default_factory=list)  # (position, name, amount)


@dataclass(eq=False)
class CallContext:
    """The call that a thread or a coroutine is in. Calls that follow one another share one of these."""

    run: RunContext
    task: StageTask | None = None
    items: Items | None = None
    position: Callable[[], int] = int
    slot: int = 1  # from 1, and unique among the calls in flight
    log: TaskLog = field(default_factory=TaskLog)
    delimiter: str | None = None  # of the table that is being read
    on_timeout: Callable[[], None] | None = None  # ends what a thread that is given up on has started
    batch: tuple[int, Sequence[int]] = (0, ())  # the positions of a batch's records: a base, and offsets
    _last_read: tuple[int, int] = (-1, 0)  # a position, and what its call has read

    @property
    def item(self) -> int:
        return self.position() // ITEM

    def at(self, position: int, slot: int, delimiter: str | None) -> CallContext:
        """Return the context of one call that runs beside the task's others."""
        return CallContext(self.run, self.task, self.items, lambda: position, slot, self.log, delimiter)

    def note_read(self, flags: int) -> None:
        position = self.position()
        self._last_read = position, flags | self.reads_at(position)
        self.log.reads.add(flags)

    def reads_at(self, position: int) -> int:
        """Return what the latest call, which was at `position`, has read of `source()`."""
        return self._last_read[1] if self._last_read[0] == position else 0


current: ContextVar[CallContext] = ContextVar("mrtree call")


def _note_fork() -> None:
    """Take a call that forks to have read all about its input, since what the child reads is not seen."""
    if call := current.get(None):
        call.note_read(sum(_FIELD_READS.values()))


os.register_at_fork(before=_note_fork)


@contextmanager
def entered(call: CallContext) -> Iterator[CallContext]:
    """Make `call` the current context."""
    token = current.set(call)
    try:
        yield call
    finally:
        current.reset(token)


def this_run() -> RunContext:
    if (call := current.get(None)) is None:
        raise RuntimeError("this works only inside a running job")
    return call.run


def source() -> SourceInfo:
    """Return the input, and the line in it, that the mapper is being called with."""
    from pathlib import Path

    call = current.get(None)
    if call is None or not isinstance(call.items, ListedItems):
        raise RuntimeError("mrtree.source() works only in a mapper that is reading the job's inputs")
    position = call.position()
    name, line, _ = call.items.place(position)
    found = SourceInfo(Path(name or ""), line, call.items.root(position // ITEM), call.delimiter)
    object.__setattr__(found, "_name", name)
    object.__setattr__(found, "_note", call.note_read)
    return found


class CurrentInput(NamedTuple):
    """The input that a --map-output file is being made of."""

    name: str
    number: int
    root: str
    version: bytes  # of the input and the code


def current_input() -> CurrentInput:
    call = current.get()
    items = call.items
    assert call.task and isinstance(items, ListedItems)
    if call.run.plan.stages[call.task.stage].writer:  # the leaf is one input
        item, stop, number = items.first, items.first + items.count, call.task.task.shard
    else:
        item, stop, number = call.item, call.item + 1, call.item
    version = keys.input_version(call.task.versions[0], items.facts(item, stop))
    return CurrentInput(items.input(item), number, items.root(item), version)


def failed_inputs() -> list[tuple[str, str]]:
    """Return the name and error of each input or key that has failed so far. See `Stage.sees_failures`."""
    call = current.get(None)
    if not (call and call.task and call.task.failed_inputs):
        return []
    failed: list[tuple[str, str]] = pickle.loads(call.run.link.get(call.task.failed_inputs))
    return failed


def tally(name: str, amount: int = 1) -> None:
    """Add to a count that is stored with the call's result, so that a rerun reports it too."""
    if call := current.get(None):
        call.log.tallies.append((call.position(), name, amount))


@contextmanager
def permit(pool: str, limit: int | None, costs: Sequence[tuple[str, float]] = ()) -> Iterator[int]:
    """Hold a slot of a job-wide pool. Each grant moves each meter on by its seconds, and waits for it."""
    link = this_run().link
    ticket, grant = link.ask(PermitRequest(pool, limit, tuple(costs)))
    try:
        time.sleep(grant.wait)
        yield grant.slot
    finally:
        link.send(Release(ticket))


def look_up(key: bytes) -> bytes | None:
    """Return what was stored with `keep`."""
    run = this_run()
    found: bytes | None = run.link.ask(Fetch([addresses.entry(run.config.generation, key)])).value[0]
    return found


def keep(key: bytes, value: bytes) -> None:
    """Store a cache entry, which is committed at once and kept until --fresh."""
    run = this_run()
    run.link.send(Put(addresses.entry(run.config.generation, key), value))


def count(name: str, amount: int) -> int:
    """Add to one of this run's counters, and return its total. One that starts with _ is not shown."""
    total: int = this_run().link.ask(AddToCounter(name, amount)).value
    return total


def run_id() -> str:
    return this_run().config.run_id


def options() -> Options:
    return this_run().config.options


def blocks() -> Link:
    """Return the way to read and write the store's blocks."""
    return this_run().link


def scratch() -> str:
    """Return a folder of this worker's own. It is removed after the worker, however that ends."""
    return this_run().scratch
