"""Calls a job's functions in this process, one call at a time, as a worker would call them."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mrtree import formats
from mrtree.plan.positions import ITEM
from mrtree.plan.tasks import Map
from mrtree.runs.prepare import Prepared
from mrtree.runs.scan import Scan
from mrtree.sources.items import Items, ListedItems
from mrtree.store.database import Database
from mrtree.worker import context
from mrtree.worker.arguments import item_slices
from mrtree.worker.call_cache import CachedCall, CallCache
from mrtree.worker.context import CallContext
from mrtree.worker.link import Cursor, Link
from mrtree.worker.messages import CallLookUp, Message, Put, StageTask, WorkerConfig
from mrtree.worker.pairs import chunks
from mrtree.worker.state import WorkerState

Pair = tuple[Any, Any]


class Caller:
    """Reads a job's items and calls its mappers. Get one from `calling`."""

    def __init__(self, state: WorkerState) -> None:
        self._state, self.blocks = state, state.link
        self._functions: dict[int, Callable[[Any], Any]] = {}
        self._next_turn = 0.0

    def arguments(
        self,
        stage: int,
        items: Items,
        item: int,
        versions: tuple[bytes, ...] = (),
        look_up: CallLookUp | None = None,
    ) -> Iterator[tuple[CallContext, Any]]:
        """Yield an item's calls. With `look_up`, one that is stored has a `CachedCall` for its argument."""
        about = self._state.plan.stages[stage]
        task = StageTask(0, Map(0, 0, 0, 0), stage, None, versions=versions, look_up=look_up)
        call = CallContext(self._state, task, items)
        for item_slice in item_slices(items, item * ITEM, (item + 1) * ITEM, about, self._state):
            opened = item_slice.open()
            call.delimiter = opened.delimiter
            for batch in opened.batches:
                calls: Any = zip(batch.offsets, batch.arguments, strict=False)
                if formats.mode(about.each).arrow:
                    calls = zip(batch.offsets[:1], [batch.arguments], strict=False)
                elif about.batch:
                    calls = ((offset, [argument]) for offset, argument in calls)
                elif look_up:
                    calls = CallCache(call, about, {}).with_cached_calls(item_slice.base, calls, call)
                for offset, argument in calls:
                    yield call.at(item_slice.base + offset, 1, opened.delimiter), argument

    def items(self, job: Prepared, database: Database) -> Iterator[ListedItems]:
        """Yield the items of each leaf of a job's inputs."""
        scan = Scan(job, database, self._state, lists_in_worker=False)
        while scan.lists_here:
            scan.list_next_page()
        scan.probe_here(everything=True)
        for leaf in scan.leaves():
            yield ListedItems.load(self.blocks.get(leaf.data.items), stdin=self._state.config.stdin)

    def pairs(
        self,
        stage: int,
        call: CallContext | None,
        argument: Any,
        see: Callable[[Any], None] | None = None,
    ) -> list[Pair]:
        """Make a call and return its checked pairs. `see` gets each pair as soon as it is yielded."""
        if type(argument) is CachedCall:
            found = argument.outcome.pairs
        else:
            with context.entered(call or CallContext(self._state)):
                function = self._function(stage)
                self._wait_turn(self._state.plan.stages[stage].policy.rate)
                found = list(chunks(self._watched(function(argument), see), self.blocks))
        return [pair for chunk in found for pair in zip(chunk.keys, chunk.values, strict=True)]

    def _function(self, stage: int) -> Callable[[Any], Any]:
        if stage not in self._functions:
            about, shared = self._state.plan.stages[stage], None
            if about.shared:
                self._state.share(stage, shared := f"{self._state.scratch}/shared-{stage}")
            self._functions[stage] = self._state.prepare(about, shared)
        return self._functions[stage]

    def _wait_turn(self, rate: float | None) -> None:
        if rate:
            time.sleep(max(self._next_turn - time.monotonic(), 0))
            self._next_turn = time.monotonic() + 1 / rate

    def _watched(self, result: Any, see: Callable[[Any], None] | None) -> Any:
        def seen(pair: Any) -> Any:
            if see:
                see(pair)
            return pair

        async def awaited() -> Any:
            return [seen(pair) async for pair in result] if inspect.isasyncgen(result) else await result

        if inspect.isasyncgen(result):
            return self._state.wait_for(awaited())
        if inspect.isawaitable(result):
            result = self._state.wait_for(awaited())
        return map(seen, result) if see and isinstance(result, Iterator) else result


@contextmanager
def calling(job: Prepared, database: Database, scratch: str, stdin: str | None = None) -> Iterator[Caller]:
    """Yield a `Caller` that never commits `database`. Shell and model jobs need a coordinator instead."""

    def send(message: Message) -> None:
        if isinstance(message, Put):
            database.put(message.address, message.data, message.needs)

    loaded = job.loaded
    config = WorkerConfig(
        loaded.spec, job.options, loaded.sources, os.getcwd(), sys.path, None, "", "", stdin=stdin
    )
    state = WorkerState(
        loaded.plan, config, Link(send, Cursor(), database.get_all, complete=True), 1, scratch
    )
    try:
        yield Caller(state)
    finally:
        state.close()
