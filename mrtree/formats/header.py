"""The layout of a table, from its first rows: delimiter, titles, comments, header and column names.

This is the only place that decides a layout, for records, chunks, sheets and manifests alike. A row is
passed over only on evidence. Where there is none, the first row is the header, so a wrong guess shows as
ragged rows and not as a quietly different answer. What could be read in two ways is refused, with the flag
that settles it.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from mrtree import text
from mrtree.errors import CallError
from mrtree.formats.framing import LIMIT, Quoting
from mrtree.formats.header_evidence import (
    TITLE_ROWS,
    Guess,
    Row,
    best_guess,
    first_rows,
    guess_header,
    has_figures,
    holds_figures,
    is_prose,
    labels_figures,
    may_be_one_column,
    shape_of,
    starts_with_data,
    trimmed,
)
from mrtree.plan.stage import Reading

_SEP = re.compile(r'\s*"?sep=([^"\r\n])"?[,;\t ]*\r*\n', re.IGNORECASE)
_HASH_LINES = re.compile(r"(?:[ \t\r]*\n|#.*\n)*")


class Header(NamedTuple):
    """How to read the rows of a table."""

    delimiter: str
    names: tuple[str | None, ...]  # None for a column that has neither a name nor data
    spaced: bool  # a space follows each delimiter
    lines: int  # how many lie above the first row of data
    above: int = 0  # how many of those lie above the header too
    quote: str | None = '"'
    escape: str | None = None
    comment: str | None = None
    repeats: tuple[str, ...] = ()  # a row of these cells is the header again, and no record
    columns: tuple[str, ...] = ()  # the only ones that records hold, if any are given
    has_names: bool = True  # whether a chunk starts with a header
    doubts_quotes: bool = False  # whether the file may have been written with no quoting at all

    @classmethod
    def from_json(cls, values: list[Any]) -> Header:
        return cls._make(tuple(value) if type(value) is list else value for value in values)

    def quoting(self) -> Quoting:
        return Quoting(self.delimiter, len(self.names), self.spaced, self.quote, self.escape, self.comment)


def dialect(quote: str | None, escape: str | None) -> dict[str, Any]:
    """Return the arguments that tell Python's `csv` module about a quote and an escape character."""
    csv.field_size_limit(max(LIMIT, csv.field_size_limit()))
    return {
        "escapechar": escape,
        "quotechar": quote,
        "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    }


def find_header(head: str, reading: Reading, usual: str, records: bool, skipped: int = 0) -> Header | None:
    """Return the layout of a table from its first lines, or None if they hold no row.

    `usual` is the delimiter that the file's suffix suggests. With `records`, names are made unique, and a
    header from which no records can be made is refused. Messages count `skipped` lines above `head`.
    """
    sample = _Sample(head, reading, usual, skipped)
    guess = sample.below_comments() if _may_have_titles(reading) else sample.best()
    if guess is None:
        return None
    guess, spaced = sample.without_spaces(guess)
    sample.check_quotes(guess)
    if _has_header(reading) and not reading.names and sample.has_row_names(guess):
        cells = ["", *guess.header.cells]
        guess = guess._replace(header=guess.header._replace(cells=cells, filled=len(cells)))
    header = _header(guess, reading, records, skipped)
    return header._replace(
        spaced=spaced,
        quote=sample.quote,
        escape=sample.escape,
        comment=reading.comment,
        doubts_quotes=guess.delimiter in "\t|" and reading.quote is None,
    )


def find_sheet_header(cells: Iterable[list[str]], reading: Reading, skipped: int) -> Header | None:
    """Return the layout of rows that are already cut into cells, or None if all are empty."""
    rows = first_rows((row, number) for number, row in enumerate(cells, 1))
    guess = guess_header(",", rows, _may_have_titles(reading))
    return guess and _header(guess, reading, True, skipped)


def find_named_header(head: str, name: str, usual: str) -> Header | None:
    """Return the layout of a table whose header is known to have a cell of this name, in any letter case."""
    sample = _Sample(head, Reading(), usual, 0)
    guesses = []
    for delimiter in sample.delimiters:
        rows = sample.rows(delimiter, spaced=True)
        for at, row in enumerate(rows[:TITLE_ROWS]):
            if name in (cell.strip().lower() for cell in row.cells):
                guesses.append(Guess(delimiter, row, rows[at + 1 :]))
                break
    if not guesses:
        return None
    # A single column is parted by nothing, so a comma in one of its cells is kept unless the file is CSV.
    delimiter, row, _ = min(guesses, key=lambda guess: (guess.header.start, -len(guess.header.cells)))
    return Header(delimiter, tuple(row.cells), True, row.end, row.start)


def is_plainly_a_table(head: str) -> bool:
    """Return whether the first line of some text is beyond doubt the header of a table."""
    sample = _Sample(head, Reading(), ",", 0)
    guess = sample.best()
    if guess is None or sample.without_spaces(guess)[1]:
        return False
    sample.check_quotes(guess)
    header, names = guess.header, [name for name in _names(guess) if name is not None]
    if header.filled < 2 or guess.fit < 1 or any(cell[:1].isdigit() for cell in header.cells):
        return False
    if len(set(names)) < len(names) or starts_with_data(guess):
        return False
    return header.filled > 2 or any(map(has_figures, guess.body))


def _has_header(reading: Reading) -> bool:
    return not reading.names if reading.header is None else reading.header


def _may_have_titles(reading: Reading) -> bool:
    """Return whether it is left to detection where the table starts."""
    return reading.header is None and not reading.names and reading.skip is None


class _Sample:
    """The first lines of a table, which can be read with each possible delimiter."""

    def __init__(self, head: str, reading: Reading, usual: str, skipped: int) -> None:
        self._given, self._usual, self._skipped = reading.delimiter, usual, skipped
        self._titles, self._one_name = _may_have_titles(reading), len(reading.names) == 1
        self._has_header = _has_header(reading)
        self.quote = None if reading.quote == "none" else reading.quote or '"'
        self.escape = None if reading.escape == self.quote else reading.escape
        if hint := _SEP.match(head):
            self._given = self._given or hint[1]
            head = _blanked(head, hint.end())
        if reading.comment:
            head = re.sub(rf"(?m)^{re.escape(reading.comment)}.*", "", head)
        self._head = head.replace("\r", "")
        self._read = self._head  # the same, perhaps with comment lines made empty
        if self._given and self._given in (self.quote, self.escape):
            raise CallError(f"{self._given!r} is both its delimiter and a quote; pass --quote")
        marks = self._given or dict.fromkeys(usual + ",;\t|")
        self.delimiters = [
            mark
            for mark in marks
            if (mark in head or mark in (usual, self._given)) and mark not in (self.quote, self.escape)
        ]

    def _reader(self, lines: Iterable[str], delimiter: str, spaced: bool, strict: bool = False) -> Any:
        spaced = spaced and " " not in (delimiter, self.quote, self.escape)
        options = dialect(self.quote, self.escape)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=strict, **options)

    def rows(self, delimiter: str, spaced: bool = False) -> list[Row]:
        reader = self._reader(io.StringIO(self._read), delimiter, spaced)
        return first_rows((cells, reader.line_num) for cells in reader)

    def best(self, start: int = 0, titles: bool = True) -> Guess | None:
        """Return the best reading of the lines from the character at `start` on."""
        self._read = _blanked(self._head, start)
        guesses = [guess_header(mark, self.rows(mark), titles and self._titles) for mark in self.delimiters]
        found = [guess for guess in guesses if guess]
        if not found or (None in guesses and not self._one_name):  # there is nothing but delimiters
            return None
        best = best_guess(found, self._usual)
        if self._one_name and best.header.filled < 2:
            return found[0]
        if not self._given and may_be_one_column(best, found[0]):
            raise CallError(
                f"line {self._skipped + found[0].header.end} may be a title, or the header of one column "
                f"whose cells hold {best.delimiter!r}; pass --delimiter {best.delimiter!r} or "
                f"--delimiter {self._usual!r}"
            )
        return best

    def below_comments(self) -> Guess | None:
        """Return the best reading where the first lines may start with `#`.

        Such lines are comments, unless the last is the header, as NumPy and many other programs write it.
        """
        block = _HASH_LINES.match(self._head)
        if not block or "#" not in block[0]:
            return self.best()
        last = block[0].rfind("\n#") + 1
        plain = _unless_refused(self.best)
        own = _unless_refused(lambda: self.best(last, titles=False))
        below = _unless_refused(lambda: self.best(block.end()))
        if plain and (not below or plain.header.start >= block[0].count("\n")):
            return self.best()
        if not below or not own or own.fit <= 0.5 or own.header.filled == 1 < below.header.filled:
            return self.best(block.end())
        if has_figures(below.header) or starts_with_data(below):
            return self.best(0 if has_figures(own.header) else last)
        is_sentence = block[0].startswith("# ", last) and (own.header.filled == 1 or is_prose(own.header))
        is_sentence = is_sentence and not is_prose(below.header)
        if is_sentence and labels_figures(below):
            return self.best(block.end())
        if is_sentence or labels_figures(below):
            raise CallError(
                f"line {self._skipped + own.header.end} may be a comment or the header; pass --comment '#', "
                f"or --skip {self._skipped + own.header.start} if it is the header"
            )
        return self.best()

    def without_spaces(self, guess: Guess) -> tuple[Guess, bool]:
        """Read the rows again if a space follows each delimiter of the header. Say whether it does."""
        rows = [guess.header] if self._has_header else [guess.header, *guess.body]
        cells = [cell for row in rows for cell in row.cells[1:]]
        if guess.delimiter == " " or not all(cell[:1] == " " for cell in cells):
            return guess, False
        if not any(cells if self._has_header else map(str.strip, cells)):
            return guess, False
        return guess_header(
            guess.delimiter, self.rows(guess.delimiter, spaced=True), self._titles
        ) or guess, True

    def check_quotes(self, guess: Guess) -> None:
        """Raise if an unclosed quote has taken the rows below it into the header."""
        if any("\n" in cell for cell in guess.header.cells):
            lines = islice(io.StringIO(self._read), guess.header.end)
            try:
                list(self._reader(lines, guess.delimiter, spaced=True, strict=True))
            except csv.Error:
                raise CallError(
                    "a quote in its header or title is not closed; if quotes mean nothing in this file, "
                    "pass --quote none"
                ) from None

    def has_row_names(self, guess: Guess) -> bool:
        """Return whether this is what R's `write.table` gives: each row has a quoted name, but no header."""
        width, body = len(guess.header.cells), guess.body
        if not body or any(len(row.cells) != width + 1 for row in body) or not self.quote:
            return False
        if len({row.cells[0] for row in body}) < len(body) or all(row.filled <= width for row in body):
            return False
        lines = self._read.split("\n")
        return all(lines[row.start].startswith(self.quote) for row in (guess.header, *body))


def _blanked(head: str, end: int) -> str:
    """Return text whose lines before `end` are empty, so that the others keep their numbers."""
    return "\n" * head.count("\n", 0, end) + head[end:]


def _unless_refused(guess: Callable[[], Guess | None]) -> Guess | None:
    try:
        return guess()
    except CallError:
        return None


def _header(guess: Guess, reading: Reading, records: bool, skipped: int) -> Header:
    row, line = guess.header, skipped + guess.header.start + 1
    is_header, is_data = _has_header(reading), starts_with_data(guess)
    if is_header and is_data and not reading.header and not _is_named(row, reading):
        raise CallError(
            f"line {line} looks like data, not like a header: "
            f"{text.shorten(guess.delimiter.join(row.cells), 60)!r}; pass --no-header or --names, or "
            "--header if it is the header"
        )
    if _may_have_titles(reading):
        _check_one_table(guess, line, skipped)
    names: Sequence[str | None] = _names(guess)
    if reading.names:
        if not row.filled <= len(reading.names) <= len(names):
            raise CallError(
                f"--names gives {text.count(len(reading.names), 'name')}, but line {line} has "
                f"{text.count(len(row.cells), 'cell')}; if that is no row of the table, pass --skip, "
                "--comment or --delimiter"
            )
        names = [*reading.names, *[None] * (len(names) - len(reading.names))]
    elif not is_header:
        names = [str(number) for number in range(1, len(row.cells) + 1)]
    if records:
        if not reading.names:
            _check_fit(guess, line, is_header)
        if _may_have_titles(reading) and unique_names(names) != names:
            _check_one_header(guess, line, skipped)
        names = unique_names(names)
        check_columns(reading.columns, names)
    repeats = trimmed(row.cells if is_header else reading.names)
    # A row of data can equal a header that is all numbers, or a single word above other words.
    if all(shape_of(cell) != "text" for cell in repeats if cell) or (is_header and is_data):
        repeats = ()
    if len(repeats) == 1 == len(names) and not holds_figures(guess.below(0)):
        repeats = ()
    header = Header(guess.delimiter, tuple(names), False, row.end if is_header else row.start, row.start)
    return header._replace(
        repeats=repeats, columns=reading.columns, has_names=is_header or bool(reading.names)
    )


def _is_named(row: Row, reading: Reading) -> bool:
    """Return whether a row holds every column that the user asked for, and those are not just positions."""
    wanted = {name.casefold() for name in (*reading.columns, *reading.known_columns)}
    return not all(map(str.isdigit, wanted)) and wanted <= {cell.strip().casefold() for cell in row.cells}


def _check_fit(guess: Guess, line: int, is_header: bool) -> None:
    """Raise if no row fits the first, so that there is one message and not one for each of a million rows."""
    if len(guess.body) >= TITLE_ROWS and not any(map(guess.fits, guess.body)):
        taken = "was taken for the header" if is_header else "is the first row"
        raise CallError(
            f"line {line} {taken} and has {text.count(guess.header.filled, 'cell')}, but the next row has "
            f"{len(guess.body[0].cells)} and no other fits either; pass --delimiter, --skip or --comment"
        )


def _check_one_table(guess: Guess, line: int, skipped: int) -> None:
    """Raise if a wider table of figures follows, so that the first rows may be a table or notes."""
    for at, row in enumerate(guess.body[:TITLE_ROWS]):
        if row.gap and row.filled > guess.header.filled and not has_figures(row):
            lower = Guess(guess.delimiter, row, guess.body[at + 1 :])
            if labels_figures(lower) and lower.fit > 0.5:
                raise CallError(
                    f"lines {line} and {skipped + row.start + 1} both seem to start a table; pass --skip "
                    f"{skipped + row.start} to read the second, or --skip {line - 1} to read both as one"
                )


def _check_one_header(guess: Guess, line: int, skipped: int) -> None:
    """Raise if a header with repeated or missing names seems to be the upper row of two."""
    if len(guess.body) > 1:
        lower = Guess(guess.delimiter, guess.body[0], guess.body[1:])
        if labels_figures(lower) and not has_figures(lower.header):
            raise CallError(
                f"line {line} and the next both look like a header; pass --skip "
                f"{skipped + lower.header.start} to use the second, or --skip {line - 1} to use the first"
            )


def _names(guess: Guess) -> list[str | None]:
    """Return the header's names: "" for a nameless column with data, and None for an empty one."""
    names = [cell.strip() for cell in guess.header.cells]
    if guess.body:  # a delimiter may end every row
        spare = min(len(row.cells) for row in guess.body) - len(names)
        names += [""] * spare if all(row.filled <= len(names) for row in guess.body) else []

    is_padded = len(guess.body) > 1 and all(len(row.cells) == len(guess.header.cells) for row in guess.body)

    def has_data(column: int) -> bool:
        filled = sum(column < row.filled and bool(row.cells[column].strip()) for row in guess.body)
        # Past the last name, a rare cell more likely comes from a delimiter that lacks its quotes.
        is_doubtful = column >= guess.header.filled and not is_padded
        return filled * 2 > len(guess.body) if is_doubtful else filled > 0

    return [name or ("" if has_data(column) else None) for column, name in enumerate(names)]


def unique_names(names: Sequence[str | None]) -> list[str | None]:
    """Name repeated and nameless columns as pandas does. A single nameless one, an index, stays ""."""
    several = names.count("") > 1
    unique = [f"Unnamed: {at}" if several and name == "" else name for at, name in enumerate(names)]
    taken, seen = set(unique), Counter[str]()
    for at, name in enumerate(unique):
        if name is None:
            continue
        if seen[name]:
            while f"{name}.{seen[name]}" in taken:
                seen[name] += 1
            unique[at] = f"{name}.{seen[name]}"
            taken.add(unique[at])
        seen[name] += 1
    return unique


def check_columns(wanted: Sequence[str], names: Sequence[str | None]) -> None:
    """Raise if --columns names one that a table lacks."""
    if missing := [name for name in wanted if name not in names]:
        known = text.shorten(", ".join(name for name in names if name is not None), 300)
        raise CallError(f"--columns names {missing[0]!r}, but its columns are {known}")
