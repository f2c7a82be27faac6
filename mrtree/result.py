"""`Result`: what a library call returns.

It copies the result's blocks to a nameless temporary file. So it holds no lock, and outlives its store and
whatever a later run does to that.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import ItemsView, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, pairwise, starmap
from typing import TYPE_CHECKING, Any, TypeVar

from mrtree.blocks.codec import Columns, Run, decode, decode_keys
from mrtree.blocks.held import in_memory
from mrtree.blocks.keys import Rank, plain, rank
from mrtree.blocks.writer import RunWriter
from mrtree.errors import CallError, MrtreeError
from mrtree.output import ResultRows
from mrtree.output.destination import require_pyarrow
from mrtree.output.parts import arrow_table
from mrtree.store import addresses
from mrtree.store.database import StoredBlocks

if TYPE_CHECKING:
    from mrtree.plan.events import Failure
    from mrtree.runs.runner import Finished

K = TypeVar("K")
V = TypeVar("V")


class _BlockFile:
    """A store of blocks in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[bytes, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def get(self, id: bytes) -> bytes:
        return os.pread(self._file.fileno(), *self._places[id])

    def put(self, data: bytes, holds: Sequence[bytes] = ()) -> bytes:
        self._places[id := addresses.block_id(data)] = len(data), self._file.tell()
        self._file.write(data)
        self._file.flush()
        return id


def _copy(finished: Finished, top: int | None, blocks: _BlockFile) -> Run:
    if top:
        writer = RunWriter(blocks, keyed=False)
        writer.add(*next(ResultRows(finished.columns).top(top).blocks()))
        return writer.finish()
    stored, run = StoredBlocks(finished.database), finished.run or ()
    wanted = {addresses.BLOCK + ref.id for ref in run}
    while wanted:
        for address in wanted:
            blocks.put(stored.get(address.removeprefix(addresses.BLOCK)))
        wanted = finished.database.needs(wanted)
    return run


class Result(Mapping[K, V]):
    """A job's result, as a read-only mapping that is read from disk as it is used.

    A map-only job or a generator reducer can give a key several rows. Iterating gives them all; looking such
    a key up raises `ValueError`. Records all have the key None, so read them with `values()`.
    """

    id: str
    depth: int
    failures: Sequence[Failure]  # those that were tolerated, or let through by `allow_incomplete`

    def __init__(self, finished: Finished, top: int | None) -> None:
        self.id, self.depth, self.failures = (
            finished.record.id,
            finished.record.depth,
            list(finished.failures),
        )
        self._shape, self._key_names = finished.record.shape, finished.record.key_names
        self._blocks = _BlockFile()
        self._run = _copy(finished, top, self._blocks)
        self._latest: tuple[int, dict[K, list[V]]] = -1, {}  # the block of the last look-up

    def __repr__(self) -> str:
        return f"<Result of {self.id}: {len(self):,} rows>"

    def __len__(self) -> int:
        return sum(ref.rows for ref in self._run)

    def __iter__(self) -> Iterator[K]:
        return chain.from_iterable(self._key_columns())

    def __contains__(self, key: object) -> bool:
        return bool(self._values_of(key))

    def __getitem__(self, key: K) -> V:
        values = self._values_of(key)
        if len(values) > 1:
            raise ValueError(f"the key {key!r} has {len(values):,} rows; read them with .items()")
        if not values:
            raise KeyError(key)
        return values[0]

    def __eq__(self, other: object) -> bool:
        # `Mapping` compares as dicts, which would drop rows that repeat a key.
        return isinstance(other, Mapping) and len(self) == len(other) and super().__eq__(other)

    def items(self) -> ItemsView[K, V]:
        return _Items(self)

    def values(self) -> ValuesView[V]:
        return _Values(self)

    def to_arrow(self) -> Any:
        """Return a `pyarrow.Table` with the columns and types that `-o x.parquet` would hold."""
        require_pyarrow("Result.to_arrow()")
        return arrow_table(ResultRows.of(self._run, self._blocks, self._shape, self._key_names))

    def to_pandas(self) -> Any:
        """Return the `pandas.DataFrame` that reading `-o x.parquet` would give."""
        require_pyarrow("Result.to_pandas()")
        if not find_spec("pandas"):
            raise MrtreeError("Result.to_pandas() needs pandas. Install it with: pip install pandas")
        return self.to_arrow().to_pandas()

    def _key_columns(self) -> Iterator[list[Any]]:
        return (decode_keys(self._blocks.get(ref.id)) for ref in self._run)

    def _columns(self, block: int) -> Columns:
        return in_memory(decode(self._blocks.get(self._run[block].id), self._blocks))

    def _rows(self) -> Iterator[tuple[K, V]]:
        return chain.from_iterable(starmap(zip, map(self._columns, range(len(self._run)))))

    @cached_property
    def _spans(self) -> list[tuple[Rank, Rank]] | None:
        """The least and the greatest key of each block, or None if the blocks are not in key order."""
        if all(ref.first is not None or ref.last is not None for ref in self._run):
            return [(rank(ref.first), rank(ref.last)) for ref in self._run]
        spans = [(min(map(rank, keys)), max(map(rank, keys))) for keys in self._key_columns()]
        return spans if all(a[1] <= b[0] for a, b in pairwise(spans)) else None

    @cached_property
    def _index(self) -> dict[K, list[int]]:
        index: dict[K, list[int]] = {}
        for block, keys in enumerate(self._key_columns()):
            for key in set(keys):
                index.setdefault(key, []).append(block)
        return index

    def _blocks_with(self, key: Any) -> Sequence[int]:
        if (spans := self._spans) is None:
            return self._index.get(key, ())
        start = stop = bisect_left(spans, place := rank(key), key=lambda span: span[1])
        while stop < len(spans) and spans[stop][0] <= place:
            stop += 1
        return range(start, stop)

    def _values_of(self, key: Any) -> list[V]:
        try:
            key = plain(key)
        except CallError:
            return []
        found: list[V] = []
        for block in self._blocks_with(key):
            number, rows = self._latest
            if number != block:
                rows = {}
                for row_key, value in zip(*self._columns(block), strict=True):
                    rows.setdefault(row_key, []).append(value)
                self._latest = block, rows
            found += rows.get(key, ())
        return found


class _Items(ItemsView[K, V]):
    _mapping: Result[K, V]

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return self._mapping._rows()

    def __contains__(self, row: Any) -> bool:
        return row[1] in self._mapping._values_of(row[0])


class _Values(ValuesView[V]):
    _mapping: Result[Any, V]

    def __iter__(self) -> Iterator[V]:
        return (value for _, value in self._mapping._rows())

    def __contains__(self, value: object) -> bool:
        return any(it is value or it == value for it in self)
