"""How rows become a table: the parts of a key, then the fields of a value, each in a column of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mrtree.errors import MrtreeError
from mrtree.output.answer import ResultRows
from mrtree.output.forms import fields

# A spreadsheet's limit. Past it the values are not records, and the table would be nearly all gaps.
MOST_COLUMNS = 16_384


@dataclass(frozen=True)
class Columns:
    key_names: tuple[str, ...]
    field_names: tuple[str | None, ...]  # None stands for a value that has no fields

    @classmethod
    def of(cls, answer: ResultRows) -> Columns:
        """The union over all rows, in order of first appearance."""
        width, names = 0, dict[str | None, None]()
        for parts, named in answer.map(lambda key, value: (_parts(key), _named(value))):
            width = max(width, len(parts))
            if not named.keys() <= names.keys():
                names.update(dict.fromkeys(named))
                if len(names) > MOST_COLUMNS:
                    raise MrtreeError(
                        f"the values have more than {MOST_COLUMNS:,} different fields, "
                        "too many for the columns of a table. Write a .jsonl file"
                    )
        if answer.shape == "records":
            return cls((), tuple(names))
        unnamed = ["key"] if width <= 1 else [f"key_{number}" for number in range(1, width + 1)]
        return cls((*answer.key_names, *unnamed[len(answer.key_names) :]), tuple(names or [None]))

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

    def cells(self, key: Any, value: Any) -> list[Any]:
        """A row's cells, None where it has nothing."""
        parts = _parts(key)[: len(self.key_names)]
        gaps = [None] * (len(self.key_names) - len(parts))
        return [*parts, *gaps, *map(_named(value).get, self.field_names)]

    def rows(self, answer: ResultRows, convert: Callable[[Any], Any]) -> Iterator[list[Any]]:
        return answer.map(lambda key, value: list(map(convert, self.cells(key, value))))


def _parts(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _named(value: Any) -> Mapping[Any, Any]:
    named = None if type(value) in (int, float, str) else fields(value)
    return {None: value} if named is None else named
