"""The member lists of zip and tar archives, with the checks for damage, unsafe names and inflation."""

from __future__ import annotations

import io
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, cast

from xxhash import xxh3_128

from mrtree.errors import CallError
from mrtree.sources import stamps
from mrtree.sources.compression import BLOCK
from mrtree.sources.stamps import TAR_MEMBER, ZIP_MEMBER, Stamp
from mrtree.sources.streams import Joined

Members = dict[str, Stamp | str]  # by path within the archive: its stamp, or why it cannot be read

# Anything may inflate to the first size. Past that, it may be at most this many times its compressed size.
FREE_SIZE, MOST_RATIO = 256 << 20, 200
# The last number of a member's stamp is its place. The low bits hold the length of its path, which tells
# where the archive's name ends, and the rest its offset in a tar.
PATH_BITS = 16

_RECORD, _LARGEST_RECORD = 10240, 1 << 20  # tar pads its end to a whole record
_LARGEST_HEADER = 16 << 20


def _check_inflation(what: str, size: int, compressed: int) -> None:
    if size > max(FREE_SIZE, MOST_RATIO * compressed):
        raise CallError(
            f"{what} inflates to over {FREE_SIZE >> 20} MiB and over {MOST_RATIO} times its compressed size, "
            "which is the limit; unpack it yourself if you trust it"
        )


def _safe_path(path: str) -> tuple[str, str | None]:
    """Return a member's path as it is listed, and the reason to refuse it, if any."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:  # it is listed under a name that leads nowhere else, whatever is made of that name
        return "/".join(
            "%2E%2E" if part == ".." else part for part in parts
        ), "its name leads out of the archive"
    path = "/".join(parts)
    if not path or len(path) > 4096:
        return path[:4096] or "%00", "its name is empty or longer than 4,096 characters"
    return path, None


def open_zip(file: IO[bytes], size: int) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """Read a zip's directory, and return its files by their listed paths. Of two alike, the last counts."""
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError) as error:
        raise CallError(f"damaged or truncated .zip archive: {error}") from None
    entries = archive.infolist()
    file.seek(0)
    # Cut short, a zip that holds another zip ends in the inner one's directory.
    if file.read(4) == b"PK\3\4" and min((entry.header_offset for entry in entries), default=1):
        raise CallError("damaged or truncated .zip archive: its directory does not list its first member")
    files = {}
    for entry in entries:
        path = entry.filename.replace("\\", "/")  # as some Windows tools write it
        if not path.endswith("/") and not stat.S_ISLNK(entry.external_attr >> 16):
            files[_safe_path(path)[0]] = entry
    readable = (
        entry.file_size for path, entry in files.items() if not isinstance(zip_stamp(path, entry), str)
    )
    _check_inflation("the archive", sum(readable), size)  # members can share their compressed bytes
    return archive, files


def zip_stamp(path: str, entry: zipfile.ZipInfo) -> Stamp | str:
    """Return the stamp of a zip's member, or why it cannot be read."""
    if why := _safe_path(entry.filename.replace("\\", "/"))[1]:
        return why
    if entry.flag_bits & 1:
        return "is encrypted; unpack the archive first"
    try:
        _check_inflation("it", entry.file_size, entry.compress_size)
    except CallError as error:
        return str(error)
    # Its date is left out, since a zip that is made again often gives every member a new one.
    return entry.file_size, 0, 0, ZIP_MEMBER, entry.CRC, len(path)


def zip_blocks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the bytes of a zip's member. Its checksum is checked before the end."""
    import lzma
    import zlib

    left = entry.file_size
    try:
        with archive.open(entry) as member:
            while block := member.read(BLOCK):
                left -= len(block)
                yield block
    except NotImplementedError as error:
        raise CallError(f"cannot be read ({error}); unpack the archive first") from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OSError) as error:
        if getattr(error, "errno", None):  # the disk failed, and the archive may be sound
            raise
        raise CallError(f"damaged .zip archive: {error or 'it ends too soon'}") from None
    if left:
        raise CallError("damaged .zip archive: the member is shorter than its directory says")


def scan_tar(blocks: Iterator[bytes], size: int, compressed: bool) -> Members:
    """Read a whole tar once, in order, and stamp each file by its content. Of two alike, the last counts.

    `blocks` is the tar without any compression, and `size` is the size of the archive as it is stored.
    """
    file = _ForwardFile(blocks)
    members: Members = {}
    try:
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], file))
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header in memory
            if compressed:
                _check_inflation("the archive", archive.offset, size)
            if entry.isreg() or entry.islnk():
                path, why = _safe_path(entry.name)
                members[path] = why or _tar_stamp(path, entry, file, members)
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        raise CallError(f"damaged or truncated .tar archive: {error}") from None
    _check_end(file, archive.offset, size if compressed else None)
    return members


def _tar_stamp(path: str, entry: tarfile.TarInfo, file: _ForwardFile, earlier: Members) -> Stamp | str:
    if entry.islnk():
        target = earlier.get(_safe_path(entry.linkname)[0], "is a hard link to a file that the archive lacks")
        if isinstance(target, str):
            return target
        return (*target[:5], target[5] >> PATH_BITS << PATH_BITS | len(path))
    if entry.issparse():
        return "is stored as a sparse file; unpack the archive first"
    hasher = xxh3_128()
    for left in range(entry.size, 0, -BLOCK):
        if not (block := file.read(min(left, BLOCK))):
            raise tarfile.ReadError("unexpected end of data")
        hasher.update(block)
    return stamps.from_digest(
        entry.size, hasher.digest(), TAR_MEMBER, entry.offset_data << PATH_BITS | len(path)
    )


def _check_end(file: _ForwardFile, end: int, compressed_size: int | None) -> None:
    """Raise unless a tar ends as it should at `end`. tarfile takes any bad header for the end."""
    if file.tell() < end + tarfile.BLOCKSIZE:
        raise CallError("truncated .tar archive")
    block = file.last_read
    while block:
        if block.count(0) != len(block):
            raise CallError(f"damaged .tar archive: no valid header at byte {end:,}, and more data follows")
        _check_inflation("the archive", file.tell(), compressed_size or file.tell())
        block = file.read(BLOCK)
    if compressed_size is None:  # otherwise the compression's checksum has shown that the zeros are meant
        record = _LARGEST_RECORD if file.tell() % _RECORD else _RECORD
        if not end or file.tell() - end > record + 2 * tarfile.BLOCKSIZE:
            raise CallError(f"damaged .tar archive: it holds only zero bytes from byte {end:,}")


class _ForwardFile:
    """What tarfile needs of a file, over blocks that can be read only once."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.last_read = b""
        self._file = io.BufferedReader(Joined(blocks), BLOCK)
        self._position = 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_HEADER:
            raise tarfile.ReadError(f"a header of {size:,} bytes")
        self.last_read = self._file.read(size)
        self._position += len(self.last_read)
        return self.last_read

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a member has a negative size")
        while position > self._position and self.read(min(BLOCK, position - self._position)):
            pass

    def tell(self) -> int:
        return self._position
