"""Engines run tasks. An engine places each task on a worker and carries messages; it decides nothing else.

local       worker processes on this machine       launcher    the process that forks them
inline      no workers, for debugging              process     one worker, seen from outside
dask/       worker processes on a Dask cluster     placement   which worker gets a task
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Protocol

from mrtree.engines.launcher import ForkServer, fill_standard_descriptors

__all__ = ["Engine", "ForkServer", "started"]

if TYPE_CHECKING:
    from mrtree.engines.placement import AnyTask, Handler
    from mrtree.options import Options
    from mrtree.plan.stage import Plan
    from mrtree.worker.messages import Reply, WorkerConfig
    from mrtree.worker.wire import Start


class Engine(Protocol):
    """Runs the tasks of one run at a time, from `begin` to `end`. Any number of runs may follow in turn."""

    is_local: bool  # whether its workers see the store's folder, and so can append to its pack files
    exceptions: dict[str, bytes]  # pickles of the first that a library run's calls raised, by their one line

    @property
    def size(self) -> int:
        """How many workers it has, or may start."""

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        """Start a run. `scratch` is an empty folder, which may be removed after `end`."""

    def end(self) -> None:
        """Finish the run, if there is one: kill the busy workers, and have the others close its files."""

    def begin_calls(self, module_paths: Iterable[str]) -> None:
        """Get ready for `CallTask`s, which belong to no run, and must run these files as they are now."""

    def forget(self, function: int) -> None:
        """Have the workers drop a function that no more `CallTask`s will use."""

    def cancel(self, task: int) -> None:
        """Kill the worker that has this task. `poll` reports each of that worker's tasks as `Died`."""

    def has_room(self) -> bool:
        """Whether a worker is free, or has started all the calls of its tasks."""

    def submit(self, task: AnyTask) -> None:
        """Give a task to a worker. It ends in one `Done` or one `Died`."""

    def poll(self, handle: Handler, timeout: float) -> None:
        """Wait up to `timeout` seconds for messages, and pass them to `handle`."""

    def wake(self) -> None:
        """Make `poll` return now. This alone may be called from another thread."""

    def reply(self, worker: int, reply: Reply) -> None:
        """Answer a worker's question."""

    def positions(self) -> dict[int, int]:
        """Return the position that each task has reached, where that can be seen."""

    def host(self, worker: int) -> str:
        """Return the address of a worker's machine, or "" if that is this one."""

    def slot(self, worker: int) -> int:
        """Return a worker's slot, from 1. A worker that replaces another takes its slot."""

    def close(self) -> None:
        """Stop every worker. A busy one is killed; an idle one flushes its files and runs `atexit`."""


@contextmanager
def started(
    options: Options,
    client: object = None,
    job: str = "",
    server: ForkServer | None = None,
    start: Start | None = None,
) -> Iterator[Callable[[], Engine]]:
    """Start the workers' fork server, and yield a function that makes the engine. Both are closed at the end.

    The caller imports what it needs in between, while the server does the same. `job` is the JOB of the
    command line, whose slow imports the first workers make early. `server` is one that is already running.
    """
    fill_standard_descriptors()
    with ExitStack() as stack:
        if server or options.engine == "local":
            server = stack.enter_context(closing(server or ForkServer()))
        yield lambda: stack.enter_context(closing(_create(options, client, job, server, start)))


def _create(
    options: Options, client: object, job: str, server: ForkServer | None, start: Start | None
) -> Engine:
    from mrtree.worker.wire import Start

    if options.engine == "inline":
        from mrtree.engines.inline import InlineEngine

        return InlineEngine(options)
    if options.engine == "dask":
        from mrtree.engines.dask import DaskEngine

        return DaskEngine(options, client, start or Start())
    from mrtree.engines.local import LocalEngine

    assert server
    return LocalEngine(options, server, start or Start(job))
