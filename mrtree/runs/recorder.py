"""Records a run's progress, as events for its view and as records in its store. It decides nothing."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from mrtree import text
from mrtree.plan import events
from mrtree.plan.events import Failure, JobState, View, shard_path
from mrtree.plan.failures import Verdict
from mrtree.plan.positions import ITEM
from mrtree.plan.shards import ShardStatus
from mrtree.plan.tasks import Map, TaskFailure
from mrtree.runs import failures, summary
from mrtree.runs.stages import StageRun
from mrtree.store import records
from mrtree.store.database import Database
from mrtree.store.records import JobRecord, ShardRecord, TaskRecord
from mrtree.worker.messages import Died, Done, StageTask

_LOG_BYTES = 64 << 10  # of one shard
_EARLY_FAILURES = 1000  # are told as they happen; all are stored when their stage ends
_FAILURES_AT_ONCE = 1000  # in one record, past the early ones
_TASKS = 50_000
_SLOWEST = 20
_SLOW_CHUNK = 2.0  # seconds


class RunningCall(NamedTuple):
    """Where a running map task is."""

    leaf: ShardStatus
    reported: int  # the position that it has reported up to
    position: int


class _SlowCall(NamedTuple):
    seconds: float
    stage: StageRun
    shard: ShardStatus
    where: int | str  # a position, or a merge's key
    outcome: str = ""


class Recorder:
    """Records a run's progress. With `events_only`, as for --limit or --dry-run, it writes no records."""

    def __init__(self, database: Database, record: JobRecord, view: View, *, events_only: bool) -> None:
        self._database, self.record, self._view, self._events_only = database, record, view, events_only
        self.failures = failures.RunFailures()  # of the stages that have ended
        self.needs: list[bytes] = []  # the addresses of the shards' logs
        self._unreported: dict[ShardStatus, set[bytes]] = {}  # stored calls that are in no checkpoint yet
        self._began = time.monotonic()
        self._earlier_slowest = list(record.slowest)
        self._slowest: list[_SlowCall] = []
        self._in_flight: dict[tuple[ShardStatus, int], float] = {}  # since when each call has been seen
        # A task reports its slow calls when it ends. These were timed from outside, in case it never does.
        self._sampled: list[_SlowCall] = []
        self._ticked = self._began
        self._tasks = self._calls = 0
        self._counted: Mapping[str, int] = {}
        self._stage: StageRun | None = None
        self._numbers: dict[ShardStatus, int] = {}  # of the shards' records, once the tree is known
        self._changed: set[ShardStatus] = set()
        self._progress: dict[ShardStatus, tuple[float, float]] = {}  # each leaf's done and reused, as counted
        self._started: set[ShardStatus] = set()
        self._early_tasks: list[tuple[ShardStatus, TaskRecord]] = []  # that ended before the tree was known
        self._early_failures = 0
        self._items_done = self._items_reused = 0.0  # of the first stage
        self._failed_inputs: set[object] = set()
        if not events_only:
            for kind in records.SHARDS, records.FAILURES, records.TASKS:
                database.delete_prefix(kind)
        self.save_job()

    def _put(self, key: bytes, record: object) -> None:
        if not self._events_only:
            self._database.put(key, records.dump(record))

    @property
    def _current(self) -> StageRun:
        assert self._stage
        return self._stage

    # Shards

    def stage_started(self, stage: StageRun) -> None:
        self._stage, self._early_failures = stage, 0
        self._numbers, self._changed, self._progress, self._started = {}, set(), {}, set()

    def tree_built(self, root: ShardStatus) -> None:
        stage, about = self._current, self.record.stages[self._current.index]
        about.unit, about.total = stage.unit
        about.depth = root.shard.level
        if stage.index == 0 or (about.keyed and stage.stage.adds_depth):
            earlier = self.record.stages[: stage.index]
            self.record.depth = about.depth + (self.record.depth if any(it.keyed for it in earlier) else 0)
        self._calls += stage.scheduler.expected_calls
        self._numbers = {shard: number for number, shard in enumerate(_parents_first(root))}
        self._view(
            events.StageStarted(stage.index, about.name, root.shard, about.unit, about.total, stage.size)
        )
        for shard in self._numbers:
            self.needs.append(self._shard_record(shard).log)
            self._changed.add(shard)
            if shard in self._started:
                self._tell(shard)
        for shard, task in self._early_tasks:
            self._put_task(shard, task)
        self._early_tasks = []

    def call_stored(self, leaf: int, address: bytes) -> None:
        """Count a slow call as done from when it is stored, if it is a whole item."""
        if (stage := self._stage) and (stage.mode.one_call or stage.mode.objects):
            self._unreported.setdefault(shard := stage.scheduler.shards[leaf], set()).add(address)
            self._changed.add(shard)

    def calls_reported(self, leaf: ShardStatus, addresses: Sequence[bytes]) -> None:
        self._unreported.get(leaf, set()).difference_update(addresses)

    def _done(self, shard: ShardStatus) -> float:
        calls = 0 if shard.has_ended else len(self._unreported.get(shard, ()))
        return (
            min(shard.done + calls * shard.shard.items / shard.spans.total, shard.shard.items)
            if calls
            else shard.done
        )

    def _shard_record(self, status: ShardStatus) -> ShardRecord:
        first = last = status
        while first.children:
            first, last = first.children[0], last.children[-1]
        shard, items = status.shard, status.leaf.data and status.leaf.data.items
        return ShardRecord(
            *(self._current.index, shard.path, shard.level, shard.start, shard.stop, len(shard.children)),
            *(
                first.leaf.first,
                last.leaf.last,
                status.state,
                self._done(status),
                status.reused,
                status.failed_calls,
            ),
            round(status.seconds, 4),
            status.partial.fingerprint.hex() if status.has_ended and status.partial else None,
            items.hex() if isinstance(items, bytes) else None,
        )

    def changed(self, shard: ShardStatus) -> None:
        if (
            shard not in self._started
            and not shard.has_ended
            and not (self.record.resumed or self._events_only)
        ):
            self._database.delete([self._shard_record(shard).log])  # it is made anew, and so are its prints
        self._started.add(shard)
        self._changed.add(shard)
        if self._numbers:
            self._tell(shard)

    def _tell(self, it: ShardStatus) -> None:
        stage, path = self._current.index, it.shard.path
        self._view(
            events.ShardChanged(stage, path, it.state, it.done, it.reused, it.failed_calls, it.seconds)
        )

    def failed(self, shard: ShardStatus, entry: TaskFailure) -> None:
        stage = self._current
        if self._early_failures < _EARLY_FAILURES:
            for failure in failures.one_by_one(stage, entry)[: _EARLY_FAILURES - self._early_failures]:
                named = failures.named(stage, shard, failure)
                self._put(records.numbered(records.FAILURES, stage.index, self._early_failures), named)
                self._early_failures += 1
                self._view(events.Failed(stage.index, shard.shard.path, named))
        if not any(stage.stage.policy.tolerate):
            self._count_failed_input(shard, entry)

    def _count_failed_input(self, shard: ShardStatus, failure: TaskFailure) -> None:
        stage = self._current
        if stage.index == 0 and (not failure.in_merge or stage.stage.writer):
            if stage.mode.stored:
                self._failed_inputs.update(it.start for it in failures.one_by_one(stage, failure))
            else:
                self._failed_inputs.add(failures.named(stage, shard, failure).input)

    def printed(self, shard: ShardStatus, printed: bytes) -> None:
        if self._events_only:
            return
        address = self._shard_record(shard).log
        log = (self._database.get(address) or b"") + printed
        half = _LOG_BYTES // 2
        self._database.put(address, log if len(log) <= _LOG_BYTES else log[:half] + b"\n...\n" + log[-half:])

    # Tasks and slow calls

    def task_ended(
        self, task: StageTask, shard: ShardStatus, slot: int, seconds: float, end: Done | Died
    ) -> None:
        now = time.monotonic()
        stop, kind = now - self._began, "map" if isinstance(task.task, Map) else "merge"
        record = TaskRecord(slot, kind, "", round(stop - seconds, 4), round(stop, 4), isinstance(end, Died))
        if self._numbers:
            self._put_task(shard, record)
        elif len(self._early_tasks) < _TASKS:
            self._early_tasks.append((shard, record))
        own = range(task.task.start, task.task.stop) if isinstance(task.task, Map) else range(0)
        sampled = [it for it in self._sampled if it.shard is shard and it.where in own]
        self._sampled = [it for it in self._sampled if it not in sampled]
        if isinstance(end, Died):
            self._note_slow(sampled)
        if isinstance(end, Done):
            for call in [it for it in self._in_flight if it[0] is shard and it[1] in own]:
                del self._in_flight[call]
            self._note_slow([_SlowCall(took, self._current, shard, where) for took, where in end.slowest])
        elif (death := end.death).cause:
            for where in death.calls or ([death.key] if death.key else []):
                took = now - self._in_flight.get((shard, where if isinstance(where, int) else -1), now)
                if death.timed_out:
                    took = max(took, task.timeout or 0)
                outcome = "timed out" if death.timed_out else "crashed"
                self._note_slow([_SlowCall(took, self._current, shard, where, outcome)] if took else [])

    def _put_task(self, shard: ShardStatus, record: TaskRecord) -> None:
        if self._tasks < _TASKS:
            record.shard = shard_path(self._current.index, shard.shard.path)
            self._put(records.numbered(records.TASKS, 0, self._tasks), record)
            self._tasks += 1

    def _note_slow(self, calls: list[_SlowCall]) -> None:
        if calls:
            slowest = {(it.shard, it.where): it for it in sorted([*self._slowest, *calls], key=_seconds)}
            self._slowest = sorted(slowest.values(), key=_seconds, reverse=True)[:_SLOWEST]

    def _slowest_rows(self) -> list[list[Any]]:
        """Return the record's rows on the slowest calls, with those in flight and from before a resume."""
        now, stage = self._ticked, self._stage  # nothing is known of a call since it was last seen
        calls = [
            _SlowCall(now - since, stage, shard, position, "unfinished")
            for (shard, position), since in self._in_flight.items()
            if stage and now - since > 0.1
        ]
        rows = {row[2]: row for row in self._earlier_slowest if row[3:] == [""] or len(row) < 4}
        rows |= {row[2]: row for row in map(_slow_row, [*self._sampled, *calls, *self._slowest])}
        return sorted(rows.values(), key=lambda row: -row[0])[:_SLOWEST]

    # The whole run

    def tick(self, running: Sequence[RunningCall], workers: int) -> None:
        """Show what the workers are on, and write the records that have changed."""
        record, now = self.record, time.monotonic()
        record.workers = max(record.workers, workers)
        self._tell_counters()
        if not (stage := self._stage):
            return
        seen = self._in_flight
        self._in_flight = {(it.leaf, it.position): seen.get((it.leaf, it.position), now) for it in running}
        for (leaf, position), since in seen.items():
            if (leaf, position) not in self._in_flight and self._ticked - since > 0.1:
                self._sampled.append(_SlowCall(self._ticked - since, stage, leaf, position))
        self._sampled, self._ticked = sorted(self._sampled, key=_seconds)[-_SLOWEST:], now
        calls: dict[ShardStatus, str] = {}
        ahead: dict[str, float] = {}
        for leaf, reported, position in running:
            if not stage.mode.stored:
                calls[leaf] = stage.items(leaf).name(position // ITEM)
            ahead[leaf.shard.path] = ahead.get(leaf.shard.path, 0) + leaf.spans.items(reported, position)
        if self._changed or time.time() > record.updated + 1:
            self._save()
        if self._numbers:
            self._view(
                events.Working(stage.index, {it.shard.path: name for it, name in calls.items()}, ahead)
            )
        else:
            self._view(
                events.ListingProgress(
                    record.inputs, record.inputs_done, record.inputs_reused, (*calls.values(),)
                )
            )

    def _tell_counters(self) -> None:
        if self.record.counters != self._counted:
            self._counted = self.record.counters
            self._view(events.Counted(self._counted))

    def _save(self) -> None:
        stage, record = self._current, self.record
        for shard in self._changed:
            if stage.index == 0 and not shard.children:
                done, reused = self._progress.get(shard, (0.0, 0.0))
                self._items_done += self._done(shard) - done
                self._items_reused += shard.reused - reused
                self._progress[shard] = self._done(shard), shard.reused
            if self._numbers:
                self._put(
                    records.numbered(records.SHARDS, stage.index, self._numbers[shard]),
                    self._shard_record(shard),
                )
        self._changed = set()
        if stage.index == 0:
            share = stage.inputs / max(stage.scheduler.items, 1)
            record.inputs_failed = len(self._failed_inputs)
            done = int(self._items_done * share + 1e-6) - record.inputs_failed
            record.inputs_done = max(min(done, record.inputs), 0)
            record.inputs_reused = min(int(self._items_reused * share + 1e-6), record.inputs_done)
        self.save_job()

    def save_job(self) -> None:
        self.record.updated, self.record.slowest = time.time(), self._slowest_rows()
        self._put(records.JOB, self.record)

    def stage_ended(self, verdict: Verdict) -> None:
        """Record the stage's failures and tallies, now that it has been judged."""
        stage, record = self._current, self.record
        shards = stage.scheduler.shards.values()
        for shard in shards if not verdict.tolerated else ():
            for failure in shard.failures:
                self._count_failed_input(shard, failure)
        self.failures.add(stage, verdict.tolerated)
        self._store_failures(failures.of_stage(stage, verdict.tolerated))
        tallies = stage.scheduler.tallies.copy()
        for shard in shards:
            tallies.update(dict(shard.leaf.data.tallies if shard.leaf.data else ()))
        record.tallies = {
            name: record.tallies.get(name, 0) + tallies[name] for name in {**record.tallies, **tallies}
        }
        if stage.scheduler.finished:
            self._in_flight, self._unreported = {}, {}
            self._hint_at_chunks(stage)
        self._save()
        self._earlier_slowest, self._stage = list(record.slowest), None

    def _store_failures(self, rest: Iterator[Failure]) -> None:
        record, index, number = self.record, self._current.index, 0
        while some := list(islice(rest, 1 if number < _EARLY_FAILURES else _FAILURES_AT_ONCE)):
            self._put(records.numbered(records.FAILURES, index, number), some if len(some) > 1 else some[0])
            number += 1
            record.failures += len(some)
            for failure in (it for it in some if it.tolerated):
                record.tolerated += 1
                record.lost_lines += failure.lines or 0
                record.lost_bytes += failure.bytes or 0
            if self._database.pending_bytes > 8 << 20:
                self._database.commit()
        if not self._events_only:
            withdrawn = range(number, self._early_failures)  # those of lines whose whole input failed later
            self._database.delete(records.numbered(records.FAILURES, index, it) for it in withdrawn)

    def _hint_at_chunks(self, stage: StageRun) -> None:
        slowest = max((it.seconds for it in self._slowest if it.stage is stage), default=0)
        if (
            stage.mode.chunks
            and stage.scheduler.expected_calls < self.record.workers
            and slowest > _SLOW_CHUNK
        ):
            self._view(events.Notice(summary.one_chunk_hint(slowest)))

    def run_ended(self, state: JobState, error: str | None = None) -> None:
        record, seconds = self.record, time.monotonic() - self._began
        record.state, record.error = state, error
        record.held_up_by = self._straggler(seconds) if record.result and not record.uses_model else None
        record.updated = time.time()
        self._put(records.JOB, record)
        try:
            self._database.commit()
        finally:
            self._tell_counters()
            self._view(
                events.RunEnded(
                    *(record.id, state, record.inputs, record.inputs_reused, record.inputs_failed),
                    *(record.tolerated, record.rows, record.depth, seconds, record.held_up_by),
                    *(record.inputs_done, record.tallies, record.lost_lines, record.lost_bytes),
                )
            )

    def _straggler(self, seconds: float) -> str | None:
        """Return a sentence on one call that took much of the run, and far longer than most."""
        slowest = self._slowest
        if not slowest or self._calls < 2 or self.record.workers < 2:
            return None
        took, rank = slowest[0].seconds, min(4, self._calls - 1)
        if took < max(1.0, seconds / 3, 3 * slowest[rank].seconds if rank < len(slowest) else 0):
            return None
        place = _slow_row(slowest[0])[2]
        return f"Held up by {place}, which alone took {text.duration(took)} of {text.duration(seconds)}."

    @property
    def in_stage(self) -> bool:
        return self._stage is not None

    def go_back(self) -> None:
        """Return to the last committed counts, after the pending writes were dropped."""
        self._stage = None
        if not self._events_only and (committed := records.read_job(self._database)):
            vars(self.record).update(vars(committed))


def _parents_first(shard: ShardStatus) -> Iterator[ShardStatus]:
    yield shard
    for child in shard.children:
        yield from _parents_first(child)


def _seconds(call: _SlowCall) -> float:
    return call.seconds


def _slow_row(call: _SlowCall) -> list[Any]:
    seconds, stage, shard, where, outcome = call
    path = shard_path(stage.index, shard.shard.path)
    if isinstance(where, str):
        return [round(seconds, 4), path, f"key {where}", outcome]
    if not outcome and (failure := next((it for it in shard.failures if it.start == where), None)):
        outcome = "timed out" if failure.cause.sort == "timed out" else "failed"
    return [round(seconds, 4), path, stage.place(shard, where), outcome]
