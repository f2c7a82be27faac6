"""The tree of shards over a stage's items, and where it is cut.

Boundaries come from hashes of names, not from positions, so one new item disturbs its own leaf, now and
then a neighbour, and their ancestors. A shard of at most B children ends after the child with the smallest
hash among its 0.75·B-th to B-th, and each level salts the hash anew. The idea is Incoop's, and that of the
prolly trees of Noms and Dolt.

A leaf's end depends only on the items up to it, so mapping can start before the last input is listed. The
levels above are built once all leaves are known. Only a file's base name is hashed, so a folder that is
moved keeps its leaves. Timing never moves a cut.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

# Large leaves merge less, and small ones redo less when an item changes. So leaves grow along the inputs.
_LEAF_SIZES = ((100_000, 8192), (4_000, 1024), (400, 256), (0, 40))  # from this item on, so many at most
_LEAF_BYTES = 24 << 20


class Leaf(NamedTuple):
    """A leaf as the scheduler is given it."""

    items: int
    inputs: int = 0  # that begin in it
    size: int = 0  # in bytes
    first: str = ""  # the names of its first and last item
    last: str = ""
    spans: Sequence[int] | None = None  # see `positions.Spans`
    data: Any = None  # where its items are, which the scheduler never looks at
    cut_name: str = ""  # what the levels above are cut by, if that is not `last`


@dataclass(frozen=True, eq=False, slots=True)
class Shard:
    """A node of the tree. It covers the items `start` to `stop`, and a leaf has level 1."""

    path: str
    level: int
    start: int
    stop: int
    children: tuple[Shard, ...] = field(default=(), repr=False)

    @property
    def items(self) -> int:
        return self.stop - self.start

    def walk(self) -> Iterator[Shard]:
        """Yield this shard and all below it, parents first, in input order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def leaves(self) -> list[Shard]:
        return [shard for shard in self.walk() if not shard.children]


def default_leaf_size(first_item: int) -> int:
    """Return the most items that a leaf may have, by where it starts."""
    return next(size for start, size in _LEAF_SIZES if first_item >= start)


def shard_end(start: int, most: int, name: Callable[[int], str], salt: int = 0) -> int:
    """Return where a shard ends that begins at child `start`, given that more than `most` children follow."""
    ends = range(start + max(most * 3 // 4, min(most, 2)), start + most + 1)
    names = [name(end - 1).encode(errors="surrogatepass") for end in ends]
    hashes = [xxh3_64_intdigest(it[it.rfind(b"/") + 1 :], salt) for it in names]
    least = min(hashes)
    tied = [at for at, it in enumerate(hashes) if it == least]  # as when every folder holds a data.csv
    return ends[min(tied, key=lambda at: xxh3_64_intdigest(b"/".join(names[at].split(b"/")[-2:]), salt))]


def cut(count: int, name: Callable[[int], str], most: int, salt: int = 0) -> list[int]:
    """Return where each shard over `count` children ends."""
    ends = [0]
    while count - ends[-1] > most:
        ends.append(shard_end(ends[-1], most, name, salt))
    return [*ends[1:], count]


def cut_by_size(sizes: Sequence[int], name: Callable[[int], str], most: int) -> list[int]:
    """Return where each leaf over items of these sizes ends. One large item is a leaf by itself."""
    if len(sizes) <= most and sum(sizes) <= _LEAF_BYTES:
        return [len(sizes)]
    before, ends = [0, *accumulate(sizes)], [0]
    while True:
        start = ends[-1]
        fitting = max(1, min(most, bisect_right(before, before[start] + _LEAF_BYTES) - 1 - start))
        if start + fitting >= len(sizes):
            return [*ends[1:], len(sizes)]
        ends.append(shard_end(start, fitting, name))


def tree_over(leaf_ends: Sequence[int], names: Sequence[str], fan_in: int) -> Shard:
    """Return the root over leaves that end at these items, and whose last items have these names."""
    levels = [leaf_ends]  # for each level, where its shards end, counted in the level below
    while len(names) > 1:
        levels.append(cut(len(names), names.__getitem__, fan_in, salt=len(levels)))
        names = [names[end - 1] for end in levels[-1]]

    def shard(path: str, level: int, index: int) -> Shard:
        ends = levels[level - 1]
        start, stop = ends[index - 1] if index else 0, ends[index]
        if level == 1:
            return Shard(path or "/", 1, start, stop)
        children = tuple(shard(f"{path}/{at - start}", level - 1, at) for at in range(start, stop))
        return Shard(path or "/", level, children[0].start, children[-1].stop, children)

    return shard("", len(levels), 0)
