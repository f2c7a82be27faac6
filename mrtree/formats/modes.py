"""What each value of `each` means, and which reading flags apply to it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from mrtree.errors import UsageError
from mrtree.plan.stage import Reading

ARROW_ROWS = 65_536  # in an Arrow batch, unless `Reading.rows` says otherwise

# Raise a reader's number when it gives other records for the same bytes and the same `Split.layout`.
REVISION = {"lines": 1, "csv": 1, "json": 1, "parquet": 1, "excel": 1, "arrow": 1}

TABLE_SETTINGS = ("header", "names", "quote", "escape", "comment", "skip")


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


RECORD_SETTINGS = (*TABLE_SETTINGS, "columns", "sheet")
_MODES = (
    Mode("file", reads_files=True, one_call=True, whole_files=True),
    Mode("line", reads_files=True, has_lines=True, split_size=4 << 20),
    Mode("record", True, has_lines=True, split_size=4 << 20, records=True, settings=RECORD_SETTINGS),
    Mode("arrow", True, False, True, 16 << 20, records=True, arrow=True, settings=RECORD_SETTINGS),
    Mode("chunk", reads_files=True, split_size=8 << 20, chunks=True, settings=TABLE_SETTINGS),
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


def flags_given(reading: Reading, names: Iterable[str]) -> list[str]:
    """Return the flag of each of these settings that is not at its default."""
    given = [name for name in names if getattr(reading, name) not in (None, ())]
    return ["--no-header" if name == "header" and not reading.header else f"--{name}" for name in given]


def check(each: str, reading: Reading, split_size: int | None = None) -> None:
    """Raise a `UsageError` that names a flag which cannot apply to any input of this job."""
    if split_size and not mode(each).split_size:
        raise UsageError(f"--split-size is for lines, records and chunks; this job maps each {each}")
    for name in RECORD_SETTINGS:
        if name not in mode(each).settings and (flags := flags_given(reading, [name])):
            what = "records and chunks" if name in TABLE_SETTINGS else "records"
            raise UsageError(f"{flags[0]} is for the {what} of a table; this job maps each {each}")
    for flag, character in ("--quote", reading.quote), ("--escape", reading.escape):
        if character and (not character.isascii() or character in "\r\n"):
            raise UsageError(f"{flag} takes an ASCII character that is not a line end")
    for flag, names in ("--names", reading.names), ("--columns", reading.columns):
        if repeated := [name for at, name in enumerate(names) if name in names[:at]]:
            raise UsageError(f"{flag} has {repeated[0]!r} twice")
