"""Turns a pipeline's settings, from YAML or Python, into chains of steps and then into a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mrtree import text
from mrtree.errors import CallError, UsageError
from mrtree.llm import steps
from mrtree.llm.client import DEFAULT_MODEL, ModelClient, ModelDefaults
from mrtree.llm.client.limits import RequestRate
from mrtree.llm.documents import DocumentReader
from mrtree.llm.estimate import CountingClient
from mrtree.llm.hashing import content_hash
from mrtree.llm.pipeline import config, data_operators, model_operators
from mrtree.llm.pipeline.datasets import Dataset, parser
from mrtree.llm.pipeline.retrieval import Retriever
from mrtree.llm.pipeline.scope import KnownFields, OperatorScope, first, system_message
from mrtree.llm.reduction import ReducePlan
from mrtree.llm.steps import Row, Step
from mrtree.llm.templates import ConfigLocation, suggestion
from mrtree.options import Options
from mrtree.plan.stage import LookUp, Plan

REVISION = 2  # raised when the rows for the same answers change

_OPERATORS: dict[str, tuple[type[config.OperationConfig], Callable[[Any, OperatorScope], list[Step]]]] = {
    "map": (config.MapConfig, model_operators.map_),
    "parallel_map": (config.ParallelMapConfig, model_operators.parallel_map),
    "filter": (config.FilterConfig, model_operators.filter_),
    "reduce": (config.ReduceConfig, model_operators.reduce),
    "resolve": (config.ResolveConfig, model_operators.resolve),
    "unnest": (config.UnnestConfig, data_operators.unnest),
    "split": (config.SplitConfig, data_operators.split),
    "gather": (config.GatherConfig, data_operators.gather),
    "code_map": (config.CodeMapConfig, data_operators.code_map),
    "code_filter": (config.CodeConfig, data_operators.code_filter),
    "code_reduce": (config.CodeReduceConfig, data_operators.code_reduce),
}
_NOT_IN_CACHE_KEYS = {"timeout", "max_retries_per_timeout", "skip_on_error", "agent"}


def read_operation(
    given: Mapping[str, Any], location: ConfigLocation, ignored: list[str]
) -> tuple[config.OperationConfig, ConfigLocation]:
    """Check one operation's settings, and return them with their location."""
    if isinstance(name := given.get("name"), str):
        location = location.named(f"operation {name!r}")
    kind = given.get("type")
    if not isinstance(kind, str):
        raise location.error("type is missing")
    if kind not in _OPERATORS:
        raise (location / "type").error(
            f"the operator {kind!r} is not supported; {suggestion('', _OPERATORS)}"
        )
    if given.get("optimize") is True and kind != "reduce":
        ignored.append("optimize")
    return _OPERATORS[kind][0].read(given, location, ignored), location


@dataclass(frozen=True)
class _Chain:
    """A dataset, and all the steps applied to it up to the end of some step of the pipeline."""

    dataset: Dataset
    steps: list[Step]
    fields: KnownFields


class Compiler:
    """Builds a pipeline's chains: `main` for its result, and one for each retriever."""

    def __init__(
        self,
        given: Any,
        location: ConfigLocation,
        options: Options,
        make_client: Callable[[Options, ModelDefaults], ModelClient],
    ) -> None:
        self.location = location
        self.options = options
        self.notices: list[str] = []
        self.chains: list[_Chain] = []  # the main one, and those that retrievers index
        self._ignored: list[str] = []
        self._used: set[int] = set()  # steps of the pipeline
        self._retrievers: dict[str, tuple[Retriever, bytes]] = {}
        self.settings = settings = config.PipelineConfig.read(given, location, self._ignored)
        self.client = make_client(options, _defaults(settings, location))
        self._reader = DocumentReader(self.client)
        self._operations: dict[str, tuple[config.OperationConfig, ConfigLocation]] = {}
        for at, each in enumerate(settings.operations):
            operation, where = read_operation(each, location / "operations" / at, self._ignored)
            if operation.name in self._operations:
                raise where.error("another operation has this name")
            self._operations[operation.name] = operation, where
        self.output = config.DestinationConfig.read(
            settings.pipeline.output, location / "pipeline" / "output", self._ignored
        ).path
        self.main = self._through(len(settings.pipeline.steps) - 1)
        for at, step in enumerate(settings.pipeline.steps):
            if at not in self._used:
                self.notices.append(f"the step {step.name} is not run, since the last step does not use it")
        if self._ignored:
            self.notices.append(f"mrtree has no use for DocETL's {', '.join(dict.fromkeys(self._ignored))}")

    def _source(self, name: str, before: int, location: ConfigLocation) -> _Chain:
        """Return the chain of a dataset, or of a pipeline step before the one numbered `before`."""
        earlier = {step.name: at for at, step in enumerate(self.settings.pipeline.steps[:before])}
        if name in earlier:
            return self._through(earlier[name])
        if name not in self.settings.datasets:
            known = [*self.settings.datasets, *earlier]
            raise location.error(f"no dataset or earlier step is called {name!r}; {suggestion(name, known)}")
        return self._from(name, self.settings.datasets[name], (self.location / "datasets" / name))

    def _from(self, name: str, settings: config.DatasetConfig, location: ConfigLocation) -> _Chain:
        """Start a chain from a dataset and its parsers."""
        dataset = Dataset(name, settings, location.named(f"dataset {name!r}"), self.options, self._reader)
        fields = KnownFields()
        tools = {
            tool.name: (tool.function_code, self.location / "parsing_tools" / at / "function_code")
            for at, tool in enumerate(self.settings.parsing_tools)
        }
        parsers = [
            parser(given, dataset.location / "parsing" / at, tools, fields, self._reader)
            for at, given in enumerate(settings.parsing)
        ]
        self.chains.append(_Chain(dataset, parsers, fields))
        return self.chains[-1]

    def _through(self, number: int) -> _Chain:
        """Return the chain that ends with the pipeline step of this number."""
        step, location = self.settings.pipeline.steps[number], self.location / "pipeline" / "steps" / number
        self._used.add(number)
        if step.input:
            chain = self._source(step.input, number, location / "input")
        else:
            chain = self._from(step.name, config.DatasetConfig(type="memory", path=[{}]), location)
        for at, name in enumerate(step.operations):
            if not isinstance(name, str):
                raise (location / "operations" / at).error(
                    "should be an operation's name; equijoin is not supported"
                )
            if name not in self._operations:
                raise (location / "operations" / at).error(
                    f"no operation is called {name!r}; {suggestion(name, self._operations)}"
                )
            chain.steps.extend(self._steps(*self._operations[name], chain.fields, number))
        return chain

    def _steps(
        self, op: config.OperationConfig, location: ConfigLocation, fields: KnownFields, number: int
    ) -> Iterator[Step]:
        """Yield the steps of one operation, each with the hash of all that its rows depend on."""
        settings, retrieved = self.settings, []

        def retriever(name: str, where: ConfigLocation) -> Retriever:
            found, version = self._retriever(name, number, where)
            retrieved.append(version)
            return found

        system = system_message(settings.system_prompt)
        scope = OperatorScope(
            location, self.client, fields, system, settings.bypass_cache, retriever, self.notices.append
        )
        made = [*([first(op.name, op.sample)] if op.sample else []), *_OPERATORS[op.type][1](op, scope)]
        version: list[Any] = [REVISION, op.model_dump(exclude=_NOT_IN_CACHE_KEYS), retrieved]
        fresh = False
        if isinstance(op, config.ModelOperationConfig):
            agent = getattr(op, "agent", None)
            model = self.client.model(op.model, op.litellm_completion_kwargs)
            version += [system, model.identity, self.client.defaults.model, self.options.model]
            version += [
                [route.address for route in self.client.servers],
                self.options.context_tokens,
                agent and agent.identity,
            ]
            fresh = settings.bypass_cache if op.bypass_cache is None else op.bypass_cache
        for step in made:
            is_own = step.name == op.name  # the others prepare for it
            yield replace(
                step,
                version=content_hash(version, step.name),
                fresh=fresh and step.calls_model,
                dependencies=self._reader.dependencies if retrieved else (),
                skips_errors=op.skip_on_error and is_own,
            )

    def _retriever(self, name: str, before: int, used_at: ConfigLocation) -> tuple[Retriever, bytes]:
        """Return a retriever, and the hash of its settings. Its files are in the plan's `depends`."""
        if name not in self.settings.retrievers:
            raise used_at.error(
                f"no retriever is called {name!r}; {suggestion(name, self.settings.retrievers)}"
            )
        if known := self._retrievers.get(name):
            return known
        location = (self.location / "retrievers" / name).named(f"retriever {name!r}")
        settings = config.RetrieverConfig.read(self.settings.retrievers[name], location, self._ignored)
        chain = self._source(settings.dataset, before, location / "dataset")

        def fail(where: str, cause: object) -> None:
            raise CallError(f"{where}: {cause}")

        def failed(step: Step, where: str, error: Exception) -> None:
            if not step.skips_errors:
                fail(f"{step.name}, {where}", error)

        found = Retriever(
            settings,
            location,
            self.client,
            lambda: steps.run_in_memory(chain.steps, chain.dataset.rows(fail), self.client, failed),
        )
        for phrase in found.phrases.values():
            chain.fields.need(phrase.fields(), phrase.location)
        version = content_hash(
            settings.model_dump(), [step.version for step in (chain.dataset.step, *chain.steps)]
        )
        self._retrievers[name] = found, version
        return found, version


def _defaults(settings: config.PipelineConfig, location: ConfigLocation) -> ModelDefaults:
    rates = []
    for kind, limits in settings.rate_limits.items():
        for at, limit in enumerate(limits):
            try:
                seconds = text.parse_duration(f"1{limit.unit}", "unit") * limit.per
            except UsageError:
                raise (location / "rate_limits" / kind / at / "unit").error(
                    "should be second, minute, hour or day"
                ) from None
            rates.append(RequestRate(f"{kind} {at}", kind, seconds / limit.count))
    return ModelDefaults(
        settings.default_model or DEFAULT_MODEL,
        settings.default_lm_api_base,
        settings.default_embedding_api_base,
        tuple((each.model_name, each.litellm_params) for each in settings.fallback_models),
        tuple((each.model_name, each.litellm_params) for each in settings.fallback_embedding_models),
        tuple(rates),
    )


def compile_pipeline(given: Any, location: ConfigLocation, options: Options) -> Plan:
    """Return the plan of a pipeline."""
    if options.each:
        raise UsageError("--each is not for a pipeline, whose dataset says how it is read")
    compiler = Compiler(given, location, options, ModelClient)
    chain, client = compiler.main, compiler.client

    if options.reader and not any(each.dataset.has_documents for each in compiler.chains):
        raise UsageError("--reader is for documents, and this pipeline reads none")

    def check_datasets() -> None:
        for each in compiler.chains:
            each.dataset.check(each.fields)

    def check() -> None:
        check_datasets()
        client.check()

    def estimate(arguments: Iterator[Any], look_up: LookUp) -> Iterator[str]:
        check_datasets()
        counting = Compiler(given, location, options, partial(CountingClient, look_up=look_up))
        assert isinstance(counting.client, CountingClient)
        reading = Step(chain.dataset.name, lambda row: counting.main.dataset.rows_of(row.data, row.name))
        read = (Row(argument, f"row {at}", "") for at, argument in enumerate(arguments, 1))
        return counting.client.lines([reading, *counting.main.steps], read)

    return Plan(
        steps.stages(chain.dataset.step, chain.dataset.each, chain.steps, client),
        shape="records",
        max_workers=client.max_workers if client.servers else None,
        depends=tuple(
            each.dataset.path for each in compiler.chains if each is not chain and each.dataset.path
        ),
        inputs=chain.dataset.inputs,
        output=compiler.output,
        notices=tuple(dict.fromkeys(compiler.notices)),
        uses_model=True,
        check=check,
        estimate=estimate,
        depth=steps.depth,
    )


def compile_reducer(settings: Mapping[str, Any], options: Options) -> ReducePlan:
    """Return the plan of an `llm.reducer`, which is a reduce operation outside any pipeline."""
    if options.reader:
        raise UsageError("--reader is for documents, and llm.reducer reads none")
    location = ConfigLocation().named("llm.reducer")
    implied = {
        "name": "llm.reducer",
        "type": "reduce",
        "reduce_key": "_all",
        "output": {"schema": {"text": "str"}},
    }
    op = config.ReduceConfig.read({**implied, **settings}, location, [])
    if op.output.lineage:
        raise (location / "output" / "lineage").error("is for a pipeline's rows")

    def refuse(notice: str) -> None:
        raise UsageError(notice)

    client, fields = ModelClient(options), KnownFields(unknown=True)
    scope = OperatorScope(location, client, fields, system_message(None), False, None, refuse)
    types = scope.types(op.output) if settings.get("output") else None
    return model_operators.reduce_plan(op, types, op.output.mode, scope)
