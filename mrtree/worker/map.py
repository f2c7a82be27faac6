"""The `Map` task: it reads its items, and reports on every position of them in order.

How the calls are made is left to a subclass: one by one (`serial`), or side by side (`concurrent`).
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from time import perf_counter, sleep
from typing import Any

from mrtree import formats
from mrtree.blocks.codec import PROTOCOL, Columns
from mrtree.deps import keys
from mrtree.errors import CallError
from mrtree.formats import Batch
from mrtree.formats.batches import ZEROS
from mrtree.plan.limits import PermitRequest
from mrtree.plan.positions import ITEM, items_touched
from mrtree.plan.stage import Stage
from mrtree.plan.tasks import Cause, Checkpoint, Map, Tallies, TaskFailure
from mrtree.sources.file import File, finish
from mrtree.sources.items import ListedItems
from mrtree.store.results import plain_failures
from mrtree.worker.arguments import ItemSlice, item_slices
from mrtree.worker.call_cache import SLOW, CallCache, always_reads
from mrtree.worker.collect import MOST_SKIPPED, CallResult, Collector, absorb_after, gather
from mrtree.worker.context import CallContext, current
from mrtree.worker.errors import blame
from mrtree.worker.messages import Done, Mapped, Release
from mrtree.worker.pairs import checked_columns, chunks

CHECKPOINT = 1.7  # seconds: the most work that a kill can cost, beside the calls in flight
_STREAMING_CHECKPOINT = 0.02
_SORTS_TRACED = 100
_DIRECT_FAILURES = 128  # of a checkpoint. Any more go to blocks, which the coordinator does not read


class MapRunner:
    """Runs one map task. `call` holds the task and its items."""

    def __init__(self, stage: Stage, function: Callable[[Any], Any], call: CallContext) -> None:
        assert call.task and isinstance(call.task.task, Map) and call.items
        self.stage_task, self.task, self.items = call.task, call.task.task, call.items
        self.stage, self.function, self.link, self.call = stage, function, call.run.link, call
        self.step = ITEM if self.items.single else 1
        self.files = formats.mode(stage.each).whole_files
        self.reads: set[int] = set()  # the `File._reads` of the calls so far
        self.digests: dict[str, bytes | None] = {}  # each `File._digest`, by name
        self.call_cache = CallCache(call, stage, self.digests)
        self._reads_inputs = isinstance(self.items, ListedItems) and not self.items.single
        self.collector = Collector(
            self.link,
            self.stage_task.id,
            self.task.start,
            stage.fold,
            lasting=self._reads_inputs,
            absorb_after=absorb_after(self.items.single, stage.policy.retries, any(stage.policy.tolerate)),
            report=self._report,
        )
        self.interval = _STREAMING_CHECKPOINT if self.stage_task.streams else CHECKPOINT
        self._sorts: set[str] = set()  # of the errors so far
        self.began = perf_counter()
        self.due = self.began + self.interval

    # What a subclass provides

    def call_all(self, item_slice: ItemSlice, calls: Iterable[tuple[int, Any]]) -> int | None:
        """Make these calls. Return a position if the task should end there, to share out the rest."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Bring all the calls so far to the collector."""
        raise NotImplementedError

    def show_reading(self, position: int) -> None:
        """Put the cursor on an item that is being read."""

    def end_item(self, item_slice: ItemSlice, seconds: float) -> int | None:
        """Finish an item. A slow one gets a checkpoint of its own, so that it is reused by itself."""
        if (seconds > SLOW and self._reads_inputs) or perf_counter() > self.due:
            self.cut(item_slice.stop)
        return item_slice.stop if perf_counter() - self.began > CHECKPOINT else None

    def finish(self, stop: int) -> None:
        self.cut(stop)

    # Reading and calling

    def run(self) -> Done:
        stop = None
        start, end = self.task.start, self.task.stop
        for item_slice in item_slices(self.items, start, end, self.stage, self.call.run, self.reads):
            if stop := self.map_item(item_slice):
                break
        self.finish(stop or self.task.stop)
        return Done(self.stage_task.id, perf_counter() - self.began, self.collector.slowest)

    def cut(self, stop: int) -> None:
        """Report everything before the position `stop` as a checkpoint."""
        self.catch_up()
        self.collector.cut(stop)
        self.due = perf_counter() + self.interval

    def map_item(self, item_slice: ItemSlice) -> int | None:
        """Read and map one item, or a part of one. Return a position if the task should end there."""
        began = perf_counter()
        try:
            self.show_reading(item_slice.start)
            opened = item_slice.open()
            if apart := item_slice.apart or opened.fallible:
                self.cut(item_slice.start)
                self.show_reading(item_slice.start)
            self.call.delimiter = opened.delimiter
            if item_slice.start == item_slice.base:
                self.call.log.tallies += ((item_slice.start, *it) for it in opened.left_out)
            for batch in opened.batches:
                if stop := self.map_batch(item_slice, batch):
                    return stop
                self.show_reading(item_slice.start)
        except (CallError, OSError, MemoryError) as error:  # a call's own never get this far
            self.catch_up()
            self.collector.lose_item(TaskFailure(item_slice.start, item_slice.stop, blame(error), whole=True))
            return None
        if apart:
            self.cut(item_slice.stop)
        return self.end_item(item_slice, perf_counter() - began)

    def map_batch(self, item_slice: ItemSlice, batch: Batch) -> int | None:
        """Map one batch of a reader's. Return a position if the task should end there."""
        base = item_slice.base
        for offset, why in batch.bad:
            self.collector.skip(
                TaskFailure(base + offset, base + offset + 1, blame(CallError(why)), final=True)
            )
        self.call.log.tallies += ((base + offset, kind, 1) for offset, kind in batch.left_out)
        if batch.bad and self.collector.skipped > MOST_SKIPPED:
            self.cut(base + min(batch.bad[0][0], *batch.offsets[:1], ITEM))
        if self.stage.bulk and batch.raw is not None and self._map_in_bulk(base, batch):
            if perf_counter() > self.due:
                self.cut(base + batch.offsets[-1] + 1)
            return None
        calls: Iterable[tuple[int, Any]] = zip(batch.offsets, batch.arguments, strict=False)
        if self.stage_task.look_up:
            calls = self.call_cache.with_cached_calls(base, calls, self.call)
        return self.call_all(item_slice, calls)

    def _map_in_bulk(self, base: int, batch: Batch) -> bool:
        assert self.stage.bulk
        if not batch.offsets or (found := self.stage.bulk(batch)) is None:
            return False
        found_keys, states, tallies = found
        self.catch_up()
        self.collector.add_states(found_keys, states, len(batch.offsets))
        self.call.log.tallies += ((base + batch.offsets[0], name, amount) for name, amount in tallies)
        return True

    def outcome(self, argument: Any, result: Any, early: Columns | None = None) -> CallResult:
        """Run the rest of a call, if it is a generator, and check its pairs. `early` has those so far."""
        taken = [checked_columns(*early, self.link)] if early and early[0] else []
        outcome = gather(chain(taken, chunks(result, self.link)), self.stage.fold, self.link)
        if self.link.guard.disturbed:
            self.link.guard.restore()
        if self.files:
            self.end_file(argument)
        return outcome

    def end_file(self, file: File) -> None:
        """Check that a call's file did not change, and record what the call read of it."""
        if not file._verified:
            finish(file)
        self.reads.add(file._reads)
        self.digests[file._name] = file._digest
        if file._zeros:
            self.call.log.tallies.append((current.get().position(), ZEROS, file._zeros))

    def end_failed_call(self, argument: Any) -> None:
        """Undo what a failed call did to the process, and remove any local copy of its file."""
        if self.link.guard.disturbed:
            self.link.guard.restore()
        if type(argument) is File:
            with suppress(CallError, OSError):
                finish(argument)

    def wait_for_rate(self) -> None:
        """Wait until the job's --rate allows another call."""
        if rate := self.stage.policy.rate:
            ticket, grant = self.link.ask(PermitRequest("calls", None, (("calls", 1 / rate),)))
            self.link.send(Release(ticket))
            sleep(grant.wait)

    def cause(self, error: BaseException) -> Cause:
        """Describe a call's error. After many failures, only the first of each sort keeps its traceback."""
        cause = blame(error, self.collector.wants_traceback)
        if cause.sort not in self._sorts and len(self._sorts) < _SORTS_TRACED:
            self._sorts.add(cause.sort)
            return cause if cause.detail else blame(error)
        return cause

    def fail(self, position: int, cause: Cause) -> None:
        self.collector.fail(TaskFailure(position, position + self.step, cause))

    # Reporting

    def _report(self, checkpoint: Checkpoint) -> None:
        """Send a checkpoint, with what its calls read and the cache keys that follow from that."""
        start, stop = items_touched(checkpoint.start, checkpoint.stop)
        items, digests = self.items, b""
        # Copies, since calls in other threads may be adding to these.
        flags = [*map(keys.file_reads, self.reads.copy()), *self.call.log.reads.copy()]
        reads = keys.combined_reads([always_reads(self.stage), *flags])
        if self.files:
            found = [
                self.digests.pop(name, None) for name in items.names[start - items.first : stop - items.first]
            ]
            if reads & keys.BY_CONTENT and all(found):
                digests = b"".join(filter(None, found))
            elif not reads & keys.BY_CONTENT:
                reads = keys.file_reads(reads)
        checkpoint = replace(
            checkpoint,
            failures=tuple(self._grouped(checkpoint.failures)),
            reads=reads,
            digests=digests,
            tallies=self._take_tallies(checkpoint),
            first_key=items.facts(start, start + 1).listed_key(reads),
            items_key=items.facts(start, stop).listed_key(reads),
        )
        self.link.send(Mapped(self.stage_task.id, checkpoint))

    def _take_tallies(self, checkpoint: Checkpoint) -> Tallies:
        """Return the totals of the calls that the checkpoint covers, without those that failed."""
        tallies, totals = self.call.log.tallies, Counter[str]()
        if not (taken := tallies[:]):
            return ()
        failed = {it.start for it in checkpoint.failures if not it.final}
        for position, name, amount in taken:
            if checkpoint.start <= position < checkpoint.stop and position not in failed:
                totals[name] += amount
        tallies[: len(taken)] = [it for it in taken if it[0] >= checkpoint.stop]
        return tuple(totals.items())

    def _grouped(self, failures: tuple[TaskFailure, ...]) -> Iterator[TaskFailure]:
        yield from failures[:_DIRECT_FAILURES]
        for item, same_item in groupby(failures[_DIRECT_FAILURES:], lambda it: it.start // ITEM):
            some = list(same_item)
            block = self.link.put(pickle.dumps(plain_failures(some, item * ITEM), PROTOCOL))
            sorts, final = {it.cause.sort for it in some}, all(it.final for it in some)
            cause = Cause(some[0].cause.error, "", sorts.pop() if len(sorts) == 1 else block.hex())
            yield TaskFailure(some[0].start, some[-1].stop, cause, final=final, calls=len(some), block=block)
