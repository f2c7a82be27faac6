"""The formats that are plain text: CSV, TSV, .txt and Markdown."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain
from numbers import Number
from types import SimpleNamespace
from typing import Any

from mrtree.output.answer import ResultRows
from mrtree.output.columns import Columns
from mrtree.output.forms import to_text
from mrtree.text import printable

# What a spreadsheet would evaluate. The cells of an input table are strings, so "-5" is a number too.
_FORMULA = re.compile(r"(?!-(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\Z)(\s*[-=+@]|[\t\r])")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])")


def cell(value: Any) -> str:
    if type(value) is int and value.bit_length() < 64:
        return str(value)
    return "" if value is None else to_text(value)


def encode(text: str) -> bytes:
    """UTF-8, in which a file name that is not UTF-8 gets its own bytes back."""
    return text.encode(errors="surrogateescape")


def _spreadsheet_cell(value: Any) -> str:
    text = cell(value)
    if not _FORMULA.match(text) or (isinstance(value, Number) and "/" not in text and "j" not in text):
        return text
    return "'" + text


def delimited(answer: ResultRows, delimiter: str) -> Iterator[bytes]:
    columns = Columns.of(answer)
    if not (header := columns.header()):
        return
    # `writerow` returns what `write` does, here the line. It quotes a lone CR only if lines end in CRLF.
    writer = csv.writer(SimpleNamespace(write=str), delimiter=delimiter)
    for row in chain([list(map(_spreadsheet_cell, header))], columns.rows(answer, _spreadsheet_cell)):
        yield encode(writer.writerow(row).removesuffix("\r\n") + "\n")


def is_prose(answer: ResultRows) -> bool:
    """Whether the values are texts, some of several lines, which read better under headings than in cells."""
    lines = False
    for _, value in answer.rows():
        if not isinstance(value, str):
            return False
        lines = lines or "\n" in value
    return lines


def heading(key: Any) -> str:
    return printable(" / ".join(map(cell, key)) if type(key) is tuple else cell(key))


def _sections(answer: ResultRows, title: Callable[[str], str]) -> Iterator[bytes]:
    for number, (key, text) in enumerate(answer.rows()):
        yield encode("\n" * (number > 0) + title(heading(key)) + text.removesuffix("\n") + "\n")


def plain_text(answer: ResultRows) -> Iterator[bytes]:
    if is_prose(answer):
        yield from _sections(answer, lambda name: f"==> {name} <==\n")
        return
    for row in Columns.of(answer).rows(answer, lambda value: printable(cell(value))):
        yield encode("\t".join(row) + "\n")


def _literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _markdown_cell(value: Any) -> str:
    return "<br>".join(_literal(printable(line)) for line in cell(value).split("\n"))


def markdown(answer: ResultRows) -> Iterator[bytes]:
    if is_prose(answer):
        yield from _sections(answer, lambda name: f"## {_literal(name)}\n\n")
        return
    columns = Columns.of(answer)
    if header := list(map(_markdown_cell, columns.header())):
        for row in chain([header, ["---"] * len(header)], columns.rows(answer, _markdown_cell)):
            yield encode(f"| {' | '.join(row)} |\n")
