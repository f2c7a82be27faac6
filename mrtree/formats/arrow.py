"""Records of any format as Arrow batches, for `each="arrow"`.

CSV, JSON and sheets declare no types, so they are inferred from the whole input when it is split. Every
batch of an input therefore has the same schema, and no late cell can contradict it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from mrtree.errors import CallError
from mrtree.formats.batches import Batch
from mrtree.formats.modes import ARROW_ROWS, REVISION
from mrtree.formats.protocol import library

pa = library("pyarrow", 'each="arrow"', "parquet")

# What a column of strings may turn out to be, in order of preference, and what each of its cells must match.
# A number with a leading zero is a code, and one that would lose digits is an id: both stay text.
_DAY, _CLOCK = r"\d{4}-\d\d-\d\d", r"[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_WHOLE = r"(0|[1-9]\d{0,14})"
_TYPES = (
    (pa.int64(), r"-?(0|[1-9]\d*)"),
    (pa.float64(), rf"(?i)[-+]?(({_WHOLE}|(0|[1-9]\d*)\.\d*|\.\d+)(e[-+]?\d{{1,3}})?|inf)"),
    (pa.bool_(), r"(?i)true|false"),
    (pa.date32(), _DAY),
    (pa.timestamp("us"), f"{_DAY}({_CLOCK})?"),
    (pa.timestamp("us", "UTC"), _DAY + _CLOCK + r"(Z|[-+]\d\d(:?\d\d)?)"),
)
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>")
_FAILURES = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError, UnicodeError)


def pack(schema: Any) -> bytes:
    return b"%d %b" % (REVISION["arrow"], schema.serialize().to_pybytes())


def unpack(packed: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(packed.partition(b" ")[2]))


def infer(batches: Iterable[Batch], cells: str) -> Any:
    """Return a schema that fits every record of an input."""
    batches = (batch for batch in batches if batch.offsets)
    return _infer_from_strings(batches) if cells == "strings" else _infer_from_json(batches)


def _infer_from_strings(batches: Iterable[Batch]) -> Any:
    import pyarrow.compute as pc

    possible: dict[str, list[tuple[Any, str]]] = {}
    has_values = set()
    for batch in batches:
        for name, column in _strings(batch).items():
            types = possible.setdefault(name, list(_TYPES))
            if types and len(values := _present(pc.unique(column)).drop_null()):
                has_values.add(name)
                possible[name] = [it for it in types if _all_are(values, *it)]
    return pa.schema(
        (name, types[0][0] if types and name in has_values else pa.string())
        for name, types in possible.items()
    )


def _all_are(values: Any, kind: Any, pattern: str) -> bool:
    import pyarrow.compute as pc

    try:
        for some in values[:1], values:  # the first value alone rules out most types
            if not pc.all(pc.match_substring_regex(some, f"^(?:{pattern})$")).as_py():
                return False
        values.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True


def _present(column: Any) -> Any:
    """Return a column of strings with null for each cell that says that its value is missing."""
    import pyarrow.compute as pc

    return pc.if_else(pc.is_in(column, pa.array(_MISSING)), None, column)


def _strings(batch: Batch) -> dict[str, Any]:
    """Return the columns of a batch of table rows."""
    import pyarrow.compute as pc

    names = list(batch.arguments[0])
    if batch.raw is None:
        return {name: pa.array([record[name] for record in batch.arguments], pa.string()) for name in names}
    data, places = batch.raw
    cells = pc.split_pattern(pa.array([data[:-1]], pa.binary()), b"\xff").values.view(pa.string())
    rows = pa.FixedSizeListArray.from_arrays(cells, len(places))
    return {name: pc.list_element(rows, places.index(name)) for name in names}


def _infer_from_json(batches: Iterable[Batch]) -> Any:
    fields: dict[str, Any] = {}
    for batch in batches:
        for name in dict.fromkeys(chain.from_iterable(batch.arguments)):
            try:
                found = pa.schema([(name, _json_column(batch, name, None).type)])
                fields[name] = pa.unify_schemas(
                    [fields.get(name, found), found], promote_options="permissive"
                )
            except _FAILURES as error:
                raise _no_type(name, error) from None
    return pa.schema(it.field(0) for it in fields.values())


def _json_column(batch: Batch, name: str, kind: Any) -> Any:
    values = [record.get(name) for record in batch.arguments]
    column = pa.array(values, kind)
    if pa.types.is_floating(column.type) and bool in set(map(type, values)):  # pyarrow would make 1.0 of true
        raise pa.ArrowTypeError("it holds both numbers and true or false")
    return column


def _no_type(name: str, error: Exception) -> CallError:
    return CallError(f'no Arrow type fits all values of {name!r} ({error}); read it with each="record"')


def converted(batches: Iterable[Batch], schema: Any, cells: str) -> Iterator[Batch]:
    """Yield the same batches, each with an Arrow batch in place of its dicts."""
    for batch in batches:
        if not batch.offsets:
            yield batch
            continue
        strings = _strings(batch) if cells == "strings" else None
        columns = []
        for name, kind in zip(schema.names, schema.types, strict=True):
            try:
                if strings is None:
                    columns.append(_json_column(batch, name, kind))
                else:
                    columns.append(
                        strings[name] if kind == pa.string() else _present(strings[name]).cast(kind)
                    )
            except _FAILURES as error:
                raise _no_type(name, error) from None
        if columns:
            table = pa.RecordBatch.from_arrays(columns, schema=schema)
        else:
            table = pa.RecordBatch.from_struct_array(pa.array([{}] * len(batch.offsets), pa.struct([])))
        yield batch._replace(arguments=table, raw=None)


def regrouped(batches: Iterable[Batch], rows: int | None) -> Iterator[Batch]:
    """Yield batches of which the k-th holds the offsets from `k * rows` on, however the reader cut them."""
    rows = rows or ARROW_ROWS
    parts: list[Batch] = []
    current = 0
    for batch in batches:
        offsets = [*batch.offsets[:1], *batch.offsets[-1:], *(at for at, _ in (*batch.bad, *batch.left_out))]
        for number in range(min(offsets) // rows, max(offsets) // rows + 1) if offsets else ():
            if parts and number != current:
                yield _joined(parts)
                parts = []
            current = number
            parts.append(batch.within(number * rows, (number + 1) * rows))
    if parts:
        yield _joined(parts)


def _joined(parts: list[Batch]) -> Batch:
    bad = [entry for part in parts for entry in part.bad]
    left_out = [entry for part in parts for entry in part.left_out]
    filled = [part for part in parts if part.offsets]
    if len(filled) < 2:
        return Batch(*(filled[0][:2] if filled else ([], [])), bad, left_out)  # type: ignore[call-arg]
    table = pa.Table.from_batches([part.arguments for part in filled]).combine_chunks()
    whole, *more = table.to_batches()
    if more:
        raise CallError("a column of one Arrow batch would hold over 2 GB; pass a smaller --batch")
    offsets: Any = range(filled[0].offsets[0], filled[-1].offsets[-1] + 1)
    if len(offsets) != len(whole):
        offsets = [offset for part in filled for offset in part.offsets]
    return Batch(offsets, whole, bad, left_out)
