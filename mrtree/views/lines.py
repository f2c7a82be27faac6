"""Styled lines of text: measuring them in a terminal's cells, laying them out, and printing them.

A line is a list of (text, style). Only the terminal's own colours are used, so its theme decides the look.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Literal, TextIO

from rich.cells import cell_len, set_cell_size

from mrtree.text import printable_lines
from mrtree.views.streams import is_terminal

Style = Literal["", "bold", "dim", "red", "green", "yellow", "magenta", "cyan"]
Span = tuple[str, Style]
Line = list[Span]

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}
# For a terminal without UTF-8. Each character becomes one, so the layout stays the same.
_ASCII = str.maketrans("━╸─│├└✓✗●○·…→" + SPINNER, "==-||`+x*o-~>" + "|/-\\|/-\\|/")


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def crop(line: Line, width: int) -> Line:
    """Return a line cut to `width`, with an ellipsis if anything was cut."""
    if width_of(line) <= width:
        return line
    kept: Line = []
    for text, style in line if width > 0 else ():
        if cell_len(text) >= width:
            return [*kept, (set_cell_size(text, width - 1) + "…", style)]
        kept.append((text, style))
        width -= cell_len(text)
    return kept


def pad(line: Line, width: int) -> Line:
    line = crop(line, width)
    return [*line, (" " * (width - width_of(line)), "")]


def tail(text: str, width: int) -> str:
    """Return the end of a text that fits in `width`. The end of a path says the most."""
    if cell_len(text) <= width:
        return text
    text = text[-width:] if width > 0 else ""
    while text and cell_len(text) >= width:
        text = text[1:]
    return "…" + text if width > 0 else ""


def joined(parts: Iterable[Line], separator: str = " · ") -> Line:
    return [span for part in parts for span in [(separator, "dim"), *part]][1:]


def bar(share: float, width: int, style: Style) -> Line:
    """Return a progress bar that is `share` full, in steps of half a cell."""
    full, half = divmod(int(min(max(share, 0) + 1e-9, 1) * width * 2), 2)
    return [("━" * full + "╸" * half, style), ("─" * (width - full - half), "dim")]


def plain(line: Line) -> str:
    return "".join(text for text, _ in line).rstrip()


def coloured(line: Line) -> str:
    return "".join(f"\x1b[{_CODES[style]}m{text}\x1b[m" if style and text else text for text, style in line)


def encoded(line: Line, stream: TextIO) -> str:
    """Return a line in the colours and characters that a stream can show."""
    text = coloured(line).rstrip() if is_terminal(stream) and not os.environ.get("NO_COLOR") else plain(line)
    if stream.encoding.lower().startswith("utf"):
        return text
    return text.translate(_ASCII).encode(stream.encoding, "replace").decode(stream.encoding)


def page_width() -> int:
    return min(shutil.get_terminal_size((100, 24)).columns - 1, 120)


def print_lines(lines: Iterable[Line]) -> None:
    for line in lines:
        print(encoded(line, sys.stdout))


def paragraph(text: str, style: Style = "", indent: str = "") -> list[Line]:
    """Return a user's text, of any number of lines, made safe for a terminal."""
    return [[(indent + line, style)] for line in printable_lines(text).split("\n")]


def table(rows: Sequence[Sequence[Line]], right: Sequence[int] = ()) -> list[Line]:
    """Lay out rows of cells in columns. The columns numbered in `right` are aligned to the right."""
    widths = [max(map(width_of, column)) for column in zip(*rows, strict=True)]

    def cell(line: Line, column: int) -> Line:
        if column in right:
            return [(" " * (widths[column] - width_of(line)), ""), *line]
        return line if column == len(widths) - 1 else pad(line, widths[column])

    return [joined((cell(line, column) for column, line in enumerate(row)), "  ") for row in rows]
