"""Calling a job's functions in this process, one call at a time, as a worker would call them."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mrtree.inputs.items import Items
from mrtree.planning.positions import ITEM
from mrtree.runs.preparing import Prepared
from mrtree.store.database import Database
from mrtree.tasks import services
from mrtree.tasks.feeding import sections
from mrtree.tasks.link import Cursor, Link
from mrtree.tasks.memos import Memos, Recalled
from mrtree.tasks.messages import Briefing, Message, Put
from mrtree.tasks.pairs import chunks
from mrtree.tasks.session import Session

Pair = tuple[Any, Any]


class Caller:
    def __init__(self, session: Session) -> None:
        self._session, self.blocks = session, session.link
        self._functions: dict[int, Callable[[Any], Any]] = {}
        self._next_turn = 0.0

    def arguments(
        self, stage: int, items: Items, item: int, eras: tuple[bytes, ...] = ()
    ) -> Iterator[tuple[services.Call, Any]]:
        """An item's calls. One that is stored under any of `eras` has a `Recalled` for its argument."""
        about = self._session.program.stages[stage]
        memos = Memos(self.blocks, about, items, eras)
        part = items.slice(item, item + 1)
        for section in sections(part, item * ITEM, (item + 1) * ITEM, about.reading, self.blocks):
            feed = section.open()
            for offsets, arguments, _ in feed.batches:
                calls: Any = zip(offsets, arguments, strict=False)
                if eras:
                    calls = memos.recalling(section.base, calls, _call(items, 0, feed.delimiter))
                for offset, argument in calls:
                    yield _call(items, section.base + offset, feed.delimiter), argument

    def pairs(
        self, stage: int, call: services.Call | None, argument: Any, see: Callable[[Any], None] | None = None
    ) -> list[Pair]:
        """What a call gives, checked. `see` gets each pair the moment that the function lets go of it."""
        if type(argument) is Recalled:
            found = argument.outcome.pairs
        else:
            function = self._function(stage)
            self._wait_turn(self._session.program.stages[stage].policy.rate)
            token = services.current_call.set(call) if call else None
            try:
                found = list(chunks(self._watched(function(argument), see), self.blocks))
            finally:
                if token:
                    services.current_call.reset(token)
        return [pair for chunk in found for pair in zip(chunk.keys, chunk.values, strict=True)]

    def _function(self, stage: int) -> Callable[[Any], Any]:
        if stage not in self._functions:
            about, shared = self._session.program.stages[stage], None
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


def _call(items: Items, position: int, delimiter: str | None) -> services.Call:
    call = services.Call(items, lambda: position, 1)
    call.delimiter = delimiter
    return call


@contextmanager
def calling(job: Prepared, database: Database, scratch: str) -> Iterator[Caller]:
    """Not for shell and model jobs, whose calls need a coordinator. `database` is never committed."""

    def send(message: Message) -> None:
        assert isinstance(message, Put), message
        database.put(*message)

    loaded = job.loaded
    briefing = Briefing(loaded.recipe, job.options, loaded.sources, os.getcwd(), sys.path, None, "", "")
    session = Session(loaded.program, briefing, Link(send, Cursor(), database.get_all), 1, scratch)
    try:
        yield Caller(session)
    finally:
        session.close()
