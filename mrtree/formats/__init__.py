"""What the bytes of an input mean: lines, chunks, CSV, JSON, Parquet and spreadsheets.

`split` cuts an input into parts that workers can read alone, and `read` turns one part into batches of
arguments. Other packages ask `mode` about a value of `each`, and never test the value itself. Every
process imports this module, so the readers are imported only when they are used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree import text
from mrtree.errors import UsageError
from mrtree.formats.protocol import Batch, Cells, Opened, Split
from mrtree.formats.scratch import Scratch
from mrtree.plan.stage import Reading

if TYPE_CHECKING:
    from mrtree.sources.inputs import Input

__all__ = [
    "ARROW_ROWS",
    "REVISION",
    "Batch",
    "Cells",
    "Mode",
    "Opened",
    "Reading",
    "Scratch",
    "Split",
    "check",
    "extent",
    "line_of",
    "mode",
    "read",
    "settings",
    "split",
]

ARROW_ROWS = 65_536  # in an Arrow batch, unless `Reading.rows` says otherwise

# Raise a reader's number when it gives other records for the same bytes and the same `Split.layout`.
REVISION = {"text": 1, "csv": 1, "json": 1, "parquet": 1, "excel": 1, "arrow": 1}

_TABLE_SETTINGS = ("header", "names", "quote", "escape", "comment", "skip")


class Mode(NamedTuple):
    """What a value of `each` means to the rest of the program."""

    name: str
    reads_files: bool = False  # its inputs are files, which are listed and stamped
    one_call: bool = False  # each item is exactly one call
    has_lines: bool = False  # an offset is a line or a row, which `line_of` gives the number of
    split_size: int = 0  # the default; 0 if its inputs are never split
    unpacks: bool = False  # the function takes (key, value) as two arguments
    whole_files: bool = False  # the argument is a `File`
    values: bool = False  # the argument is the listed name itself
    objects: bool = False  # the argument is an object that a library call was given
    stored: bool = False  # it reads stored blocks: those objects, or the result of the stage before
    streams: bool = False  # its one call gets an iterator over all the rows of the stage before
    loads_values: bool = False  # spilled values are read back into memory before the call
    chunks: bool = False  # the argument is a `Chunk`, so results may depend on the split size
    records: bool = False  # the argument is a dict, or an Arrow batch of them
    arrow: bool = False  # `Batch.arguments` is one Arrow batch, and the function gets it whole
    settings: tuple[str, ...] = ()  # the fields of `Reading` that apply, beside encoding and delimiter


_RECORD_SETTINGS = (*_TABLE_SETTINGS, "columns", "sheet")
_MODES = (
    Mode("file", reads_files=True, one_call=True, whole_files=True),
    Mode("line", reads_files=True, has_lines=True, split_size=4 << 20),
    Mode("record", True, has_lines=True, split_size=4 << 20, records=True, settings=_RECORD_SETTINGS),
    Mode("arrow", True, False, True, 16 << 20, records=True, arrow=True, settings=_RECORD_SETTINGS),
    Mode("chunk", reads_files=True, split_size=8 << 20, chunks=True, settings=_TABLE_SETTINGS),
    Mode("value", one_call=True, values=True),
    Mode("object", objects=True, stored=True),
    Mode("pair", unpacks=True, stored=True, loads_values=True),
    Mode("group", unpacks=True, stored=True),
    Mode("stream", one_call=True, stored=True, streams=True),
)
_MODE_NAMED = {it.name: it for it in _MODES}


def mode(each: str) -> Mode:
    """Return what a value of `each` means."""
    return _MODE_NAMED[each]


def check(each: str, reading: Reading, split_size: int | None = None) -> None:
    """Raise a `UsageError` that names a setting which cannot apply to any input of this job."""
    if split_size and not mode(each).split_size:
        raise UsageError(f"--split-size is for lines, records and chunks; this job maps each {each}")
    for name in _RECORD_SETTINGS:
        if getattr(reading, name) not in (None, ()) and name not in mode(each).settings:
            flag = "--no-header" if name == "header" and not reading.header else f"--{name}"
            what = "records and chunks" if name in _TABLE_SETTINGS else "records"
            raise UsageError(f"{flag} is for the {what} of a table; this job maps each {each}")


def split(
    input: Input, each: str, reading: Reading, split_size: int, scratch: Scratch | str | None
) -> list[Split] | None:
    """Cut an input into at least one split. Return None if it can only be read from its start."""
    from mrtree.formats import splits

    found = splits.split(input.name, input.location, input.stamp[0], each, reading, split_size)
    if found is None:
        return None
    if mode(each).chunks:
        return [Split(*it)._replace(lines=1, chunk_lines=it.lines) for it in found]
    return [Split(*it) for it in found]


def read(
    input: Input,
    split: Split | None,
    each: str,
    reading: Reading,
    first: int,
    stop: int | None,
    split_size: int,
    scratch: Scratch | str | None,
) -> Opened:
    """Open a split, or a whole input, for the calls with `first <= offset < stop`."""
    from mrtree.formats import readers

    part: Any = split
    opened = readers.read(
        input.name, input.location, input.stamp, part, each, reading, first, stop, split_size
    )
    return Opened((Batch(*batch) for batch in opened.batches), opened.fallible, opened.delimiter)


def line_of(split: Split | None, each: str, offset: int) -> int | None:
    """Return the line on which a call's record begins, or the number of its row or array element."""
    if not mode(each).has_lines:
        return None
    return offset + (split.line if split else 1)


def extent(split: Split | None) -> str | None:
    """Say how much of the input a chunk holds, as in "1,200 lines, 8 MB". Return None for other splits."""
    if not split or not split.chunk_lines:
        return None
    return f"{text.count(split.chunk_lines, 'line')}, {text.count(split.stop - split.start, 'byte')}"


def settings(name: str, each: str, reading: Reading) -> tuple[Any, ...]:
    """Return all that decides the records of an input that has no splits, apart from its bytes."""
    from mrtree.sources.compression import plain_suffix

    return each, name == "-", plain_suffix(name), *vars(reading).values(), *REVISION.values()
