"""All that a run does before it touches its store: load the job, list its inputs, and find its id."""

from __future__ import annotations

import os
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mrtree.errors import MrtreeError, UsageError
from mrtree.loader import Loaded, load
from mrtree.options import Options
from mrtree.plan.stage import JobSpec
from mrtree.runs import summary, versions
from mrtree.sources.manifest import Manifest, list_inputs
from mrtree.store.jobs import StoredJob, state_folder
from mrtree.text import count, printable


@dataclass(frozen=True)
class Prepared:
    loaded: Loaded
    options: Options
    manifest: Manifest
    folder: str  # of the store; its name is the job's id
    objects: Iterable[Any] | None = None  # a library call's, in place of a manifest

    @property
    def id(self) -> str:
        return os.path.basename(self.folder)


def load_to_run(spec: JobSpec, options: Options) -> Loaded:
    loaded = load_job(spec, options)
    if loaded.plan.check:
        loaded.plan.check()
    return loaded


def load_job(spec: JobSpec, options: Options) -> Loaded:
    if options.engine == "inline" and options.timeout:
        raise UsageError("--timeout needs a worker to stop, so it cannot go with --engine inline")
    with muted() if spec.kind == "file" and options.engine != "inline" else nullcontext():
        loaded = load(spec, options)
    if options.checksum and loaded.plan.stages[0].each in ("value", "object"):
        raise UsageError("--checksum is for files, and this job maps none")
    return loaded


def output_of(loaded: Loaded, options: Options) -> str | None:
    """The file that the answer goes to."""
    output = options.output or loaded.plan.output
    return None if output == "-" else output


def prepare(loaded: Loaded, inputs: Sequence[str], options: Options) -> Prepared:
    plan, state = loaded.plan, os.fspath(state_folder(options.state_dir))
    if plan.inputs and (inputs or options.manifest):
        raise UsageError("this job names its own inputs, so it takes no INPUT and no --manifest")
    output = output_of(loaded, options)
    never = [state, *map(os.path.abspath, (output, summary.missing_file(output)) if output else ())]
    manifest = list_inputs(plan.inputs or inputs, options, each=plan.stages[0].each, never=never)
    id = versions.job_id(loaded.spec, manifest.sources, options)
    if output and plan.stages[0].each != "value":
        _refuse_to_replace_input(output, plan.inputs or inputs, Path(state, id))
    if plan.own_outputs and (dropped := plan.own_outputs(manifest.names)):
        if not os.path.isdir(os.path.join(state, id)):  # then this job did not make them
            first, files = manifest.names[min(dropped)], count(len(dropped), "file")
            notice = (
                f"--map-output names {files} among the inputs, such as {first}: replaced, and not mapped."
            )
            loaded = loaded._replace(plan=replace(plan, notices=(*plan.notices, notice)))
        manifest = _without(manifest, dropped)
    if limit := options.limit:
        roots = [root for root in manifest.roots if root[0] < limit]
        manifest = replace(manifest, names=manifest.names[:limit], roots=roots)
    return Prepared(loaded, options, manifest, os.path.join(state, id))


def _refuse_to_replace_input(output: str, inputs: Sequence[str], store: Path) -> None:
    """A shell's glob may well name the job's last output, which is passed over. Any other file is data."""
    target = os.path.realpath(output)
    last = {os.path.basename(output), os.path.basename(target)}
    named = (it for it in inputs if os.path.basename(it) in last and os.path.realpath(it) == target)
    if not os.path.isfile(target) or not any(named):
        return
    with suppress(MrtreeError, OSError), StoredJob(store) as job:
        before = job.record.options["output"]
        if before and os.path.realpath(os.path.join(job.record.folder, before)) == target:
            return
    raise UsageError(
        f"{printable(output)} is both an INPUT and the output, and would be replaced unread. "
        "Write to another file or, if it is an old output, remove it"
    )


def _without(manifest: Manifest, dropped: set[int]) -> Manifest:
    places = sorted(dropped)
    roots = {first - bisect_left(places, first): root for first, root in manifest.roots}
    names = [name for place, name in enumerate(manifest.names) if place not in dropped]
    return replace(manifest, names=names, roots=list(roots.items()))


@contextmanager
def muted() -> Iterator[None]:
    """What a job file prints as it is imported must reach neither the output nor a quiet run's stderr."""

    def flush() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()

    flush()
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    with open(os.devnull, "wb") as null:
        for fd in saved:
            os.dup2(null.fileno(), fd)
    try:
        yield
    finally:
        flush()
        for fd, original in saved.items():
            os.dup2(original, fd)
            os.close(original)
