"""Where tasks run. An engine places orders on workers and carries messages; it decides nothing else."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from mrtree.options import Options
    from mrtree.plan.stage import Plan
    from mrtree.worker.messages import Message, Reply, Task, WorkerConfig

    # Each message comes with its worker's number, which no later worker gets.
    Handler = Callable[[Sequence[tuple[int, Message]]], None]


class Engine(Protocol):
    @property
    def size(self) -> int:
        """How many workers it has, or may start."""

    def begin(self, config: WorkerConfig, plan: Plan, scratch: str) -> None:
        """`scratch` is an empty folder, which is removed after `close`."""

    def has_room(self) -> bool:
        """Whether a worker is free, or has started all the calls of its tasks."""

    def submit(self, order: Task) -> None:
        """Each order ends in one `Done` or one `Died`."""

    def poll(self, handle: Handler, timeout: float) -> None:
        """Wait for messages, and hand them over."""

    def reply(self, worker: int, reply: Reply) -> None: ...

    def positions(self) -> dict[int, int]:
        """The position that each order is at, as far as that can be seen."""

    def slot(self, worker: int) -> int:
        """From 1. A worker that replaces another takes its slot."""

    def close(self) -> None:
        """Stop every worker, at once."""


@contextmanager
def started(options: Options, client: object = None, job: str = "") -> Iterator[Callable[[], Engine]]:
    """Workers begin to start now. The engine is made later, since importing it takes as long as they do."""
    # Under cron stdin may be closed, and a pipe or a lock that took its number would pass to every child.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    with ExitStack() as stack:
        if options.engine == "local":
            from mrtree.engines import launcher

            stack.enter_context(launcher.warm(options.workers, job))
        yield lambda: stack.enter_context(closing(_create(options, client)))


def _create(options: Options, client: object) -> Engine:
    if options.engine == "inline":
        from mrtree.engines.inline import InlineEngine

        return InlineEngine(options)
    if options.engine == "dask":
        from mrtree.engines.dask import DaskEngine

        return DaskEngine(options, client)
    from mrtree.engines.local import LocalEngine

    return LocalEngine(options)
