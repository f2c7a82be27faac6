"""Where a call stands in a stage.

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
    """How many calls each item has. None stands for one each, and a negative number for a guess.

    An item whose calls are a guess is a stream: it can be read only from its start, so it is never cut.
    """

    def __init__(self, count: int, spans: Sequence[int] | None = None) -> None:
        self.count, self._spans = count, spans
        self._before = [] if spans is None else [0, *accumulate(max(abs(span), 1) for span in spans)]

    @property
    def single(self) -> bool:
        return self._spans is None

    @property
    def total(self) -> int:
        return self.calls(0, self.count * ITEM)

    def of(self, item: int) -> int:
        return 1 if self._spans is None else self._spans[item]

    def after(self, position: int) -> int:
        """The end of the call at `position`."""
        return position + (ITEM if self._spans is None else 1)

    def calls(self, start: int, stop: int) -> int:
        return self._calls_before(stop) - self._calls_before(start)

    def items(self, start: int, stop: int) -> float:
        """How many items that is, for progress."""
        return self._items_before(stop) - self._items_before(start)

    def advance(self, start: int, stop: int, calls: int) -> int:
        """Where a task of about so many calls ends: past `start`, and at an item's end if one is near."""
        if self._spans is None:
            return min(stop, start + max(calls, 1) * ITEM)
        target = self._calls_before(start) + max(calls, 1)
        item = bisect_right(self._before, target) - 1
        if item >= self.count:
            return stop
        if item > start // ITEM:
            return min(stop, item * ITEM)
        if self._spans[item] < 0 or self._before[item + 1] - target <= calls // 2:
            return min(stop, (item + 1) * ITEM)
        return min(stop, item * ITEM + target - self._before[item])

    def _calls_before(self, position: int) -> int:
        item, offset = divmod(position, ITEM)
        if self._spans is None:
            return item
        return min(self._before[item] + offset, self._before[item + 1]) if offset else self._before[item]

    def _items_before(self, position: int) -> float:
        item, offset = divmod(position, ITEM)
        return item + min(offset / max(abs(self.of(item)), 1), 0.99) if offset else item
