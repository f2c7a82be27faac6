"""The options of a run and their checks. The command line and the library use the same names."""

from __future__ import annotations

import codecs
import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from mrtree import text
from mrtree.errors import UsageError
from mrtree.frozen import frozen

EACH = ("file", "line", "record", "chunk", "value", "arrow")
ENGINES = ("local", "inline", "dask")


@frozen
class Options:
    """The checked options of one run. None means "not given".

    Every value survives a round trip through JSON and `parse`, because `resume` reads them from the store.
    """

    # Inputs
    manifest: str | None = None
    null: bool = False
    root: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    hidden: bool = False
    members: bool = False
    allow_empty: bool = False
    limit: int | None = None
    watch: bool = False
    # Output
    output: str | None = None
    format: str | None = None
    top: int | None = None
    allow_incomplete: bool = False
    shard_size: int | None = None
    map_output: str | None = None  # for a Python job; a shell job keeps its pattern with its commands
    prune: bool = False
    stream: bool = False
    raw_cells: bool = False
    # Tree
    fan_in: int = 40
    leaf_size: int | None = None
    split_size: int | None = None
    # Workers
    workers: int | None = None
    memory: int | None = None
    engine: str = "local"
    address: str | None = None
    # These override the `Job` fields of the same names.
    each: str | None = None
    batch: int | None = None
    retries: int | None = None
    timeout: float | None = None
    concurrency: int | None = None
    rate: str | float | None = None
    tolerate: int | str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    names: tuple[str, ...] | None = None
    quote: str | None = None  # one character, or "none"
    escape: str | None = None
    comment: str | None = None
    skip: int | None = None
    columns: tuple[str, ...] | None = None
    sheet: str | None = None
    depends: tuple[str, ...] = ()
    # Reuse
    name: str | None = None
    state_dir: str | None = None
    fresh: bool = False
    checksum: bool = False
    # Model jobs
    model: str | None = None
    api_base: str | None = None
    context_tokens: int | None = None
    token_budget: int | None = None
    price: tuple[float, float] | None = None  # dollars for a million input tokens, and output tokens
    budget: float | None = None  # dollars
    model_option: tuple[tuple[str, Any], ...] = ()  # (name, JSON value), sorted by name
    reader: tuple[tuple[str, str], ...] = ()  # (lower-case suffix with its dot, command), sorted

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """Check options as a user wrote them, and convert each to the type of its field."""
        known = {field.name for field in dataclasses.fields(cls)}
        if unknown := sorted(given.keys() - known):
            raise UsageError(f"unknown option {unknown[0]!r}; the options are {', '.join(sorted(known))}")
        options = cls(**{name: parse(name, value) for name, value in given.items() if value is not None})
        options._check_combinations()
        return options

    def _check_combinations(self) -> None:
        if self.address and self.engine != "dask":
            raise UsageError("--address needs --engine dask")
        if not self.manifest and (self.null or self.root):
            raise UsageError(f"{'-0' if self.null else '--root'} needs --manifest")
        if self.stream and self.output not in (None, "-"):
            raise UsageError("--stream prints to stdout, so it cannot go with -o FILE")
        if self.stream and self.top:
            raise UsageError("--top needs every result first, so it cannot go with --stream")
        if self.shard_size and self.output and "{shard}" not in self.output:
            raise UsageError("--shard-size needs {shard} in the output's name: -o 'out/{shard}.jsonl'")
        if self.quote is not None and self.quote == self.delimiter:
            raise UsageError("--quote and --delimiter cannot be the same character")
        if self.escape is not None and self.escape == self.delimiter:
            raise UsageError("--escape and --delimiter cannot be the same character")


_MINIMUM = {"fan_in": 2, "retries": 0, "skip": 0} | dict.fromkeys(
    (
        *("limit", "top", "leaf_size", "workers", "max_workers", "concurrency", "batch"),
        *("context_tokens", "token_budget"),
    ),
    1,
)
_CHOICES = {"each": EACH, "engine": ENGINES}


def parse(name: str, value: Any) -> Any:
    """Check one option, or the `Job` field of the same name, and return it in its plain form."""
    label = name.replace("_", "-")
    if name in _MINIMUM and (type(value) is not int or value < _MINIMUM[name]):
        raise UsageError(f"{label} must be a whole number of at least {_MINIMUM[name]}, not {value!r}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise UsageError(f"{label} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
    match name:
        case "manifest" | "root" | "output" | "state_dir" | "map_output":
            return os.fspath(value)
        case "include" | "exclude" | "depends" | "env" | "key_names":
            return tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
        case "split_size" | "memory" | "shard_size":
            return text.parse_size(value, label)
        case "timeout":
            if seconds := text.parse_duration(value, label):
                return seconds
            raise UsageError("timeout must be more than 0")
        case "rate":
            text.parse_rate(value)
        case "tolerate":
            text.parse_tolerance(value)
        case "encoding":
            try:
                "".encode(value)
                codecs.lookup(value)
            except LookupError:
                raise UsageError(f"unknown encoding {value!r}; try utf-8, cp1252 or utf-16") from None
        case "delimiter":
            value = "\t" if value in ("\\t", "tab") else value
            if not _is_character(value) or value == '"':
                raise UsageError(f"delimiter must be one character such as , or ; or tab, not {value!r}")
        case "quote" if value != "none" and not _is_character(value):
            raise UsageError(f"quote must be one character such as ' or the word none, not {value!r}")
        case "escape" if not _is_character(value):
            raise UsageError(f"escape must be one character such as \\, not {value!r}")
        case "comment" if not (isinstance(value, str) and re.fullmatch(r"[^\r\n]+", value)):
            raise UsageError(f"comment must be the text that starts a comment line, such as #, not {value!r}")
        case "sheet" if not (isinstance(value, str) and value):
            raise UsageError(f"sheet must be the name of a sheet, not {value!r}")
        case "header" if type(value) is not bool:
            raise UsageError(f"header must be True or False, not {value!r}")
        case "columns" | "names":
            return _column_names(value, label)
        case "price":
            parts = value.split(",") if isinstance(value, str) else value
            if not isinstance(parts, list | tuple) or len(parts) != 2:
                raise UsageError(
                    f"price must be IN,OUT in dollars for a million tokens, such as 0.15,0.60, not {value!r}"
                )
            return tuple(_dollars(part, label) for part in parts)
        case "budget":
            if dollars := _dollars(value, label):
                return dollars
            raise UsageError("budget must be more than 0")
        case "model_option":
            return _model_options(value)
        case "reader":
            return _readers(value)
        case "name" if not re.fullmatch(r"\w[\w.+@-]{0,99}", value):
            raise UsageError(f"a name is up to 100 letters, digits and . _ - + @, not {value!r}")
    return value


def _is_character(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in "\r\n"


def _column_names(value: Any, label: str) -> tuple[str, ...]:
    """Names from a list, or from one line of CSV, so that `a,"b, c"` is two names."""
    import csv

    try:
        if isinstance(value, str):
            value = next(csv.reader([value], skipinitialspace=True, strict=True))
        names = tuple(value)
    except (csv.Error, TypeError):
        names = ()
    if not names or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"{label} must be column names with commas between, such as a,b,c, not {value!r}")
    if len(set(names)) < len(names):
        raise UsageError(f"{label} has {next(it for it in names if names.count(it) > 1)!r} twice")
    return names


def _dollars(value: Any, label: str) -> float:
    try:
        dollars = float(str(value).strip().removeprefix("$"))
    except ValueError:
        dollars = math.nan
    if not 0 <= dollars < math.inf:
        raise UsageError(f"{label} must be in dollars, such as 2.50, not {value!r}")
    return dollars


def _assignments(value: Any, usage: str, convert: Callable[[str], Any] = str) -> list[tuple[str, Any]]:
    """(name, value) pairs from a mapping, from pairs, or from `NAME=TEXT`, whose text is `convert`ed."""
    pairs = []
    for entry in value.items() if isinstance(value, Mapping) else [value] if type(value) is str else value:
        if isinstance(entry, str) and "=" in entry:
            name, _, written = entry.partition("=")
            entry = (name, convert(written))
        if not (isinstance(entry, list | tuple) and len(entry) == 2 and entry[0] and type(entry[0]) is str):
            raise UsageError(f"{usage}, not {entry!r}")
        pairs.append((entry[0], entry[1]))
    return pairs


def _sorted_by_name(pairs: list[tuple[str, Any]], flag: str) -> tuple[tuple[str, Any], ...]:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{flag} {text.printable(twice[0])} is given twice")
    return tuple(sorted(pairs))


def _model_options(value: Any) -> tuple[tuple[str, Any], ...]:
    """A value written as text is JSON if it parses as JSON, and a string otherwise."""
    import json

    def from_text(written: str) -> Any:
        try:
            return json.loads(json.dumps(json.loads(written), allow_nan=False))
        except ValueError:
            return written

    pairs = _assignments(value, "--model-option takes NAME=VALUE", from_text)
    try:
        plain = json.loads(json.dumps(pairs, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"a model option must be a JSON value: {error}") from None
    return _sorted_by_name([tuple(pair) for pair in plain], "--model-option")


def _readers(value: Any) -> tuple[tuple[str, str], ...]:
    usage = "--reader takes EXT=COMMAND, such as 'png=tesseract {} -'"
    readers = []
    for suffix, command in _assignments(value, usage):
        if not (re.fullmatch(r"\.?\w+(\.\w+)*", suffix) and isinstance(command, str) and command.strip()):
            raise UsageError(f"{usage}, not {f'{suffix}={command}'!r}")
        readers.append(("." + suffix.lower().removeprefix("."), command))
    return _sorted_by_name(readers, "--reader")
