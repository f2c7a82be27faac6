"""Parses DocETL's type strings into JSON Schema, and checks a reply against such a schema.

Servers enforce a schema in part or not at all, so every reply is checked here.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any, NoReturn

from mrtree.text import shorten

Schema = dict[str, Any]

_SCALARS = {
    spelling: kind
    for kind, spellings in {
        "string": "str string text varchar",
        "integer": "int integer",
        "number": "float decimal number",
        "boolean": "bool boolean",
    }.items()
    for spelling in spellings.split()
}
_KINDS = "the types are str, int, float, bool, list[T], {a: T, b: T} and enum[x, y]"
_DEEPEST = 20


class Mismatch(Exception):
    """A reply is not acceptable. The message tells the model why."""


def record(fields: Mapping[str, Schema]) -> Schema:
    """Return the schema of an object that has exactly these fields."""
    return {
        "type": "object",
        "properties": dict(fields),
        "required": list(fields),
        "additionalProperties": False,
    }


def parse(written: Any) -> Schema:
    """Return the schema of one field's type, such as "list[str]". Raises `ValueError`."""
    if isinstance(written, dict) and written:  # `{a: str}` without quotes, which YAML reads as a mapping
        return record({str(name): parse(part) for name, part in written.items()})
    if not isinstance(written, str):
        raise ValueError(f"{written!r} is not a type; {_KINDS}")
    reader = _TypeParser(written)
    schema = reader.type(0)
    if reader.rest.strip():
        reader.fail("its end")
    return schema


class _TypeParser:
    """A recursive-descent parser of a type string. `rest` is the text not yet read."""

    def __init__(self, text: str) -> None:
        self.text = self.rest = text

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.match(rf"\s*(?:{pattern})", self.rest, re.IGNORECASE):
            self.rest = self.rest[match.end() :]
        return match

    def fail(self, expected: str) -> NoReturn:
        found = repr(self.rest.strip()) if self.rest.strip() else "nothing"
        raise ValueError(f"{self.text!r} has {found} in place of {expected}; {_KINDS}")

    def type(self, depth: int) -> Schema:
        if depth > _DEEPEST:
            raise ValueError(f"a type is nested more than {_DEEPEST} deep")
        if self.take(r"list\s*\["):
            items = self.type(depth + 1)
            return {"type": "array", "items": items} if self.take(r"\]") else self.fail("]")
        if enum := self.take(r"enum\s*\[([^\]]*)\]"):
            values = [value.strip().strip("'\"") for value in enum[1].split(",")]
            if not all(values):
                raise ValueError(f"{self.text!r} has an empty choice")
            return {"type": "string", "enum": values}
        if self.take(r"\{"):
            fields: dict[str, Schema] = {}
            while not fields or self.take(r",(?!\s*\})"):
                name = self.take(r"([^:,{}\[\]\s][^:,{}\[\]]*):") or self.fail("a field's name")
                fields[name[1].strip().strip("'\"")] = self.type(depth + 1)
            return record(fields) if self.take(r",?\s*\}") else self.fail("}")
        word = self.take(rf"({'|'.join(_SCALARS)})\b") or self.fail("a type")
        return {"type": _SCALARS[word[1].lower()]}


def conform(value: Any, schema: Schema, path: str = "") -> Any:
    """Return `value` with only the schema's fields, in the schema's order. Raises `Mismatch`."""
    match schema["type"], value:
        case "object", dict():
            prefix = path and f"{path}."
            if missing := [prefix + name for name in schema["properties"] if name not in value]:
                raise Mismatch(f"the answer has no field {', '.join(missing)}")
            return {
                name: conform(value[name], part, prefix + name) for name, part in schema["properties"].items()
            }
        case "array", list():
            return [conform(part, schema["items"], f"{path}[{at}]") for at, part in enumerate(value)]
        case "string", str() if schema.get("format") == "date":
            with suppress(ValueError):
                return date.fromisoformat(value.strip()).isoformat()
            raise Mismatch(f"{path} must be a date, as YYYY-MM-DD, not {shorten(repr(value), 80)}")
        case "string", str() if value in schema.get("enum", (value,)):
            return value
        case "boolean", bool():
            return value
        case "integer" | "number", int() if not isinstance(value, bool):
            return value
        case "integer", float() if value.is_integer():
            return int(value)
        case "number", float() if math.isfinite(value):
            return value
    wanted = f"one of {', '.join(schema['enum'])}" if "enum" in schema else f"of type {schema['type']}"
    raise Mismatch(f"{path or 'the answer'} must be {wanted}, not {shorten(repr(value), 80)}")
