"""Tables that gather pairs in memory until they are written as a run.

Where the kernel is built, a `CombineTable` begins with the kernel's table, and moves to dicts at the first
pair that the kernel refuses. The loops over dicts are plain `for` loops, which measure faster than `map`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from operator import countOf
from typing import Any, NamedTuple

from mrtree.blocks.codec import KERNEL, Columns, EncodedBlock, PickledValues
from mrtree.blocks.folds import Broken, Count, Fold, Listing
from mrtree.blocks.keys import in_order
from mrtree.blocks.sums import Sum

FULL = 32 << 20  # bytes
DICTS = frozenset({dict, Counter, defaultdict})  # the classes whose pairs are known to be their own items

_KEY_BYTES = 110  # a slot in a dict, and a short key
_MOST_KEYS = 130_000  # sorting a table takes as much memory again
_LIST_BYTES = 90
_LIFT_AT = 32_000  # values; so many are still in the processor's cache
_BLOCK_BYTES = range(32 << 10, 1 << 20)  # pickled values of such a size make a block as they are

# Turns the exception of a fold into the state of its key.
Explain = Callable[[BaseException], Broken]


class Pairs(NamedTuple):
    """Pairs that have been checked for a table. `keys` may be a dict, with `values` its own."""

    keys: Collection[Any]
    values: Collection[Any]
    kind: type | None  # of every value, if they have the same
    key_bytes: int  # of one key, beyond a short one's
    value_bytes: int  # of all values, beyond their slots. Numbers count for nothing
    pickled: PickledValues | None = None  # if checking them took that

    @property
    def weight(self) -> int:
        """About how many bytes of memory the pairs take."""
        return len(self.keys) * (_KEY_BYTES + self.key_bytes) + self.value_bytes


def all_ints(values: Collection[Any]) -> bool:
    return countOf(map(type, values), int) == len(values)


def add_up(totals: defaultdict[Any, int], keys: Iterable[Any], values: Iterable[int]) -> None:
    """Add each value to its key's total."""
    for key, value in keys.items() if isinstance(keys, dict) else zip(keys, values, strict=False):
        totals[key] += value


def group(groups: defaultdict[Any, list[Any]], keys: Iterable[Any], values: Iterable[Any]) -> None:
    """Append each value to its key's list."""
    for key, value in zip(keys, values, strict=False):
        groups[key].append(value)


def sorted_columns(table: dict[Any, Any]) -> Columns:
    keys = in_order(table)
    return keys, list(map(table.__getitem__, keys))


def joined(fold: Fold, states: list[Any], explain: Explain) -> Any:
    """Join one key's states. The result is `Broken` if one of them is, or if the fold raises."""
    if len(states) == 1:
        return states[0]
    if Broken in map(type, states):
        return next(state for state in states if type(state) is Broken)
    try:
        return fold.join(states)
    except Exception as error:
        return explain(error)


class RowBuffer:
    """The table of a stage with no reducer, which keeps pairs in the order that they come."""

    def __init__(self) -> None:
        self.parts: list[Columns | EncodedBlock] = []
        self._weight = 0

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def full(self) -> bool:
        return self._weight > FULL // 4

    def add(self, pairs: Pairs) -> None:
        if not pairs.keys:
            return
        self._weight += pairs.weight
        if pairs.pickled and len(pairs.pickled.data) in _BLOCK_BYTES:
            self.parts.append(pairs.pickled.with_keys(list(pairs.keys)))
        elif self.parts and not isinstance(last := self.parts[-1], EncodedBlock):
            last[0].extend(pairs.keys)
            last[1].extend(pairs.values)
        else:
            self.parts.append((list(pairs.keys), list(pairs.values)))


def _kernel_table(fold: Fold) -> Any:
    """Return an empty table of the kernel's, or None if it has none for this fold."""
    if not KERNEL:
        return None
    if isinstance(fold, Listing):
        return KERNEL.Table(KERNEL.Mode.COLLECT)
    mode = {Sum: KERNEL.Mode.SUM, Count: KERNEL.Mode.COUNT}.get(type(fold))
    return None if mode is None else KERNEL.Table(mode)


class CombineTable:
    """A fold's state for each key. Of equal keys, such as 1 and 1.0, the first to come stays."""

    def __init__(self, fold: Fold, explain: Explain) -> None:
        self._fold, self._explain = fold, explain
        self._compiled = _kernel_table(fold)  # while this is not None, the dicts are empty
        self._states: defaultdict[Any, Any] = defaultdict(int)
        self._waiting: defaultdict[Any, list[Any]] = defaultdict(list)  # values that came after the states
        self._waiting_count = 0
        self._all_ints = fold.adds  # whether every state is an int, to which an int value can be added
        self._all_floats = True  # whether every value that waits is a float
        self._key_bytes = self._value_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._compiled or self._states or self._waiting)

    @property
    def full(self) -> bool:
        if self._compiled is not None:
            return self._compiled.weight > FULL  # type: ignore[no-any-return]
        keys = (len(self._states) + len(self._waiting)) * (_KEY_BYTES + self._key_bytes)
        lists = (len(self._waiting) + (0 if self._all_ints else len(self._states))) * _LIST_BYTES
        return keys + lists + self._value_bytes > FULL or len(self._states) > _MOST_KEYS

    def add_unchecked(self, keys: list[Any], values: list[Any]) -> bool:
        """Have the kernel check and fold pairs in one pass. Return False, having added none, if it cannot."""
        return self._compiled is not None and self._compiled.add(keys, values, False)

    def add_words(self, text: str) -> bool:
        """Have the kernel add 1 for each word of a text. Return False, having added none, if it cannot."""
        return self._compiled is not None and self._compiled.add_words(text)

    def add(self, pairs: Pairs) -> None:
        if self._compiled is not None:
            keys, values = pairs.keys, pairs.values
            if type(keys) not in DICTS:
                keys, values = list(keys), list(values)
            if self._compiled.add(keys, values, True):
                return
            self._move_to_dicts()
        self._key_bytes = max(self._key_bytes, pairs.key_bytes)
        if isinstance(self._fold, Count):
            Counter.update(self._states, iter(pairs.keys))  # type: ignore[call-overload]
            return
        self._all_ints &= pairs.kind is int
        if self._all_ints:
            add_up(self._states, pairs.keys, pairs.values)
            return
        group(self._waiting, pairs.keys, pairs.values)
        self._waiting_count += len(pairs.keys)
        self._all_floats &= pairs.kind is float
        if self._fold.grows:
            self._value_bytes += len(pairs.keys) * 8 + (pairs.value_bytes or len(pairs.keys) * 24)
        else:
            self._value_bytes += pairs.value_bytes
            if self._waiting_count > max(_LIFT_AT, 8 * len(self._waiting)):
                self._lift()

    def add_states(self, keys: Collection[Any], states: Collection[Any]) -> None:
        """Join ready-made states to those of their keys, after all the values so far."""
        self._move_to_dicts()
        if isinstance(self._fold, Listing):
            for key, values in zip(keys, states, strict=True):
                self._waiting[key] += values
                self._value_bytes += 32 * len(values)
            return
        self._lift()
        self._all_ints = self._all_ints and all_ints(states)
        own = self._states
        for key, state in zip(keys, states, strict=True):
            own[key] = joined(self._fold, [own[key], state], self._explain) if key in own else state

    def in_order(self) -> Any:
        """Return the rows in key order: as the kernel's `Rows` if they can be packed, else as `Columns`."""
        if self._compiled is not None:
            rows, floats = self._compiled.rows()
            return self._with_floats(rows, floats) if floats else rows
        if isinstance(self._fold, Listing):
            return sorted_columns(self._waiting)
        self._lift()
        return sorted_columns(self._states)

    def _with_floats(self, rows: Any, floats: dict[int, list[float]]) -> Columns:
        keys, states = rows.columns(0, len(rows))
        for row, parts in floats.items():
            state = self._fold.lift_floats(parts)
            states[row] = self._fold.join([states[row], state]) if states[row] else state
        return keys, states

    def _move_to_dicts(self) -> None:
        table, self._compiled = self._compiled, None
        if table:
            self._value_bytes = table.weight
            self.add_states(*self._with_floats(*table.rows()))

    def _lift(self) -> None:
        """Turn the values that wait into states."""
        states, fold = self._states, self._fold
        lift = fold.lift_floats if self._all_floats else fold.lift
        for key, values in self._waiting.items():
            try:
                state = lift(values)
            except Exception as error:
                state = self._explain(error)
            states[key] = joined(fold, [states[key], state], self._explain) if key in states else state
        self._waiting.clear()
        self._waiting_count = 0
