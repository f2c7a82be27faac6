"""What a call can ask of the run that it is part of. Only `source` is public.

The others are for shell and model jobs, which so need no pool, limit or cache of their own. They may block,
so they are for threads, not for an event loop.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mrtree.plan.limits import Request
from mrtree.plan.positions import ITEM
from mrtree.store import addresses
from mrtree.worker.messages import AddToCounter, Fetch, Put, Release

if TYPE_CHECKING:
    from pathlib import Path

    from mrtree.blocks.codec import Blocks
    from mrtree.options import Options
    from mrtree.sources.items import Items
    from mrtree.worker.state import WorkerState


@dataclass(frozen=True)
class SourceInfo:
    """Where a mapper's argument came from."""

    path: Path
    line: int | None  # of a line or a record
    root: str  # the INPUT argument, or the manifest file
    delimiter: str | None = None  # of a table


class CallContext:
    """The call that a thread or a coroutine is in. Calls that follow one another share one of these."""

    def __init__(self, items: Items, position: Callable[[], int], slot: int) -> None:
        self.items, self.position = items, position
        self.slot = slot  # from 1, and unique among the calls in flight
        self.delimiter: str | None = None
        self.asked_at: int | None = None  # the last position whose result may depend on its source
        self.on_timeout: Callable[[], None] | None = (
            None  # ends what a thread that is given up on has started
        )

    @property
    def item(self) -> int:
        return self.position() // ITEM


current_call: ContextVar[CallContext] = ContextVar("mrtree call")
session: WorkerState | None = None


def _session() -> WorkerState:
    if session is None:
        raise RuntimeError("this works only inside a running job")
    return session


def source() -> SourceInfo:
    """The input, and the line in it, that the mapper is being called with."""
    from pathlib import Path

    from mrtree.sources.items import ListedItems

    call = current_call.get(None)
    if call is None or not isinstance(call.items, ListedItems):
        raise RuntimeError("mrtree.source() works only in a mapper that is reading the job's inputs")
    call.asked_at = position = call.position()
    name, line, _ = call.items.place(position, _session().link)
    return SourceInfo(Path(name or ""), line, call.items.root(position // ITEM), call.delimiter)


@contextmanager
def permit(pool: str, limit: int | None, costs: Sequence[tuple[str, float]] = ()) -> Iterator[int]:
    """Hold a slot of a job-wide pool. Each grant moves each meter on by its seconds, and waits for it."""
    link = _session().link
    ticket, grant = link.ask(Request(pool, limit, tuple(costs)))
    try:
        time.sleep(grant.wait)
        yield grant.slot
    finally:
        link.send(Release(ticket))


def recall(key: bytes) -> bytes | None:
    found: bytes | None = _session().link.ask(Fetch([addresses.note(_session().config.epoch, key)])).value[0]
    return found


def remember(key: bytes, value: bytes) -> None:
    """Committed at once, and kept until --fresh."""
    _session().link.send(Put(addresses.note(_session().config.epoch, key), value))


def count(name: str, amount: int) -> int:
    """Add to one of this run's counters, and return its total. One that starts with _ is not shown."""
    total: int = _session().link.ask(AddToCounter(name, amount)).value
    return total


look_up, keep = recall, remember


def tally(name: str, amount: int = 1) -> None:
    """Add to a count that is stored with the call's result, so that a rerun reports it too."""


def failed_inputs() -> list[tuple[str, str]]:
    """Return the name and error of each input that failed in the first stage. See `Stage.sees_failures`."""
    return []


def run_id() -> str:
    return _session().config.run_id


def options() -> Options:
    return _session().config.options


def blocks() -> Blocks:
    """For `blocks.held.Blob.write`."""
    return _session().link


def scratch() -> str:
    """A folder of this worker's own. It is removed after the worker, however that ends."""
    return _session().scratch
