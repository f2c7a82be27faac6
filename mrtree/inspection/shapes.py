"""Reduces one key's values flat and in many trees, and shrinks any difference to the fewest values."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import combinations, islice, pairwise
from typing import Any, TypeAlias

from mrtree.blocks.folds import Fold
from mrtree.inspection.comparing import same, scale_of
from mrtree.inspection.reloading import Unshown
from mrtree.worker.errors import explain

Tree: TypeAlias = range | tuple["Tree", ...]  # a leaf is the range of its values' indexes

_RANDOM_TREES = 6


@dataclass(frozen=True)
class Difference:
    """Values whose result in `tree` is not their flat result."""

    values: list[Any]
    tree: Tree
    flat: Any
    grouped: Any


def trees(count: int) -> Iterator[Tree]:
    """Yield trees over so many values, the simplest first. They depend on `count` alone."""
    for cut in islice(range(1, count), 3):
        yield range(cut), range(cut, count)
    if count > 2:
        yield range(count - 1), range(count - 1, count)
        yield tuple(range(at, at + 1) for at in range(count))
        chance = random.Random(count)
        yield from (_random_tree(range(count), chance, 0.0) for _ in range(_RANDOM_TREES))


def _random_tree(places: range, chance: random.Random, ending: float) -> Tree:
    if len(places) == 1 or chance.random() < ending:
        return places
    cuts = sorted(chance.sample(places[1:], min(len(places) - 1, chance.randint(1, 3))))
    parts = (range(*ends) for ends in pairwise([places.start, *cuts, places.stop]))
    return tuple(_random_tree(part, chance, 0.4) for part in parts)


class Shaper:
    """Reduces one key's values in any tree. `finish` applies the job's reducer to the root's value."""

    def __init__(self, fold: Fold, key: Any, finish: Callable[[Any, Any], Any]) -> None:
        self._fold, self._key, self._finish = fold, key, finish
        self.tried = 0

    def result(self, values: list[Any], tree: Tree) -> Any:
        try:
            state = self._state([deepcopy(value) for value in values], tree)
            return self._finish(self._key, self._fold.present(self._key, state))
        except Exception as error:
            return Unshown(explain(error, detailed=False).error)

    def _state(self, values: list[Any], tree: Tree) -> Any:
        fold = self._fold
        if isinstance(tree, range):
            return fold.seal(self._key, fold.lift(values[tree.start : tree.stop]), leaf=True)
        return fold.seal(self._key, fold.join([self._state(values, it) for it in tree]), leaf=False)

    def changes_in_place(self, values: list[Any]) -> bool:
        copies = [deepcopy(value) for value in values]
        before = pickle.dumps(copies)
        self._state(list(copies), range(len(copies)))
        return not same(pickle.loads(before), copies)

    def _difference(self, values: list[Any]) -> Difference | None:
        flat, scale = self.result(values, range(len(values))), scale_of(values)
        for tree in () if isinstance(flat, Unshown) else trees(len(values)):
            self.tried += 1
            if not same(flat, grouped := self.result(values, tree), scale):
                return Difference(values, tree, flat, grouped)
        return None

    def smallest_difference(self, values: list[Any]) -> Difference | None:
        if not (found := self._difference(values)):
            return None
        at = 0
        while at < len(found.values):
            smaller = self._difference(found.values[:at] + found.values[at + 1 :])
            found, at = (smaller, 0) if smaller else (found, at + 1)
        # No one value can go, but several at once may.
        for size in range(2, min(len(found.values), 4)):
            for some in islice(combinations(values[:12], size), 220):
                if smaller := self._difference(list(some)):
                    return smaller
        return found
