"""The folder where a machine's workers keep inflated archives and local copies of inputs during a run."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from mrtree.errors import CallError, MrtreeError
from mrtree.text import printable


class ScratchFolder:
    """A scratch folder. Without a path, a temporary one is made on first use and removed by `close`."""

    def __init__(self, path: str | None) -> None:
        self._path = path and os.path.abspath(path)
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()
            self._temporary = self._path = None

    @contextmanager
    def private_copy(self, name: str, blocks: Iterable[bytes]) -> Iterator[str]:
        """Write blocks to a file with the base name of `name`, give its path, and remove it afterwards."""
        base = name.rpartition("/")[2]
        if base in ("", ".", "..") or "\0" in base:
            raise CallError("its name cannot be the name of a local file")
        with tempfile.TemporaryDirectory(dir=self._folder("copies"), ignore_cleanup_errors=True) as folder:
            path = os.path.join(folder, base)
            with self._naming_a_full_disk(), open(path, "xb") as copy:
                copy.writelines(blocks)
            yield path

    def shared_copy(self, key: str, write: Callable[[IO[bytes]], object]) -> IO[bytes]:
        """Open the file of this key. The first process to ask makes it with `write`, and the others wait."""
        folder = self._folder("inflated")
        path = os.path.join(folder, key)
        with open(os.path.join(self._folder("locks"), key), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                return open(path, "rb", buffering=0)
            # A process that has one of these open can go on reading it, and any other makes it again.
            for old in self._over_budget():
                with suppress(FileNotFoundError):
                    os.remove(old)
            unfinished = os.path.join(self._folder("unfinished"), key)
            try:
                with self._naming_a_full_disk(), open(unfinished, "wb") as file:
                    write(file)
                opened = open(unfinished, "rb", buffering=0)  # noqa: SIM115
                os.replace(unfinished, path)
            finally:
                with suppress(FileNotFoundError):
                    os.remove(unfinished)
            return opened

    def has_room(self) -> bool:
        """Return whether another shared copy can be made without removing one."""
        return not self._over_budget()

    def _over_budget(self) -> list[str]:
        """Return the oldest shared copies that must go, so that the rest take a third of the free space."""
        folder, copies = self._folder("inflated"), []
        for entry in os.scandir(folder):
            with suppress(FileNotFoundError):
                copies.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in copies)
        budget = (shutil.disk_usage(folder).free + used) // 3
        over = []
        for _, size, path in sorted(copies):
            if used > budget:
                over.append(path)
                used -= size
        return over

    def _folder(self, name: str) -> str:
        if not self._path:
            self._temporary = tempfile.TemporaryDirectory(prefix="mrtree-", ignore_cleanup_errors=True)
            self._path = self._temporary.name
        folder = os.path.join(self._path, name)
        os.makedirs(folder, exist_ok=True)
        return folder

    @contextmanager
    def _naming_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise MrtreeError(
                f"no room in {printable(self._path or '')} for a local copy of an input: {error.strerror}"
            ) from None
