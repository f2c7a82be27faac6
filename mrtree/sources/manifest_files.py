"""Reading of the `--manifest` file: lines, NUL-separated names, or a table or JSON with a `path` column."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any

from mrtree.errors import CallError, MrtreeError
from mrtree.sources.compression import BLOCK, plain_suffix
from mrtree.sources.inputs import Input
from mrtree.sources.streams import Joined
from mrtree.sources.urls import is_url
from mrtree.text import printable

# `formats.manifests.rows`. It is passed in because this package may not import that one.
ReadRows = Callable[[Iterator[str], str], Iterator[tuple[int, Any]]]

_PATH_COLUMN = re.compile(r'(?:^|[,;\t|]) *"? *path *"? *(?:[,;\t|]|[\r\n]*$)', re.IGNORECASE)
_JSON = re.compile(r'\s*(\[\s*)?(\{\s*("|$)|$)|\s*\[\s*["\]]')
_TITLE_LINES = 20  # above a table's header
_SAMPLE = 100  # relative paths that decide which folder they start at


def values(manifest: Input, null: bool) -> Iterator[str]:
    """Yield the lines themselves, without the blank ones."""
    with _open(manifest) as file:
        if null:
            yield from _split_at_nul(file)
        else:
            yield from (line.rstrip("\r\n") for line in _without_nul(file) if not line.isspace())


def paths(manifest: Input, null: bool, root: str | None, read_rows: ReadRows) -> Iterator[str]:
    """Yield the listed paths and URLs, each usable from the working folder."""
    if root is not None and not is_url(root) and not os.path.isdir(root):
        raise MrtreeError(f"--root {printable(root)} is not a folder")
    beside = os.path.dirname(manifest.name)
    root = beside if root is None and manifest.is_remote else root
    bases = [root] if root is not None else list(dict.fromkeys(["", beside]))
    with _open(manifest) as file:
        names = (
            _split_at_nul(file)
            if null
            else _entries(_without_nul(file), plain_suffix(manifest.name), bases, read_rows)
        )
        base = bases[0]
        if len(bases) > 1:
            for name in names:  # a list of absolute paths or URLs need not wait for that choice
                if name[0] != "/" and not is_url(name):
                    base, names = _choose_base(beside, chain([name], names))
                    break
                yield name
        if prefix := os.path.join(base, ""):
            names = (name if name[0] == "/" or is_url(name) else prefix + name for name in names)
        yield from names


@contextmanager
def _open(manifest: Input) -> Iterator[IO[str]]:
    try:
        with io.BufferedReader(Joined(manifest.content())) as file:
            # --encoding is about the inputs, so the UTF-16 that PowerShell writes is told by its mark.
            utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8-sig", "surrogateescape", newline="")
    except OSError as error:
        raise MrtreeError(f"cannot read the manifest {printable(manifest.name)}: {error.strerror}") from None
    except (CallError, UnicodeError) as error:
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


def _entries(lines: Iterator[str], suffix: str, bases: list[str], read_rows: ReadRows) -> Iterator[str]:
    """Return the paths in a manifest, which may be JSON, a table with a `path` column or a plain list."""
    head = list(islice(lines, _TITLE_LINES))
    lines = chain(head, lines)
    first = next((line for line in head if line.strip()), "")
    if first and (suffix in (".json", ".jsonl", ".ndjson") or _JSON.match(first)):
        return _from_json(read_rows(lines, ".json"))
    if suffix in (".csv", ".tsv"):  # it may still be a plain list, saved from a spreadsheet
        has_cells = re.search("[,;\t]", first) and not _exists(_tidied(first.strip(), bases), bases)
        is_table = bool(has_cells) or any(map(_PATH_COLUMN.search, head))
    else:
        is_table = bool(_PATH_COLUMN.search(first)) and not _exists(first.strip(), bases)
    return _tidy(_from_table(read_rows(lines, suffix)) if is_table else lines, bases)


def _from_table(rows: Iterator[tuple[int, list[str]]]) -> Iterator[str]:
    line, names = next(rows)
    header = [name.strip().lower() for name in names]
    if header.count("path") != 1:
        raise CallError(f"line {line}: exactly one column must be named path")
    column = header.index("path")
    for line, row in rows:
        if not "".join(row).strip():
            continue
        if any(row[len(header) :]):
            raise CallError(
                f"line {line}: more cells than the header's {len(header)}; put the path in quotes"
            )
        if len(row) <= column or not row[column].strip():
            raise CallError(f"line {line}: no path")
        yield row[column]


def _from_json(entries: Iterable[tuple[int, Any]]) -> Iterator[str]:
    for number, entry in entries:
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
    """Remove padding, quotes and Windows' backslashes, unless a file is really named with them."""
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
    """Return the folder that relative paths start at, the working one or `beside`, and all the names."""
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
