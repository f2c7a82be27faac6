"""Draws the live tree as lines: a pure function of the run's progress, the time and the terminal's size.

From the top, a frame has: the job and its stages; a bar, the counts and the levels; the tree; the latest
failures.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mrtree.plan.events import Failure, JobState, RunEnded, ShardState
from mrtree.text import count, duration, printable
from mrtree.views import wording
from mrtree.views.lines import SPINNER, Line, Span, Style, bar, crop, joined, pad, tail, width_of
from mrtree.views.outline import CollapsedShards, Row, outline
from mrtree.views.progress import RunProgress, ShardProgress, StageProgress

_WIDEST, _TALLEST = 120, 40  # a larger frame is harder to read, and slower to draw
_CALLS_SHOWN = 8
SHARD_STYLES: dict[ShardState, Style] = {
    "waiting": "dim",
    "mapping": "cyan",
    "reducing": "magenta",
    "done": "green",
    "failed": "red",
}
_MARKS = {"waiting": "○", "done": "✓", "failed": "✗"}
JOB_STYLES: dict[JobState, Style] = {
    "running": "cyan",
    "complete": "green",
    "incomplete": "red",
    "interrupted": "yellow",
    "failed": "red",
}


def live_frame(progress: RunProgress, now: float, width: int, height: int, least: int = 0) -> list[Line]:
    """Return at most `height` lines of `width` cells, padded to `least` so that the bottom keeps still."""
    width, height = min(width, _WIDEST), min(height, _TALLEST)
    spinner = SPINNER[int((now - progress.began) * 5) % len(SPINNER)]
    head = [_title(progress, now, width, spinner)]
    foot: list[Line] = []
    if stage := progress.stage:
        head += [_gauge(stage, width), _numbers(progress, stage, now, width), *_counters(progress)]
        if len(stage.shards) > 1:
            head.append(_levels(stage, width))
        foot = _failures(progress, width, room=(height - len(head)) // 4)
        if (room := height - len(head) - len(foot) - 1) > 0:
            head += [[], *tree_lines(stage, width, room, spinner)]
    else:
        head += _before_the_tree(progress, width, spinner)
        foot = _failures(progress, width, room=(height - len(head)) // 4)
    gap: list[Line] = [[]] * (min(least, height) - len(head) - len(foot))
    return [crop(line, width) for line in (head + gap + foot)[:height]]


def final_frame(progress: RunProgress, end: RunEnded, width: int) -> list[Line]:
    """Return what stays on the screen after a run: a line for each stage, and the summary, which may wrap."""
    lines = stage_lines(list(progress.stages.values()), width)
    summary = wording.summary(end, progress.listed)
    lines.append([(end.id, "bold"), (f" {end.state}", JOB_STYLES[end.state]), (f": {summary}", "")])
    return lines + [[(remark, "")] for remark in wording.remarks(end, progress)]


def stage_lines(stages: Sequence[StageProgress], width: int) -> list[Line]:
    """Return one line for each stage, with its bar and its size."""
    names = max((width_of([(printable(stage.start.name), "")]) for stage in stages), default=0)
    return [crop(_stage_line(stage, min(names, width // 4), _bar_width(width)), width) for stage in stages]


def tree_lines(
    stage: StageProgress,
    width: int,
    room: int,
    spinner: str = "●",
    *,
    unfold: bool = False,
    note: Callable[[ShardProgress | CollapsedShards], Line] | None = None,
) -> list[Line]:
    """Return a stage's tree in at most `room` rows, each with a shard, a bar, a count and a note."""
    rows = outline(stage, room, unfold)
    # The columns are as wide as this tree usually needs, so that they keep still as rows come and go.
    usual = 6 * len(stage.shards) + 1
    needed = max(len(lead) + 2 + len(_name(row)) for lead, row in rows)
    labels = min(max(usual, needed), width // 2)
    digits = len(f"{stage.start.total:,}")
    lines = []
    for row in rows:
        line = [
            *pad(_label(row, labels, spinner), labels),
            *_measure(stage, row[1], _bar_width(width), digits),
        ]
        line += note(row[1]) if note else _note(stage, row[1], width - width_of(line))
        lines.append(crop(line, width))
    return lines


def failure_lines(failures: Sequence[Failure], width: int) -> list[Line]:
    """Return failures in columns of shard, input and error. The input is cut before the error is."""
    shards = max((len(failure.shard) for failure in failures), default=0)
    places: list[Line] = [[(tail(printable(failure.place), width * 2 // 5), "")] for failure in failures]
    column = max(map(width_of, places), default=0)
    lines: list[Line] = []
    for failure, place in zip(failures, places, strict=True):
        style: Style = "yellow" if failure.tolerated else "red"
        shard: Line = [("✗ ", style), (failure.shard.ljust(shards + 2), "dim")]
        lines.append([*shard, *pad(place, column + 2), (printable(wording.error(failure)), style)])
    return lines


def _bar_width(width: int) -> int:
    return width // 4 - 3 if width >= 59 else 0


def _title(progress: RunProgress, now: float, width: int, spinner: str) -> Line:
    run, elapsed = progress.start, wording.clock(now - progress.began)
    if not run:
        return []
    right: Line = [(f"  {count(run.workers, 'worker')} · ", "dim"), (elapsed, "")]
    room = width - width_of(right)
    left: Line = [(run.id, "bold")]
    if len(run.stages) > 1 and (stage := progress.stage):
        at = stage.start.stage
        steps: list[Line] = [
            [("✓ ", "green"), (printable(name), "dim")]
            if index < at
            else [(f"{spinner} {printable(name)}", "cyan") if index == at else (printable(name), "dim")]
            for index, name in enumerate(run.stages)
        ]
        chain = joined(steps, " → ")
        if len(run.id) + 2 + width_of(chain) > room:
            chain = [(f"stage {at + 1} of {len(steps)} ", "dim"), *steps[at]]
        left += [("  ", ""), *chain]
    return [*pad(left, room), *right] if room >= len(run.id) else left


def _before_the_tree(progress: RunProgress, width: int, spinner: str) -> list[Line]:
    """Return the lines for a run that is still listing or splitting its inputs, and may be mapping some."""
    listing, listed = progress.listing, progress.listed
    doing = f"scanning {count(listed.inputs, 'input')}…" if listed else "listing…"
    parts: list[Span] = [(doing, "dim")]
    parts += [(text, "") for text in wording.listing(listing)[bool(listed) :]] if listing else []
    parts += [(f"{progress.failures:,} failed", "red")] if progress.failures else []
    lines = [joined([part] for part in parts), *_counters(progress)]
    for name in listing.calls[:_CALLS_SHOWN] if listing else ():
        lines.append([(f"{spinner} ", "cyan"), (tail(printable(name), width - 2), "")])
    return lines


def _counters(progress: RunProgress) -> list[Line]:
    counters = wording.spent(progress)
    return [joined([(text, "")] for text in counters)] if counters else []


def _gauge(stage: StageProgress, width: int) -> Line:
    share = 1 if stage.mapped else stage.root.done / stage.root.shard.items
    return [*bar(share, max(width - 5, 0), "cyan"), (f"{wording.percent(stage):>4}%", "bold")]


def _numbers(progress: RunProgress, stage: StageProgress, now: float, width: int) -> Line:
    parts: list[Span] = [(wording.amount(stage), ""), *((text, "") for text in wording.pace(stage, now))]
    if progress.failures:
        parts.append((f"{progress.failures:,} failed", "red"))
    if reused := stage.whole(stage.root.reused):
        parts.append((f"{reused:,} reused", "green"))
    line = joined([part] for part in parts)
    if width_of(line) > width:
        parts[0] = (f"{stage.whole(stage.root.done):,}/{stage.start.total:,}", "")
        line = joined([part] for part in parts)
    return line


def _levels(stage: StageProgress, width: int) -> Line:
    def line(bars: int) -> Line:
        parts: list[Line] = []
        for level, total in enumerate(stage.shards, 1):
            name = "leaves" if level == 1 else "root" if level == len(stage.shards) else f"level {level}"
            ended, whole = stage.ended[level], f"{total:,}"
            gauge: Line = [*bar(ended / total, bars, "green"), (" ", "")] if bars else []
            parts.append([(name + " ", "dim"), *gauge, (f"{ended:>{len(whole)},}", ""), (f"/{whole}", "dim")])
        return joined(parts, "   ")

    spare = min((width - width_of(line(0))) // len(stage.shards) - 1, 12)
    return line(spare if spare >= 4 else 0)


def _failures(progress: RunProgress, width: int, room: int) -> list[Line]:
    """Return a blank line and the latest failures that fit."""
    shown = list(progress.recent)[-room:] if room > 0 else []
    return [[], *failure_lines(shown, width)] if shown else []


def _name(row: ShardProgress | CollapsedShards) -> str:
    if isinstance(row, ShardProgress):
        return row.shard.path
    return f"{row.parent.shard.children[row.start].path}…{row.stop - 1}"


def _state(row: ShardProgress | CollapsedShards) -> ShardState:
    if isinstance(row, ShardProgress):
        return row.state
    states = row.states()
    by_priority: tuple[ShardState, ...] = ("mapping", "reducing", "failed", "waiting", "done")
    return next(state for state in by_priority if state in states)


def _label(row: Row, width: int, spinner: str) -> Line:
    lead, state = tail(row[0], width * 2 // 3), _state(row[1])
    name = tail(_name(row[1]), width - len(lead) - 2)
    quiet = state in ("waiting", "done")
    return [
        (lead, "dim"),
        (_MARKS.get(state, spinner) + " ", SHARD_STYLES[state]),
        (name, "dim" if quiet else ""),
    ]


def _measure(stage: StageProgress, row: ShardProgress | CollapsedShards, width: int, digits: int) -> Line:
    state, items = _state(row), row.shard.items if isinstance(row, ShardProgress) else row.items
    share = row.done / items if items else float(state == "done")
    if isinstance(row, ShardProgress) and state == "reducing" and row.shard.children:
        share = row.last.done
    done, total = stage.whole(row.done), stage.whole(items)
    return [
        (" ", ""),
        *bar(share, width, "green" if state == "waiting" else SHARD_STYLES[state]),
        (f" {done:>{digits},}", "dim" if state in ("waiting", "done") else ""),
        (f"/{total:<{digits},}  ", "dim"),
    ]


def _note(stage: StageProgress, row: ShardProgress | CollapsedShards, width: int) -> Line:
    if isinstance(row, CollapsedShards):
        states = row.states()
        return joined(
            [(f"{states[state]:,} {state}", "red" if state == "failed" else "dim")]
            for state in ("failed", "done", "reducing", "mapping", "waiting")
            if state in states
        )
    parts: list[Line] = [[(f"{row.failures:,} failed", "red")]] if row.failures else []
    if row.state == "mapping" and (call := stage.calls.get(row.shard.path)):
        parts.append([(tail(printable(call), width - sum(width_of(part) + 3 for part in parts)), "")])
    elif row.state == "reducing":
        parts.append([("reducing", "magenta")])
    elif row.state == "done":
        parts.append([("reused" if 0 < row.done <= row.reused + 1e-6 else duration(row.seconds), "dim")])
    elif row.state == "waiting":
        parts.append([("waiting", "dim")])
    return joined(parts)


def _stage_line(stage: StageProgress, names: int, bars: int) -> Line:
    state, start = stage.root.state, stage.start
    ended = state in ("done", "failed")
    style = SHARD_STYLES[state] if ended else "yellow"
    amount = count(start.total, start.unit) if stage.mapped else wording.amount(stage)
    return [
        ((_MARKS[state] if ended else "●") + " ", style),
        *pad([(printable(start.name), "")], names),
        (" ", ""),
        *bar(wording.percent(stage) / 100, bars, style),
        (f" {amount}", ""),
        (f" · {wording.shape(stage.shards)}", "dim"),
    ]
