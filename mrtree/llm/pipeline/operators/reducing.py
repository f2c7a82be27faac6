"""reduce: a model reads each group. `plans` has the ways in which it does."""

from __future__ import annotations

from typing import Any

from mrtree.llm.asking import SCRATCHPAD
from mrtree.llm.pipeline import config, sampling
from mrtree.llm.pipeline.operators import resolving
from mrtree.llm.pipeline.operators.groups import Grouping, Narrowed, shown_fields
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.places import choices
from mrtree.llm.plans import Outcome, Plan
from mrtree.llm.schema import Schema
from mrtree.llm.steps import Row, Rows, Step
from mrtree.llm.templates import Template


def reduce(op: config.Reduce, scope: Scope) -> list[Step]:
    steps = resolving.synthesized(op, scope) if op.optimize and op.synthesize_resolve else []
    grouping = Grouping(op.reduce_key, scope)
    fields = scope.types(op.output)
    plan = plan_for(op, fields, op.output.mode, scope)
    shown = shown_fields(op.input, [plan.prompt, plan.fold_prompt], scope)
    context_of = scope.context(op, "reduce_key", "inputs")
    sample = None
    if op.value_sampling and op.value_sampling.enabled:
        place = scope.place / "value_sampling"
        scope.fields.need(op.value_sampling.embedding_keys, place / "embedding_keys")
        sample = sampling.sampler(op.value_sampling, place, scope.session, f"{op.name}, embeddings")
    scope.fields.need(op.output.lineage, scope.place / "output" / "lineage")

    def apply(rows: Rows) -> list[Row]:
        head = next(iter(rows))
        key = grouping.fields(head)
        inputs = Narrowed(rows, shown)
        context = context_of(reduce_key=key, inputs=[row.data for row in inputs]) if op.retriever else None
        read = Narrowed(sample(rows, key), shown) if sample else inputs
        outcome = plan.reduce(read, key, key, context)
        data = {**outcome.answer, **key}
        if op.pass_through:
            data |= {name: value for name, value in head.data.items() if name not in data}
        data |= _records(op, rows, outcome, context)
        return [Row(data, grouping.name(head), outcome.origin, read.depth + outcome.levels)]

    if not op.pass_through:
        scope.fields.clear()
    scope.fields.write(fields)
    scope.fields.write([*op.reduce_key, *_records(op, [], Outcome(None, 0, "", []), "")])
    return [*steps, *grouping.smallest(op.name, op.limit), Step(op.name, apply, grouping.key, asks=True)]


def plan_for(op: config.Reduce, fields: dict[str, Schema] | None, mode: str | None, scope: Scope) -> Plan:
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
                (scope.place / key).says(f"not used, since the plan is a {'fold' if folds else 'tree'}")
            )
    if folds and SCRATCHPAD in (fields or ()):
        raise (scope.place / "output" / "schema" / SCRATCHPAD).mistake(
            "a fold keeps its scratchpad under this name"
        )
    for used in filter(None, [fold, merge] if fields else []):
        known = [*(fields or ()), *op.reduce_key]
        if unknown := [name for name in used.results_fields() if name not in known]:
            raise used.place.mistake(f"a result has no field {unknown[0]!r}; {choices(unknown[0], known)}")
    keeps_calls = op.persist_intermediates or op.enable_observability
    asker = scope.asker(op, fields, mode)
    return Plan(asker, prompt, folds, fold, merge, op.fold_batch_size, op.merge_batch_size, keeps_calls)


def _records(op: config.Reduce, rows: Rows, outcome: Outcome, context: str | None) -> dict[str, Any]:
    """The fields that say how a row was made."""
    name = op.name
    fields: dict[str, Any] = {f"_counts_prereduce_{name}": len(rows), f"_depth_{name}": outcome.levels}
    if op.output.lineage:
        fields[f"{name}_lineage"] = [{key: row.data.get(key) for key in op.output.lineage} for row in rows]
    if op.enable_observability:
        fields[f"_observability_{name}"] = {"prompts": [call.prompt for call in outcome.calls]}
    if op.save_retriever_output:
        fields[f"_{name}_retrieved_context"] = context
    if op.persist_intermediates:
        fields[f"_{name}_intermediates"] = [
            {"iter": number, "intermediate": call.answer, "scratchpad": call.scratchpad}
            for number, call in enumerate(outcome.calls)
        ]
    return fields
