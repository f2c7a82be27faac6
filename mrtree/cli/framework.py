"""Where the command line departs from Typer's defaults: grouped plain help, a quick start, and errors."""

from __future__ import annotations

import io
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from mrtree import jobs, views
from mrtree.errors import MrtreeError, exit_code
from mrtree.text import printable, printable_lines

_JOB_FILES = ".py", ".yaml", ".yml"


class _AsTyped:
    """Stands in for Typer's validator, which takes a tenth of a second to load pydantic.

    Every parameter is a flag, a string or a list of strings, and `mrtree.options` does the checking.
    """

    @staticmethod
    def coerce(value: Any, **_: Any) -> Any:
        return value


def _take_as_typed(params: Iterable[Any]) -> None:
    for param in params:
        param.get_runtime_param = _AsTyped


def _write_sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections = defaultdict(list)
    for heading, row in rows:
        sections[heading].append(row)
    for heading, section in sections.items():
        with formatter.section(heading):
            formatter.write_dl(section)


def _write_params(formatter: Any, ctx: Any, params: Iterable[Any]) -> None:
    def row(param: Any) -> tuple[str, tuple[str, str]]:
        if param.param_type_name == "argument":
            return "Arguments", (param.metavar, param.help)
        return param.rich_help_panel or "Options", param.get_help_record(ctx)

    _write_sections(formatter, map(row, params))


class CliCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _take_as_typed(self.get_params(ctx))
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [param for param in self.params if param.param_type_name == "argument"]
        names = [param.metavar if param.required else f"[{param.metavar}]" for param in arguments]
        return [*map(str, names), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_params(formatter, ctx, self.get_params(ctx))


class CliGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _take_as_typed(self.get_params(ctx))
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        rows = ((it.rich_help_panel, (name, it.get_short_help_str(100))) for name, it in commands.items())
        _write_sections(formatter, rows)
        _write_params(formatter, ctx, self.get_params(ctx))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if not ctx.resilient_parsing and (args[0] in jobs.NAMES or args[0].endswith(_JOB_FILES)):
            job = printable(args[0])
            ctx.fail(f"{job} is a job, not a command. Did you mean: mrtree run {job} ...")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> None:
        """Run the subcommand, and turn whatever stops it into one message and an exit code."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # `| head` has seen all that it wants
            pass
        except (MrtreeError, OSError) as error:
            views.write(sys.stderr, printable_lines(explain(error)) + "\n")
            raise typer.Exit(exit_code(error)) from None
        finally:
            _drop_unwritable_output()


def explain(error: MrtreeError | OSError) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _drop_unwritable_output() -> None:
    """Or Python would try it again on its way out, complain, and change the exit code."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
