"""What a file looked like when it was listed, and whether it still does.

A stamp is `(size, mtime_ns, ctime_ns, edge)`. The ctime catches an edit whose mtime was put back. The edge
is a hash of the file's first and last bytes, or 0: it tells a file that was appended to from one that was
rewritten longer.
"""

import os
import struct
from array import array

from xxhash import xxh3_64_intdigest

from mrtree.errors import CallError

Stamp = tuple[int, int, int, int]
PACKED = struct.Struct("<qqqQ")
CHANGED = "changed during the run"

_EDGE_BYTES = 4096


def edge(fd: int, size: int) -> int:
    length = min(size, _EDGE_BYTES)
    return xxh3_64_intdigest(os.pread(fd, length, 0) + os.pread(fd, length, size - length)) or 1


def without_edges(packed: bytes) -> bytes:
    """The size and times of each of many `PACKED` stamps."""
    numbers = array("q", packed)
    del numbers[3::4]
    return numbers.tobytes()


def verify(fd: int, stamp: Stamp) -> None:
    """Raise unless the listed bytes are still the start of the open file."""
    now = os.fstat(fd)
    size, mtime, ctime, listed_edge = stamp
    if now.st_ctime_ns == ctime and now.st_size == size and now.st_mtime_ns == mtime:
        return
    if now.st_size <= size or edge(fd, size) != listed_edge:
        raise CallError(CHANGED)


def verify_path(location: str, stamp: Stamp) -> None:
    """The same for a file that mrtree did not open, and may not be allowed to."""
    now = os.stat(location)
    if (now.st_size, now.st_mtime_ns, now.st_ctime_ns) != stamp[:3]:
        with open(location, "rb") as file:
            verify(file.fileno(), stamp)
