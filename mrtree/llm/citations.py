"""Checks the citations in a summary. A citation is `[path]`, for a document that the summary covers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from os.path import splitext
from urllib.parse import quote, unquote

from mrtree.llm.schema import Mismatch
from mrtree.text import printable

UNKNOWN = "[unknown source]"

_BRACKETS = re.compile(r"\[([^\[\]\n]+)\](\([^()\n]*\))?")
_DOCUMENT_SUFFIXES = ".txt .md .pdf .doc .docx .html .htm .rtf .eml .mbox .xls .xlsx .csv .ppt .pptx"


def label(path: str) -> str:
    """Return a path as it is cited, with the characters that would end the citation escaped."""
    return re.sub(r"[\[\]`]|%(?=5B|5D|60|25)|^ | $", lambda match: quote(match[0]), printable(path))


def code_span(label: str) -> str:
    """Return a cited path as Markdown code, so that nothing in it is markup."""
    path = re.sub(r"%(5B|5D|60|25)|^%20|%20$", lambda match: unquote(match[0]), label)
    ticks = "`" * (max(map(len, re.findall("`+", path)), default=0) + 1)
    return f"{ticks}{path}{ticks}" if len(ticks) == 1 else f"{ticks} {path} {ticks}"


def quoted_brackets(note: str, document: str) -> tuple[str, ...]:
    """Return the bracketed texts that a note copied from its document, which are not citations."""
    return tuple(match[1] for match in _BRACKETS.finditer(note) if f"[{match[1]}]" in document)


class CitableSources:
    """The documents that a text may cite. `quoted` are bracketed texts that come from those documents."""

    def __init__(self, labels: Iterable[str], quoted: Iterable[str] = ()) -> None:
        self._labels = set(labels)
        self._quoted = frozenset(quoted)
        self._suffixes = {splitext(it)[1].lower() for it in self._labels}.union(_DOCUMENT_SUFFIXES.split())
        self._by_name: dict[str, list[str]] = {}
        for each in self._labels:
            self._by_name.setdefault(each.rpartition("/")[2], []).append(each)

    def within(self, prompt: str) -> CitableSources:
        """Return those that a prompt cites, which are all that its answer may cite."""
        return CitableSources(self.cited(prompt), self._quoted)

    def cited(self, text: str) -> list[str]:
        """Return the sources that a text cites, each once."""
        found = (source for match in _BRACKETS.finditer(text) for _, source in self._names(match))
        return list(dict.fromkeys(source for source in found if source and source != UNKNOWN))

    def check(self, text: str) -> None:
        """Raise `Mismatch` if the text cites a file that is not a source."""
        for match in _BRACKETS.finditer(text):
            for written, source in self._names(match):
                if source == UNKNOWN:
                    raise Mismatch(
                        f"[{written}] is not one of the sources. Cite only those, spelled as they are given"
                    )

    def rewritten(self, text: str, form: Callable[[str], str] = "[{}]".format) -> str:
        """Return the text with each source cited by itself in `form`, and `UNKNOWN` for any other file."""

        def rewrite(match: re.Match[str]) -> str:
            names = list(self._names(match))
            if not any(source for _, source in names):
                return match[0]
            return " ".join(
                source if source == UNKNOWN else form(source) if source else f"({written})"
                for written, source in names
            )

        return _BRACKETS.sub(rewrite, text)

    def _names(self, brackets: re.Match[str]) -> Iterator[tuple[str, str | None]]:
        """Yield each name in a pair of brackets, with its source, `UNKNOWN`, or None for ordinary text."""
        inside = brackets[1]
        is_ordinary = inside in self._quoted or "://" in (brackets[2] or "")  # the text of a web link
        for name in [inside] if self._source(inside) else re.split(r"[,;]", inside):
            name = name.strip(" `")
            suffix = splitext(name)[1].lower()
            is_path = "/" in name and "://" not in name and re.fullmatch(r"\.[a-z]\w{0,4}", suffix)
            is_file = not is_ordinary and suffix and (suffix in self._suffixes or is_path)
            yield name, self._source(name) or (UNKNOWN if is_file else None)

    def _source(self, written: str) -> str | None:
        """Return the source with this path, or the only one whose path ends in it."""
        if (written := written.strip(" `")) in self._labels:
            return written
        same_name = self._by_name.get(written.rpartition("/")[2], ())
        shortened = [each for each in same_name if each.endswith(f"/{written}")]
        return shortened[0] if len(shortened) == 1 else None
