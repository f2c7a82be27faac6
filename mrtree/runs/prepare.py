"""What a run does before it touches its store: load the job, check its arguments, and find its id."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from mrtree import formats
from mrtree.deps.versions import job_id
from mrtree.errors import UsageError
from mrtree.frozen import frozen
from mrtree.options import Options
from mrtree.plan.stage import JobSpec, LoadedJob
from mrtree.runs import delivery
from mrtree.sources.listing import InputListing
from mrtree.sources.source import Page
from mrtree.store.jobs import state_folder
from mrtree.text import printable


@frozen
class Prepared:
    """A job that is ready to run. Its inputs come from `listing`, `manifest`, `pages` or `objects`."""

    loaded: LoadedJob
    options: Options
    folder: str  # of the store; its name is the job's id
    arguments: Sequence[str] = ()  # the INPUTs
    listing: InputListing | None = None
    manifest: bytes | None = None  # the address of a stored one
    pages: Sequence[Page] | None = None
    objects: Iterable[Any] | None = None  # a library call's
    temporary: bool = False  # whether the store is removed after the run

    @property
    def id(self) -> str:
        return os.path.basename(self.folder)

    @property
    def output(self) -> str | None:
        return output_of(self.loaded, self.options)


def load_to_run(spec: JobSpec, options: Options) -> LoadedJob:
    """Load a job, and raise if running it could only fail."""
    loaded = load_job(spec, options)
    for path, _ in loaded.sources.values():
        refuse_as_output(path, options.output, "is the job's code")
    if loaded.plan.check:
        loaded.plan.check()
    return loaded


def load_job(spec: JobSpec, options: Options) -> LoadedJob:
    """Load a job, and refuse the options that do not fit it."""
    if options.engine == "inline" and options.timeout:
        raise UsageError("--timeout needs a worker to stop, so it cannot go with --engine inline")
    # A job that is passed in as an object is loaded in its caller's process, whose output is not ours.
    with muted() if options.engine != "inline" and not spec.payload else nullcontext():
        loaded = spec.load(options)
    first = loaded.plan.stages[0]
    formats.check(first.each, first.reading, options.split_size)
    if first.batch and formats.mode(first.each).chunks:
        raise UsageError('a chunk is many lines already. Leave out batch, or use each="line"')
    if options.checksum and not formats.mode(first.each).reads_files:
        raise UsageError("--checksum is for files, and this job maps none")
    return loaded


def output_of(loaded: LoadedJob, options: Options) -> str | None:
    """Return the file that the result goes to."""
    output = options.output or loaded.plan.output
    return None if output == "-" else output


def prepare(loaded: LoadedJob, inputs: Sequence[str], options: Options, temporary: bool = False) -> Prepared:
    """Prepare a job on files or values."""
    plan, state = loaded.plan, os.fspath(state_folder(options.state_dir))
    if plan.inputs and (inputs or options.manifest):
        raise UsageError("this job names its own inputs, so it takes no INPUT and no --manifest")
    arguments = plan.inputs or inputs
    listing = None if plan.one_id_for_all_inputs else listing_of(loaded, arguments, options)
    id = job_id(loaded.spec, plan, listing.sources if listing else (), options)
    return with_inputs(
        Prepared(loaded, options, os.path.join(state, id), temporary=temporary), arguments, listing
    )


def with_inputs(job: Prepared, arguments: Sequence[str], listing: InputListing | None) -> Prepared:
    """Return the job with these INPUTs. With no listing, they are its values just as they are."""
    pages = None if listing else [Page(list(arguments), "", None, {})]
    return replace(job, arguments=arguments, listing=listing, pages=pages)


def prepare_objects(
    loaded: LoadedJob, objects: Iterable[Any], options: Options, temporary: bool = False
) -> Prepared:
    """Prepare a job on the objects of a library call."""
    folder = state_folder(options.state_dir) / job_id(loaded.spec, loaded.plan, (), options)
    return Prepared(loaded, options, os.fspath(folder), objects=objects, temporary=temporary)


def refuse_as_output(path: str, output: str | None, role: str = "lists the inputs") -> None:
    """Raise if the output would replace a file that the job reads beside its inputs."""
    if output and os.path.isfile(path) and os.path.isfile(output) and os.path.samefile(path, output):
        raise UsageError(f"{printable(path)} {role}, and the output would replace it. Write to another file")


def listing_of(loaded: LoadedJob, arguments: Sequence[str], options: Options) -> InputListing:
    state, output = os.fspath(state_folder(options.state_dir)), output_of(loaded, options)
    refuse_as_output(options.manifest or "", output)
    spool = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"mrtree-manifest-{os.urandom(8).hex()}")
    try:
        listing = InputListing(
            arguments,
            replace(options, members=options.members or loaded.plan.members),
            values=formats.mode(loaded.plan.stages[0].each).values,
            never=[state, *(delivery.output_paths(output) if output else ())],
            spool=spool,
            read_rows=formats.manifest_rows,
        )
    except BaseException:
        _remove_copies(spool)
        raise
    weakref.finalize(listing, _remove_copies, spool)
    return listing


def _remove_copies(spool: str) -> None:
    for path in spool, spool + ".2":
        with suppress(OSError):
            os.unlink(path)


def copy_of_stdin(job: Prepared, folder: str) -> str | None:
    """Copy stdin to a file in `folder` if it is one of the job's inputs, and return that file."""
    if not (job.listing and job.listing.has_stdin):
        return None
    with open(0, "rb", closefd=False) as source, open(path := f"{folder}/stdin", "wb") as file:
        file.writelines(iter(lambda: source.read(1 << 20), b""))
    return path


@contextmanager
def muted() -> Iterator[None]:
    """Discard what is printed meanwhile. A job file's prints must not reach the output or a quiet stderr."""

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
