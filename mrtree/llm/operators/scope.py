"""What an operator is built in, and the parts that several operators share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mrtree.blocks import keys
from mrtree.errors import CallError
from mrtree.llm import config, schema, trace
from mrtree.llm.asking import Asker, Judge
from mrtree.llm.client.conversation import Question
from mrtree.llm.client.sending import Patience
from mrtree.llm.client.session import Session
from mrtree.llm.fields import Fields
from mrtree.llm.places import Place
from mrtree.llm.retrieval import Retriever
from mrtree.llm.steps import ALL, Row, Rows, Step, everything
from mrtree.llm.templates import Expression, Lookup, Template

_OURS = (
    "model",
    "messages",
    "stream",
    "n",
    "tools",
    "tool_choice",
    "response_format",
    "num_retries",
    "timeout",
)


@dataclass(frozen=True)
class Scope:
    place: Place  # of the operation
    session: Session
    fields: Fields  # of the rows that it gets; the operator leaves those of the rows that it gives
    system: str
    bypass_cache: bool
    retriever: Callable[[str, Place], Retriever] | None
    notice: Callable[[str], None]

    def types(self, output: config.Input) -> dict[str, schema.Schema]:
        fields = {}
        for name, written in output.types.items():
            try:
                fields[name] = schema.parse(written)
            except ValueError as error:
                raise (self.place / "output" / "schema" / name).mistake(str(error)) from None
        return fields

    def template(self, source: str, key: str, needs: Sequence[str], *may_use: str) -> Template:
        template = Template(source, self.place / key, needs, may_use, appends=True)
        self.fields.need(template.fields(), template.place)
        return template

    def lookup(self, text: str, key: str) -> Lookup:
        lookup = Lookup(text, self.place / key)
        self.fields.need_one(lookup.roots, lookup.place)
        return lookup

    def asker(self, op: config.Asking, fields: Mapping[str, schema.Schema] | None, mode: str | None) -> Asker:
        place, settings = self.place, op.litellm_completion_kwargs
        if taken := [key for key in _OURS if key in settings]:
            raise (place / "litellm_completion_kwargs" / taken[0]).mistake("mrtree sets this itself")
        model = self.session.model(op.model, settings)
        agent = getattr(op, "agent", None)
        if agent and (op.gleaning or mode == "structured_output"):
            raise (place / "agent").mistake("cannot be used with gleaning or structured_output")
        question = Question(
            op.name,
            model,
            (),
            schema.record(fields) if fields else None,
            # llama.cpp enforces a response format, but not a function call.
            structured=mode == "structured_output" or (not mode and not agent and model.route.kind == "gguf"),
            tries=op.num_retries_on_validate_failure + 1,
            agent=agent,
            patience=Patience(self.session.options.timeout or op.timeout, op.max_retries_per_timeout),
            fresh=self.bypass_cache if op.bypass_cache is None else op.bypass_cache,
        )
        rules = [
            Expression(rule, place / "validate" / at, ("output", "input")) for at, rule in enumerate(op.rules)
        ]
        for rule in rules:
            self.fields.need(
                (name for name in rule.fields("output") if name not in (fields or ())), rule.place
            )
        judge = None
        if gleaning := op.gleaning:
            place /= "gleaning"
            judge = Judge(
                gleaning.num_rounds,
                Template(gleaning.validation_prompt, place / "validation_prompt", may_use=["output"]),
                Expression(gleaning.condition, place / "if", ["output"]) if gleaning.condition else None,
                self.session.model(gleaning.model or op.model, settings),
            )
        return Asker(self.session, question, self.system, tuple(rules), judge, op.verbose)

    def context(self, op: config.Prompting, *variables: str) -> Callable[..., str | None]:
        """Gives the retrieved context for those variables, or None if the operation has no retriever."""
        if not op.retriever or not self.retriever:
            if op.save_retriever_output:
                raise (self.place / "save_retriever_output").mistake("needs a retriever")
            return lambda **values: None
        retriever = self.retriever(op.retriever, self.place / "retriever")
        queries = retriever.queries(variables)
        for query in queries.values():
            self.fields.need(query.fields(), query.place)
        return lambda **values: retriever.context(queries, **values)


def system_message(settings: config.SystemPrompt | None) -> str:
    persona, data = (settings.persona, settings.dataset_description) if settings else (None, None)
    return (
        f"You are {persona or 'a careful assistant'}, working through {data or 'a collection of documents'}. "
        "Do the task in the user's message exactly, from what it gives you."
    )


def first(name: str, count: int) -> Step:
    return Step(f"{name} (first {count:,})", lambda rows: islice(rows, count), everything)


def shown_fields(given: config.Input | None, templates: Iterable[Template | None], scope: Scope) -> list[str]:
    """The fields of `input.schema`, if there is one."""
    if not given:
        return []
    scope.fields.need(given.types, scope.place / "input" / "schema")
    for template in filter(None, templates):
        if hidden := [name for name in template.fields() if name not in given.types]:
            raise template.place.mistake(f"input.schema leaves out the field {hidden[0]!r}")
    return list(given.types)


@dataclass
class Narrowed:
    """Rows with the `shown` fields alone, if any are named."""

    rows: Iterable[Row]
    shown: Sequence[str]
    depth: int = 0  # the greatest of those that were read

    def __iter__(self) -> Iterator[Row]:
        for row in self.rows:
            self.depth = max(self.depth, row.depth)
            if self.shown:
                row = row._replace(data={name: row.data[name] for name in self.shown if name in row.data})
            yield row


class Grouping:
    """A `reduce_key`."""

    def __init__(self, names: Sequence[str], scope: Scope) -> None:
        if ALL in names and len(names) > 1:
            raise (scope.place / "reduce_key").mistake(f"{ALL} must stand alone")
        self._lookups = [scope.lookup(name, "reduce_key") for name in names if name != ALL]
        self.key: Callable[[Row], Any] = self._key if self._lookups else everything

    def fields(self, row: Row) -> dict[str, Any]:
        """A list is one key, whatever its order. A row without the field joins the group of null."""
        values = {lookup.text: lookup.get(row.data) for lookup in self._lookups}
        return {
            name: sorted(value, key=lambda part: keys.rank(_hashable(part)))
            if isinstance(value, list)
            else value
            for name, value in values.items()
        }

    def _key(self, row: Row) -> Any:
        try:
            parts = [_hashable(value) for value in self.fields(row).values()]
        except CallError as error:
            raise CallError(self._lookups[0].place.says(str(error))) from None
        return parts[0] if len(parts) == 1 else tuple(parts)

    def name(self, row: Row) -> str:
        return trace.name_of(self.key(row))

    def smallest(self, name: str, count: int | None) -> list[Step]:
        """For `limit`: the rows of the smallest groups. Of equal ones, the earliest."""

        def choose(rows: Rows) -> Iterator[Row]:
            sizes = Counter(map(self.key, rows))
            chosen = set(sorted(sizes, key=sizes.__getitem__)[:count])
            return (row for row in rows if self.key(row) in chosen)

        return [Step(f"{name} (limit)", choose, everything)] if count and self._lookups else []


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else keys.plain(value)
