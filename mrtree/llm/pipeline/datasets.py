"""A pipeline's datasets: files of records, Parquet, folders of documents, and rows written in place."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import mrtree
from mrtree.errors import CallError, MrtreeError
from mrtree.llm import documents, extras
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.fields import Fields
from mrtree.llm.places import Place
from mrtree.llm.steps import Row, Step
from mrtree.options import Options
from mrtree.plan.stage import Reading
from mrtree.sources.compression import plain_suffix
from mrtree.sources.file import File
from mrtree.text import printable

_RECORDS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_FOLDER_FIELDS = ("path", "filename", "text")


class Dataset:
    def __init__(self, name: str, settings: config.Dataset, place: Place, options: Options) -> None:
        self.name = name
        self.place = place
        self._settings = settings
        self._options = options
        self.path: str | None = None
        given = settings.path
        if settings.type == "memory":
            if not isinstance(given, list) or not all(isinstance(row, dict) for row in given):
                raise (place / "path").mistake("should be a list of rows, each a mapping")
            self.kind, self.each = "memory", "value"
            return
        if not given or not isinstance(given, str):
            raise (place / "path").mistake("should be the name of a file or a folder")
        self.path = os.path.expanduser(given)
        suffix = plain_suffix(self.path)
        if suffix in _RECORDS and not os.path.isdir(self.path):
            self.kind, self.each = "records", "record"
        elif suffix == ".parquet":
            extras.need("parquet", place.says("Parquet"))
            self.kind, self.each = "parquet", "file"
        elif os.path.isfile(self.path):
            raise (place / "path").mistake(f"should be a folder, or end in {', '.join(_RECORDS)} or .parquet")
        else:
            self.kind, self.each = "folder", "file"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.path or self.name,)

    @property
    def step(self) -> Step:
        """The first of a program."""

        def read(argument: Any) -> Iterable[Row]:
            source = mrtree.source()
            return self.rows_of(argument, f"{source.path}:{source.line}")

        return Step(self.name, read, version=(self.kind, self.path or self._settings.path))

    def rows_of(self, argument: Any, place: str) -> Iterable[Row]:
        """`argument` is what the engine reads by `each`, and `place` names it if it is a record."""
        if self.kind == "records":
            return [Row(argument, place, place)]
        if self.kind == "folder":
            path = argument.path
            data = zip(_FOLDER_FIELDS, (str(path), path.name, whole_text(argument)), strict=True)
            return [Row(dict(data), str(path), str(path))]
        name, records = (
            (self.name, self._settings.path) if self.kind == "memory" else (argument.path, _parquet(argument))
        )
        return (Row(dict(record), f"{name}:{at}", f"{name}:{at}") for at, record in enumerate(records, 1))

    def rows(self, failed: Callable[[str, str], None]) -> Iterator[Row]:
        """All of them, read here and not by the engine. `failed` is told each fault's place and cause."""
        from mrtree.sources.manifest import list_inputs

        if not self.path:
            yield from self.rows_of(None, "")
            return
        for name in list_inputs([self.path], Options(allow_empty=True), each="file", never=()).names:
            try:
                if self.kind == "records":
                    yield from self._records(name, failed)
                else:
                    yield from self.rows_of(File(name, self._options.encoding), name)
            except (CallError, OSError) as error:
                failed(name, str(error))

    def _records(self, name: str, failed: Callable[[str, str], None]) -> Iterator[Row]:
        from mrtree.formats import readers

        now = os.stat(name)
        stamp = now.st_size, now.st_mtime_ns, now.st_ctime_ns, 0
        reading = Reading(self._options.encoding, self._options.delimiter)
        opened = readers.read(name, name, stamp, None, "record", reading, 0, None, 0)
        for batch in opened.batches:
            for offset, why in batch.bad:
                failed(f"{name}:{opened.line(offset)}", why)
            for offset, record in zip(batch.offsets, batch.arguments, strict=True):
                yield from self.rows_of(record, f"{name}:{opened.line(offset)}")

    def check(self, fields: Fields) -> None:
        if self.path and not os.path.exists(self.path):
            raise MrtreeError((self.place / "path").says(f"there is no {self.path} in {os.getcwd()}"))
        # What cannot be read is left for the engine to report, with the rest of its kind.
        rows: Iterable[Mapping[str, Any]] = (row.data for row in self.rows(lambda place, cause: None))
        fields.check([dict.fromkeys(_FOLDER_FIELDS)] if self.kind == "folder" else rows)


def whole_text(file: File, suffix: str | None = None) -> str:
    document = documents.read(file, suffix)
    if document.scanned_pages:
        print(f"{printable(str(file.path))}: pages that are scans were not read: {document.scanned_pages}")
    return document.text


def _parquet(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(file.path).iter_batches(1024):
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise CallError(f"not Parquet that can be read: {error}") from None
