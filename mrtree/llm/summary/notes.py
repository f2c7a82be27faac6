"""A model's notes on one document, which it reads in parts if it is long."""

from __future__ import annotations

from typing import NamedTuple

from mrtree.errors import CallError
from mrtree.llm import documents, tokens, trace
from mrtree.llm.asking import Asker
from mrtree.llm.client.refusals import TooLong
from mrtree.llm.plans.group import corrected
from mrtree.llm.steps import Row
from mrtree.llm.summary import citations
from mrtree.sources.file import File

_NOTES = """\
{task} Keep names, dates and figures. Use at most {words} words.

<document name="{name}"{part}>
{text}
</document>"""


_LONGEST_PART = 24_000  # tokens. Short notes on more than this would say too little of it
_SHORTEST_PART = 32


class _Note(NamedTuple):
    source: str
    text: str
    part: int = 0  # its number among the document's notes
    scanned_pages: int = 0


def take_notes(file: File, question: str, asker: Asker) -> list[Row]:
    document, path = documents.read(file), str(file.path)
    task = "Summarise this document."
    if question:
        task = f"Question: {question}\n\nNote all that this document says about it, or that it says nothing."

    def prompt(text: str, window: int, is_part: bool) -> str:
        part = ' part="one of several"' if is_part else ""
        return _NOTES.format(
            task=task, words=min(150, window // 20), name=file.path.name, part=part, text=text
        )

    def read(text: str, window: int, is_part: bool) -> list[str]:
        room = asker.room_in(window) - asker.overhead - tokens.count(prompt("", window, True))
        if room < _SHORTEST_PART:
            raise CallError(f"a window of {window:,} tokens has no room for the text")
        parts = [part for part in tokens.split(text, min(room, _LONGEST_PART)) if part.strip()]
        if len(parts) > 1:
            read_parts = asker.session.threads.map(lambda part: read(part, window, True), parts)
            return [note for notes in read_parts for note in notes]
        whole = prompt(parts[0], window, is_part)
        try:
            return [asker.ask(whole)]
        except TooLong as error:
            size = tokens.count(whole) + asker.overhead
            told = corrected(error, size)
            return read(
                text, told if told and told < min(size, window) else int(0.7 * min(size, window)), True
            )

    notes = read(document.text, asker.window, False)
    return [
        Row(
            _Note(citations.label(path), text, at, document.scanned_pages),
            path,
            trace.answered(f"notes, part {at + 1}" if len(notes) > 1 else "notes", text, [path]),
        )
        for at, text in enumerate(notes)
    ]
