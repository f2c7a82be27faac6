"""An input as text: its encoding, its byte order mark, and the zero bytes that may precede it."""

from __future__ import annotations

import codecs
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from mrtree.errors import CallError
from mrtree.formats.batches import ZEROS, Counts
from mrtree.formats.framing import LIMIT, TOO_LONG
from mrtree.plan.stage import Reading
from mrtree.sources.compression import BLOCK
from mrtree.sources.inputs import Input
from mrtree.sources.streams import undecodable

MARK = "\ufeff"  # the byte order mark. It also stands inside a file wherever `cat` has joined two
TABLE_SUFFIXES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}  # each with its usual delimiter

_HEAD = 64 * 1024
_LONE_CR = re.compile(rb"[^\r\n]*+\r++[^\n]")
_SINGLE_BYTE = re.compile(r"ascii|iso8859|cp125|cp437|cp85|koi8|mac-")


class Text:
    """The rest of an input, of which the head can be looked at before it is read.

    Where line feeds, quotes and delimiters can be found without decoding, the text is `in_place`: it is
    kept in the input's own bytes, so a range of it can be read again later. Any other is made UTF-8 at once.
    """

    def __init__(self, input: Input, blocks: Iterator[bytes], reading: Reading, suffix: str) -> None:
        self.in_place = _is_bytewise(reading)
        self.position = 0  # how many bytes were passed over
        self.line = 0  # and how many lines
        self._left_out: Counter[str] = Counter()
        self._encoding = reading.encoding if self.in_place else None
        self._blocks = blocks if self.in_place else to_utf8(blocks, reading.encoding)
        self._buffer, self._at, self._ended = b"", 0, False
        self._pass_zeros(input)
        self._fill()
        if is_utf8(self._encoding):
            if self._buffer.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise CallError("not UTF-8, but begins like UTF-16; pass --encoding utf-16")
            if self._buffer.startswith(codecs.BOM_UTF8):
                self._advance(len(codecs.BOM_UTF8))
        # The classic Mac ended lines with a carriage return. Its tables may still hold line feeds in cells.
        head = self._buffer[self._at : self._at + _HEAD]
        if _LONE_CR.match(self._buffer, self._at) and (suffix in TABLE_SUFFIXES or b"\n" not in head):
            self.in_place = False
            self._buffer = self._buffer.replace(b"\r", b"\n")
            self._blocks = (block.replace(b"\r", b"\n") for block in self._blocks)

    @property
    def left_out(self) -> Counts:
        return tuple((kind, count) for kind, count in self._left_out.items() if count)

    def head(self, line: bool = False) -> bytes:
        """Return the next 64 KB as UTF-8. With `line`, return the whole first line if that is longer."""
        self._fill(line=line)
        end = self._at + _HEAD
        if line:
            end = max(end, self._buffer.find(b"\n", self._at) + 1 or len(self._buffer))
        return b"".join(to_utf8(iter([self._buffer[self._at : end]]), self._encoding))

    def sample(self) -> tuple[str, bool]:
        """Return the whole lines of the head, and whether they are all that is left."""
        head = self.head(line=True)
        if len(head) > LIMIT:
            raise CallError(f"its first line is {TOO_LONG}")
        whole = b"\n" not in head or (self._ended and len(self._buffer) - self._at <= _HEAD)
        head = head if whole else head[: head.rfind(b"\n") + 1]
        return head.decode(errors="surrogateescape"), whole

    def starts_with(self, prefix: str) -> bool:
        self._fill(least=len(prefix.encode()))
        return self._buffer.startswith(prefix.encode(), self._at)

    def pass_line(self, kind: str | None) -> bool:
        """Pass over one line, and count it as left out if `kind` is given. Return False at the end."""
        self._fill(least=1)
        if self._at == len(self._buffer):
            return False
        while (end := self._buffer.find(b"\n", self._at) + 1) == 0 and not self._ended:
            self._advance(len(self._buffer) - self._at)
            self._fill(least=1)
        self._advance((end or len(self._buffer)) - self._at)
        self.line += 1
        if kind:
            self._left_out[kind] += 1
        return True

    def refuse_only_zeros(self) -> None:
        """Raise if the input holds nothing but zero bytes, as a crash leaves a file."""
        if self._left_out[ZEROS] and not self.head():
            raise CallError("damaged: it holds only zero bytes")

    def rest(self) -> Iterator[bytes]:
        """Return the blocks that are left, in the input's own encoding if the text is `in_place`."""
        return chain([self._buffer[self._at :]], self._blocks)

    def rest_as_utf8(self) -> Iterator[bytes]:
        return to_utf8(self.rest(), self._encoding)

    def _advance(self, length: int) -> None:
        self._at += length
        self.position += length

    def _fill(self, least: int = _HEAD + 1, line: bool = False) -> None:
        """Buffer `least` bytes, and with `line` also a line end, unless the input or the limit ends first."""
        size = len(self._buffer) - self._at
        lacks_line = line and self._buffer.find(b"\n", self._at) < 0
        if self._ended or (size >= least and not lacks_line):
            return
        parts = [self._buffer[self._at :]]
        while size < least or (lacks_line and size <= LIMIT):
            if (block := next(self._blocks, None)) is None:
                self._ended = True
                break
            parts.append(block)
            size += len(block)
            lacks_line = lacks_line and b"\n" not in block
        self._buffer, self._at = b"".join(parts), 0

    def _pass_zeros(self, input: Input) -> None:
        """Pass over the zero bytes that a log starts with after it was truncated under its writer."""
        may_be_sparse = self.in_place and input.is_local
        while (block := next(self._blocks, None)) is not None:
            self._buffer = b"" if block[:1] == b"\0" and block == bytes(len(block)) else block.lstrip(b"\0")
            self.position += len(block) - len(self._buffer)
            if self._buffer:
                break
            if may_be_sparse and self.position >= BLOCK and not input.compression:
                may_be_sparse = False
                self._blocks = self._after_hole(input)
        self._left_out[ZEROS] = self.position

    def _after_hole(self, input: Input) -> Iterator[bytes]:
        """Yield the blocks of a local file from where the file system says that its data resumes."""
        reader = input.reader()
        try:
            size = reader.stamp[0]
            with suppress(OSError):  # there is no more data, or the file system does not say
                fd = reader.fileno()  # type: ignore[attr-defined]
                self.position = min(size, os.lseek(fd, self.position, os.SEEK_DATA))
            for start in range(self.position, size, BLOCK):
                yield reader.read_at(start, min(BLOCK, size - start))
        finally:
            reader.close()


def is_utf8(encoding: str | None) -> bool:
    return encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def to_utf8(blocks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    """Recode blocks. Bytes that mean nothing in `encoding` become invalid UTF-8, and fail their own line."""
    if encoding is None or is_utf8(encoding):
        yield from blocks
        return
    try:
        for text in codecs.iterdecode(blocks, encoding, "surrogateescape"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeError:
        raise CallError(undecodable(encoding)) from None


def _is_bytewise(reading: Reading) -> bool:
    """Return whether line feeds, quotes, delimiters and comments can be found without decoding."""
    if reading.encoding is None or is_utf8(reading.encoding):
        return True
    marks = (reading.delimiter or "") + (reading.comment or "")
    return bool(_SINGLE_BYTE.match(codecs.lookup(reading.encoding).name)) and marks.isascii()
