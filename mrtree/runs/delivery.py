"""Writing a run's result, so that an incomplete one never looks complete."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from mrtree.errors import UsageError
from mrtree.output import Destination, ResultRows, write_atomically
from mrtree.output.destination import SHARD, existing_shards, printable_bytes, raw_bytes, remove_later_shards
from mrtree.output.files import is_stream, write_stdout
from mrtree.output.parts import EncodingWorkers, Layout, encode_whole
from mrtree.output.receipts import Receipt, mark, stamp_of, written_by
from mrtree.runs.summary import missing_file
from mrtree.sources.urls import is_url
from mrtree.text import count, printable

if TYPE_CHECKING:
    from mrtree.blocks.codec import Blocks, Run
    from mrtree.options import Options
    from mrtree.plan.events import Failure
    from mrtree.plan.stage import Shape
    from mrtree.store.database import Database
    from mrtree.store.records import JobRecord

ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def destination(output: str | None, options: Options, shape: Shape) -> Destination:
    """Return where the result goes. Raises now whatever can be known to go wrong with that."""
    if options.map_output:  # the output options are for those files, and nothing else is written
        return Destination(shape="raw")
    chosen = Destination(output, options.format, options.top, shape, options.shard_size, options.raw_cells)
    chosen.check()
    return chosen


def output_paths(output: str) -> list[str]:
    """Return the files that writing `output` may replace or remove, which are therefore never inputs."""
    paths = [*(existing_shards(output) if SHARD in output else [output]), missing_file(output)]
    return [path if is_url(path) else os.path.abspath(path) for path in paths]


def deliver(
    to: Destination,
    record: JobRecord,
    failures: Iterable[Failure],
    run: Run | None,
    blocks: Blocks,
    *,
    database: Database,
    parallel_map: ParallelMap | None = None,
    workers: int = 1,
    shares_files: bool = True,
    is_read_only: bool = False,
) -> str | None:
    """Write a result and, beside it, the list of what it lacks. Return a warning, if there is one.

    `database` has the receipts of the job's files, and gets the new ones unless it `is_read_only`.
    """

    paths: list[str] = []

    def keep(receipts: Sequence[Receipt]) -> None:
        paths.extend(receipt.path for receipt in receipts)
        if not is_read_only:
            for receipt in receipts:
                database.put(receipt.address, receipt.dump())
            database.commit()

    if to.path and (pattern := record.options.get("map_output")):
        raise UsageError(f"the result of {record.id} is in its --map-output files, {printable(pattern)}")
    result = ResultRows.of(run or (), blocks, record.shape, record.key_names)
    helpers = (
        EncodingWorkers(partial(_in_workers, parallel_map), workers, shares_files) if parallel_map else None
    )
    missing = [failure for failure in failures if not failure.tolerated]
    note = missing_file(to.path) if to.path and not is_stream(to.path) else None
    # The note appears before an incomplete output, and is removed only after a complete one.
    if note and missing:
        _write_note(note, _note(record, missing))
        keep([Receipt(note, stamp_of(note) or "")])
    written = 0
    with suppress(BrokenPipeError):  # `| head` has seen all that it wants
        written = to.write(result, helpers, keep)
    for path in paths:  # the job's store may be temporary, or be removed
        mark(path, record.id, path)
    others = remove_later_shards(to.path, written, written_by(database)) if to.path and to.is_sharded else []
    if note and not missing:
        _remove_note(note)
    if not others:
        return None
    return printable(
        f"Not part of this result: {count(len(others), 'file')} with a shard's name that this job "
        f"did not write, such as {others[0]}. They were left as they are."
    )


def _in_workers(
    parallel_map: ParallelMap, function: Callable[[Any, Blocks], Any], tasks: Iterable[Any]
) -> Iterator[Any]:
    from mrtree.worker.encode import call_with_store

    for outcome in parallel_map(call_with_store, ((function, task) for task in tasks)):
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome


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


def _write_note(path: str, data: bytes) -> None:
    if is_url(path):
        import tempfile

        from mrtree.output import remote

        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(data)
            remote.upload(file.name, path)
        return
    if SHARD in path:
        with suppress(OSError):  # writing the note reports it
            os.makedirs(os.path.dirname(path))
    write_atomically(path, [data])


def _remove_note(path: str) -> None:
    if not is_url(path):
        with suppress(OSError):
            os.unlink(path)
    elif stamp_of(path):
        from mrtree.output import remote

        remote.remove(path)


class Stream:
    """Prints rows as they become ready, for `--stream`."""

    def __init__(self, to: Destination) -> None:
        if to.format is not None and to.layout().format != "jsonl":
            raise UsageError(
                f"--stream prints JSON Lines; --format {to.format} needs every result before its first line"
            )
        self._shape = to.shape

    def write(self, run: Run, blocks: Blocks) -> None:
        """Print a run. Raises `BrokenPipeError` if the reader has left."""
        result, on_terminal = ResultRows.of(run, blocks, self._shape), sys.stdout.isatty()
        if self._shape == "raw":
            write_stdout(raw_bytes(result, on_terminal))
        else:
            lines = encode_whole(result, Layout())
            write_stdout(map(printable_bytes, lines) if on_terminal else lines)
