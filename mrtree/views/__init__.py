"""All that mrtree draws or prints about a job, apart from its result.

During a run, a view is fed the events of `plan.events`, and writes to stderr:

progress   adds the events up               frame      draws that as lines of a given size
live       the tree, redrawn in place       log        plain lines, or JSON

`status`, `shard`, `why`, `report`, `check` and `dry_run` each make the output of one command. All share
`lines` (styled text) and `wording` (phrases).
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TextIO

from mrtree.views.streams import is_terminal, write

if TYPE_CHECKING:
    from mrtree.plan.events import View

__all__ = ["VIEWS", "is_terminal", "open_view", "write"]

VIEWS = ("tree", "plain", "json", "none")


@contextmanager
def open_view(name: str, stream: TextIO) -> Iterator[View]:
    """Yield the view that is called `name` in `VIEWS`. Only that one's module is imported."""
    if name == "tree":
        from mrtree.views.live import LiveView, NotebookView

        live = NotebookView(stream) if _in_notebook() else LiveView(stream)
        try:
            yield live
        finally:
            live.erase()
        return
    from mrtree.views.log import JsonView, PlainView, notices_only

    if name == "json":
        yield JsonView(stream)
    else:
        yield PlainView(stream) if name == "plain" else partial(notices_only, stream)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
