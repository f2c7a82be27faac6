"""Compressing an output by its last suffix. The bytes depend only on the data: they hold no name or time.

Every format here allows several compressed streams in one file, so workers can compress parts of it apart.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

SUFFIXES = ("gz", "zst", "bz2", "xz")
GZIP_LEVEL = 6  # each format has the default level of its command-line tool
_STEP = 1 << 18


def compress(chunks: Iterable[bytes], suffix: str | None) -> Iterator[bytes]:
    """Yield one compressed stream of the chunks, or the chunks themselves if `suffix` is None."""
    if suffix is None:
        yield from chunks
        return
    # A compressor's output can depend on the sizes in which it is fed, so it is fed in equal steps.
    compressor, waiting = _compressor(suffix), b""
    for chunk in chunks:
        waiting += chunk
        whole, view = len(waiting) - len(waiting) % _STEP, memoryview(waiting)
        for start in range(0, whole, _STEP):
            yield compressor.compress(view[start : start + _STEP])
        waiting = waiting[whole:]
    yield compressor.compress(waiting) + compressor.flush()


def _compressor(suffix: str) -> Any:
    if suffix == "gz":
        from zlib_ng import zlib_ng

        return zlib_ng.compressobj(GZIP_LEVEL, wbits=31)  # 31 asks for a gzip header
    if suffix == "bz2":
        import bz2

        return bz2.BZ2Compressor()
    if suffix == "xz":
        import lzma

        return lzma.LZMACompressor()
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag.value: 1})
