"""The text of a document: plain text and Markdown as they are, and PDF, DOCX and HTML by their libraries."""

import io
import threading
from typing import NamedTuple

from mrtree.errors import CallError
from mrtree.sources.file import File

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_UNREAD = ".doc .xls .xlsx .ppt .pptx .odt .ods .odp .epub .zip .png .jpg .jpeg .gif .tif .tiff .mp3 .mp4"
_PDFIUM = threading.Lock()  # the library is not safe on several threads


class Document(NamedTuple):
    text: str
    scanned_pages: int = 0  # of a PDF: those with a picture and no text


def read(file: File, suffix: str | None = None) -> Document:
    """Raises `CallError` if there is no text, since an empty answer would pass for a reading."""
    suffixes = [part.lower() for part in file.path.suffixes if part.lower() not in _COMPRESSED]
    match suffix or (suffixes[-1] if suffixes else ""):
        case ".pdf":
            document = _pdf(_content(file))
        case ".docx":
            document = Document(_markdown(_docx_as_html(_content(file))))
        case ".html" | ".htm" | ".xhtml":
            document = Document(_markdown(file.text))
        case other if other in _UNREAD.split():
            raise CallError(f"{other} is not read, only text, Markdown, PDF, DOCX and HTML; see --exclude")
        case _:
            document = Document(file.text)
    if not document.text.strip():
        raise CallError(
            "no text: it is a scan, which needs OCR first" if document.scanned_pages else "no text"
        )
    if "\0" in document.text:
        raise CallError("not text: it has NUL bytes. If it is UTF-16, pass --encoding")
    return document


def _content(file: File) -> bytes:
    with file.open("rb") as stream:
        return stream.read()


def _pdf(data: bytes) -> Document:
    import pypdfium2

    pages, scanned = [], 0
    with _PDFIUM:
        try:
            with pypdfium2.PdfDocument(data) as pdf:
                for page in pdf:
                    pages.append(page.get_textpage().get_text_bounded())
                    pictures = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
                    scanned += not pages[-1].strip() and any(True for _ in pictures)
                    page.close()
        except pypdfium2.PdfiumError as error:
            raise CallError(f"not a PDF that can be read: {error}") from None
    return Document("\n\n".join(pages).replace("\r\n", "\n").replace("\0", ""), scanned)


def _docx_as_html(data: bytes) -> str:
    import mammoth

    try:
        return str(mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda image: []).value)
    except Exception as error:  # the zip's, the XML parser's, or mammoth's own
        raise CallError(f"not a DOCX that can be read: {error}") from None


def _markdown(html: str) -> str:
    from markdownify import markdownify

    plain = {"escape_asterisks": False, "escape_underscores": False}
    return markdownify(html, strip=["img", "a"], heading_style="atx", **plain)  # type: ignore[arg-type]
