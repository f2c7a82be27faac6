"""Which rows go together, and which of them and of their fields an operator sees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mrtree.blocks import keys
from mrtree.errors import CallError
from mrtree.llm import trace
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.steps import ALL, Row, Rows, Step, everything
from mrtree.llm.templates import Template


def first(name: str, count: int) -> Step:
    return Step(f"{name} (first {count:,})", lambda rows: islice(rows, count), everything)


def shown_fields(given: config.Input | None, templates: Iterable[Template | None], scope: Scope) -> list[str]:
    """The fields of `input.schema`, if there is one."""
    if not given:
        return []
    scope.fields.need(given.types, scope.place / "input" / "schema")
    for template in filter(None, templates):
        if hidden := [name for name in template.fields() if name not in given.types]:
            raise template.place.mistake(f"input.schema leaves out the field {hidden[0]!r}")
    return list(given.types)


@dataclass
class Narrowed:
    """Rows with the `shown` fields alone, if any are named."""

    rows: Iterable[Row]
    shown: Sequence[str]
    depth: int = 0  # the greatest of those that were read

    def __iter__(self) -> Iterator[Row]:
        for row in self.rows:
            self.depth = max(self.depth, row.depth)
            if self.shown:
                row = row._replace(data={name: row.data[name] for name in self.shown if name in row.data})
            yield row


class Grouping:
    """A `reduce_key`."""

    def __init__(self, names: Sequence[str], scope: Scope) -> None:
        if ALL in names and len(names) > 1:
            raise (scope.place / "reduce_key").mistake(f"{ALL} must stand alone")
        self._lookups = [scope.lookup(name, "reduce_key") for name in names if name != ALL]
        self.key: Callable[[Row], Any] = self._key if self._lookups else everything

    def fields(self, row: Row) -> dict[str, Any]:
        """A list is one key, whatever its order. A row without the field joins the group of null."""
        values = {lookup.text: lookup.get(row.data) for lookup in self._lookups}
        return {
            name: sorted(value, key=lambda part: keys.rank(_hashable(part)))
            if isinstance(value, list)
            else value
            for name, value in values.items()
        }

    def _key(self, row: Row) -> Any:
        try:
            parts = [_hashable(value) for value in self.fields(row).values()]
        except CallError as error:
            raise CallError(self._lookups[0].place.says(str(error))) from None
        return parts[0] if len(parts) == 1 else tuple(parts)

    def name(self, row: Row) -> str:
        return trace.name_of(self.key(row))

    def smallest(self, name: str, count: int | None) -> list[Step]:
        """For `limit`: the rows of the smallest groups. Of equal ones, the earliest."""

        def choose(rows: Rows) -> Iterator[Row]:
            sizes = Counter(map(self.key, rows))
            chosen = set(sorted(sizes, key=sizes.__getitem__)[:count])
            return (row for row in rows if self.key(row) in chosen)

        return [Step(f"{name} (limit)", choose, everything)] if count and self._lookups else []


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else keys.plain(value)
