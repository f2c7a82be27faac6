"""Which format an input has, and the steps of splitting and reading that all formats share.

To add a format, write a module with the two functions of `protocol.Format`, give it a row in `FORMATS`,
and a first revision in `modes.REVISION`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import NamedTuple, cast

from mrtree.errors import CallError
from mrtree.formats.batches import Batch, Opened, Split
from mrtree.formats.modes import TABLE_SETTINGS, flags_given
from mrtree.formats.partitions import partition_folders
from mrtree.formats.protocol import Format, Request, unpack
from mrtree.formats.text import TABLE_SUFFIXES
from mrtree.sources.compression import STDIN, plain_suffix

_PARQUET = re.compile(rb"PAR[1E][\0-\x08\x0e-\x1f]")
_PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_OFFICE_ZIP = re.compile(
    rb"PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|xl/|mimetype.*spreadsheet)", re.S
)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = re.compile(rb'\s*(\{\s*["}]|\[\s*[]{])')
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def _is_parquet(request: Request) -> bool:
    named = request.suffix in _PARQUET_SUFFIXES  # then an empty or zero-filled file is a damaged one
    return bool(_PARQUET.match(request.magic)) or (named and request.magic[:1] in (b"", b"\0", b"P"))


def _is_workbook(request: Request) -> bool:
    magic = request.magic
    if request.suffix in _WORKBOOK_SUFFIXES:  # some programs save TSV under such a name
        return magic[:1] in (b"", b"\0", b"<", b"\xd0") or magic.startswith(b"PK\x03\x04")
    return magic.startswith(b"\xd0\xcf\x11\xe0") or (request.mode.records and bool(_OFFICE_ZIP.match(magic)))


def _is_declared_a_table(request: Request) -> bool:
    flagged = flags_given(request.reading, ("delimiter", *TABLE_SETTINGS))
    return request.suffix in TABLE_SUFFIXES or (bool(flagged) and request.suffix not in _JSON_SUFFIXES)


def _is_json(request: Request) -> bool:
    if request.suffix in _JSON_SUFFIXES:
        return True
    return not _is_declared_a_table(request) and bool(_JSON.match(request.text.head()))


def _is_lines(request: Request) -> bool:
    if not request.mode.chunks:
        return not request.mode.records
    if _is_declared_a_table(request):
        return False
    if request.input.name != STDIN or _is_json(request):
        return True
    from mrtree.formats.csv import looks_like_a_table

    return not looks_like_a_table(request)


class FormatEntry(NamedTuple):
    module: str
    takes: Callable[[Request], bool]
    cells: str  # what its records hold: "strings", "json" values, or the values of "arrow" columns
    binary: str = ""  # what to call such a file, if it cannot be read as lines


FORMATS = (  # the first that takes an input reads it
    FormatEntry("parquet", _is_parquet, "arrow", "a Parquet file"),
    FormatEntry("excel", _is_workbook, "strings", "a workbook"),
    FormatEntry("lines", _is_lines, "strings"),
    FormatEntry("json", _is_json, "json"),
    FormatEntry("csv", lambda request: True, "strings"),
)


def _find(request: Request, split: Split | None) -> tuple[FormatEntry, Format]:
    named = split and unpack(split)[0]
    entry = next(it for it in FORMATS if (it.module == named if split else it.takes(request)))
    if entry.binary and not request.mode.records:
        raise CallError(f'is {entry.binary}, not text; read it with each="record"')
    return entry, cast(Format, import_module(f"mrtree.formats.{entry.module}"))


def split(request: Request) -> list[Split] | None:
    entry, format = _find(request, None)
    splits = format.split(request)
    if splits and request.mode.arrow and entry.cells != "arrow":
        from mrtree.formats import arrow

        schema = arrow.infer(_all_batches(request, format, list(splits)), entry.cells)
        splits = [it._replace(layout=it.layout + b"\n" + arrow.pack(schema)) for it in splits]
    return splits


def _all_batches(request: Request, format: Format, splits: list[Split | None]) -> Iterator[Batch]:
    for split in splits:
        yield from format.read(request.again(), split, 0, float("inf")).batches


def read(request: Request, split: Split | None, first: int, stop: float) -> Opened:
    entry, format = _find(request, split)
    opened = format.read(request, split, first, stop)
    batches = opened.batches
    if first or stop != float("inf"):
        batches = (batch.within(first, stop) for batch in batches)
    if request.mode.arrow:
        from mrtree.formats import arrow

        if entry.cells != "arrow":
            schema = (
                arrow.unpack(split.layout.partition(b"\n")[2])
                if split
                else arrow.infer(_all_batches(request, format, [None]), entry.cells)
            )
            batches = arrow.converted(batches, schema, entry.cells)
        batches = arrow.regrouped(batches, request.reading.rows)
    return opened._replace(
        batches=(batch for batch in batches if batch.offsets or batch.bad or batch.left_out),
        left_out=() if first else opened.left_out,
    )


def name_settings(name: str) -> tuple[object, ...]:
    """Return all that readers take from an input's name. Suffixes that mean nothing to them are left out."""
    suffix = plain_suffix(name)
    known = suffix in (*TABLE_SUFFIXES, *_JSON_SUFFIXES, *_PARQUET_SUFFIXES, *_WORKBOOK_SUFFIXES)
    return name == STDIN, suffix if known else "", tuple(partition_folders(name).items())
