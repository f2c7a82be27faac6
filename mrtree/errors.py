"""The errors that end a run, and the one place where they become exit codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class MrtreeError(Exception):
    """The job could not run or go on. The message is for the user, and needs no traceback.

    Raised inside a call, it stops the whole job and blames no input.
    """


class UsageError(MrtreeError, ValueError):
    """An option or an argument is wrong."""


class AlreadyRunning(MrtreeError):
    """Another process holds the job's lock."""


class DamagedStore(MrtreeError):
    """The store does not hold what was written to it."""


class Interrupted(MrtreeError):
    """A signal stopped the run after its finished work was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class Incomplete(MrtreeError):
    """Some calls failed. The rest of the work is saved under `id`, if the job has a name.

    `failures` has an object for each, with its `input`, `line`, `key`, `error` and `traceback`. `result` has
    what the other calls gave, if there is any. From `mrtree.map` it is a list with None for each failed item.
    """

    def __init__(self, message: str, id: str, failures: Sequence[Any], result: Any = None) -> None:
        super().__init__(message)
        self.id = id
        self.failures = failures
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.id, self.failures, self.result)


class CallError(Exception):
    """One call cannot be made, or did not succeed. The message is the whole cause, shown as it is.

    `detail` takes the place of a traceback: a command's stderr, for one.
    """

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


def exit_code(error: BaseException) -> int:
    match error:
        case UsageError():
            return 2
        case Incomplete():
            return 3
        case AlreadyRunning():
            return 75
        case Interrupted():
            return 128 + error.signal
        case KeyboardInterrupt():
            return 130
    return 1
