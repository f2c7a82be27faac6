"""Decompression of gzip, bzip2, xz and Zstandard, in blocks. Damage is an error, never a short read."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mrtree.errors import CallError

STDIN = "-"
BLOCK = 128 * 1024  # larger blocks are slower, because each is fresh memory from the kernel
SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
MAGIC = (
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh\d(?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18)"
)

_MAGIC = re.compile(MAGIC)
_TAPE_BLOCK, _TAPE_RECORD = 512, 10240  # some versions of tar pad their compressed output to a whole record


def by_suffix(name: str) -> str | None:
    """Return the compression that a name claims: `gz`, `bz2`, `xz`, `zst` or None."""
    return name.rpartition(".")[2].lower() if name[-4:].lower().endswith(SUFFIXES) else None


def detect(name: str, head: bytes) -> str | None:
    """Return the compression of an input from its first bytes.

    If they show none but the name claims one, that one is returned, so that reading it reports the damage.
    """
    magic = _MAGIC.match(head)
    return magic.lastgroup if magic else by_suffix(name)


def plain_suffix(name: str) -> str:
    """Return the suffix that tells the format: `.csv` for both `a.csv` and `A.CSV.GZ`.

    A JSON log keeps its suffix when logrotate makes it `a.jsonl.1` or `a.jsonl-20250101`.
    """
    name = name.lower()
    if name.endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    if name[-1:].isdigit() and (rotated := re.search(r"(\.(?:jsonl|ndjson))[-.][\d-]+$", name)):
        return rotated[1]
    return name[name.rfind(".") :] if "." in name else ""


def decompressed(blocks: Iterable[bytes], kind: str) -> Iterator[bytes]:
    """Decompress all the streams that a compressed file holds, one after another."""
    begin, damage = _codec(kind)
    try:
        yield from _streams(iter(blocks), kind, begin)
    except EOFError:
        raise CallError(f"truncated .{kind} archive") from None
    except (_Damage, damage) as error:
        if getattr(error, "errno", None):  # the disk failed, and the archive may be sound
            raise
        raise CallError(f"damaged .{kind} archive: {error}") from None


class _Damage(Exception):
    """Damage that the decompressors themselves would pass over."""


def _streams(blocks: Iterator[bytes], kind: str, begin: Callable[[], Any]) -> Iterator[bytes]:
    # GzipFile, BZ2File and LZMAFile take zeros or a damaged later stream for padding, and say nothing.
    data = next(blocks, b"")
    size = len(data)
    if size < 2:
        raise EOFError
    if size >= 10 and not _MAGIC.match(data):
        what = "zero bytes" if not data[0] else "something else; if it is not compressed, rename it"
        raise _Damage(f"it starts with {what}")
    while data:
        stream = begin()
        while not stream.eof:
            if stream.needs_input and not data:
                if not (data := next(blocks, b"")):
                    raise EOFError
                size += len(data)
            if block := stream.decompress(data, BLOCK):
                yield block
            data = b""
        data, zeros = stream.unused_data, 0
        while True:
            zeros += len(data) - len(data := data.lstrip(b"\0"))
            if data or not (data := next(blocks, b"")):
                break
            size += len(data)
        if zeros and not _is_padding(kind, zeros, None if data else size):
            raise _Damage(f"{zeros:,} zero bytes stand where data should be")


def _is_padding(kind: str, zeros: int, end: int | None) -> bool:
    """Return whether zeros after a stream are padding. `end` is the file's size, if they reach it."""
    if kind == "xz":  # the only one of the formats that defines padding
        return zeros % 4 == 0
    return end is not None and end % _TAPE_BLOCK == 0 and zeros < _TAPE_RECORD


def _codec(kind: str) -> tuple[Callable[[], Any], type[Exception]]:
    """Return a function that makes a decompressor for one stream, and the error that damage raises."""
    if kind == "gz":
        zlib: Any
        try:
            from isal import isal_zlib as zlib
        except ImportError:  # isal is only built for x86-64 and ARM64
            import zlib
        return lambda: _GzipStream(zlib.decompressobj(31)), zlib.error
    if kind == "bz2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if kind == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # This is the largest window that `zstd --long` writes. Memory is taken only if the archive asks for it.
    options = {zstd.DecompressionParameter.window_log_max.value: 31}
    return lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError


class _GzipStream:
    """A zlib decompressor with the interface that the other three formats share."""

    def __init__(self, zlib_stream: Any) -> None:
        self._stream = zlib_stream
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, limit: int) -> bytes:
        stream = self._stream
        block: bytes = stream.decompress(data or stream.unconsumed_tail, limit)
        self.eof, self.unused_data = stream.eof, stream.unused_data
        self.needs_input = not stream.unconsumed_tail and len(block) < limit
        return block
