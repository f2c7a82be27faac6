"""Opening a job's store, after checking that it is safe to read and of a format that this release knows.

LMDB trusts its file: reading a truncated one ends in SIGBUS, which no `except` catches. So a child process
first reads the whole file, unless it is exactly as the last coordinator left it.
"""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mrtree.errors import DamagedStore, MrtreeError
from mrtree.store import packs
from mrtree.store.database import FORMAT, Database
from mrtree.store.environment import child_command, explained, open_registered
from mrtree.store.limits import damaged, refuse_network_file_system
from mrtree.store.lock import LOCK_FILE, RunLock, is_held

__all__ = ["FORMAT", "MARKER", "open_to_read", "open_to_write", "remove"]

MARKER = LOCK_FILE  # a folder that has this file is a job's store
_FORMAT_KEY = b"#format"
_CLOSED = "closed"  # holds the size and times of data.mdb when it was last closed in good order
_DAMAGE_FOUND = 3  # the exit code of `verify`
_CRASHES = (signal.SIGILL, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)


def open_to_read(folder: str) -> Database:
    """Return a snapshot of a store. Until it is closed, no run changes or collects what it sees."""
    if not is_held(folder):
        try:
            _check(folder, to_write=False)
        except DamagedStore:
            if not is_held(folder):  # otherwise a run began meanwhile, and has made its own check
                raise
    # The process has one handle on the file, which a run in another thread may need for writing.
    return _checked(Database(folder, snapshot=True, readonly=not os.access(folder, os.W_OK)))


@contextmanager
def open_to_write(folder: str, *, fresh: bool = False, durable: bool = True) -> Iterator[Database]:
    """Lock a store for writing, and create it if need be.

    With `fresh`, a damaged store is replaced. Without `durable`, nothing is synced to disk: that is for a
    store that is removed when its run ends.
    """
    with explained(folder, "create"):
        os.makedirs(state_folder := os.path.dirname(folder), 0o700, exist_ok=True)
        if durable:
            refuse_network_file_system(folder if os.path.isdir(folder) else state_folder)
        if os.path.isdir(folder) and (names := os.listdir(folder)) and MARKER not in names:
            raise MrtreeError(
                f"{folder} exists and is not a job's store; choose another --name or --state-dir"
            )
        lock = RunLock(folder)
    try:
        try:
            _check(folder, to_write=True, checksums=fresh)
            database = _checked(Database(folder, durable=durable))
        except DamagedStore:
            if not fresh:
                raise
            _remove_data(folder)
            database = _checked(Database(folder, durable=durable))
        sound = True
        try:
            _mark_temporary(folder, not durable)
            database.release_dead_readers()
            database.put(_FORMAT_KEY, b"%d" % FORMAT)
            yield database
        except DamagedStore:
            sound = False
            raise
        finally:
            database.close()
            with suppress(OSError), open(f"{folder}/{_CLOSED}", "w") as file:
                file.write(_file_state(folder) if sound and database.commits else "")
    finally:
        lock.release()


def remove(folder: str) -> None:
    """Delete a store, unless its job is running."""
    lock = RunLock(folder)
    try:
        _remove_data(folder)
        shutil.rmtree(folder)
    finally:
        lock.release()


def _remove_data(folder: str) -> None:
    for name in _CLOSED, "data.mdb", "lock.mdb":
        with suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")
    shutil.rmtree(f"{folder}/{packs.FOLDER}", ignore_errors=True)


def _mark_temporary(folder: str, temporary: bool) -> None:
    with suppress(OSError):
        if temporary:
            os.close(os.open(f"{folder}/{packs.TEMPORARY}", os.O_WRONLY | os.O_CREAT, 0o600))
        else:
            os.unlink(f"{folder}/{packs.TEMPORARY}")


def _checked(database: Database) -> Database:
    """Read the store's format into `database.format`. If it cannot be used, close it and raise."""
    folder = database.folder
    try:
        version = database.get(_FORMAT_KEY)
        if version is None and (
            database.keys(b"", 1) or (_state_when_closed(folder) and not _began(database))
        ):
            raise damaged(folder, "it has lost its contents")
        database.format = FORMAT if version is None else int(version)
        if database.format > FORMAT:
            id = os.path.basename(folder)
            raise MrtreeError(
                f"the store of {id} has format {database.format}, from a newer mrtree; "
                f"this one reads up to format {FORMAT}.\nUpgrade mrtree, or start over with: mrtree rm {id}"
            )
    except BaseException:
        database.close()
        raise
    return database


def _began(database: Database) -> bool:
    """Return whether an empty snapshot is that of a new store, whose first run has ended since."""
    return _state_when_closed(database.folder) == _file_state(database.folder)


def _file_state(folder: str) -> str:
    found = os.stat(f"{folder}/data.mdb")
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _state_when_closed(folder: str) -> str:
    with suppress(OSError), open(f"{folder}/{_CLOSED}", errors="replace") as file:
        return file.read()
    return ""


def _check(folder: str, *, to_write: bool, checksums: bool = False) -> None:
    data = f"{folder}/data.mdb"
    if not os.path.exists(data) or not os.path.getsize(data):
        return
    if _state_when_closed(folder) == _file_state(folder):
        return
    import subprocess

    command = child_command(__name__, "verify", folder, "w" * to_write + "c" * checksums)
    with explained(folder, "check"):
        code = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
    if code == _DAMAGE_FOUND or -code in _CRASHES or code - 128 in _CRASHES:
        raise damaged(folder, "its file is cut short or overwritten")


def verify(folder: str, modes: str) -> None:
    """Touch every entry of a store, and exit with `_DAMAGE_FOUND` or crash if it is damaged. Runs in a child.

    Mode "w" also tries a write, which reads the list of free pages. Mode "c" verifies every checksum.
    """
    import resource

    import lmdb

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        environment, transaction = open_registered(folder, readonly="w" not in modes)
        with transaction:
            seen = sum(bool(value[-1:].tobytes()) for _, value in transaction.cursor())
            if seen != transaction.stat()["entries"]:
                sys.exit(_DAMAGE_FOUND)
        if "w" in modes:
            transaction = environment.begin(write=True)
            transaction.put(b"#probe", bytes(20_000))
            transaction.abort()
        environment.close()
        if "c" in modes:
            database = Database(folder, readonly=True)
            for key in database.keys(b""):
                database.get(key)
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.BadTxnError, DamagedStore):
        sys.exit(_DAMAGE_FOUND)
