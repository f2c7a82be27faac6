"""The table that shows a result on a terminal: its first rows, aligned and fitted to the width.

The table may round and cut, and says when it has cut. Files and pipes get everything.
"""

import math
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, islice
from numbers import Number
from typing import Any

from mrtree.output.columns import ColumnSurvey
from mrtree.output.encoders import cell, heading
from mrtree.output.rows import ResultRows, naming_bad_row
from mrtree.output.values import NoForm
from mrtree.text import count, printable, printable_lines

ROWS = 200
_GAP = "  "
_NARROWEST = 10


def table(result: ResultRows, width: int, limit: int = ROWS) -> Iterator[str]:
    """Yield the lines that show the first `limit` rows."""
    rows = list(islice(result.rows(), limit))
    if not rows:
        yield "(no rows)"
        return
    left_out = []
    counts = (
        (ref.rows for ref in result.stored[0]) if result.stored else (len(it) for it, _ in result.blocks())
    )
    if more := sum(counts) - len(rows):
        left_out.append(count(more, "more row"))
    if all(isinstance(value, str) for _, value in rows) and any(_is_long(value, width) for _, value in rows):
        for number, (key, text) in enumerate(rows):
            yield "\n" * (number > 0) + _fit(f"── {heading(key)} ", width, fill="─")
            yield printable_lines(text.rstrip("\n"))
    else:
        yield from _grid(result.only(rows), width, left_out)
    if left_out:
        yield _fit(f"… {', '.join(left_out)}; -o FILE or a pipe gets everything", width).rstrip()


def _is_long(text: str, width: int) -> bool:
    return "\n" in text.rstrip("\n") or len(text) > width * 2 // 3


def cells(result: ResultRows, width: int) -> tuple[list[str], list[list[str]], list[bool]]:
    """Return a small result's header, the text of each row's cells, and which columns hold numbers."""
    names, columns, numeric = _columns(result, width)
    return names[: len(columns)], [list(row) for row in zip(*columns, strict=True)][1:], numeric


def _columns(result: ResultRows, width: int) -> tuple[list[str], list[list[str]], list[bool]]:
    """Return all the names; and for the columns that could fit, the name and cells, and which are numbers."""
    survey, block = ColumnSurvey(), next(result.only(list(result.rows())).blocks())
    naming_bad_row(survey.add, block)
    layout = survey.columns(result)
    names = layout.header()
    texts, numeric = [], []
    shown = names[: max(width // len(_GAP), 1)]
    for index, (name, column) in enumerate(zip(shown, layout.cells(*block), strict=False)):
        is_key = index < len(layout.key_names)  # a year or a port is a name, and gets no separators
        texts.append([printable(name), *(_show(value, width, is_key) for value in column)])
        numeric.append(all(isinstance(value, Number | None) for value in column))
    return names, texts, numeric


def _grid(result: ResultRows, width: int, left_out: list[str]) -> Iterator[str]:
    """Yield the rows as aligned columns, and add to `left_out` what did not fit."""
    names, texts, numeric = _columns(result, width)
    if not names:
        yield "(no columns)"
        return
    natural = [max(map(_width, column)) for column in texts]
    # A cut number would read as another number, so only text is narrowed.
    least = [size if number else min(size, _NARROWEST) for size, number in zip(natural, numeric, strict=True)]
    room = width + len(_GAP)
    fitting = max(1, sum(total <= room for total in accumulate(size + len(_GAP) for size in least)))
    widths = natural[:fitting]
    while sum(widths) + len(_GAP) * fitting > room:
        widest = max(range(fitting), key=lambda index: (widths[index] > least[index], widths[index]))
        widths[widest] -= 1
    if fitting < len(names):
        left_out.append(count(len(names) - fitting, "more column"))
    if widths != natural[:fitting]:
        left_out.append("cells are cut")
    header, *body = zip(*texts[:fitting], strict=True)
    for row in (header, ["─" * size for size in widths], *body):
        yield _GAP.join(map(_fit, row, widths, numeric)).rstrip()


def _show(value: Any, width: int, exact: bool) -> str:
    if not exact and type(value) is int and value.bit_length() < 256:
        return f"{value:,}"
    if not exact and isinstance(value, float) and math.isfinite(value):
        return f"{value:,.2f}" if 100 <= abs(value) < 1e15 else f"{value:.5g}"
    try:
        text = cell(value)
    except NoForm:
        text = repr(value)
    return printable(text[: 2 * width])


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_character_width, text))


def _character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _fit(text: str, width: int, right: bool = False, fill: str = " ") -> str:
    if _width(text) > width:
        text = text[: sum(total < width for total in accumulate(map(_character_width, text)))] + "…"
    padding = fill * (width - _width(text))
    return padding + text if right else text + padding
