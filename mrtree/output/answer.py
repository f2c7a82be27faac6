"""A job's result as the formats see it: rows that can be read any number of times, and are never all held."""

from __future__ import annotations

import heapq
import reprlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, pairwise, starmap
from typing import TYPE_CHECKING, Any, TypeVar

from mrtree.blocks.keys import rank
from mrtree.errors import MrtreeError
from mrtree.output.forms import NoForm
from mrtree.text import printable

if TYPE_CHECKING:
    from mrtree.plan.stage import Shape

T = TypeVar("T")


@dataclass(frozen=True)
class ResultRows:
    """Each call of `blocks` starts a pass over the rows, in their final order, as (keys, values) columns."""

    blocks: Callable[[], Iterator[tuple[list[Any], list[Any]]]]
    shape: Shape = "pairs"
    key_names: tuple[str, ...] = ()

    def rows(self) -> Iterator[tuple[Any, Any]]:
        return chain.from_iterable(starmap(zip, self.blocks()))

    def row_keys(self) -> Iterator[Any]:
        return chain.from_iterable(keys for keys, _ in self.blocks())

    def map(self, convert: Callable[[Any, Any], T]) -> Iterator[T]:
        """`convert(key, value)` of each row. A value that cannot be written is reported by its key."""
        for key, value in self.rows():
            try:
                yield convert(key, value)
            except NoForm as error:
                raise unwritable(key, error) from None

    def has_distinct_keys(self) -> bool:
        try:
            if all(a < b for a, b in pairwise(self.row_keys())):
                return True
        except TypeError:
            pass
        # Rows in input order can repeat a key anywhere. A nameless database keeps the keys seen on disk.
        import sqlite3

        with closing(sqlite3.connect("")) as seen:
            seen.execute("create table seen (key primary key) without rowid")
            try:
                seen.executemany("insert into seen values (?)", zip(map(_identity, self.row_keys())))
            except sqlite3.IntegrityError:
                return False
        return True

    def top(self, count: int) -> ResultRows:
        """The rows with the largest values, largest first. Equal values keep their order, and NaN is last."""
        try:
            rows = heapq.nlargest(count, self.rows(), key=_size)
        except (TypeError, ValueError) as error:
            raise MrtreeError(
                f"--top needs values that can be compared, such as numbers: {printable(str(error))}"
            ) from None
        block = [key for key, _ in rows], [value for _, value in rows]
        return replace(self, blocks=lambda: iter([block]))


def unwritable(key: Any, error: NoForm) -> MrtreeError:
    return MrtreeError(
        f"the value of key {printable(_SHORT.repr(key))} cannot be written: {error}. "
        "Convert it in the job, or write a .pkl file"
    )


_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


def _size(row: tuple[Any, Any]) -> tuple[Any, ...]:
    value = row[1]
    # Sets and Counters do compare, but by inclusion, which would rank them arbitrarily.
    if type(value) not in (int, float) and isinstance(value, Set | Mapping):
        raise TypeError(f"that of key {_SHORT.repr(row[0])} is a {type(value).__name__}")
    return (True, value) if value == value else (False,)


def _identity(key: Any) -> str:
    """Text that equal keys share: 1, 1.0 and True are one key."""
    if type(key) is tuple:
        return f"({','.join(map(_identity, key))})"
    kind = rank(key)[0]
    if kind == rank(0)[0]:
        return str(float(key)) if abs(key) == float("inf") else "{:x}/{:x}".format(*key.as_integer_ratio())
    return f"@{key.timestamp()}" if getattr(key, "tzinfo", None) else ascii(key)
