"""map, filter and parallel_map: a model reads one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from mrtree.errors import CallError
from mrtree.llm import schema, trace
from mrtree.llm.asking import Asker, with_context
from mrtree.llm.client.refusals import TooLong
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.operators.batching import drafting
from mrtree.llm.pipeline.operators.groups import first
from mrtree.llm.pipeline.operators.scope import Scope
from mrtree.llm.steps import Row, Rows, Step, everything


def map_(op: config.Map, scope: Scope) -> list[Step]:
    steps = [first(op.name, op.limit)] if op.limit else []
    if op.prompt is None and op.output is None and op.drop_keys:
        scope.fields.drop(op.drop_keys)
        return [*steps, Step(op.name, lambda row: [_without(row, op.drop_keys)])]
    if op.prompt is None or op.output is None:
        raise scope.place.mistake(f"{'output' if op.prompt else 'prompt'} is missing")
    fields, draws = scope.types(op.output), op.output.n
    asker = scope.asker(op, fields, op.output.mode)
    if op.batch_prompt:
        steps += drafting(op, op.batch_prompt, asker, scope)
    answer = _answering(op, op.prompt, asker, scope)
    scope.fields.write(fields)
    scope.fields.drop(op.drop_keys)

    def apply(row: Row) -> list[Row]:
        return [_without(answer(row, draw), op.drop_keys) for draw in range(draws)]

    # Without a `batch_prompt`, DocETL takes `max_batch_size` as a limit on the calls in flight.
    return [
        *steps,
        Step(op.name, apply, asks=True, concurrency=None if op.batch_prompt else op.max_batch_size),
    ]


def filter_(op: config.Filter, scope: Scope) -> list[Step]:
    fields = scope.types(op.output)
    deciding = [name for name in fields if name != "_short_explanation"]
    if len(deciding) != 1 or fields[deciding[0]]["type"] != "boolean":
        raise (scope.place / "output" / "schema").mistake("a filter's must be one field, of type bool")
    answer = _answering(op, op.prompt, scope.asker(op, fields, op.output.mode), scope)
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

    def enough(rows: Rows) -> Iterator[Row]:
        """The rows up to the last that is needed. The next step has their verdicts from the memo."""
        missing, unread = op.limit or 0, iter(rows)
        while wave := list(islice(unread, min(missing, 1000))):
            missing -= sum(scope.session.threads.map(passes, wave))
            yield from wave

    step = Step(op.name, apply, asks=True)
    if not op.limit:
        return [step]
    return [Step(f"{op.name} (limit)", enough, everything, asks=True), step, first(op.name, op.limit)]


def parallel_map(op: config.ParallelMap, scope: Scope) -> list[Step]:
    fields = scope.types(op.output)
    covered = [name for branch in op.prompts for name in branch.output_keys]
    if odd := [name for name in [*fields, *covered] if covered.count(name) != 1 or name not in fields]:
        raise (scope.place / "prompts").mistake(
            f"{odd[0]!r} must be in the schema, and in one prompt's output_keys"
        )
    whole = scope.asker(op, fields, op.output.mode)
    branches = []
    for at, branch in enumerate(op.prompts):
        own = op.model_copy(
            update={"model": branch.model or op.model, "gleaning": branch.gleaning or op.gleaning}
        )
        inner = replace(scope, place=scope.place / "prompts" / at)
        asker = inner.asker(
            own.model_copy(update={"rules": []}), {n: fields[n] for n in branch.output_keys}, op.output.mode
        )
        # A rule goes to the prompt that writes all it reads, which can then be asked again.
        rules = [
            rule
            for rule in whole.rules
            if set(rule.fields("output")) & set(fields) <= set(branch.output_keys)
        ]
        asker = replace(
            asker, rules=tuple(rule for rule in rules if set(rule.fields("output")) & set(fields))
        )
        branches.append((inner.template(branch.prompt, "prompt", ["input"]), asker))
    scope.fields.write(fields)
    scope.fields.write([f"_observability_{op.name}"] * op.enable_observability)
    scope.fields.drop(op.drop_keys)

    def apply(row: Row) -> list[Row]:
        prompts = [(template.render(input=row.data), asker) for template, asker in branches]
        answers = scope.session.threads.map(lambda each: _ask(each[1], each[0], row), prompts)
        answer = {name: value for each in answers for name, value in each.items()}
        try:
            whole.validate(answer, row.data)
        except schema.Mismatch as reason:
            raise CallError(str(reason)) from None
        seen = {f"prompt_{at}": prompt for at, (prompt, _) in enumerate(prompts)}
        more = {f"_observability_{op.name}": seen} if op.enable_observability else {}
        return [_without(_answered(op.name, row, answer, more), op.drop_keys)]

    return [Step(op.name, apply, asks=True)]


def _answering(op: config.Prompting, source: str, asker: Asker, scope: Scope) -> Callable[[Row, int], Row]:
    context_of = scope.context(op, "input")
    template = scope.template(source, "prompt", [], "input", "retrieval_context")
    if not template.is_template:
        template = scope.template(source, "prompt", ["input"])
    retrieved, observed = f"_{op.name}_retrieved_context", f"_observability_{op.name}"
    scope.fields.write([retrieved] * op.save_retriever_output + [observed] * op.enable_observability)

    def answer(row: Row, draw: int) -> Row:
        context = context_of(input=row.data)
        prompt = with_context(template, context, input=row.data)
        more: dict[str, Any] = {retrieved: context} if op.save_retriever_output else {}
        more |= {observed: {"prompt": prompt}} if op.enable_observability else {}
        return _answered(op.name, row, row.note or _ask(asker, prompt, row, draw), more)

    return answer


def _ask(asker: Asker, prompt: str, row: Row, draw: int = 0) -> dict[str, Any]:
    try:
        return dict(asker.ask(prompt, row.data, draw=draw))
    except TooLong as error:
        raise CallError(f"the row is too long, and needs a split operation: {error}") from None


def _answered(name: str, row: Row, answer: Mapping[str, Any], more: Mapping[str, Any]) -> Row:
    return Row(
        {**row.data, **answer, **more}, row.name, trace.answered(name, answer, [row.origin]), row.depth + 1
    )


def _without(row: Row, names: Sequence[str]) -> Row:
    return row._replace(data={name: value for name, value in row.data.items() if name not in names})
