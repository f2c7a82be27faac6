"""Gathering pairs by key in memory. The loops over pairs are most of a quick job's time.

They are plain `for` loops, which measure faster than `map` and `zip` driven from C.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from operator import countOf
from typing import Any, NamedTuple

from mrtree.blocks.codec import Columns
from mrtree.blocks.folds import Broken, Count, Fold, Listing
from mrtree.blocks.keys import in_order

FULL = 32 << 20
_KEY_BYTES = 110  # a slot in a dict, and a short key
_MOST_KEYS = 130_000  # sorting a table takes as much memory again
_LIST_BYTES = 90
_LIFT_AT = 32_000  # values; so many are still in the processor's cache

# Words the failure of a fold.
Explain = Callable[[BaseException], Broken]


class Pairs(NamedTuple):
    """Pairs that are known to be fit for a table. `keys` may be a dict, with `values` its own."""

    keys: Collection[Any]
    values: Collection[Any]
    kind: type | None  # of every value, if they have the same
    key_bytes: int  # of one key, beyond a short one's
    value_bytes: int  # of all values, beyond their slots. Numbers count for nothing

    @property
    def weight(self) -> int:
        return len(self.keys) * (_KEY_BYTES + self.key_bytes) + self.value_bytes


def all_ints(values: Collection[Any]) -> bool:
    return countOf(map(type, values), int) == len(values)


def add_up(totals: defaultdict[Any, int], keys: Iterable[Any], values: Iterable[int]) -> None:
    for key, value in keys.items() if isinstance(keys, dict) else zip(keys, values, strict=False):
        totals[key] += value


def group(groups: defaultdict[Any, list[Any]], keys: Iterable[Any], values: Iterable[Any]) -> None:
    for key, value in zip(keys, values, strict=False):
        groups[key].append(value)


def sorted_columns(table: dict[Any, Any]) -> Columns:
    keys = in_order(table)
    return keys, list(map(table.__getitem__, keys))


def joined(fold: Fold, states: list[Any], explain: Explain) -> Any:
    if len(states) == 1:
        return states[0]
    if Broken in map(type, states):
        return next(state for state in states if type(state) is Broken)
    try:
        return fold.join(states)
    except Exception as error:
        return explain(error)


class RowBuffer:
    """The table of a stage that keeps its input's order."""

    def __init__(self) -> None:
        self._columns: Columns = [], []
        self._weight = 0

    def __bool__(self) -> bool:
        return bool(self._columns[0])

    @property
    def full(self) -> bool:
        return self._weight > FULL // 4

    def add(self, pairs: Pairs) -> None:
        self._columns[0].extend(pairs.keys)
        self._columns[1].extend(pairs.values)
        self._weight += pairs.weight

    def columns(self) -> Columns:
        return self._columns


class CombineTable:
    """A state for each key. Of equal keys, such as 1 and 1.0, the first to come stays."""

    def __init__(self, fold: Fold, explain: Explain) -> None:
        self._fold, self._explain = fold, explain
        self._states: defaultdict[Any, Any] = defaultdict(int)
        self._waiting: defaultdict[Any, list[Any]] = defaultdict(list)  # values that came after the states
        self._count = 0  # of the values that wait
        self._adding = fold.adds
        self._floats = True  # whether all those are floats
        self._key_bytes = self._value_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._states or self._waiting)

    @property
    def full(self) -> bool:
        keys = (len(self._states) + len(self._waiting)) * (_KEY_BYTES + self._key_bytes)
        lists = (len(self._waiting) + (0 if self._adding else len(self._states))) * _LIST_BYTES
        return keys + lists + self._value_bytes > FULL or len(self._states) > _MOST_KEYS

    def add(self, pairs: Pairs) -> None:
        self._key_bytes = max(self._key_bytes, pairs.key_bytes)
        if isinstance(self._fold, Count):
            Counter.update(self._states, iter(pairs.keys))  # type: ignore[call-overload]
            return
        self._adding &= pairs.kind is int
        if self._adding:
            add_up(self._states, pairs.keys, pairs.values)
            return
        group(self._waiting, pairs.keys, pairs.values)
        self._count += len(pairs.keys)
        self._floats &= pairs.kind is float
        if self._fold.grows:
            self._value_bytes += len(pairs.keys) * 8 + (pairs.value_bytes or len(pairs.keys) * 24)
        else:
            self._value_bytes += pairs.value_bytes
            if self._count > max(_LIFT_AT, 8 * len(self._waiting)):
                self._lift()

    def add_states(self, keys: Collection[Any], states: Collection[Any]) -> None:
        """Join ready-made states to those of their keys, after all values so far."""
        if isinstance(self._fold, Listing):
            for key, values in zip(keys, states, strict=True):
                self._waiting[key] += values
                self._value_bytes += 32 * len(values)
            return
        self._lift()
        self._adding = self._adding and all_ints(states)
        own = self._states
        for key, state in zip(keys, states, strict=True):
            own[key] = joined(self._fold, [own[key], state], self._explain) if key in own else state

    def columns(self) -> Columns:
        if isinstance(self._fold, Listing):
            return sorted_columns(self._waiting)
        self._lift()
        return sorted_columns(self._states)

    def _lift(self) -> None:
        states, fold = self._states, self._fold
        lift = fold.lift_floats if self._floats else fold.lift
        for key, values in self._waiting.items():
            try:
                state = lift(values)
            except Exception as error:
                state = self._explain(error)
            states[key] = joined(fold, [states[key], state], self._explain) if key in states else state
        self._waiting.clear()
        self._count = 0
