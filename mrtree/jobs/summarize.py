"""Write a Markdown report on documents, with citations. `question` says what it should answer."""

from typing import Literal

from mrtree.llm import extras
from mrtree.options import Options
from mrtree.plan.stage import Plan


def job(
    options: Options,
    question: str = "",
    by: Literal["all", "file", "folder"] = "all",
    words: int | None = None,
    notes_model: str | None = None,
) -> Plan:
    extras.need("llm", "summarize")
    from mrtree.llm import summary

    return summary.plan(summary.SummarySettings(question.strip(), by, words, notes_model), options)
