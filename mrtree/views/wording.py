"""Phrases that several views share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mrtree.plan.events import Failure, Listed, ListingProgress, RunEnded
from mrtree.text import count, duration, printable, size
from mrtree.views.progress import RunProgress, StageProgress

_COST = "nanodollars"  # the counter in which a model job adds up what it spends
# A tally with such a singular name counts input that was left out. Any other name is a whole phrase.
_LEFT_OUT = (" line", " header", " byte", " cell")


def percent(stage: StageProgress) -> int:
    return 100 if stage.mapped else 100 * stage.whole(stage.root.done) // stage.start.total


def amount(stage: StageProgress) -> str:
    """Return how much of a stage is done: `3 of 5 inputs`."""
    return f"{stage.whole(stage.root.done):,} of {count(stage.start.total, stage.start.unit)}"


def share(done: int, total: int, unit: str) -> str:
    """Return `3 of 5 inputs`, or `5 inputs` if all are done."""
    return count(total, unit) if done == total else f"{done:,} of {count(total, unit)}"


def aside(numbers: Mapping[str, int]) -> str:
    """Return ` (3 reused, 1 failed)`, leaving out the zeros."""
    said = ", ".join(f"{number:,} {what}" for what, number in numbers.items() if number)
    return f" ({said})" if said else ""


def pace(stage: StageProgress, now: float) -> list[str]:
    """Return the rate and the time left, as far as they are known."""
    if stage.mapped:
        return ["reducing"] if stage.running else []
    rate, left = stage.rate(now), stage.seconds_left(now)
    if rate is None or left is None:
        return []
    return [_rate(rate), f"{clock(max(left, 1))} left"]


def _rate(per_second: float) -> str:
    seconds, unit = (1, "s") if per_second >= 0.5 else (60, "min") if per_second >= 1 / 60 else (3600, "h")
    rate = per_second * seconds
    return f"{rate:,.0f}/{unit}" if rate >= 10 else f"{rate:.1f}/{unit}"


def clock(seconds: float) -> str:
    """Format a time that is redrawn as it runs, and so has no tenths."""
    return f"{int(seconds)}s" if seconds < 10 else duration(seconds)


def shape(widths: Sequence[int]) -> str:
    """Format a tree's size from the leaves up: `1,140 / 33 / 1 shards`."""
    return " / ".join(f"{width:,}" for width in widths) + " shards" if len(widths) > 1 else "1 shard"


def figures(counters: Mapping[str, int], budget: float | None = None) -> dict[str, str]:
    """Return a job's counters as text, by the name to show. The cost is shown as money."""
    shown = {printable(name): f"{value:,}" for name, value in counters.items() if name != _COST}
    if _COST in counters:
        shown["cost"] = _money(counters[_COST] / 1e9) + (f" of {_money(budget)}" if budget else "")
    return shown


def _money(dollars: float) -> str:
    return f"${dollars:.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def json_counters(values: Mapping[str, int]) -> dict[str, float]:
    """Return a job's counters for JSON, with the cost in dollars."""
    plain: dict[str, float] = {name: value for name, value in values.items() if name != _COST}
    return plain | ({"dollars": values[_COST] / 1e9} if _COST in values else {})


def tally_label(name: str, number: int) -> str:
    """Return the words that follow a tally's number: `comment lines left out`."""
    if name.endswith(_LEFT_OUT):
        name = f"{name}{'s' * (number != 1)} left out"
    return printable(name)


def tallies(values: Mapping[str, int]) -> list[str]:
    return [f"{number:,} {tally_label(name, number)}" for name, number in values.items() if number]


def counters(values: Mapping[str, int], budget: float | None = None) -> list[str]:
    return [f"{name} {value}" for name, value in figures(values, budget).items()]


def spent(progress: RunProgress) -> list[str]:
    """Return a run's counters so far, with its budget if it has one."""
    return counters(progress.counters, progress.start.budget if progress.start else None)


def status_command(progress: RunProgress, id: str) -> str:
    """Return the `status` command that finds a run's store."""
    import shlex

    folder = progress.start.state_dir if progress.start else None
    return printable(shlex.join(["mrtree", "status", id, *(["--state-dir", folder] if folder else [])]))


def listing(event: ListingProgress) -> list[str]:
    """Return how far a run is whose tree is not known yet."""
    numbers = {"done": event.done, "reused": event.reused}
    found = f"{count(event.inputs, 'input')} found"
    return [found, *(f"{number:,} {what}" for what, number in numbers.items() if number)]


def tolerated(failures: int, lines: int, bytes: int) -> str:
    """Return `2 failures tolerated`, with how much input that left out if they were whole chunks."""
    lost = _extent(lines, bytes)
    return f"{count(failures, 'failure')} tolerated" + f", leaving out {lost}" * bool(lost)


def error(failure: Failure) -> str:
    """Return a failure's error, with the size of its chunk if it was a chunk's."""
    lost = _extent(failure.lines, failure.bytes)
    return failure.error + f" [a chunk of {lost}]" * bool(lost)


def _extent(lines: int | None, bytes: int | None) -> str:
    if lines and bytes:
        return f"{count(lines, 'line')} ({size(bytes)})"
    return count(lines, "line") if lines else size(bytes) if bytes else ""


def summary(end: RunEnded, listed: Listed | None) -> str:
    """Return what follows the job's id and state in the last line of a run."""
    asides = {"reused": end.reused, "failed": end.failed, "hidden skipped": listed.hidden if listed else 0}
    stopped = end.state in ("interrupted", "failed") and end.done is not None
    parts = [share((end.done or 0) if stopped else end.inputs, end.inputs, "input") + aside(asides)]
    if end.rows is not None:
        parts += [count(end.rows, "row"), f"depth {end.depth}"]
    return ", ".join([*parts, duration(end.seconds)])


def remarks(end: RunEnded, progress: RunProgress) -> list[str]:
    """Return the lines that go under a run's summary."""
    lines = [", ".join(phrases) for phrases in (spent(progress), tallies(end.tallies)) if phrases]
    if end.tolerated:
        skipped = tolerated(end.tolerated, end.lost_lines, end.lost_bytes)
        lines.append(f"{skipped}. List them: {status_command(progress, end.id)}")
    if end.held_up_by:
        lines.append(printable(end.held_up_by))
    return lines
