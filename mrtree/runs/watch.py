"""`--watch`: runs a job again, on the same workers, whenever its inputs or its code change.

Each run is an ordinary one. A file event only wakes the loop, which then lists and stamps the inputs to see
whether any changed. It also does that at intervals, for what sends no events: URLs, network file systems,
and the targets of links.
"""

from __future__ import annotations

import glob
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from typing import TYPE_CHECKING

from xxhash import xxh3_128

from mrtree import formats
from mrtree.deps import files, modules, versions
from mrtree.errors import AlreadyRunning, MrtreeError, UsageError, exit_code
from mrtree.options import Options
from mrtree.plan.events import Notice, View
from mrtree.plan.stage import JobSpec, LoadedJob
from mrtree.runs import commands, delivery, prepare
from mrtree.sources import inputs as sources
from mrtree.sources.folders import is_glob
from mrtree.sources.urls import is_url
from mrtree.store.jobs import state_folder

if TYPE_CHECKING:
    from mrtree.engines import Engine

# Calls an action with a new view, and shows the error that ends it, unless that is of a given type. Then it
# raises the error. It returns the exit code that the action would have by itself.
Attempt = Callable[[Callable[[View], None], tuple[type[Exception], ...]], int]

_SHORTEST_POLL, _SHORTEST_REMOTE_POLL = 2.0, 5.0  # seconds
_POLL_PER_CPU_SECOND = 300  # so that polling takes a third of a percent of one core
_QUIET_MS, _LONGEST_BURST_MS = 40, 500  # events are reported when they pause, or have gone on this long


def watch(spec: JobSpec, inputs: Sequence[str], options: Options, engine: Engine, attempt: Attempt) -> None:
    """Run a job after every change, until a signal arrives. Only a refused first run ends it sooner."""
    manifest = options.manifest
    is_pipe = manifest and os.path.exists(manifest) and not os.path.isfile(manifest)
    if "-" in (*inputs, manifest) or is_pipe:
        raise UsageError("stdin or a pipe can be read only once, so it cannot go with --watch")
    with closing(_Watcher(spec, inputs, options, engine)) as watcher:
        code = attempt(watcher.run, (UsageError, AlreadyRunning))
        while True:
            attempt(lambda view: view(Notice("Watching for changes. Press Ctrl-C to stop.")), ())
            watcher.wait(retry=code == exit_code(AlreadyRunning()))
            code = attempt(watcher.run, ())


@dataclass
class _Places:
    """The local folders in which a change may matter."""

    trees: set[str] = field(default_factory=set)  # with all that is below them
    folders: set[str] = field(default_factory=set)  # only for their entries that are in `names`
    names: set[str] = field(default_factory=set)

    def add(self, path: str) -> None:
        """Add a file, a folder, or a path at which one may appear."""
        if is_url(path):
            return
        if os.path.isdir(path):
            self.trees.add(os.path.realpath(path))
        for spelling in {os.path.abspath(path), os.path.realpath(path)}:
            self.add_files([spelling])

    def add_files(self, paths: Iterable[str]) -> None:
        for folder, name in map(os.path.split, paths):
            self.folders.add(folder or ".")
            self.names.add(name)


class _Watcher:
    """Runs the job, and remembers the state of its inputs and its code when that run began."""

    def __init__(self, spec: JobSpec, inputs: Sequence[str], options: Options, engine: Engine) -> None:
        self._spec, self._inputs, self._options, self._engine = spec, inputs, options, engine
        self._own_modules = set(sys.modules)
        self._events = _FileEvents()
        self._loaded: LoadedJob | None = None  # the last version of the job that could be loaded
        self._is_broken = False  # whether the present version could not be
        self._module_paths: set[str] = set()  # of every version, since a removed module may come back
        self._inputs_seen: object = None
        self._code_seen: object = None
        self._listed = _Places()  # of the inputs that a manifest or a sweep names
        self._poll = _SHORTEST_POLL

    def close(self) -> None:
        self._events.close()

    def run(self, view: View) -> None:
        loaded, options = self._load(view), self._options
        self._options = replace(options, fresh=False)  # that is for the first run only
        commands.start_loaded(loaded, self._inputs, options, self._engine, view)

    def _load(self, view: View) -> LoadedJob:
        """Load the job as it is now, and start watching all that it reads."""
        has_new_code = self._code_seen != self._code_state()
        self._forget_modules()
        self._is_broken = True
        self._code_seen = self._code_state()
        try:
            self._loaded = prepare.load_to_run(self._spec, self._options)
            self._is_broken = False
            self._module_paths.update(path for path, _ in self._loaded.sources.values())
            self._code_seen = self._code_state()
            if has_new_code:  # otherwise `wait` has just looked
                self._inputs_seen = self._inputs_state()
        finally:
            if problem := self._events.follow(self._places(), self._ignored()):
                view(Notice(f"File events are not available ({problem}), so changes are polled for."))
        return self._loaded

    def _forget_modules(self) -> None:
        """Unload the user's modules, so that the next load reads them from disk."""
        for name in sys.modules.keys() - self._own_modules:
            if modules.is_local(getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""):
                del sys.modules[name]
        sys.meta_path[:] = [it for it in sys.meta_path if not isinstance(it, modules.Importer)]
        importlib.invalidate_caches()

    def wait(self, retry: bool) -> None:
        """Return when an input or the code has changed or, with `retry`, after a short while."""
        needless = 0  # wake-ups in a row that found no change
        while not self._is_edited():
            needless = needless + 1 if self._events.wait(_SHORTEST_POLL if retry else self._poll) else 0
            began = time.process_time()
            before, self._inputs_seen = self._inputs_seen, self._inputs_state()
            cost = time.process_time() - began
            self._poll = max(self._poll, _POLL_PER_CPU_SECOND * cost)
            if retry or before != self._inputs_seen or self._code_seen != self._code_state():
                return
            if needless > 2:  # a busy file that is no input must not keep a core busy
                time.sleep(min(5.0, 50 * cost))

    def _is_edited(self) -> bool:
        """Tell whether a module's file differs from what was loaded, as after an edit during the load."""
        loaded = self._loaded.sources.values() if self._loaded and not self._is_broken else ()
        for path, source in loaded:
            with suppress(OSError), open(path, "rb") as file:
                if file.read() != source:
                    return True
        return False

    # What is watched

    def _code_paths(self) -> list[str]:
        """Return the job's modules, scripts, programs and `depends` files."""
        loaded, target = self._loaded, self._spec.target
        paths = [*self._options.depends, *self._module_paths]
        if loaded:
            for dependency in versions.all_dependencies(loaded.plan).values():
                paths += getattr(dependency, "paths", ())
        # Which modules the job needs is not known, so take all that lie beside it.
        if os.path.isabs(target) and (
            not loaded or self._is_broken or modules.computes_imports(loaded.sources)
        ):
            folder = glob.escape(os.path.dirname(target))
            paths += [target, *glob.glob(f"{folder}/*.py"), *glob.glob(f"{folder}/*/*.py")]
        return sorted(set(paths))

    def _code_state(self) -> object:
        return files.stamps(self._code_paths())

    def _inputs_state(self) -> object:
        """Return a hash of the inputs' names and stamps, or the error that listing them gives."""
        if not self._loaded:
            return None
        hasher, self._listed = xxh3_128(), _Places()
        try:
            for names, stamps in self._stamped_pages(self._loaded):
                hasher.update("\0".join([*names, ""]).encode(errors="surrogatepass") + stamps)
        except (MrtreeError, OSError) as error:
            return str(error)
        return hasher.digest()

    def _stamped_pages(self, loaded: LoadedJob) -> Iterator[tuple[Sequence[str], bytes]]:
        plan, options, first = loaded.plan, self._options, loaded.plan.stages[0]
        if first.value_stamp:
            yield self._inputs, b";".join(map(first.value_stamp, self._inputs))
            return
        if options.members or plan.members:  # an archive's own stamp shows any change to its members
            options = replace(options, members=False, include=(), exclude=())
            loaded = loaded._replace(plan=replace(plan, members=False))
        reads_files = formats.mode(first.each).reads_files
        for page in prepare.listing_of(loaded, plan.inputs or self._inputs, options).pages():
            if is_url(page.root) or is_url(page.names[0]):
                self._poll = max(self._poll, _SHORTEST_REMOTE_POLL)
            elif reads_files and page.root == options.manifest:
                self._listed.add_files(page.names)
            yield page.names, page.stamps or (sources.stat(page.names).packed if reads_files else b"")

    def _places(self) -> _Places:
        places = _Places(set(), set(self._listed.folders), set(self._listed.names))
        for path in [*self._code_paths(), *filter(None, [self._options.manifest])]:
            places.add(path)
        if self._loaded and formats.mode((plan := self._loaded.plan).stages[0].each).reads_files:
            for argument in map(os.path.expanduser, plan.inputs or self._inputs):
                if is_glob(argument) and not is_url(argument) and not os.path.lexists(argument):
                    argument = "/".join(takewhile(lambda part: not is_glob(part), argument.split("/"))) or "."
                places.add(argument)
        return places

    def _ignored(self) -> Callable[[str], bool]:
        """Return a test for the paths of events that a run itself causes, or that cannot be inputs."""
        state = os.path.realpath(state_folder(self._options.state_dir)) + os.sep
        output = self._loaded and prepare.output_of(self._loaded, self._options)
        own = set(map(os.path.realpath, delivery.output_paths(output))) if output else set()
        hidden = self._options.hidden
        return lambda path: (
            path.startswith(state) or path in own or (not hidden and os.path.basename(path).startswith("."))
        )


class _FileEvents:
    """Receives file events in threads, also while a run is in progress."""

    def __init__(self) -> None:
        self._happened, self._stop = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._followed: object = None
        self._names: set[str] = set()
        self._ignored: Callable[[str], bool] = bool

    def follow(self, places: _Places, ignored: Callable[[str], bool]) -> str | None:
        """Watch these places from now on. Return the reason if that is not possible."""
        self._names, self._ignored = places.names, ignored
        trees, folders = _by_inode(places.trees), _by_inode(places.folders)
        if self._followed == (trees, folders):
            return None
        self.close()
        self._followed, self._stop = (trees, folders), threading.Event()
        try:
            for paths, recursive in (trees, True), (folders, False):
                if paths:
                    self._start(list(paths), recursive)
        except (OSError, RuntimeError, ValueError) as error:  # such as the system's limit on watches
            return str(error)
        return None

    def _start(self, paths: list[str], recursive: bool) -> None:
        import watchfiles

        def matters(path: str) -> bool:
            return os.path.basename(path) in self._names or (recursive and not self._ignored(path))

        events = watchfiles.watch(
            *paths,
            watch_filter=None,
            debounce=_LONGEST_BURST_MS,
            step=_QUIET_MS,
            stop_event=self._stop,
            rust_timeout=1,
            yield_on_timeout=True,
            recursive=recursive,
            ignore_permission_denied=True,
        )
        first = next(events)  # the watches are in place only from now on

        def receive() -> None:
            with suppress(OSError, RuntimeError, ValueError):  # polling goes on without it
                for changes in chain([first], events):
                    if any(matters(path) for _, path in changes):
                        self._happened.set()
            self._followed = None

        self._threads.append(thread := threading.Thread(target=receive, name="mrtree-watch", daemon=True))
        thread.start()

    def wait(self, seconds: float) -> bool:
        """Wait up to so long for an event. Return whether there was one since the last call."""
        happened = self._happened.wait(seconds)
        self._happened.clear()
        return happened

    def close(self) -> None:
        self._stop.set()
        while self._threads:
            self._threads.pop().join()


def _by_inode(folders: Iterable[str]) -> dict[str, int]:
    """Return the folders that exist. A watch follows the inode, so a replaced folder needs a new one."""
    found = {}
    for folder in folders:
        with suppress(OSError):
            found[folder] = os.stat(folder).st_ino
    return found
