"""The JSON and text form of each kind of value. docs/outputs.md has the table.

`json_form` is the definition. `quick_json` gives the same bytes by letting orjson walk the plain parts of a
value, and returns None wherever orjson would refuse a value or change it.
"""

import binascii
import dataclasses
import json
import marshal
import math
import numbers
import re
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from typing import Any

import orjson

from mrtree.blocks import keys
from mrtree.errors import CallError, MrtreeError
from mrtree.text import printable, shorten


class NoForm(MrtreeError):
    """A value cannot be written in this format without losing something."""


_SURROGATE = re.compile("[\ud800-\udfff]")
_ROWS = 4096  # of a table, converted at a time
_LEVELS = 100  # orjson stops at 254 levels of nesting, so deeper values are encoded this many at a time


def to_json(value: Any) -> bytes:
    """Return a value as one line of JSON. Raises `NoForm` if it has no JSON form."""
    return quick_json(dumps, value) or orjson.dumps(json_form(value))


def to_text(value: Any) -> str:
    """Return a value as a cell or a name: its JSON, except that a string has no quotes."""
    if type(value) is str:
        return value
    if _is_instance(value, "pathlib", "PurePath"):
        return str(value)
    text = to_json(value).decode()
    return json.loads(text) if text[0] == '"' else text


def json_form(value: Any) -> Any:
    """Convert a value to data that `orjson.dumps` writes exactly. Raises `NoForm` if there is none."""
    try:
        return _form(value, 0)
    except RecursionError:
        raise NoForm("it is nested too deeply, or contains itself") from None


# These types go to `json_form`, because orjson would write them in a form of its own.
_PASS_THROUGH = (
    orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
)


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, json_form, _PASS_THROUGH)


def dumps_line(value: Any) -> bytes:
    return orjson.dumps(value, json_form, _PASS_THROUGH | orjson.OPT_APPEND_NEWLINE)


def quick_json(encode: Callable[[Any], bytes], value: Any) -> bytes | None:
    """Return `encode(value)`, or None if the result could be wrong. `encode` is built on `dumps`."""
    try:
        data = encode(value)
    except orjson.JSONEncodeError:
        return None
    return None if b"null" in data and _may_hold_nan(value) else data


# orjson writes NaN and infinity as null. marshal walks a value in C, and writes each float as "g" and its
# eight bytes, so a search for a full exponent tells whether those nulls were all None. Each pattern starts at
# the float's last byte, which is rare in text and so is quick to look for.
_MARSHALLED_NANS = [re.compile(rb"(?s)%b(?<=g.{6}[\xf0-\xff].)" % last) for last in (b"\x7f", b"\xff")]


def _may_hold_nan(value: Any) -> bool:
    try:
        data = marshal.dumps(value, 2)
    except ValueError:
        return True
    return any(pattern.search(data) for pattern in _MARSHALLED_NANS)


def escape_surrogates(text: str) -> str:
    """Write each lone surrogate, such as half an emoji, as its escape. UTF-8 cannot hold one."""
    return text.encode(errors="backslashreplace").decode()


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Test a value's class without importing its module, which would slow every start."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pandas_null(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def table_records(value: Any) -> Iterator[dict[str, Any]] | None:
    """Return the rows of an Arrow, pandas or polars table as dicts, or None for any other value."""
    arrow, pandas, polars = map(sys.modules.get, ("pyarrow", "pandas", "polars"))
    if arrow and isinstance(value, arrow.Table | arrow.RecordBatch):
        _refuse_repeats(value.schema.names)
        return chain.from_iterable(value.slice(at, _ROWS).to_pylist() for at in range(0, len(value), _ROWS))
    if pandas and isinstance(value, pandas.DataFrame):
        # A named index, such as the keys of a group-by, is data. An unnamed one only numbers the rows.
        if named := [it for it in value.index.names if it is not None and not _is_also_a_column(value, it)]:
            value = value.reset_index(named, allow_duplicates=True)
        _refuse_repeats(value.columns)
        frames = (value.iloc[at : at + _ROWS] for at in range(0, len(value), _ROWS))
        return chain.from_iterable(
            it.astype(object).where(it.notna(), None).to_dict("records") for it in frames
        )
    if polars and isinstance(value, polars.DataFrame | polars.LazyFrame):
        return chain(value.lazy().collect().iter_rows(named=True))
    return None


def _is_also_a_column(frame: Any, level: Any) -> bool:
    """Return whether an index level only repeats a column, as after `set_index(..., drop=False)`."""
    return level in frame.columns and frame.index.get_level_values(level).equals(
        sys.modules["pandas"].Index(frame[level])
    )


def _refuse_repeats(names: Collection[Any]) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name, times in Counter(names).items() if times > 1)
        raise NoForm(f"a table has two columns named {printable(repr(twice))}")


def fields(value: Any) -> Mapping[str, Any] | None:
    """Return the fields of a mapping, named tuple, dataclass or pandas Series, or else None."""
    if _is_instance(value, "pandas", "Series"):
        if not value.index.is_unique:
            raise NoForm("a Series in it has the same label twice")
        value = dict(zip(value.index.tolist(), value.tolist(), strict=True))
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
    """Sort a set in key order or, if some member could not be a key, by the function `otherwise`."""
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
            return {"base64": binascii.b2a_base64(value, newline=False).decode()}
        case date() | time():
            return value.isoformat()
        case timedelta():
            span = abs(value)
            nanoseconds = 1000 * (span // timedelta(microseconds=1)) + getattr(span, "nanoseconds", 0)
            seconds = Decimal(nanoseconds).scaleb(-9).normalize()
            return f"{'-' if value.days < 0 else ''}PT{seconds:f}S"
        case numbers.Complex():
            return _form(str(value), depth)
        case Set():
            return _form(sorted_set(value, to_json), depth)
    if _is_instance(value, "pathlib", "PurePath") or _is_instance(value, "uuid", "UUID"):
        return _form(str(value), depth)
    if (named := fields(value)) is not None:
        parts = {name: _form(part, depth + 1) for name, part in named.items()}
        if not any(map(_SURROGATE.search, parts)):
            return parts
        members = (b"%b:%b" % (to_json(name), orjson.dumps(part)) for name, part in parts.items())
        return orjson.Fragment(b"{%b}" % b",".join(members))
    if isinstance(value, Sequence | array):
        return [_form(part, depth + 1) for part in value]
    if is_pandas_null(value):
        return None
    if (records := table_records(value)) is not None:
        return _form(list(records), depth)
    raise NoForm(f"type {type(value).__name__} has no form in JSON or text")


def _from_numpy(value: Any) -> Any:
    """Convert a NumPy value to the standard library's types. Its parts may need the same again."""
    kind = value.dtype.kind
    # `tolist` turns nanosecond times into bare integers, and has no Python type for a long double.
    if value.dtype.char not in "MmgG" and not value.dtype.names:
        return value.tolist()
    if value.ndim:
        return list(value)
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return Decimal(str(value)) if kind == "f" else str(value)
