"""Text that is cut into ranges of whole records, and read back as batches or chunks.

Each range ends with the first record that brings it to the split size. So a cut depends only on the bytes
before it: a file that was appended to keeps all its ranges but the last, and a compressed file has the
ranges of the plain one. Leading zero bytes, a byte order mark, titles and a header lie in no range.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from mrtree.errors import CallError
from mrtree.formats.batches import Batch, Counts, Split
from mrtree.formats.framing import TOO_LONG, Framer, Overlong, Quoting, count_lines
from mrtree.formats.protocol import Request
from mrtree.formats.text import to_utf8
from mrtree.sources.compression import BLOCK
from mrtree.sources.file import Chunk
from mrtree.sources.stamps import CHANGED

PIECE = 32 * 1024  # the objects made from this much text stay in the processor's cache while they are mapped

_READ_AHEAD = 8 << 20
_IN_MEMORY = 64 << 20  # a larger range is streamed, and never kept

Parse = Callable[[bytes, int], Iterable[Batch]]  # from whole records and the offset of the first
Separate = Callable[[bytes], tuple[bytes, list[int]]]  # adds line feeds, and says which lines are new
Tidy = Callable[[bytes], tuple[bytes, list[str]]]  # removes lines, and says of what kind each was


def cut(
    request: Request, layout: bytes, quoting: Quoting | None = None, separate: Separate | None = None
) -> list[Split] | None:
    """Cut the rest of a text into at least one range. Return None if ranges could not be read again."""
    text, input = request.text, request.input
    if not text.in_place:
        return None
    # A small compressed file is inflated again sooner than it is written and read.
    worth_keeping = 1 if input.is_remote else BLOCK if input.compression else math.inf
    framer = Framer(text.rest(), quoting)
    splits: list[Split] = []
    start, line, ended = text.position, text.line + 1, False
    while not ended:
        hasher, size, lines, piece = xxh3_128(), 0, 0, b"\n"
        pieces: list[bytes] = []
        joined: list[int] = []
        chunks, in_chunk = 0, False
        while size < request.split_size or not piece.endswith(b"\n"):
            piece = framer.take(max(1, min(request.split_size - size, 2 * BLOCK)))
            if ended := not piece:
                break
            if type(piece) is Overlong:  # it takes the place of a chunk, and parts those around it
                chunks, in_chunk = chunks + piece.endswith(b"\n"), False
            else:
                chunks, in_chunk = chunks + (not in_chunk), True
                if separate:
                    joined += [lines + len(joined) + new for new in separate(piece)[1]]
            lines += count_lines(piece)
            own = piece[:-1] if framer.gave_own_line_feed else piece
            hasher.update(own)
            size += len(own)
            if worth_keeping < math.inf and size <= _IN_MEMORY:
                pieces.append(own)
        if splits and not size:
            break
        digest, above = hasher.digest(), () if splits else text.left_out
        split = Split(start, start + size, line, lines + len(joined), digest, layout, above, 0, tuple(joined))
        splits.append(
            split._replace(lines=max(1, chunks), chunk_lines=lines) if request.mode.chunks else split
        )
        if pieces and size <= _IN_MEMORY and (size >= worth_keeping or len(splits) > 1 or not ended):
            request.scratch.keep(digest, pieces)
        start, line = start + size, line + lines
    return splits


class Body(NamedTuple):
    """The records of a range or of a whole input, as blocks of UTF-8."""

    blocks: Iterator[bytes]
    fallible: bool  # whether `blocks` may still raise
    offset: int = 0  # of the first line
    left_out: Counts = ()  # above that line


def body(request: Request, split: Split | None) -> Body:
    """Open a range, or the rest of the request's text. All but the largest are read and checked at once."""
    if not split:
        text = request.text
        return Body(*_read_ahead(text.rest_as_utf8()), text.line, text.left_out)
    encoding = request.reading.encoding
    if split.stop - split.start > _IN_MEMORY and not request.mode.chunks:
        return Body(to_utf8(_from_input(request, split), encoding), True)

    def fetch() -> bytes:
        kept = request.scratch.kept(split.digest)
        if kept is not None and xxh3_128_digest(kept) == split.digest:
            return kept
        return b"".join(_from_input(request, split))

    # The next task may well have the same range: more of its lines, or one that is tried again.
    return Body(to_utf8(iter([request.scratch.latest("range", split.digest, fetch)]), encoding), False)


def _from_input(request: Request, split: Split) -> Iterator[bytes]:
    input, hasher = request.input, xxh3_128()

    def plain() -> Iterator[bytes]:
        with input.open(split.start, split.stop) as file:
            yield from iter(lambda: file.read(2 * _READ_AHEAD), b"")

    for block in request.scratch.inflate(input, split.start, split.stop) if input.compression else plain():
        hasher.update(block)
        yield block
    if hasher.digest() != split.digest:
        raise CallError(CHANGED)


def _read_ahead(blocks: Iterator[bytes]) -> tuple[Iterator[bytes], bool]:
    """Return the same blocks, and whether there were too many to read them all now."""
    ahead, size = [], 0
    for block in blocks:
        ahead.append(block)
        size += len(block)
        if size > _READ_AHEAD:
            return chain(iter(ahead), blocks), True
    return iter(ahead), False


def records(
    body: Body,
    parse: Parse,
    first: int,
    stop: float,
    quoting: Quoting | None = None,
    separate: Separate | None = None,
    size: int = PIECE,
) -> Iterator[Batch]:
    """Yield batches that cover `first <= offset < stop`, from pieces of about `size` bytes."""
    framer, offset = Framer(body.blocks, quoting), body.offset
    # A task for a few lines, as a slow mapper has, should not parse a large piece.
    while offset < stop and (piece := framer.take(size if stop - first > 4096 else PIECE)):
        if type(piece) is Overlong:
            if piece.endswith(b"\n"):
                yield Batch([], [], [(offset, TOO_LONG)])
                offset += 1
            continue
        if separate:
            piece = separate(piece)[0]
        lines = count_lines(piece)
        if offset + lines > first:
            yield from parse(piece, offset)
        offset += lines
    deque(body.blocks, maxlen=0)  # only its end shows that the item is sound


def chunks(
    body: Body, size: float, header: bytes = b"", quoting: Quoting | None = None, tidy: Tidy | None = None
) -> Iterator[Batch]:
    """Yield a batch for each chunk of about `size` bytes, each under the same header."""
    for offset, pieces in enumerate(_grouped(Framer(body.blocks, quoting), size)):
        if not pieces:
            yield Batch([], [], [(offset, f"a line is {TOO_LONG}")])
            continue
        left_out: list[tuple[int, str]] = []
        if tidy:
            for at, piece in enumerate(pieces):
                pieces[at], kinds = tidy(piece)
                left_out += [(offset, kind) for kind in kinds]
        if any(pieces):
            yield Batch([offset], [Chunk(b"".join([header, *pieces]))], (), left_out)
        else:
            yield Batch([], [], (), left_out)


def _grouped(framer: Framer, size: float) -> Iterator[list[bytes]]:
    """Yield pieces in the groups that `cut` would make. An empty group stands for a line over the limit."""
    pieces: list[bytes] = []
    filled = 0
    while piece := framer.take(int(min(size - filled, 2 * _READ_AHEAD))):
        overlong = type(piece) is Overlong
        if not overlong:
            pieces.append(piece)
            filled += len(piece)
        if pieces and (overlong or filled >= size):
            yield pieces
            pieces, filled = [], 0
        if overlong and piece.endswith(b"\n"):
            yield []
    if pieces:
        yield pieces
