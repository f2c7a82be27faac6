"""Chooses the worker for each task, in the same way on one machine and on a cluster."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from mrtree.errors import MrtreeError
from mrtree.worker import messages
from mrtree.worker.errors import Raised
from mrtree.worker.messages import FunctionTask, Message, StageTask, Task
from mrtree.worker.wire import CallTask, Forget

AnyTask = Task | CallTask
# Each message comes with its worker's number, which no later worker gets.
Handler = Callable[[Sequence[tuple[int, Message]]], None]

_MOST_FAILED_STARTS = 3


class StartFailed(NamedTuple):
    """Reports that a worker died while it loaded the job or ran `setup`, so that no input is to blame."""

    error: str


def _is_alone(task: AnyTask) -> bool:
    return isinstance(task, StageTask | CallTask) and task.alone


class WorkerHandle(ABC):
    """What an engine knows of one worker: its slot and its tasks."""

    def __init__(self) -> None:
        self.tasks: dict[int, AnyTask] = {}
        self.starting: set[int] = set()  # the tasks that have calls yet to start
        self.used = False  # whether it has run user code
        self.slot = self.tasks_done = 0
        self.functions: set[int] = set()  # those that it has been sent for `CallTask`s

    def give(self, task: AnyTask) -> None:
        if isinstance(task, CallTask):
            if task.function in self.functions:
                task = replace(task, definition=None)
            self.functions.add(task.function)
        self.tasks[task.id] = task
        self.starting.add(task.id)
        self.used |= not isinstance(task, FunctionTask)
        self.send(task)

    def note(self, message: object) -> None:
        if isinstance(message, messages.Done):
            self.tasks_done += isinstance(self.tasks.pop(message.id), CallTask)
        if isinstance(message, messages.Done | messages.Dispatched):
            self.starting.discard(message.id)

    @abstractmethod
    def send(self, message: object) -> None: ...

    @abstractmethod
    def cancel(self) -> None:
        """Kill it, and blame none of its tasks."""

    @abstractmethod
    def retire(self) -> None:
        """Stop it in good order. Nothing more is heard from it."""


W = TypeVar("W", bound=WorkerHandle)


class WorkerGroup(ABC, Generic[W]):
    """The workers of an engine. One is added when there is work for it, and replaced when it dies."""

    def __init__(self, most_tasks: int | None) -> None:
        self._most_tasks = most_tasks  # that a worker does before it is replaced
        self.exceptions: dict[str, bytes] = {}
        self._numbers = count()
        self._workers: dict[int, W] = {}
        self._slots: dict[int, int] = {}
        self._solitary: deque[StageTask | CallTask] = deque()  # these wait for a worker that has nothing else
        self._failed_starts: Counter[int] = Counter()  # by slot, since its last finished task

    @abstractmethod
    def _can_add(self) -> bool: ...

    @abstractmethod
    def _start(self, number: int, slot: int) -> W: ...

    def _give(self, worker: W, task: AnyTask) -> None:
        worker.give(task)

    def _add(self) -> W:
        slot = min(set(range(1, len(self._workers) + 2)) - {it.slot for it in self._workers.values()})
        self._slots[number := next(self._numbers)] = slot
        self._workers[number] = worker = self._start(number, slot)
        worker.slot = slot
        return worker

    def host(self, worker: int) -> str:
        return ""

    def slot(self, worker: int) -> int:
        return self._slots[worker]

    def _open_to_work(self) -> list[W]:
        free = [
            worker
            for worker in self._workers.values()
            if not worker.starting and not any(map(_is_alone, worker.tasks.values()))
        ]
        if self._solitary:  # the first worker is left to finish what it has
            first = next(iter(self._workers.values()), None)
            free = [worker for worker in free if worker is not first]
        return free

    def has_room(self) -> bool:
        return self._can_add() or bool(self._open_to_work())

    def submit(self, task: AnyTask) -> None:
        if isinstance(task, StageTask | CallTask) and task.alone:
            self._solitary.append(task)
            self._place_solitary()
            return
        worker = min(self._open_to_work(), key=lambda worker: len(worker.tasks), default=None)
        if worker is None or (worker.tasks and self._can_add()):
            worker = self._add()
        self._give(worker, task)

    def _place_solitary(self) -> None:
        while self._solitary:
            task = self._solitary[0]
            clean = task.task.clean if isinstance(task, StageTask) else task.clean
            idle = [number for number, worker in self._workers.items() if not worker.tasks]
            if self._can_add():
                worker = self._add()
            elif not idle:
                return
            elif clean and self._workers[idle[0]].used:
                self._workers.pop(idle[0]).retire()
                continue
            else:
                worker = self._workers[idle[0]]
            self._give(worker, self._solitary.popleft())

    def forget(self, function: int) -> None:
        for worker in self._workers.values():
            if function in worker.functions:
                worker.functions.remove(function)
                worker.send(Forget(function))

    def cancel(self, task: int) -> None:
        for worker in self._workers.values():
            if task in worker.tasks:
                worker.cancel()

    def _deliver(
        self, handle: Handler, received: Sequence[tuple[int, Message | StartFailed | Raised]]
    ) -> None:
        """Pass messages on. A slot whose workers keep dying as they start ends the run."""
        passed: list[tuple[int, Message]] = []
        for number, message in received:
            slot = self._slots[number]
            if isinstance(message, messages.Done):
                self._failed_starts[slot] = 0
                worker = self._workers.get(number)
                if worker and not worker.tasks and worker.tasks_done >= (self._most_tasks or math.inf):
                    self._workers.pop(number).retire()
            if isinstance(message, Raised):
                self.exceptions.setdefault(*message)
                continue
            if not isinstance(message, StartFailed):
                passed.append((number, message))
                continue
            self._failed_starts[slot] += 1
            if self._failed_starts[slot] >= _MOST_FAILED_STARTS:
                passed.append((number, messages.Fatal(MrtreeError(message.error))))
        self._place_solitary()
        handle(passed)
