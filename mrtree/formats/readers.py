"""From an item to the arguments of a mapper, for `each="line"`, `"record"` and `"chunk"`.

An unreadable record costs only itself. What spoils the whole item (a truncated archive, a rewritten file)
is a `CallError`, and unless the item is `fallible` it is raised before the first batch.
"""

from __future__ import annotations

import codecs
import io
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from xxhash import xxh3_128

from mrtree.errors import CallError
from mrtree.formats.batches import BadRecord, Batch, gather
from mrtree.formats.csv import CsvReader, header_line
from mrtree.formats.framing import TOO_LONG, Framer, Overlong
from mrtree.formats.layout import Layout, find_body, to_utf8
from mrtree.formats.splits import Split
from mrtree.plan.stage import Reading
from mrtree.sources.file import Chunk
from mrtree.sources.stamps import CHANGED, Stamp
from mrtree.sources.streams import content, span, undecodable

__all__ = ["Batch", "Opened", "line_of", "read"]

_READ_AHEAD = 8 << 20
_PIECE = 32 * 1024  # a batch of this much stays in the processor's cache while it is mapped


@dataclass(frozen=True)
class Opened:
    batches: Iterator[Batch]
    fallible: bool  # whether `batches` may still raise after it has yielded
    delimiter: str | None  # of a table
    line: Callable[[int], int | None]  # `line_of` for this item


def line_of(name: str, range: Split | None, each: str, offset: int) -> int | None:
    """The line on which a call's record begins. In a JSON array, the number of the element."""
    if each not in ("line", "record"):
        return None
    return offset + (range.line if range else 1)


def read(
    name: str,
    location: str,
    stamp: Stamp,
    range: Split | None,
    each: str,
    reading: Reading,
    first: int,
    stop: int | None,
    split_size: int,
) -> Opened:
    """The calls of an item with `first <= offset < stop`."""
    if range:
        layout, offset = Layout.unpack(range.layout), 0
        blocks = to_utf8(_checked(location, range), reading.encoding)
    else:
        layout, blocks, offset, _ = find_body(name, content(name, location, stamp), each, reading)
    # A range is one chunk, which is in memory whole anyway.
    blocks, fallible = _read_ahead(blocks, math.inf if range and each == "chunk" else _READ_AHEAD)
    end = math.inf if stop is None else stop
    if each == "chunk":
        batches = _chunks(blocks, layout, math.inf if range else split_size)
    elif layout.format == "json":
        batches = _elements(blocks, reading.encoding)
        batches = batches if fallible else iter(list(batches))
    else:
        batches = _records(blocks, layout, reading.encoding, offset, first, end)
    if first or stop is not None:
        batches = (batch.within(first, end) for batch in batches)
    return Opened(
        (batch for batch in batches if batch.arguments or batch.bad),
        fallible,
        layout.header.delimiter if layout.header else None,
        partial(line_of, name, range, each),
    )


def _checked(location: str, range: Split) -> Iterator[bytes]:
    hasher = xxh3_128()
    with io.FileIO(location) as file:
        for block in span(file.fileno(), range.start, range.stop):
            hasher.update(block)
            yield block
    if hasher.digest() != range.digest:
        raise CallError(CHANGED)


def _read_ahead(blocks: Iterator[bytes], most: float) -> tuple[Iterator[bytes], bool]:
    """The same blocks, and whether there are more than `most` bytes of them."""
    ahead, size = [], 0
    for block in blocks:
        ahead.append(block)
        size += len(block)
        if size > most:
            return chain(iter(ahead), blocks), True
    return iter(ahead), False


def _records(
    blocks: Iterator[bytes], layout: Layout, encoding: str | None, offset: int, first: int, stop: float
) -> Iterator[Batch]:
    parse = _parser(layout, encoding)
    framer = Framer(blocks, layout.quoting())
    while offset < stop and (piece := framer.take(_PIECE)):
        if type(piece) is Overlong:
            if piece.endswith(b"\n"):
                yield Batch([], [], [(offset, TOO_LONG)])
                offset += 1
        elif offset < first and offset + (lines := piece.count(b"\n")) <= first:
            offset += lines
        else:
            batch = parse(piece, offset)
            offset = batch.offsets.stop if type(batch.offsets) is range else offset + piece.count(b"\n")
            yield batch
    deque(blocks, maxlen=0)  # only its end shows that the item is sound


def _parser(layout: Layout, encoding: str | None) -> Callable[[bytes, int], Batch]:
    if layout.header:
        return CsvReader(layout.header, encoding).parse
    if layout.format == "jsonl":
        from mrtree.formats.json import parse_lines

        return partial(parse_lines, encoding=encoding)
    return partial(_lines, encoding=encoding)


def _lines(piece: bytes, offset: int, encoding: str | None) -> Batch:
    if b"\r" in piece:
        piece = piece.replace(b"\r\n", b"\n")
    try:
        lines = piece.decode().split("\n")
    except UnicodeDecodeError:
        return gather(enumerate((_line(line, encoding) for line in piece.split(b"\n")[:-1]), offset))
    lines.pop()
    return Batch(range(offset, offset + len(lines)), lines, [])


def _line(line: bytes, encoding: str | None) -> str | BadRecord:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return BadRecord(undecodable(encoding))


def _elements(blocks: Iterator[bytes], encoding: str | None) -> Iterator[Batch]:
    from mrtree.formats.json import as_record, documents

    records: list[tuple[int, Any]] = []
    size = 0
    try:
        for offset, (value, length) in enumerate(documents(codecs.iterdecode(blocks, "utf-8"))):
            records.append((offset, as_record(value)))
            size += length
            if size >= _PIECE:
                yield gather(records)
                records, size = [], 0
    except UnicodeDecodeError:
        raise CallError(undecodable(encoding)) from None
    yield gather(records)


def _chunks(blocks: Iterator[bytes], layout: Layout, split_size: float) -> Iterator[Batch]:
    header = header_line(layout.header) if layout.header else b""
    for offset, pieces in enumerate(_runs(Framer(blocks, layout.quoting()), split_size)):
        if pieces:
            yield Batch([offset], [Chunk(b"".join([header, *pieces]))], [])
        else:
            yield Batch([], [], [(offset, f"a line is {TOO_LONG}")])


def _runs(framer: Framer, split_size: float) -> Iterator[list[bytes]]:
    """Pieces, grouped as the splitter would group them. An empty group stands for a line over the limit."""
    pieces: list[bytes] = []
    size = 0
    while piece := framer.take(int(min(split_size - size, _READ_AHEAD))):
        overlong = type(piece) is Overlong
        if not overlong:
            pieces.append(piece)
            size += len(piece)
        if pieces and (overlong or size >= split_size):
            yield pieces
            pieces, size = [], 0
        if overlong and piece.endswith(b"\n"):
            yield []
    if pieces:
        yield pieces
