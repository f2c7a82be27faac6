"""Extract typed fields from each document, as one record. `fields` or `schema` says which."""

from mrtree.llm import extras
from mrtree.options import Options
from mrtree.plan.stage import Plan


def job(options: Options, fields: str | None = None, schema: str | None = None, quotes: bool = False) -> Plan:
    extras.need("llm", "extract")
    from mrtree.llm import extraction

    return extraction.plan(fields, schema, quotes, options)
