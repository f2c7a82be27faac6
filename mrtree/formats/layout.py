"""What the head of an input says about how to read the rest."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from mrtree.errors import CallError
from mrtree.formats.framing import LIMIT, TOO_LONG, Quoting
from mrtree.formats.header import Header, find_header
from mrtree.plan.stage import Reading
from mrtree.sources.compression import STDIN, plain_suffix
from mrtree.sources.streams import undecodable

_HEAD = 64 * 1024
_TABLES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_JSON_LINES = (".jsonl", ".ndjson")
_JSON = re.compile(rb'\s*(\{\s*["}]|\[\s*[]{])')
_SPREAD_JSON = re.compile(rb'\s*(\[\s*\{|\{\r?\n\s+")')  # whatever its suffix says
_LONE_CR = re.compile(rb"[^\r\n]*+\r++[^\n]")


class Layout(NamedTuple):
    format: str  # lines, table, jsonl, or json: an array, or objects that span lines
    header: Header | None = None

    def quoting(self) -> Quoting | None:
        header = self.header
        return header and Quoting(header.delimiter, len(header.names), header.spaced)

    def pack(self) -> bytes:
        if self.format == "lines":
            return b""
        # Not the header's place: a new title above it changes no record.
        return json.dumps([self.format, self.header and self.header[:3]]).encode()

    @classmethod
    def unpack(cls, packed: bytes) -> Layout:
        format, header = json.loads(packed) if packed else ("lines", None)
        return cls(format, header and Header(header[0], tuple(header[1]), header[2], 0))


class Body(NamedTuple):
    layout: Layout
    blocks: Iterator[bytes]  # UTF-8, from the first record on
    line: int  # how many lines lie above it
    in_place: bool  # whether its records end at the line feeds of the input's own bytes


def find_body(name: str, blocks: Iterator[bytes], each: str, reading: Reading) -> Body:
    blocks = to_utf8(blocks, reading.encoding)
    head, whole = _head(blocks)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise CallError("not UTF-8, but begins like UTF-16; pass --encoding utf-16")
    head = head.removeprefix(codecs.BOM_UTF8)
    suffix = plain_suffix(name)
    # Line ends of the classic Mac, whose tables may still hold line feeds inside cells.
    classic = bool(_LONE_CR.match(head)) and (suffix in _TABLES or b"\n" not in head[:_HEAD])
    if classic:
        head, blocks = head.replace(b"\r", b"\n"), (block.replace(b"\r", b"\n") for block in blocks)
    layout = _layout(name, head, whole, each, reading)
    above = layout.header.lines if layout.header else 0
    in_place = not classic and layout.format != "json" and _is_bytewise(reading)
    return Body(layout, chain([head[skip_lines(head, above) :]], blocks), above, in_place)


def skip_lines(data: bytes, lines: int) -> int:
    at = 0
    for _ in range(lines):
        at = data.find(b"\n", at) + 1 or len(data)
    return at


def is_utf8(encoding: str | None) -> bool:
    return encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def to_utf8(blocks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    """Bytes that mean nothing in `encoding` become invalid UTF-8, so that they fail their own line."""
    if encoding is None or is_utf8(encoding):
        yield from blocks
        return
    try:
        for text in codecs.iterdecode(blocks, encoding, "surrogateescape"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeError:
        raise CallError(undecodable(encoding)) from None


def _is_bytewise(reading: Reading) -> bool:
    """Whether line feeds, quotes and delimiters can be found without decoding."""
    if reading.encoding is None or is_utf8(reading.encoding):
        return True
    single_byte = re.match(r"ascii|iso8859|cp125|cp437|cp85|koi8|mac-", codecs.lookup(reading.encoding).name)
    return bool(single_byte) and (reading.delimiter or "").isascii()


def _head(blocks: Iterator[bytes]) -> tuple[bytes, bool]:
    """More than `_HEAD` bytes, with a line end if there is one within the limit; and whether that is all."""
    parts, size, has_line = [], 0, False
    for block in blocks:
        parts.append(block)
        size += len(block)
        has_line = has_line or b"\n" in block or b"\r" in block
        if size > _HEAD and (has_line or size > LIMIT or _JSON.match(parts[0])):
            return b"".join(parts), False
    return b"".join(parts), True


def _layout(name: str, head: bytes, whole: bool, each: str, reading: Reading) -> Layout:
    suffix = plain_suffix(name)
    is_json = suffix in (".json", *_JSON_LINES)
    is_table = suffix in _TABLES or (bool(reading.delimiter) and not is_json)
    is_json = is_json or (not is_table and bool(_JSON.match(head)))
    if each == "line" or (each == "chunk" and not is_table and (is_json or name != STDIN)):
        return Layout("lines")
    if is_json:
        by_lines = not _SPREAD_JSON.match(head) if suffix in _JSON_LINES else _is_json_lines(head)
        return Layout("jsonl" if by_lines else "json")
    if each == "chunk" and not is_table:
        return _piped_chunks(head, whole)
    found = find_header(_sample(head, whole), reading.delimiter, _TABLES.get(suffix, ","), each == "record")
    if found is None:
        return Layout("table", _no_header(head, whole))
    header = found[0]
    if re.search("[\0\udc80-\udcff]", "".join(filter(None, header.names))):
        raise CallError(undecodable(reading.encoding, " text in the header"))
    return Layout("table", header)


def _sample(head: bytes, whole: bool) -> str:
    """The same lines however the head came in blocks."""
    if not whole:
        head = head[: head.rfind(b"\n", 0, _HEAD) + 1 or head.find(b"\n", 0, LIMIT) + 1]
        if not head:
            raise CallError(f"its first line is {TOO_LONG}")
    return head.decode(errors="surrogateescape")


def _no_header(head: bytes, whole: bool) -> Header:
    if not whole or head.strip(b'sep=",;|\t\r\n '):
        raise CallError("no header in its first rows, which are all empty")
    return Header(",", (), False, head.count(b"\n") + 1)


def _piped_chunks(head: bytes, whole: bool) -> Layout:
    """Stdin has no suffix, so its first line is repeated only if it is plainly a table's header."""
    try:
        found = find_header(_sample(head, whole), None, ",", strict=True)
    except CallError:
        found = None
    return Layout("table", found[0]) if found and found[1] else Layout("lines")


def _is_json_lines(head: bytes) -> bool:
    first, _, rest = head.lstrip().partition(b"\n")
    return first[:1] == b"{" and first.rstrip()[-1:] == b"}" and rest.lstrip()[:1] in (b"{", b"")
