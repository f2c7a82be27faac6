"""Turning a result into the bytes of its files, in parts that workers can make side by side.

There are up to two passes over the rows. The first surveys them, if the format must know its columns or
types, and the second encodes them. Both run in the workers, on ranges of blocks, unless the result is small.

Where blocks end depends on timing, and the bytes must not. A plain file is the same however it is cut. A
compressed or sharded one is cut by the data alone: each row has a size, that of its JSON, and a row belongs
to part n if the sizes of the rows before it add up to between n and n + 1 times the size of a part.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, repeat
from operator import add, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from mrtree.blocks import codec
from mrtree.blocks.codec import Blocks, Run
from mrtree.output import encoders, pickles
from mrtree.output.columns import ColumnSurvey
from mrtree.output.compression import compress
from mrtree.output.encoders import Encoder, KeySurvey, Survey
from mrtree.output.files import Extent
from mrtree.output.rows import Block, ResultRows, naming_bad_row
from mrtree.output.values import NoForm, dumps, to_json

if TYPE_CHECKING:
    from mrtree.output.parquet import Parquet

_PART_BYTES = 4 << 20  # before compression
_PARTS_IN_A_SHARD = 16  # at least, so that a shard is near its size
_TASK_BYTES = 8 << 20
_SMALL_RESULT = 4 << 20  # in stored bytes. Below this, plain JSON Lines are quicker to make than to hand out
_SMALL_RESULT_OTHERWISE = 1 << 20


class OutputFormat(NamedTuple):
    """An output format: its survey, if it needs one, and how to make its encoder from that."""

    survey: Callable[[], Survey] | None
    encoder: Callable[[Any, ResultRows, Layout], Encoder | Parquet]


def _json_lines(survey: None, result: ResultRows, layout: Layout) -> Encoder:
    return encoders.JsonLines(result.shape == "records")


def _delimited(survey: ColumnSurvey, result: ResultRows, layout: Layout) -> Encoder:
    return encoders.Delimited(
        survey.columns(result), "\t" if layout.format == "tsv" else ",", layout.raw_cells
    )


def _type_survey() -> Survey:
    from mrtree.output.parquet import TypeSurvey

    return TypeSurvey()


def _parquet(survey: Any, result: ResultRows, layout: Layout) -> Parquet:
    from mrtree.output.parquet import Parquet

    return Parquet(survey, result)


FORMATS = {
    "jsonl": OutputFormat(None, _json_lines),
    "json": OutputFormat(KeySurvey, lambda survey, result, _: encoders.Json.of(survey, result)),
    "csv": OutputFormat(ColumnSurvey, _delimited),
    "tsv": OutputFormat(ColumnSurvey, _delimited),
    "txt": OutputFormat(ColumnSurvey, lambda survey, result, _: encoders.PlainText.of(survey, result)),
    "md": OutputFormat(ColumnSurvey, lambda survey, result, _: encoders.Markdown.of(survey, result)),
    "pkl": OutputFormat(KeySurvey, lambda survey, result, _: encoders.Pickle.of(survey, result)),
    "parquet": OutputFormat(_type_survey, _parquet),
}


class Layout(NamedTuple):
    """The settings that decide an output's bytes."""

    format: str = "jsonl"
    compression: str | None = None
    shard_size: int | None = None
    raw_cells: bool = False

    @property
    def part_size(self) -> int | None:
        """How much a part holds, or None if the bytes do not depend on that. A Parquet part is a shard."""
        if self.format == "parquet":
            return self.shard_size
        if self.shard_size:
            return max(1, min(_PART_BYTES, self.shard_size // _PARTS_IN_A_SHARD))
        return _PART_BYTES if self.compression else None


class EncodingWorkers(NamedTuple):
    """The run's workers. `map(function, tasks)` yields `function(task, store)` for each task, in order."""

    map: Callable[[Callable[[Any, Blocks], Any], Iterable[Any]], Iterator[Any]]
    number: int
    share_files: bool  # whether they can write to this machine's folders


class Part(NamedTuple):
    """Some rows, encoded and compressed. `size` is their length before compression."""

    size: int
    chunks: Iterable[bytes | Extent]


def encode_whole(result: ResultRows, layout: Layout) -> Iterator[bytes]:
    """Yield the bytes of one file, made here as one compressed stream."""
    encoder, _ = _prepare(result, layout, None)
    if layout.format == "parquet":
        return _parquet_file(encoder, result.blocks())

    def chunks() -> Iterator[bytes]:
        yield encoder.head()
        has_rows = False
        for data in _encoded_blocks(encoder, result):
            yield encoder.separator * has_rows + data
            has_rows = True
        yield encoder.tail(has_rows)

    return compress(chunks(), layout.compression)


def arrow_table(result: ResultRows) -> Any:
    """Return the `pyarrow.Table` that a Parquet file of the result would hold."""
    encoder, _ = _prepare(result, Layout("parquet"), None)
    return encoder.joined(naming_bad_row(encoder.table, block) for block in result.blocks() if block[0])


def encode_files(
    result: ResultRows, layout: Layout, workers: EncodingWorkers | None = None, scratch: str | None = None
) -> Iterator[Iterable[bytes | Extent]]:
    """Yield the chunks of each file: one, or a file for each shard. Read each before asking for the next.

    Workers that share this machine's files leave their parts in the folder `scratch`, if one is given.
    """
    workers = workers if _is_worth_sharing(result, layout, workers) else None
    is_parquet = layout.format == "parquet"
    if not workers and not layout.part_size:
        yield encode_whole(result, layout)
        return
    encoder, sizes = _prepare(result, layout, workers)
    if workers:
        folder = scratch if workers.share_files and (layout.shard_size or not is_parquet) else None
        parts = _parts_from_workers(_tasks(result, encoder, layout, sizes, workers, folder), workers)
    else:
        parts = _parts(result, encoder, layout)
    if is_parquet and not layout.shard_size:
        yield encoder.file(encoder.decode(data) for part in parts for data in part.chunks)
        return
    shards: Iterator[Iterable[bytes | Extent]]
    if is_parquet:
        shards = (part.chunks for part in parts)
    else:
        shards = (_file(encoder, some, layout.compression) for some in _shards(parts, layout))
    first = next(shards, None)
    yield first or (encoder.file(()) if is_parquet else _file(encoder, (), layout.compression))
    yield from shards


def _is_worth_sharing(result: ResultRows, layout: Layout, workers: EncodingWorkers | None) -> bool:
    if not workers or workers.number < 2 or not result.stored or len(result.stored[0]) < 2:
        return False
    small = _SMALL_RESULT if layout == Layout() else _SMALL_RESULT_OTHERWISE
    return sum(ref.size for ref in result.stored[0]) >= small


def _shards(parts: Iterable[Part], layout: Layout) -> Iterator[Iterator[Part]]:
    """Group parts into files of up to the shard size. A part that is larger has a file to itself."""
    number, filled = 0, 0

    def shard_of(part: Part) -> int:
        nonlocal number, filled
        if layout.shard_size and filled + part.size > layout.shard_size:
            number, filled = number + 1, 0
        filled += part.size
        return number

    return map(itemgetter(1), groupby(parts, shard_of))


def _file(encoder: Encoder, parts: Iterable[Part], compression: str | None) -> Iterator[bytes | Extent]:
    def packed(data: bytes) -> bytes:
        return b"".join(compress([data], compression))

    head, has_rows = encoder.head(), False
    separator = encoder.separator and packed(encoder.separator)
    yield head and packed(head)
    for part in parts:
        yield separator * has_rows
        yield from part.chunks
        has_rows = True
    if (tail := encoder.tail(has_rows)) or not (head or has_rows):  # even an empty archive has a header
        yield packed(tail)


# The first pass


def _prepare(result: ResultRows, layout: Layout, workers: EncodingWorkers | None) -> tuple[Any, list[int]]:
    """Return the encoder and, if workers are to cut the rows into parts, the size of each block."""
    make_survey, make_encoder = FORMATS[layout.format]
    survey, sizes = make_survey() if make_survey else None, list[int]()
    if workers and result.stored and (survey or layout.part_size):
        ranges = _block_ranges(result.stored[0], workers)
        tasks = ((refs, layout.format, bool(layout.part_size)) for refs in ranges)
        for found, more_sizes in workers.map(_survey_range, tasks):
            sizes += more_sizes
            if survey:
                survey.merge(found)
    elif survey:
        survey, _ = _survey(result.blocks(), make_survey, measure=False)
    return make_encoder(survey, result, layout), sizes


def _survey(
    blocks: Iterable[Block], make_survey: Callable[[], Survey] | None, measure: bool
) -> tuple[Any, list[int]]:
    survey, sizes = make_survey() if make_survey else None, []
    for block in blocks:
        if survey and block[0]:
            naming_bad_row(survey.add, block)
        if measure:
            sizes.append(sum(_row_sizes(block)))
    return survey, sizes


def _survey_range(task: tuple[Run, str, bool], store: Blocks) -> tuple[Any, list[int]]:
    run, format, measure = task
    return _survey(ResultRows.of(run, store).blocks(), FORMATS[format].survey, measure)


def _row_sizes(block: Block) -> Iterator[int]:
    keys, values = block
    has_keys = keys.count(None) < len(keys)
    return map(add, _json_sizes(keys) if has_keys else repeat(len("null")), _json_sizes(values))


def _json_sizes(values: list[Any]) -> list[int]:
    try:
        return list(map(len, map(dumps, values)))
    except orjson.JSONEncodeError:
        return list(map(_size_of_any, values))


def _size_of_any(value: Any) -> int:
    try:
        return len(dumps(value))
    except orjson.JSONEncodeError:
        try:
            return len(to_json(value))
        except NoForm:
            return len(pickles.opcodes(value))


def _block_ranges(run: Run, workers: EncodingWorkers) -> Iterator[Run]:
    """Cut a run into ranges of about equal stored size, several for each worker."""
    ends = list(accumulate(ref.size for ref in run))
    step = max(1, min(_TASK_BYTES // 4, ends[-1] // (4 * workers.number)))
    for _, refs in groupby(zip(ends, run, strict=True), lambda it: (it[0] - it[1].size) // step):
        yield tuple(map(itemgetter(1), refs))


# The second pass


class _EncodeTask(NamedTuple):
    """A range of blocks to encode."""

    run: Run
    encoder: Any
    layout: Layout
    scratch_file: str | None
    # Only if the rows are cut into parts: the total size before each block and after the last, and the
    # numbers of this task's parts. The first and the last block may also hold rows of other tasks.
    offsets: Sequence[int] = ()
    numbers: range | None = None


def _tasks(
    result: ResultRows,
    encoder: Any,
    layout: Layout,
    sizes: list[int],
    workers: EncodingWorkers,
    scratch: str | None,
) -> Iterator[_EncodeTask]:
    assert result.stored
    run = result.stored[0]

    def file(number: int) -> str | None:
        return scratch and os.path.join(scratch, f"part-{number}")

    if not (part_size := layout.part_size):
        for number, refs in enumerate(_block_ranges(run, workers)):
            yield _EncodeTask(refs, encoder, layout, file(number))
        return
    offsets = [0, *accumulate(sizes)]
    task_size = max(min(_TASK_BYTES, offsets[-1] // (4 * workers.number)), offsets[-1] // len(run))
    step = max(1, task_size // part_size)
    for first in range(0, offsets[-1] // part_size + 1, step):
        start = bisect_right(offsets, first * part_size) - 1
        stop = bisect_left(offsets, (first + step) * part_size)
        numbers = range(first, first + step)
        yield _EncodeTask(run[start:stop], encoder, layout, file(first), offsets[start : stop + 1], numbers)


def _parts_from_workers(tasks: Iterable[_EncodeTask], workers: EncodingWorkers) -> Iterator[Part]:
    for parts in workers.map(_encode_range, tasks):
        yield from parts
        if parts and isinstance(extent := parts[0].chunks[0], Extent):
            os.unlink(extent.path)


def _encode_range(task: _EncodeTask, store: Blocks) -> list[Part]:
    parts = _parts(ResultRows.of(task.run, store), task.encoder, task.layout, task.offsets, task.numbers)
    if task.scratch_file is None:
        return [Part(part.size, list(part.chunks)) for part in parts]
    saved = []
    with open(task.scratch_file, "wb") as file:
        for part in parts:
            start = file.tell()
            file.writelines(part.chunks)  # type: ignore[arg-type]
            saved.append(Part(part.size, [Extent(task.scratch_file, start, file.tell() - start)]))
    return saved


def _parts(
    result: ResultRows,
    encoder: Any,
    layout: Layout,
    offsets: Sequence[int] = (),
    numbers: range | None = None,
) -> Iterator[Part]:
    if not layout.part_size:
        yield from (Part(len(data), [data]) for data in _encoded_blocks(encoder, result))
        return
    for number, some in groupby(_cut(result.blocks(), layout.part_size, offsets), itemgetter(0)):
        if numbers is not None and number not in numbers:
            continue
        blocks = map(itemgetter(1), some)
        if layout.format == "parquet":
            yield Part(layout.part_size, _parquet_file(encoder, blocks))
        else:
            data = encoder.separator.join(naming_bad_row(encoder.encode, block) for block in blocks)
            yield Part(len(data), list(compress([data], layout.compression)))


def _cut(blocks: Iterable[Block], part_size: int, offsets: Sequence[int]) -> Iterator[tuple[int, Block]]:
    """Cut blocks where parts end, and yield each piece with the number of its part."""
    offset, ends = offsets[0] if offsets else 0, iter(offsets[1:])
    for keys, values in blocks:
        end = next(ends, None)
        if end is not None and offset // part_size == (end - 1) // part_size:  # no row need be measured
            yield offset // part_size, (keys, values)
            offset = end
            continue
        starts = list(accumulate(_row_sizes((keys, values)), initial=offset))
        offset, row = starts.pop(), 0
        while row < len(starts):
            number = starts[row] // part_size
            stop = bisect_left(starts, (number + 1) * part_size)
            yield number, (keys[row:stop], values[row:stop])
            row = stop


def _encoded_blocks(encoder: Any, result: ResultRows) -> Iterator[bytes]:
    if not (result.stored and isinstance(encoder, encoders.JsonLines)) or encoder.records:
        yield from (naming_bad_row(encoder.encode, block) for block in result.blocks() if block[0])
        return
    run, store = result.stored
    for ref in run:
        if (data := codec.json_lines(store.get(ref.id))) is None:
            data = naming_bad_row(encoder.encode, next(ResultRows.of((ref,), store).blocks()))
        yield data


def _parquet_file(encoder: Parquet, blocks: Iterable[Block]) -> Iterator[bytes]:
    return encoder.file(naming_bad_row(encoder.table, block) for block in blocks if block[0])
