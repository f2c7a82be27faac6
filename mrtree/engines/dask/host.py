"""The coordinator's end of one host agent: a thread that sends to it, and a thread that listens.

Both go through `Client.run`, and so by way of the scheduler: a worker need not be reachable from here. If
either fails, a message may be lost, so the whole agent is given up.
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
from mrtree.engines.process import Report
from mrtree.errors import MrtreeError


class HostReport(NamedTuple):
    """What a host's workers have said, each message with its worker's number."""

    host: Host
    messages: list[tuple[int, Report]]


class HostLost(NamedTuple):
    host: Host


class Host:
    def __init__(self, client: Any, address: str, slots: int, events: Queue[Any], scratch: str) -> None:
        self._client, self._events, self._scratch = client, events, scratch
        self.address, self.slots = address, slots
        self.ready = False
        self.positions: dict[int, int] = {}
        self.token = f"mrtree-{os.urandom(8).hex()}"
        self._outbox: SimpleQueue[agent.Instruction | str | None] = SimpleQueue()  # a str is a file to share
        self._shared: set[str] = set()
        self._stopped = False
        self._send_failed = False

    def start(self, settings: agent.AgentSettings) -> None:
        self._task = self._client.submit(
            agent.serve, [self.token], pickle.dumps(settings), key=self.token, workers=[self.address]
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
        """End the agent by letting go of its Dask task, which also happens if this process is killed."""
        self._stopped = True
        self._outbox.put(None)
        self._task.release()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.run(function, self.token, *arguments, workers=[self.address])[self.address]

    def _send_all(self) -> None:
        try:
            while not self._stopped:
                for batch in self._batches():
                    self._call(agent.push, pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
        except Exception:
            self._send_failed = True

    def _batches(self) -> Iterator[Sequence[agent.Instruction]]:
        batch: list[agent.Instruction] = []
        for entry in iter(self._outbox.get, None):
            if isinstance(entry, str):
                yield from ([chunk] for chunk in block_cache.chunks_of(entry))
            else:
                batch.append(entry)
            if self._outbox.empty() or len(batch) > 64:
                break
        yield from [batch] if batch else []

    def _listen(self) -> None:
        told = False
        with suppress(Exception):
            while not (self._stopped or self._send_failed or self._task.done()):
                if (answer := self._call(agent.pull)) is not None:
                    self.positions, messages = answer[0], list(self._unpacked(answer[1]))
                    if (messages or not told) and not self._stopped:
                        self._events.put(HostReport(self, messages))
                    told = True
        if not self._stopped:
            self._events.put(self._ending())

    def _unpacked(self, frames: list[bytes]) -> Iterator[tuple[int, Report]]:
        for number, message in map(pickle.loads, frames):
            if isinstance(message, block_cache.FileChunk):
                message.write_in(self._scratch)
                self._shared.add(f"{self._scratch}/{message.name}")
            else:
                yield number, message

    def _ending(self) -> HostLost | MrtreeError:
        with suppress(Exception):
            if self._task.status == "error" and isinstance(error := self._task.exception(1), MrtreeError):
                return MrtreeError(f"the Dask worker {self.address} {error}")
        return HostLost(self)
