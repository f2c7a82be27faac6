"""Merging sorted runs by streaming: a window of keys at a time, with one block of each run in memory."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from mrtree.blocks.codec import Blocks, Columns, Run, decode
from mrtree.blocks.folds import Fold
from mrtree.blocks.keys import Rank, rank
from mrtree.blocks.tables import Explain, add_up, all_ints, group, joined, sorted_columns


class _Cursor:
    def __init__(self, run: Run, blocks: Blocks, low: Rank | None, high: Rank | None) -> None:
        self._refs, self._blocks, self._low, self._high = iter(run), blocks, low, high
        self._keys: list[Any] = []
        self._states: list[Any] = []
        self._at = self._stop = 0
        self.ints = False
        self.last: Rank = ()

    def has_rows(self) -> bool:
        while self._at >= self._stop:
            if (ref := next(self._refs, None)) is None:
                return False
            self._keys, self._states = keys, states = decode(self._blocks.get(ref.id), self._blocks)
            self._at = bisect_left(keys, self._low, key=rank) if self._low else 0
            self._stop = bisect_left(keys, self._high, key=rank) if self._high else len(keys)
            self.ints = all_ints(states)
            self.last = rank(keys[self._stop - 1])
        return True

    def through(self, bound: Rank) -> Columns:
        start = self._at
        self._at = stop = bisect_right(self._keys, bound, start, self._stop, key=rank)
        return self._keys[start:stop], self._states[start:stop]


def merge(
    runs: Sequence[Run], fold: Fold, blocks: Blocks, low: Rank | None, high: Rank | None, explain: Explain
) -> Iterator[Columns]:
    """The keys from `low` up to but not `high`, in order, each with its states joined in the runs' order."""
    cursors = [_Cursor(run, blocks, low, high) for run in runs]
    while cursors := [cursor for cursor in cursors if cursor.has_rows()]:
        # Every key up to here is in a block that is already in memory.
        bound = min(cursor.last for cursor in cursors)
        if len(cursors) == 1:
            yield cursors[0].through(bound)
        elif fold.adds and all(cursor.ints for cursor in cursors):
            totals: defaultdict[Any, int] = defaultdict(int)
            for cursor in cursors:
                add_up(totals, *cursor.through(bound))
            yield sorted_columns(totals)
        else:
            groups: defaultdict[Any, list[Any]] = defaultdict(list)
            for cursor in cursors:
                group(groups, *cursor.through(bound))
            keys, states = sorted_columns(groups)
            yield keys, [some[0] if len(some) == 1 else joined(fold, some, explain) for some in states]
