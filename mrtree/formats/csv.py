"""CSV and TSV tables, as records or as chunks that each have the header."""

from __future__ import annotations

import math
import re

from mrtree.errors import CallError
from mrtree.formats import ranges
from mrtree.formats.batches import COMMENT, EMPTY, SKIPPED, TITLE, Opened, Split
from mrtree.formats.header import Header, find_header, is_plainly_a_table
from mrtree.formats.protocol import Request, unpack
from mrtree.formats.rows import CsvReader
from mrtree.formats.text import TABLE_SUFFIXES
from mrtree.sources.streams import undecodable


def split(request: Request) -> list[Split] | None:
    header = _pass_header(request)
    # The header's place is not in the layout: a new title above it changes no record.
    layout = request.layout("csv", header._replace(lines=0, above=0))
    return ranges.cut(request, layout, header.quoting())


def read(request: Request, split: Split | None, first: int, stop: float) -> Opened:
    header = Header.from_json(unpack(split)[1]) if split else _pass_header(request)
    reader = CsvReader(header, request.reading.encoding)
    body = ranges.body(request, split)
    if request.mode.chunks:
        size = math.inf if split else request.split_size
        batches = ranges.chunks(body, size, reader.header_line(), header.quoting(), reader.tidy)
    else:
        batches = ranges.records(body, reader.batches, first, stop, header.quoting(), size=reader.piece_size)
    return Opened(batches, body.fallible, header.delimiter, body.left_out)


def looks_like_a_table(request: Request) -> bool:
    """Return whether text that has no suffix to go by plainly starts with a table's header."""
    try:
        return is_plainly_a_table(request.text.sample()[0])
    except CallError:
        return False


def _pass_header(request: Request) -> Header:
    """Find the table's layout, and move the request's text to its first row of data."""
    request.refuse(["sheet"], "not a workbook but text")
    text, reading = request.text, request.reading
    text.refuse_only_zeros()
    while text.line < (reading.skip or 0) and text.pass_line(SKIPPED):
        pass
    while reading.comment and any(map(text.starts_with, (reading.comment, "\n", "\r\n"))):
        text.pass_line(COMMENT if text.starts_with(reading.comment) else EMPTY)
    sample, whole = text.sample()
    usual = TABLE_SUFFIXES.get(request.suffix, ",")
    header = find_header(sample, reading, usual, request.mode.records, text.line)
    lines = sample.split("\n", header.above if header else -1)
    if header is None:
        if not whole:
            raise CallError("no header in its first rows, which are all empty")
        header = Header(",", (), False, len(lines), len(lines))
    if re.search("[\0\udc80-\udcff]", "".join(filter(None, header.names))):
        raise CallError(undecodable(reading.encoding, " text in the header"))
    for line in lines[: header.above]:
        is_comment = line.startswith(("#", reading.comment or "#"))
        text.pass_line(COMMENT if is_comment else TITLE if line.strip('",;|\t\r ') else EMPTY)
    for _ in range(header.above, header.lines):
        text.pass_line(None)
    return header
