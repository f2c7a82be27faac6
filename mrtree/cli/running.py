"""`run`, `resume` and `check`."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mrtree import views
from mrtree.cli.framework import explain
from mrtree.cli.options import OPTIONS, JobId, takes, typed
from mrtree.errors import MrtreeError, UsageError, exit_code

if TYPE_CHECKING:
    from mrtree.options import Options
    from mrtree.plan.events import View
    from mrtree.plan.stage import JobSpec

_SHELL = ("map", "map_output", "combine", "reduce", "merge")


@takes(*(name for name in OPTIONS if name != "keep_done"))
def run(
    job: Annotated[
        str | None,
        typer.Argument(metavar="JOB", help="job.py, job.py:name, pipeline.yaml, or a built-in job."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT...", help="Files, folders and globs, in order."),
    ] = None,
    *,
    dry_run: bool,
    progress: str | None,
    quiet: bool,
    **given: Any,
) -> None:
    """Run a job, and reuse all that is stored of it.

    The built-in jobs are wordcount, extensions, duplicates, index, stats and summarize.

    \b
      mrtree run wordcount docs/ --top 20
      mrtree run stats sales.csv --set by=region --set of=amount
      mrtree run job.py logs/ --include '*.gz' -o report.csv
      mrtree run --map 'sort {}' --merge 'sort -m {in}' parts/ -o sorted.txt
    """
    from mrtree.options import Options

    given = typed(given)
    words = [*([] if job is None else [job]), *(inputs or ())]
    with _view(progress, quiet, given.get("engine")) as view:
        is_shell = any(name in given for name in _SHELL if name != "map_output")
        is_shell |= "map_output" in given and (not words or os.path.isdir(words[0]))
        commands = {name: given.pop(name) for name in _SHELL if name in given and is_shell}
        spec = partial(_spec, words, commands, _settings(given.pop("set", ())))
        options = Options.parse(given)
        if dry_run:
            _preview(*spec(), options)
        else:
            _start(spec, "" if commands else job or "", options, view)


def _start(
    spec: Callable[[], tuple["JobSpec", list[str]]], job: str, options: "Options", view: "View"
) -> None:
    from mrtree import engines
    from mrtree.runs.signals import interruptible

    with interruptible(), engines.started(options, job=job) as make_engine:
        from mrtree.runs import commands as runs

        runs.start(*spec(), options, make_engine(), view)


def _preview(spec: "JobSpec", inputs: list[str], options: "Options") -> None:
    from mrtree.inspection.dry_run import preview
    from mrtree.views.dry_run import dry_run_lines
    from mrtree.views.printing import page_width, print_lines

    print_lines(dry_run_lines(preview(spec, inputs, options), page_width()))


@takes(
    *("output", "format", "top", "allow_incomplete", "retries", "timeout", "memory", "tolerate"),
    *("workers", "concurrency", "rate", "engine", "address", "keep_done", "api_base", "token_budget"),
    *("shard_size", "raw_cells", "price", "budget"),
    *("progress", "quiet", "state_dir"),
)
def resume(id: JobId, *, keep_done: bool, progress: str | None, quiet: bool, **given: Any) -> None:
    """Finish a job: do what is missing or failed.

    It keeps the job's manifest, options and working folder, and works from any folder. An option given here
    replaces the saved one.
    """
    from mrtree.runs import commands as runs

    given = typed(given)
    with _view(progress, quiet, given.get("engine")) as view:
        runs.resume(id, given, keep_done, view)


@takes(
    *("set", "each", "encoding", "delimiter", "manifest", "null", "root", "include", "exclude", "hidden"),
    *("limit", "members", "batch", "header", "no_header", "names", "quote", "escape", "comment", "skip"),
    *("columns", "sheet"),
)
def check(
    job: Annotated[str, typer.Argument(metavar="JOB", help="job.py, job.py:name, or a built-in job.")],
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="INPUT...", help="Files, folders and globs to sample.")
    ] = None,
    **given: Any,
) -> None:
    """Test on a sample whether a job is safe to run as a tree.

    It runs the mapper twice, in this process, and compares a flat reduce with many trees. It stores nothing,
    and exits 1 if it finds a fault.
    """
    from mrtree.inspection.check import check
    from mrtree.loader import spec_for
    from mrtree.options import Options
    from mrtree.views.check import check_lines
    from mrtree.views.printing import print_lines

    given = typed(given)
    spec = spec_for(job, _settings(given.pop("set", ())))
    stages = check(spec, inputs or (), Options.parse(given))
    print_lines(check_lines(stages))
    if any(stage.findings for stage in stages):
        raise typer.Exit(1)


def _settings(pairs: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise UsageError(f"--set takes NAME=VALUE, not {pair!r}")
        if name in settings:
            raise UsageError(f"--set {name} is given twice")
        settings[name] = value
    return settings


def _spec(
    words: list[str], commands: dict[str, str], settings: dict[str, str]
) -> tuple["JobSpec", list[str]]:
    """The job, and the words that are its inputs."""
    from mrtree.loader import spec_for
    from mrtree.plan.stage import JobSpec

    if commands and settings:
        raise UsageError("--set is for a job's parameters; a shell job has none")
    if commands and (loose := next((it for it in words if it in ("{}", "{in}", "{out}")), None)):
        raise UsageError(
            f"{loose} stands among the inputs. Put the whole command in quotes: --map 'wc -l {{}}'"
        )
    if commands:
        return JobSpec("shell", settings=commands), words
    if not words:
        raise UsageError("Name a job, or give --map or --merge. For example: mrtree run wordcount docs/")
    return spec_for(words[0], settings), words[1:]


@contextmanager
def _view(name: str | None, quiet: bool, engine: str | None) -> Iterator["View"]:
    if name is None:
        # An inline job shares the terminal: its prints and its debugger would tear the tree.
        name = "tree" if views.is_terminal(sys.stderr) and engine != "inline" else "plain"
    if name not in views.VIEWS:
        raise UsageError(f"progress must be one of {', '.join(views.VIEWS)}, not {name!r}")
    if quiet:
        yield lambda event: None
        return
    try:
        with views.open_view(name, sys.stderr) as view:
            yield view
    except (MrtreeError, OSError) as error:
        if name != "json" or isinstance(error, BrokenPipeError):
            raise
        from mrtree.views.jsonl import emit

        # Whoever reads the events can count on every line being one.
        emit(sys.stderr, "error", message=explain(error), exit_code=exit_code(error))
        raise typer.Exit(exit_code(error)) from None
