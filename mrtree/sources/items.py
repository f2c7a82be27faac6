"""A stage's items, in columns: a manifest of millions must not cost an object for each.

Items keep their numbers in a `slice`, which is the part that a task takes to its worker.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from mrtree.blocks.codec import BlockRef, Blocks, Run, decode_keys
from mrtree.plan.positions import ITEM, Spans
from mrtree.sources.stamps import PACKED, Stamp
from mrtree.text import brief_repr

if TYPE_CHECKING:
    from mrtree.formats.splits import Split

MARK = 24  # bytes that tell one state of an item from another: its size and times, or a hash of its content


class InputLocation(NamedTuple):
    """Where a call's argument came from, as a failure names it."""

    input: str | None
    line: int | None = None
    key: str | None = None


@dataclass(frozen=True)
class ListedItems:
    """The items of a manifest: values, files, and the ranges of split files."""

    each: str
    names: list[str]  # the ranges of one input all have its name
    roots: list[tuple[int, str]]  # (first item, the INPUT argument that it came from)
    stamps: bytes = b""
    marks: bytes = b""
    ranges: dict[int, Split] = field(default_factory=dict)
    continued: frozenset[int] = frozenset()  # the items that are not the first of their input
    errors: dict[int, str] = field(default_factory=dict)  # inputs that could not be looked at
    size: int = 0
    split_size: int = 0
    stdin: str | None = None  # the file that holds the input "-"
    rooted: bool = False  # whether the job can see an item's root, which is then part of the item
    numbered: bool = False  # likewise, its number
    first: int = 0

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def single(self) -> bool:
        return self.each in ("file", "value")

    @property
    def unit(self) -> tuple[str, int]:
        return "range" if self.continued else "input", self.count

    def spans(self) -> Spans:
        return Spans(self.count, None if self.single else list(map(self._span, range(self.count))))

    def _span(self, item: int) -> int:
        if part := self.ranges.get(item):
            return 1 if self.each == "chunk" else part.lines
        return -(self.stamp(item)[0] // (self.split_size if self.each == "chunk" else 64) + 1)

    def input(self, item: int) -> str:
        return self.names[item - self.first]

    def name(self, item: int) -> str:
        """What the tree is cut by."""
        return f"{self.input(item)}@{self.ranges[item].start}" if item in self.continued else self.input(item)

    def location(self, item: int) -> str:
        name = self.input(item)
        return self.stdin if self.stdin and name == "-" else name

    def stamp(self, item: int) -> Stamp:
        return PACKED.unpack_from(self.stamps, (item - self.first) * PACKED.size)

    def root(self, item: int) -> str:
        return self._roots(item, item + 1)[0][1]

    def _roots(self, start: int, stop: int) -> list[tuple[int, str]]:
        first = max(bisect_right(self.roots, start, key=itemgetter(0)) - 1, 0)
        return self.roots[first : bisect_left(self.roots, stop, key=itemgetter(0))]

    def digest(self, start: int, stop: int) -> bytes:
        a, b = start - self.first, stop - self.first
        hasher = xxh3_128("\0".join(self.names[a:b]).encode(errors="surrogatepass") + b"\0")
        hasher.update(self.marks[a * MARK : b * MARK])
        if self.rooted:
            hasher.update(
                ascii([(max(at - start, 0), root) for at, root in self._roots(start, stop)]).encode()
            )
        if self.numbered:
            hasher.update(b"%d" % start)
        return hasher.digest()

    def place(self, position: int, blocks: Blocks) -> InputLocation:
        item, offset = divmod(position, ITEM)
        if self.single:
            return InputLocation(self.input(item))
        from mrtree.formats.readers import line_of

        return InputLocation(
            self.input(item), line_of(self.input(item), self.ranges.get(item), self.each, offset)
        )

    def slice(self, start: int, stop: int) -> ListedItems:
        a, b, items = start - self.first, stop - self.first, range(start, stop)
        return replace(
            self,
            names=self.names[a:b],
            roots=self._roots(start, stop),
            stamps=self.stamps[a * PACKED.size : b * PACKED.size],
            marks=self.marks[a * MARK : b * MARK],
            ranges={item: self.ranges[item] for item in items if item in self.ranges} if self.ranges else {},
            continued=self.continued.intersection(range(start, stop + 1) if self.continued else ()),
            errors={item: self.errors[item] for item in items if item in self.errors} if self.errors else {},
            first=start,
        )


@dataclass(frozen=True)
class StoredItems:
    """Items that are rows in the store: the result of the stage before, or the objects of a library call."""

    each: str
    names: list[str]
    runs: list[Run]  # one for each item
    first: int = 0

    @classmethod
    def of(cls, each: str, named_runs: Sequence[tuple[str, Run]]) -> StoredItems:
        if each == "stream":
            return cls(each, ["all"], [tuple(chain.from_iterable(run for _, run in named_runs))])
        return cls(each, [name for name, run in named_runs if run], [run for _, run in named_runs if run])

    @classmethod
    def by_keys(cls, each: str, run: Run) -> StoredItems:
        """Of a run that was written for a later stage."""
        items: list[list[BlockRef]] = [[]]
        for ref in run:
            items[-1].append(ref)
            if ref.ends_item:
                items.append([])
        return cls.of(each, [(ascii(refs[-1].last), tuple(refs)) for refs in items if refs])

    @property
    def count(self) -> int:
        return len(self.runs)

    @property
    def single(self) -> bool:
        return self.each == "stream"

    @property
    def size(self) -> int:
        return sum(ref.size for run in self.runs for ref in run)

    @property
    def unit(self) -> tuple[str, int]:
        return {"group": "key", "pair": "pair"}.get(self.each, "item"), self.spans().total

    def spans(self) -> Spans:
        return Spans(self.count, None if self.single else [sum(ref.rows for ref in run) for run in self.runs])

    def name(self, item: int) -> str:
        return self.names[item - self.first]

    def run(self, item: int) -> Run:
        return self.runs[item - self.first]

    def digest(self, start: int, stop: int) -> bytes:
        runs = map(self.run, range(start, stop))
        return xxh3_128_digest(b"/".join(b"".join(ref.digest or ref.id for ref in run) for run in runs))

    def place(self, position: int, blocks: Blocks) -> InputLocation:
        item, offset = divmod(position, ITEM)
        for ref in () if self.single else self.run(item):
            if offset < ref.rows:
                key = decode_keys(blocks.get(ref.id))[offset]
                return (
                    InputLocation(f"item {key}")
                    if self.each == "object"
                    else InputLocation(None, key=brief_repr(key))
                )
            offset -= ref.rows
        return InputLocation(None)

    def slice(self, start: int, stop: int) -> StoredItems:
        a, b = start - self.first, stop - self.first
        return replace(self, names=self.names[a:b], runs=self.runs[a:b], first=start)


Items = ListedItems | StoredItems
