"""Which values can be keys, and their one total order.

None < numbers and booleans < strings < bytes < dates < naive datetimes < aware datetimes < tuples.
Within a kind the order is Python's, so a native comparison that succeeds always agrees with `rank`.
"""

import numbers
import sys
from collections.abc import Collection
from datetime import date, datetime
from itertools import chain
from operator import countOf, ne
from typing import Any

from mrtree.errors import CallError

_PLAIN = frozenset({str, int, bool, bytes, type(None), date, datetime})
_RANKS = {type(None): 0, str: 2, bytes: 3, date: 4}
_DEEPEST = 32

Rank = tuple[Any, ...]


def rank(key: Any) -> Rank:
    """Return what a key sorts by among keys of any kinds."""
    kind = type(key)
    if kind is tuple:
        return 7, tuple(map(rank, key))
    if kind is datetime:
        return 5 if key.utcoffset() is None else 6, key
    return _RANKS.get(kind, 1), key


def in_order(keys: Collection[Any]) -> list[Any]:
    """Return plain keys in their total order."""
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=rank)


def all_plain(keys: Collection[Any], depth: int = 0) -> bool:
    """Return whether `plain` would change none of the keys. It sees every pair, so it has no Python loop."""
    if countOf(map(type, keys), str) == len(keys):
        return True
    kinds = set(map(type, keys))
    if kinds == {tuple}:
        return depth < _DEEPEST and all_plain(list(chain.from_iterable(keys)), depth + 1)
    return kinds <= _PLAIN or (kinds - _PLAIN == {float} and not any(map(ne, keys, keys)))


def plain(key: Any, depth: int = 0) -> Any:
    """Return a key in the standard library's own types. Raises `CallError` if it cannot be a key."""
    if type(key) in _PLAIN:
        return key
    if (numpy := sys.modules.get("numpy")) and isinstance(key, numpy.generic):
        if isinstance(key, numpy.datetime64) and key == (coarse := key.astype("datetime64[us]")):
            return coarse.item() if isinstance(key.item(), int) else key.item()  # nanoseconds give an int
        if isinstance(key, numpy.datetime64 | numpy.timedelta64):
            raise CallError(f"{key!r} cannot be a key; make it a date or a number")
        key = key.item()
    match key:
        case bool():
            return key
        case str():
            return str.__str__(key)
        case bytes():
            return bytes(key)
        case int():
            return int(key)
        case numbers.Number() if not isinstance(key, complex):
            if key != key:
                raise CallError("a key is NaN, which equals nothing")
            return float(key) if isinstance(key, float) else key
        case datetime():
            if getattr(key, "nanosecond", 0):  # of pandas. Cutting it would join keys that differ
                raise CallError(f"{key!r} cannot be a key; round it to microseconds, or make it a number")
            return datetime.combine(key.date(), key.timetz())
        case date():
            return date(key.year, key.month, key.day)
        case tuple():
            if depth == _DEEPEST:
                raise CallError(f"a key is nested more than {_DEEPEST} deep")
            return tuple(plain(part, depth + 1) for part in key)
    raise CallError(
        f"a key cannot be a {type(key).__name__}; "
        "use a str, number, bool, bytes, None, date or tuple of these"
    )
