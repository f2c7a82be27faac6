"""What an operator is built in: its place, its models, and the fields that its rows have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mrtree.llm import schema
from mrtree.llm.asking import Asker, Judge
from mrtree.llm.client.conversation import Question
from mrtree.llm.client.sending import Patience
from mrtree.llm.client.session import Session
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.fields import Fields
from mrtree.llm.pipeline.retrieval import Retriever
from mrtree.llm.places import Place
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
