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
    from mrtree.pool.mapping import Mapping

_TICK = 0.2  # seconds between commits, and between frames
_INLINE_WAIT = 0.005


class Dispatcher:
    """With `inline` there is no thread, and a caller that waits for a result takes turns itself."""

    def __init__(self, engine: Engine, inline: bool) -> None:
        self._engine, self.inline = engine, inline
        self._ids = count()
        self._arriving: deque[Mapping] = deque()
        self._mappings: deque[Mapping] = deque()
        self._running: dict[int, Mapping] = {}  # by task
        self._received: deque[tuple[int, messages.Message]] = deque()
        self._next_tick = 0.0
        self._lock = threading.RLock()
        self._borrowers: list[int] = []  # the threads that want the engine, or have it
        self._has_work = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="mrtree-pool", daemon=True)
        if not inline:
            self._thread.start()

    def add(self, mapping: Mapping) -> None:
        self._arriving.append(mapping)
        self.wake()
        if self._stopping:
            self._drop_all(UsageError("the pool was terminated"))

    def wake(self) -> None:
        self._has_work.set()
        self._engine.wake()

    @property
    def mappings(self) -> list[Mapping]:
        """The maps that have not ended."""
        return [*self._arriving.copy(), *self._mappings.copy()]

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
            for waiting in self._arriving, self._mappings:
                while waiting:
                    waiting.popleft().end(error)

    def _serve(self) -> None:
        while not self._stopping:
            self._has_work.wait()
            self._has_work.clear()
            with self._lock:
                while not self._stopping and (
                    self._running or ((self._arriving or self._mappings) and not self._borrowers)
                ):
                    self.turn()

    def turn(self) -> None:
        """Give out tasks, wait for messages, and pass those to their maps."""
        with self._lock:
            try:
                self._turn()
            except BaseException as error:  # the engine's, so no map can go on
                self._fail_all(error)
                self._running.clear()

    def _fail_all(self, error: BaseException) -> None:
        for task in self._running:
            self._engine.cancel(task)
        self._drop_all(error)

    def _turn(self) -> None:
        engine = self._engine
        while self._arriving:
            self._mappings.append(mapping := self._arriving.popleft())
            engine.begin_calls(mapping.module_paths)
            with mapping.failing_alone():
                mapping.begin(engine.size)
        if not self._borrowers:
            self._give_tasks()
        self._settle()
        if not (self._mappings or self._running):
            return
        due = [it.wake_at for it in self._mappings] if engine.has_room() and not self._borrowers else []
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
        while idle < len(self._mappings) and self._engine.has_room():
            self._mappings.rotate()
            mapping, task = self._mappings[0], None
            with mapping.failing_alone():
                task = mapping.next_task(next(self._ids), self._engine.size)
            idle = 0 if task else idle + 1
            if task:
                self._running[task.id] = mapping
                self._engine.submit(task)

    def _settle(self) -> None:
        if ticks := (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + _TICK
        for mapping in list(self._mappings):
            with mapping.failing_alone():
                mapping.settle(ticks)
            if mapping.has_ended:
                self._mappings.remove(mapping)
                for task in [task for task, it in self._running.items() if it is mapping and it.kills]:
                    self._engine.cancel(task)
                self._engine.forget(mapping.id)

    def _take(self, message: messages.Message) -> None:
        match message:
            case messages.Done(id) | messages.Died(id) if mapping := self._running.pop(id, None):
                with mapping.failing_alone():
                    mapping.task_ended(message)
            case messages.Printed(_, text) if sys.stdout:
                sys.stdout.write(text.decode(errors="replace"))
            case messages.Fatal(error):
                self._fail_all(error)
