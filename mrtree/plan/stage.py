"""The plain data that describes a job: its spec, and the plan of stages that a loader makes from it.

A stage has a source (`each`), a function, and an order: by key if it has a `reducer`, else that of its
input. The first stage reads the inputs, and each later one reads the result of the stage before it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field, fields, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from mrtree import text
from mrtree.frozen import frozen

if TYPE_CHECKING:
    from mrtree.blocks.folds import Fold
    from mrtree.options import Options

LookUp = Callable[[bytes], bytes | None]  # returns what a call stored with `context.keep`
ModuleSources = dict[str, tuple[str, bytes]]  # a local module's name -> its path and its source code


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(it) or inspect.isasyncgenfunction(it)
        for it in (function, type(function).__call__)
    )


class Dependency(Protocol):
    """Something other than an input that results depend on. `mrtree.deps` has the implementations."""

    @property
    def label(self) -> str:
        """How --dry-run and `resume` name it, such as "the variable TZ"."""

    def digest(self) -> bytes: ...


class HasFold(Protocol):
    """A reducer, as far as a stage needs to know it."""

    _fold: Fold


@frozen
class Reading:
    """The settings that say how to read an input. None and () leave a choice to the reader."""

    encoding: str | None = None  # None is UTF-8, with or without a byte order mark
    delimiter: str | None = None
    header: bool | None = None
    names: tuple[str, ...] = ()
    quote: str | None = None
    escape: str | None = None
    comment: str | None = None
    skip: int | None = None
    columns: tuple[str, ...] = ()
    sheet: str | None = None
    rows: int | None = None  # of an Arrow batch
    decimal: str | None = None  # the mark that the job expects, and so the one that a sheet's numbers get
    known_columns: tuple[str, ...] = ()  # that the job asks for by name, which helps to recognize a header

    def given(self, source: object) -> Reading:
        """Return these settings with those that a `Job` or `Options` sets."""
        found = ((it.name, getattr(source, it.name, None)) for it in fields(self))
        chosen: dict[str, Any] = {name: value for name, value in found if value not in (None, ())}
        return replace(self, **chosen)

    def chosen(self) -> dict[str, Any]:
        """Return the settings that are not left to the reader. Cache keys use these alone."""
        return {name: value for name, value in vars(self).items() if value not in (None, ())}


@frozen
class Policy:
    """How a stage's calls are made: retries, limits and tolerance. No cache key depends on it."""

    retries: int = 0
    timeout: float | None = None
    concurrency: int | None = None
    rate: float | None = None  # calls a second
    tolerate: text.Tolerance = field(default_factory=text.Tolerance)

    def given(self, source: Any) -> Policy:
        """Return this policy with whatever a `Job` or `Options` sets."""
        return Policy(
            self.retries if source.retries is None else source.retries,
            source.timeout or self.timeout,
            source.concurrency or self.concurrency,
            self.rate if source.rate is None else text.parse_rate(source.rate),
            self.tolerate if source.tolerate is None else text.parse_tolerance(source.tolerate),
        )


@frozen
class Stage:
    """One pass over the data: a function that gives pairs, and what is done with them.

    `each` says what the function is called with:

    file, line, record, chunk, arrow, value   one argument, read from the inputs
    object   one of the objects that a library call was given
    pair     `(key, value)`, a row of the stage before
    group    the same, where that stage has `reducers.collect`. The values come as a list or, if they are
             many, as a `blocks.held.Values`, which has a length and reads from the store as it is iterated
    stream   one call, with an iterator over all the `(key, values)` of such a stage
    """

    name: str
    each: str
    function: Callable[..., Any]
    reducer: HasFold | None = None
    policy: Policy = field(default_factory=Policy)
    reading: Reading = field(default_factory=Reading)
    setup: Callable[..., Any] | None = None
    shared: Callable[[], Any] | None = None
    # These replace the plan's code in the cache keys of `function`'s results and of `reducer`'s.
    # None means that the code itself counts.
    map_version: str | None = None
    reduce_version: str | None = None
    dependencies: tuple[Dependency, ...] = ()  # of `function`'s results, beside the plan's
    reduce_dependencies: tuple[Dependency, ...] = ()
    adds_depth: bool = True  # False where the stage only finishes the one before it, as a reducer does
    costly: bool = False  # store every call by itself, however quick it was
    numbered: bool = False  # results depend on the item's number, so that is in its cache key
    redo: Callable[[str, int, LookUp], bool] | None = None  # must this (name, number) be mapped again?
    leaf_size: int | None = None  # in place of the default
    fixed_policy: tuple[str, ...] = ()  # fields of `policy` that no option overrides
    batch: int | None = None  # the function gets a list of up to so many arguments
    records: bool = False  # the function gives records, not pairs
    # A quick way to map a whole `formats.Batch`. It returns keys, the fold's state for each, and tallies;
    # or None to leave the batch to `function`.
    bulk: Callable[[Any], Any] | None = None
    # What writes each input's rows to a file of its own. Then each leaf is one whole input, and its merge
    # task writes the file and stores no rows.
    writer: Any = None
    map_output: Any = None  # an `output.map_output.MapOutput`, which names a file for each input
    by_content: bool = False  # its calls read inputs only in ways that are recorded: see `deps.reads`
    value_stamp: Callable[[str], bytes] | None = None  # what a value's result depends on beside its text
    value_files: Callable[[str], list[str]] | None = None  # the words of a value, which may name input files
    sees_failures: bool = False  # its calls may ask for `context.failed_inputs`

    @property
    def fold(self) -> Fold | None:
        return self.reducer._fold if self.reducer else None

    @property
    def waits(self) -> bool:
        """Whether a worker makes many calls at once."""
        return bool(self.policy.concurrency) or is_async(self.function)


# How the rows of a result are written. "pairs": key and value. "records": the values alone, each a dict.
# "raw": the values joined, each a `str`, `bytes` or `blocks.held.Blob`.
Shape = Literal["pairs", "records", "raw"]
Rows = Iterator[tuple[Any, Any]]


@frozen
class Plan:
    """A job as the engine runs it: stages, their dependencies, and the files that it writes."""

    stages: tuple[Stage, ...]
    shape: Shape = "pairs"
    key_names: tuple[str, ...] = ()
    max_workers: int | None = None
    depends: tuple[str, ...] = ()  # files and folders whose content is in every cache key
    env: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()  # of a job that names its own
    output: str | None = None  # likewise; -o wins
    one_id_for_all_inputs: bool = False  # where the inputs come from is no part of the job's id
    members: bool = False  # each file in an archive is an input
    notices: tuple[str, ...] = ()
    uses_model: bool = False  # else the model options are refused
    # Raises if the run could only fail, as without an API key. Called once, before any work.
    check: Callable[[], None] | None = None
    # Lines for --dry-run, from the arguments that the first stage would be called with.
    estimate: Callable[[Iterator[Any], LookUp], Iterable[str]] | None = None
    # The depth to report in place of the trees', from the rows of the result.
    depth: Callable[[Rows], int] | None = None
    # Notices for the user, from the rows of the result.
    review: Callable[[Rows], Iterable[str]] | None = None
    # The loader fills in the rest.
    name: str = "job"  # the start of the job's id
    code: tuple[Dependency, ...] = ()  # what a stage's `map_version` and `reduce_version` replace
    dependencies: tuple[Dependency, ...] = ()  # of every stage
    from_python: bool = False  # the job was passed in as an object, so no command can load it again
    runs_commands: bool = False  # its calls are commands, whose stderr takes the place of a traceback
    required_paths: tuple[str, ...] = ()  # that every worker must see
    sent_env: tuple[str, ...] = ()  # sent to every worker, as `env` is, but in no cache key

    def given(self, options: Options) -> Plan:
        """Return this plan with the options that override its own settings."""

        def overridden(stage: Stage) -> Stage:
            kept: dict[str, Any] = dict.fromkeys(stage.fixed_policy)
            return replace(stage, policy=stage.policy.given(replace(options, **kept)))

        first, *rest = map(overridden, self.stages)
        first = replace(first, each=options.each or first.each, reading=first.reading.given(options))
        return replace(self, stages=(first, *rest), depends=self.depends + options.depends)


class LoadedJob(NamedTuple):
    """A job's plan, with the spec and the local modules that it was made from."""

    spec: JobSpec
    plan: Plan
    sources: ModuleSources


@frozen
class JobSpec:
    """What a loader needs to build a job's plan. Every process builds its own plan from it.

    kind       target                                   settings
    file       an absolute path, or path:name           the --set values
    builtin    its name                                 the --set values
    pipeline   the absolute path of a YAML file
    shell                                               map, map_output, combine, reduce, merge
    pickle     a name for the job

    A pickle's `payload` is a `Job`, or a function from `Options` to a `Plan`. It may refer to `modules`,
    and `version` stands for it in cache keys. Only the loader acts on `kind`.
    """

    kind: str
    target: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)
    payload: bytes = b""
    modules: tuple[str, ...] = ()
    version: bytes = b""
    loader: str = "mrtree.loader:load"
    class_loader: str = "mrtree.loader:make_importable"

    def load(self, options: Options, sources: ModuleSources | None = None) -> LoadedJob:
        """Build the plan. A worker passes the `sources` that the coordinator read."""
        loaded: LoadedJob = _function(self.loader)(self, options, sources)
        return loaded

    def allow_its_classes(self) -> None:
        """Let the job file be imported, as it must be to read stored values of a class that it defines."""
        _function(self.class_loader)(self, {})


def _function(name: str) -> Any:
    module, _, function = name.partition(":")
    return getattr(import_module(module), function)
