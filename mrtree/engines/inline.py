"""The engine for debugging: tasks run in this process, where prints show and `breakpoint()` works."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from mrtree.errors import MrtreeError, UsageError
from mrtree.worker.errors import exception_sender
from mrtree.worker.guard import Guard, current_guard
from mrtree.worker.link import Cursor, Link
from mrtree.worker.messages import Message, Reply, WorkerConfig
from mrtree.worker.state import WorkerState
from mrtree.worker.wire import CallTask

if TYPE_CHECKING:
    from mrtree.engines.placement import AnyTask, Handler
    from mrtree.options import Options
    from mrtree.plan.stage import Plan
    from mrtree.worker.calls import CallRunner

_END_CHECK = 0.1  # seconds


class _InlineLink(Link):
    """A link that can end. Threads cannot be killed here, so those that wait for an answer must be let go."""

    def __init__(self, send: Callable[[Message], None], guard: Guard) -> None:
        super().__init__(lambda message: None if self.ended else send(message), Cursor())
        self.guard, self.ended = guard, False

    def ask(self, question: Any) -> Reply:
        replies: SimpleQueue[Reply] = SimpleQueue()
        self.request(question, replies.put)
        while not self.ended:
            with suppress(Empty):
                return replies.get(timeout=_END_CHECK)
        raise MrtreeError("the run has ended")


class InlineEngine:
    size = 1
    is_local = True

    def __init__(self, options: Options) -> None:
        if options.memory:
            raise UsageError("--memory needs a worker to stop, so it cannot go with --engine inline")
        if (options.workers or 1) > 1:
            raise UsageError("--engine inline is one process, so -j cannot be more than 1")
        self.exceptions: dict[str, bytes] = {}
        self._task: AnyTask | None = None
        self._state: WorkerState | None = None
        self._calls: CallRunner | None = None
        self._handling = threading.RLock()
        self._early: list[tuple[int, Message]] = []  # sent before the run's first `poll`
        self._handle: Handler = self._early.extend
        self._woken = threading.Event()
        self._guard = Guard()
        self._guard.disturbed.append(True)  # nothing in the caller's process is patched to raise the flag
        self._reset()

    def _reset(self) -> None:
        self._link = _InlineLink(self._send, self._guard)
        self._context = copy_context()
        self._context.run(current_guard.set, self._guard)

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        self._reset()
        self._handle = self._early.extend
        self.exceptions = {}
        if plan.from_python:
            self._guard.on_failure = exception_sender(lambda raised: self.exceptions.update([raised]))
        self._guard.folder = os.getcwd()
        self._state = self._context.run(WorkerState, plan, config, self._link, 1, scratch)

    def end(self) -> None:
        with self._handling:
            self._handle = lambda messages: None  # calls in other threads may still be ending
        state, self._state, self._task = self._state, None, None
        self._link.ended, self._guard.on_failure = True, None
        if state:
            self._context.run(state.close)
            self._guard.restore()
            self._guard.folder = None  # or a call that ends late would move the caller

    def begin_calls(self, module_paths: Iterable[str]) -> None:
        from mrtree.worker.calls import CallRunner

        self._calls = self._calls or CallRunner(_InlineLink(self._send, self._guard), self._guard)

    def forget(self, function: int) -> None:
        if self._calls:
            self._calls.forget(function)

    def cancel(self, task: int) -> None:
        """Nothing can be killed here, so the task runs to its end."""

    def _send(self, message: Message) -> None:
        self._guard.leave_if_forked()
        with self._handling:
            self._handle([(0, message)])
        self.wake()

    def has_room(self) -> bool:
        return self._task is None

    def submit(self, task: AnyTask) -> None:
        self._task = task

    def poll(self, handle: Handler, timeout: float) -> None:
        with self._handling:
            self._handle = handle
            early, self._early = self._early, []
            if early:
                handle(early)
        try:
            if isinstance(self._task, CallTask) and self._calls:
                self._context.run(self._calls.run, self._task)
            elif self._task and self._state and not isinstance(self._task, CallTask):
                self._context.run(self._state.run, self._task)
                self._guard.restore()
            else:
                self._woken.wait(timeout)
        finally:
            self._woken.clear()
            self._task = None

    def wake(self) -> None:
        self._woken.set()

    def reply(self, worker: int, reply: Reply) -> None:
        self._link.answer(reply)

    def positions(self) -> dict[int, int]:
        return {}

    def host(self, worker: int) -> str:
        return ""

    def slot(self, worker: int) -> int:
        return 1

    def close(self) -> None:
        self.end()
        if self._calls:
            self._calls.close()
