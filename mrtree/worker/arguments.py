"""From a task's items to the arguments of its calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from mrtree.blocks.codec import Blocks, Run, decode
from mrtree.blocks.held import in_memory
from mrtree.errors import CallError
from mrtree.plan.positions import ITEM, items_touched
from mrtree.plan.stage import Reading
from mrtree.sources.file import listed_file
from mrtree.sources.items import Items, ListedItems, StoredItems
from mrtree.sources.stamps import PACKED

# The offsets of some calls, their arguments, and (offset, why) for each unreadable record among them.
Batch = tuple[Sequence[int], Iterable[Any], Sequence[tuple[int, str]]]


class Feed(NamedTuple):
    batches: Iterable[Batch]
    fallible: bool = False  # whether the item may yet turn out bad as a whole
    delimiter: str | None = None


class ItemSlice(NamedTuple):
    """One item or a part of one; or, where each item is one call, any number of items."""

    start: int
    stop: int
    open: Callable[[], Feed]
    apart: bool = False  # whether it gets pieces of its own however quick it is
    stream: bool = False  # whether another task could go on with it only by reading it from its start

    @property
    def base(self) -> int:
        """The position that offsets count from."""
        return self.start // ITEM * ITEM


def sections(items: Items, start: int, stop: int, reading: Reading, blocks: Blocks) -> Iterator[ItemSlice]:
    if isinstance(items, ListedItems) and items.single:
        yield from _whole_inputs(items, start // ITEM, stop // ITEM, reading)
        return
    for item in range(*items_touched(start, stop)):
        base = item * ITEM
        first, last = max(start, base), min(stop, base + ITEM)
        if isinstance(items, StoredItems):
            yield ItemSlice(first, last, partial(_rows, items, item, first - base, last - base, blocks))
        else:
            # A range of a split file is a piece by itself, so an appended log maps only its tail.
            split = item in items.continued or item + 1 in items.continued
            read = partial(_read, items, item, first - base, last - base, reading)
            yield ItemSlice(first, last, read, apart=split, stream=item not in items.ranges)


def _whole_inputs(items: ListedItems, start: int, stop: int, reading: Reading) -> Iterator[ItemSlice]:
    for end in (*sorted(items.errors), stop):
        if start < end:
            yield ItemSlice(start * ITEM, end * ITEM, partial(_inputs, items.slice(start, end), reading))
        if end < stop:
            yield ItemSlice(end * ITEM, (end + 1) * ITEM, partial(_refuse, items.errors[end]))
        start = end + 1


def _refuse(why: str) -> Feed:
    raise CallError(why)


def _inputs(items: ListedItems, reading: Reading) -> Feed:
    arguments: Iterable[Any] = items.names
    if items.each == "file":
        everything = range(items.first, items.first + items.count)
        locations = map(items.location, everything) if items.stdin else items.names
        stamps = PACKED.iter_unpack(items.stamps)
        arguments = map(listed_file, items.names, locations, repeat(reading.encoding), stamps)
    return Feed([(range(0, items.count * ITEM, ITEM), arguments, ())])


def _read(items: ListedItems, item: int, first: int, stop: int, reading: Reading) -> Feed:
    from mrtree.formats.readers import read

    if item in items.errors:
        _refuse(items.errors[item])
    opened = read(
        *(items.input(item), items.location(item), items.stamp(item), items.ranges.get(item), items.each),
        *(reading, first, None if stop == ITEM else stop, items.split_size),
    )
    batches = ((batch.offsets, batch.arguments, batch.bad) for batch in opened.batches)
    return Feed(batches, opened.fallible, opened.delimiter)


def _rows(items: StoredItems, item: int, first: int, stop: int, blocks: Blocks) -> Feed:
    run = items.run(item)
    if items.each == "stream":
        rows = chain.from_iterable(zip(*decode(blocks.get(ref.id), blocks), strict=True) for ref in run)
        return Feed([([0], [rows], ())])
    return Feed(_row_batches(run, items.each, first, stop, blocks))


def _row_batches(run: Run, each: str, first: int, stop: int, blocks: Blocks) -> Iterator[Batch]:
    before = 0
    for ref in run:
        offsets = range(max(first, before), min(stop, before + ref.rows))
        if offsets:
            keys, values = decode(blocks.get(ref.id), blocks)
            wanted = slice(offsets.start - before, offsets.stop - before)
            keys, values = keys[wanted], values[wanted]
            if each == "pair":
                keys, values = in_memory((keys, values))
            yield offsets, values if each == "object" else zip(keys, values, strict=True), ()
        before += ref.rows
