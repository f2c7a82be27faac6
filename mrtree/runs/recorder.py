"""Telling the story of a run, to its view as events and to its store as records."""

from __future__ import annotations

import heapq
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mrtree import text
from mrtree.errors import MrtreeError
from mrtree.plan import events
from mrtree.plan.events import Failure, JobState, View, shard_path
from mrtree.plan.positions import ITEM
from mrtree.plan.scheduler import Scheduler, ShardStatus
from mrtree.plan.tasks import Map, Merge, TaskFailure
from mrtree.runs import summary
from mrtree.runs.stages import StagePlan
from mrtree.sources.items import ListedItems
from mrtree.store import records
from mrtree.store.database import Database, StoredBlocks
from mrtree.store.records import JobRecord, ShardRecord, TaskRecord
from mrtree.worker.messages import Died, Done

_LOG_BYTES = 64 << 10  # of one shard
_EARLY_FAILURES = 1000  # told as they happen; all are stored when their stage ends
_TASKS = 50_000
_SLOWEST = 20


class Recorder:
    """A `trial` leaves the records of the full job alone."""

    def __init__(
        self, database: Database, record: JobRecord, view: View, *, trial: bool, resumed: bool, inline: bool
    ) -> None:
        self._database, self.record, self._view = database, record, view
        self._trial, self._resumed, self._inline = trial, resumed, inline
        self.failures: list[Failure] = []  # of the stages that have ended
        self.needs: list[bytes] = []  # the addresses of the shards' logs
        self._began = time.monotonic()
        self._slowest: list[tuple[float, str, str]] = []  # a heap
        self._tasks = self._calls = 0
        self._counted: Mapping[str, int] = {}
        self._stage: tuple[StagePlan, Scheduler] | None = None
        self._shards: dict[str, tuple[int, ShardRecord]] = {}
        self._changed: dict[str, ShardStatus] = {}
        self._early = 0
        self._items_done = self._items_reused = 0.0  # of the first stage
        self._failed_inputs: set[object] = set()
        if not trial:
            for kind in records.SHARDS, records.FAILURES, records.TASKS:
                database.delete(database.keys(kind))
        self._put(records.JOB, record)

    def _put(self, key: bytes, record: object) -> None:
        if not self._trial:
            self._database.put(key, records.dump(record))

    @property
    def _stage_plan(self) -> StagePlan:
        assert self._stage
        return self._stage[0]

    def stage_started(self, stage_plan: StagePlan, scheduler: Scheduler) -> None:
        self._stage, self._shards, self._changed, self._early = (stage_plan, scheduler), {}, {}, 0
        stage, items = self.record.stages[stage_plan.index], stage_plan.items
        stage.unit, stage.total = items.unit
        stage.depth = stage_plan.tree.level
        if stage_plan.index == 0 or (stage.keyed and stage_plan.stage.adds_depth):
            earlier = self.record.stages[: stage_plan.index]
            self.record.depth = stage.depth + (self.record.depth if any(it.keyed for it in earlier) else 0)
        self._calls += stage_plan.spans.total
        for number, node in enumerate(scheduler.nodes):
            shard = node.shard
            ends = (items.name(shard.start), items.name(shard.stop - 1)) if shard.items else ("", "")
            record = ShardRecord(
                stage_plan.index, shard.path, shard.level, shard.start, shard.stop, len(shard.children), *ends
            )
            self._shards[shard.path] = number, record
            self._changed[shard.path] = node
            self.needs.append(record.log)
        self._view(
            events.StageStarted(
                stage_plan.index, stage.name, stage_plan.tree, stage.unit, stage.total, items.size
            )
        )

    def changed(self, node: ShardStatus) -> None:
        path = node.shard.path
        _, record = self._shards[path]
        if record.state == "waiting" and node.state in ("mapping", "reducing"):
            if not (self._resumed or self._trial):
                self._database.delete([record.log])
            record.state = node.state
        self._changed[path] = node
        failures = len(node.failures)
        self._view(
            events.ShardChanged(
                record.stage, path, node.state, node.done, node.reused, failures, node.seconds
            )
        )

    def missed(self, node: ShardStatus, failure: TaskFailure) -> None:
        if self._inline and (failure.in_merge or not any(self._stage_plan.stage.policy.tolerate)):
            raise MrtreeError(summary.one_failure(self._failure(node, failure)))
        if self._early < _EARLY_FAILURES:
            named = self._failure(node, failure)
            self._put(records.numbered(records.FAILURES, self._stage_plan.index, self._early), named)
            self._early += 1
            self._view(events.Failed(self._stage_plan.index, node.shard.path, named))

    def _failure(self, node: ShardStatus, failure: TaskFailure) -> Failure:
        shard, (error, detail, _) = shard_path(self._stage_plan.index, node.shard.path), failure.cause
        if failure.in_merge:
            return Failure(shard, None, None, error, failure.key, detail)
        input, line, key = self._stage_plan.items.place(failure.start, StoredBlocks(self._database))
        return Failure(shard, input, None if failure.whole else line, error, key, detail)

    def give_up(self, calls: int, first: TaskFailure) -> MrtreeError:
        assert self._stage
        leaf = next(
            it for it in self._stage[1].nodes if not it.children and first.start < it.shard.stop * ITEM
        )
        return MrtreeError(summary.hopeless(calls, self._failure(leaf, first)))

    def printed(self, path: str, printed: bytes) -> None:
        if self._trial:
            return
        address = self._shards[path][1].log
        log = (self._database.get(address) or b"") + printed
        half = _LOG_BYTES // 2
        self._database.put(address, log if len(log) <= _LOG_BYTES else log[:half] + b"\n...\n" + log[-half:])

    def task_ended(self, task: Map | Merge, slot: int, seconds: float, end: Done | Died) -> None:
        shard, stop = shard_path(self._stage_plan.index, task.path), time.monotonic() - self._began
        if self._tasks < _TASKS:
            kind = "map" if isinstance(task, Map) else "merge"
            record = TaskRecord(
                slot, kind, shard, round(stop - seconds, 4), round(stop, 4), isinstance(end, Died)
            )
            self._put(records.numbered(records.TASKS, 0, self._tasks), record)
            self._tasks += 1
        for took, where in end.slowest if isinstance(end, Done) else ():
            if len(self._slowest) < _SLOWEST or took > self._slowest[0][0]:
                place = f"key {where}" if isinstance(where, str) else self._place(shard, where)
                push = heapq.heappush if len(self._slowest) < _SLOWEST else heapq.heappushpop
                push(self._slowest, (took, shard, place))

    def _place(self, shard: str, position: int) -> str:
        input, line, key = self._stage_plan.items.place(position, StoredBlocks(self._database))
        return Failure(shard, input, line, "", key).place

    def tick(self, whereabouts: Sequence[tuple[str, int, int]], workers: int) -> None:
        self.record.workers = max(self.record.workers, workers)
        if self.record.counters != self._counted:
            self._counted = self.record.counters
            self._view(events.Counted(self._counted))
        if self._stage:
            calls: dict[str, str] = {}
            ahead: dict[str, float] = {}
            for path, reported, position in whereabouts:
                if isinstance(self._stage_plan.items, ListedItems):
                    calls[path] = self._stage_plan.items.input(position // ITEM)
                ahead[path] = ahead.get(path, 0) + self._stage_plan.spans.items(reported, position)
            self._view(events.Working(self._stage_plan.index, calls, ahead))
            if self._changed or time.time() > self.record.updated + 1:
                self._save()

    def _save(self) -> None:
        for path, node in self._changed.items():
            number, record = self._shards[path]
            if self._stage_plan.index == 0 and not node.children:
                self._count_inputs(record, node)
            record.state, record.done, record.reused = node.state, node.done, node.reused
            record.failures, record.seconds = len(node.failures), round(node.seconds, 4)
            if node.state in ("done", "failed") and node.partial:
                record.fingerprint = node.partial.fingerprint.hex()
            self._put(records.numbered(records.SHARDS, record.stage, number), record)
        self._changed = {}
        self._save_job()

    def _count_inputs(self, before: ShardRecord, leaf: ShardStatus) -> None:
        self._items_done += leaf.done - before.done
        self._items_reused += leaf.reused - before.reused
        if leaf.failures and not any(self._stage_plan.stage.policy.tolerate):
            self._failed_inputs.update(
                self._input(failure) for failure in leaf.failures if not failure.in_merge
            )
        share = self.record.inputs / max(self._stage_plan.items.count, 1)
        self.record.inputs_failed = len(self._failed_inputs)
        self.record.inputs_done = max(int(self._items_done * share + 1e-6) - self.record.inputs_failed, 0)
        self.record.inputs_reused = min(int(self._items_reused * share + 1e-6), self.record.inputs_done)

    def _input(self, failure: TaskFailure) -> object:
        items = self._stage_plan.items
        return items.input(failure.start // ITEM) if isinstance(items, ListedItems) else failure.start

    def _save_job(self) -> None:
        self.record.updated = time.time()
        self.record.slowest = [[round(took, 4), *rest] for took, *rest in sorted(self._slowest, reverse=True)]
        self._put(records.JOB, self.record)

    def stage_ended(self) -> bool:
        """Settle which failures are tolerated. Returns whether the stage is complete."""
        assert self._stage
        stage_plan, scheduler = self._stage
        misses = [
            (node, failure)
            for node in scheduler.nodes
            for failure in sorted(node.failures, key=lambda it: it.start)
        ]
        within = scheduler.tolerates_its_failures()
        if not within:
            for node in scheduler.refuse_failures():
                self.changed(node)
            if stage_plan.index == 0:
                self._failed_inputs.update(
                    self._input(failure) for _, failure in misses if not failure.in_merge
                )
        failures = [replace(self._failure(*it), tolerated=within and not it[1].in_merge) for it in misses]
        for number in range(max(len(failures), self._early)):
            key = records.numbered(records.FAILURES, stage_plan.index, number)
            if number < len(failures):
                self._put(key, failures[number])
            elif not self._trial:
                self._database.delete([key])
        self.failures += failures
        self._save()
        self._stage = None
        return all(failure.tolerated for failure in failures)

    def run_ended(self, state: JobState, error: str | None = None) -> None:
        if self._stage:
            self.stage_ended()
        record, seconds = self.record, time.monotonic() - self._began
        record.state, record.error = state, error
        record.held_up_by = self._straggler(seconds) if record.result and not record.uses_model else None
        self._save_job()
        try:
            self._database.commit()
        finally:
            if record.counters != self._counted:
                self._view(events.Counted(record.counters))
            counts = record.inputs, record.inputs_reused, record.inputs_failed
            tolerated = sum(failure.tolerated for failure in self.failures)
            result = record.rows, record.depth
            self._view(
                events.RunEnded(record.id, state, *counts, tolerated, *result, seconds, record.held_up_by)
            )

    def _straggler(self, seconds: float) -> str | None:
        """One call that took much of the run, and far longer than most."""
        slowest = sorted(self._slowest, reverse=True)
        if not slowest or self._calls < 2 or self.record.workers < 2:
            return None
        took, _, place = slowest[0]
        rank = min(4, self._calls - 1)
        if took < max(1.0, seconds / 3, 3 * slowest[rank][0] if rank < len(slowest) else 0):
            return None
        return f"Held up by {place}, which alone took {text.duration(took)} of {text.duration(seconds)}."
