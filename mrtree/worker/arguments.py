"""The arguments of a task's calls, read from its items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from mrtree import formats
from mrtree.blocks.codec import Blocks, Run, decode
from mrtree.blocks.held import in_memory
from mrtree.errors import CallError
from mrtree.formats import Batch, Mode, Opened, Split
from mrtree.plan.positions import ITEM, items_touched
from mrtree.plan.stage import Stage
from mrtree.sources.file import listed_files
from mrtree.sources.inputs import Input, prefetched
from mrtree.sources.items import Items, ListedItems, StoredItems
from mrtree.sources.stamps import PACKED
from mrtree.worker.context import RunContext


class ItemSlice(NamedTuple):
    """One item or a part of one; or, where each item is one call, any number of items."""

    start: int
    stop: int
    open: Callable[[], Opened]
    apart: bool = False  # whether it gets checkpoints of its own however quick it is
    stream: bool = False  # whether another task could go on with it only by reading it from its start

    @property
    def base(self) -> int:
        """The position that offsets count from."""
        return self.start // ITEM * ITEM


def item_slices(
    items: Items, start: int, stop: int, stage: Stage, run: RunContext, reads: set[int] | None = None
) -> Iterator[ItemSlice]:
    """Yield the parts of the items from the position `start` to `stop`, in order.

    A `File` among the arguments adds its flags to `reads` if it is ever pickled.
    """
    mode = formats.mode(stage.each)
    if isinstance(items, StoredItems):
        for item, first, last in _parts(start, stop):
            rows = partial(_rows, items.run(item), mode, first - item * ITEM, last - item * ITEM, run.link)
            yield ItemSlice(first, last, rows)
    elif items.single:
        yield from _whole_inputs(items, start // ITEM, stop // ITEM, stage, run, reads)
    else:
        yield from _read_inputs(items, list(_parts(start, stop)), stage, run)


def _parts(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield each item that a range touches, with the start and stop of the part that lies in it."""
    for item in range(*items_touched(start, stop)):
        yield item, max(start, item * ITEM), min(stop, (item + 1) * ITEM)


def _refuse(why: str) -> Opened:
    raise CallError(why)


def _whole_inputs(
    items: ListedItems, start: int, stop: int, stage: Stage, run: RunContext, reads: set[int] | None
) -> Iterator[ItemSlice]:
    failed = sorted(item for at in items.errors if start <= (item := items.first + at) < stop)
    for end in (*failed, stop):
        if start < end:
            yield ItemSlice(start * ITEM, end * ITEM, partial(_inputs, items, start, end, stage, run, reads))
        if end < stop:
            yield ItemSlice(end * ITEM, (end + 1) * ITEM, partial(_refuse, items.errors[end - items.first]))
        start = end + 1


def _inputs(
    items: ListedItems, start: int, stop: int, stage: Stage, run: RunContext, reads: set[int] | None
) -> Opened:
    a, b = start - items.first, stop - items.first
    arguments: Iterable[Any] = (names := items.names[a:b])
    if items.stamps:
        locations = list(map(items.location, range(start, stop))) if items.stdin else None
        stamps = items.stamps[a * PACKED.size : b * PACKED.size]
        arguments = listed_files(names, locations, stamps, stage.reading.encoding, run.sources, reads)
    return Opened(iter([Batch(range(0, len(names) * ITEM, ITEM), arguments)]))


def split_of(items: ListedItems, item: int) -> Split | None:
    fields: Any = items.splits.get(item - items.first)
    return Split(*fields) if fields else None


def _read_inputs(
    items: ListedItems, parts: list[tuple[int, int, int]], stage: Stage, run: RunContext
) -> Iterator[ItemSlice]:
    def input_of(item: int) -> Input:
        return Input(items.input(item), items.location(item), items.stamp(item), run.sources)

    split_size = run.config.options.split_size or formats.mode(stage.each).split_size
    numbers = (item - items.first for item, _, _ in parts)
    whole = (at + items.first for at in numbers if at not in items.splits and at not in items.errors)
    upcoming = prefetched(map(input_of, whole))
    for item, first, last in parts:
        if error := items.errors.get(item - items.first):
            yield ItemSlice(first, last, partial(_refuse, error))
            continue
        split, base = split_of(items, item), item * ITEM
        input, end = input_of(item) if split else next(upcoming), None if last - base == ITEM else last - base
        read = partial(
            formats.read,
            input,
            split,
            stage.each,
            stage.reading,
            first - base,
            end,
            split_size,
            run.reader_scratch,
        )
        # A large split has checkpoints of its own, which are found again wherever its lines turn up.
        apart = bool(split) and (item - items.first in items.parts or items.stamp(item)[0] > split_size // 64)
        yield ItemSlice(first, last, read, apart=apart, stream=not split)


def _rows(run: Run, mode: Mode, first: int, stop: int, blocks: Blocks) -> Opened:
    if mode.streams:
        rows = chain.from_iterable(zip(*decode(blocks.get(ref.id), blocks), strict=True) for ref in run)
        return Opened(iter([Batch([0], [rows])]))
    return Opened(_row_batches(run, mode, first, stop, blocks))


def _row_batches(run: Run, mode: Mode, first: int, stop: int, blocks: Blocks) -> Iterator[Batch]:
    before = 0
    for ref in run:
        offsets = range(max(first, before), min(stop, before + ref.rows))
        if offsets:
            keys, values = decode(blocks.get(ref.id), blocks)
            wanted = slice(offsets.start - before, offsets.stop - before)
            keys, values = keys[wanted], values[wanted]
            if mode.loads_values:
                keys, values = in_memory((keys, values))
            yield Batch(offsets, values if mode.objects else zip(keys, values, strict=True))
        before += ref.rows
