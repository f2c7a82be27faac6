"""This process's handle on a store's LMDB file: opening it, sizing its map, and explaining its errors."""

from __future__ import annotations

import errno
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import lmdb

from mrtree.errors import MrtreeError
from mrtree.store.limits import cause, damaged, soft_limit, unusable

_LARGE_MAP = 1 << 42  # address space only: the file grows as it is written
_SMALL_MAP = 16 << 20
_LOW_ON_SPACE = 64 << 20
_PID_WAIT_SECONDS = 30

# LMDB refuses a second handle on a file in one process, so a process must keep a table of its handles.
_handles: dict[tuple[int, int], Environment] = {}
_handles_lock = threading.Lock()


def _free_bytes(folder: str) -> int:
    found = os.statvfs(folder)
    return found.f_bavail * found.f_frsize


def _file_bytes(folder: str) -> int:
    try:
        return os.path.getsize(f"{folder}/data.mdb")
    except FileNotFoundError:
        return 0


def open_lmdb(folder: str, *, readonly: bool, **options: bool) -> Any:
    """Open the file with a map that it will never outgrow, or under `ulimit -v` with one that just fits."""
    if not os.path.exists(f"{folder}/lock.mdb") and _free_bytes(folder) < 1 << 18:
        raise MrtreeError(f"the disk that holds {folder} is full")  # LMDB would die of SIGBUS

    def with_map(size: int) -> Any:
        return lmdb.open(
            folder,
            size,
            readonly=readonly,
            create=False,
            mode=0o600,
            max_readers=2046,
            lib_version=0,
            **options,
        )

    if soft_limit(resource.RLIMIT_AS) is None:
        try:
            return with_map(_LARGE_MAP)
        except lmdb.MemoryError:  # a machine with a small address space
            pass
    return with_map(_fitting_map(_file_bytes(folder)))


def _fitting_map(used: int) -> int:
    return (used * 3 // 2 // _SMALL_MAP + 1) * _SMALL_MAP


class Environment:
    """An open LMDB file, shared by every `Database` on it in this process. Get one from `acquire`."""

    def __init__(
        self, folder: str, identity: tuple[int, int], readonly: bool, snapshot: bool, durable: bool
    ) -> None:
        self._folder, self._identity = folder, identity
        self._users = 0
        self._lock = threading.RLock()  # the map must not be resized under another thread's transaction
        self._cleanup = ExitStack()
        # LMDB registers each process under its id, and raises LockError if a process in another container
        # has the same number. A run waits for that one, which can only be a passing reader, to leave.
        deadline = time.monotonic() + _PID_WAIT_SECONDS
        while True:
            try:
                self.lmdb = open_lmdb(folder, readonly=readonly, sync=durable)
                return
            except lmdb.LockError:
                if snapshot:
                    break
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
        self._start_stand_in()
        self.lmdb = open_lmdb(folder, readonly=True, lock=False)

    @staticmethod
    def acquire(folder: str, *, readonly: bool, snapshot: bool, durable: bool) -> Environment:
        with _handles_lock, explained(folder, "open"):
            found = os.stat(folder)
            identity = found.st_dev, found.st_ino
            if identity not in _handles:
                _handles[identity] = Environment(folder, identity, readonly, snapshot, durable)
            _handles[identity]._users += 1
            return _handles[identity]

    def release(self) -> None:
        with _handles_lock:
            self._users -= 1
            if not self._users:
                del _handles[self._identity]
                self.lmdb.close()
                self._cleanup.close()

    def _begin(self, write: bool = False) -> Any:
        while True:
            try:
                return self.lmdb.begin(write=write, buffers=True)
            except lmdb.MapResizedError:  # the writer has outgrown this process's map
                self.lmdb.set_mapsize(_fitting_map(_file_bytes(self._folder)))

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """Yield a short read transaction."""
        with self._lock, self._begin() as transaction:
            yield transaction

    def snapshot(self) -> Any:
        """Begin a read transaction that the caller keeps. It sees no later commit."""
        with self._lock:
            return self._begin()

    def _start_stand_in(self) -> None:
        """Have a child register as a reader in this process's place, so that no page is reused under it."""
        import subprocess

        command = child_command(__name__, "stand_in", self._folder)
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._cleanup.enter_context(child)  # closes its stdin, and waits for it
        if not (child.stdout and child.stdout.read(1)):
            raise lmdb.LockError("no stand-in could register")

    def write(self, changes: dict[bytes, bytes | None]) -> None:
        """Apply puts and deletes (None) in one transaction."""
        with self._lock:
            while True:
                try:
                    with self._begin(write=True) as transaction:
                        for key, value in changes.items():
                            if value is None:
                                transaction.delete(key)
                            else:
                                transaction.put(key, value)
                    return
                except lmdb.MapFullError:
                    self.lmdb.set_mapsize(_fitting_map(self.lmdb.info()["map_size"]))


def child_command(module: str, function: str, *arguments: str) -> list[str]:
    """Return the command that calls one of mrtree's functions in a new Python process."""
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; from {module} import {function} as f; f(*sys.argv[1:])"
    )
    return [sys.executable, "-I", "-c", program, *arguments]


def open_registered(folder: str, *, readonly: bool) -> tuple[Any, Any]:
    """Open the file and begin reading, forking until the process id is free. Only for a child of our own."""
    while True:
        with suppress(lmdb.LockError):
            environment = open_lmdb(folder, readonly=readonly)
            return environment, environment.begin(buffers=True)
        if pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            os._exit(code if code >= 0 else 128 - code)


def stand_in(folder: str) -> None:
    """Hold a read transaction until stdin is closed. Runs in the child that `Environment` starts."""
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, transaction = open_registered(folder, readonly=True)
    with transaction:
        os.write(1, b"!")
        sys.stdin.read()


@contextmanager
def explained(folder: str, verb: str, writing_bytes: int = 0) -> Iterator[None]:
    """Turn LMDB's and the system's errors into messages that name the cause."""
    try:
        yield
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.VersionMismatchError):
        raise damaged(folder, "LMDB cannot read it") from None
    except lmdb.Error as error:
        why = _cause(folder, error, writing_bytes)
        raise MrtreeError(f"cannot {verb} the store in {folder}: {why}") from None
    except OSError as error:
        raise unusable(folder, verb, error) from None


def _cause(folder: str, error: Exception, writing_bytes: int) -> str:
    if isinstance(error, lmdb.LockError):
        return "a process in another container is reading it under the same process id. Try again"
    # py-lmdb keeps only the text of most errno values.
    number = next((it for it in errno.errorcode if str(error).endswith(os.strerror(it))), None)
    if number == errno.EIO and writing_bytes:  # how LMDB reports a write that was cut short
        largest = soft_limit(resource.RLIMIT_FSIZE)
        if largest is not None and _file_bytes(folder) + writing_bytes + _SMALL_MAP > largest:
            number = errno.EFBIG
        elif _free_bytes(folder) < writing_bytes + _LOW_ON_SPACE:
            number = errno.ENOSPC
        else:
            return f"{error} (is a disk quota used up?)"
    return cause(number) or str(error)
