"""Reads the text of a document, by a library for its format or by a --reader command.

A document that cannot be read fails with the cause. It is never sent to a model as raw bytes or markup,
and never as an empty text, since the answer would pass for a reading.
"""

from __future__ import annotations

import codecs
import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_128

from mrtree.deps import answers
from mrtree.errors import CallError
from mrtree.sources.file import File
from mrtree.sources.names import NAME_PARTS
from mrtree.text import count, printable, shorten
from mrtree.worker import context

if TYPE_CHECKING:
    from email.message import EmailMessage
    from zipfile import ZipFile

    from mrtree.llm.client import ModelClient
    from mrtree.plan.stage import Dependency
    from mrtree.shell.command import Command

REVISION = 2  # raised when the text of some document changes

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_UNREAD = (
    ".doc .ppt .msg .odt .odp .epub .pages .ps .eps .zip .png .jpg .jpeg .gif .tif .tiff .webp .heic "
    ".mp3 .mp4 .wav .m4a"
)
_LARGEST_UNZIPPED = 1 << 29  # bytes of XML in one office file
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_MAIL_HEADERS = ("From", "To", "Cc", "Date", "Subject")
# A file with no telling suffix, as in a maildir, is mail if it starts with headers that include a MIME one.
_MAIL_START = re.compile(
    rb"(From .*\n)?([\w-]+:.*\n([ \t].*\n)*)+?(?i:mime-version|content-transfer-encoding):"
)
_PDFIUM = threading.Lock()  # the library is not thread-safe


class Document(NamedTuple):
    """The text of a document, and what it has besides that was not read."""

    text: str
    scanned_pages: int = 0  # of a PDF: those with a picture and no text
    attachments: int = 0  # of mail. The text has their names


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
            return Document(_markdown(_html_text(file)))
        kind, read = _FORMATS.get(suffix, ("", None))
        if not read:
            with file.open("rb") as stream:
                kind, read = _FORMATS.get(_suffix_by_content(stream.read(1 << 16)), ("", None))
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
                output = b"".join(command.run(None if command.placeholders else _blocks(file), variables))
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


# HTML


def _html_text(file: File) -> str:
    """Decode a page by its byte order mark, else by the charset that it declares, else as any text."""
    from bs4.dammit import EncodingDetector

    data, charset = EncodingDetector.strip_byte_order_mark(_content(file))
    if not charset and (charset := EncodingDetector.find_declared_encoding(data, is_html=True)):
        charset = "utf-8" if charset.startswith("utf-16") else charset  # or the tag could not have been read
    return _decode(data, charset) if charset else file.text


def _decode(data: bytes, charset: str) -> str:
    try:
        # As in browsers and mail programs, these two names stand for Windows-1252.
        codec = "cp1252" if codecs.lookup(charset).name in ("iso8859-1", "ascii") else charset
        return data.decode(codec).replace("\r\n", "\n").replace("\r", "\n")
    except LookupError:
        raise CallError(f"it declares an unknown charset, {shorten(printable(charset), 40)}") from None
    except UnicodeError as error:
        raise CallError(f"not in the charset that it declares, {charset}: {error}") from None


def _markdown(html: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser")
    plain: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False}
    try:
        return str(MarkdownConverter(strip=["img", "a"], heading_style="atx", **plain).convert_soup(page))
    except RecursionError:  # tags that are never closed nest without end. The text is kept, but no layout
        return page.get_text("\n", strip=True)


# PDF


def _pdf(data: bytes) -> Document:
    import pypdfium2

    pages, scanned = [], 0
    with _PDFIUM, pypdfium2.PdfDocument(data) as pdf:
        if pdf.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            raise CallError("it is an XFA form, whose content is not read; see --reader")
        pdf.init_forms()
        for page in pdf:
            text = page.get_textpage().get_text_bounded()
            pictures = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
            scanned += not text.strip() and any(True for _ in pictures)
            pages.append("\n".join([text, *_pdf_annotations(pdf, page)]))
            page.close()
    # PDFium joins a word that is hyphenated at the end of a line, and marks the place with one of these.
    return Document(re.sub("[\0\x02\ufffe]", "", "\n\n".join(pages).replace("\r\n", "\n")), scanned)


def _pdf_annotations(pdf: Any, page: Any) -> Iterator[str]:
    """Yield a line for each filled-in form field and each comment of a page."""
    import ctypes

    from pypdfium2 import raw

    def string(getter: Callable[..., int], *arguments: Any) -> str:
        buffer = ctypes.create_string_buffer(size := getter(*arguments, None, 0))
        getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
        return buffer.raw[:-2].decode("utf-16-le", "replace").strip()

    fields: dict[str, None] = {}  # each button of a radio group repeats the group's value
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET:
            if form := pdf.formenv:
                label = string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
                label = label or string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
                value = string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
            else:
                label, value = (string(raw.FPDFAnnot_GetStringValue, annotation, it) for it in (b"T", b"V"))
            if value:
                fields[f"Form field {label}: {value}"] = None
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP) and (
            comment := string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        ):
            fields[f"Comment: {comment}"] = None
        raw.FPDFPage_CloseAnnot(annotation)
    yield from fields


# Office files


def _office_zip(data: bytes) -> ZipFile:
    from zipfile import ZipFile

    archive = ZipFile(io.BytesIO(data))
    if sum(it.file_size for it in archive.infolist() if "/media/" not in it.filename) > _LARGEST_UNZIPPED:
        raise CallError(f"it unzips to more than {_LARGEST_UNZIPPED >> 20} MB")
    return archive


def _docx(data: bytes) -> Document:
    """Read the body with mammoth, and add the page headers, footers and comments, which it leaves out."""
    from xml.etree import ElementTree

    import mammoth

    extras: dict[str, None] = {}  # a header is often the same in several sections
    with _office_zip(data) as archive:
        for name in sorted(archive.namelist()):
            if match := re.fullmatch(r"word/(header|footer|comments)\d*\.xml", name):
                root = ElementTree.fromstring(archive.read(name))
                for part in root if match[1] == "comments" else [root]:
                    paragraphs = ("".join(map(_word_text, it.iter())) for it in part.iter(f"{_WORD}p"))
                    label = f"Page {match[1]}"
                    if match[1] == "comments":
                        label = f"Comment by {part.get(f'{_WORD}author') or 'a reader'}"
                    if text := "\n".join(paragraphs).strip():
                        extras[f"{label}: {text}"] = None
    html = mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda image: []).value
    return Document("\n\n".join([_markdown(html), *extras]))


def _word_text(element: Any) -> str:
    if element.tag == f"{_WORD}t":
        return str(element.text or "")
    return " " * (element.tag in (f"{_WORD}tab", f"{_WORD}br"))


def _slides(data: bytes) -> Document:
    import pptx

    _office_zip(data).close()
    slides = []
    for number, slide in enumerate(pptx.Presentation(io.BytesIO(data)).slides, 1):
        lines = list(_shape_texts(slide.shapes))
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes is not None and notes.text.strip():
            lines.append(f"Speaker notes: {notes.text}")
        if any(map(str.strip, lines)):
            slides.append("\n".join([f"# Slide {number}", *lines]).replace("\v", "\n"))
    return Document("\n\n".join(slides))


def _shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield _table([cell.text for cell in row.cells] for row in shape.table.rows)
        elif getattr(shape, "has_chart", False):
            for plot in shape.chart.plots:
                yield _table([["Chart", *plot.categories], *([it.name, *it.values] for it in plot.series)])


def _spreadsheet(data: bytes) -> Document:
    from python_calamine import CalamineWorkbook

    if data.startswith(b"PK"):
        _office_zip(data).close()
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    tables = ((name, _table(workbook.get_sheet_by_name(name).to_python())) for name in workbook.sheet_names)
    return Document("\n\n".join(f"# Sheet {name}\n{table}" for name, table in tables if table))


def _table(rows: Iterable[Iterable[Any]]) -> str:
    """Return rows as CSV, without the empty ones. A whole number is written 7, not 7.0."""
    import csv

    text = io.StringIO()
    cells = ([int(it) if isinstance(it, float) and it.is_integer() else it for it in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(row for row in cells if any(it != "" for it in row))
    return text.getvalue().rstrip("\n")


def _rtf(data: bytes) -> Document:
    from striprtf.striprtf import rtf_to_text

    if not data.lstrip().startswith(rb"{\rtf"):
        raise ValueError(r"it does not start with {\rtf")
    # A byte above 127 means the same as its escape, which the library decodes by the file's code page.
    escaped = re.sub(rb"[\x80-\xff]", lambda byte: rb"\'%02x" % byte[0][0], data).decode()
    # The library skips headers, footers, footnotes and comments. Without their keyword they are plain groups.
    escaped = re.sub(
        r"(?<!\\)\{(\\\*)?\\((head|foot)er[lrf]?|footnote|annotation)(?![a-z])", r"{\\par ", escaped
    )
    text = rtf_to_text(escaped)  # type: ignore[no-untyped-call]
    return Document(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))  # joins \u pairs


# Mail


def _mail(data: bytes) -> Document:
    """Read one message, or all those of an mbox, which starts each with a "From " line."""
    import email
    import email.policy

    data = data.removeprefix(codecs.BOM_UTF8)
    separator = rb"(?:\A|(?<=\n))From \S.*\d\d:\d\d.*\n"
    messages = re.split(separator, data)[1:] if re.match(separator, data) else [data]
    texts, attachments = [], list[str]()
    for number, raw in enumerate(messages, 1):
        raw = re.sub(rb"(?m)^>(>*From )", rb"\1", raw) if raw is not data else raw
        try:
            texts.append(
                _message_text(email.message_from_bytes(raw, policy=email.policy.default), attachments)
            )
        except CallError as error:
            raise CallError(f"message {number}: {error}" if len(messages) > 1 else str(error)) from None
    return Document("\n\n---\n\n".join(texts), attachments=len(attachments))


def _message_text(message: EmailMessage, attachments: list[str]) -> str:
    headers = [f"{name}: {value}" for name in _MAIL_HEADERS for value in message.get_all(name, ())]
    return "\n".join([*headers, "", "\n\n".join(_part_texts(message, attachments))]).strip()


def _part_texts(part: Any, attachments: list[str]) -> Iterator[str]:
    """Yield the text of each part of a message, and add the names of those that are not read."""
    kind = part.get_content_type()
    if kind == "message/rfc822":
        yield f"Attached message:\n{_message_text(part.get_content(), attachments)}"
    elif kind in ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"):
        raise CallError("the message is encrypted, or signed in a form that hides its text")
    elif part.get_content_maintype() == "multipart":
        if not (parts := list(part.iter_parts())):
            raise CallError("the message's parts cannot be found: its MIME boundary is missing")
        if kind == "multipart/alternative":  # the plain one is often a stub, so the richest is read
            readable = [it for it in parts if re.match("text/(plain|html)|multipart/", it.get_content_type())]
            parts = [it for it in parts if it not in readable[:-1]]
        for inner in parts:
            yield from _part_texts(inner, attachments)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        charset = part.get_content_charset()
        text = _decode(part.get_payload(decode=True), "utf-8" if charset in (None, "us-ascii") else charset)
        yield (_markdown(text) if kind == "text/html" else text).strip()
    else:
        attachments.append(part.get_filename() or "(no name)")
        size = count(len(part.get_payload(decode=True) or b""), "byte")
        yield f"Attachment, not included here: {attachments[-1]} ({kind}, {size})"


_FORMATS: dict[str, tuple[str, Callable[[bytes], Document]]] = {
    ".pdf": ("a PDF", _pdf),
    ".rtf": ("RTF", _rtf),
    **dict.fromkeys((".docx", ".docm"), ("a DOCX", _docx)),
    **dict.fromkeys((".pptx", ".pptm"), ("a PPTX", _slides)),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), ("a spreadsheet", _spreadsheet)),
    **dict.fromkeys((".eml", ".mbox", ".mht", ".mhtml"), ("mail", _mail)),
}
