"""From the settings of a pipeline to chains of steps: one for its result, and one for each retriever."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import mrtree
from mrtree import text
from mrtree.errors import CallError, UsageError
from mrtree.llm import steps
from mrtree.llm.client.sending import Rate
from mrtree.llm.client.session import DEFAULT_MODEL, Defaults, Session
from mrtree.llm.digests import digest
from mrtree.llm.pipeline import config
from mrtree.llm.pipeline.datasets import Dataset
from mrtree.llm.pipeline.fields import Fields
from mrtree.llm.pipeline.operators import code, gathering, mapping, reducing, resolving, splitting, unnesting
from mrtree.llm.pipeline.operators.groups import first
from mrtree.llm.pipeline.operators.scope import Scope, system_message
from mrtree.llm.pipeline.parsers import parser
from mrtree.llm.pipeline.retrieval import Retriever
from mrtree.llm.places import Place, choices
from mrtree.llm.steps import Step
from mrtree.options import Options

_OPERATORS: dict[str, tuple[type[config.Operation], Callable[[Any, Scope], list[Step]]]] = {
    "map": (config.Map, mapping.map_),
    "parallel_map": (config.ParallelMap, mapping.parallel_map),
    "filter": (config.Filter, mapping.filter_),
    "reduce": (config.Reduce, reducing.reduce),
    "resolve": (config.Resolve, resolving.resolve),
    "unnest": (config.Unnest, unnesting.unnest),
    "split": (config.Split, splitting.split),
    "gather": (config.Gather, gathering.gather),
    "code_map": (config.CodeMap, code.code_map),
    "code_filter": (config.Code, code.code_filter),
    "code_reduce": (config.CodeReduce, code.code_reduce),
}
_NO_ROW_DEPENDS_ON = {"timeout", "max_retries_per_timeout", "skip_on_error", "agent"}


def read_operation(given: Mapping[str, Any], place: Place, idle: list[str]) -> tuple[config.Operation, Place]:
    if isinstance(name := given.get("name"), str):
        place = place.named(f"operation {name!r}")
    kind = given.get("type")
    if not isinstance(kind, str):
        raise place.mistake("type is missing")
    if kind not in _OPERATORS:
        raise (place / "type").mistake(f"the operator {kind!r} is not supported; {choices('', _OPERATORS)}")
    if given.get("optimize") is True and kind != "reduce":
        idle.append("optimize")
    return _OPERATORS[kind][0].read(given, place, idle), place


@dataclass(frozen=True)
class _Chain:
    """A dataset, and all that is done to it up to the end of some step of the pipeline."""

    dataset: Dataset
    steps: list[Step]
    fields: Fields


class Compiler:
    def __init__(self, given: Any, place: Place, options: Options, session: type[Session]) -> None:
        self.place = place
        self.options = options
        self.notices: list[str] = []
        self.chains: list[_Chain] = []  # the main one, and those that retrievers index
        self._idle: list[str] = []
        self._used: set[int] = set()  # steps of the pipeline
        self._retrievers: dict[str, tuple[Retriever, bytes]] = {}
        self.settings = settings = config.Pipeline.read(given, place, self._idle)
        self.session = session(options, _defaults(settings, place))
        self._operations: dict[str, tuple[config.Operation, Place]] = {}
        for at, each in enumerate(settings.operations):
            operation, where = read_operation(each, place / "operations" / at, self._idle)
            if operation.name in self._operations:
                raise where.mistake("another operation has this name")
            self._operations[operation.name] = operation, where
        self.output = config.Destination.read(
            settings.pipeline.output, place / "pipeline" / "output", self._idle
        ).path
        self.main = self._through(len(settings.pipeline.steps) - 1)
        for at, step in enumerate(settings.pipeline.steps):
            if at not in self._used:
                self.notices.append(f"the step {step.name} is not run, since the last step does not use it")
        if self._idle:
            self.notices.append(f"mrtree has no use for DocETL's {', '.join(dict.fromkeys(self._idle))}")

    def _source(self, name: str, before: int, place: Place) -> _Chain:
        """A step before the one numbered `before`, or a dataset."""
        earlier = {step.name: at for at, step in enumerate(self.settings.pipeline.steps[:before])}
        if name in earlier:
            return self._through(earlier[name])
        if name not in self.settings.datasets:
            known = [*self.settings.datasets, *earlier]
            raise place.mistake(f"no dataset or earlier step is called {name!r}; {choices(name, known)}")
        return self._from(name, self.settings.datasets[name], (self.place / "datasets" / name))

    def _from(self, name: str, settings: config.Dataset, place: Place) -> _Chain:
        dataset, fields = Dataset(name, settings, place.named(f"dataset {name!r}"), self.options), Fields()
        tools = {
            tool.name: (tool.function_code, self.place / "parsing_tools" / at / "function_code")
            for at, tool in enumerate(self.settings.parsing_tools)
        }
        parsers = [
            parser(given, dataset.place / "parsing" / at, tools, fields)
            for at, given in enumerate(settings.parsing)
        ]
        self.chains.append(_Chain(dataset, parsers, fields))
        return self.chains[-1]

    def _through(self, number: int) -> _Chain:
        step, place = self.settings.pipeline.steps[number], self.place / "pipeline" / "steps" / number
        self._used.add(number)
        if step.input:
            chain = self._source(step.input, number, place / "input")
        else:
            chain = self._from(step.name, config.Dataset(type="memory", path=[{}]), place)
        for at, name in enumerate(step.operations):
            if not isinstance(name, str):
                raise (place / "operations" / at).mistake(
                    "should be an operation's name; equijoin is not supported"
                )
            if name not in self._operations:
                raise (place / "operations" / at).mistake(
                    f"no operation is called {name!r}; {choices(name, self._operations)}"
                )
            chain.steps.extend(self._steps(*self._operations[name], chain.fields, number))
        return chain

    def _steps(self, op: config.Operation, place: Place, fields: Fields, number: int) -> Iterator[Step]:
        settings, retrieved = self.settings, []

        def retriever(name: str, where: Place) -> Retriever:
            found, version = self._retriever(name, number, where)
            retrieved.append(version)
            return found

        system = system_message(settings.system_prompt)
        scope = Scope(
            place, self.session, fields, system, settings.bypass_cache, retriever, self.notices.append
        )
        made = [*([first(op.name, op.sample)] if op.sample else []), *_OPERATORS[op.type][1](op, scope)]
        version: list[Any] = [mrtree.__version__, op.model_dump(exclude=_NO_ROW_DEPENDS_ON), retrieved]
        fresh = False
        if isinstance(op, config.Asking):
            agent = getattr(op, "agent", None)
            model = self.session.model(op.model, op.litellm_completion_kwargs)
            version += [system, model.identity, self.session.defaults.model, self.options.model]
            version += [self.options.context_tokens, agent and agent.identity]
            fresh = settings.bypass_cache if op.bypass_cache is None else op.bypass_cache
        for step in made:
            is_own = step.name == op.name  # the others prepare for it
            yield replace(
                step,
                version=digest(version, step.name),
                fresh=fresh and step.asks,
                skips=op.skip_on_error and is_own,
            )

    def _retriever(self, name: str, before: int, used_at: Place) -> tuple[Retriever, bytes]:
        """With what stands for all that it finds, but for the content of files, which is in `depends`."""
        if name not in self.settings.retrievers:
            raise used_at.mistake(
                f"no retriever is called {name!r}; {choices(name, self.settings.retrievers)}"
            )
        if known := self._retrievers.get(name):
            return known
        place = (self.place / "retrievers" / name).named(f"retriever {name!r}")
        settings = config.Retriever.read(self.settings.retrievers[name], place, self._idle)
        chain = self._source(settings.dataset, before, place / "dataset")

        def fail(where: str, cause: object) -> None:
            raise CallError(f"{where}: {cause}")

        def failed(step: Step, where: str, error: Exception) -> None:
            if not step.skips:
                fail(f"{step.name}, {where}", error)

        found = Retriever(
            settings,
            place,
            self.session,
            lambda: steps.run_here(chain.steps, chain.dataset.rows(fail), self.session, failed),
        )
        for phrase in found.phrases.values():
            chain.fields.need(phrase.fields(), phrase.place)
        version = digest(settings.model_dump(), [step.version for step in (chain.dataset.step, *chain.steps)])
        self._retrievers[name] = found, version
        return found, version


def _defaults(settings: config.Pipeline, place: Place) -> Defaults:
    rates = []
    for kind, limits in settings.rate_limits.items():
        for at, limit in enumerate(limits):
            try:
                seconds = text.parse_duration(f"1{limit.unit}", "unit") * limit.per
            except UsageError:
                raise (place / "rate_limits" / kind / at / "unit").mistake(
                    "should be second, minute, hour or day"
                ) from None
            rates.append(Rate(f"{kind} {at}", kind, seconds / limit.count))
    return Defaults(
        settings.default_model or DEFAULT_MODEL,
        settings.default_lm_api_base,
        settings.default_embedding_api_base,
        tuple((each.model_name, each.litellm_params) for each in settings.fallback_models),
        tuple((each.model_name, each.litellm_params) for each in settings.fallback_embedding_models),
        tuple(rates),
    )
