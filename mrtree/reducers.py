"""Reducers that run as a tree. The built-in ones are exact: no grouping of the values changes a result."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from mrtree.blocks import folds, sums
from mrtree.blocks.held import Values
from mrtree.errors import UsageError

__all__ = [
    "Reducer",
    "collect",
    "count",
    "distinct",
    "fields",
    "first",
    "last",
    "max",
    "mean",
    "median",
    "min",
    "quantiles",
    "stats",
    "sum",
    "top",
]

V = TypeVar("V")
S = TypeVar("S")
R = TypeVar("R")


class Reducer(Generic[V, S, R]):
    """`prepare` makes a state of one value, `combine` one state of two, and `present` the result of the last.

    `combine` gets its states in input order. It must be associative, but need not commute.
    """

    def __init__(
        self, prepare: Callable[[V], S], combine: Callable[[S, S], S], present: Callable[[S], R]
    ) -> None:
        if not all(map(callable, (prepare, combine, present))):
            raise UsageError("a Reducer takes three functions: prepare, combine and present")
        self._fold: folds.Fold = folds.Aggregating(prepare, combine, present)
        self._name = "Reducer(...)"

    def __call__(self, key: Any, values: Iterable[V]) -> R:
        """The result for these values, here and now."""
        result = self._fold.apply(key, values)
        return list(result) if type(result) is Values else result  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"reducers.{self._name}"


def from_fold(name: str, fold: folds.Fold) -> Reducer[Any, Any, Any]:
    """Unless the fold runs the user's code, `name` is its fingerprint, and so must spell its parameters."""
    reducer: Reducer[Any, Any, Any] = object.__new__(Reducer)
    reducer._fold, reducer._name = fold, name
    return reducer


def _quantile(ordered: list[Any], share: float) -> Any:
    below, fraction = divmod(share * (len(ordered) - 1), 1)
    low = ordered[int(below)]
    if not fraction or low == (high := ordered[int(below) + 1]):
        return low
    if fraction == 0.5 and isinstance(low, int | float):
        return (low + high) / 2
    return low + (high - low) * (type(low)(str(fraction)) if type(low).__name__ == "Decimal" else fraction)


def _quantiles(name: str, shares: tuple[float, ...]) -> Reducer[Any, Any, Any]:
    def finish(values: Iterable[Any]) -> Any:
        ordered = sorted(values)
        results = [math.nan] * len(shares) if folds.nans(ordered) else [_quantile(ordered, q) for q in shares]
        return results if len(shares) > 1 else results[0]

    return from_fold(name, folds.Listing(finish))


def quantiles(*qs: float) -> Reducer[Any, Any, Any]:
    """Each between 0 and 1, interpolated as NumPy does. One gives a number, and several give a list."""
    if not qs or not all(isinstance(q, int | float) and 0 <= q <= 1 for q in qs):
        raise UsageError(f"quantiles takes numbers from 0 to 1, as in quantiles(0.5, 0.95), not {qs!r}")
    return _quantiles(f"quantiles({', '.join(map(repr, qs))})", qs)


def top(k: int) -> Reducer[Any, Any, list[Any]]:
    """The `k` largest values, largest first."""
    if type(k) is not int or k < 1:
        raise UsageError(f"top takes a whole number of at least 1, not {k!r}")
    return from_fold(f"top({k})", folds.Top(k))


def fields(**named: Reducer[Any, Any, Any]) -> Reducer[Any, Any, dict[str, Any]]:
    """Several reducers of the same values, as a dict."""
    if not named or not all(isinstance(reducer, Reducer) for reducer in named.values()):
        raise UsageError(
            "fields takes reducers by name, as in fields(hits=reducers.count, p50=reducers.median)"
        )
    name = f"fields({', '.join(f'{name}={reducer._name}' for name, reducer in named.items())})"
    fold = folds.Fields({name: reducer._fold for name, reducer in named.items()})
    return from_fold(name, fold)


sum: Reducer[Any, Any, Any] = from_fold("sum", sums.Sum())
count: Reducer[Any, Any, int] = from_fold("count", folds.Count())
min: Reducer[Any, Any, Any] = from_fold("min", folds.Extreme(builtins.min))
max: Reducer[Any, Any, Any] = from_fold("max", folds.Extreme(builtins.max))
mean: Reducer[Any, Any, Any] = from_fold("mean", sums.Mean())
stats: Reducer[Any, Any, dict[str, Any]] = from_fold("stats", sums.Stats())
first: Reducer[Any, Any, Any] = from_fold("first", folds.Pick(0))
last: Reducer[Any, Any, Any] = from_fold("last", folds.Pick(-1))
collect: Reducer[Any, Any, list[Any]] = from_fold("collect", folds.Listing())
distinct: Reducer[Any, Any, set[Any]] = from_fold("distinct", folds.Distinct())
median: Reducer[Any, Any, Any] = _quantiles("median", (0.5,))
