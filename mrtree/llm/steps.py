"""Rows, the steps that change them, and the engine's stages for a chain of steps.

Every operator is one or more steps, and every step is a stage. So scheduling, storage, blame and the live
tree are the engine's, as for any other job.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mrtree import deps, reducers, text
from mrtree.blocks.keys import in_order
from mrtree.errors import MrtreeError, UsageError
from mrtree.llm import trace
from mrtree.llm.hashing import content_hash
from mrtree.plan.stage import Dependency, LookUp, Policy, Stage

if TYPE_CHECKING:
    from mrtree.llm.client import ModelClient

ALL = "_all"


class Row(NamedTuple):
    """One row on its way through the steps. It is stored under this name, so fields can only be added."""

    data: Any  # a dict, except in `summarize` and `llm.reducer`
    name: str  # for messages: its file and line, or its reduce key
    origin: trace.Origin
    depth: int = 0  # model-written levels below it
    note: Any = None  # passed from one step of an operator to the next


class RowGroup(Protocol):
    """The rows that share a key. They are read from the store each time that they are iterated."""

    def __iter__(self) -> Iterator[Row]: ...
    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Step:
    """One pass over the rows. `apply` gives the rows that one row becomes or, with a `key`, one group."""

    name: str
    apply: Callable[[Any], Iterable[Row]]
    key: Callable[[Row], Any] | None = None
    version: Any = None  # all that its rows depend on
    calls_model: bool = False
    only_reads: bool = False  # it makes rows of the inputs, and waits for nothing
    fresh: bool = False  # it runs again on every run
    skips_errors: bool = False  # all its failures are tolerated
    concurrency: int | None = None  # a lower limit than the job's
    dependencies: tuple[Dependency, ...] = ()
    sees_failures: bool = False  # it reads `context.failed_inputs`
    redo_if: bytes | None = None  # it runs again on every run once the store has a value under this key


def one_group(row: Row) -> str:
    """Return the same key for every row, for a step that sees all the rows in order."""
    return ALL


def stages(first: Step, each: str, steps: Sequence[Step], client: ModelClient) -> tuple[Stage, ...]:
    """Return the engine's stages for a chain of steps. `first` gets what the engine reads by `each`."""
    if client.options.batch:
        raise UsageError("--batch is for a Python mapper; a model job cuts its own batches")
    chain = [first, *steps]
    return tuple(
        _stage(step, each if step is first else "group" if step.key else "pair", following, client)
        for step, following in zip(chain, [*steps, None], strict=True)
    )


def _stage(step: Step, each: str, following: Step | None, client: ModelClient) -> Stage:
    """Return a step's stage, whose pairs are keyed as the `following` step needs them."""

    def call(*arguments: Any) -> Iterator[tuple[Any, Any]]:
        for row in step.apply(arguments[-1]):
            if following:
                yield following.key(row) if following.key else row.name, row
            else:
                yield (
                    tuple(trace.ResultKey(row.name, row.depth, trace.store(client.keep, row.origin))),
                    row.data,
                )

    def redo(name: str, number: int, look_up: LookUp) -> bool:
        return step.fresh or bool(step.redo_if and look_up(step.redo_if))

    groups = following and following.key
    version = deps.cache_key(
        content_hash(step.version, following and (following.version if groups else "rows"))
    ).hex()
    policy = Policy(tolerate=text.Tolerance(percent=100 * step.skips_errors))
    if step.calls_model:
        policy = replace(policy, concurrency=min(step.concurrency or 1 << 30, client.limits.concurrency))
    # --timeout and --rate are for each request, of which a call can make thousands.
    fixed_policy = ["rate", "timeout", "concurrency"] if step.calls_model else ["rate"]
    if step.only_reads:  # threads would slow it down
        fixed_policy.append("concurrency")
    if step.key is one_group and not step.skips_errors:
        fixed_policy.append("tolerate")  # to skip the one call that has all the rows would leave no result
    return Stage(
        step.name,
        each,
        call,
        reducers.collect if groups else None,
        policy,
        map_version=version,
        reduce_version="collect",
        costly=step.calls_model,
        redo=redo if step.fresh or step.redo_if else None,
        dependencies=step.dependencies,
        sees_failures=step.sees_failures,
        fixed_policy=tuple(fixed_policy),
    )


def depth(rows: Iterator[tuple[Any, Any]]) -> int:
    """Return the most levels of model answers below any row of a result."""
    return max((trace.ResultKey(*key).depth for key, _ in rows), default=0)


def run_in_memory(
    steps: Sequence[Step],
    rows: Iterable[Row],
    client: ModelClient,
    failed: Callable[[Step, str, Exception], None],
) -> list[Row]:
    """Run steps inside this call, without the engine: for --dry-run, and for what a retriever indexes."""

    def attempt(step: Step, name: str, function: Callable[[], Iterable[Any]]) -> list[Any]:
        try:
            return list(function())
        except MrtreeError:
            raise
        except Exception as error:
            failed(step, name, error)
            return []

    def apply(step: Step, call: tuple[str, Any]) -> list[Row]:
        return attempt(step, call[0], partial(step.apply, call[1]))

    for step in steps:
        calls: Iterable[tuple[str, Any]] = ((row.name, row) for row in rows)
        if step.key:
            groups: dict[Any, list[Row]] = {}
            for row in rows:
                for key in attempt(step, row.name, partial(map, step.key, [row])):
                    groups.setdefault(key, []).append(row)
            calls = [(trace.name_of(key), groups[key]) for key in in_order(groups)]
        side_by_side = step.calls_model and not step.key  # a group's own requests use the threads
        results = (client.threads.map if side_by_side else map)(partial(apply, step), calls)
        rows = [row for result in results for row in result]
    return list(rows)
