"""How one key's values shrink on their way up the tree.

Where a task ends, or a table fills, depends on timing, and the result must not. So a fold has two halves:

- `lift` and `join` may be applied anywhere, because `join([lift(a), lift(b)])` is exactly `lift(a + b)`.
- `seal` is applied once for each shard, to all of its values. Whatever depends on grouping happens here,
  and that is all of the user's code. Until then such values wait in a list.

No method changes a value or a state that it is given.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, compress, islice
from operator import ne
from typing import Any

from mrtree.blocks.codec import Blocks
from mrtree.blocks.held import Values, concatenate, spill


@dataclass(frozen=True)
class Broken:
    """The state of a key whose fold failed. It absorbs every state that it is joined with."""

    error: str
    detail: str = ""
    reported: bool = False


class Fold:
    revision = 1  # raised by hand when the fold's results change, so that stored ones are made again
    form = ""  # names the form of the states. Stored states are reused only by a fold of the same form
    grows = False  # whether a state grows with the number of its values
    adds = False  # whether states that are all `int` are joined by adding, and presented as they are
    runs_user_code = False
    is_plain = False  # whether a state is the result as it is

    def lift(self, values: list[Any]) -> Any:
        return self.join(values)

    def lift_floats(self, values: list[float]) -> Any:
        return self.lift(values)

    def join(self, states: list[Any]) -> Any:
        raise NotImplementedError

    def is_sealed(self, states: Sequence[Any]) -> bool:
        """Whether a leaf's `seal` would change none of these."""
        return True

    def seal(self, key: Any, state: Any, leaf: bool) -> Any:
        return state

    def present(self, key: Any, state: Any) -> Any:
        return state

    def spill(self, state: Any, blocks: Blocks) -> Any:
        """The same state, with whatever is long in it moved to blocks of its own."""
        return state

    def apply(self, key: Any, values: Iterable[Any]) -> Any:
        """The result for a key whose values are all in one leaf."""
        return self.present(key, self.seal(key, self.lift(list(values)), leaf=True))


class Count(Fold):
    form, adds = "count", True

    def lift(self, values: list[Any]) -> int:
        return len(values)

    def join(self, states: list[int]) -> int:
        return sum(states)


class Pick(Fold):
    """The first value or the last."""

    def __init__(self, index: int) -> None:
        self.form, self._index = f"pick {index}", index

    def join(self, states: list[Any]) -> Any:
        return states[self._index]


def nans(values: Sequence[Any]) -> list[Any]:
    return list(islice(compress(values, map(ne, values, values)), 1))


class Extreme(Fold):
    """`min` or `max`. Python's depend on where a NaN stands; here any NaN is the result."""

    def __init__(self, choose: Callable[[list[Any]], Any]) -> None:
        self.form, self._choose = choose.__name__, choose

    def join(self, states: list[Any]) -> Any:
        return self._choose(nans(states) or states)


class Distinct(Fold):
    form, grows = "distinct", True

    def lift(self, values: list[Any]) -> set[Any]:
        return set(values)

    def join(self, states: list[set[Any]]) -> set[Any]:
        return set().union(*states)


class Top(Fold):
    def __init__(self, count: int) -> None:
        self.form, self._count = f"top {count}", count
        self.grows = count > 100

    def lift(self, values: list[Any]) -> list[Any]:
        if nans(values):
            raise ValueError("NaN has no place among the largest values")
        return heapq.nlargest(self._count, values)

    def join(self, states: list[list[Any]]) -> list[Any]:
        return heapq.nlargest(self._count, chain.from_iterable(states))


class Listing(Fold):
    """Every value, in input order. `finish` makes the result of them."""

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
    """A user's `Reducer`."""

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
