"""Starting worker processes. This imports next to nothing, so that they start while mrtree still loads."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import multiprocess

_THREAD_LIMITS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS VECLIB_MAXIMUM_THREADS NUMEXPR_NUM_THREADS "
    "POLARS_MAX_THREADS"
)
_WARM = 2
_starting = threading.Lock()


class Launched(NamedTuple):
    process: Any
    connection: Any
    lifeline: Any  # when this closes, the worker and all that it started are killed


_spare: list[Launched] = []


@contextmanager
def warm(workers: int | None, job: str) -> Iterator[None]:
    """Have the first workers ready by the time that the job is loaded and its inputs are listed."""
    try:
        _spare.extend(_launch(job) for _ in range(min(workers or _WARM, _WARM)))
        yield
    finally:
        while _spare:
            process, connection, lifeline = _spare.pop()
            process.kill()
            process.join()
            for resource in process, connection, lifeline:
                resource.close()


def take() -> Launched:
    try:
        return _spare.pop(0)
    except IndexError:
        return _launch()


def _launch(job: str = "") -> Launched:
    context = multiprocess.get_context("spawn")
    ours, theirs = context.Pipe()
    watched, lifeline = context.Pipe(duplex=False)
    process = context.Process(target=_enter, args=(theirs, watched, job), name="mrtree-worker")
    with _as_a_worker_needs():
        process.start()
    theirs.close()
    watched.close()
    return Launched(process, ours, lifeline)


def _enter(connection: Any, lifeline: Any, job: str) -> None:
    # Tables are millions of objects with no cycles, and the collector would walk them again and again.
    gc.set_threshold(200_000, 50, 100)

    from mrtree.worker import process

    process.main(connection, lifeline, job)


@contextmanager
def _as_a_worker_needs() -> Iterator[None]:
    """Spawning passes on this process's environment, and would import its main script again."""
    wanted = {name: "1" for name in _THREAD_LIMITS.split() if name not in os.environ} | {
        "PYTHONHASHSEED": "0"
    }
    with _starting:
        before, main = {name: os.environ.get(name) for name in wanted}, sys.modules["__main__"]
        os.environ.update(wanted)
        sys.modules["__main__"] = ModuleType("__main__")
        # Until it leads its own group, a worker would get the terminal's Ctrl-C.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            yield
        finally:
            sys.modules["__main__"] = main
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
