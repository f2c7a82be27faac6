"""One map in progress: it cuts its items into tasks, and passes their results to the caller.

A leaf is added to the scheduler only when a worker is free, and holds as many items as take a few
milliseconds, going by the calls so far. So quick calls travel in bulk, and slow ones one by one. The
scheduler decides on retries and blame. Unless they say otherwise, methods run in the dispatcher's thread.
"""

from __future__ import annotations

import copy
import math
import pickle
import reprlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree.blocks import portable
from mrtree.errors import MrtreeError, UsageError
from mrtree.plan.events import Failure
from mrtree.plan.positions import ITEM
from mrtree.plan.scheduler import Scheduler
from mrtree.plan.shards import FailureRecorded, NoCache, ShardStatus
from mrtree.plan.stage import Policy
from mrtree.plan.tasks import Checkpoint, Death, Map, TaskFailure
from mrtree.plan.tree import Leaf
from mrtree.worker.initializer import ItemPickler
from mrtree.worker.messages import Died, Done
from mrtree.worker.wire import CallTask, Definition, Parcel, Returned

if TYPE_CHECKING:
    from mrtree.pool.progress import MapProgress
    from mrtree.pool.saved_calls import SavedCalls

_SHORT_TASK, _LONG_TASK = 0.02, 0.2  # seconds
_OVERRUN = 2.5  # a task that takes so many times longer than planned ends early
_QUICK_CALL = 2e-6  # seconds
_QUICK_MAP = 0.002  # seconds. A map with less work than this goes out in one task for each worker
_TASK_BYTES = 2 << 20
_LAZY_TASK = 1024  # the most items in one task of an `imap`
_WINDOW_BYTES = 64 << 20
_WINDOW_ITEMS = 64  # for each worker, where items are small


class ItemResults(NamedTuple):
    """The results of some items, in no particular place among the others."""

    indices: Sequence[int]
    values: list[Any]
    failure: Failure | None = None  # if so, there is one item, and its value is None
    exception: bytes = b""


class Ending(NamedTuple):
    """The last thing that a map sends its caller."""

    error: BaseException | None


@dataclass
class Pace:
    """What a function's latest tasks measured, for each item. Its next map may start from this."""

    seconds: float | None = None
    size: float = 1.0  # bytes, there and back
    _calls: float = 0.0  # that `seconds` is the mean of. Older ones count for less

    def add(self, seconds: float, calls: int) -> None:
        earlier, self._calls = self._calls / 2, self._calls / 2 + calls
        self.seconds = max((earlier * (self.seconds or 0) + seconds) / self._calls, 1e-9)


class _LeafItems(NamedTuple):
    first: int  # the scheduler's number for its first item
    indices: Sequence[int]
    items: Sequence[Any]
    keys: Sequence[bytes]  # in the store, if the map has a name


def snapshot(item: Any) -> Any:
    """Return a copy of an item that is a container or an array, since a generator may fill it again."""
    if type(item) is tuple:
        return tuple(map(snapshot, item))
    is_array = type(item) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return copy.copy(item) if is_array or isinstance(item, list | dict | set | bytearray | deque) else item


class ItemReader:
    """Reads an iterable in a thread of its own, at most a window ahead of the results that were taken."""

    def __init__(self, items: Iterator[Any], wake: Callable[[], None]) -> None:
        self.waiting: deque[Any] = deque()
        self.window: float = 2
        self.taken = 0  # results that the caller has had
        self.wanted = True  # whether a worker is waiting for an item
        self.ended = self.stopped = False
        self.error: BaseException | None = None
        self.has_room = threading.Event()
        threading.Thread(target=self._read, args=(items, wake), name="mrtree-reader", daemon=True).start()

    def _read(self, items: Iterator[Any], wake: Callable[[], None]) -> None:
        try:
            for read, item in enumerate(items, 1):
                self.waiting.append(item)
                if self.wanted:
                    self.wanted = False
                    wake()
                while read - self.taken >= self.window and not self.stopped:
                    self.has_room.wait()
                    self.has_room.clear()
                if self.stopped:
                    return
        except BaseException as error:
            self.error = error
        self.ended = True
        wake()

    def take(self, most: int) -> list[Any]:
        self.wanted = True
        return [self.waiting.popleft() for _ in range(min(most, len(self.waiting)))]

    def stop(self) -> None:
        self.stopped = True
        self.has_room.set()


class RunningMap:
    """`items` is a sequence, or a `ItemReader` of an iterable that may be endless."""

    def __init__(
        self, id: int, definition: Definition, policy: Policy, chunksize: int | None, resources: ExitStack
    ) -> None:
        self.id, self._definition, self.policy, self._chunksize = id, definition, policy, chunksize
        self._resources = resources  # closed when it ends
        self.items: Sequence[Any] | ItemReader = ()
        self.shared: str | None = None
        self.saved: SavedCalls | None = None
        self.progress: MapProgress | None = None
        self.module_paths: Iterable[str] = ()
        # The caller's end
        self.outbox: SimpleQueue[ItemResults | Ending] = SimpleQueue()
        self.ended = threading.Event()
        self.discards = False  # nobody will read the results
        self.reads_all = False  # there is no window, since the caller is waiting for the end
        self.kills = False  # whether its running calls are killed when it ends
        self._cancelled: BaseException | None = None
        # The dispatcher's end
        self._scheduler = Scheduler(NoCache(), policy, keyed=False, keeps_tree=False)
        self._leaves: dict[int, _LeafItems] = {}
        self._running: dict[int, tuple[Map, int]] = {}  # with the size of its items
        self._exceptions: dict[int, bytes] = {}  # by position, of the latest try
        self._read = self._finished = self._slots = 0
        self.pace = Pace()
        self._next_start = 0.0  # under a rate limit
        self._look_ahead = 1  # items to look up at once, which grows while they are found stored
        self._has_more = False  # whether to come back at once, since only stored results were found

    @property
    def has_ended(self) -> bool:
        return self.ended.is_set()

    @property
    def wake_at(self) -> float | None:
        if self._has_more:
            return time.monotonic()
        if len(self._running) >= (self.policy.concurrency or math.inf):
            return None
        return self._next_start if self._next_start > time.monotonic() else self._scheduler.wake_at

    def cancel(self, error: BaseException, kills: bool) -> None:
        """Ask the dispatcher to end this map. Any thread may call this."""
        self.kills, self._cancelled = kills, error

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Let an error end this map, and not the others of its pool."""
        try:
            yield
        except Exception as error:
            self.kills = True
            self.end(error)

    def begin(self, workers: int) -> None:
        self._set_window(workers)
        if self.progress:
            self.progress.begin(workers)

    def next_task(self, id: int, workers: int) -> CallTask | None:
        now, policy, self._has_more = time.monotonic(), self.policy, False
        if self.has_ended or self._cancelled or now < self._next_start:
            return None
        if len(self._running) >= (policy.concurrency or math.inf):
            return None
        self._set_window(workers)
        size = self._task_size()
        if not (task := self._scheduler.take(now, 1, most=size)):
            self._add_leaf(max(size, self._look_ahead))
            task = self._scheduler.take(now, 1, most=size)
        if not isinstance(task, Map):
            return None
        leaf = self._leaves[task.shard]
        try:
            body, buffers, _ = portable.dumps_data(
                leaf.items[_within(leaf, task.start, task.stop)], copier=ItemPickler
            )
        except Exception as error:
            raise _unpicklable(error) from error
        items = Parcel(body, buffers)
        self._running[id] = task, items.size
        if policy.rate:
            self._next_start = now + 1 / policy.rate
        is_first_try = not (task.again or task.alone)
        quick = is_first_try and not policy.timeout and (self.pace.seconds or math.inf) < _QUICK_CALL
        beside_others = bool(policy.concurrency) and not task.alone
        return CallTask(
            id,
            self.id,
            self._definition,
            items,
            policy.timeout,
            beside_others,
            self.shared,
            task.alone,
            task.clean,
            _OVERRUN * self._task_seconds(),
            quick,
        )

    def _task_seconds(self) -> float:
        """Return how long a task should take. Long ones save messages, while much work is left."""
        if isinstance(self.items, ItemReader):
            return _SHORT_TASK
        left = (len(self.items) - self._finished) * (self.pace.seconds or 0) / self._slots
        return min(max(left / 20, _SHORT_TASK), _LONG_TASK)

    def _task_size(self) -> int:
        if self.policy.concurrency or self.policy.rate:
            return 1
        if self._chunksize or self.pace.seconds is None:
            return self._chunksize or 1
        if isinstance(self.items, ItemReader):  # a slow call holds back the results of the others in its task
            share = min(self._finished // 16, _LAZY_TASK)
        else:
            parts = 1 if len(self.items) * self.pace.seconds < _QUICK_MAP else 4
            share = -(-len(self.items) // (parts * self._slots))
        return max(1, int(min(share, self._task_seconds() / self.pace.seconds, _TASK_BYTES / self.pace.size)))

    def _set_window(self, workers: int) -> None:
        self._slots = slots = self.policy.concurrency or max(workers, 1)
        if isinstance(reader := self.items, ItemReader):
            size = self._task_size()
            window: float = 2 * slots * size
            if self._finished:
                window = max(
                    window, min(_WINDOW_BYTES / self.pace.size, slots * max(_WINDOW_ITEMS, 4 * size))
                )
            if self.reads_all or self.discards:
                reader.taken = self._finished
            if window != reader.window or self.reads_all or self.discards:
                reader.window = window
                reader.has_room.set()

    def _add_leaf(self, size: int) -> None:
        """Add the next items to the scheduler, apart from those whose results are stored."""
        source = self.items
        items = (
            source.take(size) if isinstance(source, ItemReader) else source[self._read : self._read + size]
        )
        indices: Sequence[int] = range(self._read, self._read + len(items))
        self._read += len(items)
        keys: Sequence[bytes] = ()
        if self.saved and items:
            try:
                keys = self.saved.keys(items)
            except Exception as error:
                raise _unpicklable(error) from error
            found = self.saved.look_up(keys)
            if found:
                self._deliver(ItemResults([indices[at] for at in found], list(found.values())), reused=True)
                rest = [at for at in range(len(items)) if at not in found]
                indices, keys = [indices[at] for at in rest], [keys[at] for at in rest]
                items = [items[at] for at in rest]
                self._has_more = not rest
            self._look_ahead = min(2 * self._look_ahead, _LAZY_TASK) if found else 1
        if items:
            first = self._scheduler.items
            self._leaves[self._scheduler.add_leaf(Leaf(len(items))).number] = _LeafItems(
                first, indices, items, keys
            )

    def task_ended(self, message: Done | Died) -> None:
        if self.has_ended:
            return
        (task, size), now = self._running.pop(message.id), time.monotonic()
        self._exceptions.pop(task.start, None)  # of an earlier try
        if isinstance(message, Died):
            death = message.death
            calls = tuple(task.start + at * ITEM for at in death.calls)
            self._scheduler.died(task.id, Death(death.cause, calls, timed_out=death.timed_out), now)
        elif isinstance(message.value, MrtreeError):
            raise message.value
        else:
            returned: Returned = message.value
            self.pace.add(message.seconds, returned.calls)
            sent = (task.stop - task.start) // ITEM
            self.pace.size = size / sent + returned.values.size / returned.calls
            self._report(task, returned, now)
            self._scheduler.ended(task.id, message.seconds)
        changes = self._scheduler.changes()
        for change in changes:
            if isinstance(change, FailureRecorded):
                self._fail(self._leaves[change.shard.number], change.failure)
        for change in changes:
            if isinstance(change, ShardStatus) and change.has_ended:
                self._leaves.pop(change.number, None)

    def _report(self, task: Map, returned: Returned, now: float) -> None:
        """Tell the scheduler of each run of calls that succeeded, and of each call that failed, in order."""
        leaf, values, done = self._leaves[task.shard], returned.values.unpack(), 0
        for at in *sorted(returned.failed), returned.calls:
            start, stop = task.start + done * ITEM, task.start + at * ITEM
            if start < stop:
                self._scheduler.mapped(task.id, Checkpoint(start, stop, calls=at - done))
                part, some = _within(leaf, start, stop), values[done:at] if returned.failed else values
                if self.saved:
                    self.saved.save(leaf.keys[part], some)
                    some = list(map(pickle.loads, some))
                self._deliver(ItemResults(leaf.indices[part], some))
            if failed := returned.failed.get(at):
                self._exceptions[stop] = failed.exception
                self._scheduler.failed(task.id, TaskFailure(stop, stop + ITEM, failed.cause), now)
            done = at + 1

    def _fail(self, leaf: _LeafItems, failure: TaskFailure) -> None:
        at, cause = failure.start // ITEM - leaf.first, failure.cause
        name = f"item {leaf.indices[at]}: {reprlib.repr(leaf.items[at])}"
        exception = self._exceptions.pop(failure.start, b"")
        named = Failure("/", name, None, cause.error, traceback=cause.detail)
        self._deliver(ItemResults([leaf.indices[at]], [None], named, exception))

    def _deliver(self, batch: ItemResults, reused: bool = False) -> None:
        self._finished += len(batch.values)
        if self.progress:
            self.progress.add(len(batch.values), reused, batch.failure)
        if not self.discards:
            self.outbox.put(batch)

    def settle(self, ticks: bool) -> None:
        """End the map if it is finished or cancelled. If `ticks`, show its progress and save its results."""
        source = self.items
        if isinstance(source, ItemReader):
            is_whole, error = source.ended, source.error
            total = self._read + len(source.waiting)
        else:
            is_whole, error, total = True, None, len(source)
        if self.progress and not self.has_ended:
            self.progress.set_total(total, is_whole)
        if self._cancelled or (is_whole and self._finished == total):
            self.end(self._cancelled or error)
        elif ticks and self.progress and not self.has_ended:
            self.progress.tick()

    def end(self, error: BaseException | None) -> None:
        if self.has_ended:
            return
        if isinstance(self.items, ItemReader):
            self.items.stop()
        try:
            with self._resources:
                if self.progress:
                    self.progress.end(error)
        except Exception as second:
            error = error or second
        self._leaves.clear()
        self.ended.set()
        self.outbox.put(Ending(error))


def _within(leaf: _LeafItems, start: int, stop: int) -> slice:
    return slice(start // ITEM - leaf.first, stop // ITEM - leaf.first)


def _unpicklable(error: Exception) -> UsageError:
    return UsageError(f"an item cannot be pickled: {error}")
