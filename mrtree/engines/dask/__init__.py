"""The engine of a Dask cluster.

Each Dask worker gets one Dask task, a `station`, which supervises mrtree's own worker processes there just as
the local engine does. So a segfault is blamed on its input and no Dask worker dies of it; and a Dask worker
that does die is only lost machinery.

cluster   the client, and who may join         host     the coordinator's end of a station
station   a Dask worker's end                  depot    the blocks and `shared` files that a station holds
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from contextlib import suppress
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any

from mrtree.engines.dask import agent, cluster
from mrtree.engines.dask.host import Host, Lost, News
from mrtree.engines.pool import Hired, Pool
from mrtree.errors import MrtreeError
from mrtree.plan.events import shard_path
from mrtree.plan.tasks import Death, Merge
from mrtree.sources.items import StoredItems
from mrtree.store import addresses
from mrtree.worker import messages
from mrtree.worker.messages import Message, Reply, StageTask, Task, WorkerConfig

if TYPE_CHECKING:
    from mrtree.engines import Handler
    from mrtree.options import Options
    from mrtree.plan.stage import Plan

_ROLL_CALL = 0.3  # seconds
_MOST_LOSSES = 10
_REMEMBERED = 200_000  # blocks. One that is forgotten is read from the store


class RemoteWorker(Hired):
    """A worker process on some host."""

    def __init__(self, number: int, host: Host, holders: dict[bytes, str]) -> None:
        super().__init__()
        self.number, self.host, self._holders = number, host, holders

    def give(self, order: Task) -> None:
        super().give(order)
        if isinstance(order, StageTask) and order.shared:
            self.host.share(order.shared)
        held = {it: self._holders[it] for it in _blocks_read(order) if it in self._holders}
        self.host.send(agent.Give(self.number, order, held))

    def close(self) -> None:
        self.host.send(agent.Dismiss(self.number))


def _blocks_read(order: Task) -> list[bytes]:
    if not isinstance(order, StageTask):
        return []
    stored = order.items.runs if isinstance(order.items, StoredItems) else ()
    runs = order.task.runs if isinstance(order.task, Merge) else stored
    return [addresses.BLOCK + ref.id for run in runs for ref in run]


class DaskEngine(Pool[RemoteWorker]):
    def __init__(self, options: Options, client: Any = None) -> None:
        super().__init__()
        self._most, self._memory = options.workers, options.memory
        self._cluster = cluster.Cluster(options, client)
        self._hosts: dict[str, Host] = {}
        self._holders: OrderedDict[bytes, str] = OrderedDict()  # the host that made each block
        # Bounded, so that a station waits when the store is behind.
        self._news: Queue[Host | News | Lost | MrtreeError] = Queue(8)
        self._members: set[str] = set()
        self._losses: Counter[str] = Counter()  # by shard
        self._closed = threading.Event()

    @property
    def size(self) -> int:
        seats = sum(host.seats for host in self._hosts.values())
        return min(seats, self._most or seats)

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        self._most = min(filter(None, (self._most, plan.max_workers)), default=None)
        self._config, self._scratch = config, scratch
        for host in self._newcomers():
            self._admit(host)
        threading.Thread(target=self._call_the_roll, name="mrtree-roll", daemon=True).start()

    def _newcomers(self) -> list[Host]:
        new = self._cluster.fit_workers(self._members, self._config.required_paths)
        self._members.update(new)
        return [Host(self._cluster.client, *it, self._news, self._scratch) for it in new.items()]

    def _admit(self, host: Host) -> None:
        self._hosts[host.address] = host
        host.start(self._config, self._memory)

    def _call_the_roll(self) -> None:
        try:
            while not self._closed.wait(_ROLL_CALL):
                for host in self._newcomers():
                    self._news.put(host)
        except MrtreeError as error:
            self._news.put(error)

    def _free_hosts(self) -> list[Host]:
        """The emptiest first."""
        free = {host: host.seats for host in self._hosts.values() if host.ready}
        for seat in self._workers.values():
            free[seat.host] -= 1
        return sorted((host for host in free if free[host]), key=lambda host: -free[host])

    def _can_hire(self) -> bool:
        return len(self._workers) < self.size and bool(self._free_hosts())

    def _start(self, number: int, slot: int) -> RemoteWorker:
        seat = RemoteWorker(number, self._free_hosts()[0], self._holders)
        seat.slot = slot
        seat.host.send(agent.Hire(number, slot))
        return seat

    def poll(self, handle: Handler, timeout: float) -> None:
        self._cluster.check()
        received: list[tuple[int, Message]] = []
        with suppress(Empty):
            match news := self._news.get(timeout=timeout):
                case MrtreeError():
                    raise news
                case Host():
                    self._admit(news)
                case Lost(host):
                    received = self._lose(host)
                case News(host, told):
                    host.ready = True
                    received = [it for number, message in told for it in self._hear(number, message)]
        self._place_solitary()
        handle(received)

    def _hear(self, number: int, message: Message) -> list[tuple[int, Message]]:
        if not (seat := self._workers.get(number)):
            return []
        seat.note(message)
        match message:
            case messages.Put(address) if address.startswith(addresses.BLOCK):
                self._holders[address] = seat.host.address
                if len(self._holders) > _REMEMBERED:
                    self._holders.popitem(last=False)
            case messages.Died(id):
                del seat.orders[id]
            case messages.Gone():  # any order that is left never reached it
                del self._workers[number]
                return [*((number, messages.Died(id, Death(None))) for id in seat.orders), (number, message)]
        return [(number, message)]

    def _lose(self, host: Host) -> list[tuple[int, Message]]:
        del self._hosts[host.address]
        host.stop()
        self._members.discard(host.address)  # if it is still in the cluster, it gets a new station
        for address in [it for it, holder in self._holders.items() if holder == host.address]:
            del self._holders[address]
        lost = [number for number, seat in self._workers.items() if seat.host is host]
        for order in (it for number in lost for it in self._workers[number].orders.values()):
            if isinstance(order, StageTask):
                self._losses[shard := shard_path(order.stage, order.task.path)] += 1
                if self._losses[shard] == _MOST_LOSSES:
                    raise MrtreeError(
                        f"{_MOST_LOSSES} Dask workers were lost while on the shard {shard}. "
                        "If an input takes all of a machine's memory, --memory will name it."
                    )
        return [it for number in lost for it in self._hear(number, messages.Gone())]

    def reply(self, worker: int, reply: Reply) -> None:
        if seat := self._workers.get(worker):
            seat.host.send(agent.WorkerReply(worker, reply))

    def positions(self) -> dict[int, int]:
        return {id: at for host in self._hosts.values() for id, at in host.positions.items()}

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        for host in self._hosts.values():
            host.stop()
        with suppress(Empty):  # so that no thread is left waiting for room
            while self._news.get_nowait():
                pass
        self._cluster.close()
