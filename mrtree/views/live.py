"""The live tree: frames drawn over one another, in a terminal or in a notebook's cell.

In a terminal a frame is one write, which overwrites lines and never blanks them first, so nothing flickers.
Between frames the cursor is visible and below the tree, so the terminal is in order even after `kill -9`.
Rich's `Live` does neither.
"""

from __future__ import annotations

import html
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, TextIO

from mrtree.plan import events
from mrtree.text import printable_lines
from mrtree.views.frame import final_frame, live_frame
from mrtree.views.lines import Line, Style, encoded, plain, width_of
from mrtree.views.progress import RunProgress
from mrtree.views.streams import write

_PAUSE = 0.15  # seconds between frames: a little under the run's tick, so that every tick draws
# Hold the screen, hide the cursor and wrap no line, in case the terminal measures some character otherwise.
_BEGIN, _END = "\x1b[?2026h\x1b[?25l", "\x1b[?25h\x1b[?2026l"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_ERASE_RIGHT, _ERASE_BELOW = "\x1b[K", "\x1b[J"
# A notebook may be light or dark, so these colours are halfway between.
_CSS: dict[Style, str] = {
    "bold": "font-weight:bold",
    "dim": "opacity:.65",
    "red": "color:#e04848",
    "green": "color:#21945a",
    "yellow": "color:#b07d10",
    "magenta": "color:#a561d9",
    "cyan": "color:#1f8fb3",
}


class LiveView:
    """A view that redraws the tree at the bottom of a terminal."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock = stream, clock
        self._progress = RunProgress(clock())
        self._shown: Sequence[Line] = ()
        self._next_frame = 0.0

    def __call__(self, event: events.Event, /) -> None:
        now = self._clock()
        self._progress.apply(event, now)
        match event:
            case events.RunEnded():
                self._draw(final_frame(self._progress, event, self._size()[0] - 1), ())
            case events.Notice():
                self._redraw(now, [[(line, "yellow")] for line in printable_lines(event.text).split("\n")])
            case events.RunStarted() | events.Listed() | events.StageStarted():
                self._redraw(now)
            case _ if now >= self._next_frame:
                self._redraw(now)

    def erase(self) -> None:
        """Remove the last frame, if the run ended without a `RunEnded` to replace it."""
        if self._shown:
            self._draw((), ())

    def _size(self) -> tuple[int, int]:
        with suppress(OSError):
            columns, lines = os.get_terminal_size(self._stream.fileno())
            if columns and lines:
                return columns, lines
        return 80, 24

    def _redraw(self, now: float, above: Sequence[Line] = ()) -> None:
        self._next_frame = now + _PAUSE
        columns, lines = self._size()
        # Terminals disagree on what follows a write to the last column, and the cursor needs a line.
        frame = live_frame(self._progress, now, columns - 1, lines - 1, len(self._shown))
        self._draw(above, frame if self._progress.start else ())

    def _draw(self, lasting: Sequence[Line], frame: Sequence[Line]) -> None:
        """Replace the frame on the screen with lines that stay, and a new frame below them."""
        columns = self._size()[0]
        # A terminal that was narrowed has wrapped the old lines.
        rows = sum(max(-(-width_of([(plain(line), "")]) // columns), 1) for line in self._shown)
        parts = [_BEGIN, f"\r\x1b[{rows}A" if rows else ""]
        if lasting or rows > len(self._shown):
            parts += [_ERASE_BELOW, *(encoded(line, self._stream) + "\n" for line in lasting)]
        parts += [_NO_WRAP, *(encoded(line, self._stream) + _ERASE_RIGHT + "\n" for line in frame), _WRAP]
        write(self._stream, "".join([*parts, _ERASE_BELOW, _END]))
        self._shown = frame


class NotebookView(LiveView):
    """A view that redraws the tree in one output of a Jupyter cell, which knows no cursor movements."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._output: Any = None  # IPython's handle on what is displayed

    def _size(self) -> tuple[int, int]:
        return 100, 24

    def _draw(self, lasting: Sequence[Line], frame: Sequence[Line]) -> None:
        if frame:  # then `lasting` is a notice, which must not be drawn over
            write(self._stream, "".join(plain(line) + "\n" for line in lasting))
        lines = frame or lasting
        shown = {
            "text/plain": "\n".join(map(plain, lines)),
            "text/html": '<pre style="line-height:1.25">' + "\n".join(map(_as_html, lines)) + "</pre>",
        }
        if self._output is None:
            self._output = import_module("IPython.display").display(shown, raw=True, display_id=True)
        else:
            self._output.update(shown, raw=True)
        self._shown = frame


def _as_html(line: Line) -> str:
    spans = ((html.escape(text), _CSS.get(style)) for text, style in line)
    return "".join(f'<span style="{css}">{text}</span>' if css else text for text, css in spans)
