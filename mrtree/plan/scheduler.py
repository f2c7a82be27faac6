"""The scheduler of one stage: a state machine with no I/O and no clock.

Leaves and reports of tasks go in. Tasks come out of `take`, and what has changed comes out of `changes`.

Every position of a leaf is in exactly one place: in a pending range that waits for a task, ahead of a running
`Map`, in a checkpoint, or in a failure. A `Map` reports in order, so whatever it has not reported when it
ends or dies is pending again. A leaf with nothing pending or running is merged, and so is a shard whose
children are done. Merges go first, then pending ranges in input order. A shard that the `ResultCache` has is
skipped, which is all there is to resuming.

Leaves are mapped as they are added. The tree above them is built by `close`, when there are no more.
Where a task ends depends on timing. The result does not: see `blocks.folds`.
"""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count

from mrtree.blocks.codec import Run
from mrtree.blocks.keys import Rank
from mrtree.plan.failures import FailFastCheck, Tries, Verdict, blame, judge
from mrtree.plan.key_ranges import WIDEST, KeyRange, key_ranges, sorted_runs, within
from mrtree.plan.positions import ITEM, Spans, item_end
from mrtree.plan.shards import (
    FailureRecorded,
    PartialMade,
    ResultCache,
    RowsReady,
    ShardStatus,
    StateChange,
    TreeBuilt,
)
from mrtree.plan.stage import Policy
from mrtree.plan.tasks import Checkpoint, Death, Map, Merge, Partial, TaskFailure
from mrtree.plan.tree import Leaf, Shard, tree_over

_SHORTEST_TASK = 0.05  # seconds
_FEW_RUNS = 4


@dataclass(order=True)
class _PendingRange:
    start: int
    stop: int = field(compare=False)
    leaf: ShardStatus = field(compare=False)
    tries: Tries = field(default=Tries(), compare=False)
    again: bool = field(default=False, compare=False)


@dataclass(eq=False, repr=False)
class _PendingMerge:
    shard: ShardStatus
    keys: KeyRange
    tries: Tries = field(default_factory=Tries)


class Scheduler:
    """Decides what runs next in one stage.

    `keyed`: the stage has a fold. `writes`: each leaf's rows go to a file, by a merge task. `streams`: report
    `RowsReady` too. Without `keeps_tree`, finished leaves are forgotten, so there may be any number of them.
    Tasks end at multiples of `step` calls.
    """

    def __init__(
        self,
        cache: ResultCache,
        policy: Policy,
        *,
        keyed: bool,
        fan_in: int = 40,
        may_give_up: bool = False,
        writes: bool = False,
        streams: bool = False,
        keeps_tree: bool = True,
        step: int = 1,
    ) -> None:
        self._cache, self._policy, self._keyed, self._fan_in = cache, policy, keyed, fan_in
        self._writes, self._streams, self._keeps_tree, self._step = writes, streams, keeps_tree, step
        self._changes: list[StateChange] = []
        self._task_ids, self._numbers = count(), count()
        self._pending: list[_PendingRange] = []  # a heap
        self._retries: deque[_PendingRange] = deque()
        self._merges: deque[_PendingMerge] = deque()
        self._delayed: list[tuple[float, int, _PendingRange | _PendingMerge]] = []  # a heap
        self._running: dict[int, tuple[_PendingRange | _PendingMerge, int]] = {}  # with where it began
        self._unassigned = 0  # calls in `_pending`
        self._per_call: float | None = None  # seconds
        self._fail_fast = FailFastCheck(may_give_up, policy.tolerate)
        self._first_leaf: ShardStatus | None = None  # it waits until we know whether it is the root
        self._closed = self._has_reused = False
        self._early_rows: dict[int, RowsReady] = {}  # by start; they wait for earlier positions
        self._streamed = 0  # a position
        self.shards: dict[int, ShardStatus] = {}  # by number: the leaves in order, then the others
        self.root: ShardStatus | None = None
        self.items = self.expected_calls = 0
        self.calls = 0  # that succeeded, in the leaves that are done
        self.tallies: Counter[str] = Counter()  # of the leaves that are done

    # Building the tree

    def add_leaf(self, leaf: Leaf) -> ShardStatus:
        """Add the next leaf in input order."""
        shard = Shard("", 1, self.items, self.items + leaf.items)
        spans = Spans(leaf.items, leaf.spans, self.items, self._step)
        status = ShardStatus(next(self._numbers), shard, leaf, spans)
        self.shards[status.number] = status
        self.items += leaf.items
        self.expected_calls += spans.total
        self._fail_fast.set_size(self.expected_calls, final=False)
        if self._keeps_tree and not status.number:
            self._first_leaf = status
        else:
            self._open_first_leaf()
            self._open(status)
        return status

    def close(self) -> None:
        """Note that there are no more leaves, and build the tree above them. There must be at least one."""
        self._closed = True
        self._fail_fast.set_size(self.expected_calls, final=True)
        if not self._keeps_tree:
            return
        leaves = list(self.shards.values())
        names = [it.leaf.cut_name or it.leaf.last for it in leaves]
        self.root = self._grow(tree_over([it.shard.stop for it in leaves], names, self._fan_in), iter(leaves))
        self._changes.append(TreeBuilt(self.root))
        ready = [it for it in self.shards.values() if it.children and not it.unfinished]
        self._open_first_leaf()
        for parent in ready:
            self._join(parent)

    def _grow(self, shard: Shard, leaves: Iterator[ShardStatus]) -> ShardStatus:
        if not shard.children:
            (status := next(leaves)).shard = shard
            return status
        status = ShardStatus(next(self._numbers), shard, Leaf(0), Spans(0))
        self.shards[status.number] = status
        status.children = [self._grow(child, leaves) for child in shard.children]
        for child in status.children:
            child.parent = status
            status.unfinished += not child.has_ended
        return status

    def _open_first_leaf(self) -> None:
        if leaf := self._first_leaf:
            self._first_leaf = None
            self._open(leaf)

    # What the coordinator asks

    @property
    def finished(self) -> bool:
        return self.root.has_ended if self.root else self._closed and not self.shards

    @property
    def wake_at(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def gives_up(self) -> tuple[int, TaskFailure] | None:
        """The fail-fast check's verdict, or None while a call before the first failure is unreported."""
        if not (verdict := self._fail_fast.verdict):
            return None
        ahead = chain(self._pending[:1], self._retries, (work for work, _ in self._running.values()))
        waits = any(isinstance(it, _PendingRange) and it.start < verdict[1].start for it in ahead)
        return None if waits else verdict

    def changes(self) -> list[StateChange]:
        changes, self._changes = self._changes, []
        return changes

    def reached(self, task: int) -> int:
        """Return the position that a running `Map` has reported up to."""
        pending, _ = self._running[task]
        assert isinstance(pending, _PendingRange)
        return pending.start

    def take(self, now: float, slots: int, most: int = ITEM) -> Map | Merge | None:
        """Return the next task, if one is ready. `slots` is how many tasks run side by side.

        A map task gets about `most` calls at most.
        """
        while self._delayed and self._delayed[0][0] <= now:
            self._ready(heapq.heappop(self._delayed)[2])
        if self._merges:
            return self._start_merge(self._merges.popleft())
        if self._retries:
            return self._start_map(self._retries.popleft())
        if not self._pending or (self._fail_fast.holds_back and self._delayed):
            return None
        pending = heapq.heappop(self._pending)
        leaf, start = pending.leaf, pending.start
        stop = leaf.spans.advance(start, pending.stop, min(self._task_size(slots), most))
        self._unassigned -= leaf.spans.calls(start, pending.stop)
        self._queue(leaf, stop, pending.stop, pending.again)
        pending.stop = stop
        return self._start_map(pending)

    def verdict(self) -> Verdict:
        """Judge the failures so far. If there are too many, the shards that hold them have failed."""
        verdict = judge(
            chain.from_iterable(it.failures for it in self.shards.values()),
            self._policy.tolerate,
            items=self.items,
            calls=self.expected_calls,
            succeeded=self.calls if self.finished else None,
        )
        if not verdict.tolerated:
            for it in sorted(self.shards.values(), key=lambda it: it.shard.level):
                if it.state == "done" and (it.failures or any(c.state == "failed" for c in it.children)):
                    it.state = "failed"
                    self._changes.append(it)
        return verdict

    # What tasks report

    def succeeded(self) -> None:
        """Record that a call succeeded, which turns off the fail-fast check."""
        self._fail_fast.turn_off()

    def mapped(self, task: int, checkpoint: Checkpoint) -> None:
        """Record a map task's next checkpoint."""
        pending = self._advance(task, checkpoint.start, checkpoint.stop)
        for failure in checkpoint.failures:
            self._fail_fast.see(failure, first_try=True, last_try=True)
        self._cover(pending.leaf, checkpoint)

    def failed(self, task: int, failure: TaskFailure, now: float) -> None:
        """Record that a map task's next call failed."""
        self._try_again(self._advance(task, failure.start, failure.stop), failure, now, died=False)

    def ended(self, task: int, seconds: float) -> None:
        """Record that a map task ended, and queue the part that it did not reach."""
        pending, began = self._running.pop(task)
        assert isinstance(pending, _PendingRange)
        if calls := pending.leaf.spans.calls(began, pending.start):
            self._per_call = seconds / calls
        pending.leaf.seconds += seconds
        self._queue(pending.leaf, pending.start, pending.stop, pending.again)
        self._settle(pending.leaf)

    def merged(
        self,
        task: int,
        run: Run,
        failures: Sequence[TaskFailure],
        seconds: float,
        now: float,
        reached: Rank | None = None,
    ) -> None:
        """Record that a merge task ended. If it stopped before the key `reached`, queue the rest."""
        merge, _ = self._running.pop(task)
        assert isinstance(merge, _PendingMerge)
        merge.shard.seconds += seconds
        self._end_merge(merge, run, failures, now, died=False, reached=reached)

    def died(self, task: int, death: Death, now: float) -> None:
        """Record that a task was lost with its worker."""
        work, _ = self._running.pop(task)
        if isinstance(work, _PendingRange):
            self._recover(work, death, now)
            self._settle(work.leaf)
        elif death.cause is None:
            self._ready(work)
        else:
            failure = TaskFailure(0, 0, death.cause, key=death.key)
            self._end_merge(work, (), [failure], now, died=not death.timed_out)

    # Mapping

    def _open(self, leaf: ShardStatus) -> None:
        stored, start, stop = self._cache.leaf(leaf), leaf.shard.start * ITEM, leaf.shard.stop * ITEM
        if isinstance(stored, Partial):
            leaf.reused, self._has_reused = leaf.shard.items, True
            if stored.calls:
                self._fail_fast.turn_off()
            for failure in stored.failures:
                self._record(leaf, failure)
            self._stream(start, stop, (stored.run,), stored.failures)
            self._finish(leaf, stored)
            return
        for checkpoint in stored:
            self._queue(leaf, start, checkpoint.start)
            self._cover(leaf, checkpoint)
            start = checkpoint.stop
        self._queue(leaf, start, stop)
        leaf.reused = leaf.done
        if not leaf.unfinished:
            self._close_leaf(leaf)

    def _task_size(self, slots: int) -> int:
        """Return a fair share of the calls that are left, so that workers finish together."""
        if self._policy.concurrency:
            return min(self._unassigned // slots, max(4 * self._policy.concurrency, 256))
        # While leaves are being added, more work is coming, unless this is a rerun.
        if self._keeps_tree and not (self._closed or self._streams or self._has_reused):
            return self._unassigned
        if self._per_call is None:
            return 1 if self._streams else self._unassigned // (2 * slots) if slots > 1 else self._unassigned
        shortest = int(_SHORTEST_TASK / max(self._per_call, 1e-9))
        if self._streams:  # so that the earliest rows are always being worked on
            return min(shortest, -(-self._unassigned // slots))
        return max(self._unassigned // slots, shortest)

    def _queue(self, leaf: ShardStatus, start: int, stop: int, again: bool = False) -> None:
        if start < stop:
            leaf.unfinished += 1
            self._unassigned += leaf.spans.calls(start, stop)
            heapq.heappush(self._pending, _PendingRange(start, stop, leaf, again=again))

    def _start_map(self, pending: _PendingRange) -> Map:
        self._running[id := next(self._task_ids)] = pending, pending.start
        leaf, tries = pending.leaf, pending.tries
        if leaf.state == "waiting":
            leaf.state = "mapping"
            self._changes.append(leaf)
        how = pending.again, tries.alone, tries.clean, tries.errors >= self._policy.retries
        return Map(id, leaf.number, pending.start, pending.stop, *how)

    def _advance(self, task: int, start: int, stop: int) -> _PendingRange:
        pending, _ = self._running[task]
        assert isinstance(pending, _PendingRange) and pending.start == start < stop <= pending.stop
        pending.start = stop
        return pending

    def _cover(self, leaf: ShardStatus, checkpoint: Checkpoint) -> None:
        if checkpoint.calls:
            self._fail_fast.turn_off()
        items = leaf.spans.items(checkpoint.start, checkpoint.stop)
        leaf.checkpoints.append(checkpoint)
        leaf.reused += items * checkpoint.cached_calls / max(checkpoint.calls, 1)
        leaf.done += items
        for failure in checkpoint.failures:
            self._record(leaf, failure)
        self._stream(checkpoint.start, checkpoint.stop, checkpoint.runs, checkpoint.failures)
        self._changes.append(leaf)

    def _stream(self, start: int, stop: int, runs: tuple[Run, ...], failed: tuple[TaskFailure, ...]) -> None:
        if self._streams and start < stop:
            self._early_rows[start] = RowsReady(start, stop, runs, failed)
            while ready := self._early_rows.pop(self._streamed, None):
                self._changes.append(ready)
                self._streamed = ready.stop

    def _record(self, shard: ShardStatus, failure: TaskFailure) -> None:
        # Each task that has a part of an item finds out by itself that the item has failed.
        if failure.whole and not shard.spans.single:
            item = failure.start // ITEM
            if any(it.whole and it.start // ITEM == item for it in shard.failures):
                return
        shard.failures.append(failure)
        self._changes.append(FailureRecorded(shard, failure))

    def _try_again(self, pending: _PendingRange, failure: TaskFailure, now: float, died: bool) -> None:
        leaf, tries = pending.leaf, pending.tries.after(died)
        wait = tries.wait(self._policy.retries, died, seed=failure.start // ITEM + failure.start)
        middle = None if failure.whole or self._step == 1 else leaf.spans.middle(failure.start, failure.stop)
        # A batch is halved only at its second death, so that a chance kill does not change any batch.
        if middle and (pending.tries.deaths if died else wait is None):
            for start, stop in (failure.start, middle), (middle, failure.stop):
                leaf.unfinished += 1
                self._ready(_PendingRange(start, stop, leaf, pending.tries, again=True))
            return
        self._fail_fast.see(failure, first_try=not pending.tries, last_try=wait is None)
        if wait is None:
            failure = failure._replace(cause=tries.noted(failure.cause))
            leaf.done += leaf.spans.items(failure.start, failure.stop)
            self._record(leaf, failure)
            self._stream(failure.start, failure.stop, (), (failure,))
            self._changes.append(leaf)
        else:
            leaf.unfinished += 1
            self._delay(_PendingRange(failure.start, failure.stop, leaf, tries), now + wait)

    def _recover(self, pending: _PendingRange, death: Death, now: float) -> None:
        """Retry the calls that are blamed for a death, and queue the rest of the lost task again."""
        leaf, start = pending.leaf, pending.start
        suspects, middle = blame(death, start, pending.stop, leaf.spans)
        if middle is not None:
            self._queue(leaf, start, middle, again=True)
            start = middle
        for failure in suspects:
            self._queue(leaf, start, failure.start, again=True)
            self._try_again(pending, failure, now, died=not death.timed_out)
            start = failure.stop
        self._queue(leaf, start, pending.stop, again=True)

    def _delay(self, work: _PendingRange | _PendingMerge, until: float) -> None:
        heapq.heappush(self._delayed, (until, next(self._task_ids), work))

    def _ready(self, work: _PendingRange | _PendingMerge) -> None:
        if isinstance(work, _PendingRange):
            self._retries.append(work)
        else:
            self._merges.append(work)

    def _settle(self, leaf: ShardStatus) -> None:
        leaf.unfinished -= 1
        if not leaf.unfinished:
            self._close_leaf(leaf)

    def _close_leaf(self, leaf: ShardStatus) -> None:
        lost = {failure.start // ITEM for failure in leaf.failures if failure.whole}
        checkpoints = [
            it
            for it in sorted(leaf.checkpoints, key=lambda it: it.start)
            if it.start // ITEM not in lost or it.stop > item_end(it.start)
        ]
        leaf.checkpoints = []
        leaf.failures = sorted(it for it in leaf.failures if it.whole or it.start // ITEM not in lost)
        tallies: Counter[str] = Counter()
        for name, amount in chain.from_iterable(it.tallies for it in checkpoints):
            tallies[name] += amount
        partial = replace(
            self._cache.new_leaf(leaf, checkpoints),
            calls=sum(it.calls for it in checkpoints),
            failures=tuple(leaf.failures),
            tallies=tuple(tallies.items()),
        )
        runs = [run for it in checkpoints for run in it.runs]
        if not self._writes:
            self._reduce(leaf, partial, runs, sealed=all(it.sealed for it in checkpoints))
        elif lost or not leaf.shard.items or (leaf.failures and not any(self._policy.tolerate)):
            self._create(leaf, partial)  # no file is written for an input that is incomplete
        else:
            self._begin_merge(leaf, partial, [KeyRange(None, None, tuple(runs))])

    # Reducing

    def _reduce(self, shard: ShardStatus, partial: Partial, parts: Iterable[Run], sealed: bool) -> None:
        runs = [run for part in parts for run in (sorted_runs(part) if self._keyed else [part]) if run]
        if self._keyed and runs and (shard.is_root or not sealed or len(runs) > self._unmerged(shard)):
            self._begin_merge(shard, partial, key_ranges(runs))
        else:
            self._create(shard, replace(partial, run=tuple(chain.from_iterable(runs))))

    def _unmerged(self, shard: ShardStatus) -> int:
        """Return how many runs a shard may pass up as they are. Merging a few costs more than it saves."""
        siblings = len(shard.parent.children) if shard.parent else self._fan_in
        return 1 if shard.children else min(_FEW_RUNS, max(1, WIDEST // siblings))

    def _begin_merge(self, shard: ShardStatus, partial: Partial, ranges: Sequence[KeyRange]) -> None:
        shard.state, shard.partial = "reducing", partial
        shard.unfinished = shard.key_ranges = len(ranges)
        self._changes.append(shard)
        for keys in ranges:
            self._queue_merge(_PendingMerge(shard, keys))

    def _queue_merge(self, merge: _PendingMerge) -> None:
        """Queue a key range, without the first parts of it that are stored."""
        while stored := self._cache.partial(self._key_range_key(merge)):
            if stored.reached is None:
                self._fill(merge, stored.run)
                return
            first, merge = merge, self._rest_of(merge, stored.reached)
            self._fill(first, stored.run)
        self._merges.append(merge)

    def _key_range_key(self, merge: _PendingMerge) -> bytes:
        assert merge.shard.partial
        return self._cache.key_range_key(merge.shard.partial.identity, merge.keys.low, merge.keys.high)

    def _rest_of(self, merge: _PendingMerge, low: Rank) -> _PendingMerge:
        _, high, runs = merge.keys
        merge.shard.unfinished += 1
        merge.shard.key_ranges += 1
        rest = tuple(filter(None, (within(run, low, high) for run in runs)))
        return _PendingMerge(merge.shard, KeyRange(low, high, rest))

    def _start_merge(self, merge: _PendingMerge) -> Merge:
        self._running[id := next(self._task_ids)] = merge, 0
        shard, (low, high, runs), tries = merge.shard, merge.keys, merge.tries
        is_leaf = not shard.children
        return Merge(id, shard.number, runs, low, high, is_leaf, shard.is_root, tries.alone, tries.clean)

    def _end_merge(
        self,
        merge: _PendingMerge,
        run: Run,
        failures: Sequence[TaskFailure],
        now: float,
        died: bool,
        reached: Rank | None = None,
    ) -> None:
        if reached is not None:
            self._queue_merge(self._rest_of(merge, reached))
        if failures:
            if reached is not None:
                merge.keys = merge.keys._replace(high=reached)
            merge.tries = merge.tries.after(died)
            if (wait := merge.tries.wait(self._policy.retries, died, merge.shard.unfinished)) is not None:
                self._delay(merge, now + wait)
                return
            for failure in failures:
                self._record(merge.shard, failure._replace(cause=merge.tries.noted(failure.cause)))
        elif merge.shard.key_ranges > 1:
            key = self._key_range_key(merge)
            self._changes.append(PartialMade(Partial(key, key, run, reached=reached), 0))
        self._fill(merge, run)

    def _fill(self, merge: _PendingMerge, run: Run) -> None:
        shard = merge.shard
        shard.merged[merge.keys.low or ()] = run
        shard.unfinished -= 1
        if shard.unfinished:
            if shard.children:
                shard.done = 1 - shard.unfinished / shard.key_ranges
                self._changes.append(shard)
            return
        assert shard.partial
        runs = [shard.merged[low] for low in sorted(shard.merged)]
        partial = replace(shard.partial, run=tuple(chain.from_iterable(runs)))
        shard.merged = {}
        if any(failure.in_merge for failure in shard.failures):
            key = self._cache.broken_key(partial)
            partial = replace(partial, fingerprint=key, identity=key)
        self._create(shard, partial)

    def _create(self, shard: ShardStatus, partial: Partial) -> None:
        self._changes.append(PartialMade(partial, shard.shard.start * ITEM))
        self._finish(shard, partial)

    def _finish(self, shard: ShardStatus, partial: Partial) -> None:
        shard.partial = replace(partial, needs=(), failures=())
        shard.done = 1 if shard.children else shard.shard.items
        tolerant = any(self._policy.tolerate)
        failed = any(failure.in_merge or not tolerant for failure in shard.failures)
        shard.state = "failed" if failed or any(it.state == "failed" for it in shard.children) else "done"
        self.calls += partial.calls
        self.tallies.update(dict(partial.tallies))
        self._changes.append(shard)
        if not self._keeps_tree:
            del self.shards[shard.number]
        elif parent := shard.parent:
            parent.unfinished -= 1
            if not parent.unfinished:
                self._join(parent)

    def _join(self, parent: ShardStatus) -> None:
        partials = [child.partial for child in parent.children if child.partial]
        if self._keyed:  # nothing reads these runs again, and they are most of the coordinator's memory
            for child, partial in zip(parent.children, partials, strict=True):
                child.partial = replace(partial, run=())
        key = self._cache.parent_key(parent.shard, [partial.identity for partial in partials])
        if stored := self._cache.partial(key):
            parent.reused = 1
            self._finish(parent, stored)
        else:
            self._reduce(parent, Partial(key, key, ()), (partial.run for partial in partials), sealed=True)
