"""The fork server: a process that imports the worker's code once, and forks a worker for each request.

It runs no user code and starts no thread, so forking it is safe. Its stdin is a socket from its owner, and a
request is one byte with the worker's file descriptors. The first of those is a status socket, on which the
server writes the worker's process id and later its exit code. Closing that socket kills the worker.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from mrtree.worker import preload, process
from mrtree.worker.wire import STATUS

_OWNER_CHECK = 500  # milliseconds. A child that the owner forked can keep its socket open after its death
_MOST_DESCRIPTORS = 8


def main(owner: int, for_maps: bool) -> None:
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):
                os.close(fd)
    preload.import_worker_code(for_maps)
    server = _Server()
    gc.freeze()  # so that no collection in a worker copies these pages
    with suppress(ConnectionError):
        server.serve(owner)
    server.kill_all()
    os._exit(0)


def _fork_context() -> Any:
    """Import `multiprocess` without dill, which is optional, slow to import, and of no use to a fork."""
    sys.modules["dill"] = None  # type: ignore[assignment]
    try:
        import multiprocess.popen_fork  # now, and not when the first worker is asked for

        return multiprocess.get_context("fork")
    finally:
        del sys.modules["dill"]


def _forget_multiprocess() -> None:
    """Let a job that uses `multiprocess` itself import it afresh, with dill."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "multiprocess"]:
        del sys.modules[name]


class _Server:
    def __init__(self) -> None:
        self._context = _fork_context()
        self._requests = socket.socket(fileno=0)
        self._workers: dict[socket.socket, Any] = {}  # by status socket
        self._lifeline, self._lifeline_held = os.pipe()  # every worker dies when this closes
        self._signals, self._signals_sent = socket.socketpair()
        self._signals_sent.setblocking(False)
        signal.set_wakeup_fd(self._signals_sent.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self, owner: int) -> None:
        self._requests.sendall(b".")
        while os.getppid() == owner:
            poller = select.poll()
            for source in self._requests, self._signals, *self._workers:
                poller.register(source, select.POLLIN)
            active = {fd for fd, _ in poller.poll(_OWNER_CHECK)}
            if self._signals.fileno() in active:
                self._signals.recv(4096)
            for status, worker in list(self._workers.items()):
                if status.fileno() in active or worker.exitcode is not None:
                    self._end(status)
            if self._requests.fileno() in active:
                request, descriptors, _, _ = socket.recv_fds(self._requests, 1, _MOST_DESCRIPTORS)
                if not request:
                    return
                self._fork(socket.socket(fileno=descriptors[0]), descriptors[1:])

    def _fork(self, status: socket.socket, descriptors: list[int]) -> None:
        self._workers[status] = worker = self._context.Process(
            target=self._become_worker, args=descriptors, name="mrtree-worker"
        )
        worker.start()
        for fd in descriptors:
            os.close(fd)
        with suppress(OSError):
            status.sendall(STATUS.pack(worker.pid))

    def _become_worker(self, *descriptors: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._lifeline_held)
        for ours in self._signals, self._signals_sent, *self._workers:
            ours.close()
        self._requests.detach()
        _forget_multiprocess()
        process.main(self._lifeline, *descriptors)

    def _end(self, status: socket.socket) -> None:
        """Kill a worker and all that it started, and report its exit code."""
        worker = self._workers.pop(status)
        _kill(worker)
        worker.join()
        with status, suppress(OSError):
            status.sendall(STATUS.pack(worker.exitcode))
        worker.close()

    def kill_all(self) -> None:
        for worker in self._workers.values():
            _kill(worker)
        for status in list(self._workers):
            self._end(status)


def _kill(worker: Any) -> None:
    worker.kill()  # it may have no group yet
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
