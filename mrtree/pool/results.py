"""The caller's end of a map: it waits for results, puts them in order, and raises for failures."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from mrtree import api
from mrtree.errors import Incomplete
from mrtree.pool.failures import tolerates
from mrtree.pool.running_map import Ending, ItemReader, ItemResults, RunningMap
from mrtree.text import count, printable

if TYPE_CHECKING:
    from mrtree.options import Options
    from mrtree.plan.events import Failure
    from mrtree.pool.dispatcher import Dispatcher

R = TypeVar("R")

_LISTED = 10
_KEPT_LAZILY = 1000  # failures of an `imap`, whose memory must stay flat
_SAVE_WAIT = 2.0  # seconds that Ctrl-C waits for finished calls to be saved


class Receiver:
    """Takes a map's batches as they come, and keeps count of its failures."""

    def __init__(self, active: RunningMap, dispatcher: Dispatcher, options: Options) -> None:
        self.active, self._dispatcher, self._options = active, dispatcher, options
        self._lazy = isinstance(active.items, ItemReader)
        self._failures: dict[int, Failure] = {}
        self._first: tuple[int, bytes] | None = None  # the earliest item that failed, and its exception
        self._items = self._failed = 0

    def receive(self, deadline: float | None = None) -> ItemResults | Ending:
        """Return the next message. Raises `queue.Empty` at `deadline`."""
        outbox = self.active.outbox
        while self._dispatcher.inline and outbox.empty() and not (deadline and time.monotonic() > deadline):
            self._dispatcher.turn()
        message = outbox.get(timeout=deadline and max(deadline - time.monotonic(), 0))
        if isinstance(message, ItemResults):
            self._items += len(message.values)
            if message.failure:
                self._note(message.indices[0], message.failure, message.exception)
        return message

    def _note(self, index: int, failure: Failure, exception: bytes) -> None:
        self._failed += 1
        if not self._lazy or len(self._failures) < _KEPT_LAZILY:
            self._failures[index] = failure
        if not self._first or index < self._first[0]:
            self._first = index, exception
        if self._lazy and self._failed == 1 and not any(self.active.policy.tolerate):
            # The end, where failures are reported, may never come.
            api.warn(f"{failure.place} failed: {failure.error}. The other items go on.")

    def cancel(self, error: BaseException, kills: bool) -> None:
        self.active.cancel(error, kills)
        self._dispatcher.wake()

    @contextmanager
    def stopping_on_interrupt(self) -> Iterator[None]:
        """Kill the map's calls if the wait for them is cut short, as by Ctrl-C."""
        try:
            yield
        except Empty:
            raise
        except BaseException as error:
            self.cancel(error, kills=True)
            if self._dispatcher.inline:
                self._dispatcher.turn()
            self.active.ended.wait(_SAVE_WAIT)
            raise

    def conclude(self, ending: Ending, result: list[Any] | None) -> None:
        """Raise the map's error, if it has one, or report its failures."""
        if ending.error:
            raise ending.error
        if not self._first or tolerates(self.active.policy.tolerate, self._failed, self._items):
            return
        failures = [self._failures[index] for index in sorted(self._failures)]
        if self._options.allow_incomplete:
            api.warn_incomplete(self._failed, failures[0])
            return
        cause = api.unpickled(self._first[1])
        raise Incomplete(self._describe(failures), self._options.name or "map", failures, result) from cause

    def _describe(self, failures: list[Failure]) -> str:
        advice = (
            "The rest is saved: make the same call again to retry only what failed."
            if self._options.name
            else "To keep the rest for the next try, pass a name."
        )
        lines = [f"{self._failed:,} of {count(self._items, 'item')} failed. {advice}"]
        lines += [f"  {printable(it.place)}  {printable(it.error)}" for it in failures[:_LISTED]]
        if self._failed > _LISTED:
            lines.append(f"  and {self._failed - _LISTED:,} more")
        return "\n".join([*lines, *[it.traceback for it in failures if it.traceback][:1]])

    def as_list(self, size: int) -> list[Any]:
        result: list[Any] = [None] * size
        with self.stopping_on_interrupt():
            while isinstance(message := self.receive(), ItemResults):
                if isinstance(indices := message.indices, range):
                    result[indices.start : indices.stop] = message.values
                else:
                    for index, value in zip(indices, message.values, strict=True):
                        result[index] = value
        self.conclude(message, result)
        return result


class Results(Generic[R]):
    """The iterator that `imap` and `imap_unordered` return.

    `owner` is kept alive for as long as this is, and `on_end` is called when this is exhausted or dropped.
    """

    def __init__(self, receiver: Receiver, ordered: bool, owner: object) -> None:
        assert isinstance(receiver.active.items, ItemReader)
        self._receiver, self._reader, self._ordered, self._owner = (
            receiver,
            receiver.active.items,
            ordered,
            owner,
        )
        self.on_end: Callable[[], None] | None = None
        self._ready: deque[R] = deque()
        self._early: dict[int, list[R]] = {}  # by first index; they wait for earlier items
        self._passed = 0  # items that have been put in `_ready`, or left out
        self._begun = self._ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        if not self._ready:
            self._wait(None)
        return self._ready.popleft()

    def next(self, timeout: float | None = None) -> R:
        """Return the next result. Raises `multiprocessing.TimeoutError` after `timeout` seconds."""
        try:
            if not self._ready:
                self._wait(None if timeout is None else time.monotonic() + timeout)
        except Empty:
            import multiprocessing

            raise multiprocessing.TimeoutError from None
        return self._ready.popleft()

    def _wait(self, deadline: float | None) -> None:
        self._begun = True
        while not self._ready:
            if self._ended:
                raise StopIteration
            self._reader.taken = max(self._reader.taken, self._passed)
            self._reader.has_room.set()
            with self._receiver.stopping_on_interrupt():
                message = self._receiver.receive(deadline)
            if isinstance(message, Ending):
                self.close()
                self._receiver.conclude(message, None)
            elif self._ordered:
                self._put_in_order(message)
            else:
                self._passed += len(message.values)
                self._ready += () if message.failure else message.values

    def _put_in_order(self, batch: ItemResults) -> None:
        if isinstance(batch.indices, range):
            self._early[batch.indices.start] = batch.values
        else:
            self._early.update(
                (index, [value]) for index, value in zip(batch.indices, batch.values, strict=True)
            )
        while values := self._early.pop(self._passed, None):
            self._ready += values
            self._passed += len(values)

    def close(self) -> None:
        """Start no more calls."""
        if not self._ended:
            self._ended = True
            self._ready.clear()
            self._receiver.cancel(KeyboardInterrupt(), kills=False)
            if self.on_end:
                self.on_end()

    def __del__(self) -> None:
        if self._begun or self.on_end:
            self.close()
        else:  # as with `multiprocessing`, the calls may be wanted only for what they do
            self._receiver.active.discards = True
