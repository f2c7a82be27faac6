"""The engine for debugging: tasks run in this process, where prints show and `breakpoint()` works."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from mrtree.errors import UsageError
from mrtree.worker.link import Cursor, Link
from mrtree.worker.messages import Message, Reply, Task, WorkerConfig
from mrtree.worker.state import WorkerState

if TYPE_CHECKING:
    from mrtree.engines import Handler
    from mrtree.options import Options
    from mrtree.plan.stage import Plan


class InlineEngine:
    size = 1

    def __init__(self, options: Options) -> None:
        if options.memory:
            raise UsageError("--memory needs a worker to stop, so it cannot go with --engine inline")
        if (options.workers or 1) > 1:
            raise UsageError("--engine inline is one process, so -j cannot be more than 1")
        self._order: Task | None = None
        self._session: WorkerState | None = None
        self._link = Link(self._send, Cursor())
        self._handling = threading.RLock()

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        self._session = WorkerState(plan, config, self._link, 1, scratch)

    def _send(self, message: Message) -> None:
        with self._handling:
            self._handle([(0, message)])

    def has_room(self) -> bool:
        return self._order is None

    def submit(self, order: Task) -> None:
        self._order = order

    def poll(self, handle: Handler, timeout: float) -> None:
        self._handle = handle
        if self._order and self._session:
            self._session.run(self._order)
            self._order = None
        else:
            time.sleep(timeout)

    def reply(self, worker: int, reply: Reply) -> None:
        self._link.answer(reply)

    def positions(self) -> dict[int, int]:
        return {}

    def slot(self, worker: int) -> int:
        return 1

    def close(self) -> None:
        with self._handling:
            self._handle = lambda messages: None  # calls in other threads may still be ending
        if self._session:
            self._session.close()
