"""Compares two of a user's values, allowing for the rounding of floats."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from numbers import Integral, Number
from typing import Any

_DEEPEST = 30
_SLACK = 4096  # times the precision of the type: what some hundred operations can lose


def same(a: Any, b: Any, scale: float = 0.0, depth: int = 0) -> bool:
    """Return whether two values are equal apart from rounding.

    `scale` is the size of the numbers that they were made from, since a sum near zero has their rounding.
    """
    with suppress(Exception):  # comparing arrays gives an array, not a bool
        if a is b or (a == b) is True:
            return True
    if _is_array(a) and _is_array(b):
        return _same_arrays(a, b, scale)
    if isinstance(a, Number) and isinstance(b, Number):
        return _close(a, b, scale)
    if isinstance(a, str | bytes | Set | type) or depth == _DEEPEST:
        return depth == _DEEPEST  # in a cycle, all that can differ has been compared
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key], scale, depth + 1) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(same(*pair, scale, depth + 1) for pair in zip(a, b, strict=True))
    try:
        return type(a) is type(b) and same(_parts(a), _parts(b), scale, depth + 1)
    except TypeError:
        return False


def scale_of(value: Any, depth: int = 0) -> float:
    """Return the size of the largest finite float in a value."""
    if _is_array(value) and value.dtype.kind == "f":
        return float(abs(value[sys.modules["numpy"].isfinite(value)]).max(initial=0))
    if isinstance(value, list | tuple | Mapping) and depth < 4:
        parts = value.values() if isinstance(value, Mapping) else value
        return max((scale_of(part, depth + 1) for part in parts), default=0.0)
    return abs(value) if isinstance(value, float) and abs(value) < float("inf") else 0.0


def _parts(value: Any) -> list[Any]:
    """Return what pickle would store of an object, since most classes do not define equality."""
    return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)[1:]]


def _close(a: Any, b: Any, scale: float) -> bool:
    if isinstance(a, Integral) and isinstance(b, Integral):
        return bool(a == b)
    if a != a or b != b:
        return bool(a != a and b != b)
    try:
        gap, size = abs(complex(a) - complex(b)), max(abs(complex(a)), abs(complex(b)), scale)
    except OverflowError:
        return False
    return gap <= _SLACK * sys.float_info.epsilon * size < float("inf")


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _same_arrays(a: Any, b: Any, scale: float) -> bool:
    numpy = sys.modules["numpy"]
    if a.shape != b.shape:
        return False
    if a.dtype.kind not in "fc" or b.dtype.kind not in "fc":
        return same(a.tolist(), b.tolist(), scale)
    precision = float(max(numpy.finfo(a.dtype).eps, numpy.finfo(b.dtype).eps))
    slack = precision * (_SLACK if precision < 1e-10 else 64 if precision < 1e-5 else 8)
    return bool(numpy.allclose(a, b, rtol=slack, atol=slack * scale, equal_nan=True))
