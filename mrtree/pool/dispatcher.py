"""The thread that drives a pool's engine for all the maps in progress, whichever threads began them.

Only the holder of the engine's lock touches the engine or a map's scheduler. Other threads leave their
requests in queues, and wake the dispatcher.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

from mrtree.errors import UsageError
from mrtree.worker import messages

if TYPE_CHECKING:
    from mrtree.engines import Engine
    from mrtree.pool.running_map import RunningMap

_TICK = 0.2  # seconds between commits, and between frames
_INLINE_WAIT = 0.005


class Dispatcher:
    """With `inline` there is no thread, and a caller that waits for a result takes turns itself."""

    def __init__(self, engine: Engine, inline: bool) -> None:
        self._engine, self.inline = engine, inline
        self._ids = count()
        self._arriving: deque[RunningMap] = deque()
        self._maps: deque[RunningMap] = deque()
        self._tasks: dict[int, RunningMap] = {}  # by task
        self._received: deque[tuple[int, messages.Message]] = deque()
        self._next_tick = 0.0
        self._lock = threading.RLock()
        self._borrowers: list[int] = []  # the threads that want the engine, or have it
        self._has_work = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="mrtree-pool", daemon=True)
        if not inline:
            self._thread.start()

    def add(self, active: RunningMap) -> None:
        self._arriving.append(active)
        self.wake()
        if self._stopping:
            self._drop_all(UsageError("the pool was terminated"))

    def wake(self) -> None:
        self._has_work.set()
        self._engine.wake()

    @property
    def maps(self) -> list[RunningMap]:
        """The maps that have not ended."""
        return [*self._arriving.copy(), *self._maps.copy()]

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @contextmanager
    def borrowed(self) -> Iterator[Engine]:
        """Lend the engine to this thread for a run, once the tasks in flight have ended."""
        self._borrowers.append(thread := threading.get_ident())
        try:
            self.wake()
            with self._lock:
                if self._stopping:
                    raise UsageError("the pool was terminated")
                yield self._engine
        finally:
            self._borrowers.remove(thread)
            self._has_work.set()

    def stop(self) -> None:
        """End every map with an error, and let go of the engine."""
        self._stopping = True
        self.wake()
        if not self.inline:
            self._thread.join()
        self._drop_all(UsageError("the pool was terminated"))

    def _drop_all(self, error: BaseException) -> None:
        with self._lock:
            for waiting in self._arriving, self._maps:
                while waiting:
                    waiting.popleft().end(error)

    def _serve(self) -> None:
        while not self._stopping:
            self._has_work.wait()
            self._has_work.clear()
            with self._lock:
                while not self._stopping and (
                    self._tasks or ((self._arriving or self._maps) and not self._borrowers)
                ):
                    self.turn()

    def turn(self) -> None:
        """Give out tasks, wait for messages, and pass those to their maps."""
        with self._lock:
            try:
                self._turn()
            except BaseException as error:  # the engine's, so no map can go on
                self._fail_all(error)
                self._tasks.clear()

    def _fail_all(self, error: BaseException) -> None:
        for task in self._tasks:
            self._engine.cancel(task)
        self._drop_all(error)

    def _turn(self) -> None:
        engine = self._engine
        while self._arriving:
            self._maps.append(active := self._arriving.popleft())
            engine.begin_calls(active.module_paths)
            with active.failing_alone():
                active.begin(engine.size)
        if not self._borrowers:
            self._give_tasks()
        self._settle()
        if not (self._maps or self._tasks):
            return
        due = [it.wake_at for it in self._maps] if engine.has_room() and not self._borrowers else []
        wait = min(filter(None, due), default=self._next_tick)
        wait = max(0.0, min(wait, self._next_tick) - time.monotonic())
        engine.poll(self._receive, min(wait, _INLINE_WAIT) if self.inline else wait)
        while self._received:
            self._take(self._received.popleft()[1])

    def _receive(self, received: Sequence[tuple[int, messages.Message]]) -> None:
        self._received += received

    def _give_tasks(self) -> None:
        """Give the free workers a task from each map in turn."""
        idle = 0
        while idle < len(self._maps) and self._engine.has_room():
            self._maps.rotate()
            active, task = self._maps[0], None
            with active.failing_alone():
                task = active.next_task(next(self._ids), self._engine.size)
            idle = 0 if task else idle + 1
            if task:
                self._tasks[task.id] = active
                self._engine.submit(task)

    def _settle(self) -> None:
        if ticks := (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + _TICK
        for active in list(self._maps):
            with active.failing_alone():
                active.settle(ticks)
            if active.has_ended:
                self._maps.remove(active)
                for task in [task for task, it in self._tasks.items() if it is active and it.kills]:
                    self._engine.cancel(task)
                self._engine.forget(active.id)

    def _take(self, message: messages.Message) -> None:
        match message:
            case messages.Done(id) | messages.Died(id) if active := self._tasks.pop(id, None):
                with active.failing_alone():
                    active.task_ended(message)
            case messages.Printed(_, text) if sys.stdout:
                sys.stdout.write(text.decode(errors="replace"))
            case messages.Fatal(error):
                self._fail_all(error)
