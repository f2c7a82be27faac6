"""Chooses which shards of a tree get a row, when there is room for only a few.

Running and failed shards get rows, with their ancestors, as far as the room goes. The siblings between them
are collapsed into one row. The cost follows the number of rows, not the size of the tree.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise, zip_longest

from mrtree.plan.events import ShardState
from mrtree.views.progress import STATES, ShardProgress, StageProgress


@dataclass(frozen=True)
class CollapsedShards:
    """A row that stands for the children `start` to `stop` of a shard."""

    parent: ShardProgress
    start: int
    stop: int

    @property
    def items(self) -> int:
        children = self.parent.shard.children
        return children[self.stop - 1].stop - children[self.start].start

    @property
    def done(self) -> float:
        return sum(self.parent.child_done[self.start : self.stop])

    def states(self) -> dict[ShardState, int]:
        count = self.parent.child_states.count
        return {state: n for code, state in enumerate(STATES) if (n := count(code, self.start, self.stop))}


Row = tuple[str, ShardProgress | CollapsedShards]  # the lines that lead to it, and what it shows


def outline(stage: StageProgress, room: int, unfold: bool = False) -> list[Row]:
    """Return at most `room` rows, starting with the root's. `unfold` gives spare rows to its children."""
    rest = (stage.node(child.path) for child in stage.root.shard.children[: room if unfold else 0])
    wanted = list(dict.fromkeys(chain(islice(_by_interest(stage, room), room), rest)))

    def rows(opened: int) -> list[Row]:
        below: defaultdict[ShardProgress | None, list[int]] = defaultdict(list)
        for node in wanted[:opened]:
            below[node.parent].append(node.index)
        return [("", stage.root), *_rows(stage, stage.root, below, "")]

    if len(everything := rows(len(wanted))) <= room:
        return everything
    return rows(max(bisect_right(range(len(wanted)), room, key=lambda opened: len(rows(opened))) - 1, 0))


def _by_interest(stage: StageProgress, room: int) -> Iterator[ShardProgress]:
    """Yield each shard worth a row, after its parent. Running and failed ones take turns."""
    running = chain(map(stage.node, islice(stage.calls, room)), islice(stage.running.values(), room))
    seen: set[ShardProgress] = set()
    for node in chain.from_iterable(zip_longest(running, reversed(stage.failing))):
        for each in reversed(list(node.lineage())) if node else ():
            if each not in seen:
                seen.add(each)
                yield each


def _rows(
    stage: StageProgress, parent: ShardProgress, below: dict[ShardProgress | None, list[int]], lead: str
) -> Iterator[Row]:
    if parent not in below:
        return
    total = len(parent.shard.children)
    for start, stop in _spans(below[parent], total):
        branch, onward = ("└─ ", "   ") if stop == total else ("├─ ", "│  ")
        if stop - start > 1:
            yield lead + branch, CollapsedShards(parent, start, stop)
        else:
            child = stage.node(parent.shard.children[start].path)
            yield lead + branch, child
            yield from _rows(stage, child, below, lead + onward)


def _spans(opened: Iterable[int], total: int) -> Iterator[tuple[int, int]]:
    """Cut the range from 0 to `total` so that each opened index is alone."""
    return pairwise(sorted({0, total, *(edge for index in opened for edge in (index, index + 1))}))
