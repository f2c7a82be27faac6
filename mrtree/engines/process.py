"""A worker process, from the outside: starting it, watching it, and saying what its death means."""

from __future__ import annotations

import mmap
import os
import select
import shutil
import signal
import socket
import time
from contextlib import suppress

from mrtree import text
from mrtree.engines import launcher
from mrtree.engines.pool import Hired
from mrtree.errors import MrtreeError
from mrtree.plan.tasks import Cause, Death, Map
from mrtree.worker import link, messages
from mrtree.worker.errors import ended_with, timed_out, users_stack
from mrtree.worker.messages import Message, StageTask, Task, WorkerConfig
from mrtree.worker.wire import SupervisorEnd

_WATCH = 0.02  # seconds between looks at a worker
_GRACE = 1.5  # seconds that a worker has to time out a call of its own accord


class Worker(Hired):
    """It loads the job when it is briefed."""

    def __init__(self, memory: int | None) -> None:
        super().__init__()
        self._memory = memory
        self._process, connection, self._lifeline = launcher.take()
        self.wire = SupervisorEnd(socket.socket(fileno=os.dup(connection.fileno())))
        connection.close()
        self.ready = self.gone = False
        self._scratch: str | None = None
        self._cursor = link.Cursor()
        self._seen: tuple[tuple[int, int], float] | None = None  # a call, and since when it has been running
        self._next_look = self._next_weighing = 0.0

    def brief(self, config: WorkerConfig, slot: int, scratch: str) -> None:
        os.mkdir(scratch)
        self.slot, self._scratch = slot, scratch
        for name in "prints", "stack":
            open(f"{scratch}/{name}", "xb").close()
        with open(f"{scratch}/cursor", "x+b", buffering=0) as file:
            file.write(bytes(link.CURSOR_BYTES))  # or a full disk would be SIGBUS
            self._cursor = link.Cursor(mmap.mmap(file.fileno(), link.CURSOR_BYTES))
        self._cursor.slots[link.TASK] = link.NO_TASK
        self.wire.send((config, slot, scratch))

    def give(self, order: Task) -> None:
        super().give(order)
        self.wire.send(order)

    @property
    def position(self) -> dict[int, int]:
        id = self._cursor.slots[link.TASK]
        return {id: self._cursor.position} if id in self.orders else {}

    @property
    def has_limits(self) -> bool:
        """Whether it must be looked at even when it says nothing."""
        timed = (isinstance(order, StageTask) and order.timeout for order in self.orders.values())
        return bool(self._memory) or any(timed)

    def receive(self) -> list[Message]:
        received: list[Message] = self.wire.receive()
        for message in received:
            self.note(message)
            self.ready |= isinstance(message, messages.Ready)
        return received

    def watch(self) -> list[Message]:
        """Stop it if it is past a limit. If it is dead, its last messages, down to `Gone`."""
        now = time.monotonic()
        if now < self._next_look and not self.wire.ended:
            return []
        self._next_look = now + _WATCH
        if self.wire.ended:
            self._process.join(0.5)
        # A child that it forked may keep the pipe open, so only the exit code tells.
        if (code := self._process.exitcode) is not None:
            return self._bury(Cause(ended_with(code)))
        if self.wire.ended:
            return self._bury(Cause("closed the worker's pipe"))
        if self._memory and now > self._next_weighing:
            from mrtree.engines.memory import anonymous_memory

            used = anonymous_memory(self._process.pid)
            self._next_weighing = now + 20 * (time.monotonic() - now)
            if used > self._memory:
                return self._bury(Cause(f"used more than --memory {text.size(self._memory)}"))
        return self._watch_time(now)

    def _watch_time(self, now: float) -> list[Message]:
        slots = self._cursor.slots
        order = self.orders.get(slots[link.TASK])
        if isinstance(order, StageTask) and order.timeout and slots[link.PHASE] == link.CALLING:
            call = order.id, self._cursor.position
            if not self._seen or self._seen[0] != call:
                self._seen = call, now
            elif now - self._seen[1] > order.timeout:
                return self._bury(timed_out(order.timeout), overdue=call)
        else:
            self._seen = None
        if (deadline := slots[link.DEADLINE]) and now > deadline / 1e9 + _GRACE:
            timeouts = [it.timeout or 0 for it in self.orders.values() if isinstance(it, StageTask)]
            return self._bury(timed_out(max(timeouts, default=0)), stuck=True)
        return []

    def _bury(
        self, cause: Cause, overdue: tuple[int, int] | None = None, stuck: bool = False
    ) -> list[Message]:
        self._kill()
        last: list[Message] = []
        while more := self.receive():
            last += more
        prints, stack = self._read("prints"), users_stack(self._read("stack").decode(errors="replace"))
        cause = cause._replace(detail=stack, sort=cause.sort or cause.error)
        if not self.ready or self._cursor.slots[link.PHASE] == link.SETTING_UP:
            doing = "in setup or shared" if self.ready else "while loading the job"
            detail = stack or prints.decode(errors="replace")[-2000:]
            last.append(
                messages.Fatal(MrtreeError(f"a worker stopped {doing}: {cause.error}\n{detail}".rstrip()))
            )
        for id, order in self.orders.items():
            if prints:
                last.append(messages.Printed(id, prints))
                prints = b""
            last.append(messages.Died(id, self._death(order, cause, overdue, stuck)))
        self.close()
        return [*last, messages.Gone()]

    def _death(self, order: Task, cause: Cause, overdue: tuple[int, int] | None, stuck: bool) -> Death:
        if (
            isinstance(order, StageTask) and order.concurrency
        ):  # the coordinator knows its calls by their permits
            return Death(None if overdue else cause, timed_out=stuck and order.alone)
        cursor = self._cursor
        phase, position = cursor.slots[link.PHASE], cursor.position
        if cursor.slots[link.TASK] != order.id or stuck or overdue not in (None, (order.id, position)):
            return Death(None)  # it had not begun, or had just moved on
        if not (isinstance(order, StageTask) and isinstance(order.task, Map)):
            return Death(cause, timed_out=overdue is not None, key=cursor.key)
        calls = (position,) if phase == link.CALLING else ()
        return Death(cause, calls, position if phase == link.READING else None, bool(overdue and calls))

    def _read(self, name: str) -> bytes:
        with suppress(OSError), open(f"{self._scratch}/{name}", "r+b") as file:
            return link.take_prints(file.fileno())
        return b""

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # it may have no group yet
        self._process.join()

    def stop(self) -> None:
        """Does not wait."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        if self.gone:
            return
        self.gone = True
        self._kill()
        self._process.close()
        self._lifeline.close()
        self.wire.socket.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def hear_from(
    workers: dict[int, Worker], timeout: float, bell: socket.socket | None = None
) -> list[tuple[int, Message]]:
    """Wait for messages, or for `bell`. A worker that is gone is taken out of `workers`."""
    poller = select.poll()
    for worker in workers.values():
        poller.register(worker.wire.socket, select.POLLIN | select.POLLOUT * worker.wire.has_unsent)
    if bell:
        poller.register(bell, select.POLLIN)
    if any(worker.has_limits for worker in workers.values()):
        timeout = min(timeout, _WATCH)
    active = {fd for fd, _ in poller.poll(1000 * timeout)}
    received: list[tuple[int, Message]] = []
    for number, worker in list(workers.items()):
        if worker.wire.socket.fileno() in active:
            worker.wire.flush()
            received += [(number, message) for message in worker.receive()]
        received += [(number, message) for message in worker.watch()]
        if worker.gone:
            del workers[number]
    return received


def close_all(workers: dict[int, Worker]) -> None:
    for worker in workers.values():
        if not worker.gone:
            worker.stop()
    while workers:
        workers.popitem()[1].close()
