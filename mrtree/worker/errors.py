"""Describes failures as text, which can always be sent from a worker and stored, as an exception cannot."""

from __future__ import annotations

import errno
import os
import re
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mrtree.blocks.folds import Broken
from mrtree.deps.modules import is_local, is_own
from mrtree.errors import CallError, MrtreeError
from mrtree.plan.tasks import Cause
from mrtree.text import shorten
from mrtree.worker.guard import current_guard

_LONGEST_ERROR, _LONGEST_DETAIL = 500, 8000
_MOST_EXCEPTIONS = 20


def blame(error: BaseException, detailed: bool = True) -> Cause:
    """Describe why a call failed. An error that is not its input's fault is raised, and so stops the job."""
    if guard := current_guard.get(None):
        guard.leave_if_forked(error)
    if isinstance(error, MrtreeError) or (guard and guard.inline and isinstance(error, KeyboardInterrupt)):
        raise error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str | bytes) else ""
        raise MrtreeError(f"the disk is full: {error.strerror}{where}") from None
    cause = explain(error, detailed)
    if guard and guard.on_failure:
        guard.on_failure(cause.error, error)
    return cause


class Raised(NamedTuple):
    """Carries a failed call's own exception to a library's caller. It is never stored."""

    error: str  # the failure's one line
    exception: bytes


def exception_sender(send: Callable[[Raised], None]) -> Callable[[str, BaseException], None]:
    """Return a function that sends the first few distinct exceptions that it is given."""
    sent: set[str] = set()

    def send_first(line: str, error: BaseException) -> None:
        if line not in sent and len(sent) < _MOST_EXCEPTIONS:
            sent.add(line)
            send(Raised(line, pickled(error)))

    return send_first


def pickled(error: BaseException) -> bytes:
    """Return an exception's pickle, or b"" if it has none."""
    from mrtree.blocks import portable

    try:
        return portable.dumps_data(error, in_band=True)[0]
    except Exception:
        return b""


def broken(error: BaseException) -> Broken:
    return Broken(*blame(error)[:2])


def explain(error: BaseException, detailed: bool = True) -> Cause:
    """Describe an exception. The traceback has the user's frames, and none of mrtree's."""
    if isinstance(error, CallError):
        return Cause(
            _one_line(str(error)), shorten(error.detail, _LONGEST_DETAIL), re.sub(r"\d+", "", str(error))
        )
    if type(error).__name__ == "BdbQuit":
        return Cause("breakpoint() works only with --engine inline", sort="breakpoint")
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 1))
    frames = [frame for frame in frames if _is_users(frame[0])]
    last = next((frame for frame in reversed(frames) if is_local(frame[0])), frames[-1] if frames else None)
    where = f" ({os.path.basename(last[0])}:{last[1]})" if last else ""
    name, message = type(error).__name__, _message(error)
    text = f"{name}: {_one_line(message)}" if message else name
    return Cause(text + where, _traceback(error) if frames and detailed else "", name + where)


def _is_users(path: str) -> bool:
    if path.startswith("mrtree/") and path.endswith((".pyx", ".pxi")):  # Cython's frames have relative paths
        return False
    return not is_own(path) and not any(
        part in path for part in ("importlib", "/concurrent/futures/", "/asyncio/")
    )


def _message(error: BaseException) -> str:
    try:
        return str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception:
        return ""


def _one_line(text: str) -> str:
    return shorten(" ".join(text.splitlines()), _LONGEST_ERROR)


def _traceback(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    for link in _chain(described):
        link.stack[:] = [frame for frame in link.stack if _is_users(frame.filename)]
    return shorten("".join(described.format()).rstrip(), _LONGEST_DETAIL)


def _chain(first: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    links = [first]
    for link in links:
        yield link
        links += filter(None, (link.__cause__, link.__context__, *(link.exceptions or ())))


def timed_out(seconds: float) -> Cause:
    return Cause(f"timed out after {seconds:g}s", sort="timed out")


def ended_with(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"killed by {signal.Signals(-code).name}"
    return f"killed by signal {-code}"


def users_stack(dump: str) -> str:
    """Return the stack of the thread that crashed from a `faulthandler` dump, without mrtree's frames."""
    head, found, rest = dump.partition("Current thread")
    if not found:
        return dump.strip()
    frames = [line for line in rest.split("\n\n")[0].splitlines()[1:] if not _is_internal(line)]
    return "\n".join([head.partition("\n")[0], "Stack (most recent call first):", *frames])


def _is_internal(line: str) -> bool:
    path = line.partition('"')[2].partition('"')[0]
    return (
        not _is_users(path)
        or path == "<string>"
        or "/multiprocess/" in path
        or path.endswith("/threading.py")
    )
