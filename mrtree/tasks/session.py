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
from mrtree.planning.stages import Program, Stage, is_async
from mrtree.planning.work import Map
from mrtree.tasks import services, sharing
from mrtree.tasks.blame import blame
from mrtree.tasks.link import BASE, IDLE, NO_TASK, OFFSET, PHASE, SETTING_UP, TASK, Link
from mrtree.tasks.messages import Assignment, Briefing, Done, Errand, Order, Printed
from mrtree.tasks.reducing import Reducing
from mrtree.tasks.serial import SerialMapping

if TYPE_CHECKING:
    from mrtree.tasks.concurrent import Loop


class Session:
    def __init__(self, program: Program, briefing: Briefing, link: Link, slot: int, scratch: str) -> None:
        self.program, self.briefing, self.link, self.slot, self.scratch = (
            program,
            briefing,
            link,
            slot,
            scratch,
        )
        self._functions: dict[int, Callable[[Any], Any]] = {}
        self._preparing = threading.Lock()
        services.session = self

    def close(self) -> None:
        services.session = None
        if loop := vars(self).pop("_loop", None):
            loop.stop()

    @cached_property
    def _loop(self) -> Loop:
        from mrtree.tasks.concurrent import Loop

        return Loop(self.link)

    def run(self, order: Order) -> None:
        """An order with `concurrency` may run beside others, in a thread of its own. It needs no cursor."""
        slots = self.link.cursor.slots
        if has_cursor := isinstance(order, Errand) or not order.concurrency:
            slots[PHASE], slots[BASE], slots[OFFSET], slots[TASK] = IDLE, 0, 0, order.id
        if isinstance(order, Errand):
            done = Done(order.id, value=order.function(order.argument))
        else:
            done = self._run_task(order, self.program.stages[order.stage])
        if printed := self.link.take_prints():
            self.link.send(Printed(order.id, printed))
        if has_cursor:
            slots[PHASE] = IDLE
        self.link.send(done)
        if has_cursor:
            slots[TASK] = NO_TASK

    def _run_task(self, order: Assignment, stage: Stage) -> Done:
        if not isinstance(order.task, Map):
            assert stage.fold
            return Reducing(order, stage.fold, self.link).run()
        assert order.items
        call = services.Call(order.items, lambda: self.link.cursor.position, self.slot)
        with self._preparing:
            if order.stage not in self._functions:
                self._functions[order.stage] = self.prepare(stage, order.shared)
            loop = self._loop if order.concurrency else None
        arguments = order, stage, self._functions[order.stage], self.link, call
        if loop:
            from mrtree.tasks.concurrent import ConcurrentMapping

            return ConcurrentMapping(loop, *arguments).run()
        token = services.current_call.set(call)
        try:
            return SerialMapping(*arguments).run()
        finally:
            services.current_call.reset(token)

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._loop.start(coroutine).result()

    def prepare(self, stage: Stage, shared: str | None) -> Callable[[Any], Any]:
        """The stage's function, as a function of one argument."""
        function, more = stage.function, []
        if shared:
            more = [self._set_up("shared", sharing.read, shared)]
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
        make = self.program.stages[stage].shared
        assert make
        self._set_up("shared", sharing.write, self._set_up("shared", make), path)


def share(what: tuple[int, str]) -> None:
    """The errand that runs a stage's `shared`."""
    assert services.session
    services.session.share(*what)
