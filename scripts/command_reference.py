"""Writes docs/commands.md from each command's --help. With --check, it fails if that page is out of date."""

import sys
from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

from mrtree.cli.app import app

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
INTRODUCTION = """\
# Commands

<!-- Made from --help by scripts/command_reference.py. Edit the help, and run that. -->

This page has the `--help` of every command. To start a job, and to finish it after a failure or Ctrl-C:

```sh
mrtree run wordcount sample_data/docs --top 5 --name words
mrtree status words
mrtree resume words
```

A SIZE is a number of bytes, or is written like `64K`, `400M` or `2G`. A TIME is a number of seconds, or is written
like `90s`, `5m`, `12h` or `30d`. After `mrtree --install-completion`, Tab completes commands, options and job ids.

## Exit codes

| exit code | meaning |
|---|---|
| 0 | complete |
| 1 | the job could not start or continue, or `check` found a problem |
| 2 | an option or argument is wrong |
| 3 | incomplete: some inputs failed, and the rest is saved |
| 75 | the job is already running |
| 130, 143 | interrupted by SIGINT or SIGTERM, and resumable |

## Run again whenever something changes

```console
$ mrtree run report.py /var/log/nginx -o report.csv --watch
```

After the first run, `--watch` waits for a change and then runs the job again, on the same workers. Each run is an
ordinary one, so it maps only what is new, and replaces the output only if it is complete.

- It watches the inputs, the manifest, the job's file and its local modules, `--depends` files, and a shell job's
  scripts and programs. A changed job file is loaded again.
- A run that fails prints its error, and watching goes on. So does a job file with a syntax error, or a folder with no
  inputs yet. Ctrl-C or another signal ends it. So does a wrong option, or a job that is already running, at the start.
- Local changes arrive as file events, within a tenth of a second. URLs, network file systems and the targets of links
  are polled: every 2 seconds, or 5 for URLs, and less often if listing the inputs is slow.
- A file that is still being written may be read in part, and is then read again. To avoid that, write it under a hidden
  name and rename it.
- `--fresh` applies to the first run only. A `::::` file is read once. Stdin cannot be watched.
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
