"""Merging sorted runs as a stream, with one block of each run in memory.

While all those blocks are packed, the kernel merges them into new packed blocks. Otherwise Python merges one
window of keys: those up to the least of the blocks' last keys, which no later block can hold.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mrtree.blocks import packed
from mrtree.blocks.codec import KERNEL, Blocks, Columns, EncodedBlock, Run, decode
from mrtree.blocks.folds import Fold, Listing
from mrtree.blocks.keys import Rank, rank
from mrtree.blocks.tables import Explain, add_up, all_ints, group, joined, sorted_columns
from mrtree.blocks.writer import BLOCK_BYTES, LONGEST_LIST

_PACKED_ROWS = 16_384
# A block holds each distinct string of its lists once, and the merge of many runs has many of those.
_LARGEST_SCALE = 8


class _DecodedRows:
    """The rows of a pickled block, with the interface of the kernel's `Rows`."""

    kinds = None

    def __init__(self, keys: list[Any], states: list[Any]) -> None:
        self.keys, self._states = keys, states
        self.at, self.stop = 0, len(keys)

    def columns(self, start: int, stop: int) -> Columns:
        return self.keys[start:stop], self._states[start:stop]


class _RunReader:
    """A position in one run. `rows` is its current block, of which `rows.at` to `rows.stop` are unread."""

    def __init__(self, blocks: Iterable[Any], low: Rank | None = None, high: Rank | None = None) -> None:
        self._blocks, self._low, self._high = iter(blocks), low, high
        self.rows: Any = _DecodedRows([], [])
        self.keys: Sequence[Any] = ()

    def has_rows(self) -> bool:
        while self.rows.at >= self.rows.stop:
            if (rows := next(self._blocks, None)) is None:
                return False
            self.rows, self.keys = rows, rows if rows.kinds else rows.keys
            if self._low and rank(self.keys[0]) < self._low:
                rows.at = bisect_left(self.keys, self._low, key=rank)
            if self._high and rank(self.keys[rows.stop - 1]) >= self._high:
                rows.stop = bisect_left(self.keys, self._high, key=rank)
        return True

    def read_through(self, bound: Rank) -> Columns:
        start = self.rows.at
        self.rows.at = bisect_right(self.keys, bound, start, self.rows.stop, key=rank)
        return self.rows.columns(start, self.rows.at)  # type: ignore[no-any-return]


def _read_blocks(run: Run, fold: Fold, blocks: Blocks) -> Iterator[Any]:
    for ref in run:
        data = blocks.get(ref.id)
        if KERNEL and data[:1] == packed.MARK:
            rows = KERNEL.read_block(data)
            if fold.adds if rows.kinds[1] == packed.TOTAL else isinstance(fold, Listing):
                yield rows
                continue
        yield _DecodedRows(*decode(data, blocks))


def _merge_window(readers: list[_RunReader], bound: Rank, fold: Fold, explain: Explain) -> Columns:
    windows = [reader.read_through(bound) for reader in readers]
    if len(windows) == 1:
        return windows[0]
    if fold.adds and all(all_ints(states) for _, states in windows):
        totals: defaultdict[Any, int] = defaultdict(int)
        for window in windows:
            add_up(totals, *window)
        return sorted_columns(totals)
    groups: defaultdict[Any, list[Any]] = defaultdict(list)
    for window in windows:
        group(groups, *window)
    keys, states = sorted_columns(groups)
    return keys, [some[0] if len(some) == 1 else joined(fold, some, explain) for some in states]


def _merge(readers: list[_RunReader], fold: Fold, explain: Explain) -> Iterator[Columns | EncodedBlock]:
    scale = min(len(readers), _LARGEST_SCALE)
    packers: dict[tuple[int, int], Any] = {}  # by the kinds of keys and values
    packer = None  # it is true while it holds rows
    while readers := [reader for reader in readers if reader.has_rows()]:
        kinds = readers[0].rows.kinds
        can_pack = kinds and all(reader.rows.kinds == kinds for reader in readers)
        if packer and not (can_pack and packer.kinds == kinds):
            yield EncodedBlock(*packer.take_block())
        if can_pack:
            if kinds not in packers:
                size = BLOCK_BYTES * (scale if kinds[1] in (packed.STR, packed.TUPLE) else 1)
                packers[kinds] = KERNEL.Packer(kinds, _PACKED_ROWS, size, LONGEST_LIST)
            packer = packers[kinds]
            pause = packer.merge([reader.rows for reader in readers])
            if pause != KERNEL.Pause.NEEDS_ROWS and packer:
                yield EncodedBlock(*packer.take_block())
            if pause != KERNEL.Pause.UNUSUAL_ROW:
                continue
        # After an unusual row the window is that row alone.
        bound = min(rank(it.keys[it.rows.at if can_pack else it.rows.stop - 1]) for it in readers)
        yield _merge_window(readers, bound, fold, explain)
    if packer:
        yield EncodedBlock(*packer.take_block())


def merge_parts(
    runs: Sequence[Run], fold: Fold, blocks: Blocks, low: Rank | None, high: Rank | None, explain: Explain
) -> Iterator[Columns | EncodedBlock]:
    """Yield the keys from `low` up to but not `high`, in order, each with its states joined in run order."""
    return _merge([_RunReader(_read_blocks(run, fold, blocks), low, high) for run in runs], fold, explain)


def merge(
    runs: Sequence[Run], fold: Fold, blocks: Blocks, low: Rank | None, high: Rank | None, explain: Explain
) -> Iterator[Columns]:
    """Yield the same rows as `merge_parts`, all as columns of objects."""
    for part in merge_parts(runs, fold, blocks, low, high, explain):
        yield decode(part.data, blocks) if isinstance(part, EncodedBlock) else part


def pack(rows: Any, fold: Fold, explain: Explain) -> Iterable[Columns | EncodedBlock]:
    """Cut what `CombineTable.in_order` gave into packed blocks, as far as it can be packed."""
    return [rows] if type(rows) is tuple else _merge([_RunReader([rows])], fold, explain)
