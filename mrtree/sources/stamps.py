"""Stamps: six numbers that identify one version of an input without reading it.

| input | 0 | 1 | 2 | 3 | 4 | 5 |
|---|---|---|---|---|---|---|
| local file | size | mtime_ns | ctime_ns | device | inode | head-and-tail hash, or 0 |
| remote object | size | 0 | hash of its ETag | `OBJECT` | more of that hash | 0 |
| zip member | size | 0 | 0 | `ZIP_MEMBER` | CRC-32 | its place |
| tar member | size | 0 | hash of its content | `TAR_MEMBER` | more of that hash | its place |

The first five numbers are the identity, and may go into cache keys. The sixth only helps to read the input,
so a stored one must not be used in a later run. A member's place is described in `members`.

The ctime catches an edit whose mtime was put back. The head-and-tail hash tells a file that was appended to
from one that was rewritten longer.
"""

import os
import struct
from array import array
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from mrtree.errors import CallError

Stamp = tuple[int, int, int, int, int, int]
PACKED = struct.Struct("<qqqQQQ")
CHANGED = "changed during the run"

# These take the place of the device number. No real device has one of them.
OBJECT, ZIP_MEMBER, TAR_MEMBER = 2**64 - 1, 2**64 - 2, 2**64 - 3

_HEAD_TAIL_BYTES = 4096
_HALVES = struct.Struct("<qQ")


class Stamps(NamedTuple):
    """The stamps of many inputs. An input that has an error has a stamp of zeros."""

    packed: bytes
    errors: dict[int, str]  # the cause, by the input's index


def is_local(stamp: Stamp) -> bool:
    """Return whether this is the stamp of a local file, and not of a remote object or an archive member."""
    return stamp[3] < TAR_MEMBER


def from_digest(size: int, digest: bytes, source: int, hint: int = 0) -> Stamp:
    """Make the stamp of an input whose version is a 16-byte hash."""
    first, second = _HALVES.unpack(digest)
    return size, 0, first, source, second, hint


def from_status(status: os.stat_result) -> Stamp:
    """Make the stamp of a local file, without a head-and-tail hash."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_dev, status.st_ino, 0


def identities(packed: bytes) -> bytes:
    """Return the first five numbers of each packed stamp, 40 bytes for each."""
    numbers = array("q", packed)
    del numbers[5::6]
    return numbers.tobytes()


def head_tail(fd: int, size: int) -> int:
    """Hash the first and the last 4 KB of the first `size` bytes of an open file. The hash is never 0."""
    length = min(size, _HEAD_TAIL_BYTES)
    return xxh3_64_intdigest(os.pread(fd, length, 0) + os.pread(fd, length, size - length)) or 1


def matches(status: os.stat_result, stamp: Stamp) -> bool:
    """Return whether a local file is exactly as it was stamped.

    The device is not compared, because hosts that share a network file system number it differently.
    """
    return (
        status.st_ctime_ns == stamp[2]
        and status.st_size == stamp[0]
        and status.st_mtime_ns == stamp[1]
        and stamp[4] in (status.st_ino, 0)  # a `File` that version 0.1 stored has no inode
    )


def renew(fd: int, stamp: Stamp) -> Stamp:
    """Return the stamp to read an open file by, or raise if the file was replaced or rewritten.

    Two changes are accepted. A file that has only a new ctime (`chmod`, a new link, a rename) gets that
    ctime. A file that grew keeps its stamp if its head-and-tail hash still holds, and so is read to its
    stamped size; if it has no such hash, it is stamped as it is now. No stale result can follow, because
    a ctime never goes back: the next run sees a stamp that it does not know.
    """
    status = os.fstat(fd)
    if matches(status, stamp):
        return stamp
    size, mtime, _, _, inode, known = stamp
    grew = status.st_size > size
    if (
        inode not in (status.st_ino, 0)
        or not (grew or (status.st_size, status.st_mtime_ns) == (size, mtime))
        or (known and head_tail(fd, size) != known)
    ):
        raise CallError(CHANGED)
    return stamp if grew and known else (*from_status(status)[:5], known)


def verify_path(location: str, stamp: Stamp) -> None:
    """Raise if a local file was replaced or rewritten. It is opened only if its stamp has moved."""
    if not matches(os.stat(location), stamp):
        with open(location, "rb", buffering=0) as file:
            renew(file.fileno(), stamp)
