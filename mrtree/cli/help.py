"""Typer's command classes, subclassed to print plain help in sections."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from mrtree import jobs
from mrtree.cli.errors import exit_code_of
from mrtree.cli.options import SECTIONS
from mrtree.text import printable

_JOB_FILES = ".py", ".yaml", ".yml"


def _write_sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections = defaultdict(list)
    for heading, row in rows:
        sections[heading].append(row)
    for heading, section in sections.items():
        with formatter.section(heading):
            formatter.write_dl(section)


def _write_params(formatter: Any, ctx: Any, params: list[Any]) -> None:
    """Write the arguments and the options, the latter in sections if they are many."""

    def row(param: Any) -> tuple[str, tuple[str, str]]:
        if param.param_type_name == "argument":
            return "Arguments", (param.metavar, param.help)
        heading = (param.rich_help_panel or list(SECTIONS)[-1]) if len(params) > 12 else "Options"
        return heading, param.get_help_record(ctx)

    _write_sections(formatter, map(row, params))


class CliCommand(TyperCommand):
    """One subcommand."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [param for param in self.params if param.param_type_name == "argument"]
        names = [param.metavar if param.required else f"[{param.metavar}]" for param in arguments]
        return [*map(str, names), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_params(formatter, ctx, self.get_params(ctx))

    def invoke(self, ctx: Any) -> None:
        invoke = super().invoke
        raise typer.Exit(exit_code_of(lambda: invoke(ctx)))


class CliGroup(TyperGroup):
    """The `mrtree` command itself."""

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
