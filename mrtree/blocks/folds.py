"""Folds: how the values of one key are reduced on their way up the tree.

Where a task ends, or a table fills, depends on timing, and the result must not. So a fold has these steps:

- `lift` makes a state from values, and `join` makes one state from several. They may be applied anywhere,
  because `join([lift(a), lift(b)])` is exactly `lift(a + b)`.
- `seal` is applied once for each shard, to all of its values. Whatever depends on grouping happens here,
  which includes all of the user's code. Until then such values wait in a list.
- `present` makes the result from the root's state.

No method changes a value or a state that it is given. A pickled `Job` is hashed into cache keys, so the names
and instance attributes of these classes must stay as they are.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, compress, islice, repeat
from operator import countOf, is_not, ne
from typing import Any

from mrtree.blocks.codec import Blocks
from mrtree.blocks.held import Values, concatenate, spill
from mrtree.blocks.keys import all_plain, in_order, plain
from mrtree.errors import CallError

_ANY_NAN = b"\0mrtree: NaN"  # stands for every NaN in a set


@dataclass(frozen=True)
class Broken:
    """The state of a key whose fold failed. It absorbs every state that it is joined with."""

    error: str
    detail: str = ""
    reported: bool = False


class Fold:
    """The base of all folds. By default a value is its own state, and a state is its own result."""

    revision = 1  # raised by hand when the fold's results change, so that stored ones are made again
    form = ""  # names the form of the states. Stored states are reused only by a fold of the same form
    grows = False  # whether a state grows with the number of its values
    adds = False  # whether states that are all `int` are joined by adding, and presented as they are
    runs_user_code = False
    is_plain = False  # whether a state is the result as it is

    def lift(self, values: list[Any]) -> Any:
        """Return the state of one or more consecutive values."""
        return self.join(values)

    def lift_floats(self, values: list[float]) -> Any:
        """Do what `lift` does, for values that are known to be floats."""
        return self.lift(values)

    def join(self, states: list[Any]) -> Any:
        """Return the state of consecutive states."""
        raise NotImplementedError

    def is_sealed(self, states: Sequence[Any]) -> bool:
        """Return whether a leaf's `seal` would change none of these states."""
        return True

    def seal(self, key: Any, state: Any, leaf: bool) -> Any:
        """Return the state that a shard keeps, from the join of all that is below it."""
        return state

    def present(self, key: Any, state: Any) -> Any:
        """Return the result of a sealed state."""
        return state

    def empty(self) -> Any:
        """Return the result of no values at all, as for a field that no value has."""
        return None

    def spill(self, state: Any, blocks: Blocks) -> Any:
        """Return the same state, with any long list in it moved to blocks of its own."""
        return state

    def apply(self, key: Any, values: Iterable[Any]) -> Any:
        """Return the result for a key whose values are all in one leaf."""
        return self.present(key, self.seal(key, self.lift(list(values)), leaf=True))


class Count(Fold):
    """The number of values."""

    form, adds = "count", True

    def lift(self, values: list[Any]) -> int:
        return len(values)

    def join(self, states: list[int]) -> int:
        return sum(states)

    def empty(self) -> int:
        return 0


class Pick(Fold):
    """The first value or the last."""

    def __init__(self, index: int) -> None:
        self.form, self._index = f"pick {index}", index

    def join(self, states: list[Any]) -> Any:
        return states[self._index]


def nans(values: Collection[Any]) -> list[Any]:
    """Return a list of the first NaN among the values, or an empty one."""
    return list(islice(compress(values, map(ne, values, values)), 1))


class Extreme(Fold):
    """The least or the greatest value. Any NaN is the result, whereas Python's `min` depends on its place."""

    def __init__(self, choose: Callable[[list[Any]], Any]) -> None:
        self.form, self._choose = choose.__name__, choose

    def join(self, states: list[Any]) -> Any:
        return self._choose(nans(states) or states)


class Distinct(Fold):
    """The set of the values."""

    form, grows = "distinct", True

    def lift(self, values: list[Any]) -> set[Any]:
        return set(values)

    def join(self, states: list[set[Any]]) -> set[Any]:
        return set().union(*states)

    def empty(self) -> Any:
        return set()


class DistinctCount(Distinct):
    """The number of distinct values. All NaNs count as one, although none equals another."""

    form = "distinct, one NaN"

    def lift(self, values: list[Any]) -> set[Any]:
        distinct = set(values)
        if nans(distinct) or any(issubclass(kind, tuple) for kind in set(map(type, distinct))):
            return set(map(_with_one_nan, distinct))
        return distinct

    def present(self, key: Any, state: Any) -> int:
        return len(state)

    def empty(self) -> int:
        return 0


def _with_one_nan(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_with_one_nan, value))
    try:
        return value if value == value else _ANY_NAN
    except TypeError:  # pandas's NA, which is neither equal to itself nor unequal
        return value


class MostCommon(Fold):
    """The most frequent values with their counts. A state has the count of every value."""

    form, grows = "counts", True

    def __init__(self, count: int) -> None:
        self._count = count

    def lift(self, values: list[Any]) -> dict[Any, int]:
        try:  # ties are put in the order of keys, so the values must be fit to be keys
            return dict(Counter(values if all_plain(values) else map(plain, values)))
        except CallError as error:
            raise TypeError(f"most_common counts values that could be keys, and {error}") from None

    def join(self, states: list[dict[Any, int]]) -> dict[Any, int]:
        total = states[0].copy()
        for counts in states[1:]:
            for value, count in counts.items():
                total[value] = total.get(value, 0) + count
        return total

    def present(self, key: Any, state: Any) -> list[tuple[Any, int]]:
        least = heapq.nlargest(self._count, state.values())[-1]
        candidates = in_order([value for value, count in state.items() if count >= least])
        candidates.sort(key=state.__getitem__, reverse=True)  # this keeps the order of ties
        return [(value, state[value]) for value in candidates[: self._count]]

    def empty(self) -> list[Any]:
        return []


class Top(Fold):
    """The largest values, largest first."""

    def __init__(self, count: int) -> None:
        self.form, self._count = f"top {count}", count
        self.grows = count > 100

    def lift(self, values: list[Any]) -> list[Any]:
        if nans(values):
            raise ValueError("NaN has no place among the largest values")
        return heapq.nlargest(self._count, values)

    def join(self, states: list[list[Any]]) -> list[Any]:
        return heapq.nlargest(self._count, chain.from_iterable(states))

    def empty(self) -> list[Any]:
        return []


class Listing(Fold):
    """A list of all the values in input order, or what `finish` makes of that list."""

    form, grows = "list", True

    def __init__(self, finish: Callable[[Iterable[Any]], Any] | None = None) -> None:
        self._finish = finish
        self.is_plain = finish is None

    def lift(self, values: list[Any]) -> list[Any]:
        return values

    def join(self, states: list[Any]) -> list[Any] | Values:
        return concatenate(states)

    def present(self, key: Any, state: Any) -> Any:
        return self._finish(state) if self._finish else state

    def empty(self) -> list[Any] | None:
        return [] if self.is_plain else None

    def spill(self, state: Any, blocks: Blocks) -> Values:
        return spill(state, blocks)


def in_groups(values: Iterable[Any], width: int, combine: Callable[[list[Any]], Any]) -> Any:
    """Combine at most `width` values at a time, level by level, holding one group for each level."""
    rest = iter(values)
    levels: list[list[Any]] = [[]]
    while group := list(islice(rest, width)):
        levels[0].append(combine(group))
        for height, level in enumerate(levels):
            if len(level) < width:
                break
            levels[height] = []
            if height + 1 == len(levels):
                levels.append([])
            levels[height + 1].append(combine(level))
    carried: list[Any] = []
    for level in levels:
        group = level + carried
        carried = [combine(group)] if len(group) > 1 else group
    return carried[0]


class Combining(Listing):
    """A user's `combiner(key, values)`, which gets at most `width` values at a time."""

    form, runs_user_code = "combiner", True

    def __init__(
        self, combine: Callable[[Any, list[Any]], Any], width: int = 256, then: Fold | None = None
    ) -> None:
        self._combine, self._width, self._then = combine, width, then

    def is_sealed(self, states: Sequence[Any]) -> bool:
        return False

    def seal(self, key: Any, state: Any, leaf: bool) -> Any:
        if not leaf and len(state) == 1:
            return state
        if type(state) is list and len(state) <= self._width:
            return [self._combine(key, state)]
        return [in_groups(state, self._width, lambda group: self._combine(key, group))]

    def present(self, key: Any, state: Any) -> Any:
        return self._then.apply(key, state) if self._then else next(iter(state))


class Aggregating(Listing):
    """A user's `Reducer(prepare, combine, present)`. A sealed state is a list of one state of the user's."""

    form, runs_user_code = "aggregator", True

    def __init__(
        self, prepare: Callable[[Any], Any], combine: Callable[[Any, Any], Any], present: Callable[[Any], Any]
    ) -> None:
        self._prepare, self._combine, self._present = prepare, combine, present

    def is_sealed(self, states: Sequence[Any]) -> bool:
        return False

    def seal(self, key: Any, state: Any, leaf: bool) -> Any:
        return [reduce(self._combine, map(self._prepare, state) if leaf else state)]

    def present(self, key: Any, state: Any) -> Any:
        return self._present(next(iter(state)))


class Fields(Fold):
    """Several folds of the same values. The state is a tuple of theirs, and the result a dict."""

    def __init__(self, folds: dict[str, Fold]) -> None:
        self._names, self._folds = list(folds), list(folds.values())
        self.form = f"({', '.join(fold.form for fold in self._folds)})"
        self.grows = any(fold.grows for fold in self._folds)
        self.runs_user_code = any(fold.runs_user_code for fold in self._folds)

    @property
    def revision(self) -> int:  # type: ignore[override]
        return 1 + sum(fold.revision - 1 for fold in self._folds)

    def empty(self) -> Any:
        return {name: fold.empty() for name, fold in zip(self._names, self._folds, strict=True)}

    def lift(self, values: list[Any]) -> tuple[Any, ...]:
        return tuple([fold.lift(values) for fold in self._folds])

    def join(self, states: list[Any]) -> tuple[Any, ...]:
        return tuple([fold.join([state[at] for state in states]) for at, fold in enumerate(self._folds)])

    def is_sealed(self, states: Sequence[Any]) -> bool:
        return all(fold.is_sealed([state[at] for state in states]) for at, fold in enumerate(self._folds))

    def seal(self, key: Any, state: Any, leaf: bool) -> tuple[Any, ...]:
        return tuple([fold.seal(key, part, leaf) for fold, part in zip(self._folds, state, strict=True)])

    def present(self, key: Any, state: Any) -> Any:
        results = (fold.present(key, part) for fold, part in zip(self._folds, state, strict=True))
        return dict(zip(self._names, (list(it) if type(it) is Values else it for it in results), strict=True))

    def spill(self, state: Any, blocks: Blocks) -> tuple[Any, ...]:
        return tuple([fold.spill(part, blocks) for fold, part in zip(self._folds, state, strict=True)])


class OneField(Fold):
    """Another fold, applied to one field of each value, for `agg`.

    A field that is missing or None is left out. The state is None as long as every one has been.
    """

    def __init__(self, field: str, fold: Fold) -> None:
        self._field, self._fold = field, fold
        self.form, self.revision = f"{field!r}: {fold.form}", fold.revision
        self.grows, self.runs_user_code = fold.grows, fold.runs_user_code

    def lift(self, values: list[Any]) -> Any:
        all_dicts = countOf(map(type, values), dict) == len(values)
        found = _without_none(list(map(dict.get if all_dicts else _field_of, values, repeat(self._field))))
        return self._fold.lift(found) if found else None

    def join(self, states: list[Any]) -> Any:
        states = _without_none(states)
        return self._fold.join(states) if len(states) > 1 else states[0] if states else None

    def is_sealed(self, states: Sequence[Any]) -> bool:
        return self._fold.is_sealed(_without_none(states))

    def seal(self, key: Any, state: Any, leaf: bool) -> Any:
        return None if state is None else self._fold.seal(key, state, leaf)

    def present(self, key: Any, state: Any) -> Any:
        return self.empty() if state is None else self._fold.present(key, state)

    def empty(self) -> Any:
        return self._fold.empty()

    def spill(self, state: Any, blocks: Blocks) -> Any:
        return None if state is None else self._fold.spill(state, blocks)


def _without_none(values: Sequence[Any]) -> list[Any]:
    return list(compress(values, map(is_not, values, repeat(None))))


def _field_of(value: Any, field: str) -> Any:
    """Return a field of a mapping, a database row or a pandas Series by key, and of others by attribute."""
    if hasattr(type(value), "keys"):
        return value[field] if field in value.keys() else None  # noqa: SIM118 (a row iterates over values)
    if names := getattr(getattr(value, "dtype", None), "names", None):  # a row of a NumPy structured array
        return value[field] if field in names else None
    if type(value) in (tuple, list) or isinstance(value, str | bytes | int | float):
        raise TypeError(
            f"agg takes the field {field!r} of a dict or an object, not of a {type(value).__name__}"
        )
    return getattr(value, field, None)
