"""Exact sums: that of any floats is the correctly rounded one, however they were grouped.

A state is an `int`, or a tuple of three:

    whole    the sum of the integers
    floats   a few floats whose exact sum is that of all the floats
    others   values that are neither, such as arrays. Adding them may round, so they wait for `seal`
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import reduce
from operator import add, countOf
from typing import Any

from mrtree.blocks.codec import Blocks
from mrtree.blocks.folds import Count, Extreme, Fields, Fold, in_groups
from mrtree.blocks.held import concatenate, spill

_FEW = 4


def _compress(whole: Any, floats: Sequence[float]) -> tuple[Any, tuple[float, ...]]:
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
    from fractions import Fraction

    return sum(map(Fraction, filter(math.isfinite, floats)), whole)


def _unbounded(floats: Sequence[float]) -> float:
    """inf, -inf or NaN if the sum is, whatever the finite values are. Else 0."""
    return sum((value for value in floats if not math.isfinite(value)), 0.0)


def _quotient(whole: Any, floats: Sequence[float], divisor: int) -> float:
    if unbounded := _unbounded(floats):
        return math.nan if math.isnan(unbounded) else unbounded
    exact = _exact(whole, floats)
    try:
        return float(exact / divisor)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


class Sum(Fold):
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
        return other + number if whole or floats else other

    def spill(self, state: Any, blocks: Blocks) -> Any:
        return state if type(state) is int or not state[2] else (*state[:2], spill(state[2], blocks))


def _add_all(values: list[Any]) -> Any:
    if isinstance(values[0], str | bytes):
        raise TypeError(f"text cannot be summed; convert {values[0][:40]!r} with int() or float()")
    return reduce(add, values)


class Mean(Fields):
    def __init__(self, **more: Fold) -> None:
        super().__init__({"count": Count(), "sum": Sum(), **more})

    def present(self, key: Any, state: Any) -> Any:
        count, total = state[:2]
        if type(total) is int or total[2]:
            return Sum().present(key, total) / count
        return _quotient(total[0], total[1], count)


class Stats(Mean):
    def __init__(self) -> None:
        super().__init__(min=Extreme(min), max=Extreme(max))

    def present(self, key: Any, state: Any) -> Any:
        return Fields.present(self, key, state) | {"mean": super().present(key, state)}
