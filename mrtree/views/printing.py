"""Lines for stdout, from the commands that print once and leave."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Sequence

from mrtree.text import printable_lines
from mrtree.views.lines import Line, Style, encoded, joined, pad, width_of


def page_width() -> int:
    return min(shutil.get_terminal_size((100, 24)).columns - 1, 120)


def print_lines(lines: Iterable[Line]) -> None:
    for line in lines:
        print(encoded(line, sys.stdout))


def paragraph(text: str, style: Style = "", indent: str = "") -> list[Line]:
    """Anyone's text, of any number of lines."""
    return [[(indent + line, style)] for line in printable_lines(text).split("\n")]


def table(rows: Sequence[Sequence[Line]], right: Sequence[int] = ()) -> list[Line]:
    """Cells in columns. Those numbered in `right` are aligned to the right."""
    widths = [max(map(width_of, column)) for column in zip(*rows, strict=True)]

    def cell(line: Line, column: int) -> Line:
        if column in right:
            return [(" " * (widths[column] - width_of(line)), ""), *line]
        return line if column == len(widths) - 1 else pad(line, widths[column])

    return [joined((cell(line, column) for column, line in enumerate(row)), "  ") for row in rows]
