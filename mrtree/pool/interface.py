"""The public `map`, `imap` and `Pool`: their arguments, and the life of a pool's workers."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from itertools import count, islice
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from mrtree import api, engines
from mrtree.errors import MrtreeError, UsageError

if TYPE_CHECKING:
    from mrtree.api import StrPath
    from mrtree.job import Job, Pairs
    from mrtree.options import Options
    from mrtree.pool.dispatcher import Dispatcher
    from mrtree.pool.results import Receiver, Results
    from mrtree.pool.running_map import Pace, RunningMap
    from mrtree.pool.saved_calls import Stores
    from mrtree.result import Result

T = TypeVar("T")
K = TypeVar("K")
R = TypeVar("R")

_OF_WORKERS = ("workers", "memory", "engine", "address", "client")  # fixed when the workers start
_OF_CALLS = (
    *("retries", "timeout", "concurrency", "rate", "tolerate", "allow_incomplete", "limit"),
    *("name", "state_dir", "fresh", "depends", "progress", "quiet", "setup", "shared"),
)
_SMALL_MAP = 1000  # items
_INSTEAD = MappingProxyType(
    {
        "apply": "pool.starmap(f, [arguments])[0]",
        "apply_async": "pool.imap_unordered(f, items), or pool.starmap(f, arguments)",
        "map_async": "pool.imap(f, items), which returns at once",
        "starmap_async": "pool.imap(lambda arguments: f(*arguments), items), which returns at once",
    }
)


def map(f: Callable[..., R], items: Iterable[Any], chunksize: int | None = None, **options: Any) -> list[R]:
    """Call `f` with each item, in worker processes, and return the results in order.

    If calls fail, all the others finish, and then `Incomplete` is raised. With `name=`, finished calls are
    stored, and the same call again does only what is missing.
    """
    with Pool(**options) as pool:
        return pool.map(f, items, chunksize)


def imap(
    f: Callable[..., R], items: Iterable[Any], chunksize: int | None = None, **options: Any
) -> Results[R]:
    """Like `map`, but yield the results. Only a window of `items` is read ahead, so they may be endless."""
    with ExitStack() as on_error:
        pool = on_error.enter_context(Pool(**options))
        results = pool.imap(f, items, chunksize)
        results.on_end = pool.terminate
        on_error.pop_all()
    return results


class Pool:
    """Worker processes that last, with the methods of `multiprocessing.Pool` and mrtree's own.

    `options` choose the workers, and are the defaults for every call. Any thread may use a pool.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        **options: Any,
    ) -> None:
        _check_names(options, (*_OF_WORKERS, *_OF_CALLS))
        for label, number in ("processes", processes), ("maxtasksperchild", maxtasksperchild):
            _check_positive(label, number)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a function, not {initializer!r}")
        if processes and options.setdefault("workers", processes) != processes:
            raise UsageError("processes and workers are the same thing; give one of them")
        self._options, self._most_tasks = options, maxtasksperchild
        self._ids, self._owner, self._open = count(), os.getpid(), True
        self._last_pace: tuple[object, Pace | None] = None, None
        self._refreshed: set[str] = set()
        self._stores: Stores | None = None
        self._lock = threading.Lock()
        with ExitStack() as resources:
            self._dispatcher = self._start(resources, initializer, tuple(initargs))
            self._end = weakref.finalize(self, _end, self._owner, self._dispatcher, resources.pop_all())

    def _start(
        self, resources: ExitStack, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
    ) -> Dispatcher:
        # The fork server's imports take as long as ours, so it starts first.
        is_local = self._options.get("engine") in (None, "local") and self._options.get("client") is None
        server = resources.enter_context(closing(engines.ForkServer(for_maps=True))) if is_local else None

        from mrtree.pool.dispatcher import Dispatcher
        from mrtree.pool.local_modules import LocalModules
        from mrtree.worker.initializer import Initializer
        from mrtree.worker.wire import Start

        self._modules = LocalModules()
        call = api.parse_call(self._options)
        inline = call.options.engine == "inline"
        with api.pickling("the initializer"):
            self._initializer = Initializer(initializer, initargs, runs_here=inline)
        if inline and initializer:
            initializer(*initargs)
        multiprocessing = sys.modules.get("multiprocessing")
        start = Start(
            in_pool=True,
            folder=os.getcwd(),
            path=list(sys.path),
            initializer=self._initializer.payload,
            most_tasks=self._most_tasks,
            authkey=bytes(multiprocessing.current_process().authkey) if multiprocessing else b"",
        )
        engine = resources.enter_context(engines.started(call.options, call.client, "", server, start))()
        return Dispatcher(engine, inline)

    def map(
        self, func: Callable[..., R], iterable: Iterable[Any], chunksize: int | None = None, **options: Any
    ) -> list[R]:
        """Return `func(item)` for each item, in order. `chunksize` is best left out, to be set by timing."""
        return self._map(func, iterable, chunksize, options, unpacks=False)

    def starmap(
        self,
        func: Callable[..., R],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        **options: Any,
    ) -> list[R]:
        """Return `func(*item)` for each item, in order."""
        return self._map(func, iterable, chunksize, options, unpacks=True)

    def imap(
        self, func: Callable[..., R], iterable: Iterable[Any], chunksize: int | None = None, **options: Any
    ) -> Results[R]:
        """Yield `func(item)` for each item, in order, with None for an item that failed."""
        return self._imap(func, iterable, chunksize, options, ordered=True)

    def imap_unordered(
        self, func: Callable[..., R], iterable: Iterable[Any], chunksize: int | None = None, **options: Any
    ) -> Results[R]:
        """Yield `func(item)` for each item that succeeds, as the calls end."""
        return self._imap(func, iterable, chunksize, options, ordered=False)

    def mapreduce(
        self,
        items: Iterable[T],
        mapper: Callable[..., Pairs[K]],
        reducer: Callable[[K, list[Any]], R],
        combiner: Callable[[K, list[Any]], Any] | None = None,
        **options: Any,
    ) -> dict[K, R]:
        """`mrtree.mapreduce`, on these workers. Other calls on the pool wait until it ends."""
        options = self._with_defaults(options)
        # The items are read first, since they may come from this very pool.
        items = _as_sequence(items, options.get("limit"))
        return api.mapreduce_on(self._workers(), items, mapper, reducer, combiner, options)

    def run(self, job: Job[K, R], inputs: StrPath | Iterable[StrPath] = (), **options: Any) -> Result[K, R]:
        """`mrtree.run`, on these workers. Other calls on the pool wait until it ends."""
        return api.run_on(self._workers(), job, inputs, self._with_defaults(options))

    def close(self) -> None:
        """Take no more calls. Those in progress go on."""
        self._open = False

    def join(self) -> None:
        """Wait for the calls in progress, and then for the workers to exit. Call `close` first."""
        if self._open:
            raise UsageError("Pool is still running; call close() or terminate() before join()")
        try:
            for active in (maps := self._dispatcher.maps):
                active.reads_all = True
            self._dispatcher.wake()
            for active in maps:
                while self._dispatcher.inline and not active.has_ended:
                    self._dispatcher.turn()
                active.ended.wait()
        finally:
            self.terminate()

    def terminate(self) -> None:
        """Stop the workers now. A busy one is killed; an idle one closes its files and runs `atexit`."""
        self._open = False
        self._end()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("a pool cannot be pickled or passed to another process")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            advice = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise AttributeError(f"mrtree.Pool has no {name}{advice}")

    def _check_open(self) -> None:
        if os.getpid() != self._owner:
            raise UsageError("this pool belongs to the parent process; make a new one after a fork")
        if not self._open:
            raise UsageError("Pool not running: it has been closed")

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        self._check_open()
        if fixed := [name for name in _OF_WORKERS if name in options]:
            raise UsageError(f"{fixed[0]} is fixed when the workers start; pass it to Pool()")
        merged = self._options | options
        # A pool's own fresh=True must not make each of its calls drop the results of the one before.
        if merged.get("fresh") and "fresh" not in options and (name := merged.get("name")):
            merged["fresh"] = name not in self._refreshed
            self._refreshed.add(name)
        return merged

    def _workers(self) -> api.PoolWorkers:
        return api.PoolWorkers(self._dispatcher.borrowed, self._initializer.dumps, self._initializer.version)

    def _map(
        self, func: Any, items: Iterable[Any], chunksize: int | None, options: dict[str, Any], unpacks: bool
    ) -> list[Any]:
        _check_names(options, (*_OF_WORKERS, *_OF_CALLS))
        options = self._with_defaults(options)
        items = _as_sequence(items, options.get("limit"))
        with self._new_map(func, chunksize, options, unpacks) as (active, parsed):
            active.items, active.pace = items, self._pace_of(func, items, active.pace)
        return self._receiver(active, parsed).as_list(len(items))

    def _imap(
        self, func: Any, items: Iterable[Any], chunksize: int | None, options: dict[str, Any], ordered: bool
    ) -> Results[Any]:
        from mrtree.pool.results import Results
        from mrtree.pool.running_map import ItemReader, snapshot

        if isinstance(items, Iterator):
            items = (snapshot(item) for item in items)
        _check_names(options, (*_OF_WORKERS, *_OF_CALLS))
        with self._new_map(func, chunksize, self._with_defaults(options), False) as (active, parsed):
            active.items = ItemReader(islice(items, parsed.limit), self._dispatcher.wake)
        return Results(self._receiver(active, parsed), ordered, self)

    def _pace_of(self, func: object, items: Sequence[Any], unknown: Pace) -> Pace:
        """Return the pace of the last map if it had the same code and this one is too small to measure."""
        code, (last, pace) = getattr(func, "__code__", None) or id(func), self._last_pace
        if code != last or len(items) > _SMALL_MAP or not pace:
            pace = unknown
        self._last_pace = code, pace
        return pace

    def _receiver(self, active: RunningMap, options: Options) -> Receiver:
        from mrtree.pool.results import Receiver

        self._dispatcher.add(active)
        return Receiver(active, self._dispatcher, options)

    @contextmanager
    def _new_map(
        self, func: Any, chunksize: int | None, given: dict[str, Any], unpacks: bool
    ) -> Iterator[tuple[RunningMap, Options]]:
        """Make a map that has no items yet. Its files are closed when it ends, or if the `with` fails."""
        from mrtree.plan.stage import Policy
        from mrtree.pool.running_map import RunningMap
        from mrtree.worker.wire import Definition

        if not callable(func):
            raise UsageError(f"the first argument must be a function, not {func!r}")
        _check_positive("chunksize", chunksize)
        call = api.parse_call(given)
        options = call.options
        if options.timeout and options.engine == "inline":
            raise UsageError("timeout needs a worker to stop, so it cannot go with engine='inline'")
        if options.depends and not options.name:
            raise UsageError("depends says when stored results are stale, so it needs a name")
        with api.pickling("the function"):
            payload, modules = self._initializer.dumps((func, call.setup, unpacks))
        definition = Definition(payload, os.getcwd(), list(sys.path), apart=bool(options.name))
        chunksize = chunksize or (1 if self._most_tasks else None)
        active = RunningMap(
            next(self._ids), definition, Policy().given(options), chunksize, files := ExitStack()
        )
        active.module_paths = self._modules.reloaded()
        with ExitStack() as on_error:
            on_error.push(files)
            if options.name or call.progress:
                self._add_progress(active, files, call, (func, call.setup, call.shared, unpacks), modules)
            if call.shared:
                active.shared = _share(call.shared, files)
            yield active, options
            on_error.pop_all()

    def _add_progress(
        self,
        active: RunningMap,
        files: ExitStack,
        call: api.CallOptions,
        code: object,
        modules: tuple[str, ...],
    ) -> None:
        """Give a map its view and, if it has a name, its store."""
        from mrtree.pool.progress import MapProgress
        from mrtree.pool.saved_calls import SavedCalls, Stores, version_of
        from mrtree.store.jobs import state_folder
        from mrtree.store.opening import FORMAT
        from mrtree.store.records import JobRecord, StageRecord

        options, database, generation = call.options, None, ""
        if options.name:
            version, paths = version_of(code, self._initializer.version(code), modules, options)
            active.module_paths = [*paths, *self._modules.paths()]  # results are stored under the files' text
            with self._lock:
                self._stores = self._stores or Stores()
            folder = os.fspath(state_folder(options.state_dir) / options.name)
            database, generation = store = files.enter_context(self._stores.opened(folder, options.fresh))
            active.saved = SavedCalls(store, version)
        record = JobRecord(
            *(options.name or "map", "pickle", "map", {}, asdict(options), os.getcwd(), os.urandom(8).hex()),
            *(generation, "", {}, [StageRecord("map", "object", [], False, "item", depth=1)], "pairs", []),
            uses_model=False,
            started=time.time(),
            depth=1,
            format=FORMAT,
            from_python=True,
        )
        active.progress = MapProgress(
            record, active.policy.tolerate, files.enter_context(call.view()), database
        )


def _end(owner: int, dispatcher: Dispatcher, resources: ExitStack) -> None:
    """Stop a pool's workers. This also runs when the pool is collected, in any thread, and at exit."""
    if os.getpid() != owner:
        return
    if dispatcher.is_current_thread:
        threading.Thread(target=_end, args=(owner, dispatcher, resources)).start()
        return
    with resources:
        dispatcher.stop()


def _share(make: Callable[[], Any], files: ExitStack) -> str:
    import tempfile

    from mrtree.worker import shared_data
    from mrtree.worker.errors import explain

    path = (
        f"{files.enter_context(tempfile.TemporaryDirectory(prefix='mrtree-'))}/shared-{os.urandom(8).hex()}"
    )
    try:
        shared_data.write(make(), path)
    except Exception as error:
        raise MrtreeError(f"shared failed: {explain(error).error}") from error
    return path


def _as_sequence(items: Iterable[T], limit: object) -> Sequence[Any]:
    _check_positive("limit", limit)
    assert isinstance(limit, int | None)
    return items[:limit] if isinstance(items, range) else list(islice(items, limit) if limit else items)


def _check_positive(label: str, number: object) -> None:
    if number is not None and (not hasattr(number, "__index__") or number < 1):  # type: ignore[operator]
        raise UsageError(f"{label} must be a whole number of at least 1, not {number!r}")


def _check_names(options: dict[str, Any], known: tuple[str, ...]) -> None:
    if unknown := sorted(options.keys() - known):
        raise UsageError(
            f"a pool or a map takes no option {unknown[0]!r}; it takes {', '.join(sorted(known))}"
        )
