"""The operators that call a model: map, filter, parallel_map, reduce and resolve.

Each is a function from its settings and an `OperatorScope` to the steps that carry it out.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any

from mrtree.errors import CallError
from mrtree.llm import schema, tokens, trace
from mrtree.llm.client.errors import TooLong
from mrtree.llm.hashing import content_hash
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.retrieval import VectorIndex, embedded_text, sampler
from mrtree.llm.pipeline.scope import Grouping, OperatorScope, ProjectedRows, first, shown_fields
from mrtree.llm.prompts import SCRATCHPAD, Prompter, with_context
from mrtree.llm.reduction import ReducePlan, ReduceResult
from mrtree.llm.schema import Schema
from mrtree.llm.steps import Row, RowGroup, Step, one_group
from mrtree.llm.templates import Expression, Template, suggestion
from mrtree.llm.tokens import BatchEntry, cut_batches
from mrtree.text import shorten


def map_(op: config.MapConfig, scope: OperatorScope) -> list[Step]:
    """Add fields that a model writes to each row."""
    steps = [first(op.name, op.limit)] if op.limit else []
    if op.prompt is None and op.output is None and op.drop_keys:
        scope.fields.drop(op.drop_keys)
        return [*steps, Step(op.name, lambda row: [_without(row, op.drop_keys)])]
    if op.prompt is None or op.output is None:
        raise scope.location.error(f"{'output' if op.prompt else 'prompt'} is missing")
    fields, samples = scope.types(op.output), op.output.n
    prompter = scope.prompter(op, fields, op.output.mode)
    if op.batch_prompt:
        steps += _batch_steps(op, op.batch_prompt, prompter, scope)
    answer = _row_answerer(op, op.prompt, prompter, scope)
    scope.fields.write(fields)
    scope.fields.drop(op.drop_keys)

    def apply(row: Row) -> list[Row]:
        return [_without(answer(row, sample), op.drop_keys) for sample in range(samples)]

    # Without a `batch_prompt`, DocETL takes `max_batch_size` as a limit on the calls in flight.
    return [
        *steps,
        Step(op.name, apply, calls_model=True, concurrency=None if op.batch_prompt else op.max_batch_size),
    ]


def filter_(op: config.FilterConfig, scope: OperatorScope) -> list[Step]:
    """Keep the rows for which a model answers true."""
    fields = scope.types(op.output)
    deciding = [name for name in fields if name != "_short_explanation"]
    if len(deciding) != 1 or fields[deciding[0]]["type"] != "boolean":
        raise (scope.location / "output" / "schema").error("a filter's must be one field, of type bool")
    answer = _row_answerer(op, op.prompt, scope.prompter(op, fields, op.output.mode), scope)
    scope.fields.write(fields.keys() - deciding)
    [verdict] = deciding

    def apply(row: Row) -> list[Row]:
        judged = answer(row, 0)
        if not judged.data[verdict]:
            return []
        kept = _without(judged, deciding).data | {
            name: row.data[name] for name in deciding if name in row.data
        }
        return [judged._replace(data=kept, depth=row.depth)]  # the model wrote none of it

    def passes(row: Row) -> bool:
        with suppress(CallError):
            return bool(apply(row))
        return False

    def enough(rows: RowGroup) -> Iterator[Row]:
        """Yield rows up to the last that is needed. The next step finds their answers in the store."""
        missing, unread = op.limit or 0, iter(rows)
        while batch := list(islice(unread, min(missing, 1000))):
            missing -= sum(scope.client.threads.map(passes, batch))
            yield from batch

    step = Step(op.name, apply, calls_model=True)
    if not op.limit:
        return [step]
    return [Step(f"{op.name} (limit)", enough, one_group, calls_model=True), step, first(op.name, op.limit)]


def parallel_map(op: config.ParallelMapConfig, scope: OperatorScope) -> list[Step]:
    """Add fields to each row from several prompts, which are asked side by side."""
    fields = scope.types(op.output)
    covered = [name for branch in op.prompts for name in branch.output_keys]
    if odd := [name for name in [*fields, *covered] if covered.count(name) != 1 or name not in fields]:
        raise (scope.location / "prompts").error(
            f"{odd[0]!r} must be in the schema, and in one prompt's output_keys"
        )
    whole = scope.prompter(op, fields, op.output.mode)
    branches = []
    for at, branch in enumerate(op.prompts):
        own = op.model_copy(
            update={"model": branch.model or op.model, "gleaning": branch.gleaning or op.gleaning}
        )
        inner = replace(scope, location=scope.location / "prompts" / at)
        prompter = inner.prompter(
            own.model_copy(update={"rules": []}), {n: fields[n] for n in branch.output_keys}, op.output.mode
        )
        # A rule goes to the prompt that writes all it reads, which can then be asked again.
        rules = [
            rule
            for rule in whole.rules
            if set(rule.fields("output")) & set(fields) <= set(branch.output_keys)
        ]
        prompter = replace(
            prompter, rules=tuple(rule for rule in rules if set(rule.fields("output")) & set(fields))
        )
        branches.append((inner.template(branch.prompt, "prompt", ["input"]), prompter))
    scope.fields.write(fields)
    scope.fields.write([f"_observability_{op.name}"] * op.enable_observability)
    scope.fields.drop(op.drop_keys)

    def apply(row: Row) -> list[Row]:
        prompts = [(template.render(input=row.data), prompter) for template, prompter in branches]
        answers = scope.client.threads.map(lambda each: _ask(each[1], each[0], row), prompts)
        answer = {name: value for each in answers for name, value in each.items()}
        try:
            whole.validate(answer, row.data)
        except schema.Mismatch as reason:
            raise CallError(str(reason)) from None
        seen = {f"prompt_{at}": prompt for at, (prompt, _) in enumerate(prompts)}
        more = {f"_observability_{op.name}": seen} if op.enable_observability else {}
        return [_without(_answered(op.name, row, answer, more), op.drop_keys)]

    return [Step(op.name, apply, calls_model=True)]


def _row_answerer(
    op: config.PromptOperationConfig, source: str, prompter: Prompter, scope: OperatorScope
) -> Callable[[Row, int], Row]:
    """Return a function from a row and a sample number to the row with the model's answer."""
    context_of = scope.context(op, "input")
    template = scope.template(source, "prompt", [], "input", "retrieval_context")
    if not template.is_template:
        template = scope.template(source, "prompt", ["input"])
    retrieved, observed = f"_{op.name}_retrieved_context", f"_observability_{op.name}"
    scope.fields.write([retrieved] * op.save_retriever_output + [observed] * op.enable_observability)

    def answer(row: Row, sample: int) -> Row:
        context = context_of(input=row.data)
        prompt = with_context(template, context, input=row.data)
        more: dict[str, Any] = {retrieved: context} if op.save_retriever_output else {}
        more |= {observed: {"prompt": prompt}} if op.enable_observability else {}
        return _answered(op.name, row, row.note or _ask(prompter, prompt, row, sample), more)

    return answer


def _ask(prompter: Prompter, prompt: str, row: Row, sample: int = 0) -> dict[str, Any]:
    try:
        return dict(prompter.ask(prompt, row.data, sample=sample))
    except TooLong as error:
        raise CallError(f"the row is too long, and needs a split operation: {error}") from None


def _answered(name: str, row: Row, answer: Mapping[str, Any], more: Mapping[str, Any]) -> Row:
    return Row(
        {**row.data, **answer, **more}, row.name, trace.answered(name, answer, [row.origin]), row.depth + 1
    )


def _without(row: Row, names: Sequence[str]) -> Row:
    return row._replace(data={name: value for name, value in row.data.items() if name not in names})


def _batch_steps(op: config.MapConfig, source: str, prompter: Prompter, scope: OperatorScope) -> list[Step]:
    """Return the steps of `batch_prompt`, which leave each row's answer as its note, or None to ask alone."""
    if not op.max_batch_size:
        raise (scope.location / "batch_prompt").error("needs max_batch_size")
    if op.gleaning or op.retriever or (op.output and op.output.n > 1):
        raise (scope.location / "batch_prompt").error("cannot be used with gleaning, a retriever or output.n")
    template = scope.template(source, "batch_prompt", ["inputs"])
    wanted = schema.record({"results": {"type": "array", "items": prompter.question.schema}})

    def number(rows: RowGroup) -> Iterator[Row]:
        entries = (BatchEntry(row, tokens.count(str(row.data)), content_hash(row.data)) for row in rows)
        for at, batch in enumerate(
            cut_batches(entries, prompter.room_in(prompter.window), op.max_batch_size, salt=0)
        ):
            yield from (entry.value._replace(note=at) for entry in batch)

    def one_each(count: int, answer: dict[str, Any]) -> None:
        if len(answer["results"]) != count:
            raise schema.Mismatch(f"there must be {count} results, one for each input, in order")

    def accepted(answer: Any, row: Row) -> Any:
        with suppress(schema.Mismatch):
            prompter.validate(answer, row.data)
            return answer
        return None

    def answer_batch(group: RowGroup) -> list[Row]:
        rows = list(group)
        try:
            prompt = template.render(inputs=[row.data for row in rows])
            check = partial(one_each, len(rows))
            results = replace(prompter, rules=()).ask(prompt, schema=wanted, check=check, items=len(rows))[
                "results"
            ]
        except CallError:
            return [row._replace(note=None) for row in rows]
        return [row._replace(note=accepted(answer, row)) for row, answer in zip(rows, results, strict=True)]

    return [
        Step(f"{op.name} (batching)", number, one_group),
        Step(f"{op.name} (batches)", answer_batch, lambda row: row.note, calls_model=True),
    ]


def reduce(op: config.ReduceConfig, scope: OperatorScope) -> list[Step]:
    """Have a model write one row for each group."""
    steps = _implicit_resolve(op, scope) if op.optimize and op.synthesize_resolve else []
    grouping = Grouping(op.reduce_key, scope)
    fields = scope.types(op.output)
    plan = reduce_plan(op, fields, op.output.mode, scope)
    shown = shown_fields(op.input, [plan.prompt, plan.fold_prompt], scope)
    context_of = scope.context(op, "reduce_key", "inputs")
    sample = None
    if op.value_sampling and op.value_sampling.enabled:
        location = scope.location / "value_sampling"
        scope.fields.need(op.value_sampling.embedding_keys, location / "embedding_keys")
        sample = sampler(op.value_sampling, location, scope.client, f"{op.name}, embeddings")
    scope.fields.need(op.output.lineage, scope.location / "output" / "lineage")

    def apply(rows: RowGroup) -> list[Row]:
        head = next(iter(rows))
        key = grouping.fields(head)
        inputs = ProjectedRows(rows, shown)
        context = context_of(reduce_key=key, inputs=[row.data for row in inputs]) if op.retriever else None
        read = ProjectedRows(sample(rows, key), shown) if sample else inputs
        reduced = plan.reduce(read, key, key, context)
        data = {**reduced.answer, **key}
        if op.pass_through:
            data |= {name: value for name, value in head.data.items() if name not in data}
        data |= _provenance(op, rows, reduced, context)
        return [Row(data, grouping.name(head), reduced.origin, read.depth + reduced.levels)]

    if not op.pass_through:
        scope.fields.clear()
    scope.fields.write(fields)
    scope.fields.write([*op.reduce_key, *_provenance(op, [], ReduceResult(None, 0, "", [], {}), "")])
    return [
        *steps,
        *grouping.smallest(op.name, op.limit),
        Step(op.name, apply, grouping.key, calls_model=True),
    ]


def reduce_plan(
    op: config.ReduceConfig, fields: dict[str, Schema] | None, mode: str | None, scope: OperatorScope
) -> ReducePlan:
    """Return the plan by which a reduce reads each group: a tree, or a fold if order matters."""

    def template(key: str, *needs: str) -> Template | None:
        source = getattr(op, key)
        return (
            None if source is None else scope.template(source, key, needs, "reduce_key", "retrieval_context")
        )

    folds = not op.associative or (op.fold_prompt is not None and op.merge_prompt is None)
    prompt = scope.template(op.prompt, "prompt", ["inputs"], "reduce_key", "retrieval_context")
    fold, merge = template("fold_prompt", "inputs", "output"), template("merge_prompt", "outputs")
    for key in ("merge_prompt", "merge_batch_size") if folds else ("fold_prompt",):
        if getattr(op, key) is not None:
            scope.notice(
                (scope.location / key).message(f"not used, since the plan is a {'fold' if folds else 'tree'}")
            )
    if folds and SCRATCHPAD in (fields or ()):
        raise (scope.location / "output" / "schema" / SCRATCHPAD).error(
            "a fold keeps its scratchpad under this name"
        )
    for used in filter(None, [fold, merge] if fields else []):
        known = [*(fields or ()), *op.reduce_key]
        if unknown := [name for name in used.results_fields() if name not in known]:
            raise used.location.error(
                f"a result has no field {unknown[0]!r}; {suggestion(unknown[0], known)}"
            )
    keeps_calls = op.persist_intermediates or op.enable_observability
    prompter = scope.prompter(op, fields, mode)
    return ReducePlan(
        prompter, prompt, folds, fold, merge, op.fold_batch_size, op.merge_batch_size, keeps_calls
    )


def _provenance(
    op: config.ReduceConfig, rows: RowGroup, reduced: ReduceResult, context: str | None
) -> dict[str, Any]:
    """Return the fields that say how a reduce's row was made."""
    name = op.name
    fields: dict[str, Any] = {f"_counts_prereduce_{name}": len(rows), f"_depth_{name}": reduced.levels}
    if op.output.lineage:
        fields[f"{name}_lineage"] = [{key: row.data.get(key) for key in op.output.lineage} for row in rows]
    if op.enable_observability:
        fields[f"_observability_{name}"] = {"prompts": [call.prompt for call in reduced.calls]}
    if op.save_retriever_output:
        fields[f"_{name}_retrieved_context"] = context
    if op.persist_intermediates:
        fields[f"_{name}_intermediates"] = [
            {"iter": number, "intermediate": call.answer, "scratchpad": call.scratchpad}
            for number, call in enumerate(reduced.calls)
        ]
    return fields


_NEIGHBOURS = 10  # that a value is compared with, if nothing else limits the pairs

_Pair = tuple[int, int]


def resolve(op: config.ResolveConfig, scope: OperatorScope, only_differing: bool = False) -> list[Step]:
    """Give the same values to rows that stand for the same thing.

    One step compares the rows' distinct values in pairs and notes each row's cluster. The next has a model
    write each cluster's values. With `only_differing`, it reads each value once and skips uniform clusters.
    """
    clustering, identity = _clustering(op, scope)
    fields = scope.types(op.output)
    prompt = scope.template(op.resolution_prompt, "resolution_prompt", ["inputs"])
    shown = shown_fields(op.input, [prompt], scope)
    prompter = scope.prompter(
        op.model_copy(update={"model": op.resolution_model or op.model}), fields, op.output.mode
    )
    plan = ReducePlan(prompter, prompt, keeps_calls=op.enable_observability)
    before, observed = f"_kv_pairs_preresolve_{op.name}", f"_observability_{op.name}"
    scope.fields.write([*fields, before, observed])

    def apply(rows: RowGroup) -> Iterator[Row]:
        read = {identity(row): row for row in rows}.values() if only_differing else rows
        if len(read) == 1:
            yield from (row._replace(note=None) for row in rows)
            return
        reduced = plan.reduce(ProjectedRows(read, shown), {})
        seen = (
            {observed: {"prompts": [call.prompt for call in reduced.calls]}}
            if op.enable_observability
            else {}
        )
        for row in rows:
            old = {name: row.data[name] for name in fields if name in row.data}
            origin = trace.answered(op.name, reduced.answer, [row.origin])
            yield Row({**row.data, **reduced.answer, before: old, **seen}, row.name, origin, row.depth)

    return [
        Step(f"{op.name} (comparing)", clustering, one_group, calls_model=True),
        Step(op.name, apply, lambda row: row.note, calls_model=True),
    ]


def _implicit_resolve(op: config.ReduceConfig, scope: OperatorScope) -> list[Step]:
    """Return a resolve for each reduce key that a model wrote, since it may word one thing in two ways."""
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
        steps += resolve(config.ResolveConfig.read(settings, scope.location, []), scope, only_differing=True)
    return steps


def _clustering(
    op: config.ResolveConfig, scope: OperatorScope
) -> tuple[Callable[[RowGroup], Iterator[Row]], Callable[[Row], bytes]]:
    """Return the function that notes each row's cluster, and the one that tells equal rows."""
    client, location = scope.client, scope.location
    prompt = scope.template(op.comparison_prompt, "comparison_prompt", ["input1", "input2"])
    comparing = op.model_copy(
        update={"model": op.comparison_model or op.model, "rules": [], "gleaning": None}
    )
    prompter = scope.prompter(comparing, {"is_match": schema.parse("bool")}, op.output.mode)
    scope.fields.need(op.blocking_keys, location / "blocking_keys")
    keys = op.blocking_keys or prompt.fields(guarded=True)
    conditions = [
        Expression(source, location / "blocking_conditions" / at, ("input1", "input2"))
        for at, source in enumerate(op.blocking_conditions)
    ]
    threshold = op.blocking_threshold
    models = client.embedders(op.embedding_model) if threshold is not None or not conditions else []

    def identity(row: Row) -> bytes:
        """Return a hash of the compared values, ignoring case. Rows that share it match without a call."""
        return content_hash([str(row.data.get(key)).casefold() for key in keys or row.data])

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
            vectors = client.embed(f"{op.name}, embeddings", models, texts, op.embedding_batch_size)[1]
            pairs |= dict.fromkeys(_similar(vectors, threshold))
        return pairs

    def matches(rows: Sequence[Row], pair: _Pair) -> bool:
        text = prompt.render(input1=rows[pair[0]].data, input2=rows[pair[1]].data)
        return bool(prompter.ask(text, label=f"{op.name}, comparisons")["is_match"])

    def cluster(rows: RowGroup) -> Iterator[Row]:
        firsts: dict[bytes, Row] = {}
        for row in rows:
            firsts.setdefault(identity(row), row)
        distinct, parents = list(firsts.values()), list(range(len(firsts)))
        pairs = islice(candidates(distinct), op.limit_comparisons)
        # In batches, so that a pair which earlier matches have joined is not compared.
        apart = (pair for pair in pairs if _find_root(parents, pair[0]) != _find_root(parents, pair[1]))
        while batch := list(islice(apart, op.compare_batch_size)):
            for pair, same in zip(
                batch, client.threads.map(lambda pair: matches(distinct, pair), batch), strict=True
            ):
                if same:
                    earlier, later = sorted(_find_root(parents, at) for at in pair)
                    parents[later] = earlier
        numbers = {value: _find_root(parents, at) for at, value in enumerate(firsts)}
        for row in rows:
            number = numbers[identity(row)]
            yield row._replace(note=(number, shorten(embedded_text(distinct[number].data, keys), 60)))

    return cluster, identity


def _similar(vectors: Sequence[Any], threshold: float | None) -> list[_Pair]:
    """Return the pairs of vectors to compare, the most similar first."""
    index, found = VectorIndex(vectors), {}
    for a, vector in enumerate(vectors):
        cosines = index.cosines(vector)
        near: Iterable[int]
        if threshold is None:
            near = heapq.nlargest(_NEIGHBOURS + 1, range(len(vectors)), key=cosines.__getitem__)
        else:
            near = (b for b in range(a) if cosines[b] >= threshold)
        found.update({(min(a, b), max(a, b)): cosines[b] for b in near if b != a})
    return sorted(found, key=lambda pair: (-round(found[pair], 5), pair))


def _find_root(parents: list[int], at: int) -> int:
    """Return the first member of a value's cluster, in a union-find forest."""
    while parents[at] != at:
        parents[at] = parents[parents[at]]
        at = parents[at]
    return at
