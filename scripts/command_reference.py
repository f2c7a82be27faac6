"""Writes each command's --help into docs/commands.md. With --check, it fails if that is out of date."""

import sys
from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

from mrtree.cli.app import app

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
MARKER = "<!-- The rest is made by scripts/command_reference.py. Edit the --help text, and run that. -->\n"


def section(*command: str) -> str:
    run = CliRunner().invoke(app, [*command, "--help"], prog_name="mrtree", terminal_width=100)
    assert run.exit_code == 0, run.output
    return f"\n## {' '.join(['mrtree', *command])}\n\n```text\n{run.output}```\n"


if __name__ == "__main__":
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    page = introduction + MARKER + section() + "".join(map(section, get_command(app).commands))
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page:
        sys.exit("docs/commands.md is stale. Run: python scripts/command_reference.py")
