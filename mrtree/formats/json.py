"""Records from JSON Lines, and from JSON arrays of any size.

orjson reads the lines that it reads exactly. It turns an integer beyond 64 bits into a float and refuses
NaN, so those go to the standard library. That also reads arrays, because it can stop after one element.
"""

from __future__ import annotations

import codecs
import json
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson

from mrtree.errors import CallError
from mrtree.formats import ranges
from mrtree.formats.batches import EMPTY, BadRecord, Batch, LeftOut, Opened, Split, gather
from mrtree.formats.framing import LIMIT, TOO_LONG
from mrtree.formats.modes import RECORD_SETTINGS
from mrtree.formats.protocol import Request
from mrtree.formats.text import MARK
from mrtree.sources.streams import undecodable

_SPREAD = re.compile(rb'\s*(\[\s*\{|\{\r?\n\s+")')  # an array or an indented object, whatever the suffix
_JOINT = re.compile(rb"\}(?:[ \t]|%b)*\{" % MARK.encode())  # where two objects may meet within a line
_TOO_DEEP = "nested too deeply; the limit is about 1,000 levels"
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
_SPACE = re.compile(rf"[ \t\r\n{MARK}]*")
_TOKEN = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*(?:"|\\?\Z)|[][{},]')


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"{digits[:40]} is too large for a float")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite)


def split(request: Request) -> list[Split] | None:
    if not _is_json_lines(request):
        return None
    return ranges.cut(request, request.layout("json"), separate=_separate)


def read(request: Request, split: Split | None, first: int, stop: float) -> Opened:
    encoding = request.reading.encoding
    by_lines = bool(split) or _is_json_lines(request)
    body = ranges.body(request, split)
    if by_lines:
        parse = partial(_parse_lines, encoding=encoding)
        separate = None if split and not split.joined else _separate
        batches = ranges.records(body, parse, first, stop, separate=separate)
    else:
        batches = _elements(body.blocks, encoding)
        batches = batches if body.fallible else iter(list(batches))
    return Opened(batches, body.fallible, None, body.left_out)


def _is_json_lines(request: Request) -> bool:
    """Return whether the input has an object on each line. If not, it is read as one stream of values."""
    request.refuse(RECORD_SETTINGS, "JSON")
    request.text.refuse_only_zeros()
    head = request.text.head(line=request.text.head().lstrip().startswith(b"{"))
    first, _, rest = head.lstrip().partition(b"\n")
    if not rest.strip() and _joints(first):
        return False
    if request.suffix in (".jsonl", ".ndjson"):
        return not _SPREAD.match(head)
    return first[:1] == b"{" and first.rstrip()[-1:] == b"}" and rest.lstrip()[:1] in (b"{", b"")


def _separate(piece: bytes) -> tuple[bytes, list[int]]:
    """Put each object on a line of its own. Return that, and the numbers from 0 of the lines that are new."""
    parts: list[bytes] = []
    added: list[int] = []
    copied = searched = lines = 0
    while joint := _JOINT.search(piece, searched):
        start = piece.rfind(b"\n", 0, joint.start()) + 1
        searched = piece.index(b"\n", joint.end())
        for at in _joints(piece[start:searched]):
            parts.append(piece[copied : start + at].removesuffix(MARK.encode()))
            copied, lines = start + at, lines + parts[-1].count(b"\n") + 1
            added.append(lines)
    return b"\n".join([*parts, piece[copied:]]) if parts else piece, added


def _joints(line: bytes) -> list[int]:
    """Return the start of each object in a line that follows a whole object."""
    if not _JOINT.search(line):
        return []
    characters = line.decode("latin-1")  # one for each byte; only the ASCII ones matter here
    ends: list[int] = []
    start = len(line) - len(line.removeprefix(MARK.encode()).lstrip())
    while characters.startswith("{", start):
        try:
            end = _DECODER.raw_decode(characters, start)[1]
        except (ValueError, RecursionError):
            break
        if not (joint := _JOINT.match(line, end - 1)):
            break
        start = joint.end() - 1
        ends.append(start)
    return ends


def _elements(blocks: Iterator[bytes], encoding: str | None) -> Iterator[Batch]:
    records: list[tuple[int, Any]] = []
    size = 0
    try:
        for offset, (value, length) in enumerate(documents(codecs.iterdecode(blocks, "utf-8"))):
            records.append((offset, _as_record(value)))
            size += length
            if size >= ranges.PIECE:
                yield gather(records)
                records, size = [], 0
    except UnicodeDecodeError:
        raise CallError(undecodable(encoding)) from None
    yield gather(records)


def _parse_lines(piece: bytes, offset: int, encoding: str | None) -> list[Batch]:
    lines = piece.split(b"\n")[:-1]
    if _LONG_NUMBER not in piece.translate(_DIGITS_AS_ZEROS):
        try:
            records = list(map(orjson.loads, lines))
            if set(map(type, records)) == {dict}:
                return [Batch(range(offset, offset + len(lines)), records)]
        except orjson.JSONDecodeError:
            pass
    return [gather((at, _line(line, encoding)) for at, line in enumerate(lines, offset))]


def _line(line: bytes, encoding: str | None) -> Any:
    if not line.removeprefix(MARK.encode()).strip():
        return LeftOut(EMPTY)
    try:
        return _as_record(_DECODER.decode(line.decode().removeprefix(MARK)))
    except UnicodeDecodeError:
        return BadRecord(undecodable(encoding))
    except (ValueError, RecursionError) as error:
        return _unreadable(error, 0)


def _unreadable(error: Exception, start: int) -> BadRecord:
    if isinstance(error, json.JSONDecodeError):
        return BadRecord(f"not JSON: {error.msg.removesuffix(' at')} at character {error.pos - start + 1}")
    return BadRecord(_TOO_DEEP if isinstance(error, RecursionError) else str(error).partition(";")[0])


def _as_record(value: Any) -> Any:
    if type(value) is dict or type(value) is BadRecord:
        return value
    kind = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}
    return BadRecord(f"a record is a JSON object, and this is {kind.get(type(value), 'a number')}")


def documents(blocks: Iterator[str]) -> Iterator[tuple[Any, int]]:
    """Yield the elements of each top-level array, and any other top-level value, each with its length."""
    stream = _Stream(blocks)
    while mark := stream.peek():
        if mark != "[":
            yield stream.value()
            continue
        stream.at += 1
        while (mark := stream.peek()) != "]":
            yield stream.value()
            if (mark := stream.peek()) == ",":
                stream.at += 1
            elif mark != "]":
                raise stream.broken("a comma is missing" if mark else "it ends inside an array")
        stream.at += 1


class _Stream:
    """JSON text that is decoded one value at a time, from a buffer that grows to hold the largest."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._text = ""
        self._line = 1  # on which `_text` begins
        self.at = 0

    def peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self.at)
            assert space
            self.at = space.end()
            if self.at < len(self._text) or not self._grow():
                return self._text[self.at : self.at + 1]

    def value(self) -> tuple[Any, int]:
        while True:
            start = self.at
            try:
                value, end = _DECODER.raw_decode(self._text, start)
                # A number may go on in the next block.
                if type(value) not in (int, float) or end + 2 < len(self._text):
                    break
                if not self._grow():
                    break
            except RecursionError:
                raise self.broken(_TOO_DEEP) from None
            except ValueError as error:
                if end := self._bad_value_end():
                    value = _unreadable(error, start)
                    break
                if len(self._text) - start > LIMIT:
                    raise self.broken(f"an element is {TOO_LONG}") from None
                if not self._grow():
                    raise self.broken("it ends inside this element") from None
        self.at = end
        return value, end - start

    def _bad_value_end(self) -> int:
        """Return where the brackets of a malformed value close, or 0 if they do not within the buffer."""
        depth = 0
        for token in _TOKEN.finditer(self._text, self.at):
            mark = token[0]
            if mark in "[{":
                depth += 1
            elif mark in "]}," and not depth:
                if token.start() == self.at:
                    raise self.broken(f"unexpected {mark}")
                return token.start()
            elif mark in "]}" and not (depth := depth - 1):
                return token.end()
        return 0

    def broken(self, why: str) -> CallError:
        line = self._line + self._text.count("\n", 0, self.at)
        return CallError(f"broken JSON at line {line}: {why}")

    def _grow(self) -> bool:
        """Double what is left in the buffer. At the end of the input, change nothing."""
        parts, rest, added = [], len(self._text) - self.at, 0
        for block in self._blocks:
            parts.append(block)
            added += len(block)
            if added > rest or added + rest > LIMIT:
                break
        if added:
            self._line += self._text.count("\n", 0, self.at)
            self._text, self.at = "".join([self._text[self.at :], *parts]), 0
        return added > 0
