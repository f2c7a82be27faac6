"""The loop that joins scheduler, engine and store.

It decides nothing about the work, which the scheduler does, and looks into no block. It hands tasks to the
engine while that has room, stores what workers send, answers their questions, and tells the journal.

It is the store's only writer. A worker that sends faster than the store takes fills its pipe and waits.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from mrtree.errors import MrtreeError
from mrtree.plan.limits import Grant, Holder, Permits
from mrtree.plan.positions import items_touched
from mrtree.plan.scheduler import FailureRecorded, PartialMade, Scheduler
from mrtree.plan.tasks import Death, Map, Merge
from mrtree.store import addresses
from mrtree.worker import messages, state
from mrtree.worker.messages import FunctionTask, Message, Reply, StageTask, Task

if TYPE_CHECKING:
    from mrtree.engines import Engine
    from mrtree.runs.recorder import Recorder
    from mrtree.runs.stages import StagePlan
    from mrtree.store.database import Database

_TICK = 0.2  # seconds between commits, and between frames
_MOST_PENDING = 8 << 20


class Coordinator:
    def __init__(self, engine: Engine, database: Database, recorder: Recorder, scratch: str) -> None:
        self._engine, self._database, self._recorder, self._scratch = engine, database, recorder, scratch
        self._ids = count()
        self._orders: dict[int, tuple[Task, float]] = {}  # with the time that each was given
        self._errand_ends: dict[int, messages.Done | messages.Died] = {}
        self._permits = Permits()
        self._grants: list[tuple[Holder, Grant]] = []
        self._counters: Counter[str] = Counter()
        self._next_tick = 0.0
        self._calls_stored = 0  # by this stage, in this run
        self._urgent = False  # whether something that was paid for is not yet committed
        self._stage_plan: StagePlan | None = None
        self._scheduler: Scheduler | None = None

    def spread(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
        """Like `map`, in the workers if there is enough to share."""
        results: dict[int, Any] = {}
        waiting = deque(enumerate(arguments))
        given: dict[int, int] = {}
        while waiting or given:
            while waiting and len(arguments) > 2 and self._engine.has_room():
                index, argument = waiting.popleft()
                given[self._give(FunctionTask(next(self._ids), function, argument))] = index
            if not given and waiting and len(arguments) <= 2:
                index, argument = waiting.popleft()
                results[index] = function(argument)
                continue
            self._wait()
            for id in given.keys() & self._errand_ends.keys():
                index, end = given.pop(id), self._errand_ends.pop(id)
                results[index] = end.value if isinstance(end, messages.Done) else function(arguments[index])
        return [results[index] for index in range(len(arguments))]

    def run_stage(self, stage_plan: StagePlan, scheduler: Scheduler) -> None:
        self._stage_plan, self._scheduler, self._calls_stored = stage_plan, scheduler, 0
        recall, shared = stage_plan.results.has_many_calls(), None
        while True:
            self._spread_news()
            if scheduler.finished:
                return
            if hopeless := scheduler.hopeless:
                raise self._recorder.give_up(*hopeless)
            while self._engine.has_room() and (task := scheduler.take(time.monotonic(), self._engine.size)):
                if stage_plan.stage.shared and isinstance(task, Map) and not shared:
                    shared = self._share(stage_plan.index)
                self._give(self._assignment(stage_plan, task, recall, shared))
            self._spread_news()
            self._wait(scheduler.wake_at if self._engine.has_room() else None)

    def _assignment(
        self, stage_plan: StagePlan, task: Map | Merge, recall: bool, shared: str | None
    ) -> StageTask:
        id, policy = next(self._ids), stage_plan.stage.policy
        if isinstance(task, Merge):
            return StageTask(id, task, stage_plan.index, policy.timeout, for_stage=stage_plan.for_stage)
        if again := task.again and self._calls_stored > 0:
            self._database.commit()
        return StageTask(
            id,
            task,
            stage_plan.index,
            policy.timeout,
            concurrency=(policy.concurrency or self._engine.size) if stage_plan.stage.waits else None,
            items=stage_plan.items.slice(*items_touched(task.start, task.stop)),
            eras=tuple(era.map for era in stage_plan.eras),
            recall=recall or again,
            shared=shared,
        )

    def _share(self, stage: int) -> str:
        path = f"{self._scratch}/shared-{stage}"
        while True:
            self._wait_for_room()
            id = self._give(FunctionTask(next(self._ids), state.share, (stage, path)))
            while id not in self._errand_ends:
                self._wait()
            if isinstance(end := self._errand_ends.pop(id), messages.Done):
                self._wait_for_room()
                return path
            if end.death.cause:
                raise MrtreeError(f"shared failed: {end.death.cause.error}")

    def _wait_for_room(self) -> None:
        while not self._engine.has_room():
            self._wait()

    def _give(self, order: Task) -> int:
        self._orders[order.id] = order, time.monotonic()
        self._engine.submit(order)
        return order.id

    def _wait(self, until: float | None = None) -> None:
        until = self._next_tick if until is None else min(until, self._next_tick)
        self._engine.poll(self._handle, max(0.0, until - time.monotonic()))

    def _handle(self, received: Sequence[tuple[int, Message]]) -> None:
        for worker, message in received:
            self._take(worker, message, time.monotonic())
        self._spread_news()
        # Where calls cost money, none starts until the one whose place it takes is safe.
        if self._urgent and self._stage_plan and self._stage_plan.stage.costly:
            self._commit()
        grants, self._grants = self._grants, []
        for (worker, ticket), grant in grants:
            self._engine.reply(worker, Reply(ticket, grant))
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + _TICK
            self._recorder.tick(self._whereabouts(), self._engine.size)
            self._database.release_dead_readers()
            self._commit()
        elif self._urgent or self._database.pending_bytes > _MOST_PENDING:
            self._commit()

    def _commit(self) -> None:
        self._database.commit()
        self._urgent = False

    def _take(self, worker: int, message: Message, now: float) -> None:
        match message:
            case messages.Put(address, data, needs):
                self._database.put(address, data, needs)
                self._calls_stored += address.startswith(addresses.CALL)
                if self._stage_plan and not address.startswith(addresses.BLOCK):
                    self._urgent |= (
                        self._stage_plan.stage.waits
                        or self._stage_plan.stage.costly
                        or address.startswith(addresses.NOTE)
                    )
            case messages.Ask(ticket, messages.Fetch(wanted)):
                self._engine.reply(worker, Reply(ticket, self._database.get_all(wanted)))
            case messages.Ask(ticket, messages.AddToCounter(name, amount)):
                self._counters[name] += amount
                self._recorder.record.counters = {it: n for it, n in self._counters.items() if it[0] != "_"}
                self._engine.reply(worker, Reply(ticket, self._counters[name]))
            case messages.Ask(ticket, request):
                self._grants += self._permits.request((worker, ticket), request, now)  # type: ignore[arg-type]
            case messages.Release(ticket):
                self._grants += self._permits.release((worker, ticket), now)
            case messages.Gone():
                self._grants += self._permits.forget(worker, now)
            case messages.Fatal(error):
                raise error
            case messages.Succeeded() if self._scheduler:
                self._scheduler.succeeded()
            case (
                messages.Mapped(id)
                | messages.CallFailed(id)
                | messages.Printed(id)
                | messages.Done(id)
                | messages.Died(id)
            ):
                order, given = self._orders[id]
                if isinstance(order, StageTask):
                    self._report(order, message, now)
                if isinstance(message, messages.Done | messages.Died):
                    del self._orders[id]
                    if isinstance(order, FunctionTask):
                        self._errand_ends[id] = message
                    else:
                        self._recorder.task_ended(order.task, self._engine.slot(worker), now - given, message)

    def _report(self, order: StageTask, message: Message, now: float) -> None:
        assert self._scheduler and self._stage_plan
        scheduler, task = self._scheduler, order.task
        match message:
            case messages.Mapped(_, checkpoint):
                scheduler.mapped(task.id, self._stage_plan.results.save_piece(checkpoint))
            case messages.CallFailed(_, failure):
                scheduler.missed(task.id, failure, now)
            case messages.Printed(_, text):
                self._recorder.printed(task.path, text)
            case messages.Done(_, seconds) if isinstance(task, Map):
                scheduler.ended(task.id, seconds)
            case messages.Done(_, seconds, _, run, failures):
                scheduler.merged(task.id, run, failures, seconds, now)
            case messages.Died(_, death):
                scheduler.died(task.id, self._with_calls(order, death), now)

    def _with_calls(self, order: StageTask, death: Death) -> Death:
        if not order.concurrency:
            return death
        calls = tuple(position for id, position in self._permits.calls() if id == order.id)
        return Death(death.cause, calls, timed_out=death.timed_out and len(calls) == 1)

    def _spread_news(self) -> None:
        if not (self._scheduler and self._stage_plan):
            return
        for news in self._scheduler.news():
            if isinstance(news, PartialMade):
                self._stage_plan.results.save_partial(*news)
            elif isinstance(news, FailureRecorded):
                self._recorder.missed(*news)
            else:
                self._recorder.changed(news)

    def _whereabouts(self) -> list[tuple[str, int, int]]:
        """For each running `Map`: its leaf, the position that it has reported up to, and the one it is at."""
        positions = dict(sorted(self._permits.calls(), reverse=True)) | self._engine.positions()
        found = []
        for id, position in positions.items():
            order = self._orders[id][0] if id in self._orders else None
            if self._scheduler and isinstance(order, StageTask) and isinstance(order.task, Map):
                reached = self._scheduler.reached(order.task.id)
                if reached <= position < order.task.stop:
                    found.append((order.task.path, reached, position))
        return found
