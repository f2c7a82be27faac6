"""`Job`: what a user writes, and how it compiles to stages."""

from __future__ import annotations

import inspect
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from types import GeneratorType
from typing import Any, Generic, TypeVar

from mrtree import options, reducers
from mrtree.blocks.folds import Combining
from mrtree.errors import UsageError
from mrtree.plan.stage import Plan, Policy, Reading, Stage, is_async
from mrtree.reducers import Reducer

K = TypeVar("K")
R = TypeVar("R")
K2 = TypeVar("K2")
R2 = TypeVar("R2")

Pairs = Mapping[K, Any] | Iterable[tuple[K, Any]] | None
Mapper = Callable[..., Pairs[K] | Awaitable[Pairs[K]] | AsyncIterable[tuple[K, Any]]]

_CHECKED = (
    "each retries timeout concurrency rate tolerate max_workers encoding delimiter key_names depends env"
)
# Of one value, these give that value or a list of it. The others would count or average a combiner's result.
_AFTER_COMBINER = ("sum", "min", "max", "first", "last", "collect", "Reducer(...)")


@dataclass(frozen=True)
class Job(Generic[K, R]):
    """A mapper, and what is done with its pairs. `K` is the type of the keys, and `R` that of the results."""

    mapper: Mapper[K]
    reducer: Callable[[Any, Any], R] | None = None
    combiner: Callable[[Any, Any], Any] | None = None
    _: KW_ONLY
    each: str = "file"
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
            if function in (reducers.top, reducers.quantiles, reducers.fields):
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
        for name in _CHECKED.split():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, options.parse(name, value))

    def then(self, other: Job[K2, R2]) -> Job[K2, R2]:
        """A job that calls `other`'s mapper with each `(key, value)` of this one."""
        if not isinstance(other, Job):
            raise UsageError(f"then takes a Job, not {other!r}")
        head = (*other._before, other)[0]
        if head.each != "file" or head.encoding or head.delimiter:
            raise UsageError(
                "a chained job reads the pairs before it; it takes no each, encoding or delimiter"
            )
        return replace(other, _before=(*self._before, replace(self, _before=()), *other._before))


def compile_job(job: Job[Any, Any], given: options.Options, each: str | None = None) -> Plan:
    """`each` replaces the first job's own."""
    jobs = (*job._before, job)
    sources = [each or given.each or jobs[0].each] + ["pair"] * len(job._before)
    models: list[Any] = [it.reducer for it in jobs if getattr(it.reducer, "uses_model", False)]

    def check() -> None:
        for model in models:
            model.check(given)

    return Plan(
        stages=tuple(
            stage for it, source in zip(jobs, sources, strict=True) for stage in _stages(it, source)
        ),
        key_names=tuple(job.key_names),
        max_workers=min((it.max_workers for it in jobs if it.max_workers), default=None),
        depends=tuple(os.fspath(path) for it in jobs for path in it.depends),
        env=tuple(name for it in jobs for name in it.env),
        uses_model=bool(models),
        check=check,
    )


def _stages(job: Job[Any, Any], each: str) -> list[Stage]:
    policy = Policy().given(job)
    tree = _tree_reducer(job)
    stages = [
        Stage(
            "map",
            each,
            job.mapper,
            tree,
            policy,
            Reading(job.encoding, job.delimiter),
            job.setup,
            job.shared,
            map_version=None if job.map_version is None else str(job.map_version),
            reduce_version="" if tree is None else None if tree._fold.runs_user_code else repr(tree),
        )
    ]
    if job.reducer and not isinstance(job.reducer, Reducer):
        model = getattr(job.reducer, "uses_model", False)
        if model and not policy.concurrency:
            policy = replace(policy, concurrency=getattr(job.reducer, "concurrency", None))
        call = _reduce_async if is_async(job.reducer) else _reduce
        function = partial(call, job.reducer, _alone if job.combiner else _as_it_is if model else list)
        source = "pair" if job.combiner else "group"
        stages.append(Stage("reduce", source, function, None, policy, adds_depth=False, costly=model))
    return stages


def _tree_reducer(job: Job[Any, Any]) -> Reducer[Any, Any, Any] | None:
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
