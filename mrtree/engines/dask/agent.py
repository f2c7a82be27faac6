"""A Dask worker's part in a run: one Dask task that supervises mrtree's workers, and relays their messages.

`serve` runs in one of the Dask worker's threads; `push`, `pull` and `_lend` run on its event loop.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mrtree.engines.dask.block_cache import BlockCache, FileChunk, parts_of
from mrtree.engines.process import Worker, close_all, hear_from
from mrtree.errors import MrtreeError
from mrtree.store import addresses
from mrtree.worker import state
from mrtree.worker.messages import (
    Ask,
    Done,
    Fetch,
    FunctionTask,
    Message,
    Put,
    Reply,
    StageTask,
    Task,
    WorkerConfig,
)

_MOST_UNSENT = 8 << 20
_LONG_POLL = 0.2  # seconds
_PEER_PATIENCE = 5


class Hire(NamedTuple):
    number: int
    slot: int


class Give(NamedTuple):
    number: int
    order: Task
    holders: dict[bytes, str]  # the Dask workers that have the blocks which it reads


class WorkerReply(NamedTuple):
    number: int
    reply: Reply


class Dismiss(NamedTuple):
    number: int


Instruction = Hire | Give | WorkerReply | Dismiss | FileChunk

_stations: dict[str, HostAgent] = {}


def serve(named: list[str], setting: bytes) -> None:
    from distributed import get_worker

    [token], dask_worker = named, get_worker()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="mrtree-", dir=dask_worker.local_directory) as folder,
            closing(HostAgent(dask_worker, folder, *pickle.loads(setting))) as station,
        ):
            _stations[token] = station
            dask_worker.handlers["mrtree_block"] = _lend
            while _is_wanted(dask_worker, token):
                station.turn()
    except Exception as error:
        if _is_wanted(dask_worker, token):
            raise MrtreeError(f"cannot go on: {error!r}") from error
    finally:
        _stations.pop(token, None)


def _is_wanted(dask_worker: Any, token: str) -> bool:
    """Dask cannot stop a running task, but it marks one whose client has let go of it, or has gone."""
    task = dask_worker.state.tasks.get(token)
    return task is not None and task.state != "cancelled" and not dask_worker.status.name.startswith("clos")


def push(token: str, batch: bytes) -> None:
    _stations[token].tell(batch)


async def pull(token: str) -> tuple[dict[int, int], list[bytes]] | None:
    """None while the station's task has not started."""
    if station := _stations.get(token):
        return await asyncio.to_thread(station.collect)
    await asyncio.sleep(0.02)
    return None


def _lend(address: bytes) -> bytes | None:
    return next(filter(None, (station.depot.get(address) for station in list(_stations.values()))), None)


class HostAgent:
    def __init__(self, dask_worker: Any, folder: str, config: WorkerConfig, memory: int | None) -> None:
        self._dask_worker, self._folder, self._memory = dask_worker, folder, memory
        self._config = replace(
            config,
            folder=config.folder if os.path.isdir(config.folder) else folder,
            path=list(dict.fromkeys([*sys.path, *config.path])),
            store=None,
        )
        self.depot = BlockCache(folder)
        self._workers: dict[int, Worker] = {}
        self._holders: dict[int, dict[bytes, str]] = {}  # by worker
        self._sharing: dict[int, str] = {}  # the file that an errand is making
        self._inbox: deque[bytes] = deque()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._outbox: list[bytes] = []
        self._unsent = 0
        self._positions: dict[int, int] = {}
        self._changed = threading.Condition()
        self._backlog: deque[Iterator[tuple[int, Message | FileChunk]]] = deque()

    def tell(self, batch: bytes) -> None:
        self._inbox.append(batch)
        with suppress(OSError):
            self._ringer.send(b".")

    def collect(self) -> tuple[dict[int, int], list[bytes]]:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox, _LONG_POLL)
            frames, self._outbox, self._unsent = self._outbox, [], 0
            self._changed.notify_all()
        return self._positions, frames

    def turn(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(4096, socket.MSG_DONTWAIT)
        while self._inbox:
            for instruction in pickle.loads(self._inbox.popleft()):
                self._obey(instruction)
        if not self._backlog:  # else the workers wait, with their pipes full
            self._backlog += (self._relayed(*it) for it in hear_from(self._workers, 0.05, self._bell))
            self._positions = {id: at for it in self._workers.values() for id, at in it.position.items()}
        while self._backlog:
            with self._changed:
                if not self._changed.wait_for(lambda: self._unsent < _MOST_UNSENT, _LONG_POLL):
                    return
            if (message := next(self._backlog[0], None)) is None:
                self._backlog.popleft()
                continue
            frame = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            with self._changed:
                self._outbox.append(frame)
                self._unsent += len(frame)
                self._changed.notify_all()

    def _obey(self, instruction: Instruction) -> None:
        match instruction:
            case FileChunk():
                instruction.write_in(self._folder)
            case Hire(number, slot):
                self._workers[number] = worker = Worker(self._memory)
                worker.brief(self._config, slot, f"{self._folder}/{number}")
            case Give(number, order, holders) if number in self._workers:
                self._holders[number] = holders
                self._workers[number].give(self._with_own_paths(order))
            case WorkerReply(number, reply) if number in self._workers:
                self._workers[number].wire.send(reply)
            case Dismiss(number) if number in self._workers:
                self._workers.pop(number).close()

    def _with_own_paths(self, order: Task) -> Task:
        if isinstance(order, StageTask) and order.shared:
            return replace(order, shared=f"{self._folder}/{os.path.basename(order.shared)}")
        if isinstance(order, FunctionTask) and order.function is state.share:
            stage, path = order.argument
            self._sharing[order.id] = f"{self._folder}/{os.path.basename(path)}"
            return replace(order, argument=(stage, self._sharing[order.id]))
        return order

    def _relayed(self, number: int, message: Message) -> Iterator[tuple[int, Message | FileChunk]]:
        match message:
            case Put(address, data) if address.startswith(addresses.BLOCK):
                self.depot.put(address, data)
            case Ask(ticket, Fetch([address])) if block := self._nearby(number, address):
                self._obey(WorkerReply(number, Reply(ticket, [block])))
                return
            case Done(id) if id in self._sharing:
                yield from ((number, part) for part in parts_of(self._sharing.pop(id)))
        yield number, message

    def _nearby(self, number: int, address: bytes) -> bytes | None:
        holders = self._holders.get(number, {})
        if (block := self.depot.get(address)) or address not in holders:
            return block

        async def borrow() -> Any:
            asking = self._dask_worker.rpc(holders[address]).mrtree_block(address=address)
            return await asyncio.wait_for(asking, _PEER_PATIENCE)

        try:
            block = asyncio.run_coroutine_threadsafe(borrow(), self._dask_worker.loop.asyncio_loop).result(
                2 * _PEER_PATIENCE
            )
        except Exception:
            holders.clear()  # rather than wait as long again for each block
        return block if block and addresses.BLOCK + addresses.block_id(block) == address else None

    def close(self) -> None:
        close_all(self._workers)
        self._bell.close()
        self._ringer.close()
