"""The scheduler of one stage: a state machine with no I/O and no clock.

Reports of tasks go in. Tasks come out of `take`, and what has changed out of `news`.

Every position of a leaf is in exactly one place: in a gap that waits for a task, ahead of a running `Map`, in
a piece, or in a miss. A `Map` reports in order, so whatever it has not reported when it ends or dies is a
gap again. A leaf with no gaps and no tasks is merged, and so is a shard whose children are done. Merges go
first, then gaps in input order. A shard that `Known` has is skipped, which is all there is to resuming.

How gaps are cut into tasks depends on timing. Nothing that is merged does: see `blocks.folds`.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import NamedTuple, Protocol

from mrtree.blocks.codec import Run
from mrtree.plan.events import ShardState
from mrtree.plan.failures import ALIKE, FailFastCheck, Tries
from mrtree.plan.key_ranges import WIDEST, KeyRange, key_ranges, sorted_runs
from mrtree.plan.positions import ITEM, Spans, item_end
from mrtree.plan.stage import Policy
from mrtree.plan.tasks import Checkpoint, Death, Map, Merge, Partial, TaskFailure, fingerprint
from mrtree.plan.tree import Shard

_SHORTEST_TASK = 0.05  # seconds
_FEW_RUNS = 4


class ResultCache(Protocol):
    """What is stored, and the fingerprints that it is stored under."""

    def leaf_fingerprint(self, leaf: Shard, kept: bool) -> bytes: ...
    def parent_fingerprint(self, shard: Shard, children: Sequence[bytes]) -> bytes: ...
    def leaf(self, leaf: Shard) -> Partial | None: ...
    def partial(self, fingerprint: bytes) -> Partial | None: ...
    def checkpoints(self, leaf: Shard) -> list[Checkpoint]:
        """In order, and not overlapping."""


def with_failures(complete: bytes) -> bytes:
    """Where a leaf is stored if some of its calls failed."""
    return fingerprint(complete, "failed")


@dataclass(eq=False)
class ShardStatus:
    """A shard's progress. Only the scheduler changes it."""

    shard: Shard
    parent: ShardStatus | None
    children: list[ShardStatus] = field(default_factory=list)
    state: ShardState = "waiting"
    done: float = 0.0
    reused: float = 0.0
    seconds: float = 0.0
    failures: list[TaskFailure] = field(default_factory=list)
    partial: Partial | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)
    unfinished: int = 0  # its gaps and tasks; or its children; or, once it is reducing, its key ranges
    ranges: list[Run] = field(default_factory=list)


class PartialMade(NamedTuple):
    """News: this partial is new."""

    partial: Partial
    start: int  # the position that its misses count from


class FailureRecorded(NamedTuple):
    """News: this has failed for good."""

    node: ShardStatus
    failure: TaskFailure


StateChange = ShardStatus | PartialMade | FailureRecorded


@dataclass(order=True)
class _PendingRange:
    start: int
    stop: int = field(compare=False)
    node: ShardStatus = field(compare=False)
    tries: Tries = field(default=Tries(), compare=False)
    again: bool = field(default=False, compare=False)


@dataclass
class _Range:
    node: ShardStatus
    index: int
    keys: KeyRange
    tries: Tries = field(default_factory=Tries)


class Scheduler:
    def __init__(
        self, root: Shard, spans: Spans, known: ResultCache, policy: Policy, *, keyed: bool, may_give_up: bool
    ) -> None:
        self._spans, self._known, self._policy, self._keyed = spans, known, policy, keyed
        self._news: list[StateChange] = []
        self._ids = count()
        self._gaps: list[_PendingRange] = []  # a heap
        self._retries: deque[_PendingRange] = deque()
        self._merges: deque[_Range] = deque()
        self._delayed: list[tuple[float, int, _PendingRange | _Range]] = []  # a heap
        self._running: dict[
            int, tuple[_PendingRange | _Range, int]
        ] = {}  # with the position that it began at
        self._unassigned = 0  # calls in `_gaps`
        self._per_call: float | None = None  # seconds
        enough = max(ALIKE, policy.tolerate.allowed(spans.total) + 1)
        self._doubt = FailFastCheck(enough if may_give_up and spans.total > enough else None)
        self.calls = 0  # that succeeded, in the leaves that are done
        self.nodes: list[ShardStatus] = []  # parents first
        self.root = self._grow(root, None)
        for node in self.nodes:
            if not node.shard.children:
                self._open(node)

    # What the coordinator asks

    @property
    def finished(self) -> bool:
        return self.root.state in ("done", "failed")

    @property
    def wake_at(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    @property
    def hopeless(self) -> tuple[int, TaskFailure] | None:
        """How many calls failed alike, and the first. No call before that one is still to be heard of."""
        if not (verdict := self._doubt.verdict):
            return None
        ahead = chain(self._gaps[:1], self._retries, (work for work, _ in self._running.values()))
        return (
            None
            if any(isinstance(it, _PendingRange) and it.start < verdict[1].start for it in ahead)
            else verdict
        )

    def news(self) -> list[StateChange]:
        news, self._news = self._news, []
        return news

    def reached(self, task: int) -> int:
        """The position that a running `Map` has reported up to."""
        gap, _ = self._running[task]
        assert isinstance(gap, _PendingRange)
        return gap.start

    def take(self, now: float, slots: int) -> Map | Merge | None:
        """The next task, if one is ready. `slots` is how many tasks run side by side."""
        while self._delayed and self._delayed[0][0] <= now:
            self._ready(heapq.heappop(self._delayed)[2])
        if self._merges:
            return self._start_merge(self._merges.popleft())
        if self._retries:
            return self._start_map(self._retries.popleft())
        if not self._gaps or (self._doubt.holds_back and self._delayed):
            return None
        gap = heapq.heappop(self._gaps)
        stop = self._spans.advance(gap.start, gap.stop, self._task_size(slots))
        self._unassigned -= self._spans.calls(gap.start, gap.stop)
        self._queue(gap.node, stop, gap.stop, gap.again)
        return self._start_map(replace(gap, stop=stop))

    def tolerates_its_failures(self) -> bool:
        failures = [failure for node in self.nodes for failure in node.failures if not failure.in_merge]
        calls = self.calls + len(failures) if self.finished else self._spans.total
        if self.finished and not self.calls and len(failures) > 1:  # what is left would be no answer
            return False
        # Nobody knows how many lines a lost item had, so such items are held to the same share of all items.
        lost, allowed = sum(failure.whole for failure in failures), self._policy.tolerate.allowed
        return len(failures) <= allowed(calls) and lost <= allowed(self._spans.count)

    def refuse_failures(self) -> list[ShardStatus]:
        """There were more than are tolerated. Returns the shards that have therefore failed after all."""
        for node in reversed(self.nodes):
            if node.state == "done" and (node.failures or any(it.state == "failed" for it in node.children)):
                node.state = "failed"
        return [node for node in reversed(self.nodes) if node.state == "failed"]

    # What tasks report

    def succeeded(self) -> None:
        """Some call has."""
        self._doubt.dispel()

    def mapped(self, task: int, checkpoint: Checkpoint) -> None:
        gap = self._advance(task, checkpoint.start, checkpoint.stop)
        for failure in checkpoint.failures:
            self._doubt.see(failure, first_try=True, last_try=True)
        self._cover(gap.node, checkpoint)

    def missed(self, task: int, failure: TaskFailure, now: float) -> None:
        self._try_again(self._advance(task, failure.start, failure.stop), failure, now, died=False)

    def ended(self, task: int, seconds: float) -> None:
        """A `Map` has, perhaps before its stop, so that the rest can be shared out anew."""
        gap, began = self._running.pop(task)
        assert isinstance(gap, _PendingRange)
        if calls := self._spans.calls(began, gap.start):
            self._per_call = seconds / calls
        gap.node.seconds += seconds
        self._queue(gap.node, gap.start, gap.stop, gap.again)
        self._settle(gap.node)

    def merged(
        self, task: int, run: Run, failures: Sequence[TaskFailure], seconds: float, now: float
    ) -> None:
        work, _ = self._running.pop(task)
        assert isinstance(work, _Range)
        work.node.seconds += seconds
        self._end_merge(work, run, failures, now, died=False)

    def died(self, task: int, death: Death, now: float) -> None:
        work, _ = self._running.pop(task)
        if isinstance(work, _PendingRange):
            self._recover(work, death, now)
            self._settle(work.node)
        elif death.cause is None:
            self._ready(work)
        else:
            self._end_merge(
                work, (), [TaskFailure(0, 0, death.cause, key=death.key)], now, died=not death.timed_out
            )

    # Mapping

    def _grow(self, shard: Shard, parent: ShardStatus | None) -> ShardStatus:
        self.nodes.append(node := ShardStatus(shard, parent, unfinished=len(shard.children)))
        node.children = [self._grow(child, node) for child in shard.children]
        return node

    def _open(self, leaf: ShardStatus) -> None:
        if partial := self._known.leaf(leaf.shard):
            leaf.reused = leaf.shard.items
            if partial.calls:
                self._doubt.dispel()
            for failure in partial.failures:
                self._record(leaf, failure)
            self._finish(leaf, partial)
            return
        position = leaf.shard.start * ITEM
        for checkpoint in self._known.checkpoints(leaf.shard):
            self._queue(leaf, position, checkpoint.start)
            self._cover(leaf, checkpoint)
            position = checkpoint.stop
        self._queue(leaf, position, leaf.shard.stop * ITEM)
        leaf.reused = leaf.done
        if not leaf.unfinished:
            self._close(leaf)

    def _task_size(self, slots: int) -> int:
        """A fair share of what is left, so that tasks shrink toward the end and workers finish together."""
        if self._policy.concurrency:
            return min(self._unassigned // slots, max(4 * self._policy.concurrency, 256))
        if self._per_call is None:
            return self._unassigned // (2 * slots) if slots > 1 else self._unassigned
        return max(self._unassigned // slots, int(_SHORTEST_TASK / max(self._per_call, 1e-9)))

    def _queue(self, leaf: ShardStatus, start: int, stop: int, again: bool = False) -> None:
        if start < stop:
            leaf.unfinished += 1
            self._unassigned += self._spans.calls(start, stop)
            heapq.heappush(self._gaps, _PendingRange(start, stop, leaf, again=again))

    def _start_map(self, gap: _PendingRange) -> Map:
        self._running[id := next(self._ids)] = gap, gap.start
        if gap.node.state == "waiting":
            gap.node.state = "mapping"
            self._news.append(gap.node)
        return Map(id, gap.node.shard.path, gap.start, gap.stop, gap.again, gap.tries.alone, gap.tries.clean)

    def _advance(self, task: int, start: int, stop: int) -> _PendingRange:
        gap, _ = self._running[task]
        assert isinstance(gap, _PendingRange) and gap.start == start < stop <= gap.stop
        gap.start = stop
        return gap

    def _cover(self, leaf: ShardStatus, checkpoint: Checkpoint) -> None:
        if checkpoint.calls:
            self._doubt.dispel()
        leaf.checkpoints.append(checkpoint)
        leaf.reused += (
            self._spans.items(checkpoint.start, checkpoint.stop)
            * checkpoint.recalled
            / max(checkpoint.calls, 1)
        )
        leaf.done += self._spans.items(checkpoint.start, checkpoint.stop)
        for failure in checkpoint.failures:
            self._record(leaf, failure)
        self._news.append(leaf)

    def _record(self, node: ShardStatus, failure: TaskFailure) -> None:
        item = failure.start // ITEM
        # Each task that has a part of an item finds out by itself that the item has failed.
        if (
            failure.whole
            and not self._spans.single
            and any(it.whole and it.start // ITEM == item for it in node.failures)
        ):
            return
        node.failures.append(failure)
        self._news.append(FailureRecorded(node, failure))

    def _try_again(self, gap: _PendingRange, failure: TaskFailure, now: float, died: bool) -> None:
        tries = gap.tries.after(died)
        wait = tries.wait(self._policy.retries, died, seed=failure.start // ITEM + failure.start)
        self._doubt.see(failure, first_try=not gap.tries, last_try=wait is None)
        if wait is None:
            gap.node.done += self._spans.items(failure.start, failure.stop)
            self._record(gap.node, failure._replace(cause=tries.noted(failure.cause)))
            self._news.append(gap.node)
        else:
            gap.node.unfinished += 1
            self._delay(_PendingRange(failure.start, failure.stop, gap.node, tries), now + wait)

    def _recover(self, gap: _PendingRange, death: Death, now: float) -> None:
        """The calls that were in flight are suspects. The rest of the task is simply done again."""
        start, stop, cause = gap.start, gap.stop, death.cause
        suspects: list[TaskFailure] = []
        if cause and start < stop:
            calls = [position for position in sorted(death.calls) if start <= position < stop]
            middle = self._spans.advance(start, stop, self._spans.calls(start, stop) // 2)
            if calls:
                suspects = [TaskFailure(position, self._spans.after(position), cause) for position in calls]
            elif death.reading is not None and start < item_end(death.reading):
                first = max(start, death.reading // ITEM * ITEM)
                suspects = [TaskFailure(first, min(stop, item_end(first)), cause, whole=True)]
            elif middle == stop:
                suspects = [TaskFailure(start, stop, cause, whole=stop != self._spans.after(start))]
            else:  # it died between calls, so halve the task until the guilty one is alone in it
                self._queue(gap.node, start, middle, again=True)
                start = middle
        for failure in suspects:
            self._queue(gap.node, start, failure.start, again=True)
            self._try_again(gap, failure, now, died=not death.timed_out)
            start = failure.stop
        self._queue(gap.node, start, stop, again=True)

    def _delay(self, work: _PendingRange | _Range, until: float) -> None:
        heapq.heappush(self._delayed, (until, next(self._ids), work))

    def _ready(self, work: _PendingRange | _Range) -> None:
        if isinstance(work, _PendingRange):
            self._retries.append(work)
        else:
            self._merges.append(work)

    def _settle(self, leaf: ShardStatus) -> None:
        leaf.unfinished -= 1
        if not leaf.unfinished:
            self._close(leaf)

    def _close(self, leaf: ShardStatus) -> None:
        lost = {failure.start // ITEM for failure in leaf.failures if failure.whole}
        checkpoints = [
            checkpoint
            for checkpoint in sorted(leaf.checkpoints, key=lambda checkpoint: checkpoint.start)
            if checkpoint.start // ITEM not in lost or checkpoint.stop > item_end(checkpoint.start)
        ]
        leaf.checkpoints = []
        leaf.failures = sorted(
            failure for failure in leaf.failures if failure.whole or failure.start // ITEM not in lost
        )
        home = identity = self._known.leaf_fingerprint(
            leaf.shard, any(checkpoint.kept for checkpoint in checkpoints)
        )
        if leaf.failures:
            identity = fingerprint(
                home, [failure.start - leaf.shard.start * ITEM for failure in leaf.failures]
            )
            home = with_failures(home)
        keeps = [checkpoint.address for checkpoint in checkpoints if checkpoint.lasting or leaf.failures]
        keeps += chain.from_iterable(checkpoint.keeps for checkpoint in checkpoints)
        calls = sum(checkpoint.calls for checkpoint in checkpoints)
        partial = Partial(home, identity, (), calls, tuple(leaf.failures), tuple(keeps))
        runs = (run for checkpoint in checkpoints for run in checkpoint.runs)
        self._reduce(leaf, partial, runs, sealed=all(checkpoint.sealed for checkpoint in checkpoints))

    # Reducing

    def _reduce(self, node: ShardStatus, partial: Partial, parts: Iterable[Run], sealed: bool) -> None:
        runs = [run for part in parts for run in (sorted_runs(part) if self._keyed else [part]) if run]
        if not self._keyed or not runs or (node.parent and sealed and len(runs) <= self._unmerged(node)):
            self._create(node, replace(partial, run=tuple(chain.from_iterable(runs))))
            return
        node.state, node.partial = "reducing", partial
        ranges = [_Range(node, index, keys) for index, keys in enumerate(key_ranges(runs))]
        node.ranges, node.unfinished = [()] * len(ranges), len(ranges)
        self._news.append(node)
        for work in ranges:
            if len(ranges) > 1 and (stored := self._known.partial(self._range_fingerprint(work))):
                self._fill(work, stored.run)
            else:
                self._merges.append(work)

    def _unmerged(self, node: ShardStatus) -> int:
        """How many runs a shard may pass up as they are. Merging a few costs more than it saves above."""
        assert node.parent
        return 1 if node.children else min(_FEW_RUNS, max(1, WIDEST // len(node.parent.children)))

    def _range_fingerprint(self, work: _Range) -> bytes:
        assert work.node.partial
        return fingerprint(work.node.partial.identity, work.keys.low, work.keys.high)

    def _start_merge(self, work: _Range) -> Merge:
        self._running[id := next(self._ids)] = work, 0
        shard, (low, high, runs), tries = work.node.shard, work.keys, work.tries
        leaf, root = not shard.children, not work.node.parent
        return Merge(id, shard.path, runs, low, high, leaf, root, tries.alone, tries.clean)

    def _end_merge(
        self, work: _Range, run: Run, failures: Sequence[TaskFailure], now: float, died: bool
    ) -> None:
        if failures:
            work.tries = work.tries.after(died)
            if (wait := work.tries.wait(self._policy.retries, died, work.index)) is not None:
                self._delay(work, now + wait)
                return
            for failure in failures:
                self._record(work.node, failure._replace(cause=work.tries.noted(failure.cause)))
        elif len(work.node.ranges) > 1:
            home = self._range_fingerprint(work)
            self._news.append(PartialMade(Partial(home, home, run), 0))
        self._fill(work, run)

    def _fill(self, work: _Range, run: Run) -> None:
        node = work.node
        node.ranges[work.index] = run
        node.unfinished -= 1
        if node.unfinished:
            if node.children:
                node.done = 1 - node.unfinished / len(node.ranges)
                self._news.append(node)
            return
        assert node.partial
        partial = replace(node.partial, run=tuple(chain.from_iterable(node.ranges)))
        node.ranges = []
        if any(failure.in_merge for failure in node.failures):
            # Nothing ever looks for this fingerprint, so the merge is made again.
            broken = fingerprint(partial.identity, "broken", [ref.id for ref in partial.run])
            partial = replace(partial, fingerprint=broken, identity=broken)
        self._create(node, partial)

    def _create(self, node: ShardStatus, partial: Partial) -> None:
        self._news.append(PartialMade(partial, node.shard.start * ITEM))
        self._finish(node, partial)

    def _finish(self, node: ShardStatus, partial: Partial) -> None:
        node.partial = replace(partial, keeps=(), failures=())
        node.done = 1 if node.children else node.shard.items
        tolerant = any(self._policy.tolerate)
        failed = any(failure.in_merge or not tolerant for failure in node.failures)
        node.state = "failed" if failed or any(child.state == "failed" for child in node.children) else "done"
        self.calls += partial.calls
        self._news.append(node)
        if parent := node.parent:
            parent.unfinished -= 1
            if not parent.unfinished:
                self._join(parent)

    def _join(self, parent: ShardStatus) -> None:
        partials = [child.partial for child in parent.children if child.partial]
        if self._keyed:  # nothing reads these runs again, and they are most of the coordinator's memory
            for child, partial in zip(parent.children, partials, strict=True):
                child.partial = replace(partial, run=())
        home = self._known.parent_fingerprint(parent.shard, [partial.identity for partial in partials])
        if stored := self._known.partial(home):
            parent.reused = 1
            self._finish(parent, stored)
        else:
            self._reduce(parent, Partial(home, home, ()), (partial.run for partial in partials), sealed=True)
