"""One run of a job, from its lock to its last record. `run`, `resume` and the library all come here."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from mrtree.blocks.codec import Columns, Run, decode
from mrtree.blocks.held import in_memory
from mrtree.engines import Engine
from mrtree.errors import DamagedStore, MrtreeError
from mrtree.plan import events
from mrtree.plan.events import Failure, View
from mrtree.runs import stages, summary, versions
from mrtree.runs.coordinator import Coordinator
from mrtree.runs.prepare import Prepared
from mrtree.runs.recorder import Recorder
from mrtree.runs.signals import Signalled
from mrtree.sources.items import Items, ListedItems
from mrtree.store import addresses, garbage, records
from mrtree.store.database import Database, StoredBlocks
from mrtree.store.opening import open_to_write
from mrtree.store.records import JobRecord, StageRecord
from mrtree.store.results import CodeVersion
from mrtree.text import count
from mrtree.worker.messages import WorkerConfig


@dataclass(frozen=True)
class Finished:
    """A run that went as far as it could. `run` is None if failures kept a stage from starting."""

    record: JobRecord
    failures: list[Failure]
    run: Run | None
    database: Database

    def columns(self) -> Iterator[Columns]:
        blocks = StoredBlocks(self.database)
        return (in_memory(decode(blocks.get(ref.id), blocks)) for ref in self.run or ())


@contextmanager
def execute(
    job: Prepared, engine: Engine, view: View, *, resumed: bool = False, keep_done: bool = False
) -> Iterator[Finished]:
    """The job stays locked until the `with` ends, and then drops what it no longer needs."""
    with open_to_write(job.folder, fresh=job.options.fresh) as database:
        scratch = f"{job.folder}/scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        os.mkdir(scratch)
        try:
            execution = _Execution(job, database, view, scratch, resumed, keep_done)
            finished = execution.run(engine)
        finally:
            engine.close()
            shutil.rmtree(scratch, ignore_errors=True)
        yield finished
        if finished.record.state == "complete" and not job.options.limit:
            execution.sweep()


def saved_eras(record: JobRecord) -> list[list[CodeVersion]]:
    return [[CodeVersion(*map(bytes.fromhex, era)) for era in stage.eras] for stage in record.stages]


def current_eras(job: Prepared, grounds: dict[str, str], epoch: str) -> list[CodeVersion]:
    first = job.loaded.plan.stages[0]
    chunk_size = stages.split_size(first, job.options) if first.each == "chunk" else None
    return versions.eras(job.loaded, job.options, grounds, epoch, chunk_size)


def retries_tolerated(before: JobRecord | None, resumed: bool) -> bool:
    """A run does not try again what it was told to tolerate. A `resume` that has nothing else to do does."""
    return before is not None and (before.state == "incomplete" or (resumed and before.state == "complete"))


class _Execution:
    def __init__(
        self, job: Prepared, database: Database, view: View, scratch: str, resumed: bool, keep_done: bool
    ) -> None:
        self._job, self._database, self._view, self._scratch = job, database, view, scratch
        self._plan, self._options = job.loaded.plan, job.options
        self._before = before = records.read_job(database)
        self._resumed = resumed
        epoch = os.urandom(8).hex() if job.options.fresh else before.epoch if before else ""
        grounds = versions.grounds(job.loaded)
        self._eras = [[era] for era in current_eras(job, grounds, epoch)]
        if resumed and before:
            self._keep(before, grounds, keep_done)
        self._stdin = self._spool_stdin()
        self._manifest = records.write_manifest(database, job.manifest.names, job.manifest.roots)
        self._needs: list[bytes] = []
        self._notices = [*self._plan.notices, *self._warnings()]
        if not job.options.limit:
            is_value = self._plan.stages[0].each == "value"
            garbage.begin(database, job.manifest.names, self._manifest, bool if is_value else os.path.exists)
        record = self._record(grounds, epoch, before.run_id if resumed and before else os.urandom(8).hex())
        inline = job.options.engine == "inline"
        self._recorder = Recorder(
            database, record, view, trial=bool(job.options.limit), resumed=resumed, inline=inline
        )
        database.commit()

    def _keep(self, before: JobRecord, grounds: dict[str, str], keep_done: bool) -> None:
        saved = saved_eras(before)
        if not keep_done and [eras[0] for eras in saved] != [eras[0] for eras in self._eras]:
            other = "a script or the suffix of -o" if before.kind == "shell" else "the job's code"
            changed = " and ".join(versions.changes(before.grounds, grounds)[:5]) or other
            raise MrtreeError(
                f"{before.id} was started before {changed} changed.\n"
                f"Keep what is done, and run only the rest with the new code: "
                f"{summary.command(f'resume {before.id} --keep-done', self._options)}\n"
                "Or redo it all with the new code, by the same `mrtree run` command as before."
            )
        saved += [[]] * len(self._eras)
        self._eras = [versions.keeping(now[0], then) for now, then in zip(self._eras, saved, strict=False)]

    def _spool_stdin(self) -> str | None:
        """Data that is piped in is kept with the job, since `resume` could not read it again."""
        if self._plan.stages[0].each == "value" or not self._job.manifest.has_stdin:
            return None
        kept, arriving = f"{self._job.folder}/stdin", f"{self._scratch}/stdin"
        if self._resumed:
            return kept
        stages.spool_stdin(arriving)
        if self._options.limit:
            return arriving
        os.replace(arriving, kept)
        return kept

    def _warnings(self) -> Iterator[str]:
        if self._options.engine == "inline" and any(
            it.policy.timeout and not it.waits for it in self._plan.stages
        ):
            yield "The job's timeout does not apply under --engine inline."
        if filtered := self._job.manifest.filtered:
            yield f"A filter leaves out {count(filtered, 'file')} named as INPUT. Is its glob in quotes?"
        before, names = self._before, self._job.manifest.names
        if not before or self._options.limit or before.manifest == self._manifest.hex():
            return
        if before.state != "complete":
            which = "an unfinished"
        elif before.inputs and set(names).isdisjoint(
            records.read_manifest(self._database, bytes.fromhex(before.manifest))[0]
        ):
            which = "an unrelated"
        else:
            return
        yield f"These inputs replace those of {which} run of {before.id}. To keep two jobs apart, use --name."

    def _record(self, grounds: dict[str, str], epoch: str, run_id: str) -> JobRecord:
        spec, plan = self._job.loaded.spec, self._plan
        engine = self._options.engine.replace("inline", "local")  # that is for one spell of debugging
        options = replace(self._options, fresh=False, state_dir=None, engine=engine)
        if (before := self._before) and before.state != "complete" and engine != self._options.engine:
            options = replace(options, output=options.output or before.options["output"])
        stages = [
            StageRecord(
                stage.name, stage.each, [[part.hex() for part in era] for era in eras], bool(stage.fold)
            )
            for stage, eras in zip(plan.stages, self._eras, strict=True)
        ]
        return JobRecord(
            *(self._job.id, spec.kind, spec.target, dict(spec.settings), asdict(options), os.getcwd()),
            *(run_id, epoch, self._manifest.hex(), grounds, stages),
            *(plan.shape, list(plan.key_names), plan.uses_model, time.time()),
            inputs=len(self._job.manifest.names),
        )

    def run(self, engine: Engine) -> Finished:
        recorder, record = self._recorder, self._recorder.record
        try:
            self._begin(engine)
            result = self._run_stages(Coordinator(engine, self._database, recorder, self._scratch))
            finished = Finished(record, recorder.failures, result, self._database)
            if result is not None:
                record.rows = sum(ref.rows for ref in result)
                if self._plan.depth:
                    record.depth = self._plan.depth(_rows(finished))
            recorder.run_ended("complete" if all(it.tolerated for it in recorder.failures) else "incomplete")
        except BaseException as error:
            engine.close()
            self._stop(error)
            raise
        return finished

    def _begin(self, engine: Engine) -> None:
        job, record = self._job, self._recorder.record
        loaded, store = job.loaded, None if job.options.engine == "inline" else job.folder
        config = WorkerConfig(
            loaded.spec,
            job.options,
            loaded.sources,
            record.folder,
            list(sys.path),
            store,
            record.run_id,
            record.epoch,
            {name: os.environ.get(name) for name in self._plan.env},
            self._required_paths(),
        )
        engine.begin(config, self._plan, self._scratch)
        record.workers = engine.size
        self._view(events.RunStarted(job.id, tuple(stage.name for stage in self._plan.stages), engine.size))
        for notice in self._notices:
            self._view(events.Notice(notice))
        self._view(events.Listed(record.inputs, job.manifest.hidden))

    def _required_paths(self) -> list[str]:
        """A few inputs from each INPUT argument, and the other files that a worker would open."""
        manifest, spec = self._job.manifest, self._job.loaded.spec
        paths = [*self._plan.depends, *([spec.target] if spec.kind == "pipeline" else [])]
        paths += ["."] * (spec.kind == "shell")
        if self._plan.stages[0].each != "value":
            paths += [
                manifest.names[first] for first, _ in manifest.roots[:20] if first < len(manifest.names)
            ]
            paths += [*manifest.names[:: len(manifest.names) // 20 + 1], *filter(None, [self._stdin])]
        return [os.path.abspath(path) for path in dict.fromkeys(paths) if os.path.exists(path)]

    def _stop(self, error: BaseException) -> None:
        record = self._recorder.record
        if record.state == "running" and not isinstance(error, DamagedStore):
            interrupted = isinstance(error, KeyboardInterrupt)
            with suppress(MrtreeError):  # the disk may be full, and the first error says more
                self._recorder.run_ended(
                    "interrupted" if interrupted else "failed", None if interrupted else str(error)
                )
        if self._database.pending_bytes:  # the record counts work that could not be saved
            record = replace(record, inputs_done=0)
        if isinstance(error, Signalled):
            error.message = summary.stopped(error.message, record, self._options)
        elif type(error) is MrtreeError:
            error.args = (summary.stopped(str(error), record, self._options),)

    def _run_stages(self, coordinator: Coordinator) -> Run | None:
        plan, options, recorder = self._plan, self._options, self._recorder
        items = self._first_items(coordinator)
        retry = retries_tolerated(self._before, self._resumed)
        for index, eras in enumerate(self._eras):
            stage_plan = stages.plan_stage(
                plan,
                index,
                items,
                eras,
                options,
                self._database,
                epoch=recorder.record.epoch,
                retry_tolerated=retry,
            )
            scheduler = stages.schedule(stage_plan, options)
            recorder.stage_started(stage_plan, scheduler)
            coordinator.run_stage(stage_plan, scheduler)
            complete = recorder.stage_ended()
            self._needs += [
                addresses.SHARD + node.partial.fingerprint for node in scheduler.nodes if node.partial
            ]
            if stage_plan.for_stage:
                if not complete and not options.allow_incomplete:
                    return None
                items = stages.items_after(stage_plan, scheduler, plan.stages[index + 1].each)
        assert scheduler.root.partial
        recorder.record.result = scheduler.root.partial.fingerprint.hex()
        return scheduler.root.partial.run

    def _first_items(self, coordinator: Coordinator) -> Items:
        job, record = self._job, self._recorder.record
        if job.objects is not None:
            objects = stages.object_items(job.objects, self._database)
            record.inputs = objects.spans().total
            self._needs += [addresses.BLOCK + ref.id for run in objects.runs for ref in run]
            return objects
        cache = stages.RangeCache(self._database)
        items: ListedItems = stages.listed_items(
            job.loaded, job.manifest, job.options, self._stdin, coordinator.spread, cache
        )
        marks = records.write_marks(self._database, items.names, items.marks)
        record.marks = marks.hex()
        self._needs += [marks, *cache.used]
        return items

    def sweep(self) -> None:
        try:
            needs = self._needs + self._recorder.needs
            garbage.sweep(self._database, self._manifest, needs, self._recorder.record.epoch)
        except DamagedStore:
            raise
        except MrtreeError as error:  # the answer is out; the next run will sweep
            self._view(events.Notice(f"Superseded work was not dropped: {error}"))


def _rows(finished: Finished) -> Iterator[tuple[Any, Any]]:
    return (row for keys, values in finished.columns() for row in zip(keys, values, strict=True))
