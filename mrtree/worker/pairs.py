"""Checking what a call gave, before any of it joins what other calls gave.

Keys and values are checked by whole columns, in C. Only when that fails is the guilty one looked for.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import countOf
from typing import Any

from mrtree.blocks import keys as key_order
from mrtree.blocks.codec import Blocks, checked_size
from mrtree.blocks.tables import Pairs
from mrtree.errors import CallError
from mrtree.text import brief_repr
from mrtree.worker.errors import explain

CHUNK = 2048

_NUMBERS = {int, float, bool, type(None)}
_RULE = "a mapper returns or yields (key, value) pairs, or returns a mapping or None"


def _checked(pairs: Iterable[Any], blocks: Blocks) -> Pairs:
    keys, values = [], []
    for pair in pairs:
        match pair:
            case key, value:  # which no text of two letters matches
                keys.append(key)
                values.append(value)
            case _:
                raise CallError(f"{_RULE}; this one gave {brief_repr(pair)} as a pair")
    return checked_columns(keys, values, blocks)


def checked_columns(keys: Collection[Any], values: Collection[Any], blocks: Blocks) -> Pairs:
    if not keys:
        return Pairs((), (), int, 0, 0)
    if not key_order.all_plain(keys):
        keys = list(map(key_order.plain, keys))
    kind = type(next(iter(values)))
    alike = (kind is int and _are_whole(values)) or countOf(map(type, values), kind) == len(values)
    kinds = {kind} if alike else set(map(type, values))
    if kinds <= _NUMBERS:
        size = 0
    elif kinds in ({str}, {bytes}):
        size = _text_size(list(values))
    else:
        size = 2 * stored_size(list(values), blocks) + 64 * len(values)  # objects outweigh their pickles
    return Pairs(keys, values, kind if len(kinds) == 1 else None, _key_bytes(next(iter(keys))), size)


def _are_whole(values: Collection[Any]) -> bool:
    """Adding them up is three times as quick as looking at each one's type."""
    try:
        return type(sum(values)) is int
    except Exception:
        return False


def _text_size(values: list[Any]) -> int:
    """One object that many pairs in a row share, as an input's name is, takes its room once."""
    if len(values) > 8 and values[0] is values[1] and values[-1] is values[-2]:
        return sum(len(value) + 56 for value, _ in groupby(values))
    return sum(map(len, values)) + 56 * len(values)


def stored_size(values: list[Any], blocks: Blocks) -> int:
    try:
        return checked_size(values, blocks)
    except Exception as error:
        raise CallError(f"a value cannot be pickled: {explain(error, detailed=False).error}") from None


def _key_bytes(key: Any) -> int:
    if type(key) is tuple:
        return sum(56 + _key_bytes(part) for part in key)
    return max(len(key) - 24, 0) if type(key) in (str, bytes) else 0


def chunks(result: Any, blocks: Blocks) -> Iterator[Pairs]:
    """All that a call returned, checked. The user's code may run, and raise, as this is iterated.

    A dict is not copied, so it must be used before the next call: a mapper may return it again, refilled.
    """
    if result is None:
        return
    if isinstance(result, dict) and len(result) <= 16 * CHUNK:
        yield checked_columns(result, result.values(), blocks)
        return
    if isinstance(result, Mapping):
        result = result.items()
    elif isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise CallError(f"{_RULE}; this one returned {type(result).__name__} {brief_repr(result)}")
    elif (
        type(result) is tuple and len(result) == 2 and not all(isinstance(it, tuple | list) for it in result)
    ):
        raise CallError(f"{_RULE}; this one returned a single pair. Yield it, or return it in a list")
    rest, size = iter(result), 64
    while (chunk := _checked(islice(rest, size), blocks)).keys:
        yield chunk
        size = max(1, min(4 * CHUNK, 8 * size, size * (2 << 20) // chunk.weight))
