"""Turns whatever stops a command into one message on stderr and an exit code."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable

from mrtree import views
from mrtree.errors import MrtreeError, exit_code
from mrtree.text import printable_lines


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command, print the error that stops it if there is one, and return the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = command()
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has read all that it wants
        return 0
    except KeyboardInterrupt as interrupt:
        return exit_code(interrupt)
    except (MrtreeError, OSError) as error:
        print_error(error)
        return exit_code(error)
    finally:
        _drop_unwritable_output()
    return code or 0


def print_error(error: MrtreeError | OSError) -> None:
    views.write(sys.stderr, printable_lines(message_of(error)) + "\n")


def message_of(error: MrtreeError | OSError) -> str:
    if isinstance(error, OSError) and error.strerror:
        from mrtree.store.limits import cause

        reason = cause(error.errno) or error.strerror
        return f"{os.fsdecode(error.filename)}: {reason}" if error.filename else reason
    return str(error)


def _drop_unwritable_output() -> None:
    """Discard buffered output that cannot be written, which Python would retry at exit and complain of."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
