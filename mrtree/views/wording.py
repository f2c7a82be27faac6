"""Phrases that more than one view says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mrtree.plan.events import Listed, RunEnded
from mrtree.text import count, duration, printable
from mrtree.views.progress import StageProgress


def percent(stage: StageProgress) -> int:
    return 100 if stage.mapped else 100 * stage.whole(stage.root.done) // stage.start.total


def amount(stage: StageProgress) -> str:
    return f"{stage.whole(stage.root.done):,} of {count(stage.start.total, stage.start.unit)}"


def share(done: int, total: int, unit: str) -> str:
    return count(total, unit) if done == total else f"{done:,} of {count(total, unit)}"


def aside(numbers: Mapping[str, int]) -> str:
    """` (3 reused, 1 failed)`, without the zeros."""
    said = ", ".join(f"{number:,} {what}" for what, number in numbers.items() if number)
    return f" ({said})" if said else ""


def pace(stage: StageProgress, now: float) -> list[str]:
    """The rate and the time left, as far as they are known."""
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
    """A time that is redrawn as it runs, and so has no tenths."""
    return f"{int(seconds)}s" if seconds < 10 else duration(seconds)


def shape(widths: Sequence[int]) -> str:
    """`1,140 / 33 / 1 shards`, from the leaves up."""
    return " / ".join(f"{width:,}" for width in widths) + " shards" if len(widths) > 1 else "1 shard"


def counters(values: Mapping[str, int]) -> list[str]:
    return [f"{printable(name)} {value:,}" for name, value in values.items()]


def summary(end: RunEnded, listed: Listed | None) -> str:
    """What follows the job's id and state in the last line of a run."""
    asides = {"reused": end.reused, "failed": end.failed, "hidden skipped": listed.hidden if listed else 0}
    parts = [count(end.inputs, "input") + aside(asides)]
    if end.rows is not None:
        parts += [count(end.rows, "row"), f"depth {end.depth}"]
    return ", ".join([*parts, duration(end.seconds)])


def remarks(end: RunEnded, values: Mapping[str, int]) -> list[str]:
    """The lines under the summary."""
    lines = [", ".join(counters(values))] if values else []
    if end.tolerated:
        lines.append(f"{count(end.tolerated, 'failure')} tolerated. List them: mrtree status {end.id}")
    if end.held_up_by:
        lines.append(printable(end.held_up_by))
    return lines
