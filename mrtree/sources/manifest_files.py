"""The file behind `--manifest`: lines, NUL-separated names, or a table or JSON with a `path` column."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO

from mrtree.errors import CallError, MrtreeError
from mrtree.sources.compression import BLOCK, plain_suffix
from mrtree.sources.inputs import Input
from mrtree.sources.streams import Joined
from mrtree.sources.urls import is_url
from mrtree.text import printable

_PATH_COLUMN = re.compile(r'(?:^|([,;\t|])) *"? *path *"? *(?:([,;\t|])|[\r\n]*$)', re.IGNORECASE)
_JSON = re.compile(r'\s*(\[\s*)?(\{\s*("|$)|$)|\s*\[\s*["\]]')
_TITLE_LINES = 20  # above a table's header
_SAMPLE = 100  # relative paths that decide which folder they start at


def values(manifest: Input, null: bool) -> Iterator[str]:
    """The lines themselves, without the blank ones."""
    with _open(manifest) as file:
        if null:
            yield from _split_at_nul(file)
        else:
            yield from (line.rstrip("\r\n") for line in _without_nul(file) if not line.isspace())


def paths(manifest: Input, null: bool, root: str | None) -> Iterator[str]:
    """The listed paths, each usable from the working folder."""
    if root is not None and not is_url(root) and not os.path.isdir(root):
        raise MrtreeError(f"--root {printable(root)} is not a folder")
    beside = os.path.dirname(manifest.name)
    root = beside if root is None and manifest.is_remote else root
    bases = [root] if root is not None else list(dict.fromkeys(["", beside]))
    with _open(manifest) as file:
        names = (
            _split_at_nul(file) if null else _entries(_without_nul(file), plain_suffix(manifest.name), bases)
        )
        base, names = _choose_base(beside, names) if len(bases) > 1 else (bases[0], names)
        if prefix := os.path.join(base, ""):
            names = (name if name[0] == "/" or is_url(name) else prefix + name for name in names)
        yield from names


@contextmanager
def _open(manifest: Input) -> Iterator[IO[str]]:
    try:
        with io.BufferedReader(Joined(manifest.content())) as file:
            # --encoding is about the inputs, so the UTF-16 that PowerShell writes must speak for itself.
            utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8-sig", "surrogateescape", newline="")
    except OSError as error:
        raise MrtreeError(f"cannot read the manifest {printable(manifest.name)}: {error.strerror}") from None
    except (CallError, UnicodeError, csv.Error) as error:
        raise MrtreeError(f"manifest {printable(manifest.name)}: {printable(str(error))}") from None


def _split_at_nul(file: IO[str]) -> Iterator[str]:
    rest = ""
    while block := file.read(BLOCK):
        *names, rest = (rest + block).split("\0")
        if len(rest) > BLOCK:
            raise CallError("it is not NUL-separated; leave out -0")
        yield from filter(None, names)
    if rest.endswith("\n") and not os.path.lexists(rest):
        raise CallError("it ends in a line break, not a NUL; leave out -0")
    if rest:
        yield rest


def _without_nul(file: IO[str]) -> Iterator[str]:
    def checked(lines: list[str]) -> list[str]:
        if "\0" in "".join(lines):
            raise CallError("it holds NUL bytes; pass -0 if they separate its names")
        return lines

    return chain.from_iterable(map(checked, iter(lambda: file.readlines(BLOCK), [])))


def _entries(lines: Iterator[str], suffix: str, bases: list[str]) -> Iterator[str]:
    head = list(islice(lines, _TITLE_LINES))
    first = next((line for line in head if line.strip()), "")
    if first and (suffix in (".json", ".jsonl", ".ndjson") or _JSON.match(first)):
        return _from_json(chain(head, lines))
    is_table = suffix in (".csv", ".tsv")
    for number, line in enumerate(head):
        header = _PATH_COLUMN.search(line)
        if header and (is_table or (line is first and not _exists(line.strip(), bases))):
            delimiter = header[1] or header[2] or ("," if suffix == ".csv" else "\t")
            return _tidy(_from_table(chain(head[number:], lines), delimiter, number), bases)
    if is_table and re.search("[,;\t]", first) and not _exists(_tidied(first.strip(), bases), bases):
        raise CallError(f"it has no path column; its first line is {first.strip()[:200]}")
    return _tidy(chain(head, lines), bases)


def _from_table(lines: Iterable[str], delimiter: str, skipped: int) -> Iterator[str]:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [name.strip().lower() for name in next(rows)]
        if header.count("path") != 1:
            raise csv.Error("exactly one column must be named path")
        column = header.index("path")
        for row in rows:
            if not "".join(row).strip():
                continue
            if any(row[len(header) :]):
                raise csv.Error(f"more cells than the header's {len(header)}; put the path in quotes")
            if len(row) <= column or not row[column].strip():
                raise csv.Error("no path")
            yield row[column]
    except csv.Error as error:
        raise CallError(f"line {skipped + rows.line_num}: {error}") from None


def _from_json(lines: Iterable[str]) -> Iterator[str]:
    from mrtree.formats.json import documents

    for number, (entry, _) in enumerate(documents(iter(lines)), 1):
        if isinstance(entry, dict):
            entry = next((value for key, value in entry.items() if key.strip().lower() == "path"), None)
        if not isinstance(entry, str) or not entry or "\0" in entry:
            raise CallError(f'entry {number} is neither a path nor an object with a "path"')
        yield entry


def _tidy(lines: Iterable[str], bases: list[str]) -> Iterator[str]:
    for line in lines:
        name = line.rstrip("\r\n")
        if name != name.strip(" \t\"'") or "\\" in name:
            name = _tidied(name, bases)
        if name:
            yield name


def _tidied(name: str, bases: list[str]) -> str:
    """Without padding, quotes and Windows' backslashes, unless a file is really named with them."""
    if _exists(name, bases):
        return name
    name = name.strip()
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        name = name[1:-1].replace('""', '"')
    forward = name.replace("\\", "/")
    return forward if not _exists(name, bases) and _exists(forward, bases) else name


def _exists(name: str, bases: list[str]) -> bool:
    return any(os.path.lexists(os.path.join(base, name)) for base in bases)


def _choose_base(beside: str, names: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The working folder or the manifest's, whichever holds the relative paths; and the names again."""
    read: list[str] = []
    only_here = only_beside = in_both = 0
    for name in names:
        read.append(name)
        if name[0] == "/" or is_url(name):
            continue
        other = os.path.join(beside, name)
        here, there = os.path.exists(name), os.path.exists(other)
        if here and there and os.path.samefile(name, other):
            if os.path.samefile(".", beside) or len(read) >= _SAMPLE:
                break
            continue
        only_here += here and not there
        only_beside += there and not here
        in_both += here and there
        if only_here + only_beside + in_both == _SAMPLE:
            break
    if (only_here and only_beside) or (in_both and not only_here and not only_beside):
        raise CallError(
            f"its paths are found both in the working folder and in {beside}; "
            f"pass --root . or --root {beside}"
        )
    return beside if only_beside else "", chain(read, names)
