"""code_map, code_filter and code_reduce: the pipeline's own Python."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import Any

from mrtree.errors import CallError
from mrtree.llm import trace
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.groups import Grouping, first
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.places import Place
from mrtree.llm.steps import Row, Rows, Step


def function_in(source: str, place: Place, name: str) -> Callable[..., Any]:
    """The function that `source` defines. The source is run once in each process."""
    file = f"<{place}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    namespace: dict[str, Any] = {}
    try:
        exec(compile(source, file, "exec"), namespace)
    except Exception as error:
        raise place.mistake(f"{type(error).__name__}: {error}") from None
    if not callable(function := namespace.get(name)):
        raise place.mistake(f"must define a function called {name}")
    return function  # type: ignore[no-any-return]


def code_map(op: config.CodeMap, scope: Scope) -> list[Step]:
    transform = _giving_a_dict(op, scope)

    def apply(row: Row) -> list[Row]:
        data = dict(row.data)
        data |= transform(data)
        return [row._replace(data={name: value for name, value in data.items() if name not in op.drop_keys})]

    return [*([first(op.name, op.limit)] if op.limit else []), Step(op.name, apply)]


def code_filter(op: config.Code, scope: Scope) -> list[Step]:
    keeps = function_in(op.code, scope.place / "code", "transform")
    step = Step(op.name, lambda row: [row] if keeps(row.data) else [])
    return [step, *([first(op.name, op.limit)] if op.limit else [])]


def code_reduce(op: config.CodeReduce, scope: Scope) -> list[Step]:
    grouping = Grouping(op.reduce_key, scope)
    transform = _giving_a_dict(op, scope)

    def apply(group: Rows) -> list[Row]:
        rows = list(group)
        name, known = grouping.name(rows[0]), grouping.fields(rows[0])
        known |= rows[0].data if op.pass_through else {}
        result = transform([row.data for row in rows])
        data = result | {field: value for field, value in known.items() if field not in result}
        data[f"_counts_prereduce_{op.name}"] = len(rows)
        origin = trace.keep(
            scope.session.remember, trace.answered(op.name, result, (row.origin for row in rows))
        )
        return [Row(data, name, origin, max(row.depth for row in rows))]

    return [*grouping.smallest(op.name, op.limit), Step(op.name, apply, grouping.key)]


def _giving_a_dict(op: config.Code, scope: Scope) -> Callable[[Any], dict[str, Any]]:
    function = function_in(op.code, scope.place / "code", "transform")
    scope.fields.unknown = True

    def transform(argument: Any) -> dict[str, Any]:
        if not isinstance(result := function(argument), dict):
            raise CallError(scope.place.says(f"transform must return a dict, not {type(result).__name__}"))
        return result

    return transform
