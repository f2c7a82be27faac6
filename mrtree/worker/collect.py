"""Turning the results of a `Map` task's calls into checkpoints, in order."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from mrtree.blocks.codec import Blocks, Columns, EncodedBlock, Run
from mrtree.blocks.folds import Broken, Fold
from mrtree.blocks.merge import pack
from mrtree.blocks.tables import CombineTable, Pairs, RowBuffer, all_ints
from mrtree.blocks.words import count_words
from mrtree.blocks.writer import RunWriter
from mrtree.plan.tasks import Checkpoint, TaskFailure
from mrtree.worker import messages
from mrtree.worker.errors import broken
from mrtree.worker.link import Link

MOST_SKIPPED = 20_000  # failures that may wait for a checkpoint

_GIANT = 8 << 20  # bytes. A call that gives more than this does not wait in memory
_SPLITS = 32  # failures that each end a checkpoint
_TRACEBACKS = 20
_SLOWEST = 20


class Runs:
    """Pairs on their way to the store. A full table becomes a run, and a new one is begun."""

    def __init__(self, fold: Fold | None, blocks: Blocks) -> None:
        self._fold, self._blocks = fold, blocks
        self.table = self._new_table()
        self.runs: list[Run] = []
        self.sealed = True  # whether a leaf's `seal` would change none of the states

    def _new_table(self) -> CombineTable | RowBuffer:
        return CombineTable(self._fold, broken) if self._fold else RowBuffer()

    def add(self, pairs: Pairs) -> None:
        self.table.add(pairs)
        self.flush_if_full()

    def flush_if_full(self) -> None:
        if self.table.full:
            self.flush()

    def flush(self) -> None:
        """Write the table as a run."""
        if not self.table:
            return
        fold, parts, self.table = self._fold, self._parts(), self._new_table()
        writer = RunWriter(self._blocks, keyed=fold is not None, fold=fold)
        for part in parts:
            self.sealed = self.sealed and (fold is None or _is_sealed(fold, part))
            if isinstance(part, EncodedBlock):
                writer.add_block(part)
            else:
                writer.add(*part)
        self.runs.append(writer.finish())

    def _parts(self) -> Iterable[Columns | EncodedBlock]:
        if isinstance(self.table, RowBuffer):
            return self.table.parts
        assert self._fold
        return pack(self.table.in_order(), self._fold, broken)


def _is_sealed(fold: Fold, part: Columns | EncodedBlock) -> bool:
    if isinstance(part, EncodedBlock):  # totals, or lists, which only the user's code would change
        return not fold.runs_user_code
    states = part[1]
    return (fold.adds and all_ints(states)) or (Broken not in map(type, states) and fold.is_sealed(states))


class CallResult(NamedTuple):
    """All that one call gave: in memory, or, if that was too much, as runs that no checkpoint has yet."""

    pairs: Sequence[Pairs] = ()
    runs: Runs | None = None
    stored_at: bytes | None = None  # its address in the call cache
    by_older_code: bool = False  # whether older code made it
    is_cached: bool = False  # whether it was found in the call cache


def gather(chunks: Iterator[Pairs], fold: Fold | None, blocks: Blocks) -> CallResult:
    """Read one call's pairs to their end, and store them as runs if they are too many for memory."""
    in_memory, weight = [], 0
    for chunk in chunks:
        in_memory.append(chunk)
        weight += chunk.weight
        if weight > _GIANT:
            runs = Runs(fold, blocks)
            for pairs in chain(in_memory, chunks):
                runs.add(pairs)
            runs.flush()
            return CallResult(runs=runs)
    return CallResult(in_memory)


class Collector:
    """Gathers a task's results and failures, and reports them as checkpoints.

    Every position before `start` has been reported. A `lasting` checkpoint is kept after its leaf's merge.
    Each checkpoint goes to `report` if that is given, and else straight to the coordinator.
    """

    def __init__(
        self,
        link: Link,
        id: int,
        start: int,
        fold: Fold | None,
        *,
        lasting: bool,
        absorb_after: int | None,
        report: Callable[[Checkpoint], None] | None = None,
    ) -> None:
        self._link, self._id, self._fold, self._lasting = link, id, fold, lasting
        self._absorb_after = absorb_after
        self._report = report or (lambda checkpoint: link.send(messages.Mapped(id, checkpoint)))
        self.start = start
        self._failures: list[TaskFailure] = []
        self._failure_count = 0
        self._has_succeeded = False
        self.slowest: list[tuple[float, Any]] = []
        self._begin_checkpoint()

    def _begin_checkpoint(self) -> None:
        self._runs = Runs(self._fold, self._link)
        self._calls, self._cached_calls, self._has_older_results = 0, 0, False
        self._call_addresses: list[bytes] = []

    @property
    def wants_traceback(self) -> bool:
        return self._failure_count < _TRACEBACKS

    @property
    def skipped(self) -> int:
        """The number of failures that wait for a checkpoint."""
        return len(self._failures)

    def add(self, pairs: Pairs, calls: int) -> None:
        """Add the pairs of `calls` successful calls."""
        self._runs.add(pairs)
        self._count(calls)

    def add_unchecked(self, keys: list[Any], values: list[Any], calls: int) -> bool:
        """Add pairs that have not been checked, if the kernel finds them all plain. Return whether it did."""
        table = self._runs.table
        if not (isinstance(table, CombineTable) and table.add_unchecked(keys, values)):
            return False
        self._runs.flush_if_full()
        self._count(calls)
        return True

    def add_words(self, text: str) -> None:
        """Add 1 to a sum for each word of a text. The call is counted with the pairs that follow."""
        table = self._runs.table
        assert isinstance(table, CombineTable)
        if not table.add_words(text):
            counts = count_words([text])
            table.add(Pairs(counts, counts.values(), int, 0, 0))
        self._runs.flush_if_full()

    def add_states(self, keys: Sequence[Any], states: Sequence[Any], calls: int) -> None:
        """Add the fold states that stand for `calls` calls. The keys must be plain; they may repeat."""
        assert isinstance(self._runs.table, CombineTable)
        self._runs.table.add_states(keys, states)
        self._runs.flush_if_full()
        if calls:
            self._count(calls)

    def _count(self, calls: int) -> None:
        self._calls += calls
        if not self._has_succeeded:
            self._has_succeeded = True
            self._link.send(messages.Succeeded())

    def accept(self, start: int, stop: int, result: CallResult, calls: int = 1) -> None:
        """Add the result of a call or a batch. One that is stored as runs gets a checkpoint of its own."""
        if result.runs:
            self.cut(start)
            self._runs = result.runs
        for pairs in result.pairs:
            self._runs.add(pairs)
        self._count(calls)
        self._has_older_results |= result.by_older_code
        self._cached_calls += result.is_cached * calls
        if result.stored_at:
            self._call_addresses.append(result.stored_at)
        if result.runs:
            self.cut(stop, lasting=True)

    def took(self, seconds: float, position: int) -> None:
        """Note how long a call took, to report the slowest."""
        add = heapq.heappush if len(self.slowest) < _SLOWEST else heapq.heappushpop
        add(self.slowest, (seconds, position))

    def skip(self, failure: TaskFailure) -> None:
        """Keep a failure to be reported with whichever checkpoint comes to cover it."""
        self._failures.append(failure)

    def fail(self, failure: TaskFailure) -> None:
        """Report a failed call. Unless many have failed it ends the checkpoint, so it alone is retried."""
        self._failure_count += 1
        if self._absorb_after is not None and self._failure_count > self._absorb_after:
            self.skip(failure)
        else:
            self.cut(failure.start)
            self._report_failure(failure)

    def lose_item(self, failure: TaskFailure) -> None:
        """Report an item that failed as a whole, and drop what was added since its start."""
        self.cut(failure.start)
        self._begin_checkpoint()
        self._failures.clear()
        if self.start < failure.stop:
            self._report_failure(failure._replace(start=self.start))

    def _report_failure(self, failure: TaskFailure) -> None:
        self._link.send(messages.CallFailed(self._id, failure))
        self.start = failure.stop

    def cut(self, stop: int, lasting: bool = False) -> None:
        """Report all before `stop` as a checkpoint."""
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
            tuple(self._call_addresses),
            self._has_older_results,
            lasting or self._lasting,
            cached_calls=self._cached_calls,
        )
        if printed := self._link.take_prints():
            self._link.send(messages.Printed(self._id, printed))
        self._report(checkpoint)
        self.start = stop
        self._begin_checkpoint()


def absorb_after(single: bool, retries: int, tolerant: bool) -> int | None:
    """Return how many of a task's failures each end a checkpoint, or None if all of them do."""
    return None if single or retries else 0 if tolerant else _SPLITS
