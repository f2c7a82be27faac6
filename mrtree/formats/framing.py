"""Finds where records end. Splitting and reading both ask here, so they cannot disagree.

A record is one line, with one exception: in a table, a line that leaves a quote open runs on if it
begins a well-formed row. If it does not, it stands alone, so an unclosed quote costs one line.

Invariant: bytes that were cut at a record's end give the same records alone as inside their file.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from mrtree.blocks.kernel import compiled

LIMIT = 64 << 20  # bytes of a line or a record
TOO_LONG = "longer than 64 MB, the limit for a line or a record"

_SPARE_CELLS = 16  # a ragged row is still one row; without any bound, stray quotes take quadratic time
_native = compiled("mrtree.formats._rows")


@cache
def all_but(kept: bytes) -> bytes:
    """Return what `bytes.translate` must delete to leave only `kept`."""
    return bytes(byte for byte in range(256) if byte not in kept)


def count_lines_in_python(data: bytes) -> int:
    return data.count(b"\n")


def has_odd_line_in_python(data: bytes, quote: bytes) -> bool:
    """Return whether any line holds an odd number of quotes."""
    marks = data.translate(None, all_but(quote + b"\n"))
    return marks.count(quote * 2) * 2 != marks.count(quote)


count_lines = _native.count_lines if _native else count_lines_in_python
_has_odd_line = _native.has_odd_line if _native else has_odd_line_in_python


def _any_number(pattern: bytes) -> bytes:
    """Return `pattern*` with a small stack. `*+` would do, but is broken on groups before Python 3.11.5."""
    return rb"(?:(?>(?:%b){1,1000}))*" % pattern


class Quoting:
    """Finds the rows of a table that span lines, because of quotes or an escaped line feed."""

    def __init__(
        self,
        delimiter: str,
        width: int,
        spaced: bool,
        quote: str | None = '"',
        escape: str | None = None,
        comment: str | None = None,
    ) -> None:
        self._quote, self._escape = (quote or "").encode(), (escape or "").encode()
        mark, q, e = re.escape(delimiter.encode()), re.escape(self._quote), re.escape(self._escape)

        def run(stops: bytes, escaped: bytes) -> bytes:
            """Return a pattern for text up to one of `stops`. An escape hides one of `escaped`."""
            text = rb"[^%b%b]*+" % (stops, e)
            return text + _any_number(e + escaped + text) if e else text

        in_line = run(q + rb"\n", rb"[^\n]")
        whole_line = in_line + (_any_number(q + in_line + q + in_line) if q else b"")
        if comment:
            whole_line = rb"%b[^\n]*+|%b" % (re.escape(comment.encode()), whole_line)
        if delimiter.isascii():
            cell = run(mark + rb"\n", rb"[\s\S]")
        else:
            cell = _any_number((e + rb"[\s\S]|" if e else b"") + rb"(?!%b)[^\n]" % mark)
        if q:
            inside = run(q, rb"[\s\S]")
            quoted = rb"%b%b%b(?:%b|\Z)" % (q, inside, _any_number(q + q + inside), q)
            cell = rb"%b%b|%b" % (b" *" if spaced else b"", quoted, cell)
        # These are compiled on first use, by `re`'s cache: most tables never need them.
        self._row = rb"(?>%b)(?:%b(?>%b)){0,%d}\r*" % (cell, mark, cell, width + _SPARE_CELLS)
        self._closed_rows = rb"(?>(?:%b|%b)\n){1,1000}" % (whole_line, self._row)
        self._record = rb"(%b|%b|[^\n]*+)\n" % (whole_line, self._row)

    def may_run_on(self, piece: bytes) -> bool:
        """Return False if each line of a piece is surely a row by itself."""
        if self._escape and self._escape in piece:
            return True
        return bool(self._quote) and self._quote in piece and _has_odd_line(piece, self._quote)

    def open_line(self, data: bytes, start: int, stop: int) -> int:
        """Return the start of the first line that may run on, and whose row does not end by `stop`."""
        closed_rows = re.compile(self._closed_rows).match
        while start < stop and (rows := closed_rows(data, start, stop)):
            start = rows.end()
        return start

    def row_end(self, data: bytes, start: int) -> int | None:
        """Return where the row at such a line ends, or None if it is still open where the data ends."""
        stop = data.rfind(b"\n", start, start + LIMIT + 1) + 1
        row = re.compile(self._row).match(data, start, stop)
        assert row  # the pattern also matches an empty string
        if row.end() == stop:
            return None
        return data.index(b"\n", row.end() if data[row.end()] == 10 else start) + 1

    def rows(self, piece: bytes) -> list[bytes]:
        """Return the records of a piece, without their last line feeds."""
        return re.findall(self._record, piece) if self.may_run_on(piece) else piece.split(b"\n")[:-1]


class Overlong(bytes):
    """Part of a line that is over the limit. Its last part ends in a line feed."""


class Framer:
    """Cuts blocks into pieces of whole records. A last line that lacks its line feed is given one."""

    def __init__(self, blocks: Iterator[bytes], quoting: Quoting | None) -> None:
        self._blocks = self._terminated(blocks)
        self._quoting = quoting
        self._data = b""
        self._at = 0
        self._overlong = False
        self._added_line_feed = False

    @property
    def gave_own_line_feed(self) -> bool:
        """Whether the last piece ended in a line feed that the data does not have."""
        return self._added_line_feed and self._at == len(self._data)

    def take(self, size: int) -> bytes:
        """Return records, at most up to the first that ends `size` bytes on or later. Empty at the end."""
        end = self._lines_end(min(size, LIMIT))
        if end <= self._at:
            return self._fragment()
        piece = self._data[self._at : end]
        if self._quoting and self._quoting.may_run_on(piece):
            length = self._rows_length(self._quoting, len(piece))
            piece = self._data[self._at : self._at + length]
        self._at += len(piece)
        return piece

    def _lines_end(self, size: int) -> int:
        """Return where to stop in the buffer: 0 at the end of the data, or at a line over the limit."""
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
        """Return `length`, or more if a row runs on past it."""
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

    def _terminated(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        last = b"\n"
        for last in filter(None, blocks):
            yield last
        if not last.endswith(b"\n"):
            self._added_line_feed = True
            yield b"\n"
