"""A large input, cut into ranges at record boundaries.

Each range ends with the first record that brings it to the split size. So a cut depends on the bytes before
it, and a file that was appended to keeps all its ranges but the last.
"""

from __future__ import annotations

import codecs
import io
import os
from typing import NamedTuple

from xxhash import xxh3_128

from mrtree.formats.framing import Framer
from mrtree.formats.layout import find_body, is_utf8
from mrtree.plan.stage import Reading
from mrtree.sources.compression import BLOCK, compression
from mrtree.sources.streams import span


class Split(NamedTuple):
    """Whole records. A byte order mark, a title and a header lie in no range."""

    start: int
    stop: int
    line: int  # the number of its first line in the file
    lines: int
    digest: bytes
    layout: bytes  # what a reader needs from the head of the file


def default_split_size(each: str) -> int:
    return (8 if each == "chunk" else 4) << 20


def split(
    name: str, location: str, size: int, each: str, reading: Reading, split_size: int
) -> list[Split] | None:
    """At least one range, or None if the input can only be read from its start."""
    if compression(name, location):
        return None
    with io.FileIO(location) as file:
        fd = file.fileno()
        body = find_body(name, span(fd, 0, size), each, reading)
        if not body.in_place:
            return None
        start = _body_start(fd, size, body.line, reading)
        framer = Framer(span(fd, start, size), body.layout.quoting())
        line, layout = body.line + 1, body.layout.pack()
        ranges: list[Split] = []
        while start < size or not ranges:
            stop, lines, digest = _cut(framer, start, min(start + split_size, size), size)
            ranges.append(Split(start, stop, line, lines, digest, layout))
            start, line = stop, line + lines
        return ranges


def _body_start(fd: int, size: int, lines: int, reading: Reading) -> int:
    with open(fd, "rb", closefd=False) as file:
        if is_utf8(reading.encoding) and os.pread(fd, 3, 0) == codecs.BOM_UTF8:
            file.seek(3)
        for _ in range(lines):
            file.readline()
        return min(file.tell(), size)


def _cut(framer: Framer, at: int, goal: int, size: int) -> tuple[int, int, bytes]:
    hasher, lines, piece = xxh3_128(), 0, b"\n"
    while at < goal or not piece.endswith(b"\n"):
        piece = framer.take(max(1, min(goal - at, 2 * BLOCK)))
        lines += piece.count(b"\n")
        hasher.update(piece[: size - at])  # without the line feed that the framer may have added
        at += len(piece)
    return min(at, size), lines, hasher.digest()
