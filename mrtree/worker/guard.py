"""Keeps what one call does to its process from harming other calls.

A call may change folder, close stdout or fork. Looking for that after every call would cost more than a quick
call does, so the functions that do it raise a flag, and the loop that makes calls tests only the flag.
"""

from __future__ import annotations

import io
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any

from mrtree.errors import CallError

if TYPE_CHECKING:
    import asyncio

_CLONE_FS = 0x200
_SHORTEST_SLEEP = 0.01  # seconds

current_guard: ContextVar[Guard] = ContextVar("mrtree guard")


class _LastingText(io.TextIOWrapper):
    """A standard stream that a call cannot close."""

    def close(self) -> None:
        with suppress(ValueError, OSError):
            self.flush()


class _LastingBuffer(io.BufferedWriter):
    def close(self) -> None:
        with suppress(ValueError, OSError):
            self.flush()


class Guard:
    """Undoes a call's changes to its process, and times calls by a clock that stops when the job does.

    `now` is that clock, in seconds. `show_deadline` tells the supervisor when the next concurrent call is
    due, in nanoseconds, or 0 for never.
    """

    def __init__(
        self,
        now: Callable[[], float] = time.monotonic,
        show_deadline: Callable[[int], None] = lambda deadline: None,
    ) -> None:
        self.now, self._show_deadline = now, show_deadline
        self.disturbed: list[bool] = []  # not empty when `restore` is needed. It is never rebound
        self.inline = True  # whether calls run in the caller's own process
        self.folder: str | None = None  # where every call starts
        self.keeps_folder: Callable[[], bool] = lambda: False  # whether a change of folder now is to last
        self.on_failure: Callable[[str, BaseException], None] | None = None  # told of each, with its line
        self._encoding = getattr(sys.stdout, "encoding", None)
        self._pid = os.getpid()
        self._outputs: dict[int, int] = {}  # what descriptors 1 and 2 are copies of
        self._deadlines: dict[object, int] = {}

    def install(self) -> None:
        """Take over this process, which must be a worker: its standard streams, `os.chdir` and `os.close`."""
        self.inline = False
        close = os.close

        @wraps(close)
        def watched_close(fd: int) -> None:
            if fd <= 2:
                self.disturbed[:] = [True]
            close(fd)

        vars(os).update(chdir=self._watched(os.chdir), fchdir=self._watched(os.fchdir), close=watched_close)
        os.register_at_fork(after_in_child=lambda: self.disturbed.append(True))
        self._open_stream("stdout", 1)
        self._open_stream("stderr", 2)

    def _watched(self, change: Callable[..., None]) -> Callable[..., None]:
        @wraps(change)
        def watched(*arguments: Any, **named: Any) -> None:
            lasting = self.keeps_folder()
            if not lasting and threading.current_thread().name.startswith("mrtree-"):
                _give_thread_its_own_folder()
            change(*arguments, **named)
            if lasting:
                self.folder = os.getcwd()
            else:
                self.disturbed[:] = [True]

        return watched

    def _open_stream(self, name: str, fd: int) -> None:
        buffer = _LastingBuffer(io.FileIO(fd, "w", closefd=False))
        stream = _LastingText(buffer, self._encoding, "backslashreplace", line_buffering=True)
        vars(stream)["mode"] = "w"
        vars(sys).update({name: stream, f"__{name}__": stream})

    def enter(self, folder: str) -> None:
        """Make `folder` the one where calls start."""
        _unwatched(os.chdir)(folder)
        self.folder = folder

    def write_to(self, stdout: int, stderr: int) -> None:
        """Send what calls print to these descriptors."""
        flush_streams()
        self._outputs = {1: stdout, 2: stderr}
        for fd, target in self._outputs.items():
            os.dup2(target, fd)

    def restore(self) -> None:
        """Undo what the last call did. In a child that the call forked, exit instead."""
        self.leave_if_forked()
        if not self.inline:
            self.disturbed.clear()
        try:  # noqa: SIM105
            _unwatched(os.chdir)(self.folder or ".")
        except OSError:  # a call has removed it
            pass
        for fd, target in self._outputs.items():
            try:
                os.get_inheritable(fd)
            except OSError:
                os.dup2(target, fd)
            name = "stdout" if fd == 1 else "stderr"
            try:
                closed = getattr(getattr(sys, name), "closed", False)
            except ValueError:  # its buffer was detached
                closed = True
            if closed:
                self._open_stream(name, fd)

    def leave_if_forked(self, error: BaseException | None = None) -> None:
        """In a child that a call forked, exit as a script would: the rest of the work is its parent's."""
        if os.getpid() == self._pid:
            return
        code: object = error and 1
        try:
            if isinstance(error, SystemExit):
                code = error.code
                if not isinstance(code, int | None):
                    print(code, file=sys.stderr)
            elif error:
                sys.excepthook(type(error), error, error.__traceback__)
            flush_streams()
        finally:
            os._exit(code & 255 if isinstance(code, int) else int(code is not None))

    @asynccontextmanager
    async def timeout(self, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout`, by this guard's clock.

        A call that blocks the event loop or holds the GIL cannot be timed out from here, so the supervisor is
        shown the deadline too.
        """
        import asyncio

        async with asyncio.timeout(None) as timer:
            if seconds is None:
                yield timer
                return
            loop, deadline = asyncio.get_running_loop(), self.now() + seconds

            alarm: asyncio.TimerHandle

            def check() -> None:
                nonlocal alarm
                if (left := deadline - self.now()) > 0:
                    alarm = loop.call_later(max(left, _SHORTEST_SLEEP), check)
                else:
                    timer.reschedule(loop.time())

            alarm = loop.call_later(seconds, check)
            self._deadlines[timer] = int(deadline * 1e9)
            self._show_deadline(next(iter(self._deadlines.values())))
            try:
                yield timer
            finally:
                alarm.cancel()
                del self._deadlines[timer]
                self._show_deadline(next(iter(self._deadlines.values()), 0))


def flush_streams() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()


def _unwatched(function: Any) -> Any:
    return getattr(function, "__wrapped__", function)


def _give_thread_its_own_folder() -> None:
    """Let this thread change folder alone, which Linux allows. Otherwise fail the call that is asking."""
    import asyncio
    import ctypes

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        if sys.platform == "linux" and ctypes.CDLL(None).unshare(_CLONE_FS) == 0:
            return
    raise CallError(
        "os.chdir would change the working folder of the calls that run beside this one; "
        "use absolute paths, or cwd= for a subprocess"
    )
