"""Writing output in a worker: parts of the result, and the files of `--map-output`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mrtree.errors import MrtreeError
from mrtree.text import printable
from mrtree.worker import context

if TYPE_CHECKING:
    from mrtree.blocks.codec import Blocks


def call_with_store(call: tuple[Callable[[Any, Blocks], Any], Any]) -> Any:
    """Run a task of `output.parts`. An error is returned, so that the coordinator reports it as its own."""
    function, task = call
    try:
        return function(task, context.blocks())
    except (MrtreeError, OSError) as error:
        return error
    except Exception as error:  # values bring their own code, and its errors may not pickle
        return MrtreeError(printable(f"cannot write the output: {type(error).__name__}: {error}"))
