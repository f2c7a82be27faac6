"""Making a task's calls one by one. This is the hot loop: a job may make millions of calls a second.

A quick call with few pairs only adds them to two columns, and notes where they end. Those are checked and
folded in bulk. Any other call is settled by itself, after them.
"""

from __future__ import annotations

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, starmap
from time import perf_counter
from types import GeneratorType
from typing import Any

from mrtree.blocks.codec import Columns
from mrtree.errors import CallError
from mrtree.plan.limits import Request
from mrtree.worker.arguments import ItemSlice
from mrtree.worker.call_cache import SLOW, CachedCall
from mrtree.worker.collect import CallResult
from mrtree.worker.link import BASE, CALLING, IDLE, OFFSET, PHASE, READING
from mrtree.worker.map import MapRunner, verify
from mrtree.worker.messages import Release
from mrtree.worker.pairs import CHUNK, checked_columns

_WARY_CALLS = 48  # after a slow line or record, so many more are expected to be slow
_STORING = 3e-6  # seconds for each pair. A call that is no slower than that is as well made again
_BULK_BYTES = 1 << 20
_FEW = 100  # pairs. A larger dict is quicker to fold as it is than to copy
_DICTS = {dict, Counter, defaultdict}


class SerialRunner(MapRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._slots = self.link.cursor.slots
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._offsets: list[int] = []  # of the calls that gave them
        self._ends: list[int] = []
        self._base = 0
        self._bulk = 4  # pairs, which grows unless they prove heavy
        self._wary = 1  # how many calls are still to be settled one by one

    def show_reading(self, position: int) -> None:
        self._slots[PHASE], self._slots[BASE], self._slots[OFFSET] = IDLE, position, 0
        self._slots[PHASE] = READING

    def call_all(self, section: ItemSlice, calls: Iterable[tuple[int, Any]]) -> int | None:
        base, slots, function = section.base, self._slots, self.function
        if base != self._base or len(self._ends) > 8 * CHUNK:
            self.catch_up()
            self._base = base
        if self.order.recall:
            function = self._unless_recalled
        if self.stage.policy.rate:
            calls = self._paced(calls, self.stage.policy.rate)
        keys, values, offsets, ends = self._keys, self._values, self._offsets, self._ends
        files, clock, due = self.stage.each == "file", perf_counter, self.due
        limit = 0 if self._wary else self._bulk
        digest = None
        slots[PHASE], slots[BASE], slots[OFFSET] = IDLE, base, section.start - base
        slots[PHASE] = CALLING
        then = clock()
        for offset, argument in calls:
            slots[OFFSET] = offset
            if not limit:
                digest = self._digest(base + offset, argument)
            try:
                rest = function(argument)  # becomes None when all of it is in the columns
                kind = type(rest)
                if kind is GeneratorType or (kind is list and (rest := iter(rest))):
                    for pair in rest:
                        match pair:
                            case key, value if len(keys) < limit:
                                keys.append(key)
                                values.append(value)
                            case _:
                                rest = chain([pair], rest)
                                break
                    else:
                        rest = None
                elif kind in _DICTS and len(rest) < _FEW and len(keys) < limit:
                    keys += rest
                    values += rest.values()
                    rest = None
                if rest is None and limit:
                    now = clock()
                    if now - then < SLOW and now < due:
                        if files and not argument._verified:
                            verify(argument)
                        offsets.append(offset)
                        ends.append(len(keys))
                        then = now
                        continue
                early = self._take_back()
                outcome = rest.outcome if kind is CachedCall else self.outcome(argument, rest, early)
            except BaseException as error:
                slots[PHASE] = IDLE
                self._take_back()
                cause = self.cause(error)
                self.catch_up()
                self.fail(base + offset, cause)
            else:
                slots[PHASE] = IDLE
                self._settle(base + offset, outcome, clock() - then, digest)
            if clock() > due:
                if not section.stream:
                    return base + offset + self.step
                self.cut(base + offset + self.step)
            digest, due, limit = None, self.due, 0 if self._wary else self._bulk
            slots[PHASE] = CALLING
            then = clock()
        slots[PHASE] = IDLE
        return None

    def _digest(self, position: int, argument: Any) -> bytes | None:
        wanted = self.call_cache.by_argument and type(argument) is not CachedCall
        return self.call_cache.digest(position, argument) if wanted else None

    def _unless_recalled(self, argument: Any) -> Any:
        return argument if type(argument) is CachedCall else self.function(argument)

    def _paced(self, calls: Iterable[tuple[int, Any]], rate: float) -> Iterator[tuple[int, Any]]:
        for offset, argument in calls:
            if type(argument) is not CachedCall:
                self._slots[PHASE], self._slots[OFFSET] = IDLE, offset
                ticket, grant = self.link.ask(Request("calls", None, (("calls", 1 / rate),)))
                self.link.send(Release(ticket))
                time.sleep(grant.wait)
                self._slots[PHASE] = CALLING
            yield offset, argument

    def _take_back(self) -> Columns:
        """The pairs that the current call has added."""
        start = self._ends[-1] if self._ends else 0
        early = self._keys[start:], self._values[start:]
        del self._keys[start:], self._values[start:]
        return early

    def _settle(self, position: int, outcome: CallResult, seconds: float, digest: bytes | None) -> None:
        self._wary = max(self._wary - 1, 0)
        storing = _STORING * sum(len(pairs.keys) for pairs in outcome.pairs)
        if (seconds > SLOW + storing or self.stage.costly) and not outcome.stored_at:
            self.collector.took(seconds, position)
            if not self.call_cache.by_argument:
                digest = self.call_cache.digest(position, None)
            if digest:
                outcome = self.call_cache.store(digest, position, outcome, self.call)
            self._wary = _WARY_CALLS if self.call_cache.by_argument or self.stage.costly else 0
        if seconds > 0.1:
            gc.collect(0)  # it runs seldom in a worker, and one slow call may have left much behind
        self.catch_up()
        self.collector.accept(position, position + self.step, outcome)
        for pairs in outcome.pairs[-1:]:
            self._bulk = max(
                2, min(4 * self._bulk, CHUNK, _BULK_BYTES * len(pairs.keys) // (pairs.weight or 1))
            )

    def catch_up(self) -> None:
        if not self._ends:
            return
        self._slots[PHASE] = IDLE
        keys, values = self._keys, self._values
        try:
            bulk = checked_columns(keys, values, self.link)
        except CallError:
            for offset, part in zip(self._offsets, starmap(slice, pairwise([0, *self._ends])), strict=True):
                try:
                    self.collector.add(checked_columns(keys[part], values[part], self.link), 1)
                except CallError as error:
                    self.fail(self._base + offset, self.cause(error))
        else:
            self.collector.add(bulk, len(self._ends))
        for column in keys, values, self._offsets, self._ends:
            column.clear()
