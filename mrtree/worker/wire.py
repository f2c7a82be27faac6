"""The socket between a worker and its supervisor, and the messages that an engine itself sends.

A message is a header, a pickle, and the pickle's large buffers. Those are sent from where they lie and
received where they will stay, so an array is copied only by the socket. The supervisor's end never blocks:
a worker that is stopped half way through a message must not stop the supervisor too.
"""

from __future__ import annotations

import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from mrtree.frozen import frozen
from mrtree.plan.tasks import Cause
from mrtree.store.addresses import BLOCK
from mrtree.worker.messages import Put, Reply, WorkerConfig

STATUS = struct.Struct("<q")  # what the fork server says of a worker: its process id, then its exit code
CLOCK = 7  # the cursor's slot for the supervisor's clock, in nanoseconds
LARGE = 64 << 10  # bytes. A buffer of this size is not copied into a pickle

_HEADER = struct.Struct("<?IQ")  # whether it is a Reply, the number of buffers, and the pickle's size
_READ = 256 << 10
_MOST_UNSENT = 1 << 20
_MOST_AT_ONCE = 8 << 20


class Start(NamedTuple):
    """The first message to a worker. It answers `Ready`."""

    job: str = ""  # the JOB of the command line, whose imports it may make early
    argv: Sequence[str] = ()
    # The rest is for the workers of a `mrtree.Pool`.
    in_pool: bool = False
    folder: str = ""
    path: Sequence[str] = ()
    initializer: bytes = b""
    most_tasks: int | None = None  # after so many, it is replaced
    authkey: bytes = b""  # what the caller's `multiprocessing` managers expect


class Begin(NamedTuple):
    """Tells a worker to load the job of a run. It answers `Ready`."""

    config: WorkerConfig
    slot: int
    scratch: str


class End(NamedTuple):
    """Tells a worker that the run is over. It closes the run's files, and answers `Ready`."""


class Forget(NamedTuple):
    """Tells a worker that no more `CallTask`s will use a function."""

    function: int


class Stop(NamedTuple):
    """Tells a worker to exit in good order."""


class Parcel(NamedTuple):
    """Pickled user objects, with their large buffers kept apart. Only the receiver unpickles them."""

    body: Any
    buffers: Sequence[Any] = ()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Parcel, (pickle.PickleBuffer(self.body), list(map(pickle.PickleBuffer, self.buffers)))

    @property
    def size(self) -> int:
        return sum(memoryview(part).nbytes for part in (self.body, *self.buffers))

    def unpack(self) -> Any:
        return pickle.loads(self.body, buffers=self.buffers)


class Definition(NamedTuple):
    """The function of a library `map`, as a worker needs it."""

    payload: bytes  # a pickle of the function, its `setup`, and whether to unpack each item
    folder: str
    path: Sequence[str]
    apart: bool  # whether to pickle each result by itself, for the store


@frozen
class CallTask:
    """Asks a worker to call a function with each of some items. It belongs to no run."""

    id: int
    function: int
    definition: Definition | None  # None if the worker has it
    items: Parcel
    timeout: float | None = None
    concurrency: bool = False  # whether its one call runs beside others
    shared: str | None = None  # the file that holds what `shared` made
    alone: bool = False  # no other task may share its worker
    clean: bool = False  # and no other task may have used that worker
    seconds: float = 0.05  # after so long it ends early, so that its other items can be shared out
    quick: bool = False  # whether its calls are too quick to be worth showing on the cursor one by one


class FailedCall(NamedTuple):
    cause: Cause
    exception: bytes = b""  # its pickle, if it has one


class Returned(NamedTuple):
    """The results of a task's first `calls` calls, with None for each call in `failed`."""

    calls: int
    values: Parcel
    failed: dict[int, FailedCall]


def _frame(message: Any) -> list[Any]:
    buffers: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes >= LARGE:
            buffers.append(view)
        return view.nbytes < LARGE

    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=is_small)
    sizes = struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
    return [b"".join((_HEADER.pack(type(message) is Reply, len(buffers), len(body)), sizes, body)), *buffers]


class WorkerEnd:
    """A worker's end of the socket. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        self._unsent = bytearray()

    def send(self, message: Any) -> None:
        """Send a message. A block waits for the next other message, since it is of no use before that."""
        head, *buffers = _frame(message)
        can_wait = isinstance(message, Put) and message.address.startswith(BLOCK) and not buffers
        with self._sending:
            self._unsent += head
            if not can_wait or len(self._unsent) > _MOST_UNSENT:
                unsent, self._unsent = self._unsent, bytearray()
                for part in unsent, *buffers:
                    self._socket.sendall(part)

    def __iter__(self) -> Iterator[tuple[bool, Callable[[], Any]]]:
        """Yield whether each message is a `Reply`, and a function that unpickles it.

        A task may name classes of the job, so it must not be unpickled before the job is loaded.
        """
        with self._socket.makefile("rb") as file:
            while len(head := file.read(_HEADER.size)) == _HEADER.size:
                is_reply, count, size = _HEADER.unpack(head)
                buffers = [bytearray(it) for it in struct.unpack(f"<{count}Q", file.read(8 * count))]
                body = file.read(size)
                for buffer in buffers:
                    file.readinto(buffer)
                yield is_reply, partial(pickle.loads, body, buffers=buffers)
                del body, buffers


class SupervisorEnd:
    """The supervisor's end of the socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ended = False
        self._inbox = bytearray()
        self._outbox: deque[memoryview] = deque()
        self._arriving: Callable[[], Any] | None = None  # unpickles a message once its buffers are full
        self._unfilled: deque[memoryview] = deque()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Any) -> None:
        self._outbox += map(memoryview, _frame(message))
        self.flush()

    def flush(self) -> None:
        try:
            while self._outbox:
                self._outbox[0] = self._outbox[0][self.socket.send(self._outbox[0]) :]
                if not self._outbox[0]:
                    self._outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:  # the worker is dead, which will be seen soon
            self._outbox.clear()

    def receive(self) -> list[Any]:
        """Return the messages that have arrived whole."""
        messages: list[Any] = []
        taken = 0
        while (taken < _MOST_AT_ONCE or not messages) and not self.ended:
            try:
                if self._unfilled:
                    self._filled(size := self.socket.recv_into(self._unfilled[0]))
                else:
                    self._inbox += (data := self.socket.recv(_READ))
                    size = len(data)
            except BlockingIOError:
                break
            except OSError:
                size = 0
            taken += size
            self.ended = not size
            messages += self._parse()
        return messages

    def _filled(self, size: int) -> None:
        self._unfilled[0] = self._unfilled[0][size:]
        if not self._unfilled[0]:
            self._unfilled.popleft()

    def _parse(self) -> list[Any]:
        messages, start = [], 0
        with memoryview(self._inbox) as view:
            while True:
                while self._unfilled and start < len(view):
                    size = min(len(self._unfilled[0]), len(view) - start)
                    self._unfilled[0][:size] = view[start : start + size]
                    self._filled(size)
                    start += size
                if self._arriving and not self._unfilled:
                    messages.append(self._arriving())
                    self._arriving = None
                if len(view) - start < _HEADER.size:
                    break
                _, count, size = _HEADER.unpack_from(view, start)
                body = start + _HEADER.size + 8 * count
                if body + size > len(view):
                    break
                if count:
                    buffers = [
                        bytearray(it) for it in struct.unpack_from(f"<{count}Q", view, body - 8 * count)
                    ]
                    self._unfilled += map(memoryview, buffers)
                    self._arriving = partial(pickle.loads, bytes(view[body : body + size]), buffers=buffers)
                else:
                    messages.append(pickle.loads(view[body : body + size]))
                start = body + size
        del self._inbox[:start]
        return messages
