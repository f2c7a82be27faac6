"""Writing output in a worker: parts of the result, and the files of `--map-output`."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree import deps, formats
from mrtree.errors import CallError, DamagedStore, MrtreeError, UsageError
from mrtree.plan.tasks import Merge, TaskFailure
from mrtree.text import printable
from mrtree.worker import context
from mrtree.worker.errors import blame
from mrtree.worker.messages import Done, Put, StageTask

if TYPE_CHECKING:
    from mrtree.blocks.codec import Blocks
    from mrtree.options import Options
    from mrtree.output.map_output import MapOutput
    from mrtree.output.receipts import Receipt
    from mrtree.plan.stage import Plan, Shape, Stage
    from mrtree.worker.link import Link


def call_with_store(call: tuple[Callable[[Any, Blocks], Any], Any]) -> Any:
    """Run a task of `output.parts`. An error is returned, so that the coordinator reports it as its own."""
    function, task = call
    try:
        return function(task, context.blocks())
    except (MrtreeError, OSError) as error:
        return error
    except Exception as error:  # values bring their own code, and its errors may not pickle
        return MrtreeError(printable(f"cannot write the output: {type(error).__name__}: {error}"))


def with_map_output(plan: Plan, options: Options) -> Plan:
    """Apply `--map-output` to a plan, and refuse it, `--prune` or `--stream` where they do not fit."""
    first, last = plan.stages[0], plan.stages[-1]
    if options.stream and (last.fold or not last.adds_depth):
        raise UsageError("--stream is for a job with no reducer; a reducer needs every input first")
    if options.prune and not (options.map_output or first.map_output):
        raise UsageError("--prune removes files of --map-output, and this job has none")
    if not options.map_output:
        return plan
    from mrtree.output.destination import layout_of, require_pyarrow
    from mrtree.output.map_output import MapOutput
    from mrtree.worker.records import fuse

    mode = formats.mode(first.each)
    if plan.shape == "raw" or plan.output or not (mode.reads_files or mode.values):
        raise UsageError("--map-output is for a job that maps files or values to records or pairs")
    if any(stage.fold for stage in plan.stages):
        raise UsageError("--map-output writes each input's own rows, so the job cannot have a reducer")
    others = {"-o": options.output, "--top": options.top, "--shard-size": options.shard_size}
    for flag, value in (others | {"--stream": options.stream}).items():
        if value:
            raise UsageError(f"--map-output writes a file for each input, so it cannot go with {flag}")
    writer = InputWriter(plan.shape, plan.key_names, options.format, options.raw_cells)

    def check_format(path: str) -> None:
        if layout_of(path, writer.format, writer.raw_cells).format == "parquet":
            require_pyarrow()

    stage = fuse(plan.stages)
    # No rows are stored, so whatever decides the files' bytes is a part of the result.
    settings = deps.Value("--map-output", ascii((options.map_output, *writer)))
    files = MapOutput(options.map_output, mode.reads_files, check_path=check_format)
    stage = replace(
        stage,
        map_output=files,
        writer=writer,
        numbered=files.numbered,
        dependencies=(*stage.dependencies, settings),
    )
    return replace(plan, stages=(stage,), shape="raw")


class InputWriter(NamedTuple):
    """How the rows of one input are written."""

    shape: Shape
    key_names: tuple[str, ...]
    format: str | None
    raw_cells: bool


def write_input(task: StageTask, stage: Stage, link: Link) -> Done:
    """Run the merge task of a leaf that is one input: write its rows to its file, and store none."""
    from mrtree.output import ResultRows
    from mrtree.output.destination import layout_of
    from mrtree.output.parts import encode_whole

    assert isinstance(task.task, Merge)
    began, writer = perf_counter(), stage.writer
    rows = ResultRows.of(tuple(chain.from_iterable(task.task.runs)), link, writer.shape, writer.key_names)
    try:
        with input_file(stage.map_output) as (temporary, path), open(temporary, "xb") as file:
            file.writelines(encode_whole(rows, layout_of(path, writer.format, writer.raw_cells)))
    except Exception as error:
        if isinstance(error, DamagedStore) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = blame(CallError(str(error)) if isinstance(error, MrtreeError) else error)
        return Done(task.id, perf_counter() - began, failures=[TaskFailure(0, 0, cause)])
    return Done(task.id, perf_counter() - began)


@contextmanager
def input_file(files: MapOutput) -> Iterator[tuple[str, str]]:
    """Give a temporary path and the final path of the current input's file, and then move it into place."""
    name, number, root, version = context.current_input()
    path, link = files.path(name, number, root), context.current.get().run.link

    def keep(receipt: Receipt) -> None:
        link.send(Put(receipt.address, receipt.dump()))

    with files.writing(path, name, version, keep, context.scratch()) as temporary:
        yield temporary, path
