"""Positions: numbers that say where a call stands in a stage.

A position is `item * ITEM + offset`. An item that is mapped by one call has only the offset 0. In any other,
the offset counts lines or rows, and some offsets have no call: a blank line, or the rest of a quoted cell.
Work is always a range of positions, so a task may cover many items or a part of one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

ITEM = 1 << 40


def item_end(position: int) -> int:
    return (position // ITEM + 1) * ITEM


def items_touched(start: int, stop: int) -> tuple[int, int]:
    return start // ITEM, -(-stop // ITEM)


class Spans:
    """The number of calls in each of `count` items, from the item `first` on.

    None stands for one call each, and a negative number for a guess. An item whose calls are a guess can be
    read only from its start, so it is never shared between tasks. Tasks end at multiples of `step` calls,
    counted from the start of an item or, where items are single calls, from `first`.
    """

    def __init__(self, count: int, spans: Sequence[int] | None = None, first: int = 0, step: int = 1) -> None:
        self.count, self._spans, self._base, self._step = count, spans, first * ITEM, step
        self._before = [] if spans is None else [0, *accumulate(max(abs(span), 1) for span in spans)]

    @property
    def single(self) -> bool:
        return self._spans is None

    @property
    def total(self) -> int:
        return self.count if self._spans is None else self._before[-1]

    def after(self, position: int) -> int:
        """Return the end of the call at `position`."""
        return position + (ITEM if self._spans is None else 1)

    def batch_end(self, position: int) -> int:
        """Return the next multiple of `step` calls after `position`, where the batch that holds it ends."""
        origin, width = (
            (self._base, self._step * ITEM) if self.single else (position // ITEM * ITEM, self._step)
        )
        return position + width - (position - origin) % width

    def middle(self, start: int, stop: int) -> int | None:
        """Return where a batch is halved, or None if it is a single call."""
        unit = self.after(0)
        return start + (stop - start) // unit // 2 * unit if stop - start > unit else None

    def calls(self, start: int, stop: int) -> int:
        return self._calls_before(stop - self._base) - self._calls_before(start - self._base)

    def items(self, start: int, stop: int) -> float:
        """Return how many items lie between two positions, with fractions, for showing progress."""
        return self._items_before(stop - self._base) - self._items_before(start - self._base)

    def advance(self, start: int, stop: int, calls: int) -> int:
        """Return where a task of about so many calls ends: past `start`, at an item's end if one is near."""
        end = self._advance(start - self._base, max(calls, 1), self._step)
        return min(stop, self._base + end)

    def _advance(self, start: int, calls: int, step: int) -> int:
        if self._spans is None:
            return -(-(start // ITEM + calls) // step) * step * ITEM
        target = self._calls_before(start) + calls
        item = bisect_right(self._before, target) - 1
        if item >= self.count or item > start // ITEM:
            return item * ITEM
        offset = -(-(target - self._before[item]) // step) * step
        if self._spans[item] < 0 or self._spans[item] - offset <= calls // 2:
            return (item + 1) * ITEM
        return item * ITEM + offset

    def _calls_before(self, position: int) -> int:
        item, offset = divmod(position, ITEM)
        if self._spans is None:
            return item
        return min(self._before[item] + offset, self._before[item + 1]) if offset else self._before[item]

    def _items_before(self, position: int) -> float:
        item, offset = divmod(position, ITEM)
        if not offset or self._spans is None:
            return item
        return item + min(offset / max(abs(self._spans[item]), 1), 0.99)
