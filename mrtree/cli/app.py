"""The `mrtree` command and its subcommands, as Typer sees them.

A subcommand is a function whose docstring is its help. It returns its exit code, or None for 0. This
module is loaded for every press of Tab, so a subcommand imports what it needs only when it is called.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from mrtree import __version__
from mrtree.cli.help import CliCommand, CliGroup
from mrtree.cli.options import RUN_OPTIONS, SECTIONS
from mrtree.errors import MrtreeError

Subcommand = Callable[..., int | None]

app = typer.Typer(
    cls=CliGroup,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _subcommand(heading: str, *options: str) -> Callable[[Subcommand], Subcommand]:
    """Add a subcommand that takes these shared options. Those that it does not name arrive in `**given`."""

    def add(function: Subcommand) -> Subcommand:
        own = inspect.signature(function).parameters.values()
        kept = [param for param in own if param.name not in options and param.kind != param.VAR_KEYWORD]
        function.__signature__ = inspect.Signature([*kept, *_parameters(options)])  # type: ignore[attr-defined]
        return app.command(cls=CliCommand, rich_help_panel=heading, options_metavar="[OPTIONS]")(function)

    return add


def _parameters(names: tuple[str, ...]) -> Iterator[inspect.Parameter]:
    """Yield the parameters from which Typer makes these options."""
    for heading, section in SECTIONS.items():
        for option in (option for option in section if option.name in names):
            kind = bool if not option.metavar else list[str] | None if option.repeats else str | None
            default = typer.Option(
                None if option.metavar else False,
                *option.flags,
                metavar=option.metavar,
                help=option.help,
                rich_help_panel=heading,
            )
            yield inspect.Parameter(
                option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
            )


def _complete_id(ctx: typer.Context, incomplete: str) -> list[str]:
    from mrtree.store import jobs

    with suppress(MrtreeError, OSError):
        folders = jobs.folders(jobs.state_folder(ctx.params.get("state_dir")))
        return [folder.name for folder in folders if folder.name.startswith(incomplete)]
    return []


def _id_argument(metavar: str = "ID") -> Any:
    help = "A job's id, or any unique prefix of it."
    return typer.Argument(metavar=metavar, help=help, autocompletion=_complete_id)


def _print_version(wanted: bool) -> None:
    if wanted:
        from mrtree.blocks import kernel

        print(f"mrtree {__version__}\n{kernel.describe()}")
        raise typer.Exit


JobId = Annotated[str, _id_argument()]
_RUN, _INSPECT, _CLEAN = "Run a job", "Inspect a job", "Clean up"
_OUTPUT_OPTIONS = ("output", "format", "top", "shard_size", "raw_cells", "allow_incomplete")


@app.callback()
def mrtree(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and the kernel in use, and exit.", callback=_print_version
        ),
    ] = False,
) -> None:
    """Run a function or a command over many files on all cores, and never lose or repeat finished work.

    \b
      mrtree run wordcount docs/ --top 20
      mrtree run job.py logs/ -o report.csv
      mrtree run --map 'gzip -t {}' backups/
    """


@_subcommand(_RUN, *RUN_OPTIONS)
def run(
    job: Annotated[
        str | None,
        typer.Argument(metavar="JOB", help="job.py, job.py:name, pipeline.yaml, or a built-in job."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT...", help="Files, folders, globs and URLs such as s3://bucket/logs/."),
    ] = None,
    **given: Any,
) -> int:
    """Run a job. Work that an earlier run stored is reused.

    The built-in jobs are wordcount, extensions, duplicates, index, stats, summarize and extract.

    \b
      mrtree run wordcount docs/ --top 20
      mrtree run stats sales.csv --set by=region --set of=amount
      mrtree run job.py logs/ --include '*.gz' -o report.csv --watch
      mrtree run clean.py raw/ --map-output 'clean/{rel}'
      mrtree run --map 'sort {}' --merge 'sort -m {in}' parts/ -o sorted.txt
      mrtree run --map './train {1} {2}' ::: 0.1 0.01 ::: small large
    """
    from mrtree.cli import running

    return running.run([*([] if job is None else [job]), *(inputs or ())], given)


@_subcommand(
    _RUN,
    *_OUTPUT_OPTIONS,
    *("retries", "timeout", "memory", "tolerate", "workers", "concurrency", "rate", "engine", "address"),
    *("keep_done", "api_base", "token_budget", "price", "budget", "progress", "quiet", "state_dir"),
)
def resume(id: JobId, **given: Any) -> int:
    """Finish a job that was interrupted or had failures.

    It uses the job's saved inputs, options and working folder, so it works from any folder. An option
    given here replaces the saved one.
    """
    from mrtree.cli import running

    return running.resume(id, given)


@_subcommand(
    _RUN,
    *("set", "each", "batch", "manifest", "null", "root", "include", "exclude", "hidden", "members", "limit"),
    *(option.name for option in SECTIONS["Reading text and tables"]),
)
def check(
    job: Annotated[str, typer.Argument(metavar="JOB", help="job.py, job.py:name, or a built-in job.")],
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="INPUT...", help="Files, folders and globs to sample.")
    ] = None,
    **given: Any,
) -> int:
    """Test on a sample that a job's result does not depend on how the work is divided.

    It runs the mapper twice, in this process, and compares one flat reduce with many trees. It stores
    nothing, and exits with 1 if it finds a problem.
    """
    from mrtree.cli import running

    return running.check(job, inputs or (), given)


@_subcommand(_INSPECT, "state_dir")
def status(
    id: Annotated[str | None, _id_argument()] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    state_dir: str | None,
) -> None:
    """List all jobs, or show one job's progress and failures."""
    from mrtree.cli import inspecting

    inspecting.status(id, as_json, state_dir)


@_subcommand(_INSPECT, *_OUTPUT_OPTIONS, "state_dir")
def result(id: JobId, **given: Any) -> None:
    """Write a job's stored result again, in any format."""
    from mrtree.cli import running

    running.result(id, given)


@_subcommand(_INSPECT, "state_dir")
def show(
    id: JobId,
    shard: Annotated[
        str,
        typer.Argument(
            metavar="SHARD", help="Its path in the tree: / is the root, and 2:/3 is in the second stage."
        ),
    ] = "/",
    *,
    state_dir: str | None,
) -> None:
    """Show one shard of the tree: its inputs, partial result, printed text and tracebacks."""
    from mrtree.cli import inspecting

    inspecting.show(id, shard, state_dir)


@_subcommand(_INSPECT, "state_dir")
def why(
    id: JobId,
    key: Annotated[
        str,
        typer.Argument(metavar="KEY", help="As the output shows it. Put commas between a tuple's parts."),
    ],
    everything: Annotated[
        bool, typer.Option("--all", help="Show every shard and input, not only the largest.")
    ] = False,
    *,
    state_dir: str | None,
) -> None:
    """Show which inputs contributed to a key's value.

    Where only a leaf's combined result is stored, its inputs are mapped again, in this process.
    """
    from mrtree.cli import inspecting

    inspecting.why(id, key, everything, state_dir)


@_subcommand(_INSPECT, "state_dir")
def report(
    id: JobId,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE.html", help="Where to write the page. - is stdout.")
    ],
    *,
    state_dir: str | None,
) -> None:
    """Write one HTML page on a job: what failed, what to run next, and where the time went.

    The page needs no other file. It replaces only an earlier report.
    """
    from mrtree.cli import inspecting

    inspecting.report(id, output, state_dir)


@_subcommand(_CLEAN, "state_dir")
def rm(ids: Annotated[list[str], _id_argument("ID...")], *, state_dir: str | None) -> None:
    """Remove jobs and all their stored work. Inputs and outputs are not touched."""
    from mrtree.cli import housekeeping

    housekeeping.remove(ids, state_dir)


@_subcommand(_CLEAN, "quiet", "state_dir")
def gc(
    older_than: Annotated[
        str | None,
        typer.Option(
            "--older-than", metavar="TIME", help="Also remove jobs not run within TIME, such as 30d."
        ),
    ] = None,
    *,
    quiet: bool,
    state_dir: str | None,
) -> None:
    """Free the disk space that stores no longer use. Jobs in use are left alone."""
    from mrtree.cli import housekeeping

    housekeeping.collect_garbage(older_than, quiet, state_dir)
