"""A job's result as the formats see it: blocks of rows, which are never all in memory at once."""

from __future__ import annotations

import heapq
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import replace
from itertools import chain, starmap
from typing import TYPE_CHECKING, Any, TypeVar

from mrtree.blocks.codec import Blocks, Run, decode
from mrtree.blocks.held import in_memory
from mrtree.blocks.keys import rank
from mrtree.errors import MrtreeError
from mrtree.frozen import frozen
from mrtree.output.values import NoForm
from mrtree.text import printable

if TYPE_CHECKING:
    from mrtree.plan.stage import Shape

T = TypeVar("T")
Block = tuple[list[Any], list[Any]]  # a column of keys, and a column of values


@frozen
class ResultRows:
    """The rows of a result. Each call of `blocks` starts a pass over them, in their final order."""

    blocks: Callable[[], Iterator[Block]]
    shape: Shape = "pairs"
    key_names: tuple[str, ...] = ()
    stored: tuple[Run, Blocks] | None = None  # where `blocks` reads from, if the rows are in a store

    @classmethod
    def of(cls, run: Run, store: Blocks, shape: Shape = "pairs", key_names: Sequence[str] = ()) -> ResultRows:
        """Return the rows of a stored run."""

        def blocks() -> Iterator[Block]:
            return (in_memory(decode(store.get(ref.id), store)) for ref in run)

        return cls(blocks, shape, tuple(key_names), (run, store))

    def only(self, rows: Sequence[tuple[Any, Any]]) -> ResultRows:
        """Return a result of the same shape with these rows."""
        block = [key for key, _ in rows], [value for _, value in rows]
        return replace(self, blocks=lambda: iter([block]), stored=None)

    def rows(self) -> Iterator[tuple[Any, Any]]:
        return chain.from_iterable(starmap(zip, self.blocks()))

    def row_keys(self) -> Iterator[Any]:
        return chain.from_iterable(keys for keys, _ in self.blocks())

    def has_distinct_keys(self) -> bool:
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
        """Return the rows with the largest values, largest first. Ties keep their order, and NaN is last."""
        try:
            rows = heapq.nlargest(count, self.rows(), key=_size)
        except (TypeError, ValueError) as error:
            raise MrtreeError(
                f"--top needs values that can be compared, such as numbers: {printable(str(error))}"
            ) from None
        return self.only(rows)


def naming_bad_row(function: Callable[[list[Any], list[Any]], T], block: Block) -> T:
    """Call a function with a whole block. If a value cannot be written, find its row and name that."""
    try:
        return function(*block)
    except NoForm:
        for key, value in zip(*block, strict=True):
            try:
                function([key], [value])
            except NoForm as error:
                row = _SHORT.repr(value) if key is None else f"of key {_SHORT.repr(key)}"
                raise MrtreeError(
                    f"the value {printable(row)} cannot be written: {error}. "
                    "Convert it in the job, or write a .pkl file"
                ) from None
        raise


_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


def _size(row: tuple[Any, Any]) -> tuple[Any, ...]:
    value = row[1]
    # Sets and Counters do compare, but by inclusion, which would rank them arbitrarily.
    if type(value) not in (int, float) and isinstance(value, Set | Mapping):
        raise TypeError(f"that of key {_SHORT.repr(row[0])} is a {type(value).__name__}")
    return (True, value) if value == value else (False,)


def _identity(key: Any) -> str:
    """Return the same text for equal keys: 1, 1.0 and True are one key."""
    if type(key) is tuple:
        return f"({','.join(map(_identity, key))})"
    kind = rank(key)[0]
    if kind == rank(0)[0]:
        return str(float(key)) if abs(key) == float("inf") else "{:x}/{:x}".format(*key.as_integer_ratio())
    return f"@{key.timestamp()}" if getattr(key, "tzinfo", None) else ascii(key)
