"""Reports a map's progress: to its view as events, and, if it has a name, to its store as records.

To both, a map is a job of one stage whose tree is a single shard.
"""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from mrtree.plan import events
from mrtree.plan.events import Failure, JobState, ShardState, View
from mrtree.plan.tree import Shard
from mrtree.pool.failures import tolerates
from mrtree.store import records
from mrtree.store.records import JobRecord, ShardRecord
from mrtree.text import Tolerance

if TYPE_CHECKING:
    from mrtree.store.database import Database

_MOST_FAILURES = 1000  # that are shown and stored


class MapProgress:
    def __init__(
        self, record: JobRecord, tolerance: Tolerance, view: View, database: Database | None
    ) -> None:
        self._record, self._tolerance, self._view, self._database = record, tolerance, view, database
        self._failures: list[Failure] = []
        self._began = time.monotonic()
        record.listed = False
        if database:
            record.manifest = records.write_manifest(database, []).hex()

    def begin(self, workers: int) -> None:
        self._record.workers = workers
        self._view(events.RunStarted(self._record.id, ("map",), workers))
        if self._database:
            for kind in records.SHARDS, records.FAILURES, records.TASKS:
                self._database.delete(self._database.keys(kind))
        self._save("mapping")

    def add(self, items: int, reused: bool, failure: Failure | None) -> None:
        record = self._record
        record.inputs_reused += items * reused
        record.inputs_done += items * (not failure)
        record.inputs_failed = record.failures = record.failures + bool(failure)
        if failure and len(self._failures) < _MOST_FAILURES:
            self._store_failure(len(self._failures), failure)
            self._failures.append(failure)
            self._view(events.Failed(0, "/", failure))

    def set_total(self, items: int, is_final: bool) -> None:
        record, stage = self._record, self._record.stages[0]
        record.inputs = stage.total = items
        if is_final and not record.listed:
            record.listed = True
            self._view(events.Listed(items, 0))
            self._view(events.StageStarted(0, "map", Shard("/", 1, 0, items), "item", items, 0))

    def tick(self) -> None:
        record = self._record
        if record.listed:
            self._show_shard("mapping")
            self._view(events.Working(0, {}, {}))
        else:
            self._view(events.ListingProgress(record.inputs, record.inputs_done, record.inputs_reused))
        self._save("mapping")

    def end(self, error: BaseException | None) -> None:
        record = self._record
        complete = tolerates(self._tolerance, record.failures, record.inputs)
        state: JobState = "complete" if complete else "incomplete"
        if error:
            state = "failed" if isinstance(error, Exception) else "interrupted"
            record.error = str(error) if state == "failed" else None
        if state == "complete":
            record.inputs_done, record.inputs_failed, record.tolerated = record.inputs, 0, record.failures
            for number, failure in enumerate(self._failures):
                self._store_failure(number, replace(failure, tolerated=True))
        record.state, record.rows = state, None if error else record.inputs
        shard: ShardState = "mapping" if error else "done" if complete else "failed"
        if record.listed:
            self._show_shard(shard)
        self._save(shard)
        counts = record.inputs, record.inputs_reused, record.inputs_failed, record.tolerated
        seconds = time.monotonic() - self._began
        self._view(
            events.RunEnded(record.id, state, *counts, record.rows, 1, seconds, done=record.inputs_done)
        )

    def _shard_counts(self) -> tuple[int, int, int]:
        record = self._record
        return record.inputs_done + record.inputs_failed, record.inputs_reused, record.failures

    def _show_shard(self, state: ShardState) -> None:
        self._view(events.ShardChanged(0, "/", state, *self._shard_counts()))

    def _store_failure(self, number: int, failure: Failure) -> None:
        if self._database:
            self._database.put(records.numbered(records.FAILURES, 0, number), records.dump(failure))

    def _save(self, state: ShardState) -> None:
        if database := self._database:
            record = self._record
            record.updated = time.time()
            ends = "item 0", f"item {max(record.inputs - 1, 0)}"
            shard = ShardRecord(0, "/", 1, 0, record.inputs, 0, *ends, state, *self._shard_counts())
            database.put(records.numbered(records.SHARDS, 0, 0), records.dump(shard))
            database.put(records.JOB, records.dump(record))
            database.commit()
