"""The operators that call no model: code_map, code_filter, code_reduce, split, gather and unnest.

Each is a function from its settings and an `OperatorScope` to the steps that carry it out.
"""

from __future__ import annotations

import linecache
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any
from uuid import UUID

from mrtree.errors import CallError
from mrtree.llm import tokens, trace
from mrtree.llm.hashing import content_hash
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.scope import Grouping, OperatorScope, first
from mrtree.llm.steps import Row, RowGroup, Step, one_group
from mrtree.llm.templates import ConfigLocation, FieldPath


def function_in(source: str, location: ConfigLocation, name: str) -> Callable[..., Any]:
    """Run the user's source code, and return the function of this name that it defines."""
    file = f"<{location}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    namespace: dict[str, Any] = {}
    try:
        exec(compile(source, file, "exec"), namespace)
    except Exception as error:
        raise location.error(f"{type(error).__name__}: {error}") from None
    if not callable(function := namespace.get(name)):
        raise location.error(f"must define a function called {name}")
    return function  # type: ignore[no-any-return]


def code_map(op: config.CodeMapConfig, scope: OperatorScope) -> list[Step]:
    """Add to each row the fields that the user's `transform` returns."""
    transform = _dict_transform(op, scope)

    def apply(row: Row) -> list[Row]:
        data = dict(row.data)
        data |= transform(data)
        return [row._replace(data={name: value for name, value in data.items() if name not in op.drop_keys})]

    return [*([first(op.name, op.limit)] if op.limit else []), Step(op.name, apply)]


def code_filter(op: config.CodeConfig, scope: OperatorScope) -> list[Step]:
    """Keep the rows for which the user's `transform` is true."""
    keeps = function_in(op.code, scope.location / "code", "transform")
    step = Step(op.name, lambda row: [row] if keeps(row.data) else [])
    return [step, *([first(op.name, op.limit)] if op.limit else [])]


def code_reduce(op: config.CodeReduceConfig, scope: OperatorScope) -> list[Step]:
    """Make one row of each group with the user's `transform`."""
    grouping = Grouping(op.reduce_key, scope)
    transform = _dict_transform(op, scope)

    def apply(group: RowGroup) -> list[Row]:
        rows = list(group)
        name, known = grouping.name(rows[0]), grouping.fields(rows[0])
        known |= rows[0].data if op.pass_through else {}
        result = transform([row.data for row in rows])
        data = result | {field: value for field, value in known.items() if field not in result}
        data[f"_counts_prereduce_{op.name}"] = len(rows)
        origin = trace.store(scope.client.keep, trace.answered(op.name, result, (row.origin for row in rows)))
        return [Row(data, name, origin, max(row.depth for row in rows))]

    return [*grouping.smallest(op.name, op.limit), Step(op.name, apply, grouping.key)]


def _dict_transform(op: config.CodeConfig, scope: OperatorScope) -> Callable[[Any], dict[str, Any]]:
    function = function_in(op.code, scope.location / "code", "transform")
    scope.fields.unknown = True

    def transform(argument: Any) -> dict[str, Any]:
        if not isinstance(result := function(argument), dict):
            raise CallError(
                scope.location.message(f"transform must return a dict, not {type(result).__name__}")
            )
        return result

    return transform


def split(op: config.SplitConfig, scope: OperatorScope) -> list[Step]:
    """Cut each row's text into chunks, with a row for each."""
    lookup, sizes, location = (
        scope.lookup(op.split_key, "split_key"),
        op.method_kwargs,
        scope.location / "method_kwargs",
    )
    needed, *allowed = (
        ["num_tokens", "model"] if op.method == "token_count" else ["delimiter", "num_splits_to_group"]
    )
    if getattr(sizes, needed) is None:
        raise location.error(f"{needed} is missing")
    if others := sorted(sizes.model_fields_set - {needed, *allowed}):
        raise (location / others[0]).error(f"is not for the method {op.method}")
    if sizes.model:
        scope.notice(
            (location / "model").message("not used, since tokens are estimated alike for all models")
        )
    names = f"{op.split_key}_chunk", f"{op.name}_id", f"{op.name}_chunk_num"
    scope.fields.write(names)

    def identify(rows: RowGroup) -> Iterator[Row]:
        """Give each row an id from its content, not its position, so that a new row changes no other's."""
        seen: Counter[bytes] = Counter()
        for row in rows:
            seen[content := content_hash(row.data)] += 1
            yield row._replace(note=str(UUID(bytes=content_hash(content, seen[content])[:16])))

    def chunks(text: str) -> list[str]:
        if sizes.num_tokens:
            return list(tokens.split(text, sizes.num_tokens))
        sections, most = (
            [section for section in text.split(sizes.delimiter) if section.strip()],
            sizes.num_splits_to_group or 1,
        )
        return [
            str(sizes.delimiter).join(sections[at : at + most]).strip()
            for at in range(0, len(sections), most)
        ]

    def apply(row: Row) -> Iterator[Row]:
        if not isinstance(text := lookup(row.data), str):
            raise CallError(
                lookup.location.message(f"{op.split_key} holds a {type(text).__name__}, not a text")
            )
        for number, chunk in enumerate(chunks(text) or [""], 1):  # an empty document must not vanish
            more = dict(zip(names, (chunk, row.note, number), strict=True))
            yield row._replace(data=row.data | more, name=f"{row.name} (chunk {number})", note=None)

    return [Step(f"{op.name} (ids)", identify, one_group), Step(op.name, apply)]


def gather(op: config.GatherConfig, scope: OperatorScope) -> list[Step]:
    """Add to each chunk of a document a text that shows it among its neighbours."""
    content, document, order = (
        scope.lookup(getattr(op, key), key) for key in ("content_key", "doc_id_key", "order_key")
    )
    headers = scope.lookup(op.doc_header_key, "doc_header_key") if op.doc_header_key else None
    sides = op.peripheral_chunks or config.SidesConfig()
    others = {
        part.content_key: scope.lookup(part.content_key, "peripheral_chunks")
        for side in filter(None, [sides.previous, sides.next])
        for part in (side.head, side.middle, side.tail)
        if part and part.content_key and part.content_key != op.content_key
    }
    rendered = f"{op.content_key}_rendered"
    scope.fields.write([rendered])

    def context(title: str, side: config.SideConfig | None, chunks: Sequence[dict[str, Any]]) -> list[str]:
        lines = []
        parts = _parts(side or config.SideConfig(), len(chunks))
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

    def apply(group: RowGroup) -> Iterator[Row]:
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


def _position(order: FieldPath, row: Row) -> Any:
    value = order(row.data)
    return (
        int(value) if isinstance(value, str) and value.isdecimal() else value
    )  # a CSV's "10" is after its "9"


def _parts(side: config.SideConfig, count: int) -> Iterator[config.MiddleConfig | None]:
    """Yield how each of a side's chunks is shown, or None if it is skipped."""
    head, tail = (int(end.count) if end else 0 for end in (side.head, side.tail))
    return (
        side.head if at < head else side.tail if at >= count - tail else side.middle for at in range(count)
    )


def _enter(outline: dict[int, str], headers: Sequence[Any]) -> list[str]:
    """Return a line that names the sections in which a chunk begins, if any, and move `outline` past it."""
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


_NESTED = (list, tuple, dict)


def unnest(op: config.UnnestConfig, scope: OperatorScope) -> list[Step]:
    """Turn a list field into one row for each element, or a mapping into fields."""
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
                lookup.location.message(f"{key} holds a {type(value).__name__}, not a list or a mapping")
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
