"""The engine of one machine: a pool of worker processes, each started when there is first work for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mrtree.engines.cores import usable_cores
from mrtree.engines.pool import Pool
from mrtree.engines.process import Worker, close_all, hear_from
from mrtree.worker.messages import Reply, WorkerConfig

if TYPE_CHECKING:
    from mrtree.engines import Handler
    from mrtree.options import Options
    from mrtree.plan.stage import Plan


class LocalEngine(Pool[Worker]):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.size = options.workers or usable_cores()
        self._memory = options.memory

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        self.size = min(self.size, plan.max_workers or self.size)
        self._config, self._scratch = config, scratch

    def _can_hire(self) -> bool:
        return len(self._workers) < self.size

    def _start(self, number: int, slot: int) -> Worker:
        worker = Worker(self._memory)
        worker.brief(self._config, slot, f"{self._scratch}/{number}")
        return worker

    def poll(self, handle: Handler, timeout: float) -> None:
        received = hear_from(self._workers, timeout)
        self._place_solitary()
        handle(received)

    def reply(self, worker: int, reply: Reply) -> None:
        if worker in self._workers:
            self._workers[worker].wire.send(reply)

    def positions(self) -> dict[int, int]:
        return {id: at for worker in self._workers.values() for id, at in worker.position.items()}

    def close(self) -> None:
        close_all(self._workers)
