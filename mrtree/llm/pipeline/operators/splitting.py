"""split: a row's text becomes chunks, a row each. No model is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from uuid import UUID

from mrtree.errors import CallError
from mrtree.llm import tokens
from mrtree.llm.digests import digest
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.steps import Row, Rows, Step, everything


def split(op: config.Split, scope: Scope) -> list[Step]:
    lookup, sizes, place = (
        scope.lookup(op.split_key, "split_key"),
        op.method_kwargs,
        scope.place / "method_kwargs",
    )
    needed, *allowed = (
        ["num_tokens", "model"] if op.method == "token_count" else ["delimiter", "num_splits_to_group"]
    )
    if getattr(sizes, needed) is None:
        raise place.mistake(f"{needed} is missing")
    if others := sorted(sizes.model_fields_set - {needed, *allowed}):
        raise (place / others[0]).mistake(f"is not for the method {op.method}")
    if sizes.model:
        scope.notice((place / "model").says("not used, since tokens are estimated alike for all models"))
    names = f"{op.split_key}_chunk", f"{op.name}_id", f"{op.name}_chunk_num"
    scope.fields.write(names)

    def identify(rows: Rows) -> Iterator[Row]:
        """An id comes from the row's content, not its place, so that a new row changes no other's."""
        seen: Counter[bytes] = Counter()
        for row in rows:
            seen[content := digest(row.data)] += 1
            yield row._replace(note=str(UUID(bytes=digest(content, seen[content])[:16])))

    def chunks(text: str) -> list[str]:
        if sizes.num_tokens:
            return list(tokens.split(text, sizes.num_tokens))
        pieces, most = (
            [piece for piece in text.split(sizes.delimiter) if piece.strip()],
            sizes.num_splits_to_group or 1,
        )
        return [
            str(sizes.delimiter).join(pieces[at : at + most]).strip() for at in range(0, len(pieces), most)
        ]

    def apply(row: Row) -> Iterator[Row]:
        if not isinstance(text := lookup(row.data), str):
            raise CallError(lookup.place.says(f"{op.split_key} holds a {type(text).__name__}, not a text"))
        for number, chunk in enumerate(chunks(text) or [""], 1):  # an empty document must not vanish
            more = dict(zip(names, (chunk, row.note, number), strict=True))
            yield row._replace(data=row.data | more, name=f"{row.name} (chunk {number})", note=None)

    return [Step(f"{op.name} (ids)", identify, everything), Step(op.name, apply)]
