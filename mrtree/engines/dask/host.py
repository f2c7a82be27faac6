"""The coordinator's end of one station: a thread that sends to it, and a thread that listens.

Both go through `Client.run`, and so by way of the scheduler: a worker need not be reachable from here. If
either fails, a message may be lost, so the whole station is given up.
"""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import Queue, SimpleQueue
from typing import Any, NamedTuple

from mrtree.engines.dask import agent, block_cache
from mrtree.errors import MrtreeError
from mrtree.worker.messages import Message, WorkerConfig


class News(NamedTuple):
    host: Host
    messages: list[tuple[int, Message]]


class Lost(NamedTuple):
    host: Host


class Host:
    def __init__(self, client: Any, address: str, seats: int, news: Queue[Any], scratch: str) -> None:
        self._client, self.address, self.seats, self._news, self._scratch = (
            client,
            address,
            seats,
            news,
            scratch,
        )
        self.ready = False
        self.positions: dict[int, int] = {}
        self._token = f"mrtree-{os.urandom(8).hex()}"
        self._outbox: SimpleQueue[agent.Instruction | str | None] = SimpleQueue()  # a str is a file to share
        self._shared: set[str] = set()
        self._stopped = False
        self._unsound = False

    def start(self, config: WorkerConfig, memory: int | None) -> None:
        setting = pickle.dumps((config, memory))
        self._task = self._client.submit(
            agent.serve, [self._token], setting, key=self._token, workers=[self.address]
        )
        for work in self._send_all, self._listen:
            threading.Thread(target=work, name="mrtree-host", daemon=True).start()

    def send(self, instruction: agent.Instruction) -> None:
        self._outbox.put(instruction)

    def share(self, path: str) -> None:
        if path not in self._shared:
            self._shared.add(path)
            self._outbox.put(path)

    def stop(self) -> None:
        """A station ends when its task is no longer wanted, as it does if this process is killed."""
        self._stopped = True
        self._outbox.put(None)
        self._task.release()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.run(function, self._token, *arguments, workers=[self.address])[self.address]

    def _send_all(self) -> None:
        try:
            while not self._stopped:
                for batch in self._batches():
                    self._call(agent.push, pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
        except Exception:
            self._unsound = True

    def _batches(self) -> Iterator[Sequence[agent.Instruction]]:
        batch: list[agent.Instruction] = []
        for entry in iter(self._outbox.get, None):
            if isinstance(entry, str):
                yield from ([part] for part in block_cache.parts_of(entry))
            else:
                batch.append(entry)
            if self._outbox.empty() or len(batch) > 64:
                break
        yield from [batch] if batch else []

    def _listen(self) -> None:
        told = False
        with suppress(Exception):
            while not (self._stopped or self._unsound or self._task.done()):
                if (answer := self._call(agent.pull)) is not None:
                    self.positions, messages = answer[0], list(self._unpacked(answer[1]))
                    if (messages or not told) and not self._stopped:
                        self._news.put(News(self, messages))
                    told = True
        if not self._stopped:
            self._news.put(self._ending())

    def _unpacked(self, frames: list[bytes]) -> Iterator[tuple[int, Message]]:
        for number, message in map(pickle.loads, frames):
            if isinstance(message, block_cache.FileChunk):
                message.write_in(self._scratch)
                self._shared.add(f"{self._scratch}/{message.name}")
            else:
                yield number, message

    def _ending(self) -> Lost | MrtreeError:
        with suppress(Exception):
            if self._task.status == "error" and isinstance(error := self._task.exception(1), MrtreeError):
                return MrtreeError(f"the Dask worker {self.address} {error}")
        return Lost(self)
