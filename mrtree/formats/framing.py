"""Where records end. The splitter and the readers both ask here, so they cannot disagree.

A record is one line, with one exception: in a table, a line with an odd number of quotes runs on if it
begins a well-formed row. If it does not, it stands alone, so an unclosed quote costs one line.

Invariant: bytes that were cut at a record's end frame the same alone as they do inside their file.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

LIMIT = 64 << 20  # bytes of a line or a record
TOO_LONG = "longer than 64 MB, the limit for a line or a record"

_SPARE_CELLS = 16  # a ragged row is still one row; without any bound, stray quotes take quadratic time


@cache
def all_but(kept: bytes) -> bytes:
    """What `bytes.translate` must delete to leave only `kept`."""
    return bytes(byte for byte in range(256) if byte not in kept)


_NOT_QUOTES = all_but(b'"\n')


def _any_number(pattern: bytes) -> bytes:
    """`pattern*` with a small stack. Not `*+`, which is broken on groups before Python 3.11.5."""
    return rb"(?:(?>(?:%b){1,1000}))*" % pattern


_EVEN_LINE = rb'[^"\n]*+' + _any_number(rb'"[^"\n]*+"[^"\n]*+')
_QUOTED = rb'"[^"]*+%b(?:"|\Z)' % _any_number(rb'""[^"]*+')


class Quoting:
    """Finds the rows of a table that span lines."""

    def __init__(self, delimiter: str, width: int, spaced: bool) -> None:
        mark = re.escape(delimiter.encode())
        plain = rb"[^%b\n]*+" % mark if delimiter.isascii() else _any_number(rb"(?!%b)[^\n]" % mark)
        cell = rb"(?>%b%b|%b)" % (b" *" if spaced else b"", _QUOTED, plain)
        # Compiled on first use, by `re`'s cache: most tables never need them.
        self._row = rb"%b(?:%b%b){0,%d}\r*" % (cell, mark, cell, width + _SPARE_CELLS)
        self._closed_rows = rb"(?>(?:%b|%b)\n){1,1000}" % (_EVEN_LINE, self._row)
        self._record = rb"(%b|%b|[^\n]*+)\n" % (_EVEN_LINE, self._row)

    def open_line(self, data: bytes, start: int, stop: int) -> int:
        """The start of the first line with an odd number of quotes whose row does not end by `stop`."""
        closed_rows = re.compile(self._closed_rows).match
        while start < stop and (rows := closed_rows(data, start, stop)):
            start = rows.end()
        return start

    def row_end(self, data: bytes, start: int) -> int | None:
        """Where the row at such a line ends. None if a quote is still open where the data's lines do."""
        stop = data.rfind(b"\n", start, start + LIMIT + 1) + 1
        row = re.compile(self._row).match(data, start, stop)
        assert row  # it matches nothing, at least
        if row.end() == stop:
            return None
        return data.index(b"\n", row.end() if data[row.end()] == 10 else start) + 1

    def rows(self, piece: bytes) -> list[bytes]:
        """The records of a piece, without their last line feeds."""
        return re.findall(self._record, piece) if _has_odd_line(piece) else piece.split(b"\n")[:-1]


def _has_odd_line(piece: bytes) -> bool:
    if b'"' not in piece:
        return False
    marks = piece.translate(None, _NOT_QUOTES)
    return marks.count(b'""') * 2 != marks.count(b'"')


class Overlong(bytes):
    """Part of a line that is over the limit. Its last part ends in a line feed."""


class Framer:
    """Cuts blocks into pieces of whole records. A last line that lacks its line feed is given one."""

    def __init__(self, blocks: Iterator[bytes], quoting: Quoting | None) -> None:
        self._blocks = _terminated(blocks)
        self._quoting = quoting
        self._data = b""
        self._at = 0
        self._overlong = False

    def take(self, size: int) -> bytes:
        """Records, up to the first that ends `size` bytes on or later, or fewer. Empty at the end."""
        end = self._lines_end(min(size, LIMIT))
        if end <= self._at:
            return self._fragment()
        piece = self._data[self._at : end]
        if self._quoting and _has_odd_line(piece):
            length = self._rows_length(self._quoting, len(piece))
            piece = self._data[self._at : self._at + length]
        self._at += len(piece)
        return piece

    def _lines_end(self, size: int) -> int:
        """Where to stop in the buffer; 0 at the end of the data, or at a line that is over the limit."""
        while not self._overlong:
            data, at = self._data, self._at
            end = data.find(b"\n", at + size - 1, at + LIMIT + 1)
            if end >= 0 or (end := data.rfind(b"\n", at, at + LIMIT + 1)) >= 0:
                return end + 1
            if len(data) - at > LIMIT:
                self._overlong = True
            elif not self._grow():
                break
        return 0

    def _rows_length(self, quoting: Quoting, length: int) -> int:
        """`length`, or more if a row runs on past it."""
        done = 0
        while (odd := quoting.open_line(self._data, self._at + done, self._at + length) - self._at) < length:
            while (end := quoting.row_end(self._data, self._at + odd)) is None:
                if len(self._data) - self._at - odd > LIMIT or not self._grow():
                    end = self._data.index(b"\n", self._at + odd) + 1
                    break
            done = end - self._at
        return max(done, length)

    def _fragment(self) -> bytes:
        if self._at == len(self._data) and not self._grow():
            return b""
        start, end = self._at, self._data.find(b"\n", self._at) + 1
        self._overlong = not end
        self._at = end or len(self._data)
        return Overlong(memoryview(self._data)[start : self._at])

    def _grow(self) -> bool:
        """Double what is left in the buffer, so that a long record is searched in linear time."""
        rest = self._data[self._at :]
        parts, added = [rest] if rest else [], 0
        for block in self._blocks:
            parts.append(block)
            added += len(block)
            if added > len(rest) or added + len(rest) > LIMIT:
                break
        self._data, self._at = b"".join(parts), 0
        return added > 0


def _terminated(blocks: Iterator[bytes]) -> Iterator[bytes]:
    last = b"\n"
    for last in filter(None, blocks):
        yield last
    if not last.endswith(b"\n"):
        yield b"\n"
