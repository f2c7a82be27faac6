"""The built-in reducers, and `Reducer` for your own. All of them run at every level of the tree.

No grouping of the values changes the result of a built-in one.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from mrtree.blocks import folds, sketches, sums
from mrtree.blocks.held import Values
from mrtree.errors import UsageError

__all__ = [
    "Reducer",
    "agg",
    "approx_distinct",
    "approx_quantiles",
    "collect",
    "count",
    "count_distinct",
    "distinct",
    "fields",
    "first",
    "last",
    "max",
    "mean",
    "median",
    "min",
    "most_common",
    "quantiles",
    "stats",
    "sum",
    "top",
]

V = TypeVar("V")
S = TypeVar("S")
R = TypeVar("R")


class Reducer(Generic[V, S, R]):
    """A reducer that runs as a tree, made of three functions.

    `prepare` turns a value into a state, `combine` turns two states into one, and `present` turns the last
    state into the result.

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
        """Reduce these values in this process, without a job."""
        result = self._fold.apply(key, values)
        return list(result) if type(result) is Values else result  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"reducers.{self._name}"


def from_fold(name: str, fold: folds.Fold) -> Reducer[Any, Any, Any]:
    """Wrap a fold as a reducer. `name` goes into cache keys, so it must spell out the fold's parameters."""
    reducer: Reducer[Any, Any, Any] = object.__new__(Reducer)
    reducer._fold, reducer._name = fold, name
    return reducer


def _quantile(ordered: list[Any], share: float) -> Any:
    below, fraction = divmod(share * (len(ordered) - 1), 1)
    low = ordered[int(below)]
    if not fraction or low == (high := ordered[int(below) + 1]):
        return low
    if getattr(getattr(low, "dtype", None), "kind", None) in ("b", "i", "u"):  # NumPy's integers wrap around
        low, high = low.item(), high.item() if hasattr(high, "item") else high
    if fraction == 0.5 and isinstance(low, int | float):
        return (low + high) / 2
    return low + (high - low) * (type(low)(str(fraction)) if type(low).__name__ == "Decimal" else fraction)


def _quantiles(name: str, shares: tuple[float, ...]) -> Reducer[Any, Any, Any]:
    def finish(values: Iterable[Any]) -> Any:
        ordered = sorted(values)
        results = [math.nan] * len(shares) if folds.nans(ordered) else [_quantile(ordered, q) for q in shares]
        return results if len(shares) > 1 else results[0]

    return from_fold(name, folds.Listing(finish))


def _shares(name: str, qs: tuple[float, ...]) -> str:
    """Check the arguments of a reducer of quantiles, and return its name with them."""
    if not qs or not all(isinstance(q, int | float) and 0 <= q <= 1 for q in qs):
        raise UsageError(f"{name} takes numbers from 0 to 1, as in {name}(0.5, 0.95), not {qs!r}")
    return f"{name}({', '.join(map(repr, qs))})"


def _how_many(name: str, k: int) -> str:
    """Check the argument of a reducer that keeps `k` values, and return its name with it."""
    if type(k) is not int or k < 1:
        raise UsageError(f"{name} takes a whole number of at least 1, not {k!r}")
    return f"{name}({k})"


def quantiles(*qs: float) -> Reducer[Any, Any, Any]:
    """Exact quantiles, interpolated as NumPy does. One of `qs` gives a number, and several give a list."""
    return _quantiles(_shares("quantiles", qs), qs)


def approx_quantiles(*qs: float) -> Reducer[Any, Any, Any]:
    """Quantiles within 1% of the value, in bounded memory. The result has the form of `quantiles`."""
    return from_fold(_shares("approx_quantiles", qs), sketches.QuantileSketch(qs))


def top(k: int) -> Reducer[Any, Any, list[Any]]:
    """The `k` largest values, largest first."""
    return from_fold(_how_many("top", k), folds.Top(k))


def most_common(k: int) -> Reducer[Any, Any, list[tuple[Any, int]]]:
    """The `k` most frequent values as `(value, count)`, largest count first, and ties in key order."""
    return from_fold(_how_many("most_common", k), folds.MostCommon(k))


def fields(**named: Reducer[Any, Any, Any]) -> Reducer[Any, Any, dict[str, Any]]:
    """Several reducers of the same values. The result is a dict."""
    if not named or not all(isinstance(reducer, Reducer) for reducer in named.values()):
        raise UsageError(
            "fields takes reducers by name, as in fields(hits=reducers.count, p50=reducers.median)"
        )
    return _by_name("fields", named)


def agg(
    **named: Reducer[Any, Any, Any] | tuple[str, Reducer[Any, Any, Any]],
) -> Reducer[Any, Any, dict[str, Any]]:
    """Several reducers, each of one field of the values, as in pandas' named aggregation.

    In `agg(hits=count, sent=("size", sum))`, `count` gets the whole values, which are dicts or objects, and
    `sum` gets their `size`. A field that is missing or None is left out. The result is a dict.
    """
    example = 'as in agg(hits=reducers.count, sent=("size", reducers.sum))'
    reducers = {}
    for name, given in named.items():
        match given:
            case Reducer():
                reducers[name] = given
            case (str() as field, Reducer() as reducer):
                reducers[name] = from_fold(
                    f"({field!r}, {reducer._name})", folds.OneField(field, reducer._fold)
                )
            case _:
                raise UsageError(f"agg needs a reducer or (field, reducer) for {name}, {example}")
    if not reducers:
        raise UsageError(f"agg takes reducers by name, {example}")
    return _by_name("agg", reducers)


def _by_name(function: str, named: dict[str, Reducer[Any, Any, Any]]) -> Reducer[Any, Any, dict[str, Any]]:
    arguments = ", ".join(f"{name}={reducer._name}" for name, reducer in named.items())
    fold = folds.Fields({name: reducer._fold for name, reducer in named.items()})
    return from_fold(f"{function}({arguments})", fold)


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
count_distinct: Reducer[Any, Any, int] = from_fold("count_distinct", folds.DistinctCount())
approx_distinct: Reducer[Any, Any, int] = from_fold("approx_distinct", sketches.DistinctSketch())
median: Reducer[Any, Any, Any] = _quantiles("median", (0.5,))
