"""Starts and talks to the fork server, the process that forks every worker (`mrtree.worker.__main__`).

The server is a new interpreter with its own environment, so starting it changes nothing in the caller, runs
none of the caller's script, and is safe while other threads run. This module imports very little, so that the
server can start before the rest of mrtree is imported.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

from mrtree.errors import MrtreeError

# One worker runs on each core, so a library that started a thread for each core in each would thrash.
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    "from mrtree.worker.__main__ import main; main(int(sys.argv[1]), sys.argv[2] == 'maps')"
)


def fill_standard_descriptors() -> None:
    """Open the null device in place of a closed stdin, stdout or stderr, as cron may leave them.

    Otherwise the next socket or lock would take that number, and pass to every child.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _interpreter_flags() -> list[str]:
    flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode + ["-s"] * sys.flags.no_user_site
    flags += [f"-W{option}" for option in sys.warnoptions]
    return [*flags, f"-Xutf8={sys.flags.utf8_mode}"]


class ForkServer:
    """A running fork server. It kills its workers and exits when it is closed, or when this process dies.

    It imports the code for runs or, with `for_maps`, for a pool's maps. A worker imports the rest later.
    """

    def __init__(self, for_maps: bool = False) -> None:
        self._use = "maps" if for_maps else "runs"
        fill_standard_descriptors()
        self._owner = os.getpid()
        self._pid: int | None = None
        self.errors = b""  # what it wrote to stderr, once it has ended
        self._start()

    def _start(self) -> None:
        environment = dict.fromkeys(_THREAD_LIMITS, "1") | dict(os.environ) | {"PYTHONHASHSEED": "0"}
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self._socket, theirs = socket.socketpair()
        self._stderr, their_stderr = socket.socketpair()
        with theirs, their_stderr:
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, *_interpreter_flags(), "-c", _PROGRAM, str(self._owner), self._use, *path],
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_RDWR, 0),
                    (os.POSIX_SPAWN_DUP2, their_stderr.fileno(), 2),
                ],
                setpgroup=0,  # out of reach of the terminal's Ctrl-C
                setsigmask=(),
            )

    def fork(self, descriptors: Sequence[int]) -> None:
        """Ask for a worker, without waiting for it. A server that has died is started again."""
        for _ in range(2):
            with suppress(ConnectionError):
                socket.send_fds(self._socket, [b"."], descriptors)
                return
            self.close()
            self._start()
        raise MrtreeError(f"cannot start workers:\n{self.errors.decode(errors='replace')}".rstrip())

    def close(self) -> None:
        """End the server and its workers, and wait for that."""
        pid, self._pid = self._pid, None
        if pid is None or os.getpid() != self._owner:
            return
        with self._socket, self._stderr:
            try:
                self._socket.recv(1, socket.MSG_DONTWAIT)
            except BlockingIOError:  # it has not said that it is ready, so it has no worker yet
                os.kill(pid, signal.SIGKILL)
            except OSError:
                pass
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
            with suppress(OSError):
                self.errors = self._stderr.recv(4000, socket.MSG_DONTWAIT)
