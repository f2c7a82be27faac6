"""The `Job` class that a user writes, and its compilation to a plan of stages."""

from __future__ import annotations

import inspect
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from types import GeneratorType
from typing import Any, Generic, Protocol, TypeVar

from mrtree import deps, options, reducers
from mrtree.blocks.folds import Combining
from mrtree.errors import UsageError
from mrtree.plan.stage import Plan, Policy, Reading, Stage, is_async
from mrtree.reducers import Reducer

K = TypeVar("K")
R = TypeVar("R")
K2 = TypeVar("K2")
R2 = TypeVar("R2")

Pairs = Mapping[K, Any] | Iterable[tuple[K, Any]] | None


class _Table(Protocol):
    """An Arrow, pandas or polars table."""

    @property
    def columns(self) -> Any: ...


_Dicts = Iterable[Mapping[str, Any]]
Records = _Dicts | _Table | Awaitable[_Dicts | _Table] | AsyncIterable[Mapping[str, Any]]
Mapper = Callable[..., Pairs[K] | Awaitable[Pairs[K]] | AsyncIterable[tuple[K, Any]] | Records]

_READING = "encoding delimiter members columns sheet header names quote escape comment skip"
_CHECKED = (
    f"each batch retries timeout concurrency rate tolerate max_workers key_names depends env {_READING}"
)
# The hash of a pickled job is the cache key of a named library call. These fields came after version 0.1, so
# they are pickled only when they are set, and a job that does not use them keeps its stored results.
_PICKLED_IF_SET = "emits batch members columns sheet header names quote escape comment skip"
_REDUCER_MAKERS = "top quantiles fields agg most_common approx_quantiles"
# The reducers that may follow a combiner. The others would count or average the combiner's single result.
_AFTER_COMBINER = ("sum", "min", "max", "first", "last", "collect", "Reducer(...)")


@dataclass(frozen=True)
class Job(Generic[K, R]):
    """A mapper, how its inputs are read, and what is done with the pairs or records that it gives.

    `K` is the type of the keys, and `R` that of the results.
    """

    mapper: Mapper[K]
    reducer: Callable[[Any, Any], R] | None = None
    combiner: Callable[[Any, Any], Any] | None = None
    _: KW_ONLY
    each: str = "file"
    emits: str = "pairs"
    batch: int | None = None
    setup: Callable[..., Any] | None = None
    shared: Callable[[], Any] | None = None
    retries: int = 0
    timeout: float | str | None = None
    concurrency: int | None = None
    rate: str | float | None = None
    tolerate: int | str | None = None
    max_workers: int | None = None
    encoding: str | None = None
    delimiter: str | None = None
    members: bool = False
    columns: Sequence[str] = ()
    sheet: str | None = None
    header: bool | None = None
    names: Sequence[str] = ()
    quote: str | None = None
    escape: str | None = None
    comment: str | None = None
    skip: int | None = None
    key_names: Sequence[str] = ()
    depends: Sequence[str | os.PathLike[str]] = ()
    env: Sequence[str] = ()
    map_version: str | None = None
    _before: tuple[Job[Any, Any], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name in "mapper", "reducer", "combiner", "setup", "shared":
            function = getattr(self, name)
            if not callable(function) and (function is not None or name == "mapper"):
                raise UsageError(f"{name} must be a function, not {function!r}")
            if any(function is getattr(reducers, maker) for maker in _REDUCER_MAKERS.split()):
                raise UsageError(f"reducers.{function.__name__} needs its arguments, as in reducers.top(10)")
        for name in "reducer", "combiner":
            if (function := getattr(self, name)) in (sum, min, max, len, list, set, sorted):
                raise UsageError(
                    f"a {name} is called as f(key, values), which Python's {function.__name__} cannot be; "
                    "use one of mrtree.reducers, such as reducers.sum"
                )
        if self.combiner and (is_async(self.combiner) or inspect.isgeneratorfunction(self.combiner)):
            raise UsageError("a combiner returns one value; it cannot be async or a generator")
        if self.combiner and isinstance(self.reducer, Reducer) and self.reducer._name not in _AFTER_COMBINER:
            raise UsageError(
                f"after a combiner, {self.reducer!r} would see one value; leave the combiner out"
            )
        if self.emits not in ("pairs", "records"):
            raise UsageError(f'emits must be "pairs" or "records", not {self.emits!r}')
        if self.emits == "records" and (self.reducer or self.combiner or self.key_names):
            raise UsageError(
                'records have no keys, so emits="records" takes no reducer, combiner or key_names. '
                "To reduce them, add a job that gives pairs with .then(...)"
            )
        for name in _CHECKED.split():
            if (value := getattr(self, name)) is not None and not (type(value) is tuple and not value):
                object.__setattr__(self, name, options.parse(name, value))

    def __getstate__(self) -> dict[str, Any]:
        unset = [name for name in _PICKLED_IF_SET.split() if not self._sets(name)]
        return {name: value for name, value in vars(self).items() if name not in unset}

    def _sets(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(Job, name))

    def then(self, other: Job[K2, R2]) -> Job[K2, R2]:
        """Return a job that calls `other`'s mapper with each key and value, or each record, of this one."""
        if not isinstance(other, Job):
            raise UsageError(f"then takes a Job, not {other!r}")
        head = (*other._before, other)[0]
        if given := [name for name in ("each", *_READING.split()) if head._sets(name)]:
            raise UsageError(
                f"a chained job reads the {self.emits} before it; it takes no {' or '.join(given)}"
            )
        return replace(other, _before=(*self._before, replace(self, _before=()), *other._before))


def compile_job(job: Job[Any, Any], given: options.Options, each: str | None = None) -> Plan:
    """Turn a job, or a chain of them, into a plan. `each` replaces the first job's own."""
    jobs = (*job._before, job)
    sources = [each or given.each or jobs[0].each]
    sources += ["object" if it.emits == "records" else "pair" for it in job._before]
    batches = [given.batch or jobs[0].batch, *(it.batch for it in jobs[1:])]
    models: list[Any] = [it.reducer for it in jobs if getattr(it.reducer, "uses_model", False)]

    def check() -> None:
        for model in models:
            model.check(given)

    return Plan(
        stages=tuple(chain.from_iterable(map(_stages, jobs, sources, batches, repeat(given)))),
        shape="records" if job.emits == "records" else "pairs",
        members=jobs[0].members,
        key_names=tuple(job.key_names),
        max_workers=min((it.max_workers for it in jobs if it.max_workers), default=None),
        depends=tuple(os.fspath(path) for it in jobs for path in it.depends),
        env=tuple(name for it in jobs for name in it.env),
        uses_model=bool(models),
        check=check,
    )


def _stages(job: Job[Any, Any], each: str, batch: int | None, given: options.Options) -> list[Stage]:
    """Return a job's map stage, and a reduce stage if its reducer is a plain function."""
    policy = Policy().given(job)
    tree = _tree_reducer(job)
    # An Arrow batch is a single argument, which its reader cuts to size.
    batch, arrow_rows = (None, batch) if each == "arrow" else (batch, None)
    revision = tree._fold.revision if tree else 1
    stages = [
        Stage(
            "map",
            each,
            job.mapper,
            tree,
            policy,
            Reading(rows=arrow_rows).given(job),
            job.setup,
            job.shared,
            by_content=True,
            map_version=None if job.map_version is None else str(job.map_version),
            reduce_version="" if tree is None else None if tree._fold.runs_user_code else repr(tree),
            reduce_dependencies=(deps.Revision(repr(tree), revision),) if revision > 1 else (),
            batch=batch,
            records=job.emits == "records",
        )
    ]
    if job.reducer and not isinstance(job.reducer, Reducer):
        model = getattr(job.reducer, "uses_model", False)
        if model and not policy.concurrency:
            policy = replace(policy, concurrency=getattr(job.reducer, "concurrency", None))
        call = _reduce_async if is_async(job.reducer) else _reduce
        function = partial(call, job.reducer, _alone if job.combiner else _as_it_is if model else list)
        source = "pair" if job.combiner else "group"
        stage = Stage("reduce", source, function, None, policy, adds_depth=False, costly=model)
        reducer: Any = job.reducer
        stages.append(replace(stage, dependencies=reducer.dependencies(given)) if model else stage)
    return stages


def _tree_reducer(job: Job[Any, Any]) -> Reducer[Any, Any, Any] | None:
    """Return the reducer that merges the map stage's partials, or None if the job only maps."""
    last = job.reducer if isinstance(job.reducer, Reducer) else None
    if job.combiner is None:
        return last or (reducers.collect if job.reducer else None)
    if isinstance(job.combiner, Reducer):
        if last and last is not job.combiner:
            raise UsageError(f"{last!r} combines by itself; leave the combiner out")
        return job.combiner
    combining = Combining(job.combiner, then=last._fold if last else None)
    return reducers.from_fold("combiner", combining)


def _alone(value: Any) -> list[Any]:
    return [value]


def _as_it_is(values: Any) -> Any:
    return values


def _reduce(reducer: Callable[..., Any], prepare: Callable[[Any], Any], key: Any, values: Any) -> Any:
    result = reducer(key, prepare(values))
    return ((key, row) for row in result) if type(result) is GeneratorType else [(key, result)]


async def _reduce_async(
    reducer: Callable[..., Any], prepare: Callable[[Any], Any], key: Any, values: Any
) -> Any:
    result = reducer(key, prepare(values))
    return [(key, row) async for row in result] if inspect.isasyncgen(result) else [(key, await result)]
