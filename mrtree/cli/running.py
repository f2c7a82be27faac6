"""What `run`, `resume`, `check` and `result` do with a parsed command line.

The workers start first, so the rest of mrtree is imported inside the functions, while they do.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from mrtree import engines, views
from mrtree.cli.errors import message_of, print_error
from mrtree.cli.options import OPTIONS
from mrtree.errors import Interrupted, MrtreeError, UsageError, exit_code
from mrtree.options import Options

if TYPE_CHECKING:
    from mrtree.engines.launcher import ForkServer
    from mrtree.plan.events import View
    from mrtree.plan.stage import JobSpec

_COMMANDS = ("map", "combine", "reduce", "merge")
_SWEEP = (":::", ":::+", "::::", "::::+")


def run(words: list[str], arguments: Mapping[str, Any], server: ForkServer | None = None) -> int:
    """Run a job, or preview it. `words` are JOB and the INPUTs, and `server` may be started already."""
    given = _given(arguments)
    progress = _Progress(given)
    return progress.exit_code_of(lambda: _run(words, given, server, progress))


def _run(words: list[str], given: dict[str, Any], server: ForkServer | None, progress: _Progress) -> None:
    from mrtree.runs.signals import interruptible

    dry_run, settings = given.pop("dry_run", False), _settings(given.pop("set", ()))
    commands = _take_commands(given, words)
    options = Options.parse(given)
    if dry_run:
        _preview(*_job(words, commands, settings, options), options)
        return
    job = "" if commands else "".join(words[:1])
    with interruptible(), engines.started(options, job=job, server=server) as make_engine:
        spec, inputs = _job(words, commands, settings, options)
        engine = make_engine()
        if options.watch:
            from mrtree.runs.watch import watch

            watch(spec, inputs, options, engine, progress.attempt)
        else:
            from mrtree.runs.commands import start

            progress.show(partial(start, spec, inputs, options, engine))


def resume(id: str, arguments: Mapping[str, Any]) -> int:
    from mrtree.runs import commands as runs

    given = _given(arguments)
    keep_done = given.pop("keep_done", False)
    progress = _Progress(given)
    return progress.exit_code_of(lambda: progress.show(partial(runs.resume, id, given, keep_done)))


def check(job: str, inputs: Sequence[str], arguments: Mapping[str, Any]) -> int:
    from mrtree.inspection.check import check
    from mrtree.jobs.lookup import spec_for
    from mrtree.views.check import check_lines
    from mrtree.views.lines import print_lines

    given = _given(arguments)
    spec = spec_for(job, _settings(given.pop("set", ())))
    stages = check(spec, inputs, Options.parse(given))
    print_lines(check_lines(stages))
    return int(any(stage.findings for stage in stages))


def result(id: str, arguments: Mapping[str, Any]) -> None:
    from mrtree.runs import commands as runs

    runs.write_result(id, Options.parse(_given(arguments)))


def _preview(spec: JobSpec, inputs: list[str], options: Options) -> None:
    from mrtree.inspection.dry_run import preview
    from mrtree.views.dry_run import dry_run_lines
    from mrtree.views.lines import page_width, print_lines

    if options.watch:
        raise UsageError("--dry-run runs nothing, so it cannot go with --watch")
    print_lines(dry_run_lines(preview(spec, inputs, options), page_width()))


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return only the options that were given, with whole numbers as `int`. `Options` checks the rest."""
    given = {name: value for name, value in arguments.items() if value or value == ""}
    for name, value in given.items():
        if OPTIONS[name].metavar == "N":
            with suppress(ValueError):
                given[name] = int(value)
    if given.pop("no_header", False):
        if "header" in given:
            raise UsageError("--header and --no-header cannot both be given")
        given["header"] = False
    return given


def _settings(pairs: Sequence[str]) -> dict[str, str]:
    """Return the job's parameters from the values of --set."""
    settings: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise UsageError(f"--set takes NAME=VALUE, not {pair!r}")
        if name in settings:
            raise UsageError(f"--set {name} is given twice")
        settings[name] = value
    return settings


def _take_commands(given: dict[str, Any], words: list[str]) -> dict[str, str]:
    """Remove a shell job's own options from `given`, and return them. For any other job, return {}."""
    commands = {name: given.pop(name) for name in _COMMANDS if name in given}
    if "map_output" in given and (commands or not words or os.path.isdir(words[0])):
        commands["map_output"] = given.pop("map_output")
    return commands


def _job(
    words: list[str], commands: dict[str, str], settings: dict[str, str], options: Options
) -> tuple[JobSpec, list[str]]:
    """Return the job's spec and its inputs."""
    from mrtree.jobs.lookup import spec_for
    from mrtree.plan.stage import JobSpec

    is_sweep = any(word in _SWEEP for word in words)
    if not commands:
        if not words:
            raise UsageError("Name a job, or give --map or --merge. For example: mrtree run wordcount docs/")
        if is_sweep:
            raise UsageError("::: gives its words to a command, so it needs --map")
        return spec_for(words[0], settings), words[1:]
    if settings:
        raise UsageError("--set is for a job's parameters; a shell job has none")
    if loose := next((it for it in words if it in ("{}", "{in}", "{out}")), None):
        raise UsageError(
            f"{loose} stands among the inputs. Put the whole command in quotes: --map 'wc -l {{}}'"
        )
    if not is_sweep:
        return JobSpec("shell", settings=commands), words

    from mrtree.runs.prepare import refuse_as_output
    from mrtree.shell import sweeps

    if options.manifest:
        raise UsageError("::: cannot go with --manifest. To read values from a file, write :::: FILE")
    for name in "include", "exclude", "hidden", "members":
        if getattr(options, name):
            raise UsageError(f"::: takes every value as it is, so it cannot go with --{name}")
    sweep = sweeps.expand(words, options.allow_empty)
    for path in sweep.lists:
        refuse_as_output(path, options.output)
        if options.watch:
            raise UsageError(
                ":::: reads its file once, so it cannot go with --watch. Use --each value -m FILE"
            )
    # The values are not part of a sweep's id, so that more can be added. The working folder is.
    about = {"sources": str(sweep.sources), "folder": os.getcwd()}
    return JobSpec("shell", settings=commands | about), sweep.combinations


class _Progress:
    """Shows a run's progress and its error as --progress and --quiet ask. It removes those from `given`."""

    def __init__(self, given: dict[str, Any]) -> None:
        # An inline job shares the terminal: its prints and its debugger would break up the live tree.
        default = "tree" if views.is_terminal(sys.stderr) and given.get("engine") != "inline" else "plain"
        self._name, self._quiet = given.pop("progress", default), given.pop("quiet", False)
        if self._name not in views.VIEWS:
            raise UsageError(f"progress must be one of {', '.join(views.VIEWS)}, not {self._name!r}")

    def show(self, action: Callable[[View], None]) -> None:
        """Call `action` with a new view."""
        if self._quiet:
            action(lambda event: None)
            return
        with views.open_view(self._name, sys.stderr) as view:
            action(view)

    def attempt(self, action: Callable[[View], None], raised: tuple[type[Exception], ...]) -> int:
        """Show one run of --watch, and the error that ends it unless that is one of `raised`."""
        code = self.exit_code_of(lambda: self.show(action), (Interrupted, *raised))
        sys.stdout.flush()
        return code

    def exit_code_of(self, action: Callable[[], None], raised: tuple[type[Exception], ...] = ()) -> int:
        try:
            action()
        except (MrtreeError, OSError) as error:
            if isinstance(error, (BrokenPipeError, *raised)):
                raise
            if self._name == "json" and not self._quiet:
                from mrtree.views.log import emit

                # A program that reads the events can count on every line being one.
                emit(sys.stderr, "error", message=message_of(error), exit_code=exit_code(error))
            else:
                print_error(error)
            return exit_code(error)
        return 0
