"""The host agent: one Dask task that supervises mrtree's workers on its machine and relays their messages.

`serve` runs in one of the Dask worker's threads. `push`, `pull`, `finish` and `_lend` run on its event loop.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mrtree.engines.dask.block_cache import BlockCache, FileChunk, chunks_of
from mrtree.engines.launcher import ForkServer
from mrtree.engines.process import Bell, Report, WorkerProcess, hear_from, stop_all
from mrtree.errors import MrtreeError
from mrtree.store import addresses
from mrtree.worker import state
from mrtree.worker.messages import Ask, Done, Fetch, FunctionTask, Put, Reply, StageTask, WorkerConfig
from mrtree.worker.wire import CallTask, Start

_MOST_UNSENT = 8 << 20
_LONG_POLL = 0.2  # seconds
_PEER_TIMEOUT = 5  # seconds


class AgentSettings(NamedTuple):
    config: WorkerConfig | None  # None if its workers only take `CallTask`s
    start: Start
    memory: int | None


class StartWorker(NamedTuple):
    number: int
    slot: int


class Forward(NamedTuple):
    """Asks the agent to pass a message on to a worker."""

    number: int
    message: object
    holders: dict[bytes, str]  # the Dask workers that have the blocks which a task reads


class CancelWorker(NamedTuple):
    number: int


class RetireWorker(NamedTuple):
    number: int


Instruction = StartWorker | Forward | CancelWorker | RetireWorker | FileChunk


def _agents(dask_worker: Any) -> dict[str, HostAgent]:
    """Return the agents that run in a Dask worker, by token."""
    agents: dict[str, HostAgent] = dask_worker.extensions.setdefault("mrtree", {})
    return agents


def serve(named: list[str], settings: bytes) -> None:
    """Be the agent whose token is in `named`, until its run ends. A bare token would name a Dask task."""
    from distributed import get_worker

    [token], dask_worker = named, get_worker()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="mrtree-", dir=dask_worker.local_directory) as folder,
            closing(HostAgent(dask_worker, folder, pickle.loads(settings))) as agent,
        ):
            _agents(dask_worker)[token] = agent
            # Dask logs a handler's `__name__`, which a `partial` lacks.
            dask_worker.handlers["mrtree_block"] = lambda address: _stored_block(dask_worker, address)
            while _is_wanted(dask_worker, token) and not agent.finishing:
                agent.relay()
    except Exception as error:
        if _is_wanted(dask_worker, token):
            raise MrtreeError(f"cannot go on: {error!r}") from error
    finally:
        _agents(dask_worker).pop(token, None)


def _is_wanted(dask_worker: Any, token: str) -> bool:
    """Whether a client still holds this task. Dask cannot stop a running task, but it does mark it."""
    task = dask_worker.state.tasks.get(token)
    return task is not None and task.state != "cancelled" and not dask_worker.status.name.startswith("clos")


def push(token: str, batch: bytes, dask_worker: Any) -> None:
    _agents(dask_worker)[token].tell(batch)


async def pull(token: str, dask_worker: Any) -> tuple[dict[int, int], list[bytes]] | None:
    """Return the tasks' positions and the workers' messages, or None if the agent has not started."""
    if agent := _agents(dask_worker).get(token):
        return await asyncio.to_thread(agent.collect)
    await asyncio.sleep(0.02)
    return None


async def finish(tokens: Mapping[str, str], dask_worker: Any) -> None:
    """End this host's agent among `tokens`, and wait until its workers have closed their files."""
    for token in tokens.values():
        if agent := _agents(dask_worker).get(token):
            await asyncio.to_thread(agent.finish)


def _stored_block(dask_worker: Any, address: bytes) -> bytes | None:
    return next(
        filter(None, (agent.blocks.get(address) for agent in list(_agents(dask_worker).values()))), None
    )


class HostAgent:
    def __init__(self, dask_worker: Any, folder: str, settings: AgentSettings) -> None:
        self._dask_worker, self._folder, self._memory = dask_worker, folder, settings.memory
        self._start, self._config = self._for_here(settings.start), settings.config
        if config := self._config:
            self._config = replace(config, store=None, **self._place(config.folder, config.path))
        self._server = ForkServer()
        self.blocks = BlockCache(folder)
        self.finishing = False
        self._closed = threading.Event()
        self._workers: dict[int, WorkerProcess] = {}
        self._holders: dict[int, dict[bytes, str]] = {}  # by worker
        self._sharing: dict[int, str] = {}  # the `shared` file that a task is making
        self._inbox: deque[bytes] = deque()
        self._bell = Bell()
        self._outbox: list[bytes] = []
        self._unsent = 0
        self._positions: dict[int, int] = {}
        self._changed = threading.Condition()
        self._backlog: deque[Iterator[tuple[int, Report | FileChunk]]] = deque()

    def _place(self, folder: str, path: Any) -> dict[str, Any]:
        """Return the working folder and `sys.path` for workers here, given the coordinator's."""
        return {
            "folder": folder if os.path.isdir(folder) else self._folder,
            "path": list(dict.fromkeys([*sys.path, *path])),
        }

    def _for_here(self, message: Any) -> Any:
        return message._replace(**self._place(message.folder, message.path))

    def tell(self, batch: bytes) -> None:
        self._inbox.append(batch)
        self._bell.ring()

    def collect(self) -> tuple[dict[int, int], list[bytes]]:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.finishing, _LONG_POLL)
            frames, self._outbox, self._unsent = self._outbox, [], 0
            self._changed.notify_all()
        return self._positions, frames

    def finish(self) -> None:
        self.finishing = True
        self._bell.ring()
        self._closed.wait()

    def relay(self) -> None:
        """Carry out the instructions that have come, and queue what the workers have said."""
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
            case StartWorker(number, slot):
                self._workers[number] = worker = WorkerProcess(self._server, self._start, self._memory)
                worker.slot = slot
                if self._config:
                    worker.begin(self._config, f"{self._folder}/{number}")
            case Forward(number, StageTask() | FunctionTask() | CallTask() as task, holders):
                if number in self._workers:
                    self._holders[number] = holders
                    self._workers[number].give(self._with_own_paths(task))
            case Forward(number, message) if number in self._workers:
                self._workers[number].send(message)
            case CancelWorker(number) if number in self._workers:
                self._workers[number].cancel()
            case RetireWorker(number) if number in self._workers:
                self._workers.pop(number).retire()

    def _with_own_paths(self, task: Any) -> Any:
        if isinstance(task, CallTask) and task.definition:
            task = replace(task, definition=self._for_here(task.definition))
        if isinstance(task, StageTask | CallTask) and task.shared:
            return replace(task, shared=f"{self._folder}/{os.path.basename(task.shared)}")
        if isinstance(task, FunctionTask) and task.function is state.share:
            stage, path = task.argument
            self._sharing[task.id] = f"{self._folder}/{os.path.basename(path)}"
            return replace(task, argument=(stage, self._sharing[task.id]))
        return task

    def _relayed(self, number: int, message: Report) -> Iterator[tuple[int, Report | FileChunk]]:
        match message:
            case Put(address, data) if address.startswith(addresses.BLOCK):
                self.blocks.put(address, data)
            case Ask(ticket, Fetch([address])) if block := self._nearby(number, address):
                self._obey(Forward(number, Reply(ticket, [block]), {}))
                return
            case Done(id) if id in self._sharing:
                yield from ((number, chunk) for chunk in chunks_of(self._sharing.pop(id)))
        yield number, message

    def _nearby(self, number: int, address: bytes) -> bytes | None:
        """Return a block from this host or the host that made it, or None if the store must be asked."""
        holders = self._holders.get(number, {})
        if (block := self.blocks.get(address)) or address not in holders:
            return block

        async def borrow() -> Any:
            asking = self._dask_worker.rpc(holders[address]).mrtree_block(address=address)
            return await asyncio.wait_for(asking, _PEER_TIMEOUT)

        try:
            block = asyncio.run_coroutine_threadsafe(borrow(), self._dask_worker.loop.asyncio_loop).result(
                2 * _PEER_TIMEOUT
            )
        except Exception:
            holders.clear()  # rather than wait as long again for each block
        return block if block and addresses.BLOCK + addresses.block_id(block) == address else None

    def close(self) -> None:
        try:
            with closing(self._server), suppress(OSError):
                stop_all(self._workers.values())
        finally:
            self._bell.close()
            self._closed.set()
