"""The coordinator: the loop that joins scheduler, engine and store.

It decides nothing about the work, which the scheduler does, and looks into no block. It hands tasks to the
engine while that has room, stores what workers send, answers their questions, and tells the recorder.
It is the database's only writer. A worker that sends faster than it commits fills its pipe and waits.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from mrtree.errors import MrtreeError
from mrtree.plan.events import shard_path
from mrtree.plan.limits import Grant, Holder, Permits
from mrtree.plan.positions import ITEM
from mrtree.plan.shards import FailureRecorded, PartialMade, RowsReady, ShardStatus, TreeBuilt
from mrtree.plan.tasks import Death, Map, Merge
from mrtree.runs import failures, summary
from mrtree.runs.recorder import RunningCall
from mrtree.runs.scan import ScanTask
from mrtree.store import addresses
from mrtree.worker import messages
from mrtree.worker.messages import FunctionTask, Location, Message, Reply, StageTask

if TYPE_CHECKING:
    from mrtree.blocks.codec import Blocks, Run
    from mrtree.engines import Engine
    from mrtree.runs.recorder import Recorder
    from mrtree.runs.scan import Scan
    from mrtree.runs.stages import StageRun
    from mrtree.runs.versions import RunVersions
    from mrtree.store.database import Database

_TICK = 0.2  # seconds between commits, and between frames
_MOST_PENDING = 8 << 20
_DEATHS = 3  # of a task that is no input's


class Coordinator:
    """Runs a job's stages on an engine. With no engine, as in a dry run, it only lists and probes.

    `on_rows` gets the last stage's rows in input order, as they become ready. With `stops_at_failure`, the
    first failure that is not tolerated ends the run.
    """

    def __init__(
        self,
        engine: Engine | None,
        database: Database,
        recorder: Recorder,
        versions: RunVersions,
        scratch: str,
        on_rows: Callable[[Run, Blocks], None] | None = None,
        stops_at_failure: bool = False,
    ) -> None:
        self._workers, self._database, self._recorder, self._versions = engine, database, recorder, versions
        self._scratch, self._on_rows, self._stops_at_failure = scratch, on_rows, stops_at_failure
        self._ids = count()
        self._stage_tasks: dict[int, tuple[StageTask, float]] = {}  # with the time that each was given
        self._function_tasks: dict[int, ScanTask] = {}
        self._permits = Permits()
        self._grants: list[tuple[Holder, Grant]] = []
        self._counters: Counter[str] = Counter()
        self._next_tick = time.monotonic() + _TICK
        self._has_stored_calls = False  # in this stage of this run
        self._urgent = False  # whether something that was paid for is not yet committed
        self._stage: StageRun | None = None
        self._scan: Scan | None = None
        self._shared: str | None = None  # the file of the stage's `shared`, once that is made

    @property
    def _engine(self) -> Engine:
        assert self._workers
        return self._workers

    # Running a stage

    def run_stage(self, stage: StageRun, scan: Scan | None, listed: Callable[[], None]) -> None:
        """Run a stage to its end. If its leaves come from `scan`, call `listed` when the listing ends."""
        self._stage, self._scan, self._shared, self._has_stored_calls = stage, scan, None, False
        scheduler, is_listed = stage.scheduler, scan is None
        while True:
            if scan := self._scan:
                if scan.lists_here:
                    scan.list_next_page()
                self._recorder.record.inputs = scan.inputs
                if scan.result and not is_listed:
                    is_listed = True
                    listed()
                self._add_leaves(stage, scan)
            self.publish()
            if scheduler.finished or not (self._workers or self._scan):
                return
            if verdict := scheduler.gives_up:
                calls, first = verdict
                leaf = next(it for it in scheduler.shards.values() if first.start < it.shard.stop * ITEM)
                raise MrtreeError(summary.fail_fast(calls, failures.named(stage, leaf, first)))
            if self._workers:
                self._dispatch(stage)
                self.publish()
                wake_at = scheduler.wake_at if self._engine.has_room() else None
                self._wait(0.0 if scan and scan.lists_here else wake_at)

    def _add_leaves(self, stage: StageRun, scan: Scan) -> None:
        scan.probe_here(everything=not self._workers)
        stage.add_leaves(scan.leaves())
        if scan.finished:
            self._scan = None
            stage.scheduler.close()

    def _dispatch(self, stage: StageRun) -> None:
        """Give tasks to free workers: probes first, to learn the tree early, but keep one worker mapping."""
        engine, scheduler = self._engine, stage.scheduler
        while engine.has_room():
            maps_first = engine.size > 1 and not scheduler.running
            task = scheduler.take(time.monotonic(), engine.size) if maps_first else None
            if not task and self._scan and (probe := self._scan.take()):
                self._give_function(probe)
            elif task := task or scheduler.take(time.monotonic(), engine.size):
                if stage.stage.shared and isinstance(task, Map) and not self._shared:
                    self._share(stage.index)
                given = self._stage_task(stage, task)
                self._stage_tasks[given.id] = given, time.monotonic()
                engine.submit(given)
            else:
                return

    def _stage_task(self, stage: StageRun, task: Map | Merge) -> StageTask:
        policy, shard = stage.stage.policy, stage.scheduler.shards[task.shard]
        is_map = isinstance(task, Map)
        if again := isinstance(task, Map) and task.again and self._has_stored_calls:
            self._database.commit()
            stage.results.load_reads()
        return StageTask(
            *(next(self._ids), task, stage.index, policy.timeout),
            concurrency=(policy.concurrency or self._engine.size) if is_map and stage.stage.waits else None,
            leaf=shard.leaf.data if is_map or stage.stage.writer else None,
            first=shard.shard.start,
            versions=tuple(version.map for version in stage.versions),
            look_up=stage.call_look_up(always=again) if is_map else None,
            shared=self._shared if is_map else None,
            for_stage=stage.for_stage,
            streams=stage.streams,
            failed_inputs=stage.failed_inputs,
            path=shard_path(stage.index, shard.shard.path) if shard.shard.path else f"of {shard.leaf.first}",
        )

    def _share(self, stage: int) -> None:
        from mrtree.worker.state import share

        path = f"{self._scratch}/shared-{stage}"
        list(self.parallel_map(share, [(stage, path)], "shared", deaths=1))
        self._shared = path
        while not self._engine.has_room():
            self._wait()

    # Tasks that are no part of a stage

    def parallel_map(
        self,
        function: Callable[[Any], Any],
        arguments: Iterable[Any],
        what: str = "writing the output",
        deaths: int = _DEATHS,
    ) -> Iterator[Any]:
        """Call a function of mrtree's own in the workers, a few calls ahead; yield the results in order."""
        results: dict[int, Any] = {}
        again: deque[ScanTask] = deque()
        lost: Counter[int] = Counter()

        def task(index: int, argument: Any) -> ScanTask:
            def died(death: Death) -> None:
                lost[index] += death.cause is not None
                if death.cause and lost[index] >= deaths:
                    raise MrtreeError(f"{what} failed: {death.cause.error}")
                again.append(task(index, argument))

            return ScanTask(function, argument, lambda value: results.__setitem__(index, value), died)

        waiting = (task(*it) for it in enumerate(arguments))
        upcoming, given, yielded = next(waiting, None), 0, 0
        while upcoming or yielded < given:
            while self._engine.has_room() and (
                again or (upcoming and given - yielded < 3 * self._engine.size + 1)
            ):
                if again:
                    self._give_function(again.popleft())
                elif upcoming:
                    self._give_function(upcoming)
                    upcoming, given = next(waiting, None), given + 1
            if yielded in results:
                yield results.pop(yielded)
                yielded += 1
                if self._function_tasks:
                    self._wait(0.0)
            else:
                self._wait()

    def _give_function(self, task: ScanTask) -> None:
        self._function_tasks[id := next(self._ids)] = task
        self._engine.submit(FunctionTask(id, task.function, task.argument))

    # Messages

    def _wait(self, until: float | None = None) -> None:
        until = self._next_tick if until is None else min(until, self._next_tick)
        self._engine.poll(self._handle, max(0.0, until - time.monotonic()))

    def _handle(self, received: Sequence[tuple[int, Message]]) -> None:
        for worker, message in received:
            self._take(worker, message, time.monotonic())
        self.publish()
        # Where calls cost money, none starts until the one whose place it takes is safe.
        if self._urgent and self._stage and self._stage.stage.costly:
            self._commit()
        grants, self._grants = self._grants, []
        for (worker, ticket), grant in grants:
            self._engine.reply(worker, Reply(ticket, grant))
        if (now := time.monotonic()) >= self._next_tick:
            self._recorder.tick(self._running_calls(), self._engine.size)
            self._database.release_dead_readers()
            self._commit()
            # A slow disk, or a large folder that the job depends on, gets fewer commits.
            self._next_tick = now + (_TICK and min(max(_TICK, 2 * (time.monotonic() - now)), 5 * _TICK))
        elif self._urgent or self._database.pending_bytes > _MOST_PENDING:
            self._commit()

    def _commit(self) -> None:
        self._database.commit()
        self._urgent = False

    def _take(self, worker: int, message: Message, now: float) -> None:
        match message:
            case messages.Put():
                self._store(message)
            case messages.Ask(ticket, question):
                self._answer(worker, ticket, question, now)
            case messages.Release(ticket):
                self._grants += self._permits.release((worker, ticket), now)
            case messages.Gone():
                self._grants += self._permits.forget(worker, now)
            case messages.Fatal(error):
                raise error
            case messages.Succeeded() if self._stage:
                self._stage.scheduler.succeeded()
            case messages.Imported(found):
                self._versions.imported(found)
            case messages.PageListed(page) if self._scan:
                self._scan.page_listed(page)
            case messages.Done(id) if id in self._function_tasks:
                self._function_tasks.pop(id).done(message.value)
            case messages.Died(id, death) if id in self._function_tasks:
                self._function_tasks.pop(id).died(death)
            case (
                messages.Mapped(id)
                | messages.CallFailed(id)
                | messages.Printed(id)
                | messages.Done(id)
                | messages.Died(id)
            ) if id in self._stage_tasks:
                self._report(worker, id, message, now)

    def _store(self, put: messages.Put) -> None:
        (self._database.put_located if put.located else self._database.put)(put.address, put.data, put.needs)
        if is_call := put.call_of is not None:
            self._has_stored_calls = True
            self._recorder.call_stored(put.call_of or 0, put.address)
        if put.address.startswith(addresses.ENTRY) or is_call:
            stage = self._stage and self._stage.stage
            self._urgent |= not is_call or bool(stage and (stage.costly or stage.waits))

    def _answer(self, worker: int, ticket: int, question: Any, now: float) -> None:
        match question:
            case messages.Fetch([address], located=True) if location := self._database.locations([address])[
                0
            ]:
                self._engine.reply(worker, Reply(ticket, [Location(location)]))
            case messages.Fetch(wanted):
                self._engine.reply(worker, Reply(ticket, self._database.get_all(wanted)))
            case messages.AddToCounter(name, amount):
                self._counters[name] += amount
                self._recorder.record.counters = {it: n for it, n in self._counters.items() if it[0] != "_"}
                self._engine.reply(worker, Reply(ticket, self._counters[name]))
            case _:
                self._grants += self._permits.request((worker, ticket), question, now)

    def _report(self, worker: int, id: int, message: Message, now: float) -> None:
        assert self._stage
        given, since = self._stage_tasks[id]
        scheduler, task = self._stage.scheduler, given.task
        shard = scheduler.shards[task.shard]
        match message:
            case messages.Mapped(_, checkpoint):
                self._recorder.calls_reported(shard, checkpoint.needs)
                scheduler.mapped(task.id, self._stage.results.save_checkpoint(checkpoint))
            case messages.CallFailed(_, failure):
                scheduler.failed(task.id, failure, now)
            case messages.Printed(_, text):
                self._recorder.printed(shard, text)
            case messages.Done(_, seconds) if isinstance(task, Map):
                scheduler.ended(task.id, seconds)
            case messages.Done(_, seconds, _, run, failed, reached):
                scheduler.merged(task.id, run, failed, seconds, now, reached)
            case messages.Died(_, death):
                message = messages.Died(id, self._with_calls(given, death))
                scheduler.died(task.id, message.death, now)
        if isinstance(message, messages.Done | messages.Died):
            del self._stage_tasks[id]
            slot = self._engine.slot(worker)
            self._recorder.task_ended(given, shard, slot, now - since, message)
            if host := self._engine.host(worker):
                self._recorder.record.hosts[str(slot)] = host

    def _with_calls(self, task: StageTask, death: Death) -> Death:
        """Return `death` with the calls that a concurrent task had in flight, found from their permits."""
        if not task.concurrency:
            return death
        calls = tuple(position for id, position in self._permits.calls() if id == task.id)
        return Death(death.cause, calls, timed_out=death.timed_out and len(calls) == 1)

    def stop(self) -> None:
        """Note that the run is being stopped, so that what is published from now on is only recorded."""
        self._on_rows, self._stops_at_failure = None, False

    def publish(self) -> None:
        """Pass the scheduler's changes on to the store and the recorder."""
        if not (stage := self._stage):
            return
        for change in stage.scheduler.changes():
            match change:
                case ShardStatus():
                    self._recorder.changed(change)
                case PartialMade():
                    stage.results.save_partial(*change)
                case TreeBuilt(root):
                    self._recorder.tree_built(root)
                case FailureRecorded(shard, failure):
                    if self._stops_at_failure and (failure.in_merge or not any(stage.stage.policy.tolerate)):
                        raise MrtreeError(summary.one_failure(failures.named(stage, shard, failure)))
                    self._recorder.failed(shard, failure)
                case RowsReady(runs=runs) if self._on_rows:
                    for run in filter(None, runs):
                        self._on_rows(run, stage.blocks)

    def _running_calls(self) -> list[RunningCall]:
        positions = dict(sorted(self._permits.calls(), reverse=True)) | self._engine.positions()
        found = []
        for id, position in positions.items():
            if (
                self._stage
                and id in self._stage_tasks
                and isinstance(task := self._stage_tasks[id][0].task, Map)
            ):
                reached = self._stage.scheduler.reached(task.id)
                if reached <= position < task.stop:
                    found.append(RunningCall(self._stage.scheduler.shards[task.shard], reached, position))
        return found
