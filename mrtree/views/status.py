"""The output of `mrtree status`: all jobs, or one job's trees and failures, as lines or as JSON."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mrtree import text
from mrtree.errors import MrtreeError
from mrtree.inspection.failures import first_failures
from mrtree.inspection.stored import StoredTree, trees
from mrtree.plan.events import Failure
from mrtree.runs.summary import counts
from mrtree.store import jobs
from mrtree.store.jobs import StoredJob
from mrtree.store.records import JobRecord
from mrtree.views import wording
from mrtree.views.frame import JOB_STYLES, failure_lines, stage_lines, tree_lines
from mrtree.views.lines import Line, joined, paragraph, table
from mrtree.views.log import dumps, fields_of
from mrtree.views.progress import StageProgress, level_widths, replayed

_TREE_ROWS = 16


def summary(job: StoredJob) -> dict[str, Any]:
    """Return the JSON fields that a job has in the list of all jobs."""
    record, inputs = job.record, counts(job.record)
    return {
        "id": record.id,
        "state": job.state,
        "job": described(record),
        "folder": record.folder,
        "started": _timestamp(record.started),
        "seconds": round(elapsed(job), 3),
        "inputs": {name: getattr(inputs, name) for name in ("total", "done", "failed", "reused")},
        "depth": record.depth,
        "rows": record.rows,
        "store_bytes": jobs.size(job.folder),
        "error": record.error,
    }


def summaries(state: Path) -> list[dict[str, Any]]:
    """Return every job's summary, the latest last. A store that cannot be read does not hide the others."""
    found, unreadable = [], []
    for folder in jobs.folders(state):
        try:
            with StoredJob(folder) as job:
                found.append(summary(job))
        except jobs.NeverRun:
            continue
        except (MrtreeError, OSError) as error:
            if folder.exists():
                unreadable.append({"id": folder.name, "state": "unreadable", "error": str(error)})
    return unreadable + sorted(found, key=lambda it: it["started"])


def details_json(job: StoredJob) -> Iterator[str]:
    """Yield one job's JSON object in parts, so that its failures are never all in memory."""
    yield dumps(_details(job)).removesuffix("}") + ', "failures": ['
    for number, failure in enumerate(job.iter_failures()):
        yield ", " * bool(number) + dumps(fields_of(failure))
    yield "]}\n"


def _details(job: StoredJob) -> dict[str, Any]:
    record, started = job.record, trees(job)
    levels = {tree.index: level_widths(tree.root) for tree in started}
    return summary(job) | {
        "workers": record.workers,
        "counters": wording.json_counters(record.counters),
        "tallies": record.tallies,
        "tolerated": record.tolerated,
        "lost_lines": record.lost_lines,
        "lost_bytes": record.lost_bytes,
        "hosts": sorted(set(hosts(record).values())),
        "output_pending": record.output_pending,
        "held_up_by": record.held_up_by,
        "stages": [
            {"name": stage.name, "unit": stage.unit, "total": stage.total, "levels": levels.get(index, [])}
            for index, stage in enumerate(record.stages)
        ],
        "shards": list(_shards(started[0])) if started else [],
    }


def _shards(tree: StoredTree) -> Iterator[dict[str, Any]]:
    for it in tree.records.values():
        yield {"path": it.path, "state": it.state, "children": it.children, "items": it.stop - it.start}


def described(record: JobRecord) -> str:
    """Return the job as it is typed after `mrtree run`, without inputs or options."""
    import shlex

    if record.runs_commands:
        words = [word for name, it in record.settings.items() for word in (f"--{name.replace('_', '-')}", it)]
    else:
        settings = (word for name, it in record.settings.items() for word in ("--set", f"{name}={it}"))
        words = [record.target, *settings]
    return shlex.join(words)


def hosts(record: JobRecord) -> dict[int, str]:
    """Return each remote worker's host by its number, from an address such as tcp://10.0.0.5:4711."""
    return {int(number): urlsplit(address).hostname or address for number, address in record.hosts.items()}


def elapsed(job: StoredJob) -> float:
    return max((time.time() if job.state == "running" else job.record.updated) - job.record.started, 0)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _ago(timestamp: str) -> str:
    seconds = time.time() - datetime.fromisoformat(timestamp).timestamp()
    for length, unit in (86400, "day"), (3600, "hour"), (60, "minute"):
        if seconds >= length:
            return f"{text.count(int(seconds // length), unit)} ago"
    return "just now"


def list_lines(found: list[dict[str, Any]], state: Path) -> list[Line]:
    """Return the table of all jobs."""
    if not found:
        return [[(f"No jobs in {text.printable(os.fspath(state))}. Start one with: mrtree run", "")]]
    readable = [it for it in found if it["state"] != "unreadable"]
    heads = "JOB", "STATE", "INPUTS", "FAILED", "STARTED", "TIME", "STORE", "OF"
    rows: list[list[Line]] = [[[(head, "dim")] for head in heads], *map(_list_row, readable)]
    problems: list[Line] = [
        [(text.printable(it["id"]), "bold"), (" unreadable", "red"), (f": {text.printable(it['error'])}", "")]
        for it in found
        if it["state"] == "unreadable"
    ]
    return (table(rows, right=(2, 3, 5, 6)) if readable else []) + problems


def _list_row(job: dict[str, Any]) -> list[Line]:
    total, done, failed = (job["inputs"][name] for name in ("total", "done", "failed"))
    return [
        [(text.printable(job["id"]), "bold")],
        [(job["state"], JOB_STYLES[job["state"]])],
        [(f"{total:,}" if done == total else f"{done:,}/{total:,}", "")],
        [(f"{failed:,}", "red" if failed else "dim")],
        [(_ago(job["started"]), "")],
        [(text.duration(job["seconds"]), "")],
        [(text.size(job["store_bytes"]), "")],
        [(text.shorten(text.printable(job["job"]), 40), "dim")],
    ]


def job_lines(job: StoredJob, width: int) -> list[Line]:
    """Return one job's counts, trees, failures and next commands."""
    record, failures = job.record, first_failures(job)
    stages = [replayed(tree) for tree in trees(job)]
    lines = [*_head(job), [], *stage_lines(stages, width)]
    lines += [[(f"○ {text.printable(stage.name)}", "dim")] for stage in record.stages[len(stages) :]]
    if shown := _stage_to_draw(stages):
        lines += [[], *tree_lines(shown, width, _TREE_ROWS, unfold=True)]
    if failures:
        lines += [[], *_failures(job, failures, width)]
    steps = (f"{purpose}: {command}" for purpose, command in next_steps(job, failures))
    remarks = [record.error, record.held_up_by, unwritten_output(job), *steps]
    closing = "\n".join(filter(None, remarks))
    return [*lines, [], *paragraph(closing)] if closing else lines


def _stage_to_draw(stages: list[StageProgress]) -> StageProgress | None:
    """Return the stage whose tree is drawn: the first that is not done, or else the very first."""
    stage = next((it for it in stages if it.root.state != "done"), stages[0] if stages else None)
    return stage if stage and stage.root.shard.children else None


def _head(job: StoredJob) -> list[Line]:
    record, inputs = job.record, counts(job.record)
    asides = {"reused": inputs.reused, "failed": inputs.failed}
    amount = wording.share(inputs.done, inputs.total, "input") + " found so far" * (not record.listed)
    parts = [
        amount + wording.aside(asides),
        *([] if record.rows is None else [text.count(record.rows, "row")]),
        *([f"depth {record.depth}"] if record.depth else []),
        text.duration(elapsed(job)),
    ]
    machines = len(set(hosts(record).values()))
    where = [
        f"started {_ago(_timestamp(record.started))}",
        text.count(record.workers, "worker") + f" on {text.count(machines, 'host')}" * bool(machines),
        f"{text.size(jobs.size(job.folder))} stored",
    ]
    counters = (
        wording.counters(record.counters, record.options.get("budget")),
        wording.tallies(record.tallies),
    )
    return [
        [(record.id, "bold"), (f" {job.state}", JOB_STYLES[job.state]), (": " + ", ".join(parts), "")],
        [(text.printable(f"{described(record)} in {record.folder}"), "dim")],
        joined([(part, "dim")] for part in where),
        *(joined([(it, "")] for it in line) for line in counters if line),
    ]


def _failures(job: StoredJob, shown: list[Failure], width: int) -> list[Line]:
    record = job.record
    if record.tolerated == record.failures:
        title = wording.tolerated(record.tolerated, record.lost_lines, record.lost_bytes)
    else:
        title = text.count(record.failures, "failure") + wording.aside({"tolerated": record.tolerated})
    lines: list[Line] = [[(title, "bold")], *failure_lines(shown, width)]
    if (more := record.failures - len(shown)) > 0:
        lines.append([(f"  and {more:,} more: {job.command('status', '--json')}", "dim")])
    return lines


def unwritten_output(job: StoredJob) -> str | None:
    """Return a warning if the run ended between storing its result and putting the output in place."""
    path = job.record.output_pending
    return f"The result is saved, but {path} was not written." if path and job.state != "running" else None


def next_steps(job: StoredJob, failures: list[Failure]) -> Iterator[tuple[str, str]]:
    """Yield what the user may want to do next, each with its command."""
    record = job.record
    if traced := next((failure for failure in failures if failure.traceback), None):
        yield "Tracebacks", job.command("show", traced.shard)
    if record.output_pending and job.state == "complete":
        path = record.output_pending
        yield (
            "Write it",
            job.command("result", "-o", path if "://" in path else os.path.join(record.folder, path)),
        )
    if job.state not in ("running", "complete"):
        purpose = "Retry what failed" if job.state == "incomplete" else "Go on"
        yield purpose, "make the same call in Python again" if record.from_python else job.command("resume")
