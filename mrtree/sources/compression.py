"""Compressed inputs, as blocks of plain bytes. A damaged archive is an error, never a short read."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from mrtree.errors import CallError

STDIN = "-"
BLOCK = 128 * 1024  # larger blocks are slower: each is fresh memory from the kernel

_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zst>\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18)"
)


def compression(name: str, location: str) -> str | None:
    """`gz`, `bz2`, `xz`, `zst` or None: by the suffix, or by the first bytes of stdin, which has none."""
    if name[-4:].lower().endswith(_SUFFIXES):
        return name.rpartition(".")[2].lower()
    if name == STDIN:
        with open(location, "rb") as file:
            magic = _MAGIC.match(file.read(10))
        return magic.lastgroup if magic else None
    return None


def plain_suffix(name: str) -> str:
    """The suffix that tells the format: `.csv` for both `a.csv` and `A.CSV.GZ`."""
    name = name.lower()
    if name.endswith(_SUFFIXES):
        name = name.rpartition(".")[0]
    return name[name.rfind(".") :] if "." in name else ""


def decompress(file: IO[bytes], kind: str) -> Iterator[bytes]:
    """The content of every member in turn. Closes `file`."""
    with file:
        blocks, damage = _decompressor(file, kind)
        try:
            if not file.read(1):
                raise EOFError
            file.seek(0)
            yield from blocks
        except EOFError:
            raise CallError(f"truncated .{kind} archive") from None
        except (OSError, damage) as error:
            if getattr(error, "errno", None):  # the disk's trouble, not the archive's
                raise
            raise CallError(f"damaged .{kind} archive: {error}") from None


def _decompressor(file: IO[bytes], kind: str) -> tuple[Iterator[bytes], type[Exception]]:
    if kind == "gz":
        import gzip
        import zlib

        reader = gzip.GzipFile(fileobj=file, mode="rb")
        return iter(lambda: reader.read(BLOCK), b""), zlib.error
    if kind == "bz2":
        import bz2

        return _members(file, bz2.BZ2Decompressor), OSError
    if kind == "xz":
        import lzma

        return _members(file, lzma.LZMADecompressor), lzma.LZMAError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # The largest window that `zstd --long` writes; memory is taken only if the archive asks for it.
    options = {zstd.DecompressionParameter.window_log_max.value: 31}
    return _members(file, lambda: zstd.ZstdDecompressor(options=options)), zstd.ZstdError


def _members(file: IO[bytes], begin: Callable[[], Any]) -> Iterator[bytes]:
    # Not BZ2File or LZMAFile: they take a damaged later member for the end of the file, and say nothing.
    data = b""
    while data or (data := file.read(BLOCK)):
        if not (data := data.lstrip(b"\0")):  # padding between members
            continue
        member = begin()
        while not member.eof:
            if member.needs_input and not data and not (data := file.read(BLOCK)):
                raise EOFError
            if block := member.decompress(data, BLOCK):
                yield block
            data = b""
        data = member.unused_data
