"""Plain text, as single lines or as chunks of lines."""

from __future__ import annotations

import math
from functools import partial

from mrtree.formats import ranges
from mrtree.formats.batches import BadRecord, Batch, Opened, Split, gather
from mrtree.formats.modes import TABLE_SETTINGS
from mrtree.formats.protocol import Request
from mrtree.sources.streams import undecodable


def split(request: Request) -> list[Split] | None:
    request.refuse(TABLE_SETTINGS, "JSON")  # with one of these, any other text would be a table
    return ranges.cut(request, request.layout("lines"))


def read(request: Request, split: Split | None, first: int, stop: float) -> Opened:
    request.refuse(TABLE_SETTINGS, "JSON")
    body = ranges.body(request, split)
    if request.mode.chunks:
        batches = ranges.chunks(body, math.inf if split else request.split_size)
    else:
        batches = ranges.records(body, partial(_parse, encoding=request.reading.encoding), first, stop)
    return Opened(batches, body.fallible, None, body.left_out)


def _parse(piece: bytes, offset: int, encoding: str | None) -> list[Batch]:
    if b"\r" in piece:
        piece = piece.replace(b"\r\n", b"\n")
    try:
        lines = piece.decode().split("\n")
    except UnicodeDecodeError:
        return [gather(enumerate((_line(line, encoding) for line in piece.split(b"\n")[:-1]), offset))]
    lines.pop()
    return [Batch(range(offset, offset + len(lines)), lines)]


def _line(line: bytes, encoding: str | None) -> str | BadRecord:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return BadRecord(undecodable(encoding))
