"""Makes a task's calls concurrently, for functions that mostly wait.

Every call is a coroutine on the worker's one event loop, and an ordinary function is passed on to a thread.
Each call waits for a job-wide permit, and is stored as soon as it ends. The task's own thread starts the
calls and takes their results in input order. A worker runs several such tasks at once, so that the number
of calls in flight does not drop between one leaf and the next.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from mrtree.blocks.codec import Columns
from mrtree.plan.limits import PermitRequest
from mrtree.plan.stage import is_async
from mrtree.plan.tasks import Cause
from mrtree.worker.arguments import ItemSlice
from mrtree.worker.batches import BatchRunner, CallBatch
from mrtree.worker.call_cache import CachedCall
from mrtree.worker.collect import CallResult
from mrtree.worker.context import current
from mrtree.worker.errors import timed_out
from mrtree.worker.map import MapRunner
from mrtree.worker.messages import Dispatched, Release, Reply

_MOST_FINISHED = 4096  # calls that have ended, and wait for an earlier one


class Loop:
    """The event loop and the threads that all of a worker's tasks share."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        # Permits limit the threads. One that has timed out cannot be stopped, and must not hold up others.
        self.threads = ThreadPoolExecutor(1_000_000, "mrtree-call")
        self._queues: dict[int, threading.Semaphore] = {}
        threading.Thread(target=self.loop.run_forever, name="mrtree-loop", daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def stop(self) -> None:
        """Cancel every coroutine and stop the loop, without waiting."""

        async def cancel_all() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0)
            self.loop.stop()

        self.start(cancel_all())
        self.threads.shutdown(wait=False)

    def queue_limit(self, size: int) -> threading.Semaphore:
        """Return the semaphore that lets at most `size` of this worker's calls wait for a permit."""
        return self._queues.setdefault(size, threading.Semaphore(size))


class _StartedCall(NamedTuple):
    position: int
    batch: CallBatch | None  # kept so that it can be halved; any other argument is let go
    future: Future[tuple[CallResult | Cause, float]]  # of its result, and the seconds that it took


class ConcurrentRunner(MapRunner):
    """Runs a map task with many calls in flight."""

    def __init__(self, loop: Loop, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loop, self._limit = loop, self.stage_task.concurrency or 1
        self._queue_limit = loop.queue_limit(self._limit)
        self._started: deque[_StartedCall] = deque()
        self._most_started = _MOST_FINISHED + self._limit
        self._is_async = is_async(self.stage.function)

    def call_all(self, item_slice: ItemSlice, calls: Iterable[tuple[int, Any]]) -> None:
        for offset, argument in calls:
            self._started.append(self._start(item_slice.base + offset, argument, self._take_finished))
            self._take_finished()

    def outcome(self, argument: Any, result: Any, early: Columns | None = None) -> CallResult:
        # The result waits for earlier calls, and meanwhile a later one may change a dict that they share.
        return super().outcome(argument, dict(result) if isinstance(result, dict) else result, early)

    def end_item(self, item_slice: ItemSlice, seconds: float) -> None:
        """Do nothing, so that the next item's calls start before this one's have ended."""

    def finish(self, stop: int) -> None:
        self.link.send(Dispatched(self.stage_task.id))
        self.cut(stop)

    def catch_up(self) -> None:
        while self._started:
            self._take()

    def _start(
        self, position: int, argument: Any, meanwhile: Callable[[], None], batch: CallBatch | None = None
    ) -> _StartedCall:
        """Start a call once it may queue for a permit, and until then call `meanwhile` now and again."""
        if type(argument) is CachedCall:
            future: Future[Any] = Future()
            future.set_result((argument.outcome, 0.0))
        else:
            while not self._queue_limit.acquire(timeout=self.interval / 3):
                meanwhile()
            delimiter = batch.delimiter if batch else self.call.delimiter
            digest = self.call_cache.digest(position, argument)
            future = self._loop.start(self._call(position, argument, digest, delimiter))
        return _StartedCall(position, batch, future)

    def _take_finished(self) -> None:
        while self._started and (self._started[0].future.done() or len(self._started) > self._most_started):
            self._take()

    def _take(self) -> None:
        """Wait for the earliest call, and pass its result to the collector."""
        started = self._started.popleft()
        result, seconds = started.future.result()
        self.collector.took(seconds, started.position)
        reached = self._settle(started, result)
        if perf_counter() > self.due:
            self.collector.cut(reached)
            self.due = perf_counter() + self.interval

    def _settle(self, started: _StartedCall, result: CallResult | Cause) -> int:
        """Record a call's result, and return the position before which everything is recorded."""
        if isinstance(result, Cause):
            self.fail(started.position, result)
        else:
            self.collector.accept(started.position, started.position + self.step, result)
        return started.position + self.step

    async def _call(
        self, position: int, argument: Any, digest: bytes, delimiter: str | None
    ) -> tuple[CallResult | Cause, float]:
        ticket, grant = await self._permit(position)
        self._queue_limit.release()
        call = self.call.at(position, grant.slot, delimiter)
        current.set(call)
        if grant.wait:
            await asyncio.sleep(grant.wait)
        began, timeout = perf_counter(), self.stage_task.timeout
        try:
            async with self.link.guard.timeout(timeout) as timer:
                result = await (self._awaited(argument) if self._is_async else self._in_thread(argument))
                if timer.expired():
                    raise TimeoutError
            if isinstance(result, CallResult):
                result = self.call_cache.store(digest, position, result, call)
        except TimeoutError:
            result = timed_out(timeout or 0)
            if call.on_timeout:
                call.on_timeout()
        # An error that stops the job keeps its permit, so that no other call starts meanwhile.
        self.link.send(Release(ticket))
        return result, perf_counter() - began

    async def _permit(self, position: int) -> Reply:
        """Wait until the job's concurrency and rate allow another call."""
        loop, rate = self._loop.loop, self.stage.policy.rate
        granted: asyncio.Future[Reply] = loop.create_future()
        costs = (("calls", 1 / rate),) if rate else ()

        def grant(reply: Reply) -> None:
            loop.call_soon_threadsafe(granted.set_result, reply)

        self.link.request(PermitRequest("calls", self._limit, costs, (self.stage_task.id, position)), grant)
        return await granted

    async def _awaited(self, argument: Any) -> CallResult | Cause:
        try:
            result = self.function(argument)
            result = [pair async for pair in result] if inspect.isasyncgen(result) else await result
            return self.outcome(argument, result)
        except BaseException as error:
            self.end_failed_call(argument)
            return self.cause(error)

    async def _in_thread(self, argument: Any) -> CallResult | Cause:
        def call() -> CallResult | Cause:
            try:
                return self.outcome(argument, self.function(argument))
            except BaseException as error:
                self.end_failed_call(argument)
                return self.cause(error)
            finally:
                # This thread may have a working folder of its own, which no other thread can restore.
                self.link.guard.restore()

        run: Callable[..., CallResult | Cause] = contextvars.copy_context().run
        return await self._loop.loop.run_in_executor(self._loop.threads, run, call)


class ConcurrentBatchRunner(ConcurrentRunner, BatchRunner):
    """Runs a map task with many batches in flight."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._most_started = _MOST_FINISHED // self.batch_size + 4 * self._limit

    def call_batch(self, item_slice: ItemSlice, batch: CallBatch) -> None:
        self._started.append(self._start_batch(batch, self._take_finished))
        self._take_finished()

    def _start_batch(self, batch: CallBatch, meanwhile: Callable[[], None]) -> _StartedCall:
        return self._start(batch.start, self.cached(batch) or batch, meanwhile, batch)

    def _settle(self, started: _StartedCall, result: CallResult | Cause) -> int:
        assert started.batch
        halves = self.settle_batch(started.batch, result)
        self._started.extendleft(reversed([self._start_batch(it, lambda: None) for it in halves]))
        return started.batch.start if halves else started.batch.stop
