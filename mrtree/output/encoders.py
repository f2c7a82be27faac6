"""The formats whose file is its encoded rows, one after another: JSON, CSV, text, Markdown and pickle.

Some must know something of all the rows before they encode the first, such as the columns. A `Survey` finds
that. Surveys and encoders are plain data, so workers can run both on their own ranges of rows.
"""

from __future__ import annotations

import csv
import io
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Number
from operator import lt
from types import SimpleNamespace
from typing import Any, Protocol, Self

import orjson

from mrtree.errors import MrtreeError
from mrtree.output import pickles
from mrtree.output.columns import Columns, ColumnSurvey
from mrtree.output.rows import ResultRows
from mrtree.output.values import dumps, dumps_line, escape_surrogates, quick_json, to_json, to_text
from mrtree.text import printable


class Survey(Protocol):
    """What a format must know of all the rows. The outcome does not depend on where blocks end."""

    def add(self, keys: list[Any], values: list[Any]) -> None: ...

    def merge(self, later: Self) -> None:
        """Add the survey of the rows that follow."""


class Encoder(Protocol):
    """An output format. A file is the head, the blocks with the separator between them, and the tail."""

    separator: bytes = b""

    def head(self) -> bytes:
        return b""

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        """Return one or more rows, with the separator between them. Raises `NoForm` for a bad value."""

    def tail(self, has_rows: bool) -> bytes:
        return b""


# JSON

_SCALARS = int, float, str, bool
# JSON never holds a raw control character, so these mark places in it that no value can imitate.
_AFTER_KEY, _AFTER_VALUE = orjson.Fragment(b"\0"), orjson.Fragment(b"\1")


@dataclass(eq=False, repr=False)
class JsonLines(Encoder):
    """One line for each row: the record, or an object of the key and the value."""

    records: bool

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        if not keys:
            return b""
        if self.records:
            data = quick_json(_lines, values)
        else:
            data = quick_json(_short_pairs if type(values[0]) in _SCALARS else _long_pairs, (keys, values))
        return data or _joined(map(self._line, keys, values))

    def _line(self, key: Any, value: Any) -> bytes:
        text = to_json(value)
        return b"%b\n" % text if self.records else b'{"key":%b,"value":%b}\n' % (to_json(key), text)


def _short_pairs(block: tuple[list[Any], list[Any]]) -> bytes:
    """Encode pairs with one call of orjson, and no Python step for each row."""
    flat = [None, _AFTER_KEY, None, _AFTER_VALUE] * len(block[0])
    flat[::4], flat[2::4] = block
    rows = dumps(flat[:-1]).replace(b",\0,", b',"value":').replace(b",\1,", b'}\n{"key":')
    return b'{"key":%b}\n' % rows[1:-1]


def _long_pairs(block: tuple[list[Any], list[Any]]) -> bytes:
    return _lines({"key": key, "value": value} for key, value in zip(*block, strict=True))


def _lines(rows: Iterable[Any]) -> bytes:
    return _joined(map(dumps_line, rows))


def _joined(lines: Iterable[bytes]) -> bytes:
    # Not `join`: each result of orjson keeps a buffer of kilobytes, so holding them all is ten times slower.
    file = io.BytesIO()
    file.writelines(lines)
    return file.getvalue()


class KeySurvey:
    """Finds whether the keys of a result are all strings, and whether they ascend."""

    def __init__(self) -> None:
        self.all_text, self._ascending = True, True
        self._ends: list[Any] = []  # the first key and the last

    def add(self, keys: list[Any], values: list[Any]) -> None:
        self.all_text &= set(map(type, keys)) <= {str}
        self._ascending = self._ascending and _ascend(keys)
        self._extend(keys)

    def merge(self, later: KeySurvey) -> None:
        self.all_text &= later.all_text
        self._ascending &= later._ascending
        self._extend(later._ends)

    def _extend(self, keys: list[Any]) -> None:
        if keys:
            self._ascending &= _ascend([*self._ends[1:], keys[0]])
            self._ends = [(self._ends or keys)[0], keys[-1]]

    def are_distinct(self, result: ResultRows) -> bool:
        return result.shape == "pairs" and (self._ascending or result.has_distinct_keys())


def _ascend(keys: list[Any]) -> bool:
    try:
        return all(lt(*pair) for pair in pairwise(keys))
    except TypeError:
        return False


@dataclass(eq=False, repr=False)
class Json(Encoder):
    """An object if every key is a string and none repeats, else an array of the JSON Lines rows."""

    as_object: bool
    lines: JsonLines
    separator = b","

    @classmethod
    def of(cls, survey: KeySurvey, result: ResultRows) -> Json:
        return cls(survey.all_text and survey.are_distinct(result), JsonLines(result.shape == "records"))

    def head(self) -> bytes:
        return b"{" if self.as_object else b"["

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        if self.as_object:
            rows = zip(keys, values, strict=True)
            return b",".join(b"\n  %b: %b" % (to_json(key), to_json(value)) for key, value in rows)
        return b"\n  " + self.lines.encode(keys, values)[:-1].replace(b"\n", b",\n  ")

    def tail(self, has_rows: bool) -> bytes:
        return b"\n" * has_rows + (b"}\n" if self.as_object else b"]\n")


# Pickle


@dataclass(eq=False, repr=False)
class Pickle(Encoder):
    """One object for `pickle.load`: a dict if no key repeats, else a list of pairs. Records are a list."""

    as_dict: bool
    records: bool

    @classmethod
    def of(cls, survey: KeySurvey, result: ResultRows) -> Pickle:
        return cls(survey.are_distinct(result), result.shape == "records")

    def head(self) -> bytes:
        return pickles.START + (pickle.EMPTY_DICT if self.as_dict else pickle.EMPTY_LIST)

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        return b"".join(map(self._row, keys, values))

    def tail(self, has_rows: bool) -> bytes:
        return pickle.STOP

    def _row(self, key: Any, value: Any) -> bytes:
        try:
            if self.as_dict:
                return pickles.opcodes(key) + pickles.opcodes(value) + pickle.SETITEM
            return pickles.opcodes(value if self.records else (key, value)) + pickle.APPEND
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise MrtreeError(printable(f"the value of key {key!r} cannot be pickled: {error}")) from None


# Tables and text

# What a spreadsheet would evaluate. The cells of an input table are strings, so "-5" is a number too.
_FORMULA = re.compile(r"(?!-(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\Z)(\s*[-=+@]|[\t\r])")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])")
_NOT_A_NAME_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # surrogates that `os.fsdecode` never gives
_MOST_CELLS = 1 << 20  # in memory at once


def cell(value: Any) -> str:
    """Return the text of a table's cell."""
    if type(value) is int and value.bit_length() < 64:
        return str(value)
    return "" if value is None else to_text(value)


def to_utf8(text: str) -> bytes:
    """Encode text. A file name that is not UTF-8 gets its own bytes back, and half an emoji is escaped."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return to_utf8(_NOT_A_NAME_BYTE.sub(lambda match: escape_surrogates(match[0]), text))


def heading(key: Any) -> str:
    """Return a key as the title of its text."""
    return printable(" / ".join(map(cell, key)) if type(key) is tuple else cell(key))


def _table_rows(
    columns: Columns, keys: list[Any], values: list[Any], texts: Callable[[list[Any]], Iterable[str]]
) -> Iterator[tuple[str, ...]]:
    """Yield each row's cells as text. `texts` converts a column."""
    step = _MOST_CELLS // (len(columns.field_names) + 1)
    for at in range(0, len(keys), step):
        yield from zip(*map(texts, columns.cells(keys[at : at + step], values[at : at + step])), strict=True)


@dataclass(eq=False, repr=False)
class Delimited(Encoder):
    """CSV or TSV. Unless `raw_cells` is set, text that a spreadsheet would evaluate gets a `'` in front."""

    columns: Columns
    delimiter: str
    raw_cells: bool

    def head(self) -> bytes:
        header = self.columns.header()
        return self._lines([self._texts(header)] if header else [])

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        return self._lines(_table_rows(self.columns, keys, values, self._texts))

    def _texts(self, column: list[Any]) -> Sequence[str]:
        kinds = set(map(type, column))
        if kinds == {str} and (self.raw_cells or not any(map(_FORMULA.match, column))):
            return column
        if kinds <= {int, float, bool} and (numbers := quick_json(dumps, column)):
            return numbers[1:-1].decode().split(",")
        return list(map(cell if self.raw_cells else _spreadsheet_cell, column))

    def _lines(self, rows: Iterable[Sequence[str]]) -> bytes:
        # `writerow` returns what `write` does, here the line. It quotes a lone CR only if lines end in CRLF.
        writer = csv.writer(SimpleNamespace(write=str), delimiter=self.delimiter)
        text = "".join([line[:-2] + "\n" for line in map(writer.writerow, rows)])
        # Records are data for other programs, which refuse a file that is not UTF-8.
        return to_utf8(text) if self.columns.key_names else text.encode(errors="backslashreplace")


def _spreadsheet_cell(value: Any) -> str:
    text = cell(value)
    if not _FORMULA.match(text) or (isinstance(value, Number) and "/" not in text and "j" not in text):
        return text
    return "'" + text


@dataclass(eq=False, repr=False)
class Sections(Encoder):
    """Long texts, each unchanged under its key as a heading."""

    markdown: bool
    separator = b"\n"

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        return to_utf8("\n".join(map(self._section, keys, values)))

    def _section(self, key: Any, text: str) -> str:
        title = f"## {_escape_markup(heading(key))}\n\n" if self.markdown else f"==> {heading(key)} <==\n"
        return title + text.removesuffix("\n") + "\n"


@dataclass(eq=False, repr=False)
class PlainText(Encoder):
    """Cells joined by tabs, with no header or quoting."""

    columns: Columns

    @classmethod
    def of(cls, survey: ColumnSurvey, result: ResultRows) -> Encoder:
        return Sections(markdown=False) if survey.is_prose else cls(survey.columns(result))

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        rows = _table_rows(self.columns, keys, values, lambda column: map(printable, map(cell, column)))
        return to_utf8("".join("\t".join(row) + "\n" for row in rows))


@dataclass(eq=False, repr=False)
class Markdown(Encoder):
    """A Markdown table, with the markup in its cells escaped."""

    columns: Columns

    @classmethod
    def of(cls, survey: ColumnSurvey, result: ResultRows) -> Encoder:
        return Sections(markdown=True) if survey.is_prose else cls(survey.columns(result))

    def head(self) -> bytes:
        header = list(map(_markdown_cell, self.columns.header()))
        return self._lines([header, ["---"] * len(header)] if header else [])

    def encode(self, keys: list[Any], values: list[Any]) -> bytes:
        return self._lines(_table_rows(self.columns, keys, values, lambda it: map(_markdown_cell, it)))

    def _lines(self, rows: Iterable[Sequence[str]]) -> bytes:
        return to_utf8("".join(f"| {' | '.join(row)} |\n" for row in rows))


def _escape_markup(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _markdown_cell(value: Any) -> str:
    return "<br>".join(_escape_markup(printable(line)) for line in cell(value).split("\n"))
