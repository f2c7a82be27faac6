"""`mrtree status`: all jobs, or one job's trees and failures, for people and as JSON."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mrtree import text
from mrtree.errors import MrtreeError
from mrtree.inspection.stored import StoredTree, trees
from mrtree.plan.events import Failure
from mrtree.store import jobs
from mrtree.store.jobs import StoredJob
from mrtree.store.records import JobRecord
from mrtree.views import wording
from mrtree.views.frame import JOB_STYLES, failure_lines, stage_lines, tree_lines
from mrtree.views.lines import Line, joined
from mrtree.views.printing import paragraph, table
from mrtree.views.progress import StageProgress, level_widths, replayed

_TREE_ROWS, _FAILURES = 16, 20


def summary(job: StoredJob) -> dict[str, Any]:
    record = job.record
    inputs = record.inputs, record.inputs_done, record.inputs_failed, record.inputs_reused
    return {
        "id": record.id,
        "state": job.state,
        "job": described(record),
        "folder": record.folder,
        "started": _timestamp(record.started),
        "seconds": round(elapsed(job), 3),
        "inputs": dict(zip(("total", "done", "failed", "reused"), inputs, strict=True)),
        "depth": record.depth,
        "rows": record.rows,
        "store_bytes": jobs.size(job.folder),
        "error": record.error,
    }


def summaries(state: Path) -> list[dict[str, Any]]:
    """The latest last. One store that cannot be read does not hide the others."""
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


def details(job: StoredJob) -> dict[str, Any]:
    record, started = job.record, trees(job)
    levels = {tree.index: level_widths(tree.root) for tree in started}
    return summary(job) | {
        "workers": record.workers,
        "counters": record.counters,
        "held_up_by": record.held_up_by,
        "stages": [
            {"name": stage.name, "unit": stage.unit, "total": stage.total, "levels": levels.get(index, [])}
            for index, stage in enumerate(record.stages)
        ],
        "failures": [vars(failure) for failure in job.failures()],
        "shards": list(_shards(started[0])) if started else [],
    }


def _shards(tree: StoredTree) -> Iterator[dict[str, Any]]:
    for it in tree.records.values():
        yield {"path": it.path, "state": it.state, "children": it.children, "items": it.stop - it.start}


def described(record: JobRecord) -> str:
    """The job as it would be typed."""
    import shlex

    if record.kind == "shell":
        words = [word for name, it in record.settings.items() for word in (f"--{name.replace('_', '-')}", it)]
    else:
        settings = (word for name, it in record.settings.items() for word in ("--set", f"{name}={it}"))
        words = [record.target, *settings]
    return shlex.join(words)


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
    record, failures = job.record, job.failures()
    stages = [replayed(tree) for tree in trees(job)]
    lines = [*_head(job), [], *stage_lines(stages, width)]
    lines += [[(f"○ {text.printable(stage.name)}", "dim")] for stage in record.stages[len(stages) :]]
    if shown := _telling(stages):
        lines += [[], *tree_lines(shown, width, _TREE_ROWS, unfold=True)]
    if failures:
        lines += [[], *_failures(record.id, failures, width)]
    remarks = [record.error, record.held_up_by, *_next_steps(job, failures)]
    closing = "\n".join(filter(None, remarks))
    return [*lines, [], *paragraph(closing)] if closing else lines


def _telling(stages: list[StageProgress]) -> StageProgress | None:
    """The stage whose tree is drawn: the first that is not done, else the one over the inputs."""
    stage = next((it for it in stages if it.root.state != "done"), stages[0] if stages else None)
    return stage if stage and stage.root.shard.children else None


def _head(job: StoredJob) -> list[Line]:
    record = job.record
    asides = {"reused": record.inputs_reused, "failed": record.inputs_failed}
    parts = [
        wording.share(record.inputs_done, record.inputs, "input") + wording.aside(asides),
        *([] if record.rows is None else [text.count(record.rows, "row")]),
        *([f"depth {record.depth}"] if record.depth else []),
        text.duration(elapsed(job)),
    ]
    where = [
        f"started {_ago(_timestamp(record.started))}",
        text.count(record.workers, "worker"),
        f"{text.size(jobs.size(job.folder))} stored",
    ]
    counters = wording.counters(record.counters)
    return [
        [(record.id, "bold"), (f" {job.state}", JOB_STYLES[job.state]), (": " + ", ".join(parts), "")],
        [(text.printable(f"{described(record)} in {record.folder}"), "dim")],
        joined([(part, "dim")] for part in where),
        *([joined([(it, "")] for it in counters)] if counters else []),
    ]


def _failures(id: str, failures: list[Failure], width: int) -> list[Line]:
    tolerated = sum(failure.tolerated for failure in failures)
    shown = sorted(failures, key=lambda it: it.tolerated)[:_FAILURES]
    title = text.count(len(failures), "failure") + wording.aside({"tolerated": tolerated})
    lines: list[Line] = [[(title, "bold")], *failure_lines(shown, width)]
    if more := len(failures) - len(shown):
        lines.append([(f"  and {more:,} more: mrtree status {id} --json", "dim")])
    return lines


def _next_steps(job: StoredJob, failures: list[Failure]) -> Iterator[str]:
    record = job.record
    if traced := next((failure for failure in failures if failure.traceback), None):
        yield f"Tracebacks: mrtree show {record.id} {traced.shard}"
    if record.kind != "pickle" and job.state not in ("running", "complete"):
        yield f"{'Retry what failed' if job.state == 'incomplete' else 'Go on'}: mrtree resume {record.id}"
