"""mrtree as a library. A call is a run like any other, of a job that goes to the workers as a pickle."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, chain, islice
from typing import Any, TypeVar

from mrtree import engines, views
from mrtree.blocks import portable
from mrtree.errors import Incomplete, UsageError
from mrtree.job import Job, Pairs, compile_job
from mrtree.options import Options
from mrtree.plan.events import View
from mrtree.plan.stage import JobSpec, Plan
from mrtree.result import Result
from mrtree.runs import delivery, prepare, summary
from mrtree.runs.runner import execute
from mrtree.store.jobs import state_folder

__all__ = ["Result", "mapreduce", "run", "scan"]

T = TypeVar("T")
K = TypeVar("K")
R = TypeVar("R")

StrPath = str | os.PathLike[str]
Build = Job[Any, Any] | Callable[[Options], Plan]

_FOR_FILES = "manifest null root include exclude hidden allow_empty each encoding delimiter split_size"
_NOT_FOR_SCAN = "output format top tolerate allow_incomplete"
_SCAN_PARTS = 256


def run(job: Job[K, R], inputs: StrPath | Iterable[StrPath] = (), **options: Any) -> Result[K, R]:
    """Run a job on files, folders and globs.

    The options are the command line's, as in `workers=4` or `allow_incomplete=True`. The store is temporary
    unless `name` is given. Raises `Incomplete` if inputs fail.
    """
    if not isinstance(job, Job):
        raise UsageError(f"run takes a Job, not {job!r}")
    return run_program(job, [inputs] if isinstance(inputs, str | os.PathLike) else inputs, **options)


def mapreduce(
    items: Iterable[T],
    mapper: Callable[[T], Pairs[K]],
    reducer: Callable[[K, list[Any]], R],
    combiner: Callable[[K, list[Any]], Any] | None = None,
    **options: Any,
) -> dict[K, R]:
    """Call `mapper` with each item, and `reducer` with each key and its values. The dict is in key order."""
    if reducer is None:
        raise UsageError("mapreduce needs a reducer, such as mrtree.reducers.collect")
    result = _run_on_objects("mapreduce", Job(mapper, reducer, combiner), items, options)
    if len(answer := dict(result.items())) < len(result):
        raise UsageError(
            "the reducer yielded several rows for a key, which a dict cannot hold; return a list"
        )
    return answer


def scan(items: Iterable[T], op: Callable[[T, T], T], **options: Any) -> list[T]:
    """The running results of an associative `op`, as from `itertools.accumulate`.

    The items are cut into parts. One parallel pass finds each part's total, and a second one scans each part
    from the total of all before it.
    """
    _refuse("scan", _NOT_FOR_SCAN, options)
    values = list(islice(items, Options.parse({"limit": options.pop("limit", None)}).limit))
    size = max(2, -(-len(values) // _SCAN_PARTS))
    parts = [values[start : start + size] for start in range(0, len(values), size)]
    first = options | ({"name": f"{options['name']}-totals"} if options.get("name") else {})
    totals = _run_on_objects("scan", Job[None, T](partial(_total, op)), parts[:-1], first).values()
    starts = chain([[]], ([total] for total in accumulate(totals, op)))
    second = Job[None, list[T]](partial(_scanned, op))
    scanned = _run_on_objects("scan", second, zip(starts, parts, strict=False), options)
    return list(chain.from_iterable(scanned.values()))


def _total(op: Callable[[T, T], T], part: list[T]) -> Pairs[None]:
    return [(None, reduce(op, part))]


def _scanned(op: Callable[[T, T], T], work: tuple[list[T], list[T]]) -> Pairs[None]:
    before, part = work
    return [(None, list(accumulate(before + part, op))[len(before) :])]


def run_program(build: Build, inputs: Iterable[StrPath], **options: Any) -> Result[Any, Any]:
    """`run`, also for what is not a `Job`. Not public."""
    return _call("run", build, [os.fspath(input) for input in inputs], None, options)


def _run_on_objects(
    caller: str, job: Job[K, R], objects: Iterable[Any], options: Mapping[str, Any]
) -> Result[K, R]:
    _refuse(caller, _FOR_FILES, options)
    return _call(caller, partial(_of_objects, job), [], iter(objects), options)


def _of_objects(job: Job[Any, Any], options: Options) -> Plan:
    return compile_job(job, options, "object")


def _refuse(caller: str, names: str, options: Mapping[str, Any]) -> None:
    for name in names.split():
        if options.get(name):
            raise UsageError(f"{caller} takes no option {name}")


def _call(
    caller: str, build: Build, inputs: list[str], objects: Iterator[Any] | None, given: Mapping[str, Any]
) -> Result[Any, Any]:
    given = dict(given)
    viewing = _view(given.pop("progress", None), given.pop("quiet", False))
    client = given.pop("client", None)
    if client is not None and (given.setdefault("engine", "dask") != "dask" or given.get("address")):
        raise UsageError("a Dask client takes the place of engine and address")
    options = Options.parse(given)
    if options.format and not options.output:
        raise UsageError("format needs an output")
    spec = _spec(caller, build, options)
    with _with_store(options) as options, engines.started(options, client) as make_engine, viewing as view:
        engine = make_engine()
        loaded = prepare.load_to_run(spec, options)
        output = options.output or loaded.plan.output
        to = delivery.destination(output, options, loaded.plan.shape) if output else None
        if objects is None:
            job = prepare.prepare(loaded, inputs, options, temporary=not options.name)
        else:
            job = prepare.prepare_objects(loaded, islice(objects, options.limit), options, not options.name)
        with execute(job, engine, view) as finished:
            record, failures = finished.record, list(finished.failures)
            if record.state != "complete" and not options.allow_incomplete:
                raise Incomplete(summary.incomplete(record, failures, options, output), record.id, failures)
            if to:
                finished.deliver(to)
            return Result(finished, options.top)


def _spec(caller: str, build: Build, options: Options) -> JobSpec:
    try:
        payload, modules = portable.dumps(build)
        version = portable.version(build) if options.name else b""
    except Exception as error:
        raise UsageError(
            f"the job cannot be sent to workers: {error}. Its functions may use only what can be pickled; "
            "open a connection, a file or a lock inside them, or in the job's setup"
        ) from None
    return JobSpec("pickle", caller, payload=payload, modules=modules, version=version)


@contextmanager
def _with_store(options: Options) -> Iterator[Options]:
    if options.name:
        yield options
        return
    if parent := options.state_dir and state_folder(options.state_dir):
        os.makedirs(parent, 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mrtree-", dir=parent or None) as folder:
        yield replace(options, state_dir=folder)


def _view(name: str | None, quiet: bool) -> AbstractContextManager[View]:
    if name not in (None, *views.VIEWS):
        raise UsageError(f"progress must be one of {', '.join(views.VIEWS)}, not {name!r}")
    return nullcontext(lambda event: None) if quiet else views.open_view(name or "none", sys.stderr)
