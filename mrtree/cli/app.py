"""The `mrtree` command and its subcommands.

To add one, write a function whose docstring is its help, and list it in `COMMANDS`. This module is loaded
for every run and every press of Tab, so a command imports what it needs only when it is called.
"""

from collections.abc import Callable
from typing import Annotated

import typer

from mrtree import __version__
from mrtree.cli import housekeeping, inspecting, running
from mrtree.cli.framework import CliCommand, CliGroup

COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Run a job": [running.run, running.resume, running.check],
    "Look at a job": [
        inspecting.status,
        inspecting.result,
        inspecting.show,
        inspecting.why,
        inspecting.report,
    ],
    "Clean up": [housekeeping.rm, housekeeping.gc],
}

app = typer.Typer(
    cls=CliGroup,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for heading, functions in COMMANDS.items():
    for function in functions:
        app.command(cls=CliCommand, rich_help_panel=heading, options_metavar="[OPTIONS]")(function)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mrtree {__version__}")
        raise typer.Exit


@app.callback()
def mrtree(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """Turn a pile of files into one answer on all cores, and never lose or repeat finished work.

    \b
      mrtree run wordcount docs/ --top 20
      mrtree run job.py logs/ -o report.csv
      mrtree run --map 'gzip -t {}' backups/
    """
