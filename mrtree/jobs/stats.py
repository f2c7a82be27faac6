"""Count, sum, minimum, maximum and mean of one column, for each value of some others."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from mrtree import Job, reducers
from mrtree.errors import CallError, UsageError
from mrtree.jobs.numerals import to_number

_TOTALS = {"total", "totals", "subtotal", "grand total"}


def job(by: str, of: str, decimal: str | None = None) -> Job[Any, Any]:
    """`by` is one column or several with commas between; `decimal` is the decimal mark, `.` or `,`."""
    groups = tuple(name.strip() for name in by.split(","))
    if decimal not in (None, ".", ","):
        raise UsageError(f"decimal must be . or , and not {decimal!r}")
    wanted = (*groups, of.strip())

    def measure(record: dict[str, Any]) -> Iterator[tuple[Any, int | float]]:
        try:
            *key, cell = map(record.__getitem__, wanted)
        except KeyError:
            *key, cell = map(record.__getitem__, _columns(wanted, tuple(record)))
        if (number := to_number(cell, decimal, of)) is not None:
            if key[-1] == "":
                _refuse_total(record)
            yield _label(key[0]) if len(key) == 1 else tuple(map(_label, key)), number

    return Job(mapper=measure, each="record", reducer=reducers.stats, key_names=groups)


def _refuse_total(record: dict[str, Any]) -> None:
    """A spreadsheet's row of totals would pass for a group without a name."""
    if any(type(cell) is str and cell.strip(" :").casefold() in _TOTALS for cell in record.values()):
        raise CallError("this looks like a row of totals; remove it, or pass --tolerate to skip it")


def _label(cell: Any) -> Any:
    return cell.strip() if type(cell) is str else cell


@lru_cache(maxsize=256)
def _columns(wanted: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name if name in names else _in_any_case(name, names) for name in wanted)


def _in_any_case(wanted: str, names: tuple[str, ...]) -> str:
    found = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if len(found) > 1:
        raise CallError(f"{wanted!r} may be the column {found[0]!r} or {found[1]!r}; spell it exactly")
    if not found:
        shown = ", ".join(map(repr, names[:30])) + (", …" if len(names) > 30 else "")
        raise CallError(f"no column {wanted!r} for --set by= or of=; the columns are {shown}")
    return found[0]
