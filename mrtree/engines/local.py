"""The engine of one machine: worker processes that last from one run to the next."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mrtree.engines.cores import usable_cores
from mrtree.engines.placement import AnyTask, Handler, WorkerGroup
from mrtree.engines.process import Bell, WorkerProcess, hear_from, stop_all, wait_for
from mrtree.worker.messages import FunctionTask, Reply, WorkerConfig

if TYPE_CHECKING:
    from mrtree.engines.launcher import ForkServer
    from mrtree.options import Options
    from mrtree.plan.stage import Plan
    from mrtree.worker.wire import Start

_EARLY_WORKERS = 2  # these import the job's libraries while the coordinator loads the job


class LocalEngine(WorkerGroup[WorkerProcess]):
    is_local = True

    def __init__(self, options: Options, server: ForkServer, start: Start) -> None:
        super().__init__(start.most_tasks)
        self.size = self._most = options.workers or usable_cores()
        self._server, self._first_message, self._memory = server, start, options.memory
        self._run: tuple[WorkerConfig, str] | None = None
        self._bell = Bell()
        for _ in range(self.size if start.initializer else min(self.size, _EARLY_WORKERS)):
            self._add()

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        self.size = min(self._most, plan.max_workers or self._most)
        if self._first_message.in_pool:
            self._replace_stale([path for path, _ in config.sources.values()])
        self._stop([number for number, it in self._workers.items() if it.slot > self.size])
        self._run, self.exceptions = (config, scratch), {}

    def end(self) -> None:
        if not self._run:
            return
        self._run, self.size = None, self._most
        self._solitary.clear()
        self._failed_starts.clear()
        stop_all([worker for worker in self._workers.values() if worker.tasks])
        ending = [worker for worker in self._workers.values() if worker.in_run and not worker.gone]
        for worker in ending:
            worker.end()
        try:
            wait_for(ending, lambda worker: not worker.unanswered)
        finally:
            self._workers = {number: it for number, it in self._workers.items() if not it.gone}

    def begin_calls(self, module_paths: Iterable[str]) -> None:
        self._replace_stale(module_paths)

    def _replace_stale(self, module_paths: Iterable[str]) -> None:
        """Stop the idle workers that are older than one of these modules, which they may have imported."""
        edited = max((os.stat(path).st_ctime for path in module_paths if os.path.exists(path)), default=0)
        self._stop([number for number, it in self._workers.items() if it.born < edited and not it.tasks])

    def _stop(self, numbers: list[int]) -> None:
        stop_all([self._workers.pop(number) for number in numbers])

    def _can_add(self) -> bool:
        return len(self._workers) < self.size

    def _start(self, number: int, slot: int) -> WorkerProcess:
        start = self._first_message
        return WorkerProcess(self._server, start, self._memory, prints_through=start.in_pool)

    def _give(self, worker: WorkerProcess, task: AnyTask) -> None:
        if self._run:
            config, scratch = self._run
            for number, it in self._workers.items():
                # While one worker probes the inputs, the others get ready to map them.
                if not it.in_run and (it is worker or isinstance(task, FunctionTask)):
                    it.begin(config, f"{scratch}/{number}")
        worker.give(task)

    def poll(self, handle: Handler, timeout: float) -> None:
        self._deliver(handle, hear_from(self._workers, timeout, self._bell))

    def wake(self) -> None:
        self._bell.ring()

    def reply(self, worker: int, reply: Reply) -> None:
        if worker in self._workers:
            self._workers[worker].send(reply)

    def positions(self) -> dict[int, int]:
        return {id: at for worker in self._workers.values() for id, at in worker.position.items()}

    def close(self) -> None:
        workers, self._workers, self._run = self._workers, {}, None
        self._bell.close()
        stop_all(workers.values(), patient=bool(self._first_message.initializer))
