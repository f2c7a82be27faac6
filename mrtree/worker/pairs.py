"""Checking the pairs that a call gave, before any of them joins what other calls gave.

Keys and values are checked by whole columns. Only when that fails is the bad one looked for.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import countOf
from typing import Any

from mrtree.blocks import keys as key_order
from mrtree.blocks.codec import Blocks, PickledValues, checked_pickle
from mrtree.blocks.kernel import compiled
from mrtree.blocks.tables import Pairs
from mrtree.blocks.words import WordCounts
from mrtree.errors import CallError
from mrtree.text import brief_repr
from mrtree.worker.errors import explain

CHUNK = 2048  # pairs
CALLS = compiled("mrtree.worker._calls")

_NUMBERS = frozenset({int, float, bool, type(None)})
_RULE = "a mapper returns or yields (key, value) pairs, or returns a mapping or None"
_TABLES = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")


def _checked_pairs(pairs: Iterator[Any], blocks: Blocks) -> Pairs:
    keys: list[Any] = []
    values: list[Any] = []
    for pair in (CALLS.take_pairs(pairs, keys, values, sys.maxsize) or ()) if CALLS else pairs:
        match pair:
            case key, value:  # which no text of two letters matches
                keys.append(key)
                values.append(value)
            case _:
                raise CallError(f"{_RULE}; this one gave {brief_repr(pair)} as a pair")
    return checked_columns(keys, values, blocks)


def checked_columns(keys: Collection[Any], values: Collection[Any], blocks: Blocks) -> Pairs:
    """Make the keys plain and weigh the pairs. Raises `CallError` for a bad key or an unpicklable value."""
    if not keys:
        return Pairs((), (), int, 0, 0)
    if not key_order.all_plain(keys):
        keys = list(map(key_order.plain, keys))
    kind = type(next(iter(values)))
    alike = (kind is int and _are_whole(values)) or countOf(map(type, values), kind) == len(values)
    kinds = {kind} if alike else set(map(type, values))
    pickled = None
    if kinds <= _NUMBERS:
        size = 0
    elif kinds in ({str}, {bytes}):
        size = _text_size(list(values))
    else:
        pickled = pickle_values(list(values), blocks)
        size = 2 * len(pickled.data) + 64 * len(values)  # objects outweigh their pickles
    return Pairs(keys, values, kind if len(kinds) == 1 else None, _key_bytes(next(iter(keys))), size, pickled)


def _are_whole(values: Collection[Any]) -> bool:
    """Return whether all values are integers. Adding them is three times as quick as asking each its type."""
    try:
        return type(sum(values)) is int
    except Exception:
        return False


def _text_size(values: list[Any]) -> int:
    """Return the bytes that strings take. One that many pairs in a row share counts once."""
    if len(values) > 8 and values[0] is values[1] and values[-1] is values[-2]:
        return sum(len(value) + 56 for value, _ in groupby(values))
    return sum(map(len, values)) + 56 * len(values)


def pickle_values(values: list[Any], blocks: Blocks) -> PickledValues:
    """Pickle values for the store. Raises `CallError` if they cannot be stored and read back."""
    try:
        return checked_pickle(values, blocks)
    except Exception as error:
        raise CallError(f"a value cannot be pickled: {explain(error, detailed=False).error}") from None


def _key_bytes(key: Any) -> int:
    if type(key) is tuple:
        return sum(56 + _key_bytes(part) for part in key)
    return max(len(key) - 24, 0) if type(key) in (str, bytes) else 0


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Test for a class of an optional library, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _pairs_of(result: Any) -> Iterable[Any]:
    """Return the pairs of a mapper's result, or raise if it is not a kind of thing that has pairs."""
    if isinstance(result, Iterator | list):
        return result
    if isinstance(result, Mapping):
        return result.items()
    if _is_instance(result, "pandas", "Series"):
        return _series_pairs(result)
    if any(_is_instance(result, *table) for table in _TABLES):
        raise CallError(f'{_RULE}; this one returned a table. Set emits="records", or zip two of its columns')
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise CallError(f"{_RULE}; this one returned {type(result).__name__} {brief_repr(result)}")
    if type(result) is tuple and len(result) == 2 and not all(isinstance(it, tuple | list) for it in result):
        raise CallError(f"{_RULE}; this one returned a single pair. Yield it, or return it in a list")
    return result


def _series_pairs(series: Any) -> Iterable[Any]:
    """Return the pairs of a pandas Series: its index and its values, unless the values are pairs."""
    values = series.tolist()
    is_numbered = series.index.dtype.kind in "iu" and series.index.name is None
    if is_numbered and values and all(type(value) in (tuple, list) and len(value) == 2 for value in values):
        return values  # type: ignore[no-any-return]  # as `table.apply(make_pair, axis=1)` gives
    return zip(series.index.tolist(), values, strict=True)


def chunks(result: Any, blocks: Blocks) -> Iterator[Pairs]:
    """Yield all that a call returned, checked. The user's code may run, and raise, as this is iterated.

    A dict is not copied, so it must be used before the next call: a mapper may return it again, refilled.
    """
    if result is None:
        return
    if type(result) is WordCounts:
        result = result.as_dict()
    if isinstance(result, dict) and len(result) <= 16 * CHUNK:
        yield checked_columns(result, result.values(), blocks)
        return
    rest, size = iter(_pairs_of(result)), 64
    while (chunk := _checked_pairs(islice(rest, size), blocks)).keys:
        yield chunk
        size = max(1, min(4 * CHUNK, 8 * size, size * (2 << 20) // chunk.weight))
