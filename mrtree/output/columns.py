"""How rows become a table: the parts of a key, then the fields of a value, each in a column of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import contains
from typing import Any, NamedTuple

from mrtree.errors import MrtreeError
from mrtree.output.rows import ResultRows
from mrtree.output.values import fields

# A spreadsheet's limit. Past it the values are not records, and the table would be nearly all gaps.
MOST_COLUMNS = 16_384
_SCALARS = {int, float, str, bool, type(None)}


class Columns(NamedTuple):
    """The columns of a table."""

    key_names: tuple[str, ...]
    field_names: tuple[str | None, ...]  # None is the column of the values that have no fields

    def header(self) -> list[str]:
        taken = dict.fromkeys(self.key_names)
        names = list(self.key_names)
        for field in self.field_names:
            name = "value" if field is None else field
            while name in taken or (name != field and name in self.field_names):
                name = f"value.{name}"
            taken[name] = None
            names.append(name)
        return names

    def cells(self, keys: list[Any], values: list[Any]) -> Iterator[list[Any]]:
        """Yield the cells of each column, with None where a row has nothing."""
        yield from key_cells(keys, len(self.key_names))
        named = fields_of(values)
        for name in self.field_names:
            yield field_cells(values, named, name)


class ColumnSurvey:
    """Finds the columns of a result: the union over all rows, in order of first appearance."""

    def __init__(self) -> None:
        self.key_width = 0
        self.field_names: dict[str | None, None] = {}
        self._all_text, self._has_lines = True, False

    def add(self, keys: list[Any], values: list[Any]) -> None:
        self.key_width = max(self.key_width, key_width(keys))
        named = fields_of(values)
        self._add_names({None: None} if named is None else dict.fromkeys(chain.from_iterable(named)))
        self._all_text = self._all_text and all(map(isinstance, values, repeat(str)))
        self._has_lines = self._all_text and (self._has_lines or any(map(contains, values, repeat("\n"))))

    def merge(self, later: ColumnSurvey) -> None:
        self.key_width = max(self.key_width, later.key_width)
        self._add_names(later.field_names)
        self._all_text &= later._all_text
        self._has_lines |= later._has_lines

    def _add_names(self, names: Mapping[str | None, None]) -> None:
        self.field_names.update(names)
        if len(self.field_names) > MOST_COLUMNS:
            raise MrtreeError(
                f"the values have more than {MOST_COLUMNS:,} different fields, "
                "too many for the columns of a table. Write a .jsonl file"
            )

    @property
    def is_prose(self) -> bool:
        """Whether the values are texts, some of several lines, which read better under headings."""
        return self._all_text and self._has_lines

    def columns(self, result: ResultRows) -> Columns:
        if result.shape == "records":
            return Columns((), tuple(self.field_names))
        width, given = self.key_width, result.key_names
        unnamed = ["key"] if width <= 1 else [f"key_{number}" for number in range(1, width + 1)]
        return Columns((*given, *unnamed[len(given) :]), tuple(self.field_names or [None]))


def key_width(keys: list[Any]) -> int:
    """Return the largest number of parts that a key has."""
    if tuple not in map(type, keys):
        return min(len(keys), 1)
    return max(len(key) if type(key) is tuple else 1 for key in keys)


def key_cells(keys: list[Any], width: int) -> Iterator[list[Any]]:
    if width == 1 and tuple not in map(type, keys):
        yield keys
    elif width:
        parts = [key if type(key) is tuple else (key,) for key in keys]
        for at in range(width):
            yield [key[at] if at < len(key) else None for key in parts]


def fields_of(values: list[Any]) -> Sequence[Mapping[Any, Any]] | None:
    """Return each value's fields by name, with a plain value under None. None if all are plain scalars."""
    kinds = set(map(type, values))
    if kinds and kinds <= _SCALARS:
        return None
    if kinds == {dict} and set(map(type, chain.from_iterable(values))) <= {str}:
        return values
    return [{None: value} if (named := fields(value)) is None else named for value in values]


def field_cells(values: list[Any], named: Sequence[Mapping[Any, Any]] | None, name: str | None) -> list[Any]:
    """Return one column of the values. `named` is `fields_of(values)`."""
    if named is None:
        return values if name is None else [None] * len(values)
    return [row.get(name) for row in named]
