"""The one form that each kind of value takes in JSON, and as text. docs/outputs.md has the table.

`json_form` is the definition. `quick_json` gives the same bytes by letting orjson walk the plain parts
of a value, and stands aside wherever orjson would refuse a value or change it.
"""

import base64
import dataclasses
import json
import marshal
import math
import numbers
import re
import sys
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson

from mrtree.blocks import keys
from mrtree.errors import CallError, MrtreeError
from mrtree.text import printable, shorten


class NoForm(MrtreeError):
    """A value cannot be written in this format without losing something."""


_SURROGATE = re.compile("[\ud800-\udfff]")
_LEVELS = 100  # orjson stops at 254 levels of nesting, so deeper values are encoded this many at a time


def to_json(value: Any) -> bytes:
    """Any value as JSON, on one line. Raises `NoForm` if it has none."""
    return quick_json(dumps, value) or orjson.dumps(json_form(value))


def to_text(value: Any) -> str:
    """A value as a cell or a name: its JSON, except that a string has no quotes."""
    if type(value) is str:
        return value
    if isinstance(value, PurePath):
        return str(value)
    text = to_json(value).decode()
    return json.loads(text) if text[0] == '"' else text


def json_form(value: Any) -> Any:
    """`value` as data that `orjson.dumps` writes exactly. Raises `NoForm` if it has none."""
    try:
        return _form(value, 0)
    except RecursionError:
        raise NoForm("it is nested too deeply, or contains itself") from None


_OURS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, json_form, _OURS)


def dumps_line(value: Any) -> bytes:
    return orjson.dumps(value, json_form, _OURS | orjson.OPT_APPEND_NEWLINE)


def quick_json(encode: Callable[[Any], bytes], value: Any) -> bytes | None:
    """`encode(value)`, where that is built on `dumps`, or None if the result could be wrong."""
    try:
        data = encode(value)
    except orjson.JSONEncodeError:
        return None
    return None if b"null" in data and _may_hold_nan(value) else data


# orjson writes NaN and infinity as null. marshal walks a value in C, and writes each float as "g" and
# its eight bytes, so a search for a full exponent tells whether those nulls were all None.
_MARSHALLED_NAN = re.compile(rb"g.{6}[\xf0-\xff][\x7f\xff]", re.DOTALL)


def _may_hold_nan(value: Any) -> bool:
    try:
        return _MARSHALLED_NAN.search(marshal.dumps(value, 2)) is not None
    except ValueError:
        return True


def fields(value: Any) -> Mapping[str, Any] | None:
    """The named parts of a mapping, a named tuple or a dataclass. None for any other value."""
    if isinstance(value, Mapping):
        named = {to_text(name): part for name, part in value.items()}
        if len(named) < len(value):
            names = [to_text(name) for name in value]
            twice = next(name for name, first in zip(names, [*named, None], strict=False) if name != first)
            raise NoForm(f'two keys of a dict in it would both be written "{shorten(printable(twice), 60)}"')
        return named
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def sorted_set(members: Collection[Any], otherwise: Callable[[Any], bytes]) -> list[Any]:
    """In key order, or by their encoding if some member could not be a key."""
    if keys.all_plain(members):
        return keys.in_order(members)
    try:
        return sorted(members, key=lambda member: keys.rank(keys.plain(member)))
    except CallError:
        return sorted(members, key=otherwise)


def _form(value: Any, depth: int) -> Any:
    if depth == _LEVELS:
        return orjson.Fragment(orjson.dumps(_form(value, 0)))
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
        return _form(_from_numpy(value), depth)
    match value:
        case None | bool():
            return value
        case Enum():
            return _form(value.value, depth)
        case str():
            return orjson.Fragment(json.dumps(value)) if _SURROGATE.search(value) else str.__str__(value)
        case int():
            # By way of Decimal, since `str` refuses more than 4,300 digits.
            return int(value) if -(2**63) <= value < 2**64 else orjson.Fragment(str(Decimal(value)))
        case float():
            return float(value) if math.isfinite(value) else json.dumps(value)
        case Decimal():
            return orjson.Fragment(str(value)) if value.is_finite() else str(value)
        case bytes() | bytearray() | memoryview():
            return {"base64": base64.b64encode(value).decode()}
        case date() | time():
            return value.isoformat()
        case timedelta():
            seconds = Decimal(abs(value) // timedelta(microseconds=1)).scaleb(-6).normalize()
            return f"{'-' if value.days < 0 else ''}PT{seconds:f}S"
        case PurePath() | UUID() | numbers.Complex():
            return _form(str(value), depth)
        case Set():
            return _form(sorted_set(value, to_json), depth)
    if (named := fields(value)) is not None:
        parts = {name: _form(part, depth + 1) for name, part in named.items()}
        if not any(map(_SURROGATE.search, parts)):
            return parts
        members = (b"%b:%b" % (to_json(name), orjson.dumps(part)) for name, part in parts.items())
        return orjson.Fragment(b"{%b}" % b",".join(members))
    if isinstance(value, Sequence | array):
        return [_form(part, depth + 1) for part in value]
    raise NoForm(f"type {type(value).__name__} has no form in JSON or text")


def _from_numpy(value: Any) -> Any:
    """One step toward the standard library's types."""
    kind = value.dtype.kind
    # `tolist` turns nanosecond times into bare integers, and has no Python type for a long double.
    if value.dtype.char not in "MmgG" and not value.dtype.names:
        return value.tolist()
    if value.ndim:
        return list(value)
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return Decimal(str(value)) if kind == "f" else str(value)
