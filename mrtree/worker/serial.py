"""Making a task's calls one at a time. A job may make millions of calls a second.

A quick call with few pairs only adds them to two columns, which are checked and folded in bulk. Any other
call (slow, failed, cached, or with many or unusual pairs) is settled by itself, after those before it.
"""

from __future__ import annotations

import gc
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from time import perf_counter
from types import GeneratorType
from typing import Any

from mrtree.blocks.codec import Columns
from mrtree.blocks.sums import Sum
from mrtree.blocks.tables import DICTS, Pairs
from mrtree.blocks.words import WordCounts
from mrtree.errors import CallError
from mrtree.worker.arguments import ItemSlice
from mrtree.worker.call_cache import SLOW, CachedCall
from mrtree.worker.collect import MOST_SKIPPED, CallResult
from mrtree.worker.link import BASE, CALLING, IDLE, OFFSET, PHASE, READING
from mrtree.worker.map import MapRunner
from mrtree.worker.pairs import CALLS, CHUNK, checked_columns

_WARY_CALLS = 48  # after a slow line or record, so many more are expected to be slow
_STORING = 3e-6  # seconds for each pair. A call that is no slower than that is as well made again
_BULK_BYTES = 1 << 20
_WEIGH_EVERY = 32  # bulks. The kernel folds the others without weighing their pairs
_MOST_CALLS = 8192  # between two folds
_FEW = 100  # pairs. In Python, a larger dict is quicker to fold as it is than to copy

# A call that the loop did not finish: (offset, argument, the rest of its result, seconds so far, its error).
_Unsettled = tuple[int, Any, Any, float, BaseException | None]


def _thread_times() -> tuple[float, float, int]:
    """Return the clock, this thread's CPU seconds, and how often it has waited of its own accord."""
    waits = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw
    return perf_counter(), time.thread_time(), waits


def _preempted_since(clock: float, cpu: float, waits: int) -> float:
    """Return the seconds that other processes have taken from this thread, or 0 if that cannot be told.

    On a busy machine that makes a quick call look slow, and storing such calls one by one costs much.
    """
    clock_now, cpu_now, waits_now = _thread_times()
    return (clock_now - clock) - (cpu_now - cpu) if waits_now == waits else 0.0


class PythonCallLoop:
    """The loop around a mapper, and the twin of the compiled `_calls.CallLoop`.

    It shows each call's offset in `cursor[0]`. When a call has ended, it calls `restore()` if `disturbed` is
    not empty, and then `after_call(argument)`. Only the compiled loop puts the text of a `word_counts`
    result in `texts`.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        cursor: memoryview,
        after_call: Callable[[Any], None] | None,
        disturbed: list[Any],
        restore: Callable[[], None],
        word_counts: type | None,
        slow: float,
    ) -> None:
        self._settings = function, cursor, after_call, disturbed, restore, slow
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.texts: list[str] = []
        self._offsets: list[int] = []
        self._ends: list[int] = []

    @property
    def count(self) -> int:
        """The number of finished calls whose pairs are in the columns."""
        return len(self._ends)

    @property
    def end(self) -> int:
        """Where the pairs of the finished calls end. Any after that are an unsettled call's."""
        return self._ends[-1] if self._ends else 0

    def calls(self) -> list[tuple[int, int]]:
        """Return each finished call's offset, and where its pairs end."""
        return list(zip(self._offsets, self._ends, strict=True))

    def clear(self) -> None:
        for column in self.keys, self.values, self._offsets, self._ends:
            column.clear()

    def run(
        self, calls: Iterator[tuple[int, Any]], enough: int, most: int, seconds_left: float
    ) -> _Unsettled | bool:
        """Make calls until one is unsettled, or there are `enough` pairs (True), or no more calls (False).

        The columns never hold more than `most` pairs. If that is 0, every call is unsettled.
        """
        function, cursor, after_call, disturbed, restore, slow = self._settings
        keys, values, offsets, ends, clock = self.keys, self.values, self._offsets, self._ends, perf_counter
        then = clock()
        due = then + seconds_left
        for offset, argument in calls:
            cursor[0] = offset
            try:
                rest = function(argument)  # becomes None when all of it is in the columns
                kind = type(rest)
                if kind is GeneratorType or (kind is list and (rest := iter(rest))):
                    for pair in rest:
                        match pair:
                            case key, value if len(keys) < most:
                                keys.append(key)
                                values.append(value)
                            case _:
                                rest = chain([pair], rest)
                                break
                    else:
                        rest = None
                elif kind in DICTS and len(rest) < _FEW and len(keys) + len(rest) <= most:
                    keys += rest
                    values += rest.values()
                    rest = None
                if disturbed and rest is None:
                    restore()
                now = clock()
                if rest is not None or not most or now - then >= slow or now >= due:
                    return offset, argument, rest, now - then, None
                if after_call:
                    after_call(argument)
            except BaseException as error:
                return offset, argument, None, clock() - then, error
            then = now
            offsets.append(offset)
            ends.append(end := len(keys))
            if end >= enough:
                return True
        return len(ends) >= _MOST_CALLS


class SerialRunner(MapRunner):
    """Runs a `Map` task whose calls follow one another."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._slots = self.link.cursor.slots
        self._loop: PythonCallLoop = (CALLS.CallLoop if CALLS else PythonCallLoop)(
            self._unless_cached if self.stage_task.look_up else self.function,
            self._slots[OFFSET : OFFSET + 1],
            self.end_file if self.files else None,
            self.link.guard.disturbed,
            self.link.guard.restore,
            WordCounts if type(self.stage.fold) is Sum else None,
            SLOW,
        )
        self._base = 0  # the position that the loop's offsets count from
        self._bulk = 4  # pairs to fold at a time. It grows unless they prove heavy
        self._bulks = 0
        self._wary = 1  # how many calls are still to be settled one by one

    def show_reading(self, position: int) -> None:
        self._slots[PHASE], self._slots[BASE], self._slots[OFFSET] = IDLE, position, 0
        self._slots[PHASE] = READING

    def call_all(self, item_slice: ItemSlice, calls: Iterable[tuple[int, Any]]) -> int | None:
        base, slots, loop = item_slice.base, self._slots, self._loop
        if base != self._base:
            self.catch_up()
            self._base = base
        calls = self._paced(calls) if self.stage.policy.rate else iter(calls)
        slots[PHASE], slots[BASE], slots[OFFSET] = IDLE, base, item_slice.start - base
        while True:
            slots[PHASE], digest = CALLING, None
            if not self._wary:
                # Light pairs get room for one more call's, so that calls with hundreds seldom overflow.
                most = 4 * CHUNK if self._bulk == CHUNK else self._bulk
                before = _thread_times()
                stopped = loop.run(calls, self._bulk, most, self.due - perf_counter())
                if not isinstance(stopped, bool) and stopped[3] >= SLOW:
                    stopped = *stopped[:3], max(stopped[3] - _preempted_since(*before), 0.0), stopped[4]
            elif call := next(calls, None):
                slots[OFFSET] = call[0]
                digest = self._digest(base + call[0], call[1])
                stopped = loop.run(iter([call]), 0, 0, 0.0)
            else:
                stopped = False
            if isinstance(stopped, bool):
                if not stopped:
                    slots[PHASE] = IDLE
                    return None
                self.catch_up()
                continue
            after = base + stopped[0] + self.step
            self._finish_call(base + stopped[0], *stopped[1:], digest)
            del stopped  # it may hold a large file
            if perf_counter() > self.due and not item_slice.stream:
                return after
            if perf_counter() > self.due or self.collector.skipped > MOST_SKIPPED:
                self.cut(after)

    def _finish_call(
        self,
        position: int,
        argument: Any,
        rest: Any,
        seconds: float,
        error: BaseException | None,
        digest: bytes | None,
    ) -> None:
        """Run the rest of a call that the loop left unsettled, and record its result or its failure."""
        resumed, early = perf_counter(), self._take_back()
        if error is None:
            try:
                result = rest.outcome if type(rest) is CachedCall else self.outcome(argument, rest, early)
            except BaseException as raised:
                error = raised
        self._slots[PHASE] = IDLE
        if error is None:
            seconds += perf_counter() - resumed
            # No call can change a line, so its hash may be taken afterwards.
            if not self.call_cache.by_argument or (not digest and seconds > SLOW and type(argument) is str):
                digest = self.call_cache.digest(position, argument)
            self._settle(position, result, seconds, digest)
        else:
            cause = self.cause(error)
            error.__traceback__ = None  # its frames hold this one, and all that the call held
            self.end_failed_call(argument)
            if (took := seconds + perf_counter() - resumed) > SLOW:
                self.collector.took(took, position)
            self.catch_up()
            self.fail(position, cause)

    def _digest(self, position: int, argument: Any) -> bytes | None:
        wanted = self.call_cache.by_argument and type(argument) is not CachedCall
        return self.call_cache.digest(position, argument) if wanted else None

    def _unless_cached(self, argument: Any) -> Any:
        return argument if type(argument) is CachedCall else self.function(argument)

    def _paced(self, calls: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Yield each call when the job's rate allows it."""
        for offset, argument in calls:
            if type(argument) is not CachedCall:
                self._slots[PHASE], self._slots[OFFSET] = IDLE, offset
                self.wait_for_rate()
                self._slots[PHASE] = CALLING
            yield offset, argument

    def _take_back(self) -> Columns:
        """Remove the unsettled call's pairs from the columns, and return them."""
        keys, values, end = self._loop.keys, self._loop.values, self._loop.end
        early = keys[end:], values[end:]
        del keys[end:], values[end:]
        return early

    def _settle(self, position: int, result: CallResult, seconds: float, digest: bytes | None) -> None:
        """Add one successful call to the collector, and to the call cache if it was slow."""
        self._wary = max(self._wary - 1, 0)
        storing = _STORING * sum(len(pairs.keys) for pairs in result.pairs)
        if (seconds > SLOW + storing or self.stage.costly) and not result.stored_at:
            self.collector.took(seconds, position)
            if digest:
                result = self.call_cache.store(digest, position, result, self.call)
            self._wary = _WARY_CALLS if self.call_cache.by_argument or self.stage.costly else 0
        if seconds > 0.1:
            gc.collect(0)  # it runs seldom in a worker, and one slow call may have left much behind
        self.catch_up()
        self.collector.accept(position, position + self.step, result)
        if result.pairs:
            self._resize_bulk(result.pairs[-1])

    def _resize_bulk(self, pairs: Pairs) -> None:
        if pairs.keys:
            self._bulk = max(2, min(4 * self._bulk, CHUNK, _BULK_BYTES * len(pairs.keys) // pairs.weight))

    def catch_up(self) -> None:
        loop = self._loop
        if not loop.count:
            return
        self._slots[PHASE] = IDLE
        for text in loop.texts:
            self.collector.add_words(text)
        self._bulks += 1
        is_light = self._bulk == CHUNK and self._bulks % _WEIGH_EVERY
        if not (is_light and self.collector.add_unchecked(loop.keys, loop.values, loop.count)):
            try:
                pairs = checked_columns(loop.keys, loop.values, self.link)
            except CallError:
                self._add_one_by_one()
            else:
                self.collector.add(pairs, loop.count)
                self._resize_bulk(pairs)
        loop.clear()

    def _add_one_by_one(self) -> None:
        """Check each call's pairs apart, to blame the calls that gave the bad ones."""
        keys, values, start = self._loop.keys, self._loop.values, 0
        for offset, end in self._loop.calls():
            try:
                self.collector.add(checked_columns(keys[start:end], values[start:end], self.link), 1)
            except CallError as error:
                self.fail(self._base + offset, self.cause(error))
            start = end
