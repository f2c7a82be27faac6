"""Evidence about a table's first rows: which is its header, and whether that looks like one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from mrtree.errors import CallError

_SAMPLE_ROWS = 100
TITLE_ROWS = 20
_FEW_ROWS = 3
_FIGURE = re.compile(r"\s*(?!(19|20)\d\d\s*$)[-+$€£]?\d[\d.,:/ T-]*%?\s*")  # a year may name a column
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")
_MISSING = frozenset(["", "-", "?", ".", "na", "n/a", "nan", "null", "none", "#n/a", "\\n"])
_SHAPE = re.compile(
    r"(?P<number>(?:(?:^| +)[-+$€£]{0,2}(?>\d[\d.,']*|\.\d+)(e[-+]?\d+)?)+ ?[%€]?)"
    r"|(?P<time>\d{1,4}[-/:]\d\d?([-/:]\d{1,4})?([t .,][\d:.,]+)?( ?([ap]m|z|utc|[-+][\d:]+))?)"
    r"|(?P<truth>true|false)|(?P<address>[^@\s]+@[^@\s.]+\.\S+|https?://\S+|[\da-f]{8}(-[\da-f]{4}){3}-\S{12})",
    re.IGNORECASE,
)


def trimmed(cells: Iterable[str]) -> tuple[str, ...]:
    """Return cells as they are compared with `Header.repeats`: without padding, or empty ones at the end."""
    bare = [cell.strip(" \t") for cell in cells]
    while bare and not bare[-1]:
        bare.pop()
    return tuple(bare)


class Row(NamedTuple):
    cells: list[str]
    filled: int  # its width without the empty cells at its end
    start: int  # how many lines lie above it
    end: int  # the number of its last line
    gap: bool  # an empty row lies above it


class Guess(NamedTuple):
    """One way to read the first rows."""

    delimiter: str
    header: Row
    body: list[Row]

    @property
    def fit(self) -> float:
        """The share of rows that are as wide as the header."""
        return (1 + sum(map(self.fits, self.body))) / (1 + len(self.body))

    def fits(self, row: Row) -> bool:
        return len(row.cells) >= self.header.filled and row.filled <= len(self.header.cells)

    def below(self, column: int) -> list[str]:
        """Return the cells under a header cell, apart from missing ones and those of a repeated header."""
        rows = (row.cells for row in self.body if column < len(row.cells) and row.cells != self.header.cells)
        return [cell for row in rows if (cell := row[column].strip()).lower() not in _MISSING]


def first_rows(table: Iterable[tuple[list[str], int]]) -> list[Row]:
    """Return the first rows that are not empty, from cells and the number of their last line."""
    rows, gap, start = [], False, 0
    for cells, end in table:
        filled = len(cells)
        while filled and not cells[filled - 1].strip():
            filled -= 1
        if filled:
            rows.append(Row(cells, filled, start, end, gap))
        gap, start = not filled, end
        if len(rows) == _SAMPLE_ROWS:
            break
    return rows


# Which row is the first of the table, and which delimiter parts its cells


def guess_header(delimiter: str, rows: list[Row], titles: bool) -> Guess | None:
    if not rows:
        return None
    first = Guess(delimiter, rows[0], rows[1:])
    for at in _possible_headers(rows) if titles else ():
        if _are_titles(rows[:at], table := Guess(delimiter, rows[at], rows[at + 1 :])):
            return table
    # A title with a date in it, such as `Sales,,2024-01-31`, can be wider than its table.
    if titles and len(rows) > 2 and rows[1].gap and not all(map(str.strip, rows[0].cells[: rows[0].filled])):
        table = Guess(delimiter, rows[1], rows[2:])
        if has_figures(rows[0]) and labels_figures(table) and _are_titles(rows[:1], table):
            return table
    return first


def _possible_headers(rows: list[Row]) -> list[int]:
    """Return the indexes of the early rows that are wider than all above them, from the last to the first."""
    found, width = [], 0
    for at, row in enumerate(rows[: TITLE_ROWS + 1]):
        if row.filled > width and not _is_caption(rows, at):
            found.append(at)
            width = row.filled
    return [at for at in reversed(found) if at]


def is_prose(row: Row) -> bool:
    return row.filled > 1 and all(cell[:1] == " " for cell in row.cells[1 : row.filled])


def has_figures(row: Row) -> bool:
    return any(map(_FIGURE.fullmatch, row.cells))


def _is_caption(rows: list[Row], at: int) -> bool:
    """Return whether this is a title such as `Sales, by month` that happens to be as wide as the table."""
    if at + 1 == len(rows) or not is_prose(rows[at]):
        return False
    below = rows[at + 1]
    return below.gap and below.filled >= rows[at].filled and not (is_prose(below) or has_figures(below))


def _are_titles(above: list[Row], table: Guess) -> bool:
    header = table.header
    if has_figures(header) or table.fit <= 0.5 or not table.body:
        return False
    if any(row.filled > 1 and _FIGURE.fullmatch(row.cells[0]) for row in above):
        return False
    if _hold_a_table(above, table):
        return False
    if header.gap:
        return True
    if _has_one_remark(table, max(row.filled for row in above)):
        return False
    if any(row.filled * 2 > header.filled and not is_prose(row) for row in above):
        return False
    if any(map(has_figures, table.body)) or any(row.gap or row.filled < len(row.cells) for row in above):
        return True
    # All is text, so this may be one column whose values hold the delimiter.
    return " " in above[0].cells[0].strip() and table.fit == 1 and not is_prose(header)


def _has_one_remark(table: Guess, width: int) -> bool:
    """Return whether the first row is wider than `width` by a single cell, which nearly all others lack."""
    wider = sum(row.filled > width for row in table.body)
    extra = [cell for cell in table.header.cells[width:] if cell.strip()]
    return len(extra) == 1 and len(table.body) > max(_FEW_ROWS, 10 * wider) and not labels_figures(table)


def _hold_a_table(above: list[Row], table: Guess) -> bool:
    """Return whether the rows above a table are another table, and not notes such as `Account;DE123`."""
    rows = [row for row in above if row.filled > 1 and not is_prose(row)]
    if len(rows) < 2:
        return False
    if table.header.gap and sum(row.filled > 2 for row in rows) > 1:
        return True
    upper = Guess(table.delimiter, rows[0], rows[1:])
    if set(trimmed(upper.header.cells)) <= set(trimmed(table.header.cells)):
        return True
    if any(row.gap for row in upper.body) or has_figures(upper.header):
        return False
    if any(row.cells[0].rstrip().endswith(":") for row in rows):
        return False
    if len(upper.body) > 2 and all(map(_NUMBER.fullmatch, upper.below(1))):
        return True
    is_text = not any(map(has_figures, upper.body))
    return is_text and len(upper.body) > max(len(table.body), 2) and not labels_figures(table)


def best_guess(guesses: list[Guess], usual: str) -> Guess:
    wide = [guess for guess in guesses if len(guess.header.cells) > 1]
    if not wide:
        return guesses[0]
    fit = max(guess.fit for guess in wide)
    best, *rivals = (guess for guess in wide if guess.fit == fit)
    rivals = [rival for rival in rivals if rival.delimiter != "|" or rival.header.start < best.header.start]
    if rivals and not (best.delimiter == usual == "\t" and best.header.start <= rivals[0].header.start):
        raise CallError(
            f"its columns may be separated by {best.delimiter!r} or by {rivals[0].delimiter!r}; "
            "pass --delimiter"
        )
    return best


def may_be_one_column(best: Guess, usual: Guess) -> bool:
    """Return whether the title that `best` passes over may be the header of a valid table of one column."""
    if best.header.start <= usual.header.start:
        return False
    is_tidy = best.fit > 0.9 and all(map(str.strip, best.header.cells[: max(2, best.header.filled)]))
    if is_tidy and (best.header.gap or best.delimiter == "\t"):
        return False
    first = usual.header.cells
    if len(first) > 1 or usual.fit < 1 or first[0].endswith(best.delimiter) or first[0].startswith("#"):
        return False
    return not any(holds_figures(best.below(column)) for column in range(best.header.filled))


# Whether that row is a header


def shape_of(cell: str) -> str:
    match = _SHAPE.fullmatch(cell) if len(cell) < 5000 else None
    return (match and match.lastgroup) or "text"


def holds_figures(cells: list[str]) -> bool:
    return bool(cells) and sum(shape_of(cell) in ("number", "time") for cell in cells) * 5 >= len(cells) * 4


def labels_figures(guess: Guess) -> bool:
    """Return whether a word in the first row stands above a column of numbers or dates."""
    return any(
        cell.lower() not in _MISSING and shape_of(cell) == "text" and holds_figures(guess.below(column))
        for column, cell in enumerate(map(str.strip, guess.header.cells))
    )


def starts_with_data(guess: Guess) -> bool:
    """Return whether the first row is plainly data: each cell is like those below, and not all are words."""
    cells = [cell.strip() for cell in guess.header.cells]
    typed: dict[int, str] = {}
    recurring = 0
    for column, cell in enumerate(cells):
        if cell.lower() in _MISSING:
            continue
        shape, below = shape_of(cell), guess.below(column)
        if below and shape != "text" and not any(shape_of(other) == shape for other in below):
            return False
        if shape == "text" and below and sum(shape_of(other) == shape for other in below) * 4 < len(below):
            return False
        if shape != "text":
            typed[column] = cell
        recurring += below.count(cell) > 1
    if not typed:
        return recurring > 1
    return not _name_columns(typed, guess)


def _name_columns(typed: dict[int, str], guess: Guess) -> bool:
    """Return whether the numbers in a first row are names: years, 0 to n, or the labels of a matrix."""
    index = guess.below(0)
    if not guess.header.cells[0].strip() and 1 < len(guess.body) == len(set(index)):
        return True
    if not all(cell.isascii() and cell.isdigit() and len(cell) < 9 for cell in typed.values()):
        return False
    numbers = [int(cell) for cell in typed.values()]
    below = [cell for column in typed for cell in guess.below(column)]
    in_order = len(set(numbers)) == len(numbers) and numbers in (sorted(numbers), sorted(numbers)[::-1])
    if all(map(_YEAR.fullmatch, typed.values())) or (
        in_order and len(numbers) > 2 and all(1000 <= number <= 2200 for number in numbers)
    ):
        return len(below) < 2 or not all(map(_YEAR.fullmatch, below))
    counts = numbers == list(range(len(numbers))) or (
        len(numbers) > 2 and numbers == list(range(1, 1 + len(numbers)))
    )
    return counts and len(numbers) > 1 and not all(cell.lstrip("-").isdigit() for cell in below)
