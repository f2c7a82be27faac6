"""JSON Lines and JSON. Big answers go through here, so a block is encoded whole, by a pure function."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import orjson

from mrtree.output.answer import ResultRows, unwritable
from mrtree.output.forms import NoForm, dumps, dumps_line, quick_json, to_json

if TYPE_CHECKING:
    from mrtree.plan.stage import Shape

_SCALARS = int, float, str, bool
# JSON never holds a raw control character, so these mark places in it that no value can imitate.
_AFTER_KEY, _AFTER_VALUE = orjson.Fragment(b"\0"), orjson.Fragment(b"\1")


def encode_block(keys: list[Any], values: list[Any], shape: Shape) -> bytes:
    """A block's rows as JSON Lines."""
    if not keys:
        return b""
    if shape == "records":
        data = quick_json(_lines, values)
    else:
        data = quick_json(_short_pairs if type(values[0]) in _SCALARS else _long_pairs, (keys, values))
    return data or b"".join(map(partial(_line, shape), keys, values))


def _short_pairs(block: tuple[list[Any], list[Any]]) -> bytes:
    """With one call of orjson, and no Python step for each row."""
    flat = [None, _AFTER_KEY, None, _AFTER_VALUE] * len(block[0])
    flat[::4], flat[2::4] = block
    rows = dumps(flat[:-1]).replace(b",\0,", b',"value":').replace(b",\1,", b'}\n{"key":')
    return b'{"key":%b}\n' % rows[1:-1]


def _long_pairs(block: tuple[list[Any], list[Any]]) -> bytes:
    return _lines({"key": key, "value": value} for key, value in zip(*block, strict=True))


def _lines(rows: Iterable[Any]) -> bytes:
    # Not `join`: each result of orjson keeps a buffer of kilobytes, so holding them all is ten times slower.
    lines = io.BytesIO()
    lines.writelines(map(dumps_line, rows))
    return lines.getvalue()


def _line(shape: Shape, key: Any, value: Any) -> bytes:
    try:
        text = to_json(value)
    except NoForm as error:
        raise unwritable(key, error) from None
    return b"%b\n" % text if shape == "records" else b'{"key":%b,"value":%b}\n' % (to_json(key), text)


def json_lines(answer: ResultRows) -> Iterator[bytes]:
    for keys, values in answer.blocks():
        yield encode_block(keys, values, answer.shape)


def json_document(answer: ResultRows) -> Iterator[bytes]:
    """An object if every key is a string and none repeats, else an array of the JSON Lines rows."""
    if (
        answer.shape == "pairs"
        and all(type(key) is str for key in answer.row_keys())
        and answer.has_distinct_keys()
    ):
        brackets, entries = b"{}", answer.map(lambda key, value: b"%b: %b" % (to_json(key), to_json(value)))
    else:
        brackets, entries = b"[]", (line for block in json_lines(answer) for line in block.splitlines())
    yield brackets[:1]
    before = b""
    for entry in entries:
        yield b"%b\n  %b" % (before, entry)
        before = b","
    yield b"%b%b\n" % (b"\n" if before else b"", brackets[1:])
