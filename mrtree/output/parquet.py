"""Parquet, with the columns of a CSV file and their types kept.

Arrow's own inference converts silently (a datetime among dates loses its time), so the types are found
here, in a pass of their own. A column that no one Arrow type holds exactly is written as JSON text.
"""

import sys
import tempfile
from collections.abc import Iterator
from datetime import date, datetime
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mrtree.output.answer import ResultRows
from mrtree.output.columns import Columns
from mrtree.output.forms import json_form, to_json

_GROUP_ROWS = 16_384
_TYPES = {
    frozenset(kinds): arrow
    for *kinds, arrow in [
        (pa.string(),),
        ("str", pa.string()),
        ("bool", pa.bool_()),
        ("bytes", pa.binary()),
        ("date", pa.date32()),
        ("naive", pa.timestamp("us")),
        ("aware", pa.timestamp("us", "UTC")),
        ("int", pa.int64()),
        ("long", pa.int64()),
        ("int", "long", pa.int64()),
        ("float", pa.float64()),
        ("int", "float", pa.float64()),
    ]
}


def _native(value: Any) -> Any:
    """`value`, in a type that Arrow knows if it has one."""
    if value is None or type(value) in (str, int, float, bool, bytes, date, datetime):
        return value
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.floating) and value.itemsize <= 8:
        return float(value)  # whose JSON form may be the string "NaN"
    return list(map(_native, value)) if type(value) in (list, tuple) else json_form(value)


def _kind(value: Any) -> str:
    match value:
        case bool():
            return "bool"
        case int():  # an "int" is one that a float holds exactly
            return "int" if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else "huge"
        case datetime():
            return "naive" if value.utcoffset() is None else "aware"
    return type(value).__name__


def _arrow_type(kinds: set[str], member_kinds: set[str]) -> Any:
    if kinds == {"list"}:
        member = _TYPES.get(frozenset(member_kinds))
        return member and pa.list_(member)
    return _TYPES.get(frozenset(kinds))


def parquet(answer: ResultRows) -> Iterator[bytes]:
    columns = Columns.of(answer)
    names = columns.header()
    seen: list[tuple[set[str], set[str]]] = [(set(), set()) for _ in names]
    for row in columns.rows(answer, _native):
        for (kinds, member_kinds), value in zip(seen, row, strict=True):
            if value is not None:
                kinds.add(_kind(value))
            if type(value) is list:
                member_kinds.update(_kind(member) for member in value if member is not None)
    types = [_arrow_type(*found) for found in seen]
    schema = pa.schema(zip(names, (arrow or pa.string() for arrow in types), strict=True))

    def typed(key: Any, value: Any) -> list[Any]:
        return [
            None if cell is None else _native(cell) if arrow else to_json(cell).decode()
            for cell, arrow in zip(columns.cells(key, value), types, strict=True)
        ]

    rows = answer.map(typed)
    with tempfile.TemporaryFile() as file:
        with pq.ParquetWriter(file, schema) as writer:
            while group := list(islice(rows, _GROUP_ROWS)):
                writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")
