"""A table's delimiter and header, from its first rows.

A row is passed over as a title only on evidence. Where there is none the first row is the header, so a
wrong guess shows as ragged rows and not as a quietly different answer.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from mrtree import text
from mrtree.errors import CallError
from mrtree.formats.framing import LIMIT

_SAMPLE_ROWS = 100
_TITLE_ROWS = 20
_SEP = re.compile(r'\s*"?sep=([^"\r\n])"?[,;\t ]*\r*\n', re.IGNORECASE)
_FIGURE = re.compile(r"\s*(?!(19|20)\d\d\s*$)[-+$€£]?\d[\d.,:/ T-]*%?\s*")  # a year may name a column


class Header(NamedTuple):
    delimiter: str
    names: tuple[str | None, ...]  # None for a column without a name or any data
    spaced: bool  # a space follows each delimiter
    lines: int  # how many lie above the first row of data


class _Row(NamedTuple):
    cells: list[str]
    filled: int  # its width without the empty cells at its end
    end: int  # the number of its last line
    gap: bool  # an empty row lies above it


class _Guess(NamedTuple):
    delimiter: str
    header: _Row
    body: list[_Row]

    @property
    def fit(self) -> float:
        """The share of rows that are as wide as the header."""
        return (1 + sum(map(self.fits, self.body))) / (1 + len(self.body))

    def fits(self, row: _Row) -> bool:
        return len(row.cells) >= self.header.filled and row.filled <= len(self.header.cells)


def find_header(head: str, delimiter: str | None, usual: str, strict: bool) -> tuple[Header, bool] | None:
    """The header, and whether this is plainly a table. None if there are no rows.

    `strict` refuses a header from which no records can be made.
    """
    csv.field_size_limit(max(LIMIT, csv.field_size_limit()))
    if hint := _SEP.match(head):
        delimiter = delimiter or hint[1]
        head = "\n" * hint[0].count("\n") + head[hint.end() :]
    marks = delimiter or dict.fromkeys(usual + ",;\t|")
    guesses = [
        _guess(mark, _rows(head, mark)) for mark in marks if mark in head or mark in (usual, delimiter)
    ]
    if None in guesses:
        return None
    guess = _best([guess for guess in guesses if guess], usual)
    cells = guess.header.cells
    spaced = guess.delimiter != " " and len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:])
    if spaced:
        guess = _guess(guess.delimiter, _rows(head, guess.delimiter, spaced)) or guess
    _check_quotes(head, guess)
    header = Header(guess.delimiter, _names(guess), spaced, guess.header.end)
    if strict:
        _check_names(header)
        _check_fit(guess)
    return header, _is_plainly_a_table(guess) and not spaced


def _is_plainly_a_table(guess: _Guess) -> bool:
    header = guess.header
    if header.filled < 2 or guess.fit < 1 or any(cell[:1].isdigit() for cell in header.cells):
        return False
    return header.filled > 2 or any(map(_has_figures, guess.body))


def _check_quotes(head: str, guess: _Guess) -> None:
    """The sample is read leniently, which lets an unclosed quote take the rows below it into the header."""
    if any("\n" in cell for cell in guess.header.cells):
        lines = islice(io.StringIO(head.replace("\r", "")), guess.header.end)
        try:
            list(csv.reader(lines, delimiter=guess.delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise CallError("a quote in its header or title is not closed") from None


def _check_fit(guess: _Guess) -> None:
    """One message for a wrong header, and not one for each of a million rows."""
    if len(guess.body) >= _TITLE_ROWS and not any(map(guess.fits, guess.body)):
        raise CallError(
            f"line {guess.header.end} was taken for the header and has "
            f"{text.count(guess.header.filled, 'cell')}, but the next row has {len(guess.body[0].cells)} "
            "and no other fits either; pass --delimiter, or put an empty line below a title"
        )


def _check_names(header: Header) -> None:
    name, times = Counter(name for name in header.names if name is not None).most_common(1)[0]
    if times > 1:
        what = f"are named {text.shorten(name, 60)!r}" if name else "have no name"
        raise CallError(
            f"line {header.lines}: {times} columns {what}; rename them, or if this is not the header, "
            "pass --delimiter or --each line"
        )


def _rows(head: str, delimiter: str, spaced: bool = False) -> list[_Row]:
    reader = csv.reader(io.StringIO(head.replace("\r", "")), delimiter=delimiter, skipinitialspace=spaced)
    rows, gap = [], False
    for cells in islice(reader, 10 * _SAMPLE_ROWS):
        filled = len(cells)
        while filled and not cells[filled - 1].strip():
            filled -= 1
        if filled:
            rows.append(_Row(cells, filled, reader.line_num, gap))
        gap = not filled
        if len(rows) == _SAMPLE_ROWS:
            break
    return rows


def _guess(delimiter: str, rows: list[_Row]) -> _Guess | None:
    if not rows:
        return None
    lengths = Counter(len(row.cells) for row in rows)
    wide = [length for length in lengths if length > 1] or [1]
    length = max(wide, key=lambda length: (lengths[length], length))
    width = max(row.filled for row in rows if len(row.cells) == length)
    at = next(at for at, row in enumerate(rows) if row.filled >= width and not _is_caption(rows, at))
    if not (0 < at <= _TITLE_ROWS and _are_titles(rows[:at], _Guess(delimiter, rows[at], rows[at + 1 :]))):
        at = 0
    return _Guess(delimiter, rows[at], rows[at + 1 :])


def _is_prose(row: _Row) -> bool:
    return row.filled > 1 and all(cell[:1] == " " for cell in row.cells[1 : row.filled])


def _has_figures(row: _Row) -> bool:
    return any(map(_FIGURE.fullmatch, row.cells))


def _is_caption(rows: list[_Row], at: int) -> bool:
    """Whether this is a title such as `Sales, by month` that happens to be as wide as the table."""
    if at + 1 == len(rows) or not _is_prose(rows[at]):
        return False
    below = rows[at + 1]
    return below.gap and below.filled >= rows[at].filled and not (_is_prose(below) or _has_figures(below))


def _are_titles(above: list[_Row], table: _Guess) -> bool:
    header = table.header
    if _has_figures(header) or table.fit <= 0.5 or not table.body:
        return False
    if any(row.filled > 1 and _FIGURE.fullmatch(row.cells[0]) for row in above):
        return False
    if header.gap:  # but not another table, above this one
        return sum(row.filled > 2 and not _is_prose(row) for row in above) < 2
    if any(row.filled * 2 > header.filled and not _is_prose(row) for row in above):
        return False
    if any(map(_has_figures, table.body)) or any(row.gap or row.filled < len(row.cells) for row in above):
        return True
    # All is text, so this may be one column whose values hold the delimiter.
    return " " in above[0].cells[0].strip() and table.fit == 1 and not _is_prose(header)


def _best(guesses: list[_Guess], usual: str) -> _Guess:
    wide = [guess for guess in guesses if len(guess.header.cells) > 1]
    if not wide:
        return guesses[0]
    fit = max(guess.fit for guess in wide)
    best, *rivals = (guess for guess in wide if guess.fit == fit)
    rivals = [rival for rival in rivals if rival.delimiter != "|"]
    if rivals and not best.delimiter == usual == "\t":
        raise CallError(
            f"its columns may be separated by {best.delimiter!r} or by {rivals[0].delimiter!r}; "
            "pass --delimiter"
        )
    return best


def _names(guess: _Guess) -> tuple[str | None, ...]:
    names = [cell.strip() for cell in guess.header.cells]
    if guess.body:  # a delimiter at the end of every row
        spare = min(len(row.cells) for row in guess.body) - len(names)
        names += [""] * spare if all(row.filled <= len(names) for row in guess.body) else []

    def has_data(column: int) -> bool:
        return any(column < row.filled and row.cells[column].strip() for row in guess.body)

    # A nameless column with data, such as the index that pandas writes, has the name "".
    return tuple(
        name or ("" if column < guess.header.filled and has_data(column) else None)
        for column, name in enumerate(names)
    )
