"""The citations in a summary: `[path]`, where the path is that of a document below it."""

import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote, unquote

from mrtree.llm.schema import Mismatch
from mrtree.text import printable

UNKNOWN = "[unknown source]"

_BRACKETS = re.compile(r"\[([^\[\]\n]+)\](\([^()\n]*\))?")
_LIKE_A_FILE = re.compile(r"\.[A-Za-z]\w{0,4}$|^\S+/\S+/")


def label(path: str) -> str:
    """A path as it is cited: without the characters that would end the citation."""
    return re.sub(r"[\[\]`]|%(?=5B|5D|60|25)|^ | $", lambda match: quote(match[0]), printable(path))


class Sources:
    """The documents that one call may cite: those that its prompt cites."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = set(labels)
        self._by_name: dict[str, list[str]] = {}
        for each in self._labels:
            self._by_name.setdefault(each.rpartition("/")[2], []).append(each)

    def within(self, text: str) -> "Sources":
        return Sources(self.cited(text))

    def cited(self, text: str) -> list[str]:
        found = (source for match in _BRACKETS.finditer(text) for _, source in self._parts(match[1]))
        return list(dict.fromkeys(filter(None, found)))

    def check(self, text: str) -> None:
        parts = (part for match in _BRACKETS.finditer(text) for part in self._parts(match[1]))
        if unknown := [written for written, source in parts if not source and _LIKE_A_FILE.search(written)]:
            raise Mismatch(
                f"[{unknown[0]}] is not one of the sources. Cite only those, spelled as they are given"
            )

    def rewritten(self, text: str, form: Callable[[str], str] = "[{}]".format) -> str:
        """With each source cited by itself in `form`, and `UNKNOWN` for any other file."""

        def rewrite(match: re.Match[str]) -> str:
            parts = list(self._parts(match[1]))
            if not any(source or _LIKE_A_FILE.search(written) for written, source in parts):
                return match[0]
            return " ".join(
                form(source) if source else UNKNOWN if _LIKE_A_FILE.search(written) else f"({written})"
                for written, source in parts
            )

        return _BRACKETS.sub(rewrite, text)

    def _parts(self, inside: str) -> Iterator[tuple[str, str | None]]:
        """Each name between one pair of brackets, with the source that it stands for."""
        for written in [inside] if self._source(inside) else re.split(r"[,;]", inside):
            yield written.strip(" `"), self._source(written)

    def _source(self, written: str) -> str | None:
        if (written := written.strip(" `")) in self._labels:
            return written
        same_name = self._by_name.get(written.rpartition("/")[2], ())
        shortened = [each for each in same_name if each.endswith(f"/{written}")]
        return shortened[0] if len(shortened) == 1 else None


def code_span(label: str) -> str:
    """A cited path in Markdown, where nothing in it is markup."""
    path = re.sub(r"%(5B|5D|60|25)|^%20|%20$", lambda match: unquote(match[0]), label)
    ticks = "`" * (max(map(len, re.findall("`+", path)), default=0) + 1)
    return f"{ticks}{path}{ticks}" if len(ticks) == 1 else f"{ticks} {path} {ticks}"
