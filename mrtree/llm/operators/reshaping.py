"""unnest, split and gather: rows change their shape, and no model is called."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any
from uuid import UUID

from mrtree.errors import CallError
from mrtree.llm import config, tokens
from mrtree.llm.digests import digest
from mrtree.llm.operators.scope import Scope
from mrtree.llm.steps import Row, Rows, Step, everything
from mrtree.llm.templates import Lookup

_NESTED = (list, tuple, dict)


def unnest(op: config.Unnest, scope: Scope) -> list[Step]:
    key, lookup = op.unnest_key, scope.lookup(op.unnest_key, "unnest_key")
    depth = (op.depth or math.inf) if op.recursive else 1

    def opened(value: Any, levels: float) -> Iterator[dict[str, Any]]:
        if not levels or not isinstance(value, _NESTED):
            yield {key: value}
        elif isinstance(value, dict):
            yield {key: value} | {name: value.get(name) for name in op.expand_fields or value}
        else:
            for element in value:
                yield from opened(element, levels - 1)

    def apply(row: Row) -> list[Row]:
        value = lookup(row.data)
        if value is not None and not isinstance(value, _NESTED):
            raise CallError(
                lookup.place.says(f"{key} holds a {type(value).__name__}, not a list or a mapping")
            )
        changes = list(opened(value, depth)) if value is not None else []
        return [row._replace(data=row.data | change) for change in changes or [{key: None}] * op.keep_empty]

    kind, levels = scope.fields.written.get(key), depth
    while kind and levels and kind["type"] == "array":
        kind, levels = kind["items"], levels - 1
    scope.fields.write({key: kind})
    if kind and levels and kind["type"] == "object":
        scope.fields.write(
            {name: kind["properties"].get(name) for name in op.expand_fields or kind["properties"]}
        )
    elif op.expand_fields:
        scope.fields.write(op.expand_fields)
    elif not kind:
        scope.fields.unknown = True
    return [Step(op.name, apply)]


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
