"""The packed form of a block, which the kernel writes and merges without making Python objects.

This module reads it in Python, so a store stays readable where the kernel is not built. All numbers are
little-endian.

    block     the byte 1 (a pickle begins with 128), the kind of the keys, the kind of the values,
              `strings` of the keys, then the values
    totals    a `column`, with one integer for each key
    lists     a `column` of their lengths, and a `column` of all their items. A float is its 64 bits. A string
              or a tuple is an index into the `strings` that follow, which hold each distinct one once
    strings   their count in four bytes, a `column` of their lengths, then their bytes
    column    a width in one byte, then the numbers: unsigned if it is 1, 2 or 4, and signed if it is 8

Among `strings`, a `str` is its UTF-8, and an `int` is 2**63 more, in eight bytes with the highest first. A
tuple is its parts: the byte 1 and an `int`, or the byte 2, a `str` and the byte 0. So bytes sort as keys do.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

MARK = b"\1"
TOTAL, STR, INT, TUPLE, FLOAT = range(5)

_FORMATS = {1: "B", 2: "H", 4: "I", 8: "q"}
_PART = rb"(?s)\x01(.{8})|\x02([^\x00]*)\x00"


def _int(data: bytes) -> int:
    if len(data) != 8:
        raise ValueError
    return int.from_bytes(data) - 2**63


def _tuple(data: bytes) -> tuple[Any, ...]:
    parts = re.findall(_PART, data)
    if sum(9 if number else len(text) + 2 for number, text in parts) != len(data):
        raise ValueError
    return tuple(_int(number) if number else text.decode() for number, text in parts)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    @property
    def is_at_end(self) -> bool:
        return self._at == len(self._data)

    def take(self, count: int) -> bytes:
        if not 0 <= count <= len(self._data) - self._at:
            raise ValueError
        self._at += count
        return self._data[self._at - count : self._at]

    def column(self, count: int) -> Sequence[int]:
        [width] = self.take(1)
        return struct.unpack(f"<{count}{_FORMATS[width]}", self.take(count * width))

    def starts(self, count: int, shortest: int) -> list[int]:
        lengths = self.column(count)
        if min(lengths, default=shortest) < shortest:
            raise ValueError
        return list(accumulate(lengths, initial=0))

    def strings(self, kind: int) -> list[Any]:
        starts = self.starts(int.from_bytes(self.take(4), "little"), shortest=0)
        data = self.take(starts[-1])
        if kind == STR and data.isascii():
            text = data.decode()
            return [text[start:stop] for start, stop in pairwise(starts)]
        convert = {STR: bytes.decode, INT: _int, TUPLE: _tuple}[kind]
        return [convert(data[start:stop]) for start, stop in pairwise(starts)]  # type: ignore[operator]

    def lists(self, count: int, kind: int) -> list[Any]:
        starts = self.starts(count, shortest=1)
        numbers = self.column(starts[-1])
        items: list[Any]
        if kind == INT:
            items = list(numbers)
        elif kind == FLOAT:
            items = list(struct.unpack(f"<{len(numbers)}d", struct.pack(f"<{len(numbers)}q", *numbers)))
        else:
            items = list(map(dict(enumerate(self.strings(kind))).__getitem__, numbers))
        return [items[start:stop] for start, stop in pairwise(starts)]


def unpack(data: bytes) -> tuple[list[Any], list[Any]]:
    """Return the keys and the values of a packed block. Raises ValueError if it is damaged."""
    reader = _Reader(data)
    try:
        mark, key_kind, value_kind = reader.take(3)
        keys = reader.strings(key_kind)
        values = (
            list(reader.column(len(keys))) if value_kind == TOTAL else reader.lists(len(keys), value_kind)
        )
        if mark == MARK[0] and reader.is_at_end:
            return keys, values
    except (ValueError, KeyError):
        pass
    raise ValueError("a packed block is damaged")
