"""A worker's way to the coordinator and the store, and the cursor that shows what it is doing."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from mrtree.errors import DamagedStore
from mrtree.store import addresses, packs
from mrtree.worker.guard import Guard
from mrtree.worker.messages import Ask, Fetch, Location, Message, Put, Reply

# The cursor is a few integers in memory that the worker's supervisor can read, even after its death.
TASK, PHASE, BASE, OFFSET, DEADLINE, WIDTH = range(6)  # the position is BASE + OFFSET
IDLE, CALLING, READING, SETTING_UP = range(4)
NO_TASK = -1
_NUMBERS = 64
CURSOR_BYTES = 512
_PRINTS_KEPT = 64 << 10


class Cursor:
    """Shared memory that shows which call a worker is in, so that its death can be blamed on that call.

    DEADLINE, by `time.monotonic_ns`, is for calls that run side by side: that of the first to time out.
    WIDTH is the size of a batch, which tells it from its first half at the same position.
    """

    def __init__(self, memory: Any = None) -> None:
        view = memoryview(bytearray(CURSOR_BYTES) if memory is None else memory)
        self.slots, self._text = view[:_NUMBERS].cast("q"), view[_NUMBERS:]

    @property
    def position(self) -> int:
        return self.slots[BASE] + self.slots[OFFSET]

    @property
    def key(self) -> str | None:
        """The key that a merge is on."""
        return bytes(self._text).rstrip(b"\0").decode(errors="replace") or None

    def show_key(self, key: str) -> None:
        self._text[:] = key.encode(errors="replace")[: len(self._text)].ljust(len(self._text), b"\0")


class Link:
    """A worker's end of the conversation. It is safe to use from any thread, if `send` is.

    `look_up` reads the store, where a worker may."""

    def __init__(
        self,
        send: Callable[[Message], None],
        cursor: Cursor,
        look_up: Callable[[Sequence[bytes]], list[bytes | None]] | None = None,
        take_prints: Callable[[], bytes] = bytes,
        complete: bool = False,  # whether `look_up` sees what is not committed, too
    ) -> None:
        self.send, self.cursor, self.take_prints, self._look_up = send, cursor, take_prints, look_up
        self._complete = complete
        self.guard = Guard()  # an engine replaces it with its own
        self._tickets = count()
        self._store = ""
        self._packs: packs.PackWriter | None = None
        self._waiting: dict[int, Callable[[Reply], None]] = {}

    def request(self, question: Any, then: Callable[[Reply], None]) -> None:
        self._waiting[ticket := next(self._tickets)] = then
        self.send(Ask(ticket, question))

    def ask(self, question: Any) -> Reply:
        replies, answered = [], threading.Lock()
        answered.acquire()

        def take(reply: Reply) -> None:
            replies.append(reply)
            answered.release()

        self.request(question, take)
        answered.acquire()
        return replies[0]

    def answer(self, reply: Reply) -> None:
        self._waiting.pop(reply.ticket)(reply)

    def use_packs(self, store: str) -> None:
        """Write large blocks to pack files in this store, and read them there, not by way of messages."""
        self._store, self._packs = store, packs.PackWriter(store)

    def close_packs(self) -> None:
        if self._packs:
            self._packs.close()

    def committed(self, wanted: Sequence[bytes]) -> list[bytes | None]:
        """Return entries of the store. This may miss what was written in the last moments."""
        return self._look_up(wanted) if self._look_up else self.ask(Fetch(wanted)).value

    def fetch(self, address: bytes) -> bytes | None:
        """Return an entry of the store, committed or not."""
        found: Any = self._look_up([address])[0] if self._look_up else None
        if found is None and not self._complete:
            found = self.ask(Fetch([address], located=bool(self._packs))).value[0]
        data: bytes | None = packs.read(self._store, found.location) if type(found) is Location else found
        return data

    # `blocks.codec.Blocks`

    def get(self, id: bytes) -> bytes:
        if (data := self.fetch(addresses.BLOCK + id)) is None:
            raise DamagedStore("the store is damaged: a block is missing. Start over with --fresh")
        return data

    def put(self, data: bytes, holds: Sequence[bytes] = ()) -> bytes:
        id, needs = addresses.block_id(data), [addresses.BLOCK + held for held in holds]
        self.store(Put(addresses.BLOCK + id, data, needs))
        return id

    def store(self, entry: Put, *, temporary: bool = False) -> None:
        """Store an entry. A large or `temporary` one goes to a pack, as the database file never shrinks."""
        if self._packs and (temporary or len(entry.data) >= packs.LARGE):
            entry = entry._replace(data=self._packs.append(entry.data), located=True)
        self.send(entry)

    def put_once(self, data: bytes) -> bytes:
        """Like `put`, for a block that the store is likely to have from an earlier run."""
        id = addresses.block_id(data)
        return id if self._look_up and self._look_up([addresses.BLOCK + id])[0] else self.put(data)


def take_prints(fd: int) -> bytes:
    """Return what is in the file of prints, without its middle if that is much, and empty it."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    if not (size := os.fstat(fd).st_size):
        return b""
    half = _PRINTS_KEPT // 2
    text = (
        os.pread(fd, size, 0)
        if size <= 2 * half
        else os.pread(fd, half, 0) + b"\n...\n" + os.pread(fd, half, size - half)
    )
    os.ftruncate(fd, 0)
    return text
