"""Spreadsheets, on python-calamine. A record holds the strings that a CSV file of the sheet would hold."""

from __future__ import annotations

import datetime
import io
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from mrtree import text
from mrtree.errors import CallError
from mrtree.formats.batches import (
    COMMENT,
    EMPTY,
    REPEATED_HEADER,
    SKIPPED,
    TITLE,
    Batch,
    Counts,
    LeftOut,
    Opened,
    Split,
    gather,
)
from mrtree.formats.header import Header, find_sheet_header, unique_names
from mrtree.formats.header_evidence import trimmed
from mrtree.formats.protocol import Request, library
from mrtree.formats.rows import CsvReader

calamine = library("python_calamine", "reading a spreadsheet", "excel")

_MOST_CELLS = 50_000_000  # a sheet is in memory whole
_BATCH_ROWS = 1024


class _Sheet(NamedTuple):
    name: str
    header: Header
    rows: list[list[Any]]  # from the first row of data on
    line: int  # how many rows lie above them
    left_out: Counts
    digest: bytes


def split(request: Request) -> list[Split]:
    sheet = _sheet(request)
    layout = request.layout("excel", [sheet.name, sheet.line, sheet.header, request.reading.decimal])
    return [
        Split(0, request.input.size, sheet.line + 1, len(sheet.rows), sheet.digest, layout, sheet.left_out)
    ]


def read(request: Request, split: Split | None, first: int, stop: float) -> Opened:
    sheet = _sheet(request)
    batches = _batches(sheet, 0 if split else sheet.line, first, stop, request.reading.decimal)
    return Opened(batches, left_out=() if split else sheet.left_out)


def _batches(sheet: _Sheet, offset: int, first: int, stop: float, decimal: str | None) -> Iterator[Batch]:
    reader, header = CsvReader(sheet.header, None), sheet.header

    def record(values: list[Any]) -> Any:
        cells = list(map(_cell_with_comma if decimal == "," else _cell, values))
        if _is_comment(cells, header.comment):
            return LeftOut(COMMENT)
        if header.repeats and trimmed(cells) == header.repeats:
            return LeftOut(REPEATED_HEADER)
        return reader.of_cells(cells)

    end = int(min(len(sheet.rows), stop - offset))
    for start in range(max(0, first - offset), end, _BATCH_ROWS):
        yield gather(
            enumerate(map(record, sheet.rows[start : min(end, start + _BATCH_ROWS)]), offset + start)
        )


def _is_comment(cells: list[str], prefix: str | None) -> bool:
    return prefix is not None and bool(cells) and cells[0].startswith(prefix)


def _sheet(request: Request) -> _Sheet:
    request.refuse(("encoding", "delimiter", "quote", "escape"), "a workbook")
    key = request.input.name, request.input.stamp[:5], request.reading
    return request.scratch.latest("sheet", key, lambda: _load(request))


def _load(request: Request) -> _Sheet:
    reading, data = request.reading, b"".join(request.input.content())
    name, rows = _rows(data, reading.sheet)
    skipped = min(reading.skip or 0, len(rows))

    def shown() -> Iterator[list[str]]:
        for values in rows[skipped:]:
            cells = list(map(_cell, values))
            yield [] if _is_comment(cells, reading.comment) else cells

    left = len(rows) - skipped
    header = find_sheet_header(shown(), reading, skipped) or Header(",", (), False, left, left)
    left_out = Counter([SKIPPED] * skipped)
    for values in rows[skipped : skipped + header.above]:
        cells = list(map(_cell, values))
        left_out[COMMENT if _is_comment(cells, reading.comment) else TITLE if any(cells) else EMPTY] += 1
    line, header = skipped + header.lines, header._replace(comment=reading.comment)
    if None in header.names and not reading.names:
        header = _with_sparse_columns(header, rows[line:])
    return _Sheet(name, header, rows[line:], line, tuple(left_out.items()), xxh3_128_digest(data))


def _with_sparse_columns(header: Header, rows: list[list[Any]]) -> Header:
    """Keep each nameless column that has data anywhere, such as one remark beside the table."""
    names = [
        "" if name is None and any(_cell(row[at]).strip() for row in rows if at < len(row)) else name
        for at, name in enumerate(header.names)
    ]
    return header._replace(names=tuple(unique_names(names)))


def _rows(data: bytes, wanted: str | None) -> tuple[str, list[list[Any]]]:
    """Return the name of the sheet to read, and all its rows, without the empty columns at the left."""
    if data.lstrip().startswith(b"<"):
        raise CallError("is HTML or XML under a spreadsheet's name; open it and save it as .xlsx or CSV")
    try:
        sheet = _choose(calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)), wanted)
        if sheet is None or sheet.start is None:
            return "", []
        if sheet.height * sheet.width > _MOST_CELLS:
            raise CallError(f"its sheet has over {_MOST_CELLS:,} cells, which is the limit; save it as CSV")
        return sheet.name, [[] for _ in range(sheet.start[0])] + sheet.to_python()
    except calamine.PasswordError:
        raise CallError("is protected by a password; save it without one") from None
    except BaseException as error:
        # Some damage makes the library panic, which raises a class that cannot be imported.
        if (
            not isinstance(error, calamine.CalamineError | OSError)
            and type(error).__name__ != "PanicException"
        ):
            raise
        raise CallError(f"damaged, or not a spreadsheet: {error}") from None


def _choose(book: Any, wanted: str | None) -> Any:
    """Return the sheet that --sheet names, or else the only one that has data."""
    sheets = [it for it in book.sheets_metadata if it.typ == calamine.SheetTypeEnum.WorkSheet]

    def listed(names: list[str]) -> str:
        return text.shorten(", ".join(map(repr, names)), 300)

    if wanted is not None:
        if wanted not in (names := [it.name for it in sheets]):
            raise CallError(f"--sheet names {wanted!r}, but its sheets are {listed(names)}")
        return book.get_sheet_by_name(wanted)
    filled = [sheet for it in sheets if (sheet := book.get_sheet_by_name(it.name)).start is not None]
    if len(filled) > 1:
        raise CallError(f"several sheets have data: {listed([it.name for it in filled])}; pass --sheet")
    return filled[0] if filled else None


def _cell_with_comma(value: Any) -> str:
    return _cell(value).replace(".", ",") if type(value) is float else _cell(value)


def _cell(value: Any) -> str:
    kind = type(value)
    if kind is str:
        return str(value)
    if kind is float:
        # A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3. Whole numbers keep all of theirs.
        return str(int(value)) if value.is_integer() and abs(value) < 1e21 else f"{value:.15g}"
    if kind is bool:
        return "TRUE" if value else "FALSE"
    if kind is datetime.timedelta:
        seconds = abs(value).total_seconds()
        clock = f"{seconds // 3600:.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60:06.3f}".removesuffix(".000")
        return "-" + clock if value.days < 0 else clock
    return str(value.isoformat() if isinstance(value, datetime.date | datetime.time) else value)
