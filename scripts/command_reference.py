"""Write docs/commands.md from each command's --help. With --check, fail if that page is stale."""

import sys
from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

from mrtree.cli.app import app

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
INTRODUCTION = """\
# Commands

<!-- Made from --help by scripts/command_reference.py. Edit the help, and run that. -->

| exit code | meaning |
|---|---|
| 0 | complete |
| 1 | could not run or go on; or `check` found a fault |
| 2 | usage |
| 3 | incomplete: some inputs failed, and the rest is saved |
| 75 | the job is already running |
| 130, 143 | interrupted by SIGINT or SIGTERM, and resumable |

A SIZE is bytes, or `64K`, `400M`, `2G`. A TIME is seconds, or `90s`, `5m`, `12h`, `30d`.
`mrtree --install-completion` makes Tab complete commands, options and job ids.
"""


def section(*command: str) -> str:
    run = CliRunner().invoke(app, [*command, "--help"], prog_name="mrtree", terminal_width=100)
    assert run.exit_code == 0, run.output
    return f"\n## {' '.join(['mrtree', *command])}\n\n```text\n{run.output}```\n"


if __name__ == "__main__":
    page = INTRODUCTION + section() + "".join(map(section, get_command(app).commands))
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page:
        sys.exit("docs/commands.md is stale. Run: python scripts/command_reference.py")
