"""Which worker gets an order. That is the same on one machine and on a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from itertools import count
from typing import Generic, TypeVar

from mrtree.worker import messages
from mrtree.worker.messages import Message, StageTask, Task


class Hired(ABC):
    """What a pool knows of a worker."""

    def __init__(self) -> None:
        self.orders: dict[int, Task] = {}
        self.starting: set[int] = set()  # the orders that have calls yet to start
        self.used = False
        self.slot = 0

    def give(self, order: Task) -> None:
        self.orders[order.id] = order
        self.starting.add(order.id)
        self.used |= isinstance(order, StageTask)

    def note(self, message: Message) -> None:
        if isinstance(message, messages.Done):
            del self.orders[message.id]
        if isinstance(message, messages.Done | messages.Dispatched):
            self.starting.discard(message.id)

    @abstractmethod
    def close(self) -> None: ...


W = TypeVar("W", bound=Hired)


class Pool(ABC, Generic[W]):
    """A worker is started when there is first work for it."""

    def __init__(self) -> None:
        self._numbers = count()
        self._workers: dict[int, W] = {}
        self._slots: dict[int, int] = {}
        self._solitary: deque[StageTask] = deque()  # these wait for a worker that has nothing else

    @abstractmethod
    def _can_hire(self) -> bool: ...

    @abstractmethod
    def _start(self, number: int, slot: int) -> W: ...

    def _hire(self) -> W:
        slot = min(set(range(1, len(self._workers) + 2)) - {it.slot for it in self._workers.values()})
        self._slots[number := next(self._numbers)] = slot
        self._workers[number] = worker = self._start(number, slot)
        return worker

    def slot(self, worker: int) -> int:
        return self._slots[worker]

    def _open_to_work(self) -> list[W]:
        free = [
            worker
            for worker in self._workers.values()
            if not worker.starting
            and not any(isinstance(it, StageTask) and it.alone for it in worker.orders.values())
        ]
        if self._solitary:  # the first worker is left to finish what it has
            first = next(iter(self._workers.values()), None)
            free = [worker for worker in free if worker is not first]
        return free

    def has_room(self) -> bool:
        return self._can_hire() or bool(self._open_to_work())

    def submit(self, order: Task) -> None:
        if isinstance(order, StageTask) and order.alone:
            self._solitary.append(order)
            self._place_solitary()
            return
        worker = min(self._open_to_work(), key=lambda worker: len(worker.orders), default=None)
        if worker is None or (worker.orders and self._can_hire()):
            worker = self._hire()
        worker.give(order)

    def _place_solitary(self) -> None:
        while self._solitary:
            idle = [number for number, worker in self._workers.items() if not worker.orders]
            if self._can_hire():
                worker = self._hire()
            elif not idle:
                return
            elif self._solitary[0].task.clean and self._workers[idle[0]].used:
                self._workers.pop(idle[0]).close()
                continue
            else:
                worker = self._workers[idle[0]]
            worker.give(self._solitary.popleft())
