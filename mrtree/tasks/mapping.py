"""The `Map` task: reading its sections, and reporting on every position of them in order.

How the calls are made is left to a subclass: one by one (`serial`), or side by side (`concurrent`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from time import perf_counter
from typing import Any

from mrtree.blocks.encoding import Columns
from mrtree.errors import CallError
from mrtree.inputs.file import File
from mrtree.inputs.items import ListedItems
from mrtree.inputs.stamps import verify_path
from mrtree.planning.positions import ITEM
from mrtree.planning.stages import Stage
from mrtree.planning.work import Cause, Map, Miss
from mrtree.tasks.blame import blame
from mrtree.tasks.collecting import Collector, Outcome, absorb_after, gather
from mrtree.tasks.feeding import Section, sections
from mrtree.tasks.link import Link
from mrtree.tasks.memos import SLOW, Memos
from mrtree.tasks.messages import Assignment, Done
from mrtree.tasks.pairs import checked_columns, chunks
from mrtree.tasks.services import Call

CHECKPOINT = 1.7  # seconds: the most work that a kill can cost, beside the calls in flight


def verify(file: File) -> None:
    """A mapper may read its file by its path, so one that was not read through mrtree is checked too."""
    if not file._verified and file._stamp:
        verify_path(file._location, file._stamp)


class Mapping:
    def __init__(
        self, order: Assignment, stage: Stage, function: Callable[[Any], Any], link: Link, call: Call
    ) -> None:
        assert isinstance(order.task, Map) and order.items
        self.order, self.task, self.items = order, order.task, order.items
        self.stage, self.function, self.link, self.call = stage, function, link, call
        self.step = ITEM if self.items.single else 1
        self.memos = Memos(link, stage, self.items, order.eras)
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

    def call_all(self, section: Section, calls: Iterable[tuple[int, Any]]) -> int | None:
        """Returns a position if the task should end there, and leave the rest to be shared out."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Bring all the calls so far to the collector."""
        raise NotImplementedError

    def show_reading(self, position: int) -> None:
        """Put the cursor on an item that is being read."""

    def end_section(self, section: Section, seconds: float) -> int | None:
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

    def _map_section(self, section: Section) -> int | None:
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
                    self.collector.skip(Miss(base + offset, base + offset + 1, cause, final=True))
                calls: Iterable[tuple[int, Any]] = zip(offsets, arguments, strict=False)
                if self.order.recall:
                    calls = self.memos.recalling(base, calls, self.call)
                if stop := self.call_all(section, calls):
                    return stop
                self.show_reading(section.start)
        except (CallError, OSError, MemoryError) as error:  # a call's own never get this far
            self.catch_up()
            self.collector.lose_item(Miss(section.start, section.stop, blame(error), whole=True))
            return None
        if apart:
            self.cut(section.stop)
        return self.end_section(section, perf_counter() - began)

    def outcome(self, argument: Any, result: Any, early: Columns | None = None) -> Outcome:
        """Runs the rest of the call, if it is a generator. `early` is what it has given so far."""
        taken = [checked_columns(*early, self.link)] if early and early[0] else []
        outcome = gather(chain(taken, chunks(result, self.link)), self.stage.fold, self.link)
        if self.stage.each == "file":
            verify(argument)
        return outcome

    def cause(self, error: BaseException) -> Cause:
        return blame(error, self.collector.wants_traceback)

    def fail(self, position: int, cause: Cause) -> None:
        self.collector.fail(Miss(position, position + self.step, cause))
