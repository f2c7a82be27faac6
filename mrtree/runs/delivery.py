"""Writing a run's answer, so that an incomplete one never looks complete."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from mrtree.blocks.codec import Columns
from mrtree.options import Options
from mrtree.output import Destination, ResultRows, write_atomically
from mrtree.output.files import is_stream
from mrtree.plan.events import Failure
from mrtree.plan.stage import Shape
from mrtree.runs.summary import missing_file
from mrtree.store.records import JobRecord


def destination(output: str | None, options: Options, shape: Shape) -> Destination:
    """Raises now whatever can be known to go wrong with it."""
    chosen = Destination(output, options.format, options.top, shape)
    chosen.check()
    return chosen


def deliver(
    to: Destination, record: JobRecord, failures: Sequence[Failure], columns: Callable[[], Iterator[Columns]]
) -> None:
    missing = [failure for failure in failures if not failure.tolerated]
    note = missing_file(to.path) if to.path and not is_stream(to.path) else None
    # The note comes before an incomplete output, and goes only after a complete one.
    if note and missing:
        write_atomically(note, [_note(record, missing)])
    with suppress(BrokenPipeError):  # `| head` has seen all that it wants
        to.write(ResultRows(columns, record.shape, tuple(record.key_names)))
    if note and not missing:
        with suppress(OSError):
            os.unlink(note)


def _note(record: JobRecord, missing: Sequence[Failure]) -> bytes:
    fields = "shard", "input", "line", "key", "error"
    note = {
        "id": record.id,
        "depth": record.depth,
        "shards": list(dict.fromkeys(failure.shard for failure in missing)),
        "inputs": list(dict.fromkeys(failure.input for failure in missing if failure.input is not None)),
        "failures": [{name: getattr(failure, name) for name in fields} for failure in missing],
    }
    return json.dumps(note, indent=2).encode() + b"\n"
