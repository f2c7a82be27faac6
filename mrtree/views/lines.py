"""Styled lines, measured in a terminal's cells.

A line is a list of (text, style). Only the terminal's own colours are used, so its theme decides the look.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Literal, TextIO

from rich.cells import cell_len, set_cell_size

from mrtree.views import is_terminal

Style = Literal["", "bold", "dim", "red", "green", "yellow", "magenta", "cyan"]
Span = tuple[str, Style]
Line = list[Span]

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}
# One cell for one, so that a layout holds in either alphabet.
_ASCII = str.maketrans("━╸─│├└✓✗●○·…→" + SPINNER, "==-||`+x*o-~>" + "|/-\\|/-\\|/")


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def crop(line: Line, width: int) -> Line:
    """`line`, ending in an ellipsis if it is wider than `width`."""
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
    """The end of `text`, which says the most about a path."""
    if cell_len(text) <= width:
        return text
    text = text[-width:] if width > 0 else ""
    while text and cell_len(text) >= width:
        text = text[1:]
    return "…" + text if width > 0 else ""


def joined(parts: Iterable[Line], separator: str = " · ") -> Line:
    return [span for part in parts for span in [(separator, "dim"), *part]][1:]


def bar(share: float, width: int, style: Style) -> Line:
    full, half = divmod(int(min(max(share, 0) + 1e-9, 1) * width * 2), 2)
    return [("━" * full + "╸" * half, style), ("─" * (width - full - half), "dim")]


def plain(line: Line) -> str:
    return "".join(text for text, _ in line).rstrip()


def coloured(line: Line) -> str:
    return "".join(f"\x1b[{_CODES[style]}m{text}\x1b[m" if style and text else text for text, style in line)


def encoded(line: Line, stream: TextIO) -> str:
    """`line` in the colours and characters that `stream` can show."""
    text = coloured(line).rstrip() if is_terminal(stream) and not os.environ.get("NO_COLOR") else plain(line)
    if stream.encoding.lower().startswith("utf"):
        return text
    return text.translate(_ASCII).encode(stream.encoding, "replace").decode(stream.encoding)
