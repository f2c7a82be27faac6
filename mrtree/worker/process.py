"""A worker process, from the inside: it loads jobs, runs tasks, and exits in good order.

The main thread takes messages in order and runs tasks, so a mapper can use signals and thread-bound objects
such as a SQLite connection. A second thread reads the socket, so replies arrive while a task is running.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import io
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from importlib import invalidate_caches
from queue import SimpleQueue
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from mrtree.deps.modules import Importer, is_local
from mrtree.errors import MrtreeError
from mrtree.worker.errors import exception_sender
from mrtree.worker.guard import Guard, current_guard, flush_streams
from mrtree.worker.link import CURSOR_BYTES, DEADLINE, PHASE, SETTING_UP, Cursor, Link, take_prints
from mrtree.worker.messages import Fatal, FunctionTask, Ready, StageTask
from mrtree.worker.preload import import_early
from mrtree.worker.wire import CLOCK, Begin, End, Forget, Start, Stop, WorkerEnd

if TYPE_CHECKING:
    from mrtree.plan.stage import ModuleSources
    from mrtree.worker.calls import CallRunner
    from mrtree.worker.state import WorkerState

_THREAD_EXIT_WAIT = 0.25  # seconds for idle threads to end, once they have been told to


def main(lifeline: int, connection: int, cursor: int, prints: int, stack: int, *outputs: int) -> NoReturn:
    """Serve the supervisor until it says to stop. The arguments are file descriptors.

    `outputs` are the caller's stdout and stderr, for calls that belong to no run. Without them, and in a run,
    what is printed goes to `prints`.
    """
    for fd in connection, cursor, prints, stack, *outputs:
        os.set_inheritable(fd, False)
    _die_with_server(lifeline)
    faulthandler.enable(stack)
    # Tables are millions of objects with no cycles, and the collector would walk them again and again.
    gc.set_threshold(200_000, 50, 100)
    gc.enable()
    memory = mmap.mmap(cursor, CURSOR_BYTES)
    _Worker(socket.socket(fileno=connection), Cursor(memory), prints, outputs or (prints, prints)).serve()


def _die_with_server(lifeline: int) -> None:
    """Lead a process group, and leave a shell in it that kills the group when the lifeline closes.

    A thread could not do this while C code holds the GIL, and PR_SET_PDEATHSIG would spare grandchildren.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, this does not pass to a mapper's commands
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a pool's workers print from outside the terminal's group
    for fd in range(3):
        os.dup2(null := os.open(os.devnull, os.O_RDWR), fd)
        if null > 2:
            os.close(null)
    script = "exec 3<&0; (trap '' HUP INT TERM; read _ <&3; kill -KILL 0) &"
    actions = [(os.POSIX_SPAWN_DUP2, lifeline, 0)]
    os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", script], {}, file_actions=actions), 0)
    os.close(lifeline)


class _Worker:
    def __init__(
        self, connection: socket.socket, cursor: Cursor, prints: int, outputs: Iterable[int]
    ) -> None:
        self._wire, self._cursor, self._prints = WorkerEnd(connection), cursor, prints
        self._outputs = tuple(outputs)
        slots = cursor.slots
        self._guard = Guard(lambda: slots[CLOCK] / 1e9, partial(slots.__setitem__, DEADLINE))
        self._guard.install()
        self._guard.write_to(*self._outputs)
        current_guard.set(self._guard)
        self._inbox: SimpleQueue[Callable[[], Any]] = SimpleQueue()
        self._in_pool = self._has_run = False
        self._calls: CallRunner | None = None
        # These belong to the current run.
        self._link = self._new_link()
        self._state: WorkerState | None = None
        self._context = copy_context()
        self._run = ExitStack()

    def _new_link(self, look_up: Any = None) -> Link:
        link = Link(self._send, self._cursor, look_up, partial(take_prints, self._prints))
        link.guard = self._guard
        return link

    def _send(self, message: Any) -> None:
        self._guard.leave_if_forked()
        self._wire.send(message)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, name="mrtree-listener", daemon=True).start()
        while True:
            self._reporting_errors(lambda: self._obey(self._inbox.get()()))

    def _listen(self) -> None:
        def listen() -> None:
            with suppress(OSError):
                for is_reply, message in self._wire:
                    if is_reply:
                        self._link.answer(message())
                    else:
                        self._inbox.put(message)
                    del message  # it may be large
            os._exit(1)

        self._reporting_errors(listen)

    def _reporting_errors(self, function: Callable[..., object], *arguments: Any) -> bool:
        """Call a function, and return whether it succeeded. Its error is sent as one that stops the job."""
        try:
            function(*arguments)
        except BaseException as error:
            self._guard.leave_if_forked(error)
            if isinstance(error, MemoryError):
                os._exit(12)  # a death like any other, so that the guilty call is found
            if not isinstance(error, MrtreeError):
                error = MrtreeError(f"a worker failed; this is a bug in mrtree:\n{traceback.format_exc()}")
            elif type(error).__module__ != MrtreeError.__module__:
                error = MrtreeError(str(error))
            self._wire.send(Fatal(error))
            return False
        return True

    def _obey(self, message: Any) -> None:
        match message:
            case Start():
                self._start(message)
            case Begin():
                self._context = copy_context()
                self._context.run(self._begin, message)
            case End():
                self._end()
                self._send(Ready())
            case Stop():
                self._exit()
            case Forget(function):
                if self._call_runner().forget(function):
                    _flush_files()
            case StageTask() | FunctionTask() if not self._state:
                pass  # the job did not load, which has been reported
            case StageTask() if message.concurrency and self._state:
                work = partial(self._context.copy().run, self._reporting_errors, self._state.run, message)
                threading.Thread(target=work, name="mrtree-task", daemon=True).start()
            case StageTask() | FunctionTask() if self._state:
                self._context.run(self._state.run, message)
                self._guard.restore()
            case _:
                self._call_runner().run(message)

    def _call_runner(self) -> CallRunner:
        if not self._calls:
            from mrtree.worker.calls import CallRunner

            self._calls = CallRunner(self._new_link(), self._guard)
        return self._calls

    def _start(self, start: Start) -> None:
        sys.argv[:] = start.argv
        self._in_pool = start.in_pool
        if start.in_pool:
            from mrtree.worker import initializer

            self._guard.enter(start.folder)
            self._call_runner()
            if not self._reporting_errors(initializer.run, start, self._guard):
                os._exit(1)  # no call may run without it
        else:
            import_early(start.job)
            gc.freeze()  # these are all libraries' objects, which need not be walked when the worker ends
        self._send(Ready())

    def _begin(self, begin: Begin) -> None:
        from mrtree import formats
        from mrtree.store.database import Database
        from mrtree.worker.state import WorkerState

        config, guard, run = begin.config, self._guard, self._run
        guard.write_to(self._prints, self._prints)
        run.callback(guard.write_to, *self._outputs)
        guard.enter(config.folder)
        sys.path[:] = config.path
        for name, value in config.env.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if self._has_run and not self._in_pool:  # a pool's modules keep what its initializer set
            _forget_job()
        self._has_run = True
        run.callback(_remove_importers)
        _offer_to_children(config.sources, begin.scratch)
        look_up = None
        if config.store:
            run.callback((database := Database(config.store, readonly=True)).close)
            look_up = database.get_all
        self._link = self._new_link(look_up)
        plan = config.spec.load(config.options, config.sources).plan
        guard.restore()
        if any(stage.setup for stage in plan.stages) or not self._in_pool:
            run.callback(_flush_files)
        # Relative input names would mean nothing in the folder that `setup` changed to.
        if not formats.mode(plan.stages[0].each).reads_files:
            guard.keeps_folder = lambda: self._cursor.slots[PHASE] == SETTING_UP
            run.callback(setattr, guard, "keeps_folder", lambda: False)
        if config.spec.modules:  # the job came as a pickle, from a caller that can catch an exception
            guard.on_failure = exception_sender(self._send)
            run.callback(setattr, guard, "on_failure", None)
        self._state = WorkerState(plan, config, self._link, begin.slot, begin.scratch)
        formats.import_reader(config.first_input, plan.stages[0].each)
        self._link.take_prints()  # those of the job file's import, which belong to no shard
        self._send(Ready())

    def _end(self) -> None:
        if self._state:
            self._context.run(self._state.close)
        self._state, self._context, self._link = None, copy_context(), self._new_link()
        self._run.close()

    def _exit(self) -> NoReturn:
        """Do what Python does when a script ends, which a forked `multiprocess` child otherwise skips."""
        try:
            self._end()
            if self._calls:
                self._calls.close()
            if not _has_hung_calls():
                threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
            _flush_files()
            for namespace in _user_namespaces():
                for name in reversed(list(namespace)):
                    if not callable(namespace[name]) and not isinstance(namespace[name], ModuleType):
                        namespace[name] = None
            gc.collect()
            flush_streams()
        finally:
            os._exit(0)


def _has_hung_calls() -> bool:
    """Return whether a thread is still in a call that timed out. Waiting for it might never end."""
    threads = [it for it in threading.enumerate() if it.name.startswith("mrtree-call")]
    deadline = time.monotonic() + _THREAD_EXIT_WAIT
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return any(it.is_alive() for it in threads)


def _user_namespaces() -> list[dict[str, Any]]:
    """Return the globals of the user's modules and of the functions that were copied to this worker."""
    found = (it for it in gc.get_objects() if type(it) is dict and "__builtins__" in it)
    return [it for it in found if it.get("__name__") == "__main__" or is_local(str(it.get("__file__")))]


def _flush_files() -> None:
    """Flush every file that this worker has opened. The collector could close one's layers out of order."""
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if issubclass(kind, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom)
    }
    for file in [it for it in objects if type(it) in kinds]:
        with suppress(Exception):
            file.flush()


def _forget_job() -> None:
    """Drop the last run's local modules, so that the next run imports its own. Libraries stay imported."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and is_local(str(vars(module).get("__file__"))):
            del sys.modules[name]
    invalidate_caches()


def _remove_importers() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Importer)]


def _offer_to_children(sources: ModuleSources, scratch: str) -> None:
    """Let a spawned child of a mapper import the job file, which has a module name unlike its file name."""
    for name, (path, source) in sources.items():
        if name.rpartition(".")[2] not in path.removesuffix(".py").split("/")[-2:]:
            os.makedirs(folder := f"{scratch}/modules", exist_ok=True)
            with open(f"{folder}/{name}.py", "w") as file:
                file.write(f"__file__ = {path!a}\nexec(compile({source!a}, __file__, 'exec'))\n")
            sys.path.append(folder)
