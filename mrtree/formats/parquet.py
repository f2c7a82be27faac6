"""Parquet files, by row group and column, on pyarrow."""

from __future__ import annotations

import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_128

from mrtree.blocks.kernel import compiled
from mrtree.errors import CallError
from mrtree.formats.batches import BadRecord, Batch, Opened, Split, gather
from mrtree.formats.header import check_columns, unique_names
from mrtree.formats.modes import TABLE_SETTINGS
from mrtree.formats.partitions import partition_folders, partition_value
from mrtree.formats.protocol import Request, library, unpack
from mrtree.formats.rows import Record, dict_maker

pa = library("pyarrow", "reading Parquet", "parquet")
pq = library("pyarrow.parquet", "reading Parquet", "parquet")

_native = compiled("mrtree.formats._rows")

_UNCONVERTIBLE = ValueError, OverflowError, KeyError, pa.ArrowException
_BUFFER = 1 << 20  # of each column, so that a row group of any size is read in little memory
_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 1 << 18
_IN_MEMORY = 48 << 20
_DICTS_AT_ONCE = 1024  # so few stay in the processor's cache while they are mapped


class _Columns(NamedTuple):
    """Which columns a file's records have."""

    stored: list[str] | None  # those to read from the file; None for all
    folders: dict[str, Any]  # those that its folders give, with their values
    names: list[str]  # all of them, in their order in a record
    range_index: tuple[str, int, int] | None = None  # a named one of pandas: name, start and step


def split(request: Request) -> list[Split]:
    """Cut a file between row groups. Small groups are joined until they reach the split size."""
    with _open(request) as (file, data):
        columns, metadata = _columns(request, file), file.metadata
        layout = request.layout("parquet", columns)
        schema = file.schema_arrow.remove_metadata().serialize().to_pybytes()
        splits: list[Split] = []
        start, line, rows, size, hasher = 0, 1, 0, 0, xxh3_128(schema)
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            _hash(hasher, request, data, group, number, columns.stored)
            # Encoding can shrink a row to a few bits, but calling the mapper on it takes as long as ever.
            rows, size = rows + group.num_rows, size + max(group.total_byte_size, 16 * group.num_rows)
            if size >= request.split_size or number + 1 == metadata.num_row_groups:
                hasher.update(b"%d" % line if columns.range_index else b"")
                splits.append(Split(start, number + 1, line, rows, hasher.digest(), layout))
                start, line, rows, size, hasher = number + 1, line + rows, 0, 0, xxh3_128(schema)
    return splits or [Split(0, 0, 1, 0, hasher.digest(), layout)]


def _hash(
    hasher: Any, request: Request, data: BinaryIO, group: Any, number: int, stored: list[str] | None
) -> None:
    """Add a row group to a digest: the bytes of the wanted columns or, if it is remote, the stamp."""
    hasher.update(b"%d," % group.num_rows)
    chunks = list(map(group.column, range(group.num_columns)))
    if any(chunk.file_path for chunk in chunks):
        raise CallError("is a summary of other Parquet files, and holds no rows; leave it out with --exclude")
    if request.input.is_remote:
        hasher.update(ascii((request.input.name, request.input.stamp, number)).encode())
        return
    for chunk in chunks:
        path = chunk.path_in_schema
        if stored is None or any(path == name or path.startswith(f"{name}.") for name in stored):
            hasher.update(ascii(path).encode())
            data.seek(min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0))
            for done in range(0, chunk.total_compressed_size, _BUFFER):
                hasher.update(data.read(min(_BUFFER, chunk.total_compressed_size - done)))


def read(request: Request, split: Split | None, first: int, stop: float) -> Opened:
    # The worker's next task may well have more rows of the same split.
    key = request.input.name, request.input.stamp[:5], request.reading, split
    decoder = request.scratch.latest("range", key, lambda: _Decoder(request, split))
    return Opened(
        _batches(decoder.tables(first, stop), first, stop, request.mode.arrow), not decoder.is_whole
    )


class _Decoder:
    """The decoded rows of one split, as Arrow batches, each with the offset of its first row.

    Damage shows only when its page is reached, so all but the largest splits are decoded at once. A row group
    can only be decoded from its start, so a larger split is decoded forwards from one read to the next.
    """

    def __init__(self, request: Request, split: Split | None) -> None:
        self._request, self._split = request, split
        self._rest: Iterator[tuple[int, Any]] | None = _tables(request, split)
        self._held: list[tuple[int, Any]] = []
        self.is_whole, size = True, 0
        for offset, table in self._rest:
            self._held.append((offset, table))
            if (size := size + table.nbytes) > _IN_MEMORY:
                self.is_whole = False
                break

    def tables(self, first: int, stop: float) -> Iterator[tuple[int, Any]]:
        """Yield batches that cover `first <= offset < stop`."""
        if not self.is_whole and (not self._rest or not self._held or first < self._held[0][0]):
            self._rest, self._held = _tables(self._request, self._split), []
        yield from self._held
        while not self.is_whole and not (self._held and self._held[-1][0] + len(self._held[-1][1]) >= stop):
            rest, self._rest = self._rest, None  # if it raises, the next read starts again
            following = next(rest or iter(()), None)
            self._rest = rest
            if following is None:
                return
            self._held = [following]
            yield following


def _batches(tables: Iterable[tuple[int, Any]], first: int, stop: float, as_arrow: bool) -> Iterator[Batch]:
    for offset, table in tables:
        start, end = max(first, offset), int(min(stop, offset + len(table)))
        if start < end:
            yield _batch(table.slice(start - offset, end - start), start, as_arrow)


def _tables(request: Request, split: Split | None) -> Iterator[tuple[int, Any]]:
    with _open(request) as (file, _):
        columns = _Columns(*unpack(split)[1]) if split else _columns(request, file)
        offset = 0
        for number in range(split.start, split.stop) if split else range(file.metadata.num_row_groups):
            group = file.metadata.row_group(number)
            if not group.num_rows:
                continue
            end = offset + group.num_rows
            # A value that is stored in one bit still takes 8 bytes in memory.
            row_size = max(group.total_byte_size // group.num_rows, 8 * len(columns.names), 1)
            rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // row_size)
            for table in file.iter_batches(rows, [number], columns.stored, use_threads=False):
                yield offset, _completed(table, columns, offset + (split.line - 1 if split else 0))
                offset += len(table)
            if offset != end:
                raise CallError(f"damaged Parquet file: row group {number} lacks some of its rows")


@contextmanager
def _open(request: Request) -> Iterator[tuple[Any, BinaryIO]]:
    """Open the input as a `ParquetFile`, and turn what pyarrow raises while it is open into `CallError`."""
    request.refuse(("encoding", "delimiter", "sheet", *TABLE_SETTINGS), "Parquet")
    input = request.input
    with request.open() as data:
        try:
            key = input.name, input.stamp[:5]
            metadata = request.scratch.latest("footer", key, lambda: pq.read_metadata(data))
            options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
            yield pq.ParquetFile(data, metadata=metadata, **options), data
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # If the disk or memory failed, the file may be sound. EINVAL is a seek to a damaged offset.
            if getattr(error, "errno", None) not in (None, errno.EINVAL) or isinstance(error, MemoryError):
                raise
            raise CallError(f"damaged or unreadable Parquet file: {str(error).strip()}") from None


def _columns(request: Request, file: Any) -> _Columns:
    schema, wanted = file.schema_arrow, list(request.reading.columns)
    own = [name or "" for name in unique_names(schema.names)]
    folders = {key: text for key, text in partition_folders(request.input.name).items() if key not in own}
    if folders:
        declared = {it["name"]: it["pandas_type"] for it in (schema.pandas_metadata or {}).get("columns", ())}
        folders = {key: partition_value(text, declared.get(key)) for key, text in folders.items()}
    index = _range_index(schema, file.metadata.num_rows, [*own, *folders])
    every = [*([index[0]] if index else []), *own, *folders]
    check_columns(wanted, every)
    if not wanted:
        return _Columns(None, folders, every, index)
    stored = [name for name in wanted if name in own] if own == schema.names else None
    return _Columns(stored, {key: value for key, value in folders.items() if key in wanted}, wanted, index)


def _range_index(schema: Any, rows: int, taken: list[str]) -> tuple[str, int, int] | None:
    """Return a named index of consecutive numbers, which pandas keeps in the metadata and in no column."""
    match schema.pandas_metadata:
        case {
            "index_columns": [{"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}]
        }:
            if step and len(range(start, stop, step)) == rows and name not in taken:
                return name, start, step
    return None


def _completed(table: Any, columns: _Columns, first_row: int) -> Any:
    """Return an Arrow batch with the columns of its folders and index added, all under their final names."""
    if table.schema.names == columns.names:
        return table
    arrays = dict(zip(unique_names(table.schema.names), table.columns, strict=True))
    for key, value in columns.folders.items():
        arrays[key] = pa.repeat(value, len(table))
    if columns.range_index:
        name, start, step = columns.range_index
        start += first_row * step
        arrays[name] = pa.array(range(start, start + len(table) * step, step), pa.int64())
    return pa.RecordBatch.from_arrays([arrays[name] for name in columns.names], columns.names)


def _batch(table: Any, offset: int, as_arrow: bool) -> Batch:
    offsets = range(offset, offset + len(table))
    if as_arrow:
        return Batch(offsets, table)
    if all(map(_always_converts, table.columns)):
        return Batch(offsets, _Records(table), raw=table)
    try:
        return Batch(offsets, _dicts(table), raw=table)
    except _UNCONVERTIBLE:
        return gather((offset + at, _record(table.slice(at, 1))) for at in range(len(table)))


def _always_converts(column: Any) -> bool:
    """Return whether making Python values of a column cannot fail, and so can wait until they are used."""
    kind, types = column.type, pa.types
    try:
        if types.is_dictionary(kind):
            return _always_converts(column.dictionary)
        if types.is_string(kind) or types.is_large_string(kind):
            column.validate(full=True)  # Parquet does not promise valid UTF-8
            return True
        if types.is_timestamp(kind) or types.is_date(kind):
            import pyarrow.compute as pc

            if types.is_timestamp(kind) and kind.unit == "ns":
                column = column.cast(pa.timestamp("us", kind.tz))
            pc.min_max(column).as_py()  # all that lies between two valid dates is valid
            return True
    except _UNCONVERTIBLE:
        return False
    plain = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_binary
    return types.is_null(kind) or any(test(kind) for test in plain)


def _dicts(table: Any) -> list[Record]:
    fields = tuple((sys.intern(name), at) for at, name in enumerate(table.schema.names))
    if not fields:
        return [{} for _ in range(len(table))]
    return dict_maker(fields, len(fields))(zip(*map(_values, table.columns), strict=True))


def _values(column: Any) -> list[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
        # Give a `datetime` whether or not pandas is installed, unless that would lose nanoseconds.
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.timestamp("us", column.type.tz))
    values: list[Any] = column.to_pylist()
    return values


def _record(row: Any) -> Record | BadRecord:
    record = {}
    for name, column in zip(row.schema.names, row.columns, strict=True):
        try:
            record[name] = _values(column)[0]
        except _UNCONVERTIBLE as error:
            return BadRecord(f"Python cannot hold the value in column {name!r}: {error}")
    return record


class _Records:
    """The dicts of an Arrow batch, as a sequence that makes them only when they are asked for."""

    def __init__(self, table: Any) -> None:
        self.raw = table

    def __len__(self) -> int:
        return len(self.raw)

    def __iter__(self) -> Iterator[Record]:
        if _native:
            names = list(map(sys.intern, self.raw.schema.names))
            records: Iterable[Record] = _native.ArrowIterator(self.raw, names, _values)
            return iter(records)
        starts = range(0, len(self), _DICTS_AT_ONCE)
        return chain.from_iterable(_dicts(self.raw.slice(start, _DICTS_AT_ONCE)) for start in starts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Records(self.raw[index])
        return _dicts(self.raw.slice(range(len(self))[index], 1))[0]
