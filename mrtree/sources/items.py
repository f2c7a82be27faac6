"""The items of one leaf, in columns, so that a leaf of thousands of files costs no object for each.

Items are numbered through the whole stage, and `first` is the number of a leaf's first one.
"""

from __future__ import annotations

import pickle
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import field, replace
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from xxhash import xxh3_128_digest

from mrtree.blocks.codec import PROTOCOL, BlockRef, Blocks, Run, decode_keys
from mrtree.deps import format_1
from mrtree.deps.keys import ItemFacts
from mrtree.frozen import frozen
from mrtree.plan.positions import ITEM
from mrtree.plan.tasks import Tallies
from mrtree.sources.stamps import PACKED, Stamp, identities
from mrtree.text import brief_repr

DIGEST = 16  # bytes
_SPLIT_LINE = 2  # the index of that field of a `formats.Split`


class InputLocation(NamedTuple):
    """Where a call's argument came from, as a failure names it."""

    input: str | None
    line: int | None = None
    key: str | None = None


@frozen
class ListedItems:
    """Items that come from the job's inputs: values, whole files, and the splits of files."""

    names: list[str]  # all the splits of one input have its name
    roots: list[tuple[int, str]]  # (the index of its first item, the INPUT argument that it came from)
    single: bool  # whether each item is one call
    has_lines: bool = False
    stamps: bytes = b""  # packed; values have none
    versions: bytes = b""  # a hash that identifies each item, where its stamp does not
    digests: bytes = b""  # the hash of each whole file, if they have been hashed
    digest_kind: int = 0  # see `ItemFacts.content_kind`
    splits: dict[int, tuple[object, ...]] = field(
        default_factory=dict
    )  # by index: a `formats.Split`'s fields
    errors: dict[int, str] = field(default_factory=dict)  # by index: why an input could not be probed
    parts: frozenset[int] = frozenset()  # the indexes of the splits that are not all of their input
    # These belong to one run, and are not stored.
    first: int = 0
    numbered: bool = False  # whether results depend on an item's number
    stdin: str | None = None  # the file that holds the input "-"

    def dump(self) -> bytes:
        columns = (
            self.stamps,
            self.versions,
            self.digests,
            self.digest_kind,
            self.splits,
            self.errors,
            self.parts,
        )
        joined = "\0".join(self.names) if self.names else None
        return pickle.dumps((joined, self.roots, self.single, self.has_lines, *columns), PROTOCOL)

    @classmethod
    def load(
        cls, data: bytes, first: int = 0, numbered: bool = False, stdin: str | None = None
    ) -> ListedItems:
        joined, *columns = pickle.loads(data)
        items = cls([] if joined is None else joined.split("\0"), *columns)
        return replace(items, first=first, numbered=numbered, stdin=stdin)

    @property
    def count(self) -> int:
        return len(self.names)

    def input(self, item: int) -> str:
        return self.names[item - self.first]

    name = input

    def location(self, item: int) -> str:
        """Return where an input's bytes are, which differs from its name only for stdin."""
        name = self.input(item)
        return self.stdin if self.stdin and name == "-" else name

    def stamp(self, item: int) -> Stamp:
        return PACKED.unpack_from(self.stamps, (item - self.first) * PACKED.size)

    def root(self, item: int) -> str:
        return self._roots(item - self.first, item - self.first + 1)[0][1]

    def _roots(self, a: int, b: int) -> list[tuple[int, str]]:
        first = max(bisect_right(self.roots, a, key=itemgetter(0)) - 1, 0)
        some = self.roots[first : bisect_left(self.roots, b, key=itemgetter(0))]
        return [(max(at - a, 0), root) for at, root in some]

    def facts(self, start: int, stop: int) -> ItemFacts:
        """Return the hashes that the cache keys of the items from `start` to `stop` are made of."""
        a, b = start - self.first, stop - self.first
        names = "\0".join(self.names[a:b]).encode(errors="surrogatepass") + b"\0%d" % (b - a)
        stamps = b""
        if self.single and self.stamps:
            stamps = identities(self.stamps[a * PACKED.size : b * PACKED.size])
        versions = self.versions[a * DIGEST : b * DIGEST] or stamps or names
        lines = (
            [self.splits[at][_SPLIT_LINE] for at in range(a, b) if at in self.splits] if self.splits else []
        )
        return ItemFacts(
            xxh3_128_digest(versions),
            xxh3_128_digest(names + b"\0%d" % start if self.numbered else names),
            xxh3_128_digest(ascii(lines).encode()),
            xxh3_128_digest(ascii(self._roots(a, b)).encode()),
            xxh3_128_digest(self.digests[a * DIGEST : b * DIGEST]),
            self.digest_kind,
            xxh3_128_digest(stamps) if self.versions and stamps else b"",
        )

    def format_1_key(self, start: int, stop: int, keys: format_1.Format1Keys, checksum: bool) -> bytes:
        """Return the key that format 1 gave these items, which must be values or whole files."""
        a, b = start - self.first, stop - self.first
        marks = [
            format_1.mark(
                self.location(self.first + at),
                self.stamp(self.first + at),
                self.versions[at * DIGEST : (at + 1) * DIGEST] if checksum or self.names[at] == "-" else None,
            )
            for at in (range(a, b) if self.stamps else ())
        ]
        return keys.items(self.names[a:b], marks, self._roots(a, b), start if self.numbered else None)

    def place(self, position: int, blocks: Blocks | None = None) -> InputLocation:
        item, offset = divmod(position, ITEM)
        if not self.has_lines:
            return InputLocation(self.input(item))
        split = self.splits.get(item - self.first)
        first_line = split[_SPLIT_LINE] if split else 1
        assert isinstance(first_line, int)
        return InputLocation(self.input(item), first_line + offset)


@frozen
class StoredItems:
    """Items that are rows in the store: the result of the stage before, or the objects of a library call."""

    names: list[str]
    runs: list[Run]  # one for each item
    single: bool = False  # whether each item is one call, and not one for each row
    are_objects: bool = False
    first: int = 0

    @classmethod
    def of(cls, named_runs: Sequence[tuple[str, Run]], single: bool = False) -> StoredItems:
        """Make an item of each run that has rows or, with `single`, one item of them all."""
        if single:
            return cls(["all"], [tuple(chain.from_iterable(run for _, run in named_runs))], single=True)
        return cls([name for name, run in named_runs if run], [run for _, run in named_runs if run])

    @classmethod
    def by_keys(cls, run: Run, single: bool = False) -> StoredItems:
        """Make the items of a sorted run that was written for a later stage."""
        items: list[list[BlockRef]] = [[]]
        for ref in run:
            items[-1].append(ref)
            if ref.ends_item:
                items.append([])
        return cls.of([(ascii(refs[-1].last), tuple(refs)) for refs in items if refs], single)

    @property
    def count(self) -> int:
        return len(self.runs)

    def name(self, item: int) -> str:
        return self.names[item - self.first]

    def run(self, item: int) -> Run:
        return self.runs[item - self.first]

    def facts(self, start: int, stop: int) -> ItemFacts:
        runs = map(self.run, range(start, stop))
        joined = b"/".join(b"".join(ref.digest or ref.id for ref in run) for run in runs)
        return ItemFacts(xxh3_128_digest(joined))

    def format_1_key(self, start: int, stop: int, keys: format_1.Format1Keys, checksum: bool) -> bytes:
        return self.facts(start, stop).versions

    def place(self, position: int, blocks: Blocks) -> InputLocation:
        item, offset = divmod(position, ITEM)
        for ref in () if self.single else self.run(item):
            if offset < ref.rows:
                key = decode_keys(blocks.get(ref.id))[offset]
                if self.are_objects:
                    return InputLocation(f"item {key}")
                return InputLocation(None, key=brief_repr(key))
            offset -= ref.rows
        return InputLocation(None)

    def slice(self, start: int, stop: int) -> StoredItems:
        a, b = start - self.first, stop - self.first
        return replace(self, names=self.names[a:b], runs=self.runs[a:b], first=start)


Items = ListedItems | StoredItems


class LeafItems(NamedTuple):
    """What the coordinator holds of a leaf's items. Listed ones stay in a block until they are needed."""

    items: bytes | StoredItems  # the id of that block
    facts: ItemFacts
    tallies: Tallies = ()  # what the readers left out above the first record of its inputs

    def load(self, blocks: Blocks, first: int, numbered: bool, stdin: str | None) -> Items:
        if isinstance(self.items, StoredItems):
            return self.items
        return ListedItems.load(blocks.get(self.items), first, numbered, stdin)
