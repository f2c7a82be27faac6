"""A worker's part in one run: the loaded job, what its `setup` made, and the running of orders.

Every engine runs its tasks through this, in a child process or in its own.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mrtree.errors import MrtreeError
from mrtree.plan.stage import Plan, Stage, is_async
from mrtree.plan.tasks import Map
from mrtree.worker import context, shared_data
from mrtree.worker.errors import blame
from mrtree.worker.link import BASE, IDLE, NO_TASK, OFFSET, PHASE, SETTING_UP, TASK, Link
from mrtree.worker.messages import Done, FunctionTask, Printed, StageTask, Task, WorkerConfig
from mrtree.worker.reduce import MergeRunner
from mrtree.worker.serial import SerialRunner

if TYPE_CHECKING:
    from mrtree.worker.concurrent import Loop


class WorkerState:
    def __init__(self, plan: Plan, config: WorkerConfig, link: Link, slot: int, scratch: str) -> None:
        self.plan, self.config, self.link, self.slot, self.scratch = (
            plan,
            config,
            link,
            slot,
            scratch,
        )
        self._functions: dict[int, Callable[[Any], Any]] = {}
        self._preparing = threading.Lock()
        context.session = self

    def close(self) -> None:
        context.session = None
        if loop := vars(self).pop("_loop", None):
            loop.stop()

    @cached_property
    def _loop(self) -> Loop:
        from mrtree.worker.concurrent import Loop

        return Loop(self.link)

    def run(self, order: Task) -> None:
        """An order with `concurrency` may run beside others, in a thread of its own. It needs no cursor."""
        slots = self.link.cursor.slots
        if has_cursor := isinstance(order, FunctionTask) or not order.concurrency:
            slots[PHASE], slots[BASE], slots[OFFSET], slots[TASK] = IDLE, 0, 0, order.id
        if isinstance(order, FunctionTask):
            done = Done(order.id, value=order.function(order.argument))
        else:
            done = self._run_task(order, self.plan.stages[order.stage])
        if printed := self.link.take_prints():
            self.link.send(Printed(order.id, printed))
        if has_cursor:
            slots[PHASE] = IDLE
        self.link.send(done)
        if has_cursor:
            slots[TASK] = NO_TASK

    def _run_task(self, order: StageTask, stage: Stage) -> Done:
        if not isinstance(order.task, Map):
            assert stage.fold
            return MergeRunner(order, stage.fold, self.link).run()
        assert order.items
        call = context.CallContext(order.items, lambda: self.link.cursor.position, self.slot)
        with self._preparing:
            if order.stage not in self._functions:
                self._functions[order.stage] = self.prepare(stage, order.shared)
            loop = self._loop if order.concurrency else None
        arguments = order, stage, self._functions[order.stage], self.link, call
        if loop:
            from mrtree.worker.concurrent import ConcurrentRunner

            return ConcurrentRunner(loop, *arguments).run()
        token = context.current_call.set(call)
        try:
            return SerialRunner(*arguments).run()
        finally:
            context.current_call.reset(token)

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._loop.start(coroutine).result()

    def prepare(self, stage: Stage, shared: str | None) -> Callable[[Any], Any]:
        """The stage's function, as a function of one argument."""
        function, more = stage.function, []
        if shared:
            more = [self._set_up("shared", shared_data.read, shared)]
        if stage.setup:
            more = [self._set_up("setup", stage.setup, *more, on_loop=is_async(function))]
        if stage.each in ("pair", "group"):
            return lambda row: function(*row, *more)
        return (lambda argument: function(argument, more[0])) if more else function

    def _set_up(self, name: str, function: Callable[..., Any], *arguments: Any, on_loop: bool = False) -> Any:
        async def in_loop() -> Any:  # where an async client must be made
            made = function(*arguments)
            return await made if inspect.isawaitable(made) else made

        self.link.cursor.slots[PHASE] = SETTING_UP
        try:
            return (
                self._loop.start(in_loop()).result()
                if on_loop or is_async(function)
                else function(*arguments)
            )
        except (Exception, SystemExit) as error:
            cause = blame(error)
            raise MrtreeError(f"{name} failed: {cause.error}\n{cause.detail}".rstrip()) from None
        finally:
            self.link.cursor.slots[PHASE] = IDLE

    def share(self, stage: int, path: str) -> None:
        make = self.plan.stages[stage].shared
        assert make
        self._set_up("shared", shared_data.write, self._set_up("shared", make), path)


def share(what: tuple[int, str]) -> None:
    """The errand that runs a stage's `shared`."""
    assert context.session
    context.session.share(*what)
