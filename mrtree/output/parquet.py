"""A result as Arrow tables and as Parquet, with the columns of a CSV file and their types kept.

Arrow's own inference converts silently (a datetime among dates loses its time), so the types are found here,
in a pass of their own. A column that no one Arrow type holds exactly is written as JSON text.
"""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any

import pyarrow as pa

from mrtree.output.columns import ColumnSurvey, field_cells, fields_of, key_cells
from mrtree.output.rows import ResultRows
from mrtree.output.values import escape_surrogates, fields, is_pandas_null, json_form, sorted_set, to_json

_GROUP_ROWS = 16_384
_GROUP_BYTES = 32 << 20  # for records, which may be whole documents
_MOST_FIELDS = 1024  # of a struct. With more, its names are data, as in a Counter
_DEEPEST = 16
_DECIMAL_DIGITS = 38  # the most that polars and DuckDB read

_BASIC = {type(None), str, int, float, bool, bytes, date, datetime, list}
_RICH = _BASIC | {dict, Decimal, time, timedelta}
# The Arrow type for each set of kinds that a column may hold. Whole numbers and decimals are found apart.
_TYPES = {
    frozenset(kinds): arrow
    for *kinds, arrow in [
        ("str", pa.string()),
        ("bool", pa.bool_()),
        ("bytes", pa.binary()),
        ("date", pa.date32()),
        ("time", pa.time64("us")),
        ("timedelta", pa.duration("us")),
        ("naive", pa.timestamp("us")),
        ("aware", pa.timestamp("us", "UTC")),
        ("naive", "nanoseconds", pa.timestamp("ns")),
        ("aware", "nanoseconds", pa.timestamp("ns", "UTC")),
        ("float32", pa.float32()),
        ("float", pa.float64()),
        ("float", "float32", pa.float64()),
    ]
}


class ColumnType:
    """Finds the Arrow type that holds every cell of a column exactly.

    A `rich` column is a field of a record, and may be nested or hold decimals, times and durations. Any other
    column holds scalars or flat lists of them.
    """

    def __init__(self, rich: bool, depth: int = 0) -> None:
        self._rich, self._depth = rich, depth
        self._kinds: set[str] = set()
        self._least = self._greatest = 0  # of the whole numbers, and of the decimals' whole parts
        self._scale = 0
        self._children: dict[str | None, ColumnType] = {}  # a struct's fields, or under None a list's members
        self._needs_converting = False
        self.size = 0  # roughly, in bytes

    def add(self, cells: list[Any]) -> None:
        types = set(map(type, cells))
        names = chain.from_iterable(it for it in cells if type(it) is dict) if dict in types else ()
        if not types <= (_RICH if self._rich else _BASIC) or not set(map(type, names)) <= {str}:
            self._needs_converting = True
            types = set(map(type, cells := list(map(self._native, cells))))
        for kind in types - {type(None)}:
            self._add_alike(kind, cells if len(types) == 1 else [it for it in cells if type(it) is kind])

    def _add_alike(self, kind: type, cells: list[Any]) -> None:
        name = kind.__name__
        self.size += sum(map(len, cells)) if kind in (str, bytes) else 8 * len(cells)
        if kind is int:
            self._widen(min(cells), max(cells))
        elif kind is float and self._rich and all(map(math.isnan, cells)):
            name = "nan"  # which pandas has for a missing value of any type
        elif kind is Decimal:
            if all(it.is_finite() and it.adjusted() < _DECIMAL_DIGITS for it in cells):
                self._widen(int(min(cells)), int(max(cells)))
                self._scale = max(self._scale, *(-it.as_tuple().exponent for it in cells))
            else:
                name = "other"
        elif issubclass(kind, datetime):
            self._kinds.update("naive" if it.utcoffset() is None else "aware" for it in cells)
            if kind is not datetime and any(getattr(it, "nanosecond", 0) for it in cells):
                self._kinds.add("nanoseconds")
            return
        elif kind is time:
            name = "other" if any(it.tzinfo for it in cells) else name
        elif kind in (list, dict) and self._depth >= (_DEEPEST if self._rich else int(kind is list)):
            name = "other"
        elif kind is list:
            self._child(None).add(list(chain.from_iterable(cells)))
        elif kind is dict:
            for field in dict.fromkeys(chain.from_iterable(cells)):
                if len(self._children) <= _MOST_FIELDS:
                    self._child(field).add([it.get(field) for it in cells])
        elif name == "ndarray":  # of float32 in one dimension, such as an embedding
            name, members = "list", self._child(None)
            members._kinds.add("float32")
            members.size += 4 * sum(map(len, cells))
        self._kinds.add(name)

    def _widen(self, least: int, greatest: int) -> None:
        self._least, self._greatest = min(self._least, least), max(self._greatest, greatest)

    def _child(self, name: str | None) -> ColumnType:
        if name not in self._children:
            self._children[name] = ColumnType(self._rich, self._depth + 1)
        return self._children[name]

    def merge(self, later: ColumnType) -> None:
        self._kinds |= later._kinds
        self._widen(later._least, later._greatest)
        self._scale = max(self._scale, later._scale)
        self._needs_converting |= later._needs_converting
        self.size += later.size
        for name, child in later._children.items():
            self._child(name).merge(child)

    def walk(self) -> Iterator[ColumnType]:
        """Yield this type and those of its parts, unless they are too many to have been followed."""
        yield self
        for child in self._children.values() if len(self._children) <= _MOST_FIELDS else ():
            yield from child.walk()

    @property
    def _nan_is_null(self) -> bool:
        return "nan" in self._kinds and not self._kinds <= {"nan", "int", "float", "float32"}

    def arrow_type(self, if_empty: Any) -> Any:
        """Return the type, or None if there is none. `if_empty` is that of a column of nulls."""
        kinds, least, greatest = self._kinds - {"nan"}, self._least, self._greatest
        if "nan" in self._kinds and not self._nan_is_null:
            kinds.add("float")
        if not kinds:
            return if_empty
        if kinds == {"list"}:
            member = self._child(None).arrow_type(if_empty)
            return None if member is None else pa.list_(member)
        if kinds == {"dict"}:
            types = {name: child.arrow_type(if_empty) for name, child in self._children.items()}
            fits = 0 < len(types) <= _MOST_FIELDS and None not in types.values()
            return pa.struct(types.items()) if fits and all(map(_is_utf8, types)) else None
        if kinds == {"int"}:
            if least >= -(2**63) and greatest < 2**63:
                return pa.int64()
            return pa.uint64() if self._rich and least >= 0 and greatest < 2**64 else None
        if kinds <= {"int", "Decimal"}:
            fits = self._scale <= _DECIMAL_DIGITS and max(-least, greatest) < 10 ** (
                _DECIMAL_DIGITS - self._scale
            )
            return pa.decimal128(_DECIMAL_DIGITS, self._scale) if fits else None
        if "int" in kinds and kinds <= {"int", "float", "float32"}:
            return pa.float64() if max(-least, greatest) <= 2**53 else None  # a float holds those exactly
        return _TYPES.get(frozenset(kinds))

    def array(self, cells: list[Any], arrow_type: Any) -> Any:
        nan_is_null = any(it._nan_is_null for it in self.walk())
        if not any(it._needs_converting for it in self.walk()):
            try:
                return pa.array(cells, arrow_type, from_pandas=nan_is_null)
            except UnicodeEncodeError:  # half an emoji
                pass
        return pa.array(list(map(self._converted, cells)), arrow_type, from_pandas=nan_is_null)

    def _converted(self, value: Any) -> Any:
        value = self._native(value)
        if type(value) is str:
            return value if value.isascii() else escape_surrogates(value)
        if type(value) is list:
            return list(map(self._converted, value))
        if type(value) is dict:
            return {name: self._converted(part) for name, part in value.items()}
        return value

    def _native(self, value: Any) -> Any:
        """Convert a value, but not its parts, to a type that Arrow knows if it has one."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind in _BASIC:
            return value
        if kind is tuple:
            return list(value)
        if numpy and isinstance(value, numpy.floating) and value.itemsize <= 8:
            return float(value)  # its JSON form may be the string "NaN"
        if not self._rich:
            return json_form(value)
        if is_pandas_null(value):
            return None
        if (named := fields(value)) is not None:
            return dict(named)
        if kind in _RICH or isinstance(value, datetime):
            return value
        if isinstance(value, timedelta) and not getattr(value, "nanoseconds", 0):
            return timedelta(value.days, value.seconds, value.microseconds)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, set | frozenset):
            return sorted_set(value, to_json)
        if numpy and isinstance(value, numpy.ndarray) and value.ndim:
            if kind is numpy.ndarray and value.ndim == 1 and value.dtype == numpy.float32:
                return numpy.ascontiguousarray(value)
            return value.tolist() if value.ndim == 1 and value.dtype.char not in "MmgGV" else list(value)
        if numpy and isinstance(value, numpy.datetime64) and type(moment := value.item()) is not int:
            return moment
        return json_form(value)


def _is_utf8(name: Any) -> bool:
    return bool(escape_surrogates(name) == name)


class TypeSurvey:
    """Finds the columns of a result, and the type of each."""

    def __init__(self) -> None:
        self.columns = ColumnSurvey()
        self.types: dict[int | str | None, ColumnType] = {}  # by the place in the key, or by field
        self.rows = 0

    def type_of(self, column: int | str | None) -> ColumnType:
        if column not in self.types:
            self.types[column] = ColumnType(rich=isinstance(column, str))
        return self.types[column]

    def add(self, keys: list[Any], values: list[Any]) -> None:
        self.columns.add(keys, values)
        self.rows += len(keys)
        for place, cells in enumerate(key_cells(keys, self.columns.key_width)):
            self.type_of(place).add(cells)
        named = fields_of(values)
        for name in [None] if named is None else set(chain.from_iterable(named)):
            self.type_of(name).add(field_cells(values, named, name))

    def merge(self, later: TypeSurvey) -> None:
        self.columns.merge(later.columns)
        self.rows += later.rows
        for column, found in later.types.items():
            self.type_of(column).merge(found)


class Parquet:
    """Converts rows to Arrow tables, and those to a Parquet file."""

    def __init__(self, survey: TypeSurvey, result: ResultRows) -> None:
        self._records = records = result.shape == "records"
        self._columns = columns = survey.columns.columns(result)
        self._found = list(map(survey.type_of, [*range(len(columns.key_names)), *columns.field_names]))
        # Readers join a column of Arrow's null type with one of any type in another file.
        self._types = [found.arrow_type(pa.null() if records else pa.string()) for found in self._found]
        types = [pa.string() if it is None else it for it in self._types]
        self.schema = pa.schema(zip(map(escape_surrogates, columns.header()), types, strict=True))
        size = sum(part.size for found in self._found for part in found.walk()) if records else 0
        self._group_rows = (
            max(1, min(_GROUP_ROWS, _GROUP_BYTES * survey.rows // size)) if size else _GROUP_ROWS
        )

    def table(self, keys: list[Any], values: list[Any]) -> Any:
        arrays = [
            _texts(cells, self._records) if arrow_type is None else found.array(cells, arrow_type)
            for found, arrow_type, cells in zip(
                self._found, self._types, self._columns.cells(keys, values), strict=True
            )
        ]
        return pa.table(arrays, schema=self.schema)

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        """Return rows in Arrow's stream format, for `decode` in another process."""
        with pa.ipc.new_stream(file := io.BytesIO(), self.schema) as writer:
            writer.write_table(self.table(keys, values))
        return file.getvalue()

    def decode(self, data: bytes) -> Any:
        return pa.ipc.open_stream(data).read_all()

    def joined(self, tables: Iterable[Any]) -> Any:
        return pa.concat_tables([self.schema.empty_table(), *tables])

    def file(self, tables: Iterable[Any]) -> Iterator[bytes]:
        """Yield the bytes of a Parquet file. They do not depend on how the rows were cut into `tables`."""
        import pyarrow.parquet

        sink = _Sink()
        # Not every reader takes a file without columns.
        schema = self.schema if self.schema.names else pa.schema([("empty", pa.null())])
        with pyarrow.parquet.ParquetWriter(sink, schema) as writer:
            for group in self._row_groups(tables):
                writer.write_table(group)
                yield from sink.take()
        yield from sink.take()

    def _row_groups(self, tables: Iterable[Any]) -> Iterator[Any]:
        waiting, rows = [], 0
        for table in tables:
            waiting.append(table)
            rows += len(table)
            while rows >= self._group_rows:
                joined = pa.concat_tables(waiting)
                yield joined.slice(0, self._group_rows).combine_chunks()
                waiting, rows = [joined.slice(self._group_rows)], rows - self._group_rows
        if rows:
            yield pa.concat_tables(waiting).combine_chunks()


def _texts(cells: Sequence[Any], of_records: bool) -> Any:
    """Return cells that have no one type as JSON. In a record, a string stays as it is, as in a CSV file."""

    def text(cell: Any) -> str:
        return escape_surrogates(cell) if of_records and type(cell) is str else to_json(cell).decode()

    return pa.array([None if it is None else text(it) for it in cells], pa.string())


class _Sink(io.RawIOBase):
    """A file whose bytes are taken as soon as they are written."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def take(self) -> list[bytes]:
        chunks, self._chunks = self._chunks, []
        return chunks
