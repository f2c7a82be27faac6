"""The engine of a Dask cluster.

Each Dask worker gets one Dask task, a host agent, which supervises mrtree's own worker processes there as the
local engine does. So a segfault is blamed on its input and kills no Dask worker, and the death of a Dask
worker is blamed on no input. Agents last for one run; the cluster lasts as long as the engine.

cluster   the client, and which workers may join     host          the coordinator's end of an agent
agent     the Dask worker's end                      block_cache   blocks and `shared` files on a host
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import Empty, Full, Queue
from typing import TYPE_CHECKING, Any

from mrtree.engines.dask import agent, cluster
from mrtree.engines.dask.host import Host, HostLost, HostReport
from mrtree.engines.placement import AnyTask, Handler, WorkerGroup, WorkerHandle
from mrtree.engines.process import Report, exit_wait
from mrtree.errors import MrtreeError
from mrtree.plan.tasks import Death, Merge
from mrtree.sources.items import StoredItems
from mrtree.store import addresses
from mrtree.worker import messages
from mrtree.worker.messages import Reply, StageTask, WorkerConfig
from mrtree.worker.wire import CallTask, Start

if TYPE_CHECKING:
    from mrtree.options import Options
    from mrtree.plan.stage import Plan

_LOOK_FOR_HOSTS = 0.3  # seconds
_MOST_LOSSES = 10
_REMEMBERED = 200_000  # blocks. One that is forgotten is read from the store

_Events = Queue[Host | HostReport | HostLost | MrtreeError | None]


class RemoteWorker(WorkerHandle):
    """A worker process on some host."""

    def __init__(self, number: int, host: Host, holders: dict[bytes, str]) -> None:
        super().__init__()
        self.number, self.host, self._holders = number, host, holders

    def send(self, message: object) -> None:
        if isinstance(message, StageTask | CallTask) and message.shared:
            self.host.share(message.shared)
        held = {it: self._holders[it] for it in _blocks_read(message) if it in self._holders}
        self.host.send(agent.Forward(self.number, message, held))

    def cancel(self) -> None:
        self.host.send(agent.CancelWorker(self.number))

    def retire(self) -> None:
        self.host.send(agent.RetireWorker(self.number))


def _blocks_read(task: object) -> list[bytes]:
    if not isinstance(task, StageTask):
        return []
    stored = task.leaf.items.runs if task.leaf and isinstance(task.leaf.items, StoredItems) else ()
    runs = task.task.runs if isinstance(task.task, Merge) else stored
    return [addresses.BLOCK + ref.id for run in runs for ref in run]


class DaskEngine(WorkerGroup[RemoteWorker]):
    is_local = False

    def __init__(self, options: Options, client: Any, start: Start) -> None:
        super().__init__(start.most_tasks)
        self._options, self._first_message = options, start
        self._most = options.workers
        self._cluster = cluster.Cluster(options, client)
        self._hosts: dict[str, Host] = {}
        self._holders: OrderedDict[bytes, str] = OrderedDict()  # the host that made each block
        self._events: _Events = Queue()
        self._members: set[str] = set()
        self._losses: Counter[tuple[object, ...]] = Counter()  # of Dask workers, by the work that they had
        self._ended: threading.Event | None = None  # there is one while agents are running

    @property
    def size(self) -> int:
        slots = sum(host.slots for host in self._hosts.values())
        return min(slots, self._most or slots)

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        self.end()
        self.exceptions = {}
        self._most = min(filter(None, (self._most, plan.max_workers)), default=None)
        self._start_agents(config, config.required_paths, scratch)

    def begin_calls(self, module_paths: Iterable[str]) -> None:
        if not self._ended:
            self._start_agents(None, (), "")

    def _start_agents(self, config: WorkerConfig | None, required_paths: Sequence[str], scratch: str) -> None:
        self._settings = agent.AgentSettings(config, self._first_message, self._options.memory)
        events: _Events = Queue(8)  # bounded, so that an agent waits when the store is behind
        members, ended = set[str](), threading.Event()
        self._events, self._members, self._ended = events, members, ended

        def new_hosts() -> list[Host]:
            new = self._cluster.fit_workers(members, required_paths)
            members.update(new)
            return [Host(self._cluster.client, *it, events, scratch) for it in new.items()]

        def keep_looking() -> None:
            try:
                while not ended.wait(_LOOK_FOR_HOSTS):
                    for host in new_hosts():
                        events.put(host)
            except MrtreeError as error:
                events.put(error)

        for host in new_hosts():
            self._admit(host)
        threading.Thread(target=keep_looking, name="mrtree-hosts", daemon=True).start()

    def _admit(self, host: Host) -> None:
        self._hosts[host.address] = host
        host.start(self._settings)

    def _free_hosts(self) -> list[Host]:
        """Return the hosts that have a free slot, the emptiest first."""
        free = {host: host.slots for host in self._hosts.values() if host.ready}
        for worker in self._workers.values():
            free[worker.host] -= 1
        return sorted((host for host in free if free[host]), key=lambda host: -free[host])

    def _can_add(self) -> bool:
        return len(self._workers) < self.size and bool(self._free_hosts())

    def _start(self, number: int, slot: int) -> RemoteWorker:
        worker = RemoteWorker(number, self._free_hosts()[0], self._holders)
        worker.host.send(agent.StartWorker(number, slot))
        return worker

    def poll(self, handle: Handler, timeout: float) -> None:
        self._cluster.check()
        received: list[tuple[int, Report]] = []
        with suppress(Empty):
            match event := self._events.get(timeout=timeout):
                case MrtreeError():
                    raise event
                case Host():
                    self._admit(event)
                case HostLost(host):
                    received = self._lose(host)
                case HostReport(host, told):
                    host.ready = True
                    received = [it for number, message in told for it in self._hear(number, message)]
        self._deliver(handle, received)

    def wake(self) -> None:
        with suppress(Full):
            self._events.put_nowait(None)

    def _hear(self, number: int, message: Report) -> list[tuple[int, Report]]:
        if not (worker := self._workers.get(number)):
            return []
        worker.note(message)
        match message:
            case messages.Put(address) if address.startswith(addresses.BLOCK):
                self._holders[address] = worker.host.address
                if len(self._holders) > _REMEMBERED:
                    self._holders.popitem(last=False)
            case messages.Died(id):
                del worker.tasks[id]
            case messages.Gone():  # any task that is left never reached it
                del self._workers[number]
                return [*((number, messages.Died(id, Death(None))) for id in worker.tasks), (number, message)]
        return [(number, message)]

    def _lose(self, host: Host) -> list[tuple[int, Report]]:
        del self._hosts[host.address]
        host.stop()
        self._members.discard(host.address)  # if it is still in the cluster, it gets a new agent
        for address in [it for it, holder in self._holders.items() if holder == host.address]:
            del self._holders[address]
        lost = [number for number, worker in self._workers.items() if worker.host is host]
        for work in [_work_of(it) for number in lost for it in self._workers[number].tasks.values()]:
            self._losses[work] += 1
            if work and self._losses[work] == _MOST_LOSSES:
                raise MrtreeError(
                    f"{_MOST_LOSSES} Dask workers were lost while on the same shard. "
                    "If an input takes all of a machine's memory, --memory will name it."
                )
        return [it for number in lost for it in self._hear(number, messages.Gone())]

    def reply(self, worker: int, reply: Reply) -> None:
        if worker in self._workers:
            self._workers[worker].send(reply)

    def host(self, worker: int) -> str:
        found = self._workers.get(worker)
        return found.host.address if found else ""

    def positions(self) -> dict[int, int]:
        return {id: at for host in self._hosts.values() for id, at in host.positions.items()}

    def end(self) -> None:
        ended, self._ended = self._ended, None
        if not ended:
            return
        ended.set()
        idle = {worker.host for worker in self._workers.values() if not worker.tasks}
        hosts, self._hosts, self._most = self._hosts.values(), {}, self._options.workers
        for record in self._workers, self._solitary, self._holders, self._losses, self._failed_starts:
            record.clear()
        try:
            if idle:
                self._cluster.call_all(agent.finish, {host.address: host.token for host in idle}, exit_wait())
        finally:
            for host in hosts:
                host.stop()
            with suppress(Empty):  # so that no thread is left waiting for room
                while True:
                    self._events.get_nowait()

    def close(self) -> None:
        try:
            self.end()
        finally:
            self._cluster.close()


def _work_of(task: AnyTask) -> tuple[object, ...]:
    """Return what identifies a task's work across its retries, if anything does."""
    if isinstance(task, StageTask):
        return task.stage, task.task.shard
    return (task.function, task.items.size) if isinstance(task, CallTask) else ()
