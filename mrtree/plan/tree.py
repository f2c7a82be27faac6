"""The tree of shards over a stage's items.

Boundaries come from hashes of item names, not from positions, so one new item disturbs its own leaf,
now and then a neighbour, and their ancestors. A shard of at most B children ends after the child with the
smallest hash among its 0.75·B-th to B-th; each level salts the hash anew. The idea is Incoop's, and that of
the prolly trees of Noms and Dolt.

Every leaf is at the same level, and the tree depends on the names and the two limits alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest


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
        """This shard and all below it, parents first, in input order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def leaves(self) -> list[Shard]:
        return [shard for shard in self.walk() if not shard.children]


def build_tree(count: int, name: Callable[[int], str], leaf_size: int, fan_in: int) -> Shard:
    """The root of the tree over `count` items. Its level is the depth."""
    levels: list[list[int]] = []  # for each level, where its shards end, counted in the level below
    last_items: Sequence[int] = range(count)
    while not levels or len(last_items) > 1:
        ends = _cut(last_items, name, fan_in if levels else leaf_size, salt=len(levels))
        levels.append(ends)
        last_items = [last_items[end - 1] for end in ends if end]

    def shard(path: str, level: int, index: int) -> Shard:
        ends = levels[level - 1]
        start, stop = ends[index - 1] if index else 0, ends[index]
        if level == 1:
            return Shard(path or "/", 1, start, stop)
        children = tuple(shard(f"{path}/{at - start}", level - 1, at) for at in range(start, stop))
        return Shard(path or "/", level, children[0].start, children[-1].stop, children)

    return shard("", len(levels), 0)


def _cut(last_items: Sequence[int], name: Callable[[int], str], most: int, salt: int) -> list[int]:
    def rank(end: int) -> int:
        return xxh3_64_intdigest(name(last_items[end - 1]).encode(errors="surrogatepass"), salt)

    least = max(most * 3 // 4, min(most, 2))
    ends, end = [], 0
    while len(last_items) - end > most:
        end = min(range(end + least, end + most + 1), key=rank)
        ends.append(end)
    return [*ends, len(last_items)]


# A new leaf size rebuilds nearly every leaf, so the default has few steps, far apart.
_LEAF_SIZES = {1: 0, 6: 0, 40: 0, 256: 2_000, 2048: 20_000, 8192: 500_000}  # size: from how many items on
_LEAF_BYTES = 24 << 20


def default_leaf_size(count: int, total_bytes: int) -> int:
    """Large leaves merge less. Small ones redo less when a cheap item changes."""
    mean = total_bytes / max(count, 1)
    fitting = [size for size, least in _LEAF_SIZES.items() if count >= least and size * mean <= _LEAF_BYTES]
    return max(fitting, default=1)
