"""The rows of a stored job that stand out, found in one bounded pass."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from itertools import islice
from typing import Any

from mrtree.inspection.weighing import figure, length

LOOKED_AT = 1_000_000  # rows

Row = tuple[Any, Any]


def top(rows: Iterable[Row], count: int) -> list[Row]:
    """The largest numbers or, of other values, the first rows."""

    def size(row: Row) -> tuple[Any, ...]:
        number = figure(row[1])
        return (0,) if number is None or number != number else (1, number)

    return heapq.nlargest(count, islice(rows, LOOKED_AT), key=size)


def largest(rows: Iterable[Row], count: int) -> list[tuple[Any, int]]:
    """The keys with the most values. A record of named fields is one value."""
    sizes = ((key, length(value)) for key, value in islice(rows, LOOKED_AT) if type(value) is not dict)
    return heapq.nlargest(count, ((key, size) for key, size in sizes if size), key=lambda row: row[1])
