"""JSON Lines and JSON. Big answers go through here, so a block is encoded whole, by a pure function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mrtree.outputs.answer import Answer, unwritable
from mrtree.outputs.forms import NoForm, dumps, quick_json, to_json

if TYPE_CHECKING:
    from mrtree.planning.stages import Shape

_BETWEEN_ROWS = b'},{"key":'
_SCALARS = {int, float, str, bool}


def encode_block(keys: list[Any], values: list[Any], shape: Shape) -> bytes:
    """A block's rows as JSON Lines."""
    if not keys:
        return b""
    if shape == "records":
        rows, data = values, quick_json(_lines, values)
    else:
        rows = [{"key": key, "value": value} for key, value in zip(keys, values, strict=True)]
        data = quick_json(_pair_lines, rows)
    return data or b"".join(map(_line, keys, rows))


def _lines(rows: list[Any]) -> bytes:
    return b"\n".join([*map(dumps, rows), b""])


def _pair_lines(rows: list[dict[str, Any]]) -> bytes:
    if type(rows[0]["value"]) in _SCALARS:
        # For short rows one call of orjson beats a call for each. It is cut into lines, provided that
        # the text between rows appears nowhere else.
        data = dumps(rows)
        if data.count(_BETWEEN_ROWS) == len(rows) - 1:
            return data.replace(_BETWEEN_ROWS, b'}\n{"key":')[1:-1] + b"\n"
    return _lines(rows)


def _line(key: Any, row: Any) -> bytes:
    try:
        return to_json(row) + b"\n"
    except NoForm as error:
        raise unwritable(key, error) from None


def json_lines(answer: Answer) -> Iterator[bytes]:
    for keys, values in answer.blocks():
        yield encode_block(keys, values, answer.shape)


def json_document(answer: Answer) -> Iterator[bytes]:
    """An object if every key is a string and none repeats, else an array of the JSON Lines rows."""
    if (
        answer.shape == "pairs"
        and all(type(key) is str for key in answer.keys())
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
