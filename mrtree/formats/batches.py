"""The plain data that every format gives: splits of an input, and batches of arguments."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# What a reader can leave out. Each is a noun that takes an "s".
TITLE = "title line"
SKIPPED = "skipped line"
COMMENT = "comment line"
EMPTY = "empty line"
REPEATED_HEADER = "repeated header"
ZEROS = "leading zero byte"

Counts = tuple[tuple[str, int], ...]  # how many of each kind were left out


class Split(NamedTuple):
    """A part of an input that can be read alone: a range of whole lines, some row groups, or a sheet.

    `digest` and `layout` together identify its records, in whatever file they stand, compressed or not.
    """

    start: int  # for text, a byte of the decompressed content; for Parquet, a row group
    stop: int
    line: int  # the number of its first line or row in the input
    lines: int  # how many offsets it has: one for each line, row or chunk
    digest: bytes
    layout: bytes  # what its reader needs to know from the rest of the input
    left_out: Counts = ()  # what lies above the first split of an input
    chunk_lines: int = 0  # how many lines its chunk holds
    joined: tuple[int, ...] = ()  # the offsets of JSON objects that share a line with the one before


class Cells(NamedTuple):
    """Rows of a CSV table with their quoting undone, for compiled code to read without making objects."""

    data: bytes  # UTF-8, row after row. The byte 0xFF, which UTF-8 never holds, ends every cell
    names: tuple[str | None, ...]  # one for each cell of a row; None for a column that records lack


class Batch(NamedTuple):
    """The arguments of consecutive calls, so that reading costs no Python step for each line."""

    offsets: Sequence[int]  # of each call within its item, increasing
    # One for each offset. It has a length and can be sliced and iterated, but may make its elements only
    # then. With each="arrow" it is a `pyarrow.RecordBatch`.
    arguments: Any
    bad: Sequence[tuple[int, str]] = ()  # the offset of each unreadable record, and why
    left_out: Sequence[tuple[int, str]] = ()  # the offset and kind of each line that is no record
    raw: Any = None  # the same records as `Cells` or a `pyarrow.RecordBatch`, if the reader has them so

    def within(self, first: int, stop: float) -> Batch:
        """Return the part with `first <= offset < stop`."""
        start, end = bisect_left(self.offsets, first), bisect_left(self.offsets, stop)
        bad = [entry for entry in self.bad if first <= entry[0] < stop]
        left_out = [entry for entry in self.left_out if first <= entry[0] < stop]
        if end - start == len(self.offsets):
            return Batch(self.offsets, self.arguments, bad, left_out, self.raw)
        arguments = self.arguments[start:end]
        return Batch(self.offsets[start:end], arguments, bad, left_out, getattr(arguments, "raw", None))


class Opened(NamedTuple):
    """An item that is ready to be read."""

    batches: Iterator[Batch]
    fallible: bool = False  # whether `batches` may still raise after it has yielded
    delimiter: str | None = None  # of a CSV table
    left_out: Counts = ()  # what lies above the first record of an input that has no splits


class BadRecord(NamedTuple):
    """Stands for a record that cannot be read."""

    why: str


class LeftOut(NamedTuple):
    """Stands for a line that is no record."""

    kind: str


def gather(records: Iterable[tuple[int, Any]]) -> Batch:
    """Make a batch from offsets, each with its record, `BadRecord` or `LeftOut`."""
    offsets, arguments, bad, left_out = [], [], [], []
    for offset, record in records:
        if type(record) is BadRecord:
            bad.append((offset, record.why))
        elif type(record) is LeftOut:
            left_out.append((offset, record.kind))
        else:
            offsets.append(offset)
            arguments.append(record)
    return Batch(offsets, arguments, bad, left_out)
