"""`mrtree report`: one HTML page that needs no other file. Its charts are drawn by page.js.

Users' text reaches the page in two ways: through `_text`, and inside the JSON of `_data`.
"""

from __future__ import annotations

import html
import json
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import Any

from mrtree import __version__, text
from mrtree.inspection import standouts
from mrtree.inspection.reloading import Reloaded
from mrtree.inspection.stored import MissingClass, StoredTree, rows_of, run_of, trees
from mrtree.inspection.weighing import figure
from mrtree.plan.events import Failure
from mrtree.store.jobs import StoredJob
from mrtree.store.records import ShardRecord
from mrtree.views import status, wording
from mrtree.views.progress import level_widths
from mrtree.views.values import shown, shown_key

_ROWS, _FAILURES = 15, 200
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def page(job: StoredJob) -> str:
    record, started, here = job.record, trees(job), files(__package__)
    Reloaded(job).allow_its_classes()
    remarks = (f"{status.described(record)} in {record.folder}", record.error, record.held_up_by)
    body = [
        f'<h1>{_text(record.id)} <span class="state {job.state}">{job.state}</span></h1>',
        *(f"<p>{_text(remark)}</p>" for remark in remarks if remark),
        _figures(job),
        *(_stage(tree, len(record.stages) > 1) for tree in started),
        _timeline(bool(tasks := _tasks(job))),
        _failures(job.failures()),
        f'<div class="columns">{_slowest(job)}{_largest(job, started)}{_results(job)}</div>',
        f"<footer>Written by mrtree {__version__}.</footer>",
    ]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{_text(record.id)} · mrtree</title>
<style>{(here / "page.css").read_text("utf-8")}</style>
{"".join(body)}
<div id="tip" hidden></div>
<script id="data" type="application/json">{_data(started, tasks)}</script>
<script>{(here / "page.js").read_text("utf-8")}</script>
</html>
"""


def _text(anyones: str) -> str:
    return html.escape(text.printable_lines(anyones))


def _data(started: Sequence[StoredTree], tasks: list[Any]) -> str:
    stages = [{"shards": [_shard(tree, it) for it in tree.records.values()]} for tree in started]
    return json.dumps({"stages": stages, "tasks": tasks}, separators=(",", ":")).replace("<", "\\u003c")


def _shard(tree: StoredTree, it: ShardRecord) -> list[Any]:
    items, state = it.stop - it.start, str(it.state)
    if state == "done" and it.reused >= (1 if it.children else max(items, 1)):
        state = "reused"
    ends = text.printable(it.first), text.printable(it.last) if items > 1 else ""
    state = "running" if state in ("mapping", "reducing") else state
    return [tree.name(it), it.level, items, state, it.seconds, it.failures, *ends]


def _tasks(job: StoredJob) -> list[Any]:
    return [
        [
            it.worker - 1,
            it.start,
            round(it.stop - it.start, 4),
            "map" if it.kind == "map" else "reduce",
            it.shard,
        ]
        for it in job.tasks()
    ]


def _figures(job: StoredJob) -> str:
    record = job.record
    numbers = {"inputs": record.inputs, "reused": record.inputs_reused, "failed": record.inputs_failed}
    numbers |= {} if record.rows is None else {"rows": record.rows}
    numbers |= {"depth": record.depth, "workers": record.workers, **record.counters}
    figures = {name: f"{number:,}" for name, number in numbers.items()}
    figures["time"] = text.duration(status.elapsed(job))
    cards = (f"<div><dt>{_text(name)}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    return f'<dl class="figures">{"".join(cards)}</dl>'


def _section(title: str, about: str, content: str, kind: str = "", before: str = "") -> str:
    return f'<section class="{kind}">{before}<h2>{_text(title)}</h2><p>{_text(about)}</p>{content}</section>'


def _legend(*entries: tuple[str, str]) -> str:
    marks = (f'<span><i class="{kind}"></i>{label}</span>' for kind, label in entries)
    return f'<div class="legend">{"".join(marks)}</div>'


def _stage(tree: StoredTree, named: bool) -> str:
    stage = tree.stage
    about = f"{text.count(stage.total, stage.unit)}, {wording.shape(level_widths(tree.root))}. Click to zoom."
    radio = f'<label><input type="radio" name="by{tree.index}"'
    choices = f'{radio} value="items" checked>items</label>{radio} value="time">time</label>'
    states = ((it, it) for it in ("reused", "running", "waiting", "failed"))
    chart = '<canvas class="tree"></canvas>' + _legend(("time", "quick to slow, within a level"), *states)
    title = f"Stage {tree.index + 1}: {stage.name}" if named else "Tree"
    return _section(title, about, chart, "stage", f'<div class="controls">width by{choices}</div>')


def _timeline(any_tasks: bool) -> str:
    if not any_tasks:
        return _section("Workers", "The latest run had no task to do.", "")
    chart = '<canvas id="timeline"></canvas>' + _legend(("map", "map"), ("reduce", "reduce"))
    return _section("Workers", "Each task of the latest run.", chart)


def _table(rows: Iterable[Iterable[tuple[str, str]]]) -> str:
    """A cell is its class and its HTML."""
    lines = ("".join(f'<td class="{kind}">{cell}</td>' for kind, cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _ranking(rows: Sequence[tuple[str, Any, str]]) -> str:
    """A row is a name, a number for its bar or None, and its text."""
    sizes = [abs(float(it)) if it is not None and it == it and abs(it) < 1e300 else 0 for _, it, _ in rows]
    most = max(sizes, default=0)

    def cells(name: str, size: float, value: str) -> Iterator[tuple[str, str]]:
        yield from [("", _text(name)), ("number" if len(value) < 24 else "", _text(value))]
        yield from [("bar", f'<i style="width:{100 * size / most:.1f}%"></i>')] if most else []

    return _table(cells(name, size, value) for (name, _, value), size in zip(rows, sizes, strict=True))


def _failures(failures: Sequence[Failure]) -> str:
    def error(it: Failure) -> str:
        line = _text(it.error + " (tolerated)" * it.tolerated)
        return (
            f"<details><summary>{line}</summary><pre>{_text(it.traceback)}</pre></details>"
            if it.traceback
            else line
        )

    if not failures:
        return ""
    first = sorted(failures, key=lambda it: it.tolerated)[:_FAILURES]
    rows = (
        [("shard", _text(it.shard)), ("", _text(text.printable(it.place))), ("error", error(it))]
        for it in first
    )
    return _section("Failures", wording.share(len(first), len(failures), "failure") + ".", _table(rows))


def _slowest(job: StoredJob) -> str:
    rows = [
        (text.printable(place), took, f"{took * 1000:.0f} ms" if took < 1 else text.duration(took))
        for took, _, place in job.record.slowest[:_ROWS]
    ]
    about = "Single calls of the latest run." if rows else "No call took more than a few milliseconds."
    return _section("Slowest inputs", about, _ranking(rows))


def _among(rows: int) -> str:
    return f" Of the first {standouts.LOOKED_AT:,} rows." if rows > standouts.LOOKED_AT else ""


def _largest(job: StoredJob, started: Sequence[StoredTree]) -> str:
    runs = [run for tree in started if tree.stage.keyed and (run := run_of(job, tree, tree.root))]
    try:
        found = [row for run in runs for row in standouts.largest(rows_of(job, run), _ROWS)]
    except MissingClass as error:
        return _section("Largest keys", str(error), "")
    found = sorted(found, key=lambda row: -row[1])[:_ROWS]
    among = _among(max((sum(ref.rows for ref in run) for run in runs), default=0))
    about = f"By how many values each holds.{among}" if found else "Each key's values were reduced to one."
    return _section(
        "Largest keys", about, _ranking([(shown_key(key), size, f"{size:,}") for key, size in found])
    )


def _results(job: StoredJob) -> str:
    record = job.record
    if record.result is None:
        return _section("Top results", "There is no result yet.", "")
    try:
        found = standouts.top(rows_of(job, job.run(record.result)), _ROWS)
    except MissingClass as error:
        return _section("Top results", str(error), "")
    named = record.uses_model and record.shape != "pairs"  # such a key is a name, a depth and an origin
    rows = [(shown_key(key[0] if named else key), figure(value), shown(value, 200)) for key, value in found]
    about = f"{wording.share(len(rows), record.rows or 0, 'row')}.{_among(record.rows or 0)}"
    return _section("Top results", about + " Incomplete." * (job.state != "complete"), _ranking(rows))
