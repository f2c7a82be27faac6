"""Builds the HTML report of a stored job: one page that needs no other file.

The page says what happened, what went wrong, what to type next and where the time went, in that order. Each
sentence states a stored fact, and a section with no facts is left out. Users' text reaches the page only
through `markup`, which escapes it, and inside the JSON of `_chart_data`.
"""

from __future__ import annotations

import json
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import islice
from typing import Any

from mrtree import __version__, text
from mrtree.blocks.codec import Run
from mrtree.blocks.held import Blob, Values
from mrtree.errors import DamagedStore, MrtreeError
from mrtree.inspection import ranking
from mrtree.inspection.failures import FailureKind, GroupedFailures, grouped
from mrtree.inspection.ranking import Row
from mrtree.inspection.stored import MissingClass, StoredTree, rows_of, run_of, trees
from mrtree.output import ResultRows, terminal
from mrtree.runs.summary import counts
from mrtree.store.jobs import StoredJob
from mrtree.store.records import JobRecord, ShardRecord, TaskRecord
from mrtree.views import status, wording
from mrtree.views.progress import level_widths
from mrtree.views.report import markup
from mrtree.views.values import shown, shown_key

_ROWS = 15
_CELL_CHARACTERS = 300
_TEXT_BYTES = 6000
_LONG_LIST = 12
_SLOW_SECONDS = 0.002
_TITLE_END = " · mrtree</title>"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_ENDINGS = {
    "running": "The job was still running when this page was written.",
    "complete": "The job is complete.",
    "incomplete": "The run ended with failures, so the job is incomplete.",
    "interrupted": "The run was stopped before it finished.",
    "failed": "The run stopped with an error.",
}


def is_report(path: str) -> bool:
    """Return whether a file is a report that this or an earlier release wrote."""
    with open(path, "rb") as file:
        head = file.read(2000)
    return head.startswith(b"<!doctype html>") and _TITLE_END.encode() in head


def page(job: StoredJob) -> str:
    record, started, tasks, here = job.record, trees(job), job.tasks(), files(__package__)
    record.spec.allow_its_classes()
    failures = grouped(job.iter_failures())
    body = [
        f'<h1>{markup.escaped(record.id)} <span class="state {job.state}">{job.state}</span></h1>',
        markup.definitions(_facts(record), "facts"),
        markup.definitions(_figures(job), "figures"),
        _outcome(job, failures),
        _failures(record, failures),
        _slowest(record),
        *(_stage(tree, len(record.stages) > 1) for tree in started),
        _workers(record, tasks),
        _results(job),
        _largest_keys(job, started),
    ]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{markup.escaped(record.id)}{_TITLE_END}
<style>{(here / "page.css").read_text("utf-8")}</style>
<main>{"".join(body)}</main>
<footer>Written by mrtree {__version__} on {_date(time.time())}.</footer>
<div id="tip" hidden></div>
<script id="data" type="application/json">{_chart_data(started, tasks)}</script>
<script>{(here / "page.js").read_text("utf-8")}</script>
</html>
"""


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _facts(record: JobRecord) -> dict[str, str | None]:
    """Return when the job ran, how it was started, and on what."""
    inputs = text.count(record.inputs, "input") + " found so far" * (not record.listed)
    arguments = text.shorten(shlex.join(record.arguments), 400)
    command = shlex.join(["mrtree", *record.command]) if record.command else status.described(record)
    return {
        "Resumed" if record.resumed else "Started": _date(record.started),
        "Command" if record.command else "Job": text.shorten(command, 2000),
        "Folder": record.folder,
        "Inputs": f"{inputs}, from {arguments}" if arguments else inputs,
        "Hosts": ", ".join(sorted(set(status.hosts(record).values()))),
    }


def _figures(job: StoredJob) -> dict[str, str]:
    record, inputs = job.record, counts(job.record)
    numbers = {
        "inputs": inputs.total,
        "done": inputs.done,
        "reused": inputs.reused,
        "failed": inputs.failed or None,
        "left": inputs.left or None,
        "failures skipped": record.tolerated or None,
        "rows": record.rows,
        "workers": record.workers,
    }
    figures = {name: f"{number:,}" for name, number in numbers.items() if number is not None}
    figures["time"] = text.duration(status.elapsed(job))
    # A job names its own counters, so one may be called "time" or "rows" too.
    own = wording.figures(record.counters, record.options.get("budget"))
    own |= {wording.tally_label(name, it): f"{it:,}" for name, it in record.tallies.items() if it}
    return figures | {f"{name} (counter)" if name in figures else name: it for name, it in own.items()}


def _outcome(job: StoredJob, failures: GroupedFailures) -> str:
    record, inputs = job.record, counts(job.record)
    others = [
        f"{number:,} {what}" for what, number in (("failed", inputs.failed), ("left", inputs.left)) if number
    ]
    done = f"{inputs.done:,} of {text.count(inputs.total, 'input')}" + " found so far" * (not record.listed)
    done += " done or skipped" if record.tolerated else " done"
    sentences = [_ENDINGS[job.state], ", ".join([done, *others]) + "."]
    if record.tolerated:
        sentences.append(wording.tolerated(record.tolerated, record.lost_lines, record.lost_bytes) + ".")
    content = [
        markup.paragraph(" ".join(sentences), "lead"),
        markup.preformatted(record.error),
        markup.paragraph(status.unwritten_output(job), "lead"),
    ]
    examples = [kind.example for kind in failures.kinds]
    steps = dict(status.next_steps(job, examples))
    if "Tracebacks" not in steps and (shard := examples[0].shard if examples else "/" * bool(steps)):
        steps["See a shard"] = job.command("show", shard)
    for purpose, words in steps.items():
        is_command = words.startswith("mrtree ")
        content.append(
            markup.command(purpose, words) if is_command else markup.paragraph(f"{purpose}: {words}.")
        )
    return markup.section("Outcome", "", "".join(content))


def _failures(record: JobRecord, failures: GroupedFailures) -> str:
    if not failures.total:
        return ""
    total = max(record.failures, failures.total)
    about = wording.share(failures.total, total, "failure")
    about += f", of {text.count(len(failures.kinds), 'kind')}"
    about += f", apart from {failures.others:,} of further kinds." if failures.others else "."
    kinds = (_failure_kind(kind, opened=len(failures.kinds) <= 3) for kind in failures.kinds)
    return markup.section("Failures", about, "".join(kinds))


def _failure_kind(kind: FailureKind, opened: bool) -> str:
    notes = ["and similar"] * kind.messages_differ
    if kind.tolerated:
        notes.append("tolerated" if kind.tolerated == kind.count else f"{kind.tolerated:,} tolerated")
    heading = (
        f'<b>{kind.count:,} &times;</b> <span class="error">{markup.escaped(kind.example.error)}</span> '
        f"<small>{', '.join(notes)}</small>"
    )
    errors = kind.messages_differ or any(it.lines or it.bytes for it in kind.examples)
    header = ["shard", "where", *["error"] * errors]
    rows = ([it.shard, text.printable(it.place), *[wording.error(it)] * errors] for it in kind.examples)
    more = kind.count - len(kind.examples)
    content = [
        markup.table("Where it failed", header, rows, [False] * len(header)),
        markup.paragraph(f"and {more:,} more" if more else None),
    ]
    if traced := next((it for it in kind.examples if it.traceback), None):
        content += [
            markup.paragraph(f"Details of the failure at {text.printable(traced.place)}:"),
            markup.preformatted(traced.traceback),
        ]
    return f"<details{' open' * opened}><summary>{heading}</summary>{''.join(content)}</details>"


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else text.duration(seconds)


def _slowest(record: JobRecord) -> str:
    if not (calls := [it for it in record.slowest if it[0] >= _SLOW_SECONDS]):
        return ""
    # Format 1 recorded only calls that succeeded, and so no outcome.
    rows = [
        [text.printable(place), shard, _seconds(took), *(rest or [""])] for took, shard, place, *rest in calls
    ]
    columns = 4 if any(row[3] for row in rows) else 3
    header, numeric = ["input or key", "shard", "time", "outcome"], [False, False, True, False]
    content = markup.table(
        "Slowest calls",
        header[:columns],
        (row[:columns] for row in rows),
        numeric[:columns],
        [it[0] for it in calls],
    )
    about = [record.held_up_by, "Only calls that succeeded were timed." * (len(calls[0]) == 3)]
    return markup.section("Slowest calls", " ".join(filter(None, about)), content)


def _stage(tree: StoredTree, named: bool) -> str:
    stage = tree.stage
    about = f"{text.count(stage.total, stage.unit)}, {wording.shape(level_widths(tree.root))}."
    keys = "Arrow keys move, a click or Enter zooms in, and Escape zooms out."
    radio = f'<label><input type="radio" name="by{tree.index}"'
    choices = f'{radio} value="items" checked>items</label>{radio} value="time">time</label>'
    present = {_state(it) for it in tree.records.values()}
    meanings = {"done": "done: quick to slow, within a level"}
    meanings |= {state: state for state in ("reused", "running", "unfinished")}
    meanings["failed"] = "has a failure in or below it"
    legend = {state: meaning for state, meaning in meanings.items() if state in present}
    content = f'<div class="controls" role="radiogroup" aria-label="width by">width by{choices}</div>'
    content += markup.chart('class="tree"', f"The tree of shards. {keys}", legend)
    title = f"Stage {tree.index + 1}: {stage.name}" if named else "Tree"
    return markup.section(title, f"{about} {keys}", content, "stage")


def _state(shard: ShardRecord) -> str:
    if shard.state == "done" and shard.reused >= (1 if shard.children else max(shard.stop - shard.start, 1)):
        return "reused"
    return {"mapping": "running", "reducing": "running", "waiting": "unfinished"}.get(
        shard.state, shard.state
    )


def _task_kind(task: TaskRecord) -> str:
    return "map" if task.kind == "map" else "reduce"


def _chart_data(started: Sequence[StoredTree], tasks: Sequence[TaskRecord]) -> str:
    """Return the JSON that page.js draws, made safe inside a script element."""

    def shard(tree: StoredTree, it: ShardRecord) -> list[Any]:
        items = it.stop - it.start
        ends = text.printable(it.first), text.printable(it.last) if items > 1 else ""
        return [tree.name(it), it.level, items, _state(it), it.seconds, it.failures, *ends]

    data = {
        "stages": [{"shards": [shard(tree, it) for it in tree.records.values()]} for tree in started],
        "tasks": [
            [it.worker, it.start, round(it.stop - it.start, 4), _task_kind(it), it.shard, int(it.died)]
            for it in tasks
        ],
    }
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _workers(record: JobRecord, tasks: Sequence[TaskRecord]) -> str:
    if not tasks:
        return ""
    present = {"failed" if it.died else _task_kind(it) for it in tasks}
    meanings = {"map": "map", "reduce": "reduce", "failed": "its worker died or was stopped"}
    legend = {kind: meaning for kind, meaning in meanings.items() if kind in present}
    content = markup.chart('id="timeline"', "Each worker's tasks over time. Arrow keys move.", legend)
    if hosts := status.hosts(record):
        workers: defaultdict[str, list[int]] = defaultdict(list)
        done = Counter(it.worker for it in tasks)
        for worker in sorted(done):
            workers[hosts.get(worker, "unknown")].append(worker)
        rows = (
            [host, ", ".join(map(str, numbers)), f"{sum(done[it] for it in numbers):,}"]
            for host, numbers in workers.items()
        )
        content += markup.table("Hosts", ["host", "workers", "tasks"], rows, [False, False, True])
    about = f"{text.count(len(tasks), 'recorded task')} of the latest run. Arrow keys move."
    return markup.section("Workers", about, content)


def _rows_in(run: Run) -> int:
    return sum(ref.rows for ref in run)


def _among(rows: int) -> str:
    return f" Only the first {ranking.MOST_ROWS:,} rows were ranked." if rows > ranking.MOST_ROWS else ""


def _largest_keys(job: StoredJob, started: Sequence[StoredTree]) -> str:
    runs = [run for tree in started if tree.stage.keyed and (run := run_of(job, tree, tree.root))]
    try:
        found = [row for run in runs for row in ranking.longest_lists(rows_of(job, run), _ROWS)]
    except MissingClass as error:
        return markup.section("Largest keys", str(error), "")
    if not (found := sorted(found, key=lambda row: -row[1])[:_ROWS]):
        return ""
    rows = ([shown_key(key), f"{size:,}"] for key, size in found)
    content = markup.table(
        "Largest keys", ["key", "values"], rows, [False, True], [size for _, size in found]
    )
    about = "By how many values each holds." + _among(max(map(_rows_in, runs)))
    return markup.section("Largest keys", about, content)


def _results(job: StoredJob) -> str:
    record = job.record
    if record.result is None or not (run := job.run(record.result)):
        return ""
    lacking = " The result is incomplete." * (record.state == "incomplete")
    try:
        if record.shape == "raw":
            title, start = _start_of_text(rows_of(job, run))
            return markup.section(title, lacking.strip(), markup.preformatted(start)) if start else ""
        title, rows, bars = _chosen_rows(job, run)
    except MissingClass as error:
        return markup.section("Results", str(error), "")
    about = wording.share(len(rows), _rows_in(run), "row") + "." + (_among(_rows_in(run)) if bars else "")
    return markup.section(title, about + lacking, markup.table(title, *_cells(record, rows), bars))


def _chosen_rows(job: StoredJob, run: Run) -> tuple[str, list[Row], list[Any]]:
    """Return the rows to show, with a heading that says how they were chosen, and their numbers if ranked."""
    first = list(islice(rows_of(job, run), _ROWS))
    field = ranking.main_field(first[0][1])
    numeric = field is not None or all(ranking.is_number(value) for _, value in first)
    if job.record.shape == "pairs" and numeric:  # noqa: SIM102
        if found := ranking.largest_numbers(rows_of(job, run), field, _ROWS):
            title = "Largest results" + (f", by {field}" if field is not None else "")
            return title, [row for _, row in found], [number for number, _ in found]
    return "First results" if _rows_in(run) > len(first) else "Results", first, []


def _cells(record: JobRecord, rows: list[Row]) -> tuple[list[str], list[list[str]], list[bool]]:
    """Return the header, the cells and which columns hold numbers, as a terminal would show them."""

    def brief(value: Any) -> Any:
        if type(value) is Blob:
            return next(value.chunks(), b"")[: 2 * _CELL_CHARACTERS]
        if type(value) is Values or (type(value) is list and len(value) > _LONG_LIST):
            return shown(value, _CELL_CHARACTERS)
        return value

    block = [key for key, _ in rows], [brief(value) for _, value in rows]
    try:
        result = ResultRows(lambda: iter([block]), record.shape, tuple(record.key_names))
        header, cells, numeric = terminal.cells(result, _CELL_CHARACTERS)
    except DamagedStore:
        raise
    except MrtreeError:  # values that only a .pkl file can hold
        return (
            ["key", "value"],
            [[shown_key(key), shown(it, _CELL_CHARACTERS)] for key, it in rows],
            [False] * 2,
        )
    cut = [
        [it if len(it) <= _CELL_CHARACTERS else it[:_CELL_CHARACTERS] + "…" for it in row] for row in cells
    ]
    return header, cut, numeric


def _start_of_text(rows: Iterator[Row]) -> tuple[str, str]:
    """Return a heading, and as much as a page can hold of an output that is text or bytes."""
    data = b""
    for _, value in rows:
        for chunk in value.chunks() if type(value) is Blob else [value]:
            data += chunk.encode(errors="replace") if isinstance(chunk, str) else chunk[: _TEXT_BYTES + 1]
            lines = data[:_TEXT_BYTES].decode(errors="backslashreplace").split("\n")
            if len(data) > _TEXT_BYTES or len(lines) > 4 * _ROWS:
                return "Start of the output", "\n".join(lines[: 4 * _ROWS])
    return "Output", data.decode(errors="backslashreplace")
