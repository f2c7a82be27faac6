"""What operators share: the scope that each is built in, the fields that rows have, and grouping by key."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mrtree.blocks import keys
from mrtree.errors import CallError
from mrtree.llm import schema, trace
from mrtree.llm.client import ModelClient
from mrtree.llm.client.conversation import Question
from mrtree.llm.client.routes import RESERVED_SETTINGS
from mrtree.llm.client.server import RetryPolicy
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.retrieval import Retriever
from mrtree.llm.prompts import Prompter, Reviewer
from mrtree.llm.schema import Schema
from mrtree.llm.steps import ALL, Row, RowGroup, Step, one_group
from mrtree.llm.templates import ConfigLocation, Expression, FieldPath, Template, suggestion


@dataclass
class KnownFields:
    """The fields that rows have at one point of a pipeline, to find a misspelt one before any call."""

    written: dict[str, Schema | None] = field(default_factory=dict)  # a schema if a model chose the wording
    dropped: set[str] = field(default_factory=set)
    from_dataset: bool = True  # the dataset's own fields are still there
    unknown: bool = False  # code has run, which may write any field
    # Needed from the dataset: alternative names, where they are read, and the fields known there
    wanted: list[tuple[Sequence[str], ConfigLocation, list[str]]] = field(default_factory=list)

    def need(self, names: Iterable[str], location: ConfigLocation) -> None:
        """Note that all these fields are read here. Raises if one is certainly absent."""
        for name in names:
            self.need_one([name], location)

    def need_one(self, names: Sequence[str], location: ConfigLocation) -> None:
        """Note that one of these fields is read here. Raises if all are certainly absent."""
        if self.unknown or any(name in self.written for name in names):
            return
        if not self.from_dataset or self.dropped.issuperset(names):
            raise _absent(names[-1], location, self.written)
        self.wanted.append((names, location, list(self.written)))

    def write(self, names: Iterable[str]) -> None:
        self.written.update(names if isinstance(names, Mapping) else dict.fromkeys(names))

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.written.pop(name, None)
            self.dropped.add(name)

    def clear(self) -> None:
        self.written, self.from_dataset, self.unknown = {}, False, False

    def check(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Raise if no row of the dataset has some needed field. This usually reads one row."""
        wanted, seen = self.wanted, dict[str, None]()
        for row in rows if wanted else ():
            seen.update(dict.fromkeys(row))
            if not (wanted := [each for each in wanted if row.keys().isdisjoint(each[0])]):
                return
        if seen:
            names, location, written = wanted[0]
            raise _absent(names[-1], location, [*map(str, seen), *written])


def _absent(name: str, location: ConfigLocation, known: Iterable[str]) -> Exception:
    return location.error(f"no row has a field {name!r} here; {suggestion(name, known)}")


@dataclass(frozen=True)
class OperatorScope:
    """What an operator is built with: its location, the model client, and the fields of its rows."""

    location: ConfigLocation  # of the operation
    client: ModelClient
    fields: KnownFields  # of the rows that it gets; the operator leaves those of the rows that it gives
    system: str
    bypass_cache: bool
    retriever: Callable[[str, ConfigLocation], Retriever] | None
    notice: Callable[[str], None]

    def types(self, output: config.InputConfig) -> dict[str, schema.Schema]:
        """Return the schema of each field that an operation declares."""
        fields = {}
        for name, written in output.types.items():
            try:
                fields[name] = schema.parse(written)
            except ValueError as error:
                raise (self.location / "output" / "schema" / name).error(str(error)) from None
        return fields

    def template(self, source: str, key: str, needs: Sequence[str], *may_use: str) -> Template:
        """Return a checked template, and note the fields that it reads."""
        template = Template(source, self.location / key, needs, may_use, appends=True)
        self.fields.need(template.fields(), template.location)
        return template

    def lookup(self, text: str, key: str) -> FieldPath:
        lookup = FieldPath(text, self.location / key)
        self.fields.need_one(lookup.roots, lookup.location)
        return lookup

    def prompter(
        self, op: config.ModelOperationConfig, fields: Mapping[str, schema.Schema] | None, mode: str | None
    ) -> Prompter:
        """Return what asks an operation's prompts, for these fields or else for a text."""
        location, settings = self.location, op.litellm_completion_kwargs
        if taken := [key for key in RESERVED_SETTINGS if key in settings]:
            raise (location / "litellm_completion_kwargs" / taken[0]).error("mrtree sets this itself")
        model = self.client.model(op.model, settings)
        agent = getattr(op, "agent", None)
        if agent and (op.gleaning or mode == "structured_output"):
            raise (location / "agent").error("cannot be used with gleaning or structured_output")
        question = Question(
            op.name,
            model,
            (),
            schema.record(fields) if fields else None,
            # llama.cpp enforces a response format, but not a function call.
            structured=mode == "structured_output" or (not mode and not agent and model.route.kind == "gguf"),
            tries=op.num_retries_on_validate_failure + 1,
            agent=agent,
            retry=RetryPolicy(self.client.options.timeout or op.timeout, op.max_retries_per_timeout),
            fresh=self.bypass_cache if op.bypass_cache is None else op.bypass_cache,
        )
        rules = [
            Expression(rule, location / "validate" / at, ("output", "input"))
            for at, rule in enumerate(op.rules)
        ]
        for rule in rules:
            self.fields.need(
                (name for name in rule.fields("output") if name not in (fields or ())), rule.location
            )
        reviewer = None
        if gleaning := op.gleaning:
            location /= "gleaning"
            reviewer = Reviewer(
                gleaning.num_rounds,
                Template(gleaning.validation_prompt, location / "validation_prompt", may_use=["output"]),
                Expression(gleaning.condition, location / "if", ["output"]) if gleaning.condition else None,
                self.client.model(gleaning.model or op.model, settings),
            )
        return Prompter(self.client, question, self.system, tuple(rules), reviewer, op.verbose)

    def context(self, op: config.PromptOperationConfig, *variables: str) -> Callable[..., str | None]:
        """Return a function from these variables to the retrieved context, or to None without a retriever."""
        if not op.retriever or not self.retriever:
            if op.save_retriever_output:
                raise (self.location / "save_retriever_output").error("needs a retriever")
            return lambda **values: None
        retriever = self.retriever(op.retriever, self.location / "retriever")
        queries = retriever.queries(variables)
        for query in queries.values():
            self.fields.need(query.fields(), query.location)
        return lambda **values: retriever.context(queries, **values)


def system_message(settings: config.SystemPromptConfig | None) -> str:
    """Return the system message for a pipeline's `system_prompt`."""
    persona, data = (settings.persona, settings.dataset_description) if settings else (None, None)
    return (
        f"You are {persona or 'a careful assistant'}, working through {data or 'a collection of documents'}. "
        "Do the task in the user's message exactly, from what it gives you."
    )


def first(name: str, count: int) -> Step:
    """Return a step that keeps the first `count` rows."""
    return Step(f"{name} (first {count:,})", lambda rows: islice(rows, count), one_group)


def shown_fields(
    given: config.InputConfig | None, templates: Iterable[Template | None], scope: OperatorScope
) -> list[str]:
    """Return the fields of `input.schema`, if there is one, and check that the templates read no others."""
    if not given:
        return []
    scope.fields.need(given.types, scope.location / "input" / "schema")
    for template in filter(None, templates):
        if hidden := [name for name in template.fields() if name not in given.types]:
            raise template.location.error(f"input.schema leaves out the field {hidden[0]!r}")
    return list(given.types)


@dataclass
class ProjectedRows:
    """Rows with only the `shown` fields, or with all if none is named."""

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
    """Groups rows by a `reduce_key`."""

    def __init__(self, names: Sequence[str], scope: OperatorScope) -> None:
        if ALL in names and len(names) > 1:
            raise (scope.location / "reduce_key").error(f"{ALL} must stand alone")
        self._lookups = [scope.lookup(name, "reduce_key") for name in names if name != ALL]
        self.key: Callable[[Row], Any] = self._key if self._lookups else one_group

    def fields(self, row: Row) -> dict[str, Any]:
        """Return a row's key fields. A list is one key whatever its order, and a missing field is None."""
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
            raise CallError(self._lookups[0].location.message(str(error))) from None
        return parts[0] if len(parts) == 1 else tuple(parts)

    def name(self, row: Row) -> str:
        return trace.name_of(self.key(row))

    def smallest(self, name: str, count: int | None) -> list[Step]:
        """Return the steps for `limit`, which keep the smallest groups and, of equal ones, the earliest."""

        def choose(rows: RowGroup) -> Iterator[Row]:
            sizes = Counter(map(self.key, rows))
            chosen = set(sorted(sizes, key=sizes.__getitem__)[:count])
            return (row for row in rows if self.key(row) in chosen)

        return [Step(f"{name} (limit)", choose, one_group)] if count and self._lookups else []


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else keys.plain(value)
