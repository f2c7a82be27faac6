"""The command line.

options   every option, declared once           arguments   parses a plain `mrtree run` without Typer
app       the commands, as Typer sees them      help        the layout of --help
running   what run, resume and check do         housekeeping   what rm and gc do
errors    turns an error into a message and an exit code
"""

import gc
import os
import sys


def main() -> None:
    """Run the command line in `sys.argv`, and exit."""
    # An inline job runs here, and must iterate its sets in the order that a worker would.
    if {"inline", "--engine=inline"} & set(sys.argv) and os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})
    gc.set_threshold(100_000, 50, 100)  # manifests and blocks are many objects, and have no cycles

    from mrtree.cli.arguments import parse_run

    try:
        # Importing Typer takes longer than a small job does, so it is kept for when it is needed.
        if parsed := parse_run(sys.argv[1:]):
            sys.exit(_run(*parsed))
        from mrtree.cli.app import app

        app(prog_name="mrtree")
    finally:
        gc.freeze()  # or Python would walk every object several times on its way out


def _run(words: list[str], given: dict[str, str | bool | list[str]]) -> int:
    """Start the workers' fork server, so that it imports while this process does, and then run the job."""
    from mrtree.engines.launcher import ForkServer

    is_local = given.get("engine", "local") == "local" and "dry_run" not in given
    server = ForkServer() if is_local else None
    try:
        from mrtree.cli import errors, running

        return errors.exit_code_of(lambda: running.run(words, given, server))
    finally:
        if server:
            server.close()
