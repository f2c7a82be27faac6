"""A pipeline's datasets (files of records, folders of documents, rows written in place) and their parsers."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from mrtree import formats
from mrtree.errors import CallError, MrtreeError
from mrtree.formats import manifests
from mrtree.llm import extras
from mrtree.llm.documents import DocumentReader, name_of
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.data_operators import function_in
from mrtree.llm.pipeline.scope import KnownFields
from mrtree.llm.steps import Row, Step
from mrtree.llm.templates import ConfigLocation, suggestion
from mrtree.options import Options
from mrtree.plan.stage import Reading
from mrtree.sources import inputs
from mrtree.sources.compression import plain_suffix
from mrtree.sources.file import File
from mrtree.sources.listing import InputListing
from mrtree.sources.urls import is_url
from mrtree.worker import context

_RECORDS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".xls", ".ods")
_PARSERS = {"txt_to_string": ".txt", "docx_to_string": ".docx"}
_FOLDER_FIELDS = ("path", "filename", "text")


class Dataset:
    """Where a chain's rows come from. `kind` is "records", "folder" or "memory"."""

    def __init__(
        self,
        name: str,
        settings: config.DatasetConfig,
        location: ConfigLocation,
        options: Options,
        reader: DocumentReader,
    ) -> None:
        self.name = name
        self.location = location
        self._settings = settings
        self._options = options
        self._reader = reader
        self.path: str | None = None
        given = settings.path
        if settings.type == "memory":
            if not isinstance(given, list) or not all(isinstance(row, dict) for row in given):
                raise (location / "path").error("should be a list of rows, each a mapping")
            self.kind, self.each = "memory", "value"
            return
        if not given or not isinstance(given, str):
            raise (location / "path").error("should be the name of a file or a folder")
        self.path = os.path.expanduser(given)
        suffix = plain_suffix(self.path)
        if suffix in _RECORDS and not os.path.isdir(self.path):
            self.kind, self.each = "records", "record"
        elif suffix == ".parquet":
            extras.need("parquet", location.message("Parquet"))
            self.kind, self.each = "records", "record"
        elif os.path.isfile(self.path):
            raise (location / "path").error(
                f"should be a folder, or end in {', '.join(_RECORDS)} or .parquet"
            )
        else:
            self.kind, self.each = "folder", "file"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.path or self.name,)

    @property
    def has_documents(self) -> bool:
        return self.kind == "folder" or any(it.get("function") in _PARSERS for it in self._settings.parsing)

    @property
    def step(self) -> Step:
        """The pipeline's first step, which makes rows of what the engine reads."""

        def read(argument: Any) -> Iterable[Row]:
            source = context.source()
            return self.rows_of(argument, f"{source.name}:{source.line}")

        version = self.kind, self.path or self._settings.path, self.has_documents and self._reader.version
        return Step(self.name, read, version=version, only_reads=True, dependencies=self._reader.dependencies)

    def rows_of(self, argument: Any, name: str) -> Iterable[Row]:
        """Return the rows of a record, a `File` or the rows in memory. `name` is a record's file and line."""
        if self.kind == "records":
            return [Row(argument, name, name)]
        if self.kind == "folder":
            path = name_of(argument)
            values = path, posixpath.basename(path), self._reader.whole_text(argument)
            return [Row(dict(zip(_FOLDER_FIELDS, values, strict=True)), path, path)]
        named = ((f"{self.name}:{at}", record) for at, record in enumerate(self._settings.path, 1))
        return (Row(dict(record), name, name) for name, record in named)

    def rows(self, failed: Callable[[str, str], None]) -> Iterator[Row]:
        """Yield all the rows, without the engine. `failed` gets each failure's input and cause."""
        if not self.path:
            yield from self.rows_of(None, "")
            return
        listing = InputListing(
            [self.path],
            Options(allow_empty=True),
            values=False,
            never=(),
            spool=os.devnull,
            read_rows=manifests.rows,
        )
        for name in (name for page in listing.pages() for name in page.names):
            try:
                if self.kind == "records":
                    yield from self._records(name, failed)
                else:
                    yield from self.rows_of(File(name, self._options.encoding), name)
            except (CallError, OSError) as error:
                failed(name, str(error))

    def _records(self, name: str, failed: Callable[[str, str], None]) -> Iterator[Row]:
        reading = Reading().given(self._options)
        for batch in formats.read(inputs.current(name), None, self.each, reading, 0, None, 0, None).batches:
            for offset, why in batch.bad:
                failed(f"{name}:{formats.line_of(None, self.each, offset)}", why)
            for offset, record in zip(batch.offsets, batch.arguments, strict=True):
                yield from self.rows_of(record, f"{name}:{formats.line_of(None, self.each, offset)}")

    def check(self, fields: KnownFields) -> None:
        """Raise if the dataset is missing, or if no row has a field that the pipeline needs."""
        if self.path and not is_url(self.path) and not os.path.exists(self.path):
            raise MrtreeError((self.location / "path").message(f"there is no {self.path} in {os.getcwd()}"))
        # What cannot be read is left for the engine to report, with the rest of its kind.
        rows: Iterable[Mapping[str, Any]] = (row.data for row in self.rows(lambda location, cause: None))
        fields.check([dict.fromkeys(_FOLDER_FIELDS)] if self.kind == "folder" else rows)


def parser(
    given: dict[str, Any],
    location: ConfigLocation,
    tools: Mapping[str, tuple[str, ConfigLocation]],
    fields: KnownFields,
    reader: DocumentReader,
) -> Step:
    """Return the step for an entry of `parsing`, which reads a file that a row names, or runs code."""
    arguments = dict(given)
    name = str(arguments.pop("function", ""))
    arguments.update(arguments.pop("function_kwargs", None) or {})
    if name in tools:
        parse = partial(function_in(*tools[name], name), **arguments)
        fields.unknown = True
    elif name in _PARSERS:
        keys: dict[str, Any] = {key: str(arguments.pop(key, "text")) for key in ("input_key", "output_key")}
        if arguments:
            raise (location / next(iter(arguments))).error("unknown key; there are input_key, output_key")
        fields.need([keys["input_key"]], location / "input_key")
        fields.write([keys["output_key"]])
        parse = partial(_read_named_file, reader, _PARSERS[name], **keys)
    else:
        raise (location / "function").error(
            f"the parser {name!r} is not supported; {suggestion('', [*_PARSERS, *tools])}"
        )

    def apply(row: Row) -> Iterator[Row]:
        for more in parse(dict(row.data)):
            if not isinstance(more, dict):
                raise CallError(location.message(f"{name} must give dicts, not a {type(more).__name__}"))
            yield row._replace(data={**row.data, **more})

    # A parser reads files that the manifest does not list, so nothing would show that one had changed.
    return Step(name, apply, version=(given, tools.get(name, "")[:1]), fresh=True)


def _read_named_file(
    reader: DocumentReader, suffix: str, row: dict[str, Any], input_key: str, output_key: str
) -> Sequence[Any]:
    if not isinstance(path := row.get(input_key), str):
        raise CallError(f"the field {input_key!r} does not hold the name of a file")
    try:
        return [{output_key: reader.whole_text(File(path), suffix)}]
    except (CallError, OSError) as error:
        raise CallError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
