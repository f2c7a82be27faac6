"""Cutting a large merge into key ranges that can run side by side."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from mrtree.blocks.codec import BlockRef, Run
from mrtree.blocks.keys import Rank, rank
from mrtree.blocks.writer import PICKLED_ROWS

# A range takes well under a second, so that little is lost with it, and does not depend on -j, so that a
# stored one is found again.
_ROWS = 400_000
_BYTES = 8 << 20
_PACKED_SHARE = 0.35  # of the cost, for a packed block. It merges faster, and each range reads some again
WIDEST = 80  # runs that are merged at once; each holds a block in memory


class KeyRange(NamedTuple):
    """The keys from `low` up to but not `high`. None leaves that side open."""

    low: Rank | None
    high: Rank | None
    runs: tuple[Run, ...]  # only the blocks that can hold its keys


def _size(ref: BlockRef) -> float:
    return max(ref.rows / _ROWS, ref.size / _BYTES)


def _cost(ref: BlockRef) -> float:
    return _size(ref) * (_PACKED_SHARE if ref.rows > PICKLED_ROWS else 1)


def sorted_runs(blocks: Run) -> list[Run]:
    """Split a partial's blocks into sorted runs. A new run begins wherever the keys fall."""
    falls = [at for at, (a, b) in enumerate(pairwise(blocks), 1) if rank(b.first) <= rank(a.last)]
    return [blocks[start:stop] for start, stop in pairwise([0, *falls, len(blocks)])]


def key_ranges(runs: Sequence[Run]) -> list[KeyRange]:
    """Cut the merge of some runs into one range if it is small, or an even number of about equal cost."""
    refs = [ref for run in runs for ref in run]
    if sum(map(_size, refs)) <= 0.25:
        return [KeyRange(None, None, tuple(runs))]
    total = sum(map(_cost, refs))
    share = total / (2 * ceil(total / 2))
    bounds: list[Rank] = []
    filled = 0.0
    for first, cost in sorted((rank(ref.first), _cost(ref)) for ref in refs):
        if filled >= share * (len(bounds) + 1) and (not bounds or first > bounds[-1]):
            bounds.append(first)
        filled += cost
    return [
        KeyRange(low, high, tuple(filter(None, (within(run, low, high) for run in runs))))
        for low, high in pairwise([None, *bounds, None])
    ]


def within(run: Run, low: Rank | None, high: Rank | None) -> Run:
    """Return the blocks of a run that can hold keys of a range."""
    start = bisect_left(run, low, key=lambda ref: rank(ref.last)) if low else 0
    stop = bisect_left(run, high, key=lambda ref: rank(ref.first)) if high else len(run)
    return run[start:stop]
