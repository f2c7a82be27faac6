"""`status`, `result`, `show`, `why` and `report`. They only read the store, even during a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mrtree.cli.options import JobId, id_argument, takes, typed

if TYPE_CHECKING:
    from mrtree.store.jobs import StoredJob


@contextmanager
def opened(id: str, state_dir: str | None) -> Iterator["StoredJob"]:
    from mrtree.store import jobs

    with jobs.StoredJob(jobs.find(jobs.state_folder(state_dir), id)) as job:
        yield job


@takes("state_dir")
def status(
    id: Annotated[str | None, id_argument()] = None,
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
    *,
    state_dir: str | None,
) -> None:
    """List all jobs, or show one job's tree and failures."""
    from mrtree.store.jobs import state_folder
    from mrtree.views import status
    from mrtree.views.jsonl import dumps
    from mrtree.views.printing import page_width, print_lines

    if id is None:
        state = state_folder(state_dir)
        summaries = status.summaries(state)
        if as_json:
            print(dumps(summaries))
        else:
            print_lines(status.list_lines(summaries, state))
        return
    with opened(id, state_dir) as job:
        if as_json:
            print(dumps(status.details(job)))
        else:
            print_lines(status.job_lines(job, page_width()))


@takes("output", "format", "top", "shard_size", "raw_cells", "allow_incomplete", "state_dir")
def result(id: JobId, **given: Any) -> None:
    """Write a job's stored answer again, in any format."""
    from mrtree.options import Options
    from mrtree.runs import commands as runs

    runs.write_result(id, Options.parse(typed(given)))


@takes("state_dir")
def show(
    id: JobId,
    shard: Annotated[
        str, typer.Argument(metavar="SHARD", help="Its path: / is the root, 2:/3 is in the second stage.")
    ] = "/",
    *,
    state_dir: str | None,
) -> None:
    """Show one shard: range, children, partial, prints and tracebacks."""
    from mrtree.views.printing import page_width, print_lines
    from mrtree.views.shard import shard_lines

    with opened(id, state_dir) as job:
        print_lines(shard_lines(job, shard, page_width()))


@takes("state_dir")
def why(
    id: JobId,
    key: Annotated[
        str,
        typer.Argument(metavar="KEY", help="As the output shows it; a tuple's parts with commas between."),
    ],
    everything: Annotated[
        bool, typer.Option("--all", help="Every shard and input, not only the largest.")
    ] = False,
    *,
    state_dir: str | None,
) -> None:
    """Show which shards and inputs made a key's value.

    Where only a leaf is stored, its inputs are mapped again, in this process.
    """
    from mrtree.views.printing import page_width, print_lines
    from mrtree.views.why import why_lines

    with opened(id, state_dir) as job:
        print_lines(why_lines(job, key, everything, page_width()))


@takes("state_dir")
def report(
    id: JobId,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE.html", help="Where to write the page.")
    ],
    *,
    state_dir: str | None,
) -> None:
    """Write one HTML page on where a job's time went.

    It has the tree, a timeline of the workers, the slowest inputs, the largest keys, the failures and the top
    results, and needs no other file.
    """
    from mrtree.output import check_writable, write_atomically
    from mrtree.views.report import page

    check_writable(output)
    with opened(id, state_dir) as job:
        write_atomically(output, [page(job).encode()])
