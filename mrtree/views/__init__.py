"""The views of a run. Each is fed the events of `planning.events`, and writes to stderr.

progress   events -> what is known of the run          outline   which shards get a row
frame      that, and a size -> lines                   lines     styled text, measured in cells
live, plain, jsonl   the three views                   wording   the phrases that they share
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from mrtree.plan.events import View

VIEWS = ("tree", "plain", "json", "none")


def is_terminal(stream: TextIO) -> bool:
    """Whether `stream` is shown to a person by something that obeys escape codes."""
    return stream.isatty() and os.environ.get("TERM", "dumb") != "dumb"


def write(stream: TextIO, text: str) -> None:
    # A log on a full disk, or a terminal that has hung up, is no reason to stop a night's work.
    with suppress(OSError):
        stream.write(text)
        stream.flush()


@contextmanager
def open_view(name: str, stream: TextIO) -> Iterator[View]:
    """One of `VIEWS`. Each is imported only when it is asked for."""
    if name == "tree":
        from mrtree.views.live import LiveView

        live = LiveView(stream)
        try:
            yield live
        finally:
            live.erase()
    elif name == "json":
        from mrtree.views.jsonl import JsonView

        yield JsonView(stream)
    else:
        from mrtree.views.plain import PlainView, notices_only

        yield PlainView(stream) if name == "plain" else partial(notices_only, stream)
