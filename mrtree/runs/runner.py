"""One run of a job, from its lock to its last record. `run`, `resume`, --dry-run and the library use it."""

from __future__ import annotations

import os
import pickle
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import islice, starmap, zip_longest
from operator import eq
from typing import TYPE_CHECKING, Any

from mrtree import formats
from mrtree.blocks.codec import Blocks, Columns, Run, decode
from mrtree.blocks.held import in_memory
from mrtree.deps import cache_key
from mrtree.errors import DamagedStore, MrtreeError
from mrtree.frozen import frozen
from mrtree.plan import events
from mrtree.plan.events import View
from mrtree.runs import delivery, summary
from mrtree.runs.coordinator import Coordinator
from mrtree.runs.failures import RunFailures, of_stage
from mrtree.runs.own_files import OwnFiles
from mrtree.runs.prepare import Prepared, copy_of_stdin
from mrtree.runs.recorder import Recorder
from mrtree.runs.scan import Scan
from mrtree.runs.signals import Signalled
from mrtree.runs.stages import StageRun, object_items, stored_leaves
from mrtree.runs.versions import DependencyChanged, RunVersions, to_hex
from mrtree.store import addresses, garbage, opening, records
from mrtree.store.database import Database, StoredBlocks
from mrtree.store.records import JobRecord, StageRecord
from mrtree.text import count
from mrtree.worker.context import RunContext
from mrtree.worker.link import Cursor, Link
from mrtree.worker.messages import Message, Put, WorkerConfig

if TYPE_CHECKING:
    from mrtree.engines import Engine
    from mrtree.output import Destination

_COMPARED_NAMES = 100_000


@frozen
class Finished:
    """A run that went as far as it could. `run` is None if failures kept a stage from starting."""

    record: JobRecord
    failures: RunFailures
    run: Run | None
    database: Database
    deliver: Callable[[Destination], None]  # writes the result, with the help of the workers

    def columns(self) -> Iterator[Columns]:
        blocks = StoredBlocks(self.database)
        return (in_memory(decode(blocks.get(ref.id), blocks)) for ref in self.run or ())

    def rows(self) -> Iterator[tuple[Any, Any]]:
        return (row for keys, values in self.columns() for row in zip(keys, values, strict=True))


@contextmanager
def execute(
    job: Prepared,
    engine: Engine,
    view: View,
    *,
    resumed: bool = False,
    keep_done: bool = False,
    on_rows: Callable[[Run, Blocks], None] | None = None,
) -> Iterator[Finished]:
    """Run a job. It stays locked until the `with` ends, and then drops the work that it no longer needs."""
    is_new = not os.path.isdir(job.folder)
    with opening.open_to_write(job.folder, fresh=job.options.fresh, durable=not job.temporary) as database:
        scratch = f"{job.folder}/scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        os.mkdir(scratch)
        try:
            try:
                runner = Runner(job, database, view, scratch, engine, resumed=resumed, keep_done=keep_done)
            except MrtreeError:
                if is_new:  # a job that was refused leaves no store
                    shutil.rmtree(job.folder, ignore_errors=True)
                raise
            with closing(runner):
                finished = runner.run(on_rows)
                yield finished
        finally:
            engine.end()
            shutil.rmtree(scratch, ignore_errors=True)
        if finished.record.state == "complete" and not job.options.limit and not job.temporary:
            runner.collect_garbage()


class Runner:
    """One run. Making it checks all that can be checked early, and only then replaces the last run's records.

    With no `engine` it is a dry run: it lists, probes and looks up, and stops where the first call would be.
    """

    def __init__(
        self,
        job: Prepared,
        database: Database,
        view: View,
        scratch: str,
        engine: Engine | None,
        *,
        resumed: bool = False,
        keep_done: bool = False,
    ) -> None:
        self._job, self._database, self._view, self._scratch, self._engine = (
            job,
            database,
            view,
            scratch,
            engine,
        )
        self._plan, self._options, self._resumed = job.loaded.plan, job.options, resumed
        self.before = before = records.read_job(database)
        self.versions = RunVersions(job, database, before)
        if resumed:
            self.versions.resume(keep_done)
        self.stages: list[StageRun] = []  # those that have started
        self._needs: list[bytes] = []  # the addresses of the entries that this run's result stands on
        self._manifest = b""
        self._config = self._worker_config(before.run_id if resumed and before else os.urandom(8).hex())
        self.context = RunContext(self._plan, self._config, self._own_link(), 1, scratch)
        self.own_files = OwnFiles(job, database, before)
        self.scan: Scan | None = None
        if job.objects is None:
            in_worker = self._options.engine == "local" and engine is not None
            self.scan = Scan(job, database, self.context, in_worker, self.own_files.dropper)
            if self.scan.result:
                self.own_files.refuse_to_replace(self.scan.result.outputs_found)
        events_only = bool(job.options.limit) or not engine
        self._recorder = Recorder(database, self._new_record(), view, events_only=events_only)
        if self.scan and not self.scan.result and not events_only:
            database.put(records.ARGUMENTS, records.dump(list(job.arguments)))
        database.commit()
        database.before_commit = self.versions.check

    def close(self) -> None:
        self._database.before_commit = None
        self.context.close()

    # Starting

    def _own_link(self) -> Link:
        def send(message: Message) -> None:
            assert isinstance(message, Put)
            self._database.put(message.address, message.data, message.needs)

        return Link(send, Cursor(), self._database.get_all, complete=True)

    def _worker_config(self, run_id: str) -> WorkerConfig:
        job, loaded = self._job, self._job.loaded
        return WorkerConfig(
            loaded.spec,
            job.options,
            loaded.sources,
            os.getcwd(),
            list(sys.path),
            store=job.folder if job.options.engine != "inline" else None,
            run_id=run_id,
            generation=self.versions.generation,
            env={name: os.environ.get(name) for name in self._plan.env + self._plan.sent_env},
            stdin=self._spool_stdin(),
            job_folder=job.folder if self._engine else None,
            first_input="".join(job.arguments[:1]),
        )

    def _spool_stdin(self) -> str | None:
        """Copy piped data to a file, which is kept with the job since `resume` could not read it again."""
        job, kept = self._job, f"{self._job.folder}/stdin"
        if self._resumed:
            return kept if os.path.exists(kept) else None
        arriving = copy_of_stdin(job, self._scratch)
        if not arriving or job.options.limit or not self._engine:
            return arriving
        os.replace(arriving, kept)
        return kept

    def _new_record(self) -> JobRecord:
        job, plan, before, spec = self._job, self._plan, self.before, self._job.loaded.spec
        engine = self._options.engine.replace("inline", "local")  # that is for one spell of debugging
        options = replace(self._options, fresh=False, state_dir=None, engine=engine, watch=False)
        if before and before.state != "complete" and engine != self._options.engine:
            options = replace(options, output=options.output or before.options["output"])
        stages = [
            StageRecord(
                *(stage.name, stage.each, to_hex(versions), bool(stage.fold)),
                records=stage.records,
                format_1=old and [to_hex(old.versions), old.rooted, old.has_states],
            )
            for stage, versions, old in zip(
                plan.stages, self.versions.stages, self.versions.format_1, strict=True
            )
        ]
        record = JobRecord(
            *(job.id, spec.kind, spec.target, dict(spec.settings), asdict(options), os.getcwd()),
            *(self._config.run_id, self.versions.generation, "", self.versions.digests, stages),
            *(plan.shape, list(plan.key_names), plan.uses_model, time.time()),
            inputs=self.scan.inputs if self.scan else 0,
            command=[] if plan.from_python else sys.argv[1:],
            arguments=list(job.arguments[:20]),
            resumed=self._resumed,
            listed=False,
            format=opening.FORMAT,
            from_python=plan.from_python,
            runs_commands=plan.runs_commands,
        )
        if self._resumed and before:
            record.command, record.arguments, record.slowest = (
                before.command,
                before.arguments,
                before.slowest,
            )
        if job.manifest:
            record.manifest = job.manifest.hex()
        elif self.scan and self.scan.result:
            record.manifest = records.write_manifest(self._database, self.scan.blocks).hex()
        return record

    def _begin(self, engine: Engine) -> None:
        config, options = self._config, self._options
        if options.engine == "dask":
            config = replace(config, required_paths=self._required_paths(), job_folder=None)
        engine.begin(config, self._plan, self._scratch)
        self._recorder.record.workers = engine.size
        names = tuple(stage.name for stage in self._plan.stages)
        self._view(events.RunStarted(self._job.id, names, engine.size, options.budget, options.state_dir))
        if options.engine == "inline" and any(it.policy.timeout and not it.waits for it in self._plan.stages):
            self._view(events.Notice("The job's timeout does not apply under --engine inline."))

    def _required_paths(self) -> list[str]:
        """Return a few of the inputs, and the other files that a worker would open."""
        paths = [*self._plan.required_paths, *filter(None, [self._config.stdin])]
        if self.scan and formats.mode(self._plan.stages[0].each).reads_files:
            pages = list(records.read_pages(self._database, self.scan.blocks))
            paths += [names[0] for names, _ in pages[:20]]
            paths += [name for names, _ in pages[:2] for name in names[:: len(names) // 10 + 1]]
            if self._options.members or self._plan.members:  # a member's name is no file, but its archive is
                paths += self._job.arguments[:20]
        return [os.path.abspath(path) for path in dict.fromkeys(paths) if os.path.exists(path)]

    def _listed(self) -> None:
        """Store the manifest, now that all inputs are known."""
        record, scan = self._recorder.record, self.scan
        hidden, filtered, outputs_found = scan.result if scan and scan.result else (0, 0, ())
        self.own_files.refuse_to_replace(outputs_found)
        self._manifest = records.write_manifest(self._database, scan.blocks if scan else [])
        record.manifest, record.listed = self._manifest.hex(), True
        if filtered:
            notice = f"A filter leaves out {count(filtered, 'file')} named as INPUT. Is its glob in quotes?"
            self._view(events.Notice(notice))
        if self._engine and not self._options.limit:
            reads_files = formats.mode(self._plan.stages[0].each).reads_files
            garbage.begin(
                self._database, scan.inputs if scan else 0, self._manifest, _exists if reads_files else bool
            )
            self._warn_if_replacing()
        self._view(events.Listed(record.inputs, hidden))

    def _warn_if_replacing(self) -> None:
        before, record = self.before, self._recorder.record
        if not before or self._resumed or before.manifest in ("", record.manifest):
            return

        def names(of: JobRecord, most: int | None = None) -> Iterator[str]:
            return islice(records.read_manifest(self._database, bytes.fromhex(of.manifest)), most)

        if before.state != "complete":
            if before.format == 1 and all(starmap(eq, zip_longest(names(record), names(before)))):
                return
            which = "an unfinished"
        elif (
            self.scan
            and 0 < before.inputs <= _COMPARED_NAMES
            and set(names(before, 300)).isdisjoint(names(record, 300))  # which settles it quickly, as a rule
            and set(names(before)).isdisjoint(names(record))
        ):
            which = "an unrelated"
        else:
            return
        notice = (
            f"These inputs replace those of {which} run of {before.id}. To keep two jobs apart, use --name."
        )
        self._view(events.Notice(notice))

    # Running

    def run(self, on_rows: Callable[[Run, Blocks], None] | None = None) -> Finished:
        recorder, record = self._recorder, self._recorder.record
        inline = self._options.engine == "inline" and self._engine is not None
        coordinator = Coordinator(
            self._engine, self._database, recorder, self.versions, self._scratch, on_rows, inline
        )
        try:
            if self._engine:
                self._begin(self._engine)
            for notice in self._plan.notices:
                self._view(events.Notice(notice))
            result, complete = self._run_stages(coordinator)
            finished = Finished(
                record,
                recorder.failures,
                result,
                self._database,
                lambda to: self._deliver(to, coordinator, result),
            )
            if self._engine:
                self._conclude(finished, complete)
        except BaseException as error:
            self._stop(error, coordinator)
            raise
        return finished

    def _run_stages(self, coordinator: Coordinator) -> tuple[Run | None, bool]:
        """Run stage after stage. Return the result, if there is one, and whether it is complete."""
        complete, failed_inputs = True, b""
        for index, about in enumerate(self._plan.stages):
            stage = self._start_stage(index, failed_inputs if about.sees_failures else b"")
            coordinator.run_stage(stage, None if index else self.scan, self._listed)
            if not stage.scheduler.finished:  # a dry run
                return None, False
            verdict = self._end_stage(stage, coordinator)
            complete &= verdict
            if (
                stage.for_stage
                and not verdict
                and not (self._options.allow_incomplete or self._options.stream)
            ):
                return None, False
            if any(it.sees_failures for it in self._plan.stages[index + 1 :]):
                failed_inputs = self._store_failed_inputs()
        root = self.stages[-1].scheduler.root
        assert root and root.partial
        self._recorder.record.result = root.partial.fingerprint.hex()
        return root.partial.run, complete

    def _start_stage(self, index: int, failed_inputs: bytes) -> StageRun:
        before, about = self.before, self._plan.stages[index]
        versions, format_1 = self.versions.stages[index], self.versions.format_1[index]
        if failed_inputs:
            versions, format_1 = [it._replace(map=cache_key(it.map, failed_inputs)) for it in versions], None
        # A run does not try again what it was told to tolerate. A `resume` with nothing else to do does.
        retry = before is not None and (
            before.state == "incomplete" or (self._resumed and before.state == "complete")
        )
        stage = StageRun(
            *(self._job, index, self._database, versions, format_1),
            generation=self.versions.generation,
            retry_tolerated=retry,
            stdin=self._config.stdin,
            output_is_stale=None if index else self.own_files.is_stale,
            failed_inputs=failed_inputs,
        )
        self._recorder.stage_started(stage)
        self.stages.append(stage)
        if index:
            items = self.stages[index - 1].result_items(single=stage.mode.one_call)
            stage.add_leaves(stored_leaves(items, about.leaf_size))
        elif self.scan is None:
            items = object_items(self._job.objects or (), self._database)
            self._database.commit()  # so that the workers can read them without asking
            self._needs += [addresses.BLOCK + ref.id for run in items.runs for ref in run]
            stage.add_leaves(stored_leaves(items, self._options.leaf_size or about.leaf_size))
            self._recorder.record.inputs = stage.inputs
            self._listed()
        # After a crash most files are yet to be mapped, and hashing them first costs about as much as a quick
        # call. So that is done only if there are slow calls to find.
        elif before and (
            stage.stored_calls
            or (not self._resumed and (before.state in ("complete", "incomplete") or self._has_completed()))
        ):
            self.scan.look_up_by_content(stage.keys, stage.results.reads)
        if index or self.scan is None:
            stage.scheduler.close()
        return stage

    def _has_completed(self) -> bool:
        return bool(self._database.keys(addresses.TOP, 1))

    def _end_stage(self, stage: StageRun, coordinator: Coordinator) -> bool:
        """Judge and record a stage, and return whether it is complete."""
        verdict = stage.scheduler.verdict()
        coordinator.publish()
        self._recorder.stage_ended(verdict)
        for shard in stage.scheduler.shards.values():
            if shard.partial:
                self._needs.append(addresses.SHARD + shard.partial.fingerprint)
            if shard.leaf.data and isinstance(shard.leaf.data.items, bytes):
                self._needs.append(addresses.BLOCK + shard.leaf.data.items)
        return verdict.complete

    def _store_failed_inputs(self) -> bytes:
        failures = (it for stage in self.stages for it in of_stage(stage, True))
        failed = {name: it.error for it in failures if (name := it.input or (it.key or "").strip("'"))}
        return StoredBlocks(self._database).put(pickle.dumps(list(failed.items()))) if failed else b""

    def _conclude(self, finished: Finished, complete: bool) -> None:
        record, plan = finished.record, self._plan
        if finished.run is not None:
            record.rows = None if plan.stages[0].writer else sum(ref.rows for ref in finished.run)
            if plan.depth:
                record.depth = plan.depth(finished.rows())
            for notice in plan.review(finished.rows()) if plan.review else ():
                self._view(events.Notice(notice))
        self.versions.check()
        self._database.before_commit = None  # the output may well be among the files that are watched
        if complete and self._options.prune and not self._options.limit:
            self._view(events.Notice(f"Pruned {count(self.own_files.prune(), 'file')}."))
        if complete or self._options.allow_incomplete:
            record.output_pending = self._job.output
        self._recorder.run_ended("complete" if complete else "incomplete")

    def _deliver(self, to: Destination, coordinator: Coordinator, result: Run | None) -> None:
        record = self._recorder.record
        warning = delivery.deliver(
            *(to, record, self._recorder.failures if record.state != "complete" else (), result),
            StoredBlocks(self._database),
            database=self._database,
            parallel_map=coordinator.parallel_map,
            workers=record.workers,
            shares_files=self._options.engine != "dask",
        )
        if warning:
            self._view(events.Notice(warning))
        if record.output_pending:
            record.output_pending = None
            self._recorder.save_job()
            self._database.commit()

    def _stop(self, error: BaseException, coordinator: Coordinator) -> None:
        """Save what can be saved of a run that an error or a signal has stopped, and say how to go on."""
        database, recorder = self._database, self._recorder
        if self._engine:
            self._engine.end()
        if self._engine and recorder.record.state == "running" and not isinstance(error, DamagedStore):
            interrupted = isinstance(error, KeyboardInterrupt | BrokenPipeError)
            with suppress(MrtreeError, OSError):  # the disk may be full, and the first error says more
                try:
                    self.versions.check()
                except DependencyChanged:  # what is not committed may have been made from the changed file
                    database.discard()
                    recorder.go_back()
                database.before_commit = None
                if recorder.in_stage:
                    coordinator.stop()
                    self._end_stage(self.stages[-1], coordinator)
                recorder.run_ended(
                    "interrupted" if interrupted else "failed", None if interrupted else str(error)
                )
        record = recorder.record
        if database.pending_bytes:  # the record counts work that could not be saved
            record = replace(record, inputs_done=0)
        if isinstance(error, Signalled):
            error.message = summary.stopped(error.message, record, self._options)
        elif self._engine and type(error) in (MrtreeError, DependencyChanged):
            error.args = (summary.stopped(str(error), record, self._options),)

    def collect_garbage(self) -> None:
        try:
            needs = [*self._needs, *self._recorder.needs, *(self.scan.entries if self.scan else ())]
            garbage.collect(self._database, self._manifest, needs, self.versions.generation)
        except DamagedStore:
            raise
        except MrtreeError as error:  # the result is out, and the next run will try again
            self._view(events.Notice(f"Superseded work was not dropped: {error}"))


def _exists(name: str) -> bool:
    """Return whether an input may still exist. URLs, and members of an existing archive, are assumed to."""
    try:
        os.stat(name)
    except NotADirectoryError:
        return True
    except (OSError, ValueError):
        return "://" in name
    return True
