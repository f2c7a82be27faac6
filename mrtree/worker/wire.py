"""Messages on a socket: a length, then a pickle.

The supervisor's end never blocks. A worker that is stopped half way through a message must not stop it too.
"""

from __future__ import annotations

import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from mrtree.store.addresses import BLOCK
from mrtree.worker.messages import Put

_LENGTH = struct.Struct("<Q")
_READ = 1 << 20
_MOST_AT_ONCE = 8 << 20


def _frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class WorkerEnd:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        self._unsent = bytearray()

    def send(self, message: Any) -> None:
        """A block is of no use before the message that names it, so blocks wake the supervisor in bulk."""
        frame = _frame(message)
        can_wait = isinstance(message, Put) and message.address.startswith(BLOCK)
        with self._sending:
            self._unsent += frame
            if not can_wait or len(self._unsent) > _READ:
                unsent, self._unsent = self._unsent, bytearray()
                self._socket.sendall(unsent)

    def __iter__(self) -> Iterator[Any]:
        with self._socket.makefile("rb") as file:
            while len(head := file.read(_LENGTH.size)) == _LENGTH.size:
                yield pickle.loads(file.read(*_LENGTH.unpack(head)))


class SupervisorEnd:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ended = False
        self._inbox = bytearray()
        self._outbox: deque[memoryview] = deque()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Any) -> None:
        self._outbox.append(memoryview(_frame(message)))
        self.flush()

    def flush(self) -> None:
        try:
            while self._outbox:
                self._outbox[0] = self._outbox[0][self.socket.send(self._outbox[0]) :]
                if not self._outbox[0]:
                    self._outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:  # its death will be seen soon enough
            self._outbox.clear()

    def receive(self) -> list[Any]:
        inbox, taken = self._inbox, 0
        try:
            while taken < _MOST_AT_ONCE and not self.ended:
                inbox += (data := self.socket.recv(_READ))
                taken += len(data)
                self.ended = not data
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        messages, start = [], 0
        with memoryview(inbox) as view:
            while len(view) - start >= _LENGTH.size:
                stop = start + _LENGTH.size + _LENGTH.unpack_from(view, start)[0]
                if stop > len(view):
                    break
                messages.append(pickle.loads(view[start + _LENGTH.size : stop]))
                start = stop
        del inbox[:start]
        return messages
