"""Making a task's calls side by side, for functions that mostly wait.

Every call is a coroutine on the worker's one event loop; an ordinary function is handed on to a thread. Each
waits for a job-wide permit, and is stored the moment that it ends. The task's own thread starts the calls and
takes their results in input order. A worker runs several such tasks at once, so the window stays full from
one leaf to the next.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from mrtree.blocks.codec import Columns
from mrtree.plan.limits import Request
from mrtree.plan.stage import is_async
from mrtree.plan.tasks import Cause, TaskFailure
from mrtree.worker.arguments import ItemSlice
from mrtree.worker.call_cache import CachedCall
from mrtree.worker.collect import CallResult
from mrtree.worker.context import current
from mrtree.worker.errors import timed_out
from mrtree.worker.link import DEADLINE, Link
from mrtree.worker.map import CHECKPOINT, MapRunner
from mrtree.worker.messages import Dispatched, Release, Reply

_HELD_BACK = 4096  # finished calls that may wait for an earlier one


class Loop:
    """The event loop and the threads that all of a worker's tasks share."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.loop = asyncio.new_event_loop()
        # Permits bound the threads. One that is given up on cannot be stopped, and must not hold a place.
        self.threads = ThreadPoolExecutor(1_000_000, "mrtree-call")
        self._rooms: dict[int, threading.Semaphore] = {}
        self._deadlines: dict[object, int] = {}  # in the order that they fall
        threading.Thread(target=self.loop.run_forever, name="mrtree-loop", daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def stop(self) -> None:
        async def wind_up() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0)
            self.loop.stop()

        self.start(wind_up())
        self.threads.shutdown(wait=False)

    def waiting_room(self, size: int) -> threading.Semaphore:
        """For the calls that wait for a permit."""
        return self._rooms.setdefault(size, threading.Semaphore(size))

    def watch(self, call: object, timeout: float | None) -> None:
        """A call that blocks the loop or holds the GIL cannot be timed out from here. Tell the supervisor."""
        if timeout is None:
            self._deadlines.pop(call, None)
        else:
            self._deadlines[call] = time.monotonic_ns() + int(timeout * 1e9)
        self._link.cursor.slots[DEADLINE] = next(iter(self._deadlines.values()), 0)


class _Started(NamedTuple):
    position: int
    future: Future[tuple[CallResult | Cause, float]]


class ConcurrentRunner(MapRunner):
    def __init__(self, loop: Loop, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loop, self._limit = loop, self.order.concurrency or 1
        self._room = loop.waiting_room(self._limit)
        self._started: deque[_Started] = deque()
        self._is_async = is_async(self.stage.function)

    def call_all(self, section: ItemSlice, calls: Iterable[tuple[int, Any]]) -> None:
        for offset, argument in calls:
            position = section.base + offset
            if type(argument) is CachedCall:
                future: Future[Any] = Future()
                future.set_result((argument.outcome, 0.0))
            else:
                while not self._room.acquire(timeout=CHECKPOINT / 3):
                    self._take_finished()
                digest = self.call_cache.digest(position, argument)
                future = self._loop.start(self._call(position, argument, digest, self.call.delimiter))
            self._started.append(_Started(position, future))
            self._take_finished()

    def outcome(self, argument: Any, result: Any, early: Columns | None = None) -> CallResult:
        """It waits for earlier calls, while later ones run."""
        return super().outcome(argument, dict(result) if isinstance(result, dict) else result, early)

    def end_section(self, section: ItemSlice, seconds: float) -> None:
        """Calls run on from one item into the next."""

    def finish(self, stop: int) -> None:
        self.link.send(Dispatched(self.order.id))
        self.cut(stop)

    def catch_up(self) -> None:
        while self._started:
            self._take()

    def _take_finished(self) -> None:
        while self._started and (
            self._started[0].future.done() or len(self._started) > _HELD_BACK + self._limit
        ):
            self._take()

    def _take(self) -> None:
        position, future = self._started.popleft()
        outcome, seconds = future.result()
        self.collector.took(seconds, position)
        if isinstance(outcome, Cause):
            self.collector.fail(TaskFailure(position, position + self.step, outcome))
        else:
            self.collector.accept(position, position + self.step, outcome)
        if perf_counter() > self.due:
            self.collector.cut(position + self.step)
            self.due = perf_counter() + self.interval

    async def _call(
        self, position: int, argument: Any, digest: bytes, delimiter: str | None
    ) -> tuple[CallResult | Cause, float]:
        ticket, grant = await self._permit(position)
        self._room.release()
        call = self.call.at(position, grant.slot, delimiter)
        current.set(call)
        if grant.wait:
            await asyncio.sleep(grant.wait)
        began, timeout = perf_counter(), self.order.timeout
        self._loop.watch(call, timeout)
        try:
            async with asyncio.timeout(timeout) as timer:
                outcome = await (self._awaited(argument) if self._is_async else self._in_thread(argument))
                if timer.expired():
                    raise TimeoutError
            if isinstance(outcome, CallResult):
                outcome = self.call_cache.store(digest, position, outcome, call)
        except TimeoutError:
            outcome = timed_out(timeout or 0)
            if call.on_timeout:
                call.on_timeout()
        finally:
            self._loop.watch(call, None)
        # An error that stops the job keeps its permit, so that no call takes its place meanwhile.
        self.link.send(Release(ticket))
        return outcome, perf_counter() - began

    async def _permit(self, position: int) -> Reply:
        loop, rate = self._loop.loop, self.stage.policy.rate
        granted: asyncio.Future[Reply] = loop.create_future()
        request = Request(
            "calls", self._limit, (("calls", 1 / rate),) if rate else (), (self.order.id, position)
        )

        def grant(reply: Reply) -> None:
            loop.call_soon_threadsafe(granted.set_result, reply)

        self.link.request(request, grant)
        return await granted

    async def _awaited(self, argument: Any) -> CallResult | Cause:
        try:
            result = self.function(argument)
            result = [pair async for pair in result] if inspect.isasyncgen(result) else await result
            return self.outcome(argument, result)
        except BaseException as error:
            return self.cause(error)

    async def _in_thread(self, argument: Any) -> CallResult | Cause:
        def call() -> CallResult | Cause:
            try:
                return self.outcome(argument, self.function(argument))
            except BaseException as error:
                return self.cause(error)

        run: Callable[..., CallResult | Cause] = contextvars.copy_context().run
        return await self._loop.loop.run_in_executor(self._loop.threads, run, call)
