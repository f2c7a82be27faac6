"""The lock that lets one coordinator have a job. It dies with its holder, and no child inherits it."""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import suppress

from mrtree.errors import AlreadyRunning

LOCK_FILE = "mrtree.lock"
_PATIENCE = 0.3  # `is_held` takes the lock for an instant


class Lock:
    def __init__(self, folder: str) -> None:
        path, deadline = f"{folder}/{LOCK_FILE}", time.monotonic() + _PATIENCE
        while True:
            os.makedirs(folder, 0o700, exist_ok=True)
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(self._fd).st_nlink:  # else the job was removed meanwhile
                    break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    holder, id = os.read(self._fd, 500).decode(errors="replace"), os.path.basename(folder)
                    self.release()
                    raise AlreadyRunning(
                        f"{id} is already running{holder and f' ({holder})'}. Watch it: mrtree status {id}"
                    ) from None
                time.sleep(0.02)
            self.release()
        with suppress(OSError):  # a full disk must not stop `rm`
            os.ftruncate(self._fd, 0)
            os.write(self._fd, f"pid {os.getpid()}, since {time.strftime('%Y-%m-%d %H:%M:%S')}".encode())

    def release(self) -> None:
        os.close(self._fd)


def is_held(folder: str) -> bool:
    try:
        with open(f"{folder}/{LOCK_FILE}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
