"""unnest: a list becomes rows, and a mapping fields. No model is called."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from mrtree.errors import CallError
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.steps import Row, Step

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
