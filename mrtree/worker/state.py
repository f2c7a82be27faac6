"""A worker's part in one run: the loaded job, what its `setup` made, and the running of tasks.

Every engine runs its tasks through this, in a child process or in its own.
"""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mrtree import formats
from mrtree.deps.modules import Import, Importer
from mrtree.errors import MrtreeError
from mrtree.plan.stage import Plan, Stage, is_async
from mrtree.plan.tasks import Map
from mrtree.sources.file import job_folder
from mrtree.sources.items import Items
from mrtree.worker import context, shared_data
from mrtree.worker.context import CallContext, RunContext
from mrtree.worker.errors import blame
from mrtree.worker.link import BASE, IDLE, NO_TASK, OFFSET, PHASE, SETTING_UP, TASK, Link
from mrtree.worker.messages import Done, FunctionTask, Imported, Printed, StageTask, Task, WorkerConfig
from mrtree.worker.reduce import MergeRunner
from mrtree.worker.serial import SerialRunner

if TYPE_CHECKING:
    from mrtree.worker.concurrent import Loop


class WorkerState(RunContext):
    """Runs the tasks of one run in this process."""

    def __init__(self, plan: Plan, config: WorkerConfig, link: Link, slot: int, scratch: str) -> None:
        super().__init__(plan, config, link, slot, scratch)
        self._folder, self._pid = os.getcwd(), os.getpid()
        self._functions: dict[int, Callable[[Any], Any]] = {}
        self._preparing = threading.Lock()
        self._last_items: tuple[object, Items] | None = None
        self._importer = Importer(config.sources, self._report_import)
        if config.sources or config.spec.version:
            self._importer.install()
        if config.store:
            link.use_packs(config.store)

    def _report_import(self, found: Import) -> None:
        if os.getpid() == self._pid:  # a child that a call forked has no link of its own
            self.link.send(Imported(found))

    def close(self) -> None:
        """Let go of what `setup` made, and of all that is open."""
        self._importer.uninstall()
        self._functions.clear()
        if loop := vars(self).pop("_loop", None):
            loop.stop()
        self.link.close_packs()
        super().close()

    @cached_property
    def _loop(self) -> Loop:
        from mrtree.worker.concurrent import Loop

        return Loop()

    def run(self, task: Task) -> None:
        """Run a task. One with `concurrency` may run beside others, in its own thread, and has no cursor."""
        job_folder.set(self._folder)
        slots = self.link.cursor.slots
        if has_cursor := isinstance(task, FunctionTask) or not task.concurrency:
            slots[PHASE], slots[BASE], slots[OFFSET], slots[TASK] = IDLE, 0, 0, task.id
        with context.entered(CallContext(self, slot=self.slot)) as call:
            if isinstance(task, FunctionTask):
                done = Done(task.id, value=task.function(task.argument))
            else:
                done = self._run_stage_task(task, self.plan.stages[task.stage], call)
        if printed := self.link.take_prints():
            self.link.send(Printed(task.id, printed))
        if has_cursor:
            slots[PHASE] = IDLE
        self.link.send(done)
        if has_cursor:
            slots[TASK] = NO_TASK

    def _run_stage_task(self, task: StageTask, stage: Stage, call: CallContext) -> Done:
        if not isinstance(task.task, Map):
            if stage.fold:
                return MergeRunner(task, stage.fold, self.link).run()
            from mrtree.worker.encode import write_input

            call.task, call.items = task, self._items_of(task, stage)
            return write_input(task, stage, self.link)
        with self._preparing:
            if task.stage not in self._functions:
                self._functions[task.stage] = self.prepare(stage, task.shared)
            loop = self._loop if task.concurrency else None
        cursor = self.link.cursor
        call.task, call.items, call.position = task, self._items_of(task, stage), lambda: cursor.position
        function, batched = self._functions[task.stage], stage.batch or formats.mode(stage.each).arrow
        if loop:
            from mrtree.worker.concurrent import ConcurrentBatchRunner, ConcurrentRunner

            return (ConcurrentBatchRunner if batched else ConcurrentRunner)(loop, stage, function, call).run()
        if batched:
            from mrtree.worker.batches import SerialBatchRunner

            return SerialBatchRunner(stage, function, call).run()
        return SerialRunner(stage, function, call).run()

    def _items_of(self, task: StageTask, stage: Stage) -> Items:
        """Load a leaf's items. The last are kept, since a leaf is often mapped by several tasks in a row."""
        assert task.leaf
        leaf, last = (task.stage, task.first), self._last_items
        if not last or last[0] != leaf:
            last = leaf, task.leaf.load(self.link, task.first, stage.numbered, self.config.stdin)
            self._last_items = last
        return last[1]

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._loop.start(coroutine).result()

    def prepare(self, stage: Stage, shared: str | None) -> Callable[[Any], Any]:
        """Run a stage's `setup`, and return its function as a function of one argument that gives pairs."""
        function, more = stage.function, []
        if shared:
            more = [_set_up(self, "shared", shared_data.read, shared)]
        if stage.setup:
            run = self._on_loop(stage.setup) if is_async(function) or is_async(stage.setup) else stage.setup
            more = [_set_up(self, "setup", run, *more)]
        bound = _bound(function, more, formats.mode(stage.each).unpacks and not stage.batch)
        if not stage.records:
            return bound
        from mrtree.worker.records import as_pairs

        return as_pairs(bound, awaits=is_async(function))

    def _on_loop(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls `function` on the event loop, where an async client must be made."""

        async def call(*arguments: Any) -> Any:
            made = function(*arguments)
            return await made if inspect.isawaitable(made) else made

        return lambda *arguments: self.wait_for(call(*arguments))

    def share(self, stage: int, path: str) -> None:
        """Run a stage's `shared`, and write what it makes to the file `path`."""
        make = self.plan.stages[stage].shared
        assert make
        made = _set_up(self, "shared", self._on_loop(make) if is_async(make) else make)
        _set_up(self, "shared", shared_data.write, made, path)


def _bound(function: Callable[..., Any], more: list[Any], unpacks: bool) -> Callable[[Any], Any]:
    if unpacks:
        return lambda row: function(*row, *more)
    return (lambda argument: function(argument, more[0])) if more else function


def _set_up(run: RunContext, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function whose failure is the job's, and no input's."""
    run.link.cursor.slots[PHASE] = SETTING_UP
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        cause = blame(error)
        raise MrtreeError(f"{name} failed: {cause.error}\n{cause.detail}".rstrip()) from None
    finally:
        run.link.cursor.slots[PHASE] = IDLE


def share(what: tuple[int, str]) -> None:
    """The Share task: run the `shared` of a stage, into a file."""
    state = context.this_run()
    assert isinstance(state, WorkerState)
    state.share(*what)
