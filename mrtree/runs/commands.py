"""`run`, `resume` and `result`, without their command-line parsing."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice
from typing import Any

from mrtree import engines, formats
from mrtree.errors import Incomplete, MrtreeError
from mrtree.options import Options
from mrtree.output import Destination
from mrtree.plan.events import View
from mrtree.plan.stage import JobSpec, LoadedJob
from mrtree.runs import delivery, prepare, summary
from mrtree.runs.own_files import refuse_listed, refuse_other_files
from mrtree.runs.prepare import Prepared
from mrtree.runs.runner import execute
from mrtree.runs.signals import interruptible
from mrtree.store import jobs, records
from mrtree.store.jobs import StoredJob
from mrtree.store.records import JobRecord

_FAILURES_KEPT = 1000  # in the exception. The message counts them all


def start(spec: JobSpec, inputs: Sequence[str], options: Options, engine: engines.Engine, view: View) -> None:
    """Run a job, and write its output."""
    start_loaded(prepare.load_to_run(spec, options), inputs, options, engine, view)


def start_loaded(
    loaded: LoadedJob, inputs: Sequence[str], options: Options, engine: engines.Engine, view: View
) -> None:
    """Do what `start` does, for a job that has been loaded."""
    to = delivery.destination(prepare.output_of(loaded, options), options, loaded.plan.shape)
    _run(prepare.prepare(loaded, inputs, options), engine, view, to)


def resume(id: str, changes: Mapping[str, Any], keep_done: bool, view: View) -> None:
    """Finish a stored job, with its own inputs and options but for `changes`."""
    given = Options.parse({"engine": "dask"} | dict(changes) if "address" in changes else changes)
    with interruptible():
        folder = jobs.find(jobs.state_folder(given.state_dir), id)
        with StoredJob(folder) as stored:
            record, arguments = stored.record, json.loads(stored.database.get(records.ARGUMENTS) or b"[]")
        if record.from_python:
            raise MrtreeError(f"{record.id} was run from Python. To finish it, make the same call again")
        options = saved_options(record, changes)
        enter_folder(record)
        with engines.started(options) as make_engine:
            engine = make_engine()
            loaded = prepare.load_to_run(record.spec, options)
            to = delivery.destination(prepare.output_of(loaded, options), options, loaded.plan.shape)
            job = Prepared(
                loaded, options, os.fspath(folder), manifest=bytes.fromhex(record.manifest) or None
            )
            # An archive that was damaged is in the manifest in place of its members.
            has_archives = (options.members or loaded.plan.members) and options.manifest != "-"
            if not record.manifest or has_archives:
                job = _listed_again(replace(job, manifest=None), arguments)
            _run(job, engine, view, to, resumed=True, keep_done=keep_done)


def _listed_again(job: Prepared, arguments: list[str]) -> Prepared:
    """Return a job that was stopped before all its inputs were listed, ready to list them."""
    if job.loaded.plan.one_id_for_all_inputs:
        return prepare.with_inputs(job, arguments, None)
    manifest, values = job.options.manifest, formats.mode(job.loaded.plan.stages[0].each).values
    if (manifest and not os.path.isfile(manifest) and "://" not in manifest) or (values and "-" in arguments):
        raise MrtreeError(
            f"{job.id} was stopped while its inputs were being listed from a pipe. "
            "Run the same command again, which reuses all that was done"
        )
    return prepare.with_inputs(job, arguments, prepare.listing_of(job.loaded, arguments, job.options))


def saved_options(record: JobRecord, changes: Mapping[str, Any]) -> Options:
    """Return a stored job's options with `changes`.

    Paths in `changes` are from the present working folder, not the job's."""
    known = {field.name for field in fields(Options)}
    saved = {name: value for name, value in record.options.items() if name in known}
    if "output" in changes:
        saved["format"] = None
    if "engine" in changes:
        saved["address"] = None
    if changes.get("engine") == "inline":
        saved |= {"workers": None, "memory": None, "timeout": None}
    if os.getcwd() != record.folder:
        moved = (name for name in ("output", "state_dir") if changes.get(name, "-") != "-")
        changes = {**changes, **{name: os.path.abspath(changes[name]) for name in moved}}
    return Options.parse(saved | dict(changes))


def enter_folder(record: JobRecord) -> None:
    try:
        os.chdir(record.folder)
    except OSError as error:
        raise MrtreeError(
            f"cannot enter {record.folder}, where {record.id} was run: {error.strerror}"
        ) from None


def _run(
    job: Prepared,
    engine: engines.Engine,
    view: View,
    to: Destination,
    resumed: bool = False,
    keep_done: bool = False,
) -> None:
    options = job.options
    on_rows = delivery.Stream(to).write if options.stream else None
    with execute(job, engine, view, resumed=resumed, keep_done=keep_done, on_rows=on_rows) as finished:
        record, complete = finished.record, finished.record.state == "complete"
        if (complete or options.allow_incomplete) and not options.stream:
            try:
                finished.deliver(to)
            except MrtreeError as error:
                if type(error) is MrtreeError and not options.limit:
                    again = summary.command(f"result {record.id} -o FILE", options)
                    error.args = (f"{error}\nThe answer is saved. Write it with: {again}",)
                raise
        if not complete:
            told = replace(options, allow_incomplete=True) if options.stream else options
            message = summary.incomplete(record, finished.failures, told, to.path)
            raise Incomplete(message, record.id, finished.failures[:_FAILURES_KEPT])


def write_result(id: str, options: Options) -> None:
    """Write a stored job's result again."""
    with interruptible(), StoredJob(jobs.find(jobs.state_folder(options.state_dir), id)) as job:
        record = job.record
        output = None if options.output == "-" else options.output
        to = delivery.destination(output, options, record.shape)

        def incomplete() -> Incomplete:
            message = summary.incomplete(record, job.iter_failures(), options, output)
            return Incomplete(message, record.id, list(islice(job.iter_failures(), _FAILURES_KEPT)))

        if record.state == "incomplete" and not options.allow_incomplete:
            raise incomplete()
        if record.state not in ("complete", "incomplete") or record.result is None:
            raise _no_result(job, options)
        if output:
            refuse_other_files(job.database, record, output)
        if output and formats.mode(record.stages[0].each).reads_files:
            refuse_listed(job.database, record, output)
        with suppress(OSError):  # needed only if a value is of a class that the job file defines
            record.spec.allow_its_classes()
        run = job.run(record.result)
        with prepare.muted():
            next(job.columns(run), None)  # which imports it, if so
        failures = job.iter_failures() if record.state == "incomplete" else ()
        if warning := delivery.deliver(
            to, record, failures, run, job.blocks, database=job.database, is_read_only=True
        ):
            print(warning, file=sys.stderr)
        if record.state == "incomplete":
            raise incomplete()


def _no_result(job: StoredJob, options: Options) -> MrtreeError:
    id = job.record.id
    if job.record.from_python and job.state != "running":
        return MrtreeError(f"{id} was run from Python, and has no result to write. Make the same call again")
    if job.state == "running":
        return Incomplete(
            f"{id} is still running. Watch it: {summary.command(f'status {id}', options)}", id, []
        )
    more = " --allow-incomplete" if job.state == "incomplete" else ""
    finish = summary.command(f"resume {id}{more}", options)
    return Incomplete(f"{id} has no result yet: it is {job.state}. Finish it: {finish}", id, [])
