"""Runs `CallTask`s, the tasks of `mrtree.map`: each call gives one value, and they go back in one message."""

from __future__ import annotations

import gc
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any

from mrtree.blocks import portable
from mrtree.errors import MrtreeError
from mrtree.plan.stage import is_async
from mrtree.plan.tasks import Cause
from mrtree.worker import shared_data
from mrtree.worker.errors import blame, explain, pickled, timed_out
from mrtree.worker.guard import Guard, flush_streams
from mrtree.worker.link import BASE, CALLING, IDLE, NO_TASK, OFFSET, PHASE, SETTING_UP, TASK, Link
from mrtree.worker.messages import Dispatched, Done, Printed
from mrtree.worker.wire import CallTask, Definition, FailedCall, Parcel, Returned

if TYPE_CHECKING:
    from mrtree.worker.concurrent import Loop

_QUICK_STRIDE = 32  # calls
_TRACEBACKS = 10  # in one task. Later failures have only their one line


@dataclass
class _Function:
    context: Context  # has the classes that were copied with it
    call: Callable[[Any], Any]
    is_async: bool
    has_setup: bool
    apart: bool


class CallRunner:
    """Holds a worker's loaded functions and runs their tasks. A task's value is `Returned` or an error."""

    def __init__(self, link: Link, guard: Guard) -> None:
        self._link, self._guard = link, guard
        self._functions: dict[int, _Function | MrtreeError] = {}
        self._loadable: set[type] = set()
        self._folder = None if guard.inline else guard.folder  # the caller's, when it last called

    @cached_property
    def _loop(self) -> Loop:
        from mrtree.worker.concurrent import Loop

        return Loop()

    def forget(self, id: int) -> bool:
        """Drop a function. Returns whether it had a `setup`, which may have opened files."""
        self._loadable.clear()
        return isinstance(function := self._functions.pop(id, None), _Function) and function.has_setup

    def close(self) -> None:
        if loop := vars(self).pop("_loop", None):
            loop.stop()

    def run(self, task: CallTask) -> None:
        slots = self._link.cursor.slots
        slots[PHASE], slots[BASE], slots[OFFSET], slots[TASK] = IDLE, 0, 0, task.id
        if task.definition and task.function not in self._functions:
            self._functions[task.function] = self._load(task.definition, task.shared)
        if isinstance(function := self._functions[task.function], MrtreeError):
            self._finish(task, function, 0.0)
        else:
            function.context.copy().run(self._run, task, function)
        slots[TASK] = NO_TASK

    def _run(self, task: CallTask, function: _Function) -> None:
        try:
            items = task.items.unpack()
        except Exception as error:
            self._finish(task, MrtreeError(f"an item cannot be unpickled: {explain(error).error}"), 0.0)
            return
        if task.concurrency:
            self._loop.start(self._call_beside_others(task, function, items[0]))
            self._link.send(Dispatched(task.id))
            return
        began = perf_counter()
        try:
            returned: Returned | MrtreeError = self._returned(
                function, *self._call_in_turn(function, items, task)
            )
        except MrtreeError as error:
            returned = error
        self._link.cursor.slots[PHASE] = IDLE
        self._guard.restore()
        if (seconds := perf_counter() - began) > 0.1 and not self._guard.inline:
            gc.collect(0)  # it runs seldom in a worker, and one slow call may have left much behind
        self._finish(task, returned, seconds)

    def _finish(self, task: CallTask, value: Returned | MrtreeError, seconds: float) -> None:
        flush_streams()
        if printed := self._link.take_prints():
            self._link.send(Printed(task.id, printed))
        value = MrtreeError(str(value)) if isinstance(value, MrtreeError) else value
        self._link.send(Done(task.id, seconds, value=value))

    def _load(self, definition: Definition, shared: str | None) -> _Function | MrtreeError:
        slots, guard, context = self._link.cursor.slots, self._guard, copy_context()
        slots[PHASE], step = SETTING_UP, "loading the function"
        try:
            if guard.inline:
                guard.folder = os.getcwd()
            else:
                sys.path += [entry for entry in definition.path if entry not in sys.path]
                if definition.folder != self._folder:
                    guard.enter(definition.folder)
                    self._folder = definition.folder
            function, setup, unpacks = context.run(pickle.loads, definition.payload)
            step = "shared"
            more = [context.run(shared_data.read, shared)] if shared else []
            step = "setup"
            if setup and (is_async(function) or is_async(setup)):  # an async client must be made in its loop
                more = [context.run(self._loop.start, _awaited(setup, *more)).result()]
            elif setup:
                more = [context.run(setup, *more)]
        except BaseException as error:
            if isinstance(error, MrtreeError):
                return error
            cause = explain(error) if isinstance(error, Exception) else blame(error)
            return MrtreeError(f"{step} failed: {cause.error}\n{cause.detail}".rstrip())
        finally:
            guard.restore()
            slots[PHASE] = IDLE
        call = function
        if unpacks:
            call = lambda item: function(*item, *more)  # noqa: E731
        elif more:
            call = lambda item: function(item, more[0])  # noqa: E731
        return _Function(context, call, is_async(function), bool(setup), definition.apart)

    def _call_in_turn(
        self, function: _Function, items: Sequence[Any], task: CallTask
    ) -> tuple[list[Any], dict[int, FailedCall]]:
        """Make calls until the items or the time run out.

        Quick calls are made in strides, and the cursor does not show them. If one of them kills the worker,
        the scheduler sends the task again, and then it does not count as quick.
        """
        call, slots = function.call, self._link.cursor.slots
        if function.is_async:
            call = lambda item: self._loop.start(_awaited(function.call, item)).result()  # noqa: E731
        values: list[Any] = []
        failed: dict[int, FailedCall] = {}
        disturbed, due = self._guard.disturbed, perf_counter() + task.seconds
        stride = _QUICK_STRIDE if task.quick else 1
        slots[PHASE] = IDLE if task.quick else CALLING
        for start in range(0, len(items), stride):
            slots[OFFSET] = start
            for item in items[start : start + stride]:
                try:
                    values.append(call(item))
                except BaseException as error:
                    failed[len(values)] = _failure(error, len(failed) < _TRACEBACKS)
                    values.append(None)
                if disturbed:
                    self._guard.restore()
            if perf_counter() > due:
                break
        slots[PHASE] = IDLE
        return values, failed

    async def _call_beside_others(self, task: CallTask, function: _Function, item: Any) -> None:
        def in_thread() -> tuple[Any, BaseException | None]:
            try:
                return function.call(item), None
            except BaseException as error:
                self._guard.leave_if_forked(error)
                return None, error
            finally:
                self._guard.restore()

        began, loop, value, failed = perf_counter(), self._loop, None, {}
        returned: Returned | MrtreeError
        try:
            try:
                async with self._guard.timeout(task.timeout) as timer:
                    if function.is_async:
                        value = await function.call(item)
                    else:
                        value, error = await loop.loop.run_in_executor(
                            loop.threads, copy_context().run, in_thread
                        )
                        failed = {0: _failure(error)} if error else {}
            except BaseException as error:
                failed = {0: FailedCall(timed_out(task.timeout or 0)) if timer.expired() else _failure(error)}
            returned = self._returned(function, [value], failed)
        except MrtreeError as error:
            returned = error
        self._finish(task, returned, perf_counter() - began)

    def _returned(self, function: _Function, values: list[Any], failed: dict[int, FailedCall]) -> Returned:
        """Pickle the values. A call whose value cannot make the journey has failed."""
        if not function.apart:
            with suppress(Exception):
                return Returned(len(values), self._pack(values), failed)
        pickles: list[bytes | None] = []
        for index, value in enumerate(values):
            try:
                pickles.append(bytes(self._pack(value, in_band=True).body))
            except Exception as error:
                text = f"the result cannot be pickled: {explain(error).error}"
                failed[index], values[index] = FailedCall(Cause(text, sort="pickle"), pickled(error)), None
                pickles.append(None)
        return Returned(len(values), self._pack(pickles if function.apart else values), failed)

    def _pack(self, value: Any, in_band: bool = False) -> Parcel:
        """Pickle a result. Unpickling is tried once for each class, so that its failure has a name."""
        body, buffers, kinds = portable.dumps_data(value, in_band)
        parcel = Parcel(body, buffers)
        if not kinds <= self._loadable:
            parcel.unpack()
            self._loadable |= kinds
        return parcel


async def _awaited(function: Callable[..., Any], *arguments: Any) -> Any:
    made = function(*arguments)
    return await made if inspect.isawaitable(made) else made


def _failure(error: BaseException, detailed: bool = True) -> FailedCall:
    return FailedCall(blame(error, detailed), pickled(error))
