"""Calls a mapper with many records at once: `batch=N` and `each="arrow"`.

The data alone says where a batch ends. Batch k of an item holds its offsets from k·N up to (k+1)·N, and
files or values are counted in the same way from the start of their leaf. The scheduler ends tasks at these
places only, so the batches do not depend on the number of workers or on a crash.

A batch that fails is tried again whole while it has retries left. After that it is halved, and so on, until
the bad record is alone. Exceptions are halved here. A crash or a time-out ends the worker, so the scheduler
halves those.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from mrtree import formats
from mrtree.blocks.codec import Blocks, content_digest, decode, encode
from mrtree.deps.reads import NAME, STAMP
from mrtree.errors import CallError
from mrtree.formats import Batch, Opened
from mrtree.plan.positions import ITEM
from mrtree.plan.stage import Stage
from mrtree.plan.tasks import Cause, TaskFailure
from mrtree.sources.file import File
from mrtree.worker.arguments import ItemSlice
from mrtree.worker.call_cache import SLOW, CachedCall, CallCache
from mrtree.worker.collect import MOST_SKIPPED, CallResult
from mrtree.worker.context import CallContext, current
from mrtree.worker.errors import blame
from mrtree.worker.link import BASE, CALLING, IDLE, OFFSET, PHASE, READING, WIDTH
from mrtree.worker.map import MapRunner

# What it costs to store a call, in seconds. One that is quicker than that is as well made again.
_STORING_A_PAIR, _HASHING_A_RECORD = 3e-6, 3e-7


class CallBatch:
    """The records of one call, and their positions: `base` plus each of `offsets`.

    `step` is the length of one record's range of positions. `bad` has the unreadable records that lie
    between the first record and the last.
    """

    def __init__(
        self, base: int, offsets: Sequence[int], step: int, records: Any, delimiter: str | None
    ) -> None:
        self.base, self.offsets, self._step = base, offsets, step
        self.start, self.stop = base + offsets[0], base + offsets[-1] + step
        self.delimiter = delimiter
        self.bad: list[TaskFailure] = []
        self.files: list[File] = []  # the inputs that the mapper was given, if it maps files
        self._records = records
        self._snapshot: tuple[bytes, Blocks] | None = None

    def keep_snapshot(self, blocks: Blocks) -> None:
        """Keep a copy of the records, since a mapper may change them before it fails."""
        self._snapshot = encode([], self._records)[0], blocks

    def records(self) -> Any:
        """Return the records as they were before the call."""
        return decode(*self._snapshot)[1] if self._snapshot else self._records

    def new_argument(self) -> Any:
        """Return what the mapper is called with: an Arrow batch, or a list of its own."""
        if not isinstance(records := self._records, list):
            return records
        if type(records[0]) is File and self._step == ITEM:
            records = self.files = list(map(_unread_copy, records))
        return list(records)

    def halves(self) -> list[CallBatch]:
        records, middle = self.records(), len(self.offsets) // 2
        parts = slice(middle), slice(middle, len(self.offsets))
        halves = [
            CallBatch(self.base, self.offsets[it], self._step, records[it], self.delimiter) for it in parts
        ]
        if self._snapshot:
            for half in halves:
                half.keep_snapshot(self._snapshot[1])
        return halves


def _unread_copy(file: File) -> File:
    """Return a `File` for the same input, so that a second call starts without what the first one read."""
    copy = File.__new__(File)
    vars(copy).update(vars(file))
    return copy


class _BatchCache(CallCache):
    """The call cache, for calls that are batches. A batch's key is made of all its records."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.by_argument = True

    def digest(self, position: int, argument: CallBatch) -> bytes:
        if self._items.single:
            facts = self._items.facts(argument.start // ITEM, argument.stop // ITEM)
            return content_digest(facts.listed_key(NAME | STAMP))
        return content_digest(_ipc_bytes(argument.records()) if self._mode.arrow else argument.records())


def _ipc_bytes(rows: Any) -> bytes:
    """Return an Arrow batch's schema and values. Pickling a slice could include all that it was cut from."""
    import pyarrow

    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), rows.schema) as writer:
        writer.write_batch(rows)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def regrouped(batches: Iterable[Batch], width: int, shift: int) -> Iterator[Batch]:
    """Yield the same records in batches that end where `offset + shift` is a multiple of `width`."""
    end, offsets, records, bad, left_out = 0, list[int](), list[Any](), list[Any](), list[Any]()
    for batch in batches:
        at, arguments = 0, iter(batch.arguments)
        waiting = (deque(batch.bad), bad), (deque(batch.left_out), left_out)
        while firsts := [*batch.offsets[at : at + 1], *(lines[0][0] for lines, _ in waiting if lines)]:
            if min(firsts) >= end:
                if end:
                    yield Batch(offsets, records, bad[:], left_out[:])
                end = ((min(firsts) + shift) // width + 1) * width - shift
                offsets, records, bad[:], left_out[:] = [], [], (), ()
            stop = bisect_left(batch.offsets, end, at)
            offsets += batch.offsets[at:stop]
            records += islice(arguments, stop - at)
            at = stop
            for lines, taken in waiting:
                while lines and lines[0][0] < end:
                    taken.append(lines.popleft())
    if end:
        yield Batch(offsets, records, bad, left_out)


def _call_on_batch(function: Callable[[Any], Any], batch: CallBatch) -> Any:
    current.get().batch = batch.base, batch.offsets
    return function(batch.new_argument())


class BatchRunner(MapRunner):
    """What the two runners of batches share: cutting the batches, and recording or halving each."""

    def __init__(self, stage: Stage, function: Callable[[Any], Any], call: CallContext) -> None:
        super().__init__(stage, partial(_call_on_batch, function), call)
        self.call_cache = _BatchCache(call, stage, self.digests)
        self._mode = mode = formats.mode(stage.each)
        self.batch_size = (stage.reading.rows or formats.ARROW_ROWS) if mode.arrow else stage.batch or 1
        self._are_mutable = mode.stored or (mode.records and not mode.arrow)

    def call_batch(self, item_slice: ItemSlice, batch: CallBatch) -> int | None:
        """Map one batch. Return a position if the task should end there."""
        raise NotImplementedError

    def map_item(self, item_slice: ItemSlice) -> int | None:
        def open_regrouped() -> Opened:
            opened = item_slice.open()
            shift = item_slice.base - self.items.first * ITEM if self.items.single else 0
            return opened._replace(batches=regrouped(opened.batches, self.batch_size * self.step, shift))

        # The reader of Arrow batches cuts them at the same places by itself.
        return super().map_item(item_slice if self._mode.arrow else item_slice._replace(open=open_regrouped))

    def map_batch(self, item_slice: ItemSlice, batch: Batch) -> int | None:
        base = item_slice.base
        self.call.log.tallies += ((base + offset, kind, 1) for offset, kind in batch.left_out)
        bad = [
            TaskFailure(base + at, base + at + 1, blame(CallError(why)), final=True) for at, why in batch.bad
        ]
        if not len(batch.offsets):
            self._skip(bad)
            if bad and self.collector.skipped > MOST_SKIPPED:
                self.cut(bad[-1].stop)
            return None
        call = CallBatch(base, batch.offsets, self.step, batch.arguments, self.call.delimiter)
        call.bad = [it for it in bad if call.start < it.start < call.stop]
        self._skip(it for it in bad if not call.start < it.start < call.stop)
        if self._are_mutable:
            call.keep_snapshot(self.link)
        return self.call_batch(item_slice, call)

    def _skip(self, failures: Iterable[TaskFailure]) -> None:
        for failure in failures:
            self.collector.skip(failure)

    def cached(self, batch: CallBatch) -> CachedCall | None:
        """Return the batch's result from the call cache, if it is there."""
        if not self.stage_task.look_up:
            return None
        call = self.call.at(batch.start, self.call.slot, batch.delimiter)
        [(_, found)] = self.call_cache.with_cached_calls(0, [(batch.start, batch)], call)
        if type(found) is not CachedCall:
            return None
        if self.files:
            self.reads.add(NAME | STAMP)  # which its key was made of
        return found

    def end_file(self, file: Any) -> None:
        """Check each file of a batch, and record what the call read of it."""
        for it in file.files:
            super().end_file(it)

    def end_failed_call(self, argument: Any) -> None:
        for it in argument.files or [None]:
            super().end_failed_call(it)

    def settle_batch(self, batch: CallBatch, result: CallResult | Cause) -> list[CallBatch]:
        """Record a batch's result, or return the two halves that are to be called in its place."""
        size = len(batch.offsets)
        if isinstance(result, Cause) and size > 1 and not self.task.last_try:
            # The scheduler will try all of it again, and that try will find its unreadable records again.
            self.collector.fail(TaskFailure(batch.start, batch.stop, result))
            return []
        self._skip(batch.bad)
        if isinstance(result, CallResult):
            self.collector.accept(batch.start, batch.stop, result, calls=size)
        elif size == 1:
            self.fail(batch.start, result)
        else:
            return batch.halves()
        return []


class SerialBatchRunner(BatchRunner):
    """Runs a map task's batches one by one."""

    def catch_up(self) -> None:
        """Do nothing, since each batch goes to the collector as it ends."""

    def show_reading(self, position: int) -> None:
        self._show(READING, position)

    def _show(self, phase: int, position: int, width: int = 0) -> None:
        slots = self.link.cursor.slots
        slots[PHASE], slots[BASE], slots[OFFSET], slots[WIDTH] = IDLE, position, 0, width
        slots[PHASE] = phase

    def call_batch(self, item_slice: ItemSlice, batch: CallBatch) -> int | None:
        stack = [batch]
        while stack:
            part = stack.pop()
            cached = self.cached(part)
            halves = self.settle_batch(part, cached.outcome if cached else self._call(part))
            stack += reversed(halves)
            if not halves and (perf_counter() > self.due or self.collector.skipped > MOST_SKIPPED):
                if not stack and not item_slice.stream:
                    return part.stop
                self.cut(part.stop)
        return None

    def _call(self, batch: CallBatch) -> CallResult | Cause:
        self._show(IDLE, batch.start)
        self.wait_for_rate()
        self._show(CALLING, batch.start, len(batch.offsets))
        began = perf_counter()
        try:
            result = self.outcome(batch, self.function(batch))
        except BaseException as error:
            self._show(IDLE, batch.start)
            self.end_failed_call(batch)
            return self.cause(error)
        self._show(IDLE, batch.start)
        seconds, pairs = perf_counter() - began, sum(len(it.keys) for it in result.pairs)
        if seconds < SLOW + _STORING_A_PAIR * pairs + _HASHING_A_RECORD * len(batch.offsets):
            return result
        self.collector.took(seconds, batch.start)
        return self.call_cache.store(
            self.call_cache.digest(batch.start, batch), batch.start, result, self.call
        )
