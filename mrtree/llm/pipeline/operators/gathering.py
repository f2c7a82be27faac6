"""gather: each chunk of a document is shown among its neighbours. No model is called."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from mrtree.errors import CallError
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.steps import Row, Rows, Step
from mrtree.llm.templates import Lookup


def gather(op: config.Gather, scope: Scope) -> list[Step]:
    content, document, order = (
        scope.lookup(getattr(op, key), key) for key in ("content_key", "doc_id_key", "order_key")
    )
    headers = scope.lookup(op.doc_header_key, "doc_header_key") if op.doc_header_key else None
    sides = op.peripheral_chunks or config.Sides()
    others = {
        part.content_key: scope.lookup(part.content_key, "peripheral_chunks")
        for side in filter(None, [sides.previous, sides.next])
        for part in (side.head, side.middle, side.tail)
        if part and part.content_key and part.content_key != op.content_key
    }
    rendered = f"{op.content_key}_rendered"
    scope.fields.write([rendered])

    def context(title: str, side: config.Side | None, chunks: Sequence[dict[str, Any]]) -> list[str]:
        lines = []
        parts = _parts(side or config.Side(), len(chunks))
        for part, run in groupby(zip(parts, chunks, strict=True), key=lambda each: each[0]):
            if part is None:
                lines.append(
                    f"[... {sum(len(str(content(chunk))) for _, chunk in run)} characters skipped ...]"
                )
                continue
            shown = others.get(part.content_key or "", content)
            for _, chunk in run:
                lines += (
                    f"[Chunk {order(chunk)}{'' if shown is content else ' (Summary)'}]",
                    str(shown(chunk)),
                )
        return [f"--- {title} Context ---", *lines, f"--- End {title} Context ---"]

    def apply(group: Rows) -> Iterator[Row]:
        rows = sorted(group, key=lambda row: _position(order, row))
        chunks = [row.data for row in rows]
        outline: dict[int, str] = {}
        for at, row in enumerate(rows):
            section = _enter(outline, headers(row.data) or []) if headers else []
            lines = [*section, str(content(row.data))]
            if sides.previous or sides.next:
                main = [*section, op.main_chunk_start, lines[-1], op.main_chunk_end]
                earlier, later = (
                    context("Previous", sides.previous, chunks[:at]),
                    context("Next", sides.next, chunks[at + 1 :]),
                )
                lines = [*earlier, "", *main, "", *later]
            yield row._replace(data={**row.data, rendered: "\n".join(lines)})

    return [Step(op.name, apply, lambda row: document(row.data))]


def _position(order: Lookup, row: Row) -> Any:
    value = order(row.data)
    return (
        int(value) if isinstance(value, str) and value.isdecimal() else value
    )  # a CSV's "10" is after its "9"


def _parts(side: config.Side, count: int) -> Iterator[config.Middle | None]:
    """How each of a side's chunks is shown. None if it is skipped."""
    head, tail = (int(end.count) if end else 0 for end in (side.head, side.tail))
    return (
        side.head if at < head else side.tail if at >= count - tail else side.middle for at in range(count)
    )


def _enter(outline: dict[int, str], headers: Sequence[Any]) -> list[str]:
    """A line that names the sections in which a chunk begins, if any. `outline` moves past the chunk."""
    try:
        found = [(int(header["level"]), str(header["header"])) for header in headers]
    except (KeyError, TypeError, ValueError):
        raise CallError("doc_header_key must hold a list of {header, level}") from None
    opening = found[0][0] if found else math.inf
    path = " > ".join(
        f"{'#' * min(level, 6)} {outline[level]}" for level in sorted(outline) if level < opening
    )
    for level, header in found:
        for closed in [known for known in outline if known >= level]:
            del outline[closed]
        outline[level] = header
    return [f"_Current Section:_ {path}"] if path else []
