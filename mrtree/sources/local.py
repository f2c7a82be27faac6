"""The source of local files: stamping them, and reading them through a file that is checked as it is read."""

from __future__ import annotations

import io
import os
import stat
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress

from mrtree.blocks.kernel import compiled
from mrtree.errors import CallError
from mrtree.sources.source import cause
from mrtree.sources.stamps import CHANGED, PACKED, Stamp, Stamps, from_status, head_tail, matches, renew

_FEW = 256  # so few files can all be opened for a head-and-tail hash at no noticeable cost
_ACTIVE_NS = 3600 * 10**9  # a file that changed this recently may still be growing
_NO_STAMP = bytes(PACKED.size)


class LocalFiles:
    """The `Source` of files on this machine."""

    def stat(self, names: Sequence[str]) -> Stamps:
        """Stamp files, and return only when any further change to one of them must show in its times."""
        numbers = array("Q", stat_all(names))
        ctimes = numbers[2::6]
        errors = {}
        if 0 in ctimes:  # a few file systems have no ctime, so look at the whole stamp
            suspects = (at for at, ctime in enumerate(ctimes) if not ctime)
            errors = {at: _fault(names[at]) for at in suspects if not any(numbers[6 * at : 6 * at + 6])}
        for at in _likely_to_grow(ctimes):
            if at not in errors:
                with suppress(OSError), io.FileIO(names[at]) as file:
                    size, inode = numbers[6 * at], numbers[6 * at + 4]
                    if os.fstat(file.fileno()).st_ino == inode:
                        numbers[6 * at + 5] = head_tail(file.fileno(), size)
        _outwait_clock(max(ctimes, default=0))
        return Stamps(numbers.tobytes(), errors)

    def open(self, name: str, stamp: Stamp, stop: int | None = None) -> LocalReader:
        return LocalReader(name, stamp)


class LocalReader:
    """The `Reader` of a local file. Each read is followed by a check of that same open file."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        self._file = io.FileIO(path)
        try:
            fd = self._file.fileno()
            self.moved = not matches(os.fstat(fd), stamp)
            stamp = renew(fd, stamp) if self.moved else stamp
            # With this hash, the file may grow while it is read.
            self.stamp: Stamp = stamp if stamp[5] else (*stamp[:5], head_tail(fd, stamp[0]))
        except BaseException:
            self._file.close()
            raise

    def read_at(self, start: int, length: int) -> bytes:
        fd = self._file.fileno()
        data = read_range(fd, start, length)
        self.stamp = renew(fd, self.stamp)
        return data

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()


def read_range(fd: int, start: int, length: int) -> bytes:
    """Return exactly this range of an open file, or raise if the file has become shorter."""
    data = os.pread(fd, length, start)
    while len(data) < length:  # one read gives at most 2 GB
        if not (more := os.pread(fd, length - len(data), start + len(data))):
            raise CallError(CHANGED)
        data += more
    return data


def stat_in_python(paths: Sequence[str]) -> bytes:
    """Return the packed stamps of files, with zeros for a path that is not a regular file."""
    stamps = []
    for path in paths:
        try:
            status = os.stat(path)
            stamps.append(PACKED.pack(*from_status(status)) if stat.S_ISREG(status.st_mode) else _NO_STAMP)
        except (OSError, ValueError):
            stamps.append(_NO_STAMP)
    return b"".join(stamps)


def read_in_python(path: str, stamp: Stamp) -> bytes | None:
    """Return the bytes of a file that is exactly as stamped, in four system calls, or else None."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(fd, stamp[0])
            return data if len(data) == stamp[0] and matches(os.fstat(fd), stamp) else None
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return None


_native = compiled("mrtree.sources._files")
stat_all: Callable[[Sequence[str]], bytes] = _native.stat_all if _native else stat_in_python
read_unchanged: Callable[[str, Stamp], bytes | None] = _native.read_unchanged if _native else read_in_python


def _fault(path: str) -> str:
    """Say why a path got no stamp."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError) as error:
        return cause(error)
    if stat.S_ISREG(mode):
        return CHANGED
    return "is a folder" if stat.S_ISDIR(mode) else "is not a regular file"


def _likely_to_grow(ctimes: Sequence[int]) -> Sequence[int]:
    """Return the indexes of the files that are worth a head-and-tail hash, which costs more than a stat."""
    everything = range(len(ctimes))
    if len(ctimes) <= _FEW:
        return everything
    if max(ctimes) < time.time_ns() - _ACTIVE_NS:
        return ()
    return sorted(everything, key=ctimes.__getitem__)[-(len(ctimes) // 256 + 8) :]


def _outwait_clock(newest: int) -> None:
    """Wait out the clock tick of the newest change, since a second change in that tick would not show."""
    tick = 0.02 if newest % 1_000_000_000 else 2.0
    if (left := newest / 1e9 + tick - time.time()) > 0:
        time.sleep(min(tick, left))
