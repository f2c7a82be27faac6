"""One Markdown report on any number of documents, with citations. `question` says what it should answer."""

from mrtree.llm import extras
from mrtree.options import Options
from mrtree.plan.stage import Plan


def job(options: Options, question: str = "") -> Plan:
    extras.need("llm", "summarize")
    from mrtree.llm import summary

    return summary.program(question.strip(), options)
