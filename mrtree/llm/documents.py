"""Reads the text of a document, by a library for its format or by a --reader command.

A document that cannot be read fails with the cause. It is never sent to a model as raw bytes or markup,
and never as an empty text, since the answer would pass for a reading.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from xxhash import xxh3_128

from mrtree.deps import answers
from mrtree.errors import CallError
from mrtree.llm.document_formats import FORMATS, Document, html
from mrtree.sources.file import File
from mrtree.sources.names import NAME_PARTS
from mrtree.text import printable, shorten
from mrtree.worker import context

if TYPE_CHECKING:
    from mrtree.llm.client import ModelClient
    from mrtree.plan.stage import Dependency
    from mrtree.shell.command import Command

REVISION = 2  # raised when the text of some document changes

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_UNREAD = (
    ".doc .ppt .msg .odt .odp .epub .pages .ps .eps .zip .png .jpg .jpeg .gif .tif .tiff .webp .heic "
    ".mp3 .mp4 .wav .m4a"
)
# A file with no telling suffix, as in a maildir, is mail if it starts with headers that include a MIME one.
_MAIL_START = re.compile(
    rb"(From .*\n)?([\w-]+:.*\n([ \t].*\n)*)+?"
    rb"(?i:mime-version:|content-transfer-encoding:|content-type: *multipart/)"
)


class DocumentReader:
    """Reads a job's documents. The output of each --reader command is kept in the job's store."""

    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self._commands: dict[str, Command] = {}
        self.version = REVISION, client.options.reader
        self.dependencies: tuple[Dependency, ...] = ()  # the programs and scripts of the commands
        for suffix, text in sorted(client.options.reader, key=lambda reader: -len(reader[0])):
            from mrtree.shell import command, parsing

            parsed, dependencies = parsing.parse("--reader", text, list(NAME_PARTS))
            self._commands[suffix] = command.Command(parsed)
            self.dependencies += dependencies

    def read(self, file: File, suffix: str | None = None) -> Document:
        """Return a file's text. `suffix` names its format, if its name does not. Raises `CallError`."""
        name = file.name.lower()
        if command := next((it for ending, it in self._commands.items() if name.endswith(ending)), None):
            document = Document(self._run(command, file))
        else:
            suffixes = [it for it in PurePosixPath(name).suffixes if it not in _COMPRESSED]
            document = self._by_format(file, suffix or "".join(suffixes[-1:]))
        if not document.text.strip():
            is_scan = document.scanned_pages
            raise CallError("no text: it is a scan, which needs OCR; see --reader" if is_scan else "no text")
        if "\0" in document.text:
            raise CallError("not text: it has NUL bytes. If it is UTF-16, pass --encoding")
        return document

    def whole_text(self, file: File, suffix: str | None = None) -> str:
        """Return a file's text, for a job whose result has no place to say what was not read."""
        document = self.read(file, suffix)
        unread = {"pages that are scans": document.scanned_pages, "attachments": document.attachments}
        for what, number in unread.items():
            if number:
                print(f"{printable(file.name)}: {what} were not read: {number}")
                self._client.tally(f"{what} not read", number)
        return document.text

    def _by_format(self, file: File, suffix: str) -> Document:
        if suffix in (".html", ".htm", ".xhtml"):
            return html(_content(file), lambda: file.text)
        kind, read = FORMATS.get(suffix, ("", None))
        if not read:
            with file.open("rb") as stream:
                kind, read = FORMATS.get(_suffix_by_content(stream.read(1 << 16)), ("", None))
        if not read:
            if suffix in _UNREAD.split():
                raise CallError(f"{suffix} is not read, unless you give a --reader for it; or see --exclude")
            return Document(file.text)
        data = _content(file)
        try:
            return read(data)
        except (CallError, MemoryError):
            raise
        except Exception as error:  # each library has errors of its own, and lets others through
            cause = shorten(printable(str(error) or type(error).__name__), 200)
            raise CallError(f"not {kind} that can be read: {cause}") from None

    @cached_property
    def _dependency_digests(self) -> list[bytes]:
        return [dependency.digest() for dependency in self.dependencies]

    def _run(self, command: Command, file: File) -> str:
        """Return a --reader command's stdout. One with no placeholder gets the document on stdin."""
        from mrtree.shell.placeholders import VARIABLES

        content = xxh3_128(os.fsencode(file.name) if command.placeholders else b"")
        for block in _blocks(file):
            content.update(block)
        key = answers.reader_key(command.version, self._dependency_digests, content.digest())
        if (output := self._client.look_up(key)) is None:
            if self._client.is_dry_run:
                raise CallError("--dry-run does not run a --reader")
            path = str(file.path) if command.placeholders else ""
            path = f"./{path}" if path.startswith("-") else path
            variables = {VARIABLES[it]: NAME_PARTS[it](path) for it in command.placeholders}
            with context.permit("reader", self._client.options.workers or os.cpu_count()):
                stdin = None if command.placeholders else _blocks(file)
                output = b"".join(command.run(stdin, variables, timeout=self._client.options.timeout))
            if output.strip():
                self._client.keep(key, output)
        try:
            return output.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise CallError(f"the output of --reader is not UTF-8, at byte {error.start}") from None


def name_of(file: File) -> str:
    """Return the name by which results refer to a document: its URL, or its path without any `./`."""
    return file.name if "://" in file.name else str(PurePosixPath(file.name))


def _blocks(file: File) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from iter(lambda: stream.read(1 << 20), b"")


def _content(file: File) -> bytes:
    return b"".join(_blocks(file))


def _suffix_by_content(head: bytes) -> str:
    """Recognise the formats that would otherwise pass for plain text."""
    if head.startswith(b"%PDF-"):
        return ".pdf"
    if head.startswith(rb"{\rtf"):
        return ".rtf"
    return ".mbox" if _MAIL_START.match(head) else ""
