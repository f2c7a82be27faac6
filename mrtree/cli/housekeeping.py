"""`rm` and `gc`."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from mrtree import text
from mrtree.cli.options import id_argument, takes
from mrtree.errors import AlreadyRunning, MrtreeError

if TYPE_CHECKING:
    from pathlib import Path


@takes("state_dir")
def rm(ids: Annotated[list[str], id_argument("ID...")], *, state_dir: str | None) -> None:
    """Remove jobs and all their stored work. Inputs and outputs are not touched."""
    from mrtree.store import jobs

    for folder in dict.fromkeys(jobs.find(jobs.state_folder(state_dir), id) for id in ids):
        jobs.remove(folder)


@takes("quiet", "state_dir")
def gc(
    older_than: Annotated[
        str | None,
        typer.Option(
            "--older-than", metavar="TIME", help="Also remove the jobs last run before this, such as 30d."
        ),
    ] = None,
    *,
    quiet: bool,
    state_dir: str | None,
) -> None:
    """Give back the disk space that stores no longer use. Running jobs are left alone."""
    from mrtree.store import jobs
    from mrtree.text import parse_duration

    since = None if older_than is None else time.time() - parse_duration(older_than, "--older-than")
    problems = []
    for folder in jobs.folders(jobs.state_folder(state_dir)):
        try:
            done = _collect(folder, since)
        except AlreadyRunning:
            done = "running, left alone"
        except (MrtreeError, OSError) as error:
            problems.append(str(error))
            continue
        if not quiet:
            print(f"{text.printable(folder.name)}: {done}")
    if problems:
        raise MrtreeError("\n".join(problems))


def _collect(folder: "Path", since: float | None) -> str:
    from mrtree.store import jobs

    before = jobs.size(folder)
    if since is not None:
        last_run = folder.stat().st_mtime  # for want of a record
        with suppress(MrtreeError), jobs.StoredJob(folder) as job:
            last_run = max(job.record.started, job.record.updated)
        if last_run < since:
            jobs.remove(folder)
            return f"removed, {text.size(before)}"
    jobs.compact(folder)
    return f"{text.size(before)} to {text.size(jobs.size(folder))}"
