"""The life of a worker process, from the inside."""

from __future__ import annotations

import faulthandler
import gc
import mmap
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from mrtree.errors import MrtreeError
from mrtree.loader import load
from mrtree.store.database import Database
from mrtree.worker.link import CURSOR_BYTES, Cursor, Link, take_prints
from mrtree.worker.messages import Fatal, Ready, Reply, StageTask, Task, WorkerConfig
from mrtree.worker.preload import preload
from mrtree.worker.state import WorkerState
from mrtree.worker.wire import WorkerEnd


def main(connection: Any, lifeline: Any, job: str) -> None:
    _die_with_supervisor(lifeline.fileno())
    lifeline.close()
    wire = WorkerEnd(socket.socket(fileno=os.dup(connection.fileno())))
    connection.close()
    preload(job)
    inbox = iter(wire)
    with suppress(OSError, StopIteration):
        _guarded(wire, _serve, wire, inbox, *next(inbox))
    os._exit(1)


def _die_with_supervisor(lifeline: int) -> None:
    """Lead a process group, and leave a shell in it that kills the group when the lifeline closes.

    A thread could not do this while C code holds the GIL, and PR_SET_PDEATHSIG would spare grandchildren.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, this does not pass to a mapper's commands
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for fd in range(3):
        os.dup2(null := os.open(os.devnull, os.O_RDWR), fd)
        if null > 2:
            os.close(null)
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            os.set_inheritable(fd, fd <= 2)
    script = "exec 3<&0; (trap '' HUP INT TERM; read _ <&3; kill -KILL 0) &"
    actions = [(os.POSIX_SPAWN_DUP2, lifeline, 0)]
    os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", script], {}, file_actions=actions), 0)


def _guarded(wire: WorkerEnd, function: Callable[..., None], *arguments: Any) -> None:
    try:
        function(*arguments)
    except MrtreeError as error:
        wire.send(
            Fatal(MrtreeError(str(error)) if type(error).__module__ != MrtreeError.__module__ else error)
        )
    except MemoryError:
        os._exit(12)  # a death like any other, so that the guilty call is found
    except BaseException:
        wire.send(Fatal(MrtreeError(f"a worker failed; this is a bug in mrtree:\n{traceback.format_exc()}")))


def _serve(wire: WorkerEnd, inbox: Any, config: WorkerConfig, slot: int, scratch: str) -> None:
    prints = os.open(f"{scratch}/prints", os.O_RDWR | os.O_APPEND)
    for fd, stream in (1, sys.stdout), (2, sys.stderr):
        os.dup2(prints, fd)
        stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    faulthandler.enable(os.open(f"{scratch}/stack", os.O_WRONLY | os.O_APPEND))
    with open(f"{scratch}/cursor", "r+b") as file:
        cursor = Cursor(mmap.mmap(file.fileno(), CURSOR_BYTES))
    os.chdir(config.folder)
    sys.path[:] = config.path
    for name, value in config.env.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    look_up = Database(config.store, readonly=True).get_all if config.store else None
    link = Link(wire.send, cursor, look_up, partial(take_prints, prints))
    plan = load(config.spec, config.options, config.sources).plan
    session = WorkerState(plan, config, link, slot, scratch)
    link.take_prints()  # those of the job file's import, which belong to no shard
    gc.freeze()
    orders: SimpleQueue[Task] = SimpleQueue()

    def listen() -> None:
        for message in inbox:
            if isinstance(message, Reply):
                link.answer(message)
            elif isinstance(message, StageTask) and message.concurrency:
                threading.Thread(target=_guarded, args=(wire, session.run, message), daemon=True).start()
            else:
                orders.put(message)

    threading.Thread(target=_guarded, args=(wire, listen), name="mrtree-listener", daemon=True).start()
    wire.send(Ready())
    while True:  # in the main thread, where a mapper can use signals
        _guarded(wire, session.run, orders.get())
