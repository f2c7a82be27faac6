"""`run`, `resume` and `result`, without their command-line parsing."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from mrtree import engines
from mrtree.errors import Incomplete, MrtreeError
from mrtree.loader import make_importable
from mrtree.options import Options
from mrtree.output import Destination
from mrtree.plan.events import View
from mrtree.plan.stage import JobSpec
from mrtree.runs import delivery, prepare, summary
from mrtree.runs.prepare import Prepared
from mrtree.runs.runner import execute
from mrtree.runs.signals import interruptible
from mrtree.sources.manifest import Manifest
from mrtree.store import jobs, records
from mrtree.store.jobs import StoredJob
from mrtree.store.records import JobRecord


def start(spec: JobSpec, inputs: Sequence[str], options: Options, engine: engines.Engine, view: View) -> None:
    loaded = prepare.load_to_run(spec, options)
    to = delivery.destination(prepare.output_of(loaded, options), options, loaded.plan.shape)
    _run(prepare.prepare(loaded, inputs, options), engine, view, to)


def resume(id: str, changes: Mapping[str, Any], keep_done: bool, view: View) -> None:
    given = Options.parse({"engine": "dask"} | dict(changes) if "address" in changes else changes)
    with interruptible():
        folder = jobs.find(jobs.state_folder(given.state_dir), id)
        with StoredJob(folder) as stored:
            record = stored.record
            names, roots = records.read_manifest(stored.database, bytes.fromhex(record.manifest))
            manifest = Manifest(list(names), roots, 0, ())
        if record.kind == "pickle":
            raise MrtreeError(f"{record.id} was run from Python. To finish it, make the same call again")
        options = saved_options(record, changes)
        enter_folder(record)
        with engines.started(options) as make_engine:
            engine = make_engine()
            loaded = prepare.load_to_run(record.spec, options)
            to = delivery.destination(prepare.output_of(loaded, options), options, loaded.plan.shape)
            job = Prepared(loaded, options, manifest, os.fspath(folder))
            _run(job, engine, view, to, resumed=True, keep_done=keep_done)


def saved_options(record: JobRecord, changes: Mapping[str, Any]) -> Options:
    """Paths in `changes` are from the present working folder, not the job's."""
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


def _run(job: Prepared, engine: engines.Engine, view: View, to: Destination, **how: bool) -> None:
    with execute(job, engine, view, **how) as finished:
        record, complete = finished.record, finished.record.state == "complete"
        if complete or job.options.allow_incomplete:
            try:
                delivery.deliver(to, record, finished.failures, finished.columns)
            except MrtreeError as error:
                if type(error) is MrtreeError and not job.options.limit:
                    again = summary.command(f"result {record.id} -o FILE", job.options)
                    error.args = (f"{error}\nThe answer is saved. Write it with: {again}",)
                raise
    if not complete:
        message = summary.incomplete(record, finished.failures, job.options, to.path)
        raise Incomplete(message, record.id, finished.failures)


def write_result(id: str, options: Options) -> None:
    with interruptible(), StoredJob(jobs.find(jobs.state_folder(options.state_dir), id)) as job:
        record, failures = job.record, job.failures()
        output = None if options.output == "-" else options.output
        to = delivery.destination(output, options, record.shape)
        if record.state == "incomplete" and not options.allow_incomplete:
            raise Incomplete(summary.incomplete(record, failures, options, output), record.id, failures)
        if record.state not in ("complete", "incomplete") or record.result is None:
            raise _no_result(job, options)
        with suppress(OSError):  # needed only if a value is of a class that the job file defines
            make_importable(record.spec, {})
        run = job.run(record.result)
        with prepare.muted():
            next(job.columns(run), None)  # which imports it, if so
        delivery.deliver(to, record, failures, lambda: job.columns(run))
        if record.state == "incomplete":
            raise Incomplete(summary.incomplete(record, failures, options, output), record.id, failures)


def _no_result(job: StoredJob, options: Options) -> MrtreeError:
    id = job.record.id
    if job.state == "running":
        return Incomplete(
            f"{id} is still running. Watch it: {summary.command(f'status {id}', options)}", id, []
        )
    more = " --allow-incomplete" if job.state == "incomplete" else ""
    finish = summary.command(f"resume {id}{more}", options)
    return Incomplete(f"{id} has no result yet: it is {job.state}. Finish it: {finish}", id, job.failures())
