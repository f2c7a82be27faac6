"""`run`, `mapreduce` and `scan`. Each is an ordinary run, of a job that goes to the workers as a pickle.

Most imports wait until the workers' fork server has been started, so that both import at the same time.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from mrtree import engines, views
from mrtree.errors import Incomplete, UsageError
from mrtree.options import Options
from mrtree.text import count, printable

if TYPE_CHECKING:
    from mrtree.job import Job, Pairs
    from mrtree.plan.events import Failure, View
    from mrtree.plan.stage import JobSpec, Plan
    from mrtree.result import Result

    Build = Job[Any, Any] | Callable[[Options], Plan]

__all__ = ["mapreduce", "run", "scan"]

T = TypeVar("T")
K = TypeVar("K")
R = TypeVar("R")

StrPath = str | os.PathLike[str]

_FOR_FILES = (
    "manifest null root include exclude hidden allow_empty each encoding delimiter split_size members "
    "columns sheet header names quote escape comment skip map_output prune"
)
_FOR_COMMAND_LINE = "watch stream"
_NOT_FOR_SCAN = "output format top tolerate allow_incomplete batch setup shared"
_SCAN_PARTS = 256


class PoolWorkers(NamedTuple):
    """A pool's lasting workers, as a run needs them."""

    engine: Callable[[], AbstractContextManager[engines.Engine]]
    dumps: Callable[[Any], tuple[bytes, tuple[str, ...]]]  # in place of `portable.dumps`
    version: Callable[[Any], bytes]  # of what a job sees in these workers beside its own pickle, or b""


class CallOptions(NamedTuple):
    """The keyword arguments of a library call: the command line's options, and those of the library alone."""

    options: Options
    progress: str | None
    quiet: bool
    client: object
    setup: Callable[..., Any] | None
    shared: Callable[[], Any] | None

    def view(self) -> AbstractContextManager[View]:
        if self.quiet:
            return nullcontext(lambda event: None)
        return views.open_view(self.progress or "none", sys.stderr)


def parse_call(given: Mapping[str, Any]) -> CallOptions:
    given = dict(given)
    progress, quiet, client, setup, shared = (given.pop(name, None) for name in CallOptions._fields[1:])
    if progress not in (None, *views.VIEWS):
        raise UsageError(f"progress must be one of {', '.join(views.VIEWS)}, not {progress!r}")
    if client is not None and (given.setdefault("engine", "dask") != "dask" or given.get("address")):
        raise UsageError("a Dask client takes the place of engine and address")
    for name, function in ("setup", setup), ("shared", shared):
        if function is not None and not callable(function):
            raise UsageError(f"{name} must be a function, not {function!r}")
    return CallOptions(Options.parse(given), progress, bool(quiet), client, setup, shared)


def run(job: Job[K, R], inputs: StrPath | Iterable[StrPath] = (), **options: Any) -> Result[K, R]:
    """Run a job on files, folders and globs.

    The options are the command line's, as in `workers=4` or `allow_incomplete=True`. The store is temporary
    unless `name` is given. Raises `Incomplete` if inputs fail.
    """
    return run_on(None, job, inputs, options)


def run_on(
    workers: PoolWorkers | None,
    job: Job[K, R],
    inputs: StrPath | Iterable[StrPath],
    options: Mapping[str, Any],
) -> Result[K, R]:
    from mrtree.job import Job

    if not isinstance(job, Job):
        raise UsageError(f"run takes a Job, not {job!r}")
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return _call("run", job, [os.fspath(path) for path in paths], None, options, workers)


def run_program(build: Build, inputs: Iterable[StrPath], **options: Any) -> Result[Any, Any]:
    """Like `run`, also for a function that builds a plan. Not public."""
    return _call("run", build, [os.fspath(input) for input in inputs], None, options)


@overload
def mapreduce(
    items: Iterable[T],
    mapper: Callable[[T], Pairs[K]],
    reducer: Callable[[K, list[Any]], R],
    combiner: Callable[[K, list[Any]], Any] | None = None,
    **options: Any,
) -> dict[K, R]: ...
@overload
def mapreduce(
    items: Iterable[T],
    mapper: Callable[[T, Any], Pairs[K]],
    reducer: Callable[[K, list[Any]], R],
    combiner: Callable[[K, list[Any]], Any] | None = None,
    **options: Any,
) -> dict[K, R]: ...
def mapreduce(
    items: Iterable[T],
    mapper: Callable[..., Pairs[K]],
    reducer: Callable[[K, list[Any]], R],
    combiner: Callable[[K, list[Any]], Any] | None = None,
    **options: Any,
) -> dict[K, R]:
    """Call `mapper` with each item, and `reducer` with each key and its values. The dict is in key order.

    With `setup=` or `shared=`, the mapper gets what that function made as a second argument.
    """
    return mapreduce_on(None, items, mapper, reducer, combiner, options)


def mapreduce_on(
    workers: PoolWorkers | None,
    items: Iterable[Any],
    mapper: Callable[..., Pairs[K]],
    reducer: Callable[[K, list[Any]], R],
    combiner: Callable[[K, list[Any]], Any] | None,
    options: Mapping[str, Any],
) -> dict[K, R]:
    from mrtree.job import Job

    if reducer is None:
        raise UsageError("mapreduce needs a reducer, such as mrtree.reducers.collect")
    options = dict(options)
    job = Job(mapper, reducer, combiner, setup=options.pop("setup", None), shared=options.pop("shared", None))
    try:
        result = _run_on_objects("mapreduce", job, items, options, workers)
    except Incomplete as error:
        error.result = error.result if error.result is None else dict(error.result.items())
        raise
    if len(answer := dict(result.items())) < len(result):
        raise UsageError(
            "the reducer yielded several rows for a key, which a dict cannot hold; return a list"
        )
    return answer


def scan(items: Iterable[T], op: Callable[[T, T], T], **options: Any) -> list[T]:
    """Return the running results of an associative `op`, as from `itertools.accumulate`.

    The items are cut into parts. One parallel pass finds each part's total, and a second one scans each part
    from the total of all before it.
    """
    from mrtree.job import Job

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


# A named call is stored under the hash of its job, which names `_total`, `_scanned` and `_of_objects`.


def _total(op: Callable[[T, T], T], part: list[T]) -> Pairs[None]:
    return [(None, reduce(op, part))]


def _scanned(op: Callable[[T, T], T], work: tuple[list[T], list[T]]) -> Pairs[None]:
    before, part = work
    return [(None, list(accumulate(before + part, op))[len(before) :])]


def _of_objects(job: Job[Any, Any], options: Options) -> Plan:
    from mrtree.job import compile_job

    return compile_job(job, options, "object")


def _run_on_objects(
    caller: str,
    job: Job[K, R],
    objects: Iterable[Any],
    options: Mapping[str, Any],
    workers: PoolWorkers | None = None,
) -> Result[K, R]:
    _refuse(caller, _FOR_FILES, options)
    return _call(caller, partial(_of_objects, job), [], iter(objects), options, workers)


def _refuse(caller: str, names: str, options: Mapping[str, Any]) -> None:
    for name in names.split():
        if options.get(name) or (name == "header" and options.get(name) is False):
            raise UsageError(f"{caller} takes no option {name}")


def _call(
    caller: str,
    build: Build,
    inputs: list[str],
    objects: Iterator[Any] | None,
    given: Mapping[str, Any],
    workers: PoolWorkers | None = None,
) -> Result[Any, Any]:
    _refuse(caller, _FOR_COMMAND_LINE, given)
    call = parse_call(given)
    options = call.options
    if call.setup or call.shared:
        raise UsageError(f"{caller} takes no option setup or shared; they are fields of the Job")
    for name in "format", "raw_cells", "shard_size":
        if getattr(options, name) and not (options.output or (options.map_output and name != "shard_size")):
            raise UsageError(f"{name} needs an output")
    with ExitStack() as stack:
        make_engine = None if workers else stack.enter_context(engines.started(options, call.client))

        from mrtree.result import Result
        from mrtree.runs import delivery, prepare, summary
        from mrtree.runs.runner import execute

        spec = _spec(caller, build, options, workers)
        if not options.name:
            options = replace(options, state_dir=stack.enter_context(_temporary_folder(options)))
        engine = make_engine() if make_engine else workers and stack.enter_context(workers.engine())
        assert engine
        view = stack.enter_context(call.view())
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
                message = summary.incomplete(record, failures, options, output)
                so_far = None if finished.run is None else Result[Any, Any](finished, options.top)
                first = next(failure.error for failure in failures if not failure.tolerated)
                own = (data for line, data in engine.exceptions.items() if first.startswith(line))
                raise Incomplete(message, record.id, failures, so_far) from unpickled(next(own, b""))
            if to:
                finished.deliver(to)
            result: Result[Any, Any] = Result(finished, options.top)
    if failed := [failure for failure in failures if not failure.tolerated]:
        warn_incomplete(len(failed), failed[0])
    return result


def unpickled(exception: bytes) -> BaseException | None:
    """Return a call's own exception, or None if it did not survive pickling."""
    import pickle

    try:
        found = pickle.loads(exception)
    except Exception:
        return None
    return found if isinstance(found, BaseException) else None


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` at the line of the user's code that called mrtree."""
    from mrtree.deps.modules import is_own

    frame, level = sys._getframe(), 1
    while frame.f_back and is_own(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), RuntimeWarning, stacklevel=level)


def warn_incomplete(failed: int, first: Failure) -> None:
    warn(f"the result is incomplete: {count(failed, 'call')} failed. The first: {first.place}: {first.error}")


@contextmanager
def pickling(what: str) -> Iterator[None]:
    """Turn an error in pickling `what` into advice."""
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to workers: {error}. It may use only what can be pickled; "
            "open a connection, a file or a lock inside a function, or in a setup function"
        ) from None


def _spec(caller: str, build: Build, options: Options, workers: PoolWorkers | None) -> JobSpec:
    from mrtree.blocks import codec, portable
    from mrtree.plan.stage import JobSpec

    with pickling("the job"):
        payload, modules = workers.dumps(build) if workers else portable.dumps(build)
        version = (
            portable.version(build, codec.MOVED) + (workers.version(build) if workers else b"")
            if options.name
            else b""
        )
    return JobSpec("pickle", caller, payload=payload, modules=modules, version=version)


def _temporary_folder(options: Options) -> AbstractContextManager[str]:
    import tempfile

    from mrtree.store.jobs import state_folder

    if parent := options.state_dir and state_folder(options.state_dir):
        os.makedirs(parent, 0o700, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="mrtree-", dir=parent or None)
