"""From the notes on all the documents to one report, with checked citations."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mrtree.llm.asking import Asker
from mrtree.llm.places import Place
from mrtree.llm.plans import Plan
from mrtree.llm.steps import Row, Rows
from mrtree.llm.summary import citations
from mrtree.llm.templates import Template
from mrtree.text import count

_CITING = """\
After each claim, cite its sources in square brackets, one to a pair, spelled exactly as they are below. \
Use Markdown, and at most {{ reduce_key.words }} words."""
_REPORT = f"""\
{{{{ reduce_key.task }}}} Work from the notes below, each headed by its source. {_CITING}
{{% for note in inputs %}}
[{{{{ note.source }}}}]
{{{{ note.text }}}}
{{% endfor %}}"""
_MERGE = f"""\
{{{{ reduce_key.task }}}} Each report below covers some of the documents. Combine them into one that covers \
all: keep what any of them found, join what repeats, and add up counts. {_CITING}
{{% for report in outputs %}}
<report>
{{{{ report }}}}
</report>
{{% endfor %}}"""

_MOST_NAMED = 20


def write_report(rows: Rows, question: str, asker: Asker) -> Row:
    firsts = [(row.data.source, row.data.scanned_pages) for row in rows if row.data.part == 0]
    sources = citations.Sources(source for source, _ in firsts)

    def checking(prompt: str) -> dict[str, Any]:
        given = sources.within(prompt)
        return {"check": given.check, "mend": given.rewritten}

    plan = Plan(
        replace(asker, question=replace(asker.question, label="report")),
        Template(_REPORT, Place(), ["inputs", "reduce_key"]),
        merge_prompt=Template(_MERGE, Place(), ["outputs", "reduce_key"]),
        adjust=checking,
    )
    task = "Write a report on what these documents say."
    if question:
        task = f"Question: {question}\n\nWrite a report that answers it from the documents."
    outcome = plan.reduce(rows, {"task": task, "words": min(1000, asker.window // 12)})
    depth = outcome.levels + 1
    text = sources.rewritten(outcome.answer, lambda source: f"[{citations.code_span(source)}]")
    notes = []
    if unknown := text.count(citations.UNKNOWN):
        notes.append(
            f"The model made {count(unknown, 'citation')} of no input, shown as {citations.UNKNOWN}."
        )
    if scans := [citations.code_span(source) for source, pages in firsts if pages]:
        named = ", ".join(scans[:_MOST_NAMED]) + (", …" if len(scans) > _MOST_NAMED else "")
        notes.append(f"Scanned pages were not read, in {count(len(scans), 'document')}: {named}.")
    cited = len(sources.cited(outcome.answer))
    notes.append(f"Depth {depth}. Covers {count(len(firsts), 'document')}, and cites {cited:,}.")
    return Row(f"{text}\n\n---\n\n" + "\n\n".join(notes) + "\n", "report", outcome.origin, depth)
