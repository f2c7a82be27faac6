"""Writing files so that a reader sees the old one or the new one, whole, and never a part."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from mrtree.deps import cache_key
from mrtree.errors import MrtreeError
from mrtree.text import printable

Path = str | os.PathLike[str]

_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}
_BUFFER = 1 << 18


class Extent(NamedTuple):
    """A range of bytes in a scratch file, which is copied to the output without being read into Python."""

    path: str
    start: int
    length: int


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace the file at `path`, or leave it as it was. A device or a pipe is simply written to."""
    with reporting_errors(path):
        if is_stream(path):
            # By descriptor, since opening /dev/stdout again would lose the shell's `>>`.
            descriptor = _descriptor(path)
            with open(path if descriptor is None else os.dup(descriptor), "wb", _BUFFER) as stream:
                stream.writelines(chunks)
            return
        target = os.path.realpath(path)
        with staging_folder(target) as folder:
            write_new(temporary := os.path.join(folder, "file"), chunks, like=target)
            os.replace(temporary, target)


def write_new(path: str, chunks: Iterable[bytes | Extent], like: str | None = None) -> None:
    """Write a file through to the disk. It gets the mode of the file `like`, if there is one."""
    with open(path, "xb", _BUFFER) as file:
        if like:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(like).st_mode))
        for chunk in chunks:
            if isinstance(chunk, Extent):
                _append(file, chunk)
            else:
                file.write(chunk)
        file.flush()
        os.fsync(file.fileno())


def _append(file: BinaryIO, extent: Extent) -> None:
    file.flush()
    start, stop = extent.start, extent.start + extent.length
    with open(extent.path, "rb", 0) as source:
        while start < stop:
            try:
                copied = os.copy_file_range(source.fileno(), file.fileno(), stop - start, start)
            except (AttributeError, OSError):  # not on this system. A full disk fails below too
                copied = os.write(file.fileno(), os.pread(source.fileno(), min(stop - start, _BUFFER), start))
            if not copied:
                raise OSError(errno.EIO, f"{extent.path} is shorter than a worker left it")
            start += copied


def write_stdout(chunks: Iterable[bytes]) -> None:
    with reporting_errors("the output"):
        sys.stdout.flush()
        # Under `python -u` the stream has no buffer, and may take only part of a write.
        for chunk in chunks:
            view = memoryview(chunk)
            while view:
                view = view[sys.stdout.buffer.write(view) :]
        sys.stdout.buffer.flush()


def check_writable(path: Path) -> None:
    """Raise now, before the work, what `write_atomically` would raise after it. Leaves nothing behind."""
    with reporting_errors(path):
        if (descriptor := _descriptor(path)) is not None:
            os.fstat(descriptor)
        elif os.path.isdir(path) or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, "it is a folder")
        elif os.path.exists(path) and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        elif not is_stream(path):
            with suppress(FileNotFoundError):
                os.stat(path)  # the name may be too long
            with staging_folder(os.path.realpath(path)):
                pass


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which a rename would destroy or miss."""
    special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return special or _descriptor(path) is not None


def _descriptor(path: Path) -> int | None:
    name = os.path.abspath(path)
    match = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name)
    return int(match[1]) if match else _DESCRIPTORS.get(name)


@contextmanager
def staging_folder(target: str) -> Iterator[str]:
    """Make a hidden folder beside `target` for its unfinished files, and remove it afterwards.

    The folder is locked while it is in use, and its name follows from the target's. So the next writer finds
    the folder of one that was killed, and removes it.
    """
    parent, name = os.path.split(target)
    folder = os.path.join(parent, f".mrtree-{cache_key(name).hex()[:12]}.tmp")
    with suppress(OSError), _locked(folder) as is_abandoned:
        if is_abandoned:
            _remove_folder(folder)
    try:
        os.mkdir(folder, 0o700)
    except FileExistsError:  # another process is writing the same output
        os.mkdir(folder := f"{folder}-{os.urandom(6).hex()}", 0o700)
    with _locked(folder):
        try:
            yield folder
        finally:
            with suppress(OSError):
                _remove_folder(folder)


@contextmanager
def _locked(folder: str) -> Iterator[bool]:
    """Try to lock a folder, and give whether that worked."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        yield locked
    finally:
        os.close(descriptor)


def _remove_folder(folder: str) -> None:
    # Renamed first, so that a worker that is still encoding cannot add a file to it.
    os.rename(folder, doomed := f"{folder}-{os.urandom(6).hex()}")
    for name in os.listdir(doomed):
        os.unlink(os.path.join(doomed, name))
    os.rmdir(doomed)


@contextmanager
def reporting_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a message that names the output. A closed pipe is left to the caller."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or str(error)
        folder = os.path.dirname(path) or "."
        if error.errno == errno.ENOENT and not os.path.isdir(folder):
            cause = f"there is no folder {folder}"
        raise MrtreeError(printable(f"cannot write {os.fspath(path)}: {cause}")) from None
