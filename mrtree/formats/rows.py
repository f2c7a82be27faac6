"""The rows of a table as dicts.

`CsvReader.record` defines what a row means. The quicker paths only recognise rows in which it would find
nothing to remark on, and do those in bulk: in compiled code (`_rows.pyx`) where that is built, and else
with `str.split` or the `csv` module.
"""

from __future__ import annotations

import csv
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Any

from mrtree import text
from mrtree.blocks.kernel import compiled
from mrtree.formats.batches import COMMENT, EMPTY, REPEATED_HEADER, BadRecord, Batch, Cells, LeftOut, gather
from mrtree.formats.framing import Framer, all_but, count_lines
from mrtree.formats.header import Header, dialect
from mrtree.formats.header_evidence import trimmed
from mrtree.formats.ranges import PIECE
from mrtree.formats.text import MARK
from mrtree.sources.streams import undecodable

Record = dict[str, Any]
_Maker = Callable[[Iterable[Sequence[Any]]], list[Record]]

_LAZY_PIECE = 1 << 20  # compiled code makes each dict only when it is used, so its batches can be large
_native = compiled("mrtree.formats._rows")


class CsvReader:
    """Turns the rows under one header into batches."""

    def __init__(self, header: Header, encoding: str | None) -> None:
        self._header, self._encoding = header, encoding
        self._delimiter, self._names, self._width = header.delimiter, header.names, len(header.names)
        self._least = max((at + 1 for at, name in enumerate(self._names) if name is not None), default=0)
        self._named = [at for at, name in enumerate(self._names) if name is not None]
        self._unnamed = [at for at, name in enumerate(self._names) if name is None]
        places = map(self._names.index, header.columns) if header.columns else self._named
        # A mapper's string constants are interned, so looking them up then needs no comparison.
        self._fields = tuple((sys.intern(self._names[at] or ""), at) for at in places)
        self._quoting = header.quoting()
        self._dialect = dialect(header.quote, header.escape)
        self._quote, self._comment = (header.quote or "").encode(), (header.comment or "").encode()
        # One cell is enough to tell most rows from the header.
        self._tell_at, self._tell = next(((at, it) for at, it in enumerate(header.repeats) if it), (-1, ""))
        is_simple = self._delimiter.isascii() and not header.spaced and not header.escape
        self._can_split = is_simple and self._width > 1
        self._skeleton = self._delimiter.encode() * (self._width - 1) + b"\n"
        self._scanner = self._make_scanner() if _native and is_simple and self._named else None
        self.piece_size = _LAZY_PIECE if self._scanner else PIECE

    def _make_scanner(self) -> Any:
        wanted = {at: name for name, at in self._fields}
        self._keys = tuple(map(wanted.get, range(self._width)))
        return _native.Scanner(
            delimiter=self._delimiter.encode(),
            quote=self._quote,
            comment=self._comment,
            named=bytes(name is not None for name in self._names),
            tell_at=self._tell_at,
            tell=self._tell.encode(),
            spans_lines=not self._header.doubts_quotes,
        )

    def batches(self, piece: bytes, offset: int) -> Iterator[Batch]:
        """Yield the batches of some whole rows, the first of which is on the line `offset`."""
        if not self._scanner:
            yield self.parse(piece, offset)
            return
        batch, end = self._scan(piece, offset)
        yield batch
        if end < len(piece):  # an unusual row costs the speed of its neighbours only
            offset += count_lines(piece[:end])
            framer = Framer(iter([piece[end:]]), self._quoting)
            while part := framer.take(PIECE):
                batch, end = self._scan(part, offset)
                yield batch if end == len(part) else self.parse(part, offset)
                offset += count_lines(part)

    def _scan(self, piece: bytes, offset: int) -> tuple[Batch, int]:
        """Return a batch of the usual rows at the start of a piece, and where they end."""
        data, count, end, lines = self._scanner.scan(piece, offset)  # type: ignore[union-attr]
        records = _native.Records(data, count, self._keys, dict.fromkeys(dict(self._fields)), Cells)
        return Batch(lines or range(offset, offset + count), records, raw=records.raw), end

    def parse(self, piece: bytes, offset: int) -> Batch:
        """Return the batch of some whole rows, without compiled code."""
        is_usual = not self._may_hold_comment(piece) and (piece.isascii() or MARK.encode() not in piece)
        return (is_usual and self._split(piece, offset)) or self._by_rows(piece, offset, is_usual)

    def _may_hold_comment(self, piece: bytes) -> bool:
        return bool(self._comment) and (piece.startswith(self._comment) or b"\n" + self._comment in piece)

    def _may_hold_header(self, piece: bytes) -> bool:
        # Quoting changes how a name is spelled, but not the runs of letters in it.
        return bool(self._tell) and all(word in piece for word in _words(self._header.repeats))

    def _split(self, piece: bytes, offset: int) -> Batch | None:
        """Return the batch of rows that have the right width and no quote, by one `split`."""
        if not self._can_split or (self._quote and self._quote in piece):
            return None
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n")
        skeleton = piece.translate(None, all_but(self._skeleton[:1] + b"\n\r"))
        count, width = len(skeleton) // self._width, self._width
        if skeleton != self._skeleton * count:
            return None
        try:
            cells = piece.replace(b"\n", self._skeleton[:1]).decode().split(self._delimiter)
        except UnicodeDecodeError:
            return None
        cells.pop()
        if not self._are_records(piece, lambda column: cells[column::width]):
            return None
        rows = zip(*[iter(cells)] * width, strict=False)
        return Batch(range(offset, offset + count), dict_maker(self._fields, width)(rows))

    def _by_rows(self, piece: bytes, offset: int, is_usual: bool) -> Batch:
        lines = count_lines(piece)
        rows = self._quoting.rows(piece)
        offsets: Sequence[int] = range(offset, offset + lines)
        if len(rows) < lines:
            offsets = list(accumulate((row.count(b"\n") + 1 for row in rows[:-1]), initial=offset))
            is_usual = is_usual and not self._header.doubts_quotes
        if is_usual and self._width > 1 and not self._header.escape:
            try:
                table = list(self._reader(map(bytes.decode, rows)))
                if len(table) == len(rows) and self._are_records(
                    piece, lambda column: map(itemgetter(column), table)
                ):
                    return Batch(offsets, dict_maker(self._fields, self._width)(table))
            except (csv.Error, ValueError, IndexError):
                pass
        return gather(zip(offsets, map(self.record, rows), strict=True))

    def _are_records(self, piece: bytes, column: Callable[[int], Iterable[str]]) -> bool:
        """Return whether no row is empty or the header, and no cell lies in a column without a name."""
        if self._may_hold_header(piece) and self._tell.strip() in map(str.strip, column(self._tell_at)):
            return False
        named = self._named
        if not all(column(named[0])) and not all(map(any, zip(*map(column, named), strict=True))):
            return False
        return not any(any(column(at)) for at in self._unnamed)

    def _reader(self, rows: Iterable[str]) -> Iterator[list[str]]:
        spaced = self._header.spaced
        return csv.reader(
            rows, delimiter=self._delimiter, skipinitialspace=spaced, strict=True, **self._dialect
        )

    def _cells(self, line: str) -> list[str]:
        return next(self._reader([line + "\n" if self._header.escape else line.rstrip("\r")]))

    def record(self, row: bytes) -> Record | BadRecord | LeftOut:
        """Return what one row stands for."""
        if kind := self._other_line(row):
            return LeftOut(kind)
        try:
            line = row.decode()
            cells = self._cells(line)
        except UnicodeDecodeError:
            return BadRecord(undecodable(self._encoding))
        except csv.Error as error:
            if "new-line" in str(error):
                return BadRecord("a carriage return inside a cell that is not in quotes")
            cells = line.rstrip("\r").split("\t")  # many programs write TSV with no quoting at all
            if self._delimiter != "\t" or len(cells) != self._width or self._may_escape(line):
                return BadRecord(self._bad_quote(line))
        if self._header.doubts_quotes and "\n" in line and (count := self._rows_without_quoting(line)):
            return BadRecord(
                f"a quote joins {count} lines that each look like a whole row; pass --quote none if they "
                "are rows, or --quote '\"' if they are one"
            )
        return self.of_cells(cells, line)

    def of_cells(self, cells: list[str], line: str = "") -> Record | BadRecord | LeftOut:
        """Return what a row of cells stands for. A message takes its advice from `line`, its text."""
        if not any(cells) or (len(cells) != max(2, self._width) and not "".join(cells).strip()):
            return LeftOut(EMPTY)
        if not self._least <= len(cells) <= self._width:
            return BadRecord(self._ragged(len(cells), line))
        if any(cells[at].strip() for at in self._unnamed if at < len(cells)):
            return BadRecord(
                "a cell lies in a column that has no name; name it with --header --names, or pass --tolerate"
            )
        return {name: cells[at] for name, at in self._fields}

    def _other_line(self, row: bytes) -> str | None:
        """Return the kind of a row that is a comment or a repeated header."""
        if self._comment and row.startswith(self._comment):
            return COMMENT
        if self._may_hold_header(row):
            try:
                if trimmed(self._cells(row.decode().removeprefix(MARK))) == self._header.repeats:
                    return REPEATED_HEADER
            except (csv.Error, UnicodeDecodeError):
                pass
        return None

    def _rows_without_quoting(self, line: str) -> int:
        """Return how many lines a row has, if each has the header's width when quotes mean nothing."""
        widths = [part.count(self._delimiter) + 1 for part in line.split("\n") if part.strip()]
        return len(widths) if self._width > 1 and set(widths) == {self._width} and len(widths) > 1 else 0

    def _may_escape(self, line: str) -> bool:
        """Return whether a row that is not well formed would be so if a backslash escaped its quotes."""
        if self._header.escape or f"\\{self._header.quote}" not in line:
            return False
        try:
            options = dialect(self._header.quote, "\\")
            return (
                len(next(csv.reader([line + "\n"], delimiter=self._delimiter, strict=True, **options)))
                == self._width
            )
        except (csv.Error, ValueError):
            return False

    def _bad_quote(self, line: str) -> str:
        if self._may_escape(line):
            return "a backslash stands before a quote; if it escapes the quote, pass --escape '\\'"
        quote = self._header.quote
        if not quote:
            return "the row ends in an escape character"
        return (
            f"a quote is not closed, or text follows it; inside quotes, write {quote} as {quote * 2}, or "
            "pass --quote none"
        )

    def _ragged(self, cells: int, line: str) -> str:
        found = f"{text.count(cells, 'cell')} where the header has {self._least}"
        if line.startswith("#"):
            return f"{found}; if the line is a comment, pass --comment '#'"
        if self._may_escape(line) or (not self._header.escape and f"\\{self._delimiter}" in line):
            return f"{found}; if a backslash escapes the next character, pass --escape '\\'"
        if line.count(self._delimiter) + 1 == self._width:
            return f"{found}; if quotes mean nothing in this file, pass --quote none"
        if self._header.quote == '"' and re.search(rf"(^|{re.escape(self._delimiter)})'", line):
            return f'{found}; if cells are in single quotes, pass --quote "\'"'
        fix = f"quote cells that hold {self._delimiter!r}" if cells > self._least else "add the missing ones"
        return f"{found}; {fix}, or pass --delimiter or --tolerate"

    def tidy(self, piece: bytes) -> tuple[bytes, list[str]]:
        """Return whole rows without the comments and repeated headers among them, and the kind of each."""
        if not self._may_hold_comment(piece) and not self._may_hold_header(piece):
            return piece, []
        rows = self._quoting.rows(piece)
        kinds = list(map(self._other_line, rows))
        kept = (row + b"\n" for row, kind in zip(rows, kinds, strict=True) if not kind)
        return b"".join(kept), list(filter(None, kinds))

    def header_line(self) -> bytes:
        """Return the line that each chunk starts with."""
        if not self._header.has_names:
            return b""
        line = io.StringIO()
        if self._header.quote or self._header.escape:
            csv.writer(line, delimiter=self._delimiter, lineterminator="\n", **self._dialect).writerow(
                self._names
            )
        else:
            line.write(self._delimiter.join(name or "" for name in self._names) + "\n")
        return line.getvalue().encode(errors="surrogateescape")


@lru_cache(maxsize=16)
def _words(names: tuple[str, ...]) -> tuple[bytes, ...]:
    """Return the runs of letters and digits in some names, the longest first, since it is the rarest."""
    return tuple(
        sorted({word.encode() for word in re.findall(r"\w+", " ".join(names))}, key=len, reverse=True)
    )


@lru_cache(maxsize=16)
def dict_maker(fields: tuple[tuple[str, int], ...], width: int) -> _Maker:
    """Return a function that makes a dict of each row, from the name and the column of each field.

    It is a comprehension with a dict display, which is three times as fast as `dict(zip())`, and it raises
    ValueError on a ragged row. Only numbers go into its source, never the names.
    """
    cells = "".join(f"cell{at}, " for at in range(width))
    items = ", ".join(f"name{at}: cell{at}" for _, at in fields)
    scope = {f"name{at}": name for name, at in fields}
    maker: _Maker = eval(f"lambda rows: [{{{items}}} for ({cells}) in rows]", scope)
    return maker
