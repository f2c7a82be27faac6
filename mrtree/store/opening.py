"""Opening a job's store safely.

LMDB trusts its file: reading a truncated one ends in SIGBUS, which no `except` catches. So a store is first
read through by a child process, unless its file is exactly as the last coordinator left it.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mrtree.errors import DamagedStore, MrtreeError
from mrtree.store.database import Database, damaged, open_environment
from mrtree.store.lock import LOCK_FILE, Lock, is_held

FORMAT = 1
MARKER = LOCK_FILE  # a folder that has it is a job's
_FORMAT_KEY = b"#format"
_UNSOUND = 3  # the probe's exit code
_CLOSED = "closed"  # holds the size and times of data.mdb when it was last closed in good order


def open_to_read(folder: str) -> Database:
    if not is_held(folder):
        _check(folder, to_write=False)
    return _open(folder)


@contextmanager
def open_to_write(folder: str, *, fresh: bool = False) -> Iterator[Database]:
    """Takes the lock, and creates the store if need be. With `fresh`, a damaged one is replaced."""
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    if os.path.isdir(folder) and (names := os.listdir(folder)) and MARKER not in names:
        raise MrtreeError(f"{folder} exists and is not a job's store; choose another --name or --state-dir")
    lock = Lock(folder)
    try:
        try:
            _check(folder, to_write=True, thorough=fresh)
            database = _open(folder)
        except DamagedStore:
            if not fresh:
                raise
            _remove_files(folder)
            database = _open(folder)
        sound = True
        try:
            database.release_dead_readers()
            database.put(_FORMAT_KEY, b"%d" % FORMAT)
            yield database
        except DamagedStore:
            sound = False
            raise
        finally:
            database.close()
            with suppress(OSError), open(f"{folder}/{_CLOSED}", "w") as file:
                file.write(_state(folder) if sound and database.commits else "")
    finally:
        lock.release()


def remove(folder: str) -> None:
    lock = Lock(folder)
    try:
        shutil.rmtree(folder)
    finally:
        lock.release()


def _remove_files(folder: str) -> None:
    for name in "data.mdb", "lock.mdb", _CLOSED:
        with suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")


def _open(folder: str) -> Database:
    database = Database(folder)
    try:
        version = database.get(_FORMAT_KEY)
        if version is None and (_closed_as(folder) or database.keys(b"", 1)):
            raise damaged(folder, "it has lost its contents")
        if version is not None and int(version) > FORMAT:
            id = os.path.basename(folder)
            raise MrtreeError(
                f"the store of {id} has format {int(version)}, from a newer mrtree; "
                f"this one reads format {FORMAT}.\nUpgrade mrtree, or start over with: mrtree rm {id}"
            )
    except BaseException:
        database.close()
        raise
    return database


def _state(folder: str) -> str:
    found = os.stat(f"{folder}/data.mdb")
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _closed_as(folder: str) -> str:
    with suppress(OSError), open(f"{folder}/{_CLOSED}", errors="replace") as file:
        return file.read()
    return ""


def _check(folder: str, *, to_write: bool, thorough: bool = False) -> None:
    data = f"{folder}/data.mdb"
    if not os.path.exists(data) or not os.path.getsize(data) or _closed_as(folder) == _state(folder):
        return
    import subprocess

    program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import probe; probe(*sys.argv[1:])"
    modes = "w" * to_write + "t" * thorough
    child = subprocess.run(
        [sys.executable, "-I", "-c", program, folder, modes], stdin=subprocess.DEVNULL, capture_output=True
    )
    if child.returncode in (
        -4,
        -6,
        -7,
        -8,
        -10,
        -11,
        _UNSOUND,
    ):  # the signals of a bad read or a failed check
        raise damaged(folder, "its file is cut short or overwritten")


def probe(folder: str, modes: str) -> None:
    """Touch every entry, and the list of free pages. Runs in the child."""
    import resource

    import lmdb

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        environment = open_environment(folder, readonly="w" not in modes)
        with environment.begin(buffers=True) as transaction:
            seen = sum(bool(value[-1:].tobytes()) for _, value in transaction.cursor())
            if seen != transaction.stat()["entries"]:
                sys.exit(_UNSOUND)
        if "w" in modes:
            transaction = environment.begin(write=True)
            transaction.put(b"#probe", bytes(20_000))
            transaction.abort()
        environment.close()
        if "t" in modes:
            database = Database(folder, readonly=True)
            for key in database.keys(b""):
                database.get(key)
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.BadTxnError, DamagedStore):
        sys.exit(_UNSOUND)
