"""Spilled values: lists and bytes that may be larger than memory, and so have blocks of their own.

Stored blocks name this module and its classes: do not move them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from operator import countOf, iadd
from typing import Any

from mrtree.blocks.codec import Blocks, Columns, SpilledValue, decode, encode

_PART_VALUES = 32_768
_PART_BYTES = 1 << 20


class Values(SpilledValue):
    """One key's values, read from the store as they are iterated. It can be iterated again."""

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._read, self.parts))

    def __repr__(self) -> str:
        return f"<{len(self):,} values>"

    def _read(self, part: Any) -> list[Any]:
        return decode(self._blocks.get(part[0]), self._blocks)[1] if type(part) is tuple else part


class Blob(SpilledValue):
    """Bytes, such as a command's output, that are read from the store a chunk at a time."""

    @classmethod
    def write(cls, blocks: Blocks, chunks: Iterable[bytes]) -> Blob:
        """Store each chunk as a block. A chunk should be about a megabyte."""
        return cls(blocks, [(blocks.put(chunk), len(chunk)) for chunk in chunks])

    def chunks(self) -> Iterator[bytes]:
        return (self._blocks.get(id) for id, _ in self.parts)

    def __repr__(self) -> str:
        return f"<{len(self):,} bytes>"


def concatenate(lists: Sequence[list[Any] | Values]) -> list[Any] | Values:
    """Join lists end to end, without reading those that are spilled."""
    if countOf(map(type, lists), list) == len(lists):
        return reduce(iadd, lists, [])
    parts = chain.from_iterable(it.parts if isinstance(it, Values) else [it] for it in lists)
    blocks = next(it._blocks for it in lists if isinstance(it, Values))
    return Values(blocks, [part for part in parts if part])


def spill(values: list[Any] | Values, blocks: Blocks) -> Values:
    """Store in blocks whichever values are not stored yet, and return all of them as `Values`."""

    def store(part: list[Any]) -> Iterator[tuple[bytes, int]]:
        start, step = 0, 64
        while start < len(part):
            some = part[start : start + step]
            data, holds = encode([], some)
            yield blocks.put(data, holds), len(some)
            start += step
            step = max(1, min(_PART_VALUES, step * _PART_BYTES // len(data)))

    parts = values.parts if isinstance(values, Values) else [values]
    return Values(blocks, [it for part in parts for it in ([part] if type(part) is tuple else store(part))])


def in_memory(columns: Columns) -> Columns:
    """Return the rows with a list in place of each `Values`."""
    keys, values = columns
    if Values in map(type, values):
        values = [list(value) if type(value) is Values else value for value in values]
    return keys, values
