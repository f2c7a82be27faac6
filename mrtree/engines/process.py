"""A worker process, from the outside: starting it, enforcing its limits, and explaining its death."""

from __future__ import annotations

import fcntl
import mmap
import os
import select
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from typing import IO

from mrtree import text
from mrtree.engines.launcher import ForkServer
from mrtree.engines.placement import AnyTask, StartFailed, WorkerHandle
from mrtree.errors import UsageError
from mrtree.plan.tasks import Cause, Death, Map
from mrtree.worker import link, messages
from mrtree.worker.errors import Raised, ended_with, timed_out, users_stack
from mrtree.worker.messages import Message, StageTask, WorkerConfig
from mrtree.worker.wire import CLOCK, STATUS, Begin, CallTask, End, Start, Stop, SupervisorEnd

_CHECK = 0.02  # seconds between checks of a worker's limits
_LONGEST_TICK = 0.25  # seconds. A longer gap between two checks means that the job was stopped
_OWN_TIMEOUT = 1.5  # seconds that a worker has to time out a concurrent call by itself
_EXIT_WAIT, _INTERRUPTED_EXIT_WAIT = 30.0, 0.5  # seconds that an idle worker has to close its files
_FILE_CLOCK_TICK = 0.01  # seconds that a file's time may lag behind the clock
_SOCKET_BUFFER = 4 << 20

Report = Message | StartFailed | Raised


class Bell:
    """Wakes a thread that is waiting in `hear_from`."""

    def __init__(self) -> None:
        self.socket, self._other_end = socket.socketpair()
        self._other_end.setblocking(False)

    def ring(self) -> None:
        with suppress(OSError):
            self._other_end.send(b".")

    def close(self) -> None:
        self.socket.close()
        self._other_end.close()


def _nameless_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError:  # as in a container with no writable temporary folder
        if sys.platform != "linux":
            raise
        return open(os.memfd_create("mrtree"), "r+b", buffering=0)


class WorkerProcess(WorkerHandle):
    """One worker on this machine. With `prints_through`, calls outside a run print to our own streams."""

    def __init__(
        self, server: ForkServer, start: Start, memory: int | None, prints_through: bool = False
    ) -> None:
        super().__init__()
        if memory and sys.platform != "linux":
            raise UsageError("--memory works only on Linux, where a worker's own pages can be counted")
        self._server, self._memory = server, memory
        self.in_run = self.has_loaded = self.gone = False
        self.unanswered = 0  # messages that it has yet to answer with `Ready`
        self._scratch: str | None = None
        self.born = time.time() - _FILE_CLOCK_TICK
        self._status_data = b""
        self._cancelled = False
        self._seen: tuple[tuple[int, int, int], float] | None = None  # a call, and when it was first seen
        self._clock = self._last_tick = time.monotonic()
        self._next_check = self._next_measure = 0.0
        with ExitStack() as ours, ExitStack() as theirs:
            self._prints, self._stack = (ours.enter_context(_nameless_file()) for _ in range(2))
            fcntl.fcntl(self._prints, fcntl.F_SETFL, os.O_APPEND)
            cursor = theirs.enter_context(_nameless_file())
            cursor.write(bytes(link.CURSOR_BYTES))  # or a full disk would be SIGBUS
            self._cursor = link.Cursor(mmap.mmap(cursor.fileno(), link.CURSOR_BYTES))
            self._cursor.slots[link.TASK] = link.NO_TASK
            (self.status, their_status), (connection, their_connection) = (
                (ours.enter_context(one), theirs.enter_context(other))
                for one, other in (socket.socketpair(), socket.socketpair())
            )
            for end in connection, their_connection:
                with suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            files = their_status, their_connection, cursor, self._prints, self._stack
            server.fork([file.fileno() for file in files] + [1, 2] * prints_through)
            self._files = ours.pop_all()
        self.wire = SupervisorEnd(connection)
        self._request(start._replace(argv=sys.argv))

    def send(self, message: object) -> None:
        self._tick(time.monotonic())
        self.wire.send(message)

    def _request(self, message: Start | Begin | End) -> None:
        self.unanswered += 1
        self.send(message)

    def begin(self, config: WorkerConfig, scratch: str) -> None:
        """Have it load a run's job. `scratch` is made, and is removed if the worker dies."""
        os.mkdir(scratch)
        self._scratch, self.in_run, self.has_loaded = scratch, True, True
        self._request(Begin(config, self.slot, scratch))

    def end(self) -> None:
        self._scratch, self.in_run = None, False
        self._request(End())

    @property
    def position(self) -> dict[int, int]:
        id = self._cursor.slots[link.TASK]
        return {id: self._cursor.position} if id in self.tasks else {}

    @property
    def has_limits(self) -> bool:
        """Whether it must be checked even when it says nothing."""
        return bool(self.tasks) and bool(self._memory or any(map(_timeout, self.tasks.values())))

    def receive(self) -> list[Message]:
        received: list[Message] = self.wire.receive()
        for message in received:
            self.note(message)
            self.unanswered -= isinstance(message, messages.Ready)
        return received

    def read_status(self) -> bool:
        """Read what the fork server has said, which may block. Returns whether the worker has ended."""
        data = b""
        with suppress(ConnectionError):
            data = self.status.recv(2 * STATUS.size)
        self._status_data += data
        return not data or len(self._status_data) == 2 * STATUS.size

    def _status(self, index: int) -> int | None:
        """Return the process id (`index` 0) or exit code (`index` 1), if the fork server has sent it."""
        told = self._status_data[index * STATUS.size : (index + 1) * STATUS.size]
        return STATUS.unpack(told)[0] if len(told) == STATUS.size else None

    def _tick(self, now: float) -> None:
        """Advance the clock that times its calls, which leaves out the time that the job was stopped."""
        self._clock += min(now - self._last_tick, _LONGEST_TICK)
        self._last_tick = now
        self._cursor.slots[CLOCK] = int(self._clock * 1e9)

    def check(self, has_status: bool) -> list[Report]:
        """Kill it if it is past a limit. If it is dead, return its last messages, which end with `Gone`."""
        ended = has_status and self.read_status()
        if self.wire.ended and not ended:
            while not ended and _is_readable([self.status], 0.5):
                ended = self.read_status()
            if not ended:
                return self._kill_and_report(Cause("closed the worker's pipe"))
        if ended:
            code = self._status(1)
            return self._kill_and_report(None if code is None or self._cancelled else Cause(ended_with(code)))
        if (now := time.monotonic()) < self._next_check:
            return []
        self._next_check = now + _CHECK / 2
        self._tick(now)
        if self._memory and self.tasks and now > self._next_measure and (pid := self._status(0)):
            from mrtree.engines.memory import uses_more_than

            too_much = uses_more_than(self._memory, pid)
            self._next_measure = now + 20 * (time.monotonic() - now)
            if too_much:
                return self._kill_and_report(Cause(f"used more than --memory {text.size(self._memory)}"))
        return self._check_time()

    def _check_time(self) -> list[Report]:
        slots, now = self._cursor.slots, self._clock
        task = self.tasks.get(slots[link.TASK])
        if task and (timeout := _timeout(task)) and slots[link.PHASE] == link.CALLING:
            call = task.id, self._cursor.position, slots[link.WIDTH]
            if not self._seen or self._seen[0] != call:
                self._seen = call, now
            elif now - self._seen[1] > timeout:
                return self._kill_and_report(timed_out(timeout), overdue=call[:2])
        else:
            self._seen = None
        if (deadline := slots[link.DEADLINE]) and now > deadline / 1e9 + _OWN_TIMEOUT:
            return self._kill_and_report(
                timed_out(max(map(_timeout, self.tasks.values()), default=0)), stuck=True
            )
        return []

    def _kill_and_report(
        self, cause: Cause | None, overdue: tuple[int, int] | None = None, stuck: bool = False
    ) -> list[Report]:
        """Kill it, and report the end of its tasks. `cause` is None if it was no fault of this worker's."""
        self._kill()
        last: list[Report] = []
        while more := self.receive():
            last += more
        prints = link.take_prints(self._prints.fileno())
        stack = users_stack(link.take_prints(self._stack.fileno()).decode(errors="replace"))
        if self._status(0) is None and not self._cancelled:
            detail = self._server.errors.decode(errors="replace")
            last.append(StartFailed(f"cannot start a worker process\n{detail}".rstrip()))
        elif cause and (self.unanswered or self._cursor.slots[link.PHASE] == link.SETTING_UP):
            doing = "while loading the job" if self.in_run else "while starting"
            doing = doing if self.unanswered else "in setup or shared"
            detail = stack or prints.decode(errors="replace")[-2000:]
            last.append(StartFailed(f"a worker stopped {doing}: {cause.error}\n{detail}".rstrip()))
            cause = None
        cause = cause and cause._replace(detail=stack, sort=cause.sort or cause.error)
        for id, task in self.tasks.items():
            if prints:
                last.append(messages.Printed(id, prints))
                prints = b""
            last.append(messages.Died(id, self._death(task, cause, overdue, stuck) if cause else Death(None)))
        self.close()
        return [*last, messages.Gone()]

    def _death(self, task: AnyTask, cause: Cause, overdue: tuple[int, int] | None, stuck: bool) -> Death:
        if isinstance(task, StageTask | CallTask) and task.concurrency:
            # The cursor shows none of these calls. The coordinator knows them by their permits.
            return Death(None if overdue else cause, timed_out=stuck and task.alone)
        cursor = self._cursor
        phase, position = cursor.slots[link.PHASE], cursor.position
        if cursor.slots[link.TASK] != task.id or stuck or overdue not in (None, (task.id, position)):
            return Death(None)  # it had not begun, or had just moved on
        if not (isinstance(task, CallTask) or (isinstance(task, StageTask) and isinstance(task.task, Map))):
            return Death(cause, timed_out=overdue is not None, key=cursor.key)
        calls = (position,) if phase == link.CALLING else ()
        return Death(cause, calls, position if phase == link.READING else None, bool(overdue and calls))

    def cancel(self) -> None:
        self._cancelled = True
        self._ask_for_kill()

    def _ask_for_kill(self) -> None:
        with suppress(OSError):
            self.status.shutdown(socket.SHUT_WR)

    def _kill(self) -> None:
        self._ask_for_kill()
        while not self.read_status():
            pass

    def retire(self) -> None:
        stop_all([self])

    def close(self) -> None:
        """Kill it if it is still alive, and free what it held."""
        if self.gone:
            return
        self.gone = True
        if self._status_data or _is_readable([self.status], 0):  # else it has not even been forked
            self._kill()
        self._files.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _timeout(task: AnyTask) -> float:
    return (task.timeout or 0) if isinstance(task, StageTask | CallTask) else 0


def _is_readable(sockets: Iterable[socket.socket], timeout: float) -> bool:
    poller = select.poll()
    for source in sockets:
        poller.register(source, select.POLLIN)
    return bool(poller.poll(1000 * timeout))


def hear_from(
    workers: dict[int, WorkerProcess], timeout: float, bell: Bell | None = None
) -> list[tuple[int, Report]]:
    """Wait for messages, or for `bell`. A worker that is gone is taken out of `workers`."""
    poller = select.poll()
    for worker in workers.values():
        poller.register(worker.wire.socket, select.POLLIN | select.POLLOUT * worker.wire.has_unsent)
        poller.register(worker.status, select.POLLIN)
    if bell:
        poller.register(bell.socket, select.POLLIN)
    if any(worker.has_limits for worker in workers.values()):
        timeout = min(timeout, _CHECK)
    active = {fd for fd, _ in poller.poll(1000 * timeout)}
    if bell and bell.socket.fileno() in active:
        bell.socket.recv(4096)
    received: list[tuple[int, Report]] = []
    for number, worker in list(workers.items()):
        if worker.wire.socket.fileno() in active:
            worker.wire.flush()
            received += [(number, message) for message in worker.receive()]
        received += [(number, message) for message in worker.check(worker.status.fileno() in active)]
        if worker.gone:
            del workers[number]
    return received


def exit_wait() -> float:
    """Return how long idle workers may take to close their files: only a moment after Ctrl-C."""
    return _INTERRUPTED_EXIT_WAIT if isinstance(sys.exception(), KeyboardInterrupt) else _EXIT_WAIT


def wait_for(workers: Iterable[WorkerProcess], is_done: Callable[[WorkerProcess], bool]) -> None:
    """Wait until each worker is done or gone, and kill those that take too long. Messages are dropped."""
    waiting, deadline = dict(enumerate(workers)), time.monotonic() + exit_wait()
    try:
        while waiting := {number: it for number, it in waiting.items() if not is_done(it)}:
            if (left := deadline - time.monotonic()) <= 0:
                break
            hear_from(waiting, left)
    finally:
        for worker in waiting.values():
            worker.close()


def stop_all(workers: Collection[WorkerProcess], patient: bool = False) -> None:
    """Stop workers: idle ones in good order, and the others at once.

    One that is still starting has nothing to flush, unless `patient` says that it runs an initializer.
    """
    alive = [worker for worker in workers if not worker.gone]
    idle = [it for it in alive if not it.tasks and (it.used or it.has_loaded or patient)]
    for worker in alive:
        if worker in idle:
            worker.send(Stop())
        else:
            worker.cancel()
    try:
        wait_for(idle, lambda worker: False)
    finally:
        for worker in alive:
            worker.close()
