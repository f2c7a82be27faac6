"""Model jobs from Python: `extract`, DocETL's operations on a `Frame`, and a model as the reducer of a `Job`.

The heavy libraries are imported only when a function here is used. The modules, from the bottom up:

tokens, hashing   sizes, batches and content hashes      schema, templates   types; Jinja and expressions
agents, trace     tools; what `mrtree why` shows         client/             requests and stored answers
documents         the text of a PDF, mail and so on      prompts             one operation's way of asking
steps, estimate   steps as engine stages; --dry-run      reduction           inputs too large for one call
citations, summary, extraction   the built-in jobs       pipeline/           DocETL's YAML format
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from mrtree.errors import UsageError
from mrtree.llm import extras
from mrtree.llm.agents import Agent, tool

if TYPE_CHECKING:
    from mrtree.llm.reduction import ReducePlan
    from mrtree.llm.steps import Row
    from mrtree.options import Options
    from mrtree.plan.stage import Dependency

__all__ = [
    "Agent",
    "Frame",
    "default_model",
    "extract",
    "from_list",
    "read_csv",
    "read_dir",
    "read_json",
    "read_parquet",
    "reducer",
    "tool",
]

default_model: str | None = None  # used by an operation that names no model


@dataclass(frozen=True)
class Frame:
    """A dataset and operations on it. Each method takes its operation's YAML keys, and runs nothing."""

    _dataset: Mapping[str, Any] = field(repr=False)
    _operations: tuple[Mapping[str, Any], ...] = ()

    def map(self, **settings: Any) -> Frame:
        """Add fields that a model writes to each row."""
        return self._then("map", settings)

    def filter(self, **settings: Any) -> Frame:
        """Keep the rows for which a model answers true."""
        return self._then("filter", settings)

    def unnest(self, **settings: Any) -> Frame:
        """Turn a list field into one row for each element, or a mapping into fields."""
        return self._then("unnest", settings)

    def reduce(self, **settings: Any) -> Frame:
        """Have a model write one row for each group."""
        return self._then("reduce", settings)

    def _then(self, kind: str, settings: Mapping[str, Any]) -> Frame:
        extras.need("llm", "a pipeline")
        from mrtree.llm.pipeline.compiler import read_operation
        from mrtree.llm.templates import ConfigLocation

        number = sum(each["type"] == kind for each in self._operations) + 1
        operation = {"name": f"{kind}_{number}", **settings, "type": kind}
        read_operation(operation, ConfigLocation(), [])  # raises on the line that has the mistake
        return replace(self, _operations=(*self._operations, operation))

    def collect(self, **options: Any) -> list[dict[str, Any]]:
        """Run the operations and return the rows. The options are those of `mrtree.run`.

        Failures raise `mrtree.Incomplete`. Calls cost money, so answers are kept even without a `name`: in
        one store for each script and dataset.
        """
        extras.need("llm", "a pipeline")
        from mrtree import api
        from mrtree.llm.pipeline.compiler import compile_pipeline
        from mrtree.llm.templates import ConfigLocation

        step = {"name": "frame", "input": "rows", "operations": [each["name"] for each in self._operations]}
        pipeline = {
            "default_model": default_model,
            "datasets": {"rows": dict(self._dataset)},
            "operations": [dict(each) for each in self._operations],
            "pipeline": {"steps": [step]},
        }
        path = self._dataset["path"] if self._dataset["type"] == "file" else ""
        options.setdefault("name", _store_name(path))
        result = api.run_program(partial(compile_pipeline, pipeline, ConfigLocation()), [], **options)
        return [row for _, row in result.items()]


def _read(path: str | os.PathLike[str]) -> Frame:
    return Frame({"type": "file", "path": os.fspath(path)})


def read_json(path: str | os.PathLike[str]) -> Frame:
    """Return a frame of the rows of a JSON array, or of JSON Lines."""
    return _read(path)


def read_csv(path: str | os.PathLike[str]) -> Frame:
    """Return a frame of the rows of a CSV or TSV file."""
    return _read(path)


def read_parquet(path: str | os.PathLike[str]) -> Frame:
    """Return a frame of the rows of a Parquet file."""
    return _read(path)


def read_dir(path: str | os.PathLike[str]) -> Frame:
    """Return a frame with a row of `path`, `filename` and `text` for each document in a folder."""
    return _read(path)


def from_list(rows: Iterable[Mapping[str, Any]]) -> Frame:
    """Return a frame of the given rows."""
    return Frame({"type": "memory", "path": [dict(row) for row in rows]})


def extract(
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    fields: str | None = None,
    *,
    schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    quotes: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return one record for each document in the given files, folders and globs, with its `path`.

    `fields` is a list such as "party, amount float?, signed date". `schema` is a JSON Schema, or its file,
    in place of that. The options are those of `mrtree.run`, and failures raise `mrtree.Incomplete`.
    Answers are kept between runs even without a `name`: in one store for each script and inputs.
    """
    extras.need("llm", "llm.extract")
    from mrtree import api
    from mrtree.llm import extraction

    paths = [os.fspath(it) for it in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    given = os.fspath(schema) if isinstance(schema, os.PathLike) else schema
    options = {"model": default_model, "name": _store_name(*paths), **options}
    result = api.run_program(partial(extraction.plan, fields, given, quotes), paths, **options)
    return [record for _, record in result.items()]


def _store_name(*paths: str) -> str:
    """Return the job name for the running script and these inputs."""
    from mrtree.llm.hashing import content_hash

    script = getattr(sys.modules["__main__"], "__file__", "")
    return f"llm-{content_hash(*map(os.path.abspath, [script, *paths])).hex()[:8]}"


# The settings of a reduce that say how a group is read. The others are about a pipeline's rows.
_REDUCER_SETTINGS = (
    "output model associative fold_prompt fold_batch_size merge_prompt merge_batch_size validate "
    "num_retries_on_validate_failure gleaning agent timeout max_retries_per_timeout "
    "litellm_completion_kwargs verbose"
)


def reducer(prompt: str, **settings: Any) -> Callable[[Any, Iterable[Any]], Any]:
    """Return a reducer for a `Job` that has a model write each key's result.

    The template sees the key as `reduce_key`, and its values as `inputs`. The result is a text or, with
    `output={"schema": ...}`, a dict. `settings` are those of a pipeline's reduce.
    """
    extras.need("llm", "llm.reducer")
    from mrtree.llm.templates import suggestion

    if unknown := sorted(settings.keys() - _REDUCER_SETTINGS.split()):
        raise UsageError(
            f"llm.reducer has no setting {unknown[0]!r}; {suggestion(unknown[0], _REDUCER_SETTINGS.split())}"
        )
    return _ModelReducer({"prompt": prompt, "model": default_model, **settings})


class _ModelReducer:
    """The callable that `reducer` returns. Only its settings are pickled."""

    uses_model = True
    __name__ = "llm.reducer"

    def __init__(self, settings: dict[str, Any]) -> None:
        from mrtree.options import Options

        self._settings = settings
        self._lock = threading.Lock()
        self._plans: dict[str, ReducePlan] = {}  # by the run's options
        self.concurrency = self._plan(Options()).prompter.client.limits.concurrency  # also raises any mistake

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._settings,)

    def check(self, options: Options) -> None:
        """Raise if the model cannot be called with these options."""
        self._plan(options).prompter.client.check()

    def dependencies(self, options: Options) -> tuple[Dependency, ...]:
        """Return what the results depend on that is not in the job's code: the models and their servers."""
        from mrtree import deps

        prompter = self._plan(options).prompter
        servers = [route.address for route in prompter.client.servers]
        settings = repr(prompter.question.model.identity), options.context_tokens
        return deps.Value("the model's server", servers), deps.Value("the model's settings", settings)

    def __call__(self, key: Any, values: Iterable[Any]) -> Any:
        from mrtree.llm import trace
        from mrtree.worker import context

        plan = self._plan(context.options())
        reduced = plan.reduce(_ValuesAsRows(values), key)
        trace.store(context.keep, reduced.origin, trace.key_for(key))
        return reduced.answer

    def _plan(self, options: Options) -> ReducePlan:
        from mrtree.llm.pipeline.compiler import compile_reducer

        with self._lock:
            if (key := repr(options)) not in self._plans:
                self._plans[key] = compile_reducer(self._settings, options)
            return self._plans[key]


@dataclass(frozen=True)
class _ValuesAsRows:
    """A key's values as rows, which can be iterated more than once."""

    values: Iterable[Any]

    def __iter__(self) -> Iterator[Row]:
        from mrtree.llm.steps import Row
        from mrtree.text import shorten

        for at, value in enumerate(self.values, 1):
            yield Row(value, f"value {at}", shorten(repr(value), 120))
