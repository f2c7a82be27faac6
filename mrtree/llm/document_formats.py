"""Turns each format of document into text, by a library for that format and what it leaves out."""

from __future__ import annotations

import codecs
import io
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree.errors import CallError
from mrtree.text import count, printable, shorten

if TYPE_CHECKING:
    from email.message import EmailMessage
    from zipfile import ZipFile

_LARGEST_UNZIPPED = 1 << 29  # bytes of XML in one office file
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_MAIL_HEADERS = ("From", "To", "Cc", "Date", "Subject")
# As in browsers and mail programs, each of these charsets stands for the larger one that contains it.
_SUPERSETS = {
    **dict.fromkeys(("iso8859-1", "ascii"), "cp1252"),
    **dict.fromkeys(("gb2312", "gbk"), "gb18030"),
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "big5": "cp950",
}
_STAMP_LENGTH = 100  # characters. A page with no more text than a stamp over a picture is a scan
_PDFIUM = threading.Lock()  # the library is not thread-safe


class Document(NamedTuple):
    """The text of a document, and what it has besides that was not read."""

    text: str
    scanned_pages: int = 0  # of a PDF: those with a picture and next to no text
    attachments: int = 0  # of mail. The text has their names


# HTML


def html(content: bytes, as_text: Callable[[], str]) -> Document:
    """Read a page by its byte order mark, else by the charset that it declares, else by `as_text`."""
    from bs4.dammit import EncodingDetector

    data, charset = EncodingDetector.strip_byte_order_mark(content)
    if not charset and (charset := EncodingDetector.find_declared_encoding(data, is_html=True)):
        charset = "utf-8" if charset.startswith("utf-16") else charset  # or the tag could not have been read
    return Document(_markdown(_decode(data, charset) if charset else as_text()))


def _decode(data: bytes, declared: str | None) -> str:
    charset = declared or "utf-8"
    try:
        codec = _SUPERSETS.get(codecs.lookup(charset).name, charset)
        return data.decode(codec).replace("\r\n", "\n").replace("\r", "\n")
    except LookupError:
        raise CallError(f"it declares an unknown charset, {shorten(printable(charset), 40)}") from None
    except UnicodeError as error:
        cause = (
            f"not in the charset that it declares, {charset}"
            if declared
            else "not UTF-8, and no charset is given"
        )
        raise CallError(f"{cause}: {error}") from None


def _markdown(html: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser")
    _spell_out(page)
    plain: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False}
    try:
        return str(MarkdownConverter(strip=["img", "a"], heading_style="atx", **plain).convert_soup(page))
    except RecursionError:  # tags that are never closed nest without end. The text is kept, but no layout
        return page.get_text("\n", strip=True)


def _spell_out(page: Any) -> None:
    """Write into a page's text what Markdown has no form for: the values of a form, and exponents."""
    for tag in page.find_all(["input", "select", "sup"]):
        kind = str(tag.get("type", "text")).lower()
        if tag.name == "select":
            for option in tag.find_all("option"):
                option.insert(0, " [x] " if option.has_attr("selected") else " [ ] ")
        elif tag.name == "sup":
            if re.fullmatch(r"[-+\u2212]?\d+", tag.get_text()) and str(tag.previous_element)[-1:].isdigit():
                tag.replace_with(f"^{tag.get_text()}")
        elif kind in ("checkbox", "radio"):
            tag.replace_with("[x] " if tag.has_attr("checked") else "[ ] ")
        elif tag.get("value") and kind not in ("hidden", "password", "submit", "button", "reset", "image"):
            tag.replace_with(f" [{tag['value']}] ")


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
            scanned += _is_scan(page, text.strip(), pictures)
            pages.append("\n".join([text, *_pdf_annotations(pdf, page)]))
            page.close()
    # PDFium joins a word that is hyphenated at the end of a line, and marks the place with one of these.
    return Document(re.sub("[\0\x02\ufffe]", "", "\n\n".join(pages).replace("\r\n", "\n")), scanned)


def _is_scan(page: Any, text: str, pictures: Iterable[Any]) -> bool:
    """Return whether a page has a picture and no text, or only a stamp on a picture that fills it."""
    if len(text) > _STAMP_LENGTH:
        return False
    width, height = page.get_size()
    areas = (
        (right - left) * (top - bottom) for left, bottom, right, top in (it.get_bounds() for it in pictures)
    )
    return any(not text or area > 0.8 * width * height for area in areas)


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
        data = _simplified(archive)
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


def _simplified(archive: ZipFile) -> bytes:
    """Return a DOCX with its fields, moved text and equations as plain text, or mammoth would drop them."""
    from zipfile import ZipFile

    with ZipFile(copy := io.BytesIO(), "w") as simplified:
        for name in dict.fromkeys(archive.namelist()):
            data = b"" if "/media/" in name else archive.read(name)
            if re.fullmatch(r"word/(document\d*|(foot|end)notes)\.xml", name):
                if b"<w:altChunk" in data:
                    raise CallError("it embeds another document, which is not read; save it again in Word")
                data = re.sub(rb"</?w:(fldSimple|moveTo)(\s[^>]*)?>", b"", data)
                data = re.sub(rb"(?s)<m:(oMathPara|oMath)[ >].*?</m:\1>", _equation, data)
            simplified.writestr(name, data)
    return copy.getvalue()


def _equation(match: re.Match[bytes]) -> bytes:
    symbols = b" ".join(re.findall(rb"<m:t(?:\s[^>]*)?>([^<]*)", match[0]))
    return b'<w:r><w:t xml:space="preserve"> [Equation, without its layout: %b] </w:t></w:r>' % symbols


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

    extras = list(_sheet_extras(data)) if data.startswith(b"PK") else []
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    tables = ((name, _table(workbook.get_sheet_by_name(name).to_python())) for name in workbook.sheet_names)
    return Document("\n\n".join([*(f"# Sheet {name}\n{table}" for name, table in tables if table), *extras]))


def _sheet_extras(data: bytes) -> Iterator[str]:
    """Yield a line for each comment of an XLSX, and for each formula that was saved without its value."""
    from html import unescape
    from xml.etree import ElementTree

    with _office_zip(data) as archive:
        for name in sorted(archive.namelist()):
            if re.fullmatch(r"xl/comments[\w/]*\.xml", name):
                for comment in ElementTree.fromstring(archive.read(name)).findall(".//{*}comment"):
                    yield f"Comment on {comment.get('ref')}: {''.join(comment.itertext())}"
            elif match := re.fullmatch(r"xl/worksheets/(\w+)\.xml", name):
                unsaved = rb'<c r="(\w+)"[^>]*><f[^>]*>([^<]+)</f>(?:<v ?/>|<v></v>)?</c>'
                for cell, formula in re.findall(unsaved, archive.read(name)):
                    place = f"{match[1]} {cell.decode()}"
                    yield f"Formula with no saved value, in {place}: ={unescape(formula.decode())}"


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
    braces = re.sub(rb"(?s)\\.", b"", data)
    if braces.count(b"{") > braces.count(b"}") and rb"\bin" not in data:
        raise ValueError("it is cut off")
    # A byte above 127 means the same as its escape, which the library decodes by the file's code page.
    escaped = re.sub(rb"[\x80-\xff]", lambda byte: rb"\'%02x" % byte[0][0], data).decode()
    # The library skips headers, footers, footnotes and comments. Without their keyword they are plain groups.
    escaped = re.sub(
        r"(?<!\\)\{(\\\*)?\\((head|foot)er[lrf]?|footnote|annotation)(?![a-z])", r"{\\par ", escaped
    )
    escaped = re.sub(r"(?<!\\)\{(\\\*)?\\(shp|shpinst|shptxt)(?![a-z])", "{ ", escaped)  # and text boxes
    text = rtf_to_text(escaped)  # type: ignore[no-untyped-call]
    return Document(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))  # joins \u pairs


# Mail


def _mail(data: bytes) -> Document:
    """Read one message, or all those of an mbox, which starts each with a "From " line."""
    import email
    import email.policy

    data = data.removeprefix(codecs.BOM_UTF8)
    separator = rb"(?:\A|(?<=\n))From \S.* (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? .*\d\d:\d\d.*\n"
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
    import base64
    import email

    kind = part.get_content_type()
    if kind == "message/rfc822":
        inner = part.get_content()
        if str(part.get("Content-Transfer-Encoding")).lower() == "base64":  # the parser does not undo it here
            inner = email.message_from_bytes(base64.b64decode(inner.get_payload()), policy=part.policy)
        yield f"Attached message:\n{_message_text(inner, attachments)}"
    elif kind in ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"):
        raise CallError("the message is encrypted, or signed in a form that hides its text")
    elif part.get_content_maintype() == "multipart":
        if not (parts := list(part.iter_parts())):
            raise CallError("the message's parts cannot be found: its MIME boundary is missing")
        if kind == "multipart/alternative":  # the plain one is often a stub, so the richest is read
            readable = [it for it in parts if re.match("text/(plain|html)|multipart/", it.get_content_type())]
            richest = next((it for it in reversed(readable) if any(_part_texts(it, []))), None)
            parts = [it for it in parts if it not in readable or it is richest]
        for inner in parts:
            yield from _part_texts(inner, attachments)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        charset = part.get_content_charset()
        text = _decode(part.get_payload(decode=True), None if charset == "us-ascii" else charset)
        yield (_markdown(text) if kind == "text/html" else text).strip()
    else:
        attachments.append(part.get_filename() or "(no name)")
        size = count(len(part.get_payload(decode=True) or b""), "byte")
        yield f"Attachment, not included here: {attachments[-1]} ({kind}, {size})"


FORMATS: dict[str, tuple[str, Callable[[bytes], Document]]] = {
    ".pdf": ("a PDF", _pdf),
    ".rtf": ("RTF", _rtf),
    **dict.fromkeys((".docx", ".docm"), ("a DOCX", _docx)),
    **dict.fromkeys((".pptx", ".pptm"), ("a PPTX", _slides)),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), ("a spreadsheet", _spreadsheet)),
    **dict.fromkeys((".eml", ".mbox", ".mht", ".mhtml"), ("mail", _mail)),
}
