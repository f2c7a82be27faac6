"""Writing a file so that a reader sees the old one or the new one, whole, and never anything between."""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from mrtree.errors import MrtreeError
from mrtree.text import printable

Path = str | os.PathLike[str]

_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}
_BUFFER = 1 << 18


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace the file at `path`, or leave it as it was. A device or a pipe is simply written to."""
    with _reported(path):
        if is_stream(path):
            # By descriptor, since opening /dev/stdout again would lose the shell's `>>`.
            descriptor = _descriptor(path)
            with open(path if descriptor is None else os.dup(descriptor), "wb", _BUFFER) as stream:
                stream.writelines(chunks)
            return
        target = os.path.realpath(path)
        with _beside(target) as (file, name):
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
            os.replace(name, target)


def write_stdout(chunks: Iterable[bytes]) -> None:
    with _reported("the output"):
        sys.stdout.flush()
        # Under `python -u` the stream has no buffer, and may take only part of a write.
        for chunk in chunks:
            view = memoryview(chunk)
            while view:
                view = view[sys.stdout.buffer.write(view) :]
        sys.stdout.buffer.flush()


def check_writable(path: Path) -> None:
    """Raise what `write_atomically` would, but now, before the work. Leaves nothing behind."""
    with _reported(path):
        if (descriptor := _descriptor(path)) is not None:
            os.fstat(descriptor)
        elif os.path.isdir(path) or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, "it is a folder")
        elif os.path.exists(path) and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        elif not is_stream(path):
            with _beside(os.path.realpath(path)):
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
def _beside(target: str) -> Iterator[tuple[BinaryIO, str]]:
    """A hidden file in the folder of `target`, with its mode, which is removed unless it was renamed."""
    try:
        mode = stat.S_IMODE(os.stat(target).st_mode)
    except FileNotFoundError:
        mode = None
    name = os.path.join(os.path.dirname(target), f".mrtree-{os.urandom(6).hex()}.tmp")
    try:
        with open(name, "xb", _BUFFER) as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            yield file, name
    finally:
        with suppress(OSError):
            os.unlink(name)


@contextmanager
def _reported(path: Path) -> Iterator[None]:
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
