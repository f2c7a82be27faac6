"""The engine of one machine: a pool of worker processes, each started when there is first work for it."""

from __future__ import annotations

import select
from collections import deque
from itertools import count
from typing import TYPE_CHECKING

from mrtree.engines.cores import usable_cores
from mrtree.engines.worker import Worker
from mrtree.tasks.messages import Assignment, Briefing, Message, Order, Reply

if TYPE_CHECKING:
    from mrtree.engines import Handler
    from mrtree.options import Options
    from mrtree.planning.stages import Program

_WARM = 2  # workers that start while the job is loaded and its inputs are listed


class LocalEngine:
    def __init__(self, options: Options) -> None:
        self.size = options.workers or usable_cores()
        self._memory = options.memory
        self._numbers = count()
        self._workers: dict[int, Worker] = {}
        self._slots: dict[int, int] = {}
        self._solitary: deque[Assignment] = deque()  # these wait for a worker that has nothing else
        self._unbriefed: list[Worker] = []
        for _ in range(min(self.size, _WARM)):
            self._unbriefed.append(Worker(self._memory))

    def begin(self, briefing: Briefing, program: Program, scratch: str) -> None:
        self.size = min(self.size, program.max_workers or self.size)
        self._briefing, self._scratch = briefing, scratch

    def _hire(self) -> Worker:
        worker = self._unbriefed.pop(0) if self._unbriefed else Worker(self._memory)
        slot = min(set(range(1, self.size + 1)) - {it.slot for it in self._workers.values()})
        self._workers[number := next(self._numbers)], self._slots[number] = worker, slot
        worker.brief(self._briefing, slot, f"{self._scratch}/{number}")
        return worker

    def _open_to_work(self) -> list[Worker]:
        free = [
            worker
            for worker in self._workers.values()
            if not worker.starting
            and not any(isinstance(it, Assignment) and it.alone for it in worker.orders.values())
        ]
        if self._solitary:  # the first worker is left to finish what it has
            first = next(iter(self._workers.values()), None)
            free = [worker for worker in free if worker is not first]
        return free

    def has_room(self) -> bool:
        return len(self._workers) < self.size or bool(self._open_to_work())

    def submit(self, order: Order) -> None:
        if isinstance(order, Assignment) and order.alone:
            self._solitary.append(order)
            self._place_solitary()
            return
        worker = min(self._open_to_work(), key=lambda worker: len(worker.orders), default=None)
        if worker is None or (worker.orders and len(self._workers) < self.size):
            worker = self._hire()
        worker.give(order)

    def _place_solitary(self) -> None:
        while self._solitary:
            idle = [number for number, worker in self._workers.items() if not worker.orders]
            if len(self._workers) < self.size:
                worker = self._hire()
            elif not idle:
                return
            elif self._solitary[0].task.clean and self._workers[idle[0]].used:
                self._workers.pop(idle[0]).close()
                continue
            else:
                worker = self._workers[idle[0]]
            worker.give(self._solitary.popleft())

    def poll(self, handle: Handler, timeout: float) -> None:
        poller = select.poll()
        for worker in self._workers.values():
            poller.register(worker.wire.socket, select.POLLIN | select.POLLOUT * worker.wire.has_unsent)
        active = {fd for fd, _ in poller.poll(1000 * min(timeout, 0.05))}
        received: list[tuple[int, Message]] = []
        for number, worker in list(self._workers.items()):
            if worker.wire.socket.fileno() in active:
                worker.wire.flush()
                received += [(number, message) for message in worker.receive()]
            received += [(number, message) for message in worker.watch()]
            if worker.gone:
                del self._workers[number]
        self._place_solitary()
        handle(received)

    def reply(self, worker: int, reply: Reply) -> None:
        if worker in self._workers:
            self._workers[worker].wire.send(reply)

    def positions(self) -> dict[int, int]:
        return {id: at for worker in self._workers.values() for id, at in worker.position.items()}

    def slot(self, worker: int) -> int:
        return self._slots[worker]

    def close(self) -> None:
        workers = [*self._workers.values(), *self._unbriefed]
        self._workers, self._unbriefed = {}, []
        for worker in workers:
            if not worker.gone:
                worker.stop()
        for worker in workers:
            worker.close()
