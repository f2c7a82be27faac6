"""Writing progress to a stream that may be a terminal, a log, or gone."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TextIO


def is_terminal(stream: TextIO) -> bool:
    """Return whether a stream goes to a terminal that obeys escape codes."""
    return stream.isatty() and os.environ.get("TERM", "dumb") != "dumb"


def write(stream: TextIO, text: str) -> None:
    """Write and flush, ignoring errors: a full disk or a closed terminal must not end a run."""
    with suppress(OSError):
        stream.write(text)
        stream.flush()
