"""A store's two locks. Both are `flock`s, which end with their holder and work between containers.

The run lock lets one coordinator have a job. The read lock keeps garbage collection away from readers.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mrtree.errors import AlreadyRunning

LOCK_FILE = "mrtree.lock"
_RUN_LOCK_WAIT = 0.3  # seconds; `is_held` takes the lock for an instant


def _take_exclusive(fd: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)


def _release(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if a forked child has the descriptor too
    os.close(fd)


class RunLock:
    """The right to write a job's store. Raises `AlreadyRunning` if another process has it."""

    def __init__(self, folder: str) -> None:
        while True:
            os.makedirs(folder, 0o700, exist_ok=True)
            self._fd = os.open(f"{folder}/{LOCK_FILE}", os.O_RDWR | os.O_CREAT, 0o600)
            if not _take_exclusive(self._fd, _RUN_LOCK_WAIT):
                holder, id = os.read(self._fd, 500).decode(errors="replace"), os.path.basename(folder)
                self.release()
                raise AlreadyRunning(
                    f"{id} is already running{holder and f' ({holder})'}. Watch it: mrtree status {id}"
                )
            if os.fstat(self._fd).st_nlink:
                break
            self.release()  # the job was removed meanwhile
        with suppress(OSError):  # a full disk must not stop `rm`
            os.ftruncate(self._fd, 0)
            os.write(self._fd, f"pid {os.getpid()}, since {time.strftime('%Y-%m-%d %H:%M:%S')}".encode())

    def release(self) -> None:
        _release(self._fd)


def is_held(folder: str) -> bool:
    """Return whether some process has the job's run lock."""
    try:
        with open(f"{folder}/{LOCK_FILE}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class ReadLock:
    """A shared lock under which nothing is collected. It is on the folder itself, so it writes nothing."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_SH)
        except BaseException:
            os.close(self._fd)
            raise

    def release(self) -> None:
        _release(self._fd)


@contextmanager
def without_readers(folder: str, seconds: float) -> Iterator[bool]:
    """Wait up to `seconds` for the readers to leave, and yield whether they did. If so, new ones wait."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        yield _take_exclusive(fd, seconds)
    finally:
        _release(fd)
