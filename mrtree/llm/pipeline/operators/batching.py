"""A map's `batch_prompt`: several rows are answered in one call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mrtree.errors import CallError
from mrtree.llm import schema, tokens
from mrtree.llm.asking import Asker
from mrtree.llm.batches import Entry, cut
from mrtree.llm.digests import digest
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.steps import Row, Rows, Step, everything


def drafting(op: config.Map, source: str, asker: Asker, scope: Scope) -> list[Step]:
    """Steps that leave each row's answer as its note. A row with none is asked alone."""
    if not op.max_batch_size:
        raise (scope.place / "batch_prompt").mistake("needs max_batch_size")
    if op.gleaning or op.retriever or (op.output and op.output.n > 1):
        raise (scope.place / "batch_prompt").mistake("cannot be used with gleaning, a retriever or output.n")
    template = scope.template(source, "batch_prompt", ["inputs"])
    wanted = schema.record({"results": {"type": "array", "items": asker.question.schema}})

    def number(rows: Rows) -> Iterator[Row]:
        entries = (Entry(row, tokens.count(str(row.data)), digest(row.data)) for row in rows)
        for at, batch in enumerate(cut(entries, asker.room_in(asker.window), op.max_batch_size, salt=0)):
            yield from (entry.value._replace(note=at) for entry in batch)

    def one_each(count: int, answer: dict[str, Any]) -> None:
        if len(answer["results"]) != count:
            raise schema.Mismatch(f"there must be {count} results, one for each input, in order")

    def accepted(answer: Any, row: Row) -> Any:
        with suppress(schema.Mismatch):
            asker.validate(answer, row.data)
            return answer
        return None

    def draft(group: Rows) -> list[Row]:
        rows = list(group)
        try:
            prompt = template.render(inputs=[row.data for row in rows])
            check = partial(one_each, len(rows))
            results = replace(asker, rules=()).ask(prompt, schema=wanted, check=check, items=len(rows))[
                "results"
            ]
        except CallError:
            return [row._replace(note=None) for row in rows]
        return [row._replace(note=accepted(answer, row)) for row, answer in zip(rows, results, strict=True)]

    return [
        Step(f"{op.name} (batching)", number, everything),
        Step(f"{op.name} (batches)", draft, lambda row: row.note, asks=True),
    ]
