"""The rows of CSV and TSV, as dicts.

`Table._record` defines what a row means. The two paths above it only recognise pieces in which it would
find nothing to remark on, and do those in bulk.
"""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter

from mrtree import text
from mrtree.formats.batches import BadRecord, Batch, gather
from mrtree.formats.framing import LIMIT, Quoting, all_but
from mrtree.formats.header import Header
from mrtree.sources.streams import undecodable

Record = dict[str, str]
_Maker = Callable[[Iterable[Sequence[str]]], list[Record]]


class CsvReader:
    def __init__(self, header: Header, encoding: str | None) -> None:
        csv.field_size_limit(max(LIMIT, csv.field_size_limit()))
        self._delimiter, self._names, self._spaced, _ = header
        self._encoding = encoding
        self._width = len(self._names)
        self._least = max((at + 1 for at, name in enumerate(self._names) if name is not None), default=0)
        self._unnamed = [at for at, name in enumerate(self._names) if name is None]
        self._quoting = Quoting(self._delimiter, self._width, self._spaced)
        self._dicts = _dict_maker(self._names)
        self._can_split = self._width > 1 and self._delimiter.isascii() and not self._spaced
        self._skeleton = self._delimiter.encode() * (self._width - 1) + b"\n"
        self._flesh = all_but(self._skeleton + b'"\r')

    def parse(self, piece: bytes, offset: int) -> Batch:
        return self._split(piece, offset) or self._quoted(piece, offset)

    def _split(self, piece: bytes, offset: int) -> Batch | None:
        """Rows of the right width without a quote, cut into cells by one `split`."""
        if not self._can_split or b'"' in piece:
            return None
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n")
        skeleton = piece.translate(None, self._flesh)
        count, width = len(skeleton) // self._width, self._width
        if skeleton != self._skeleton * count:
            return None
        try:
            cells = piece.replace(b"\n", self._skeleton[:1]).decode().split(self._delimiter)
        except UnicodeDecodeError:
            return None
        cells.pop()
        if not self._are_full(lambda column: cells[column::width]):
            return None
        return Batch(
            range(offset, offset + count), self._dicts(zip(*[iter(cells)] * width, strict=False)), []
        )

    def _quoted(self, piece: bytes, offset: int) -> Batch:
        lines = piece.count(b"\n")
        rows = self._quoting.rows(piece)
        offsets: Sequence[int] = range(offset, offset + lines)
        if len(rows) < lines:
            offsets = list(accumulate((row.count(b"\n") + 1 for row in rows[:-1]), initial=offset))
        try:
            table = list(self._reader(map(bytes.decode, rows)))
            in_step = len(table) == len(rows) and self._width > 1
            if in_step and self._are_full(lambda column: map(itemgetter(column), table)):
                return Batch(offsets, self._dicts(table), [])
        except (csv.Error, ValueError, IndexError):
            pass
        return gather(pair for pair in zip(offsets, map(self._record, rows), strict=True) if pair[1])

    def _are_full(self, column: Callable[[int], Iterable[str]]) -> bool:
        """Whether no row is empty, and no cell lies in a column without a name."""
        named = [at for at, name in enumerate(self._names) if name is not None]
        if not all(column(named[0])) and not all(map(any, zip(*map(column, named), strict=True))):
            return False
        return not any(any(column(at)) for at in self._unnamed)

    def _reader(self, rows: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(rows, delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True)

    def _record(self, row: bytes) -> Record | BadRecord | None:
        """None for an empty row."""
        try:
            line = row.decode().rstrip("\r")
            cells = next(self._reader([line]))
        except UnicodeDecodeError:
            return BadRecord(undecodable(self._encoding))
        except csv.Error as error:
            if "new-line" in str(error):
                return BadRecord("a carriage return inside a cell that is not in quotes")
            cells = line.split("\t")  # many programs write TSV with no quoting at all
            if self._delimiter != "\t" or len(cells) != self._width:
                return BadRecord('a quote is not closed, or text follows it; inside quotes, write " as ""')
        if not any(cells) or (len(cells) != max(2, self._width) and not "".join(cells).strip()):
            return None
        if not self._least <= len(cells) <= self._width:
            return BadRecord(self._ragged(len(cells)))
        if any(cells[at].strip() for at in self._unnamed if at < len(cells)):
            return BadRecord("a cell lies in a column that has no name; name it, or pass --tolerate")
        return {name: cell for name, cell in zip(self._names, cells, strict=False) if name is not None}

    def _ragged(self, cells: int) -> str:
        fix = f"quote cells that hold {self._delimiter!r}" if cells > self._least else "add the missing ones"
        return (
            f"{text.count(cells, 'cell')} where the header has {self._least}; {fix}, "
            "or pass --delimiter or --tolerate"
        )


@lru_cache(maxsize=16)
def _dict_maker(names: tuple[str | None, ...]) -> _Maker:
    """A comprehension for this header: a dict display is three times as fast as `dict(zip())`.

    It raises ValueError on a ragged row. Only numbers go into its source, never the names.
    """
    cells = "".join(f"cell{at}, " for at in range(len(names)))
    items = ", ".join(f"name{at}: cell{at}" for at, name in enumerate(names) if name is not None)
    scope = {f"name{at}": name for at, name in enumerate(names)}
    maker: _Maker = eval(f"lambda rows: [{{{items}}} for ({cells}) in rows]", scope)
    return maker


def header_line(header: Header) -> bytes:
    line = io.StringIO()
    csv.writer(line, delimiter=header.delimiter, lineterminator="\n").writerow(header.names)
    return line.getvalue().encode(errors="surrogateescape")
