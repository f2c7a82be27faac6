"""resolve: rows that stand for the same thing get the same values.

One step sees all the rows, compares their distinct values in pairs, and notes each row's cluster. The next
has a model write the values of each cluster.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, islice
from typing import Any

from mrtree.llm import schema, trace
from mrtree.llm.digests import digest
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.groups import Narrowed, shown_fields
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.pipeline.sampling import embedded_text
from mrtree.llm.plans import Plan
from mrtree.llm.steps import Row, Rows, Step, everything
from mrtree.llm.templates import Expression
from mrtree.llm.vectors import Vectors
from mrtree.text import shorten

_NEIGHBOURS = 10  # that a value is compared with, if nothing else limits the pairs

_Pair = tuple[int, int]


def resolve(op: config.Resolve, scope: Scope, only_differing: bool = False) -> list[Step]:
    """With `only_differing`, a cluster of equal values is left as it is, and another is read once a value."""
    clustering, identity = _clustering(op, scope)
    fields = scope.types(op.output)
    prompt = scope.template(op.resolution_prompt, "resolution_prompt", ["inputs"])
    shown = shown_fields(op.input, [prompt], scope)
    asker = scope.asker(
        op.model_copy(update={"model": op.resolution_model or op.model}), fields, op.output.mode
    )
    plan = Plan(asker, prompt, keeps_calls=op.enable_observability)
    before, observed = f"_kv_pairs_preresolve_{op.name}", f"_observability_{op.name}"
    scope.fields.write([*fields, before, observed])

    def apply(rows: Rows) -> Iterator[Row]:
        read = {identity(row): row for row in rows}.values() if only_differing else rows
        if len(read) == 1:
            yield from (row._replace(note=None) for row in rows)
            return
        outcome = plan.reduce(Narrowed(read, shown), {})
        seen = (
            {observed: {"prompts": [call.prompt for call in outcome.calls]}}
            if op.enable_observability
            else {}
        )
        for row in rows:
            old = {name: row.data[name] for name in fields if name in row.data}
            origin = trace.answered(op.name, outcome.answer, [row.origin])
            yield Row({**row.data, **outcome.answer, before: old, **seen}, row.name, origin, row.depth)

    return [
        Step(f"{op.name} (comparing)", clustering, everything, asks=True),
        Step(op.name, apply, lambda row: row.note, asks=True),
    ]


def synthesized(op: config.Reduce, scope: Scope) -> list[Step]:
    """A resolve on each key of a reduce whose wording a model chose, as it may word one thing in two ways."""
    steps = []
    for key in op.reduce_key:
        if scope.fields.written.get(key) != {"type": "string"}:
            continue
        first, second, each = (f"{{{{ {row}[{key!r}] }}}}" for row in ("input1", "input2", "row"))
        shared = ("model", "timeout", "max_retries_per_timeout", "litellm_completion_kwargs", "bypass_cache")
        settings = {name: getattr(op, name) for name in shared} | {
            "name": f"resolve_{key}_for_{op.name}",
            "type": "resolve",
            "blocking_keys": [key],
            "comparison_prompt": f"Do these mean the same {{{{ {key!r} }}}}?\n\n1. {first}\n2. {second}",
            "resolution_prompt": "These are wordings of one thing. Give the one to use for all.\n"
            f"{{% for row in inputs %}}\n- {each}{{% endfor %}}",
            "output": {"schema": {key: "str"}, "mode": op.output.mode},
        }
        steps += resolve(config.Resolve.read(settings, scope.place, []), scope, only_differing=True)
    return steps


def _clustering(
    op: config.Resolve, scope: Scope
) -> tuple[Callable[[Rows], Iterator[Row]], Callable[[Row], bytes]]:
    session, place = scope.session, scope.place
    prompt = scope.template(op.comparison_prompt, "comparison_prompt", ["input1", "input2"])
    comparing = op.model_copy(
        update={"model": op.comparison_model or op.model, "rules": [], "gleaning": None}
    )
    asker = scope.asker(comparing, {"is_match": schema.parse("bool")}, op.output.mode)
    scope.fields.need(op.blocking_keys, place / "blocking_keys")
    keys = op.blocking_keys or prompt.fields(guarded=True)
    conditions = [
        Expression(source, place / "blocking_conditions" / at, ("input1", "input2"))
        for at, source in enumerate(op.blocking_conditions)
    ]
    threshold = op.blocking_threshold
    models = session.embedders(op.embedding_model) if threshold is not None or not conditions else []

    def identity(row: Row) -> bytes:
        """Rows with the same values, whatever their case, match without a call."""
        return digest([str(row.data.get(key)).casefold() for key in keys or row.data])

    def candidates(rows: Sequence[Row]) -> Iterable[_Pair]:
        every = combinations(range(len(rows)), 2)
        if not conditions and threshold is None and len(rows) <= _NEIGHBOURS + 1:
            return every
        pairs = dict.fromkeys(
            (a, b)
            for a, b in (every if conditions else ())
            if any(condition(input1=rows[a].data, input2=rows[b].data) for condition in conditions)
        )
        if models:
            texts = [embedded_text(row.data, keys) for row in rows]
            vectors = session.embed(f"{op.name}, embeddings", models, texts, op.embedding_batch_size)[1]
            pairs |= dict.fromkeys(_similar(vectors, threshold))
        return pairs

    def matches(rows: Sequence[Row], pair: _Pair) -> bool:
        text = prompt.render(input1=rows[pair[0]].data, input2=rows[pair[1]].data)
        return bool(asker.ask(text, label=f"{op.name}, comparisons")["is_match"])

    def cluster(rows: Rows) -> Iterator[Row]:
        firsts: dict[bytes, Row] = {}
        for row in rows:
            firsts.setdefault(identity(row), row)
        distinct, leaders = list(firsts.values()), list(range(len(firsts)))
        pairs = islice(candidates(distinct), op.limit_comparisons)
        # In waves, so that a pair which earlier matches have joined costs nothing.
        apart = (pair for pair in pairs if _leader(leaders, pair[0]) != _leader(leaders, pair[1]))
        while wave := list(islice(apart, op.compare_batch_size)):
            for pair, same in zip(
                wave, session.threads.map(lambda pair: matches(distinct, pair), wave), strict=True
            ):
                if same:
                    earlier, later = sorted(_leader(leaders, at) for at in pair)
                    leaders[later] = earlier
        numbers = {value: _leader(leaders, at) for at, value in enumerate(firsts)}
        for row in rows:
            number = numbers[identity(row)]
            yield row._replace(note=(number, shorten(embedded_text(distinct[number].data, keys), 60)))

    return cluster, identity


def _similar(vectors: Sequence[Any], threshold: float | None) -> list[_Pair]:
    """The most similar first."""
    index, found = Vectors(vectors), {}
    for a, vector in enumerate(vectors):
        cosines = index.cosines(vector)
        near: Iterable[int]
        if threshold is None:
            near = heapq.nlargest(_NEIGHBOURS + 1, range(len(vectors)), key=cosines.__getitem__)
        else:
            near = (b for b in range(a) if cosines[b] >= threshold)
        found.update({(min(a, b), max(a, b)): cosines[b] for b in near if b != a})
    return sorted(found, key=lambda pair: (-round(found[pair], 5), pair))


def _leader(leaders: list[int], at: int) -> int:
    while leaders[at] != at:
        leaders[at] = leaders[leaders[at]]
        at = leaders[at]
    return at
