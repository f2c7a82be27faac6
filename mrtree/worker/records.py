"""Mappers that give records. Each record travels as the value of a pair whose key is None."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from mrtree.errors import CallError
from mrtree.output.values import NoForm, fields, table_records
from mrtree.plan.stage import is_async
from mrtree.text import brief_repr

_RULE = 'with emits="records", a mapper gives a dict, an iterable of dicts, a table or None'


def as_pairs(function: Callable[[Any], Any], awaits: bool = False) -> Callable[[Any], Any]:
    """Wrap a mapper that gives records so that it gives pairs. `awaits` says that it is async."""

    def pairs(argument: Any) -> Any:
        result = function(argument)
        if result is None:
            return None
        # A dict is copied, because the mapper may fill it again before it is stored.
        return [(None, result.copy())] if type(result) is dict else _pairs_of(result)

    async def awaited_pairs(argument: Any) -> Any:
        return [(None, record) async for record in awaited_records(function(argument))]

    return awaited_pairs if awaits or is_async(function) else pairs


def _pairs_of(result: Any) -> Iterator[tuple[None, dict[str, Any]]]:
    for record in records_of(result):
        yield None, record


def records_of(result: Any) -> Iterator[dict[str, Any]]:
    """Yield the records in what a mapper returned, each a dict of its own."""
    if result is None:
        return
    if not inspect.isgenerator(result) and (records := _record_or_table(result)) is not None:
        yield from records
        return
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise CallError(f"{_RULE}; this one returned {type(result).__name__} {brief_repr(result)}")
    for item in result:
        if type(item) is dict:
            yield item.copy()
        elif item is not None:
            yield from _yielded(item)


async def awaited_records(result: Any) -> AsyncIterator[dict[str, Any]]:
    """Yield the records in what a mapper returned, which may be awaitable or an async generator."""
    if inspect.isasyncgen(result):
        async for item in result:
            for record in records_of([item]):
                yield record
    else:
        for record in records_of(await result if inspect.isawaitable(result) else result):
            yield record


def _yielded(item: Any) -> Iterable[dict[str, Any]]:
    if (records := _record_or_table(item)) is None:
        raise CallError(f"{_RULE}; this one gave {type(item).__name__} {brief_repr(item)} as a record")
    return records


def _record_or_table(value: Any) -> Iterable[dict[str, Any]] | None:
    """Return the records of a table, or the one that a mapping, named tuple, dataclass or Series is."""
    try:
        return table_records(value) if (named := fields(value)) is None else [dict(named)]
    except NoForm as error:
        raise CallError(str(error)) from None
