"""What was measured, and how it is printed and read back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Self

MB = 1 << 20


@dataclass(frozen=True)
class Entry:
    """One program's times in a race."""

    name: str
    seconds: list[float]  # of each round
    ratio: float  # the median, over the rounds, of its time over the baseline's
    memory: int | None = None  # peak anonymous bytes of all its processes
    target: float | None = None


@dataclass(frozen=True)
class Figure:
    """One measured number."""

    label: str
    value: float
    unit: str
    target: float | None = None
    at_least: bool = False  # whether the target is a floor and not a ceiling


@dataclass(frozen=True)
class Result:
    """All that one workload measured."""

    title: str
    entries: Sequence[Entry] = ()
    figures: Sequence[Figure] = ()

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        entries = [Entry(**entry) for entry in saved["entries"]]
        return cls(saved["title"], entries, [Figure(**figure) for figure in saved["figures"]])

    def lines(self) -> Iterator[str]:
        yield self.title
        for entry in self.entries:
            spread = f"({min(entry.seconds):.2f} to {max(entry.seconds):.2f})"
            memory = "" if entry.memory is None else f"{entry.memory / MB:,.0f} MB"
            row = (
                f"  {entry.name:<16}{entry.ratio:6.2f}x{median(entry.seconds):8.2f} s {spread:<18}{memory:>9}"
            )
            yield (row + _verdict(entry.ratio, entry.target)).rstrip()
        for figure in self.figures:
            value = f"{figure.value:,.{2 if figure.unit in ('s', 'x') else 1 if figure.unit == '%' else 0}f}"
            row = f"  {figure.label:<48}{value:>8} {figure.unit:<2}"
            yield (row + _verdict(figure.value, figure.target, figure.at_least)).rstrip()


def _verdict(value: float, target: float | None, at_least: bool = False) -> str:
    if target is None:
        return ""
    is_met = value >= target if at_least else value <= target
    return f"   at {'least' if at_least else 'most'} {target:g}: {'met' if is_met else 'MISSED'}"
