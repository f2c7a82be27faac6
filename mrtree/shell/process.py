"""A command's process and its pipes. It stays in its worker's process group, and is stopped with the worker.

This uses `posix_spawn` directly, because `subprocess` encodes the whole environment in Python for every
call, which takes a good part of a short command's time.
"""

from __future__ import annotations

import os
import select
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

_BLOCK = 1 << 16
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def inheritable_descriptors() -> list[int]:
    """Return the file descriptors, other than the standard three, that a child would inherit."""
    found = []
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):
                found.append(fd)
    return found


class CommandProcess:
    """A running program that gets none of the descriptors in `withheld`. Leaving its `with` waits for it."""

    def __init__(
        self,
        program: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        has_stdin: bool,
        withheld: Sequence[int],
    ) -> None:
        self.exit_code: int | None = None  # negative for a signal
        self._pipes: dict[int, int] = {}  # our open ends, by the child's descriptor
        theirs: dict[int, int] = {}
        try:
            for number in 1, 2:
                self._pipes[number], theirs[number] = os.pipe()
            if has_stdin:
                theirs[0], self._pipes[0] = os.pipe()
            else:
                theirs[0] = os.open(os.devnull, os.O_RDONLY)
            actions: list[Any] = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in theirs.items()]
            actions += ((os.POSIX_SPAWN_CLOSE, fd) for fd in withheld)
            self._pid = os.posix_spawn(
                program, list(arguments), environment, file_actions=actions, setsigdef=_IGNORED_BY_PYTHON
            )
        except BaseException:
            self._close(*self._pipes)
            raise
        finally:
            for fd in theirs.values():
                os.close(fd)

    def __enter__(self) -> CommandProcess:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            self.kill()
        self._close(*self._pipes)
        self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _close(self, *numbers: int) -> None:
        for number in numbers:
            os.close(self._pipes.pop(number))

    def exchange(self, stdin: Iterable[bytes], on_stderr: Callable[[bytes], None]) -> Iterator[bytes]:
        """Yield the stdout, while writing the stdin and reading the stderr, so that no pipe fills."""
        poller, numbers = select.poll(), {fd: number for number, fd in self._pipes.items()}
        for fd, number in numbers.items():
            poller.register(fd, select.POLLIN if number else select.POLLOUT)
        if 0 in self._pipes:
            os.set_blocking(self._pipes[0], False)
        unsent, chunks = memoryview(b""), filter(None, stdin)
        while self._pipes:
            for fd, _ in poller.poll():
                if numbers[fd] == 0:
                    unsent = unsent or memoryview(next(chunks, b""))
                    with suppress(BrokenPipeError):  # it has read all that it wants
                        if unsent:
                            unsent = unsent[os.write(fd, unsent[:_BLOCK]) :]
                            continue
                elif data := os.read(fd, _BLOCK):
                    if numbers[fd] == 1:
                        yield data
                    else:
                        on_stderr(data)
                    continue
                poller.unregister(fd)
                self._close(numbers[fd])

    def kill(self) -> None:
        """Kill the process and every process that it started."""
        import psutil

        with suppress(psutil.Error):
            root = psutil.Process(self._pid)
            for each in [root, *root.children(recursive=True)] if self.exit_code is None else ():
                with suppress(psutil.Error):
                    each.kill()
