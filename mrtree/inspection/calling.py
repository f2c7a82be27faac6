"""Calling a job's functions in this process, one call at a time, as a worker would call them."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mrtree.plan.positions import ITEM
from mrtree.runs.prepare import Prepared
from mrtree.sources.items import Items
from mrtree.store.database import Database
from mrtree.worker import context
from mrtree.worker.arguments import sections
from mrtree.worker.call_cache import CachedCall, CallCache
from mrtree.worker.link import Cursor, Link
from mrtree.worker.messages import Message, Put, WorkerConfig
from mrtree.worker.pairs import chunks
from mrtree.worker.state import WorkerState

Pair = tuple[Any, Any]


class Caller:
    def __init__(self, session: WorkerState) -> None:
        self._session, self.blocks = session, session.link
        self._functions: dict[int, Callable[[Any], Any]] = {}
        self._next_turn = 0.0

    def arguments(
        self, stage: int, items: Items, item: int, eras: tuple[bytes, ...] = ()
    ) -> Iterator[tuple[context.CallContext, Any]]:
        """An item's calls. One that is stored under any of `eras` has a `Recalled` for its argument."""
        about = self._session.plan.stages[stage]
        call_cache = CallCache(self.blocks, about, items, eras)
        part = items.slice(item, item + 1)
        for section in sections(part, item * ITEM, (item + 1) * ITEM, about.reading, self.blocks):
            feed = section.open()
            for offsets, arguments, _ in feed.batches:
                calls: Any = zip(offsets, arguments, strict=False)
                if eras:
                    calls = call_cache.recalling(section.base, calls, _call(items, 0, feed.delimiter))
                for offset, argument in calls:
                    yield _call(items, section.base + offset, feed.delimiter), argument

    def pairs(
        self,
        stage: int,
        call: context.CallContext | None,
        argument: Any,
        see: Callable[[Any], None] | None = None,
    ) -> list[Pair]:
        """What a call gives, checked. `see` gets each pair the moment that the function lets go of it."""
        if type(argument) is CachedCall:
            found = argument.outcome.pairs
        else:
            function = self._function(stage)
            self._wait_turn(self._session.plan.stages[stage].policy.rate)
            token = context.current_call.set(call) if call else None
            try:
                found = list(chunks(self._watched(function(argument), see), self.blocks))
            finally:
                if token:
                    context.current_call.reset(token)
        return [pair for chunk in found for pair in zip(chunk.keys, chunk.values, strict=True)]

    def _function(self, stage: int) -> Callable[[Any], Any]:
        if stage not in self._functions:
            about, shared = self._session.plan.stages[stage], None
            if about.shared:
                self._session.share(stage, shared := f"{self._session.scratch}/shared-{stage}")
            self._functions[stage] = self._session.prepare(about, shared)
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
            return self._session.wait_for(awaited())
        if inspect.isawaitable(result):
            result = self._session.wait_for(awaited())
        return map(seen, result) if see and isinstance(result, Iterator) else result


def _call(items: Items, position: int, delimiter: str | None) -> context.CallContext:
    call = context.CallContext(items, lambda: position, 1)
    call.delimiter = delimiter
    return call


@contextmanager
def calling(job: Prepared, database: Database, scratch: str) -> Iterator[Caller]:
    """Not for shell and model jobs, whose calls need a coordinator. `database` is never committed."""

    def send(message: Message) -> None:
        assert isinstance(message, Put), message
        database.put(*message)

    loaded = job.loaded
    config = WorkerConfig(loaded.spec, job.options, loaded.sources, os.getcwd(), sys.path, None, "", "")
    session = WorkerState(loaded.plan, config, Link(send, Cursor(), database.get_all), 1, scratch)
    try:
        yield Caller(session)
    finally:
        session.close()
