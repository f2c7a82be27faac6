"""Ranking a user's values by size: for the order of `why`, and the largest rows of a report."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from numbers import Number
from typing import Any

from mrtree.blocks.codec import SpilledValue
from mrtree.blocks.held import Values

MOST_ROWS = 1_000_000  # that are ranked, so that a report of a huge result is quick

Row = tuple[Any, Any]


def is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, complex)


def main_field(value: Any) -> Any:
    """Return the field that a dict is ranked by, which is "sum" or its first, if that holds a number."""
    names = ("sum", next(iter(value), None)) if isinstance(value, dict) else ()
    return next((name for name in names if is_number(value.get(name))), None)


def weight(value: Any, form: str = "") -> Any:
    """Return a sort key that puts first the values that most affect a fold of this `form`, such as "min"."""
    number = value if (field := main_field(value)) is None else value[field]
    if not is_number(number):
        return -len(value) if isinstance(value, list | Set | Mapping | SpilledValue) else 0
    if number != number:  # a NaN affects any fold
        return float("-inf")
    return number if form == "min" else -number if form == "max" else -abs(number)


def largest_numbers(rows: Iterable[Row], field: Any, count: int) -> list[tuple[Any, Row]]:
    """Return the rows with the largest values, or the largest `field`, each paired with that number."""

    def number(value: Any) -> Any:
        return value if field is None else value.get(field) if isinstance(value, dict) else None

    numbered = ((number(row[1]), row) for row in islice(rows, MOST_ROWS))
    ranked = ((it, row) for it, row in numbered if is_number(it) and it == it)
    return heapq.nlargest(count, ranked, key=lambda it: it[0])


def longest_lists(rows: Iterable[Row], count: int) -> list[tuple[Any, int]]:
    """Return the keys that hold the most values, with how many. A dict of named fields is one value."""
    sizes = (
        (key, len(value))
        for key, value in islice(rows, MOST_ROWS)
        if type(value) is not dict and isinstance(value, list | Set | Mapping | Values) and len(value)
    )
    return heapq.nlargest(count, sizes, key=lambda row: row[1])
