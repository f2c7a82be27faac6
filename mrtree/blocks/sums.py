"""Folds for sums and means. A sum of floats is correctly rounded, however they were grouped.

A state is an `int`, or a tuple of three:

    whole    the sum of the integers
    floats   a few floats whose exact sum is that of all the floats
    others   values that are neither, such as arrays. Adding them may round, so they wait for `seal`
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import repeat
from operator import add, countOf
from typing import Any

from mrtree.blocks.codec import Blocks
from mrtree.blocks.folds import Count, Extreme, Fields, Fold, in_groups
from mrtree.blocks.held import concatenate, spill

_FEW = 4
_DECIMAL_DIGITS = 1000  # Python's default would round a sum to 28


def _compress(whole: Any, floats: Sequence[float]) -> tuple[Any, tuple[float, ...]]:
    """Return an integer part and a few floats that have exactly the same total as the arguments."""
    if len(floats) <= _FEW:
        return whole, tuple(floats)
    try:
        parts, terms = [math.fsum(floats)], list(floats)
        while math.isfinite(parts[0]):
            terms.append(-parts[-1])
            if not (rest := math.fsum(terms)):
                break
            parts.append(rest)
    except (OverflowError, ValueError):  # past the largest float on the way, or inf - inf
        return _exact(whole, floats), (_unbounded(floats),)
    return whole, tuple(parts)


def _exact(whole: Any, floats: Sequence[float]) -> Any:
    """Return the exact total of the finite numbers, as a `Fraction`."""
    from fractions import Fraction

    return sum(map(Fraction, filter(math.isfinite, floats)), whole)


def _unbounded(floats: Sequence[float]) -> float:
    """Return the sum of the infinities and NaNs among the floats, or 0 if there are none."""
    return sum((value for value in floats if not math.isfinite(value)), 0.0)


def _quotient(whole: Any, floats: Sequence[float], divisor: int) -> float:
    """Return the exact total divided by `divisor`, rounded once."""
    numerator, denominator = whole.as_integer_ratio()
    try:
        for top, bottom in map(float.as_integer_ratio, floats):  # every denominator is a power of two
            if bottom > denominator:
                numerator, denominator = numerator * (bottom // denominator), bottom
            numerator += top * (denominator // bottom)
    except (OverflowError, ValueError):
        return math.nan if math.isnan(unbounded := _unbounded(floats)) else unbounded
    try:
        return float(numerator / (denominator * divisor))
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


class Sum(Fold):
    """The sum of the values. The module's docstring describes its states."""

    form, adds = "sum", True

    def lift(self, values: list[Any]) -> Any:
        kind = type(values[0])
        if kind in (int, float) and countOf(map(type, values), kind) == len(values):
            return sum(values) if kind is int else self.lift_floats(values)
        numpy = sys.modules.get("numpy")
        whole, floats, others = 0, [], []
        for value in values:
            if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biuf":
                value = value.item()
            if isinstance(value, int):
                whole += value
            elif isinstance(value, float):
                floats.append(float(value))
            elif hasattr(type(value), "__add__"):
                others.append(value)
            else:
                raise TypeError(f"a value of type {type(value).__name__} cannot be summed")
        return (*_compress(whole, floats), others) if floats or others else whole

    def lift_floats(self, values: list[float]) -> Any:
        return (*_compress(0, values), [])

    def join(self, states: list[Any]) -> Any:
        whole, floats, others = 0, [], []
        for state in states:
            if type(state) is int:
                whole += state
            else:
                whole += state[0]
                floats += state[1]
                if state[2]:
                    others.append(state[2])
        return (*_compress(whole, floats), concatenate(others)) if floats or others else whole

    def is_sealed(self, states: Sequence[Any]) -> bool:
        return all(type(state) is int or not state[2] for state in states)

    def seal(self, key: Any, state: Any, leaf: bool) -> Any:
        if type(state) is int or not state[2]:
            return state
        # In groups, or joining lists and Counters would take quadratic time.
        return state[0], state[1], [in_groups(state[2], 8, _add_all)]

    def present(self, key: Any, state: Any) -> Any:
        if type(state) is int:
            return state
        whole, floats, others = state
        if not floats:
            number = whole
        elif not whole and all(abs(value) < 1e300 for value in floats):
            number = math.fsum(floats) + 0.0
        else:
            number = _quotient(whole, floats, 1)
        if not others:
            return number
        [other] = others
        return _plus(other, number) if whole or floats else other

    def empty(self) -> int:
        return 0

    def spill(self, state: Any, blocks: Blocks) -> Any:
        return state if type(state) is int or not state[2] else (*state[:2], spill(state[2], blocks))


def _add_all(values: list[Any]) -> Any:
    if isinstance(values[0], str | bytes):
        raise TypeError(f"text cannot be summed; convert {values[0][:40]!r} with int() or float()")
    return reduce(_plus if _is_decimal(values[0]) else add, _without_overflow(values))


def _is_decimal(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("decimal"), "Decimal", ()))


def _plus(a: Any, b: Any) -> Any:
    if not _is_decimal(a):
        return a + b
    with sys.modules["decimal"].localcontext(prec=_DECIMAL_DIGITS):
        return a + b


def _without_overflow(values: list[Any]) -> list[Any]:
    """Give arrays of integers a type that holds their sum, since `+` wraps around in silence."""
    if not (sys.modules.get("numpy") or sys.modules.get("polars")):
        return values
    bound = sum(_magnitude(value) for value in values if _kind(value) in ("i", "u"))
    values = list(map(_widened, values))
    if len(values) > 1 and bound >= 2**63:
        return [value.astype(object) if _kind(value) in ("i", "u") else value for value in values]
    return values


def _kind(value: Any) -> str | None:
    """Return the letter for the type of the elements of a NumPy array or a pandas Series."""
    return getattr(getattr(value, "dtype", None), "kind", None)


def _magnitude(integers: Any) -> int:
    """Return a number that no element's absolute value exceeds."""
    if integers.dtype.itemsize < 8:
        return 2**32
    try:
        return max(int(integers.max()), -int(integers.min()))
    except Exception:  # it is empty, or every element is masked or missing
        return 0


def _widened(value: Any) -> Any:
    """Return an array with 64 bits for each integer or bool, and 32 for each float16."""
    kind, library = _kind(value), type(value).__module__.partition(".")[0]
    if kind in ("b", "i", "u") and value.dtype.itemsize < 8:
        return value.astype("Int64" if hasattr(value.dtype, "na_value") else "int64")
    if kind == "f" and value.dtype.itemsize < 4:
        return value.astype("float32")
    if library == "pandas" and hasattr(value, "columns"):
        return value.apply(_widened)
    if library == "polars" and hasattr(value, "cast"):
        polars = sys.modules["polars"]
        narrow = (
            polars.Boolean,
            *(getattr(polars, f"{it}{bits}") for it in ("Int", "UInt") for bits in (8, 16, 32)),
        )
        if hasattr(value, "columns"):
            return value.cast(dict.fromkeys(narrow, polars.Int64))
        return value.cast(polars.Int64) if value.dtype in narrow else value
    if isinstance(value, Counter) and any(map(hasattr, set(map(type, value.values())), repeat("dtype"))):
        counts: Any = value
        return Counter(
            {key: count.item() if _kind(count) and not count.ndim else count for key, count in counts.items()}
        )
    return value


class Mean(Fields):
    """The mean of the values: their exact sum divided by their count."""

    def __init__(self, **more: Fold) -> None:
        super().__init__({"count": Count(), "sum": Sum(), **more})

    def present(self, key: Any, state: Any) -> Any:
        count, total = state[:2]
        if type(total) is int:
            return total / count
        if not total[2]:
            return _quotient(total[0], total[1], count)
        array = Sum().present(key, total)
        if _kind(array) == "O" and set(
            map(type, array.to_numpy() if hasattr(array, "to_numpy") else array.flat)
        ) == {int}:
            return (array / count).astype(float)  # its sum was too large for 64 bits
        return array / count

    def empty(self) -> Any:
        return None


class Stats(Mean):
    """The count, sum, least, greatest and mean of the values, as a dict."""

    def __init__(self) -> None:
        super().__init__(min=Extreme(min), max=Extreme(max))

    def present(self, key: Any, state: Any) -> Any:
        return Fields.present(self, key, state) | {"mean": super().present(key, state)}

    def empty(self) -> Any:
        return Fields.empty(self) | {"mean": None}
