"""The options of a run. The command line and the library share them, name for name."""

from __future__ import annotations

import codecs
import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mrtree import text
from mrtree.errors import UsageError

EACH = ("file", "line", "record", "chunk", "value")
ENGINES = ("local", "inline", "dask")


@dataclass(frozen=True)
class Options:
    """Plain values only, since `resume` reads them back from JSON. None means "not given"."""

    # Inputs
    manifest: str | None = None
    null: bool = False
    root: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    hidden: bool = False
    allow_empty: bool = False
    limit: int | None = None
    # Output
    output: str | None = None
    format: str | None = None
    top: int | None = None
    allow_incomplete: bool = False
    # Tree
    fan_in: int = 40
    leaf_size: int | None = None
    split_size: int | None = None
    # Workers
    workers: int | None = None
    memory: int | None = None
    engine: str = "local"
    address: str | None = None
    # These override the job's own fields.
    each: str | None = None
    retries: int | None = None
    timeout: float | None = None
    concurrency: int | None = None
    rate: str | float | None = None
    tolerate: int | str | None = None
    encoding: str | None = None
    delimiter: str | None = None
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

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """Check options as a user wrote them, and bring them to one form."""
        known = {field.name for field in dataclasses.fields(cls)}
        if unknown := sorted(given.keys() - known):
            raise UsageError(f"unknown option {unknown[0]!r}; the options are {', '.join(sorted(known))}")
        options = cls(**{name: parse(name, value) for name, value in given.items() if value is not None})
        if options.address and options.engine != "dask":
            raise UsageError("--address needs --engine dask")
        if not options.manifest and (options.null or options.root):
            raise UsageError(f"{'-0' if options.null else '--root'} needs --manifest")
        return options


_LEAST = {"fan_in": 2, "retries": 0} | dict.fromkeys(
    ("limit", "top", "leaf_size", "workers", "max_workers", "concurrency", "context_tokens", "token_budget"),
    1,
)
_CHOICES = {"each": EACH, "engine": ENGINES}


def parse(name: str, value: Any) -> Any:
    """Check one option, or the `Job` field of the same name, and return it in its plain form."""
    label = name.replace("_", "-")
    if name in _LEAST and (type(value) is not int or value < _LEAST[name]):
        raise UsageError(f"{label} must be a whole number of at least {_LEAST[name]}, not {value!r}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise UsageError(f"{label} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
    match name:
        case "manifest" | "root" | "output" | "state_dir":
            return os.fspath(value)
        case "include" | "exclude" | "depends" | "env" | "key_names":
            return tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
        case "split_size" | "memory":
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
            if len(value) != 1 or value in '"\r\n':
                raise UsageError(f"delimiter must be one character such as , or ; or tab, not {value!r}")
        case "name" if not re.fullmatch(r"\w[\w.+@-]{0,99}", value):
            raise UsageError(f"a name is up to 100 letters, digits and . _ - + @, not {value!r}")
    return value
