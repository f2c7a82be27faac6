"""The `Map` task: reading its sections, and reporting on every position of them in order.

How the calls are made is left to a subclass: one by one (`serial`), or side by side (`concurrent`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from time import perf_counter
from typing import Any

from mrtree.blocks.codec import Columns
from mrtree.errors import CallError
from mrtree.plan.positions import ITEM
from mrtree.plan.stage import Stage
from mrtree.plan.tasks import Cause, Map, TaskFailure
from mrtree.sources.file import File
from mrtree.sources.items import ListedItems
from mrtree.sources.stamps import verify_path
from mrtree.worker.arguments import ItemSlice, sections
from mrtree.worker.call_cache import SLOW, CallCache
from mrtree.worker.collect import CallResult, Collector, absorb_after, gather
from mrtree.worker.context import CallContext
from mrtree.worker.errors import blame
from mrtree.worker.link import Link
from mrtree.worker.messages import Done, StageTask
from mrtree.worker.pairs import checked_columns, chunks

CHECKPOINT = 1.7  # seconds: the most work that a kill can cost, beside the calls in flight


def verify(file: File) -> None:
    """A mapper may read its file by its path, so one that was not read through mrtree is checked too."""
    if not file._verified and file._stamp:
        verify_path(file._location, file._stamp)


class MapRunner:
    def __init__(
        self, order: StageTask, stage: Stage, function: Callable[[Any], Any], link: Link, call: CallContext
    ) -> None:
        assert isinstance(order.task, Map) and order.items
        self.order, self.task, self.items = order, order.task, order.items
        self.stage, self.function, self.link, self.call = stage, function, link, call
        self.step = ITEM if self.items.single else 1
        self.call_cache = CallCache(link, stage, self.items, order.eras)
        self.collector = Collector(
            link,
            order.id,
            self.task.start,
            stage.fold,
            lasting=isinstance(self.items, ListedItems) and not self.items.single,
            absorb_after=absorb_after(self.items.single, stage.policy.retries, any(stage.policy.tolerate)),
        )
        self.began = perf_counter()
        self.due = self.began + CHECKPOINT

    def call_all(self, section: ItemSlice, calls: Iterable[tuple[int, Any]]) -> int | None:
        """Returns a position if the task should end there, and leave the rest to be shared out."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Bring all the calls so far to the collector."""
        raise NotImplementedError

    def show_reading(self, position: int) -> None:
        """Put the cursor on an item that is being read."""

    def end_section(self, section: ItemSlice, seconds: float) -> int | None:
        """A slow item gets a piece of its own, so that it is reused whatever happens to its neighbours."""
        slow = seconds > SLOW and isinstance(self.items, ListedItems) and not self.items.single
        if slow or perf_counter() > self.due:
            self.cut(section.stop)
        return section.stop if perf_counter() - self.began > CHECKPOINT else None

    def finish(self, stop: int) -> None:
        self.cut(stop)

    def run(self) -> Done:
        stop = None
        for section in sections(self.items, self.task.start, self.task.stop, self.stage.reading, self.link):
            if stop := self._map_section(section):
                break
        self.finish(stop or self.task.stop)
        return Done(self.order.id, perf_counter() - self.began, self.collector.slowest)

    def cut(self, stop: int) -> None:
        self.catch_up()
        self.collector.cut(stop)
        self.due = perf_counter() + CHECKPOINT

    def _map_section(self, section: ItemSlice) -> int | None:
        began, base = perf_counter(), section.base
        try:
            self.show_reading(section.start)
            feed = section.open()
            if apart := section.apart or feed.fallible:
                self.cut(section.start)
                self.show_reading(section.start)
            self.call.delimiter = feed.delimiter
            for offsets, arguments, unreadable in feed.batches:
                for offset, why in unreadable:
                    cause = blame(CallError(why))
                    self.collector.skip(TaskFailure(base + offset, base + offset + 1, cause, final=True))
                calls: Iterable[tuple[int, Any]] = zip(offsets, arguments, strict=False)
                if self.order.recall:
                    calls = self.call_cache.recalling(base, calls, self.call)
                if stop := self.call_all(section, calls):
                    return stop
                self.show_reading(section.start)
        except (CallError, OSError, MemoryError) as error:  # a call's own never get this far
            self.catch_up()
            self.collector.lose_item(TaskFailure(section.start, section.stop, blame(error), whole=True))
            return None
        if apart:
            self.cut(section.stop)
        return self.end_section(section, perf_counter() - began)

    def outcome(self, argument: Any, result: Any, early: Columns | None = None) -> CallResult:
        """Runs the rest of the call, if it is a generator. `early` is what it has given so far."""
        taken = [checked_columns(*early, self.link)] if early and early[0] else []
        outcome = gather(chain(taken, chunks(result, self.link)), self.stage.fold, self.link)
        if self.stage.each == "file":
            verify(argument)
        return outcome

    def cause(self, error: BaseException) -> Cause:
        return blame(error, self.collector.wants_traceback)

    def fail(self, position: int, cause: Cause) -> None:
        self.collector.fail(TaskFailure(position, position + self.step, cause))
