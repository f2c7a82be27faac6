"""The built-in job `stats`: count, sum, minimum, maximum and mean of one column, grouped by some others."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, Self

from mrtree import reducers
from mrtree.blocks.kernel import compiled
from mrtree.blocks.keys import all_plain
from mrtree.errors import CallError, UsageError
from mrtree.formats import Batch, Cells
from mrtree.job import Job, compile_job
from mrtree.jobs.numerals import to_number
from mrtree.options import Options
from mrtree.plan.stage import Plan
from mrtree.text import brief_repr
from mrtree.worker import context

REVISION = 2
MISSING = "missing cell"

_KERNEL = compiled("mrtree.jobs._stats")
_TOTALS = ("total", "totals", "subtotal", "grand total")
_COMPARED_GROUPS, _NAMED_PAIRS = 1_000_000, 5

Folded = tuple[list[Any], list[Any], list[tuple[str, int]]]  # keys, their states, and tallies


def job(by: str, of: str, decimal: str | None = None) -> Job[Any, Any]:
    """Return `stats` as a plain job, for `mrtree.run`.

    `by` is one column or several with commas between; `decimal` is the decimal mark, `.` or `,`.
    """
    return ColumnStats.parse(by, of, decimal).job()


def plan(options: Options, by: str, of: str, decimal: str | None = None) -> Plan:
    """Return `stats` as the command line runs it: with the kernel's parser, and a review of the groups."""
    stats = ColumnStats.parse(by, of, decimal)
    plain = compile_job(stats.job(), options)
    stage = replace(plain.stages[0], bulk=stats.measure_batch if _KERNEL and not options.each else None)
    return replace(plain, stages=(stage,), review=similar_groups)


@dataclass(frozen=True)
class StatsJob(Job[Any, Any]):
    """A `Job` with two more settings for its reader, which `plan.stage.Reading` describes."""

    decimal: str | None = None
    known_columns: tuple[str, ...] = ()


class ColumnStats:
    """Maps records to (group, number) pairs one by one or, in the kernel, folds a whole batch."""

    def __init__(self, by: Sequence[str], of: str, decimal: str | None) -> None:
        self.columns, self._of, self._decimal = (*by, of), of, decimal

    @classmethod
    def parse(cls, by: str, of: str, decimal: str | None) -> Self:
        if decimal not in (None, ".", ","):
            raise UsageError(f"decimal must be . or , and not {decimal!r}")
        return cls([name.strip() for name in by.split(",")], of.strip(), decimal)

    def job(self) -> Job[Any, Any]:
        return StatsJob(
            self.measure,
            reducers.stats,
            each="record",
            key_names=self.columns[:-1],
            decimal=self._decimal,
            known_columns=self.columns,
        )

    def measure(self, record: dict[str, Any]) -> Iterator[tuple[Any, int | float]]:
        try:
            *key, cell = map(record.__getitem__, self.columns)
        except KeyError:
            *key, cell = map(record.__getitem__, _columns(self.columns, tuple(record)))
        if (number := self._number(cell)) is None:
            context.tally(MISSING)
            return
        if key[-1] == "":
            _refuse_total(record)
        yield _label(key[0]) if len(key) == 1 else tuple(map(_label, key)), number

    def _number(self, cell: Any) -> int | float | None:
        return to_number(cell, self._decimal, self._of)

    def measure_batch(self, batch: Batch) -> Folded | None:
        """Fold a batch as `measure` and the reducer would, or return None if anything in it is unusual."""
        try:
            found = (
                self._fold_cells(batch.raw) if isinstance(batch.raw, Cells) else self._fold_arrow(batch.raw)
            )
        except (CallError, OverflowError):
            return None
        if not found:
            return None
        columns, states, missing = found
        if "" in columns[-1] and not _lacks_totals(batch.raw):
            return None
        labels = [list(map(_label, column)) for column in columns]
        keys = labels[0] if len(labels) == 1 else list(zip(*labels, strict=True))
        # Two spellings of one group would have to be joined in the order of their rows.
        if not all_plain(keys) or len(set(keys)) < len(keys):
            return None
        return keys, states, [(MISSING, missing)] if missing else []

    def _fold_cells(self, cells: Cells) -> Any:
        names = _columns(self.columns, tuple(name for name in cells.names if name is not None))
        *by, of = map(cells.names.index, names)
        semicolons, decimal = context.current.get().delimiter == ";", self._decimal
        point, comma = decimal != ",", decimal == "," or (semicolons and not decimal)
        three_places = bool(decimal) or not semicolons
        return _KERNEL.fold_cells(
            cells.data, len(cells.names), by, of, point, comma, three_places, self._number
        )

    def _fold_arrow(self, table: Any) -> Any:
        import pyarrow as pa

        *by, of = map(table.column, _columns(self.columns, tuple(table.schema.names)))
        if pa.types.is_signed_integer(of.type) or of.type in (pa.float32(), pa.float64()):
            wide = pa.int64() if pa.types.is_integer(of.type) else pa.float64()
            of = of if of.type == wide else of.cast(wide)
        else:
            return None
        if None in (buffers := [_key_buffers(column) for column in by]):
            return None
        present, values = of.buffers()
        rows, states, missing = _KERNEL.fold_columns(
            *(buffers, _bytes(values)[8 * of.offset : 8 * (of.offset + len(of))], of.type == pa.int64()),
            *(_bytes(present) if of.null_count else None, of.offset),
        )
        return [[column[row].as_py() for row in rows] for column in by], states, missing


def _bytes(buffer: Any) -> memoryview:
    return memoryview(b"" if buffer is None else buffer).cast("B")


def _key_buffers(column: Any) -> tuple[memoryview, memoryview | None] | None:
    """Return an Arrow column as `fold_columns` takes it, or None if it has nulls or an unusual type."""
    import pyarrow as pa

    if column.null_count:
        return None
    if pa.types.is_dictionary(column.type):
        column = column.indices
    elif pa.types.is_large_string(column.type):
        column = column.cast(pa.string())
    start, stop = column.offset, column.offset + len(column)
    if pa.types.is_string(column.type):
        _, offsets, data = column.buffers()
        return _bytes(data), _bytes(offsets)[4 * start : 4 * stop + 4].cast("i")
    if pa.types.is_integer(column.type) or pa.types.is_date(column.type):
        size = column.type.byte_width
        return _bytes(column.buffers()[1])[size * start : size * stop], None
    return None


def _lacks_totals(raw: Any) -> bool:
    return isinstance(raw, Cells) and "total" not in raw.data.decode(errors="replace").casefold()


def _refuse_total(record: dict[str, Any]) -> None:
    """Raise for a spreadsheet's row of totals, which would pass for a group without a name."""
    if any(type(cell) is str and cell.strip(" :").casefold() in _TOTALS for cell in record.values()):
        raise CallError("this looks like a row of totals; remove it, or pass --tolerate to skip it")


def _label(cell: Any) -> Any:
    return cell.strip() if type(cell) is str else cell


@lru_cache(maxsize=256)
def _columns(wanted: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name if name in names else _in_any_case(name, names) for name in wanted)


def _in_any_case(wanted: str, names: tuple[str, ...]) -> str:
    found = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if len(found) > 1:
        raise CallError(f"{wanted!r} may be the column {found[0]!r} or {found[1]!r}; spell it exactly")
    if not found:
        shown = ", ".join(map(repr, names[:30])) + (", …" if len(names) > 30 else "")
        raise CallError(f"no column {wanted!r} for --set by= or of=; the columns are {shown}")
    return found[0]


def similar_groups(rows: Iterable[tuple[Any, Any]]) -> Iterator[str]:
    """Yield a notice if some groups differ only in case, spacing, Unicode form or a trailing .0."""
    first: dict[Any, Any] = {}
    pairs = []
    for key, _ in islice(rows, _COMPARED_GROUPS):
        if (earlier := first.setdefault(_plainly(key), key)) is not key:
            pairs.append((earlier, key))
    if pairs:
        named = "; ".join(f"{brief_repr(a)} and {brief_repr(b)}" for a, b in pairs[:_NAMED_PAIRS])
        more = f"; and {len(pairs) - _NAMED_PAIRS:,} more" if len(pairs) > _NAMED_PAIRS else ""
        yield (
            "Some groups differ only in letter case, spacing, Unicode form or the way a number is written, "
            f"and are counted apart: {named}{more}."
        )


def _plainly(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plainly, key))
    text = " ".join(unicodedata.normalize("NFKC", str(key)).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) if text[-1:] == "0" else text
