"""Which fields the rows have at each point of a pipeline, so that a misspelt one is found before any call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mrtree.llm.places import Place, choices
from mrtree.llm.schema import Schema


@dataclass
class Fields:
    written: dict[str, Schema | None] = field(default_factory=dict)  # a schema if a model chose the wording
    dropped: set[str] = field(default_factory=set)
    from_dataset: bool = True  # the dataset's own fields are still there
    unknown: bool = False  # code has run, which may write any field
    # What only the dataset can have: names of which one will do, their place, and the other fields there.
    wanted: list[tuple[Sequence[str], Place, list[str]]] = field(default_factory=list)

    def need(self, names: Iterable[str], place: Place) -> None:
        for name in names:
            self.need_one([name], place)

    def need_one(self, names: Sequence[str], place: Place) -> None:
        if self.unknown or any(name in self.written for name in names):
            return
        if not self.from_dataset or self.dropped.issuperset(names):
            raise _absent(names[-1], place, self.written)
        self.wanted.append((names, place, list(self.written)))

    def write(self, names: Iterable[str]) -> None:
        self.written.update(names if isinstance(names, Mapping) else dict.fromkeys(names))

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.written.pop(name, None)
            self.dropped.add(name)

    def clear(self) -> None:
        self.written, self.from_dataset, self.unknown = {}, False, False

    def check(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Raise if no row has some wanted field. As a rule this reads one row."""
        wanted, seen = self.wanted, dict[str, None]()
        for row in rows if wanted else ():
            seen.update(dict.fromkeys(row))
            if not (wanted := [each for each in wanted if row.keys().isdisjoint(each[0])]):
                return
        if seen:
            names, place, written = wanted[0]
            raise _absent(names[-1], place, [*map(str, seen), *written])


def _absent(name: str, place: Place, known: Iterable[str]) -> Exception:
    return place.mistake(f"no row has a field {name!r} here; {choices(name, known)}")
