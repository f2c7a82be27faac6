"""Making pieces of what a `Map`'s calls give, in order."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from mrtree.blocks.codec import Blocks, Run
from mrtree.blocks.folds import Broken, Fold
from mrtree.blocks.tables import CombineTable, Pairs, RowBuffer, all_ints
from mrtree.blocks.writer import RunWriter
from mrtree.plan.tasks import Checkpoint, TaskFailure
from mrtree.worker import messages
from mrtree.worker.errors import broken
from mrtree.worker.link import Link

_GIANT = 8 << 20  # a call that gives more than this does not wait in memory
_SPLITS = 32
_TRACEBACKS = 20


class Runs:
    """Pairs on their way to the store. A full table becomes a run, and a new one is begun."""

    def __init__(self, fold: Fold | None, blocks: Blocks) -> None:
        self._fold, self._blocks = fold, blocks
        self._table = self._new_table()
        self.runs: list[Run] = []
        self.sealed = True

    def _new_table(self) -> CombineTable | RowBuffer:
        return CombineTable(self._fold, broken) if self._fold else RowBuffer()

    def add(self, pairs: Pairs) -> None:
        self._table.add(pairs)
        if self._table.full:
            self.flush()

    def add_states(self, keys: Sequence[Any], states: Sequence[Any]) -> None:
        assert isinstance(self._table, CombineTable)
        self._table.add_states(keys, states)
        if self._table.full:
            self.flush()

    def flush(self) -> None:
        if not self._table:
            return
        (keys, states), self._table = self._table.columns(), self._new_table()
        if (fold := self._fold) and not (fold.adds and all_ints(states)):
            self.sealed = self.sealed and Broken not in map(type, states) and fold.is_sealed(states)
        writer = RunWriter(self._blocks, keyed=fold is not None, fold=fold)
        writer.add(keys, states)
        self.runs.append(writer.finish())


class CallResult(NamedTuple):
    """All that one call gave: in memory, or, if that was too much, as runs that no piece has yet."""

    pairs: Sequence[Pairs] = ()
    runs: Runs | None = None
    stored_at: bytes | None = None
    kept: bool = False  # whether older code made it
    recalled: bool = False


def gather(chunks: Iterator[Pairs], fold: Fold | None, blocks: Blocks) -> CallResult:
    held, weight = [], 0
    for chunk in chunks:
        held.append(chunk)
        weight += chunk.weight
        if weight > _GIANT:
            runs = Runs(fold, blocks)
            for pairs in chain(held, chunks):
                runs.add(pairs)
            runs.flush()
            return CallResult(runs=runs)
    return CallResult(held)


class Collector:
    """Everything before `start` has been reported. `lasting` pieces outlive their leaf's merge."""

    def __init__(
        self, link: Link, id: int, start: int, fold: Fold | None, *, lasting: bool, absorb_after: int | None
    ) -> None:
        self._link, self._id, self._fold, self._lasting = link, id, fold, lasting
        self._absorb_after = absorb_after
        self.start = start
        self._failures: list[TaskFailure] = []
        self._failure_count = 0
        self._announced = False
        self.slowest: list[tuple[float, Any]] = []
        self._begin()

    def _begin(self) -> None:
        self._runs = Runs(self._fold, self._link)
        self._calls, self._recalled, self._kept = 0, 0, False
        self._keeps: list[bytes] = []

    @property
    def wants_traceback(self) -> bool:
        return self._failure_count < _TRACEBACKS

    def add(self, pairs: Pairs, calls: int) -> None:
        self._runs.add(pairs)
        self._count(calls)

    def add_states(self, keys: Sequence[Any], states: Sequence[Any], calls: int) -> None:
        """Add the fold states that stand for `calls` calls. The keys must be plain; they may repeat."""
        self._runs.add_states(keys, states)
        if calls:
            self._count(calls)

    def _count(self, calls: int) -> None:
        self._calls += calls
        if not self._announced:
            self._announced = True
            self._link.send(messages.Succeeded())

    def accept(self, start: int, stop: int, outcome: CallResult) -> None:
        if outcome.runs:
            self.cut(start)
            self._runs = outcome.runs
        for pairs in outcome.pairs:
            self._runs.add(pairs)
        self._count(1)
        self._kept |= outcome.kept
        self._recalled += outcome.recalled
        if outcome.stored_at:
            self._keeps.append(outcome.stored_at)
        if outcome.runs:
            self.cut(stop, lasting=True)

    def took(self, seconds: float, position: int) -> None:
        (heapq.heappush if len(self.slowest) < 5 else heapq.heappushpop)(self.slowest, (seconds, position))

    def skip(self, failure: TaskFailure) -> None:
        """A failure that will be reported with whichever piece comes to cover it."""
        self._failures.append(failure)

    def fail(self, failure: TaskFailure) -> None:
        """A failure ends the piece, so that it alone is done again. Many dirty lines would make too many."""
        self._failure_count += 1
        if self._absorb_after is not None and self._failure_count > self._absorb_after:
            self.skip(failure)
        else:
            self.cut(failure.start)
            self._report(failure)

    def lose_item(self, failure: TaskFailure) -> None:
        """Whatever has been added since the item's start was the item's own."""
        self.cut(failure.start)
        self._begin()
        self._failures.clear()
        if self.start < failure.stop:
            self._report(failure._replace(start=self.start))

    def _report(self, failure: TaskFailure) -> None:
        self._link.send(messages.CallFailed(self._id, failure))
        self.start = failure.stop

    def cut(self, stop: int, lasting: bool = False) -> None:
        """Report all before `stop` as a piece."""
        if stop <= self.start:
            return
        self._runs.flush()
        failures = tuple(sorted(failure for failure in self._failures if failure.start < stop))
        self._failures = [failure for failure in self._failures if failure.start >= stop]
        checkpoint = Checkpoint(
            self.start,
            stop,
            tuple(self._runs.runs),
            self._runs.sealed,
            self._calls,
            failures,
            tuple(self._keeps),
            self._kept,
            lasting or self._lasting,
            recalled=self._recalled,
        )
        if printed := self._link.take_prints():
            self._link.send(messages.Printed(self._id, printed))
        self._link.send(messages.Mapped(self._id, checkpoint))
        self.start = stop
        self._begin()


def absorb_after(single: bool, retries: int, tolerant: bool) -> int | None:
    """After how many failures a task stops ending a piece at each."""
    return None if single or retries else 0 if tolerant else _SPLITS
