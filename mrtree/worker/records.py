"""Mappers that give records, and chains that run as one mapper.

A record travels as the value of a pair whose key is None.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from operator import itemgetter
from types import GeneratorType
from typing import Any

from mrtree import formats
from mrtree.errors import CallError, UsageError
from mrtree.output.values import NoForm, fields, table_records
from mrtree.plan.stage import Policy, Stage, is_async
from mrtree.text import brief_repr
from mrtree.worker import context
from mrtree.worker.pairs import chunks

_RULE = 'with emits="records", a mapper gives a dict, an iterable of dicts, a table or None'


def as_pairs(function: Callable[[Any], Any], awaits: bool = False) -> Callable[[Any], Any]:
    """Wrap a mapper that gives records so that it gives pairs. `awaits` says that it is async."""

    def pairs(argument: Any) -> Any:
        result = function(argument)
        if result is None:
            return None
        # A dict is copied, because the mapper may fill it again before it is stored.
        if type(result) is dict:
            return [(None, result.copy())]
        return _pairs_of(result if type(result) in (GeneratorType, list) else records_of(result))

    async def awaited_pairs(argument: Any) -> Any:
        return [(None, record) async for record in awaited_records(function(argument))]

    return awaited_pairs if awaits or is_async(function) else pairs


def _pairs_of(items: Iterable[Any]) -> Iterator[tuple[None, dict[str, Any]]]:
    for item in items:
        if type(item) is dict:
            yield None, item.copy()
        elif item is not None:
            yield from zip(repeat(None), _yielded(item))


def records_of(result: Any) -> Iterator[dict[str, Any]]:
    """Yield the records in what a mapper returned, each a dict of its own."""
    if result is None:
        return
    if not inspect.isgenerator(result) and (records := _record_or_table(result)) is not None:
        yield from records
        return
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise CallError(f"{_RULE}; this one returned {type(result).__name__} {brief_repr(result)}")
    yield from map(itemgetter(1), _pairs_of(result))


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


def fuse(stages: Sequence[Stage]) -> Stage:
    """Join a chain of stages that only map into one stage, so that every row stays with its input."""
    first, *rest = stages
    if not rest:
        return first
    if any(is_async(function) for it in stages for function in (it.function, it.setup) if function):
        raise UsageError("--map-output runs a chain as one mapper, so its jobs cannot be async; join them")
    if any(stage.policy not in (Policy(), first.policy) for stage in rest):
        raise UsageError(
            "--map-output runs a chain as one mapper, so set retries, timeout, concurrency, rate and "
            "tolerate on its first job"
        )
    # A later job can only fill its batches from what one call of the first gives.
    mode = formats.mode(first.each)
    batch = None if mode.arrow or mode.chunks else max(it.batch or 0 for it in stages) or None

    def shared() -> list[Any]:
        return [stage.shared and stage.shared() for stage in stages]

    def setup(data: Sequence[Any] = (None,) * len(stages)) -> list[list[Any]]:
        given = [[it] if stage.shared else [] for stage, it in zip(stages, data, strict=True)]
        return [[it.setup(*more)] if it.setup else more for it, more in zip(stages, given, strict=True)]

    def function(argument: Any, extras: list[list[Any]]) -> Iterator[Any]:
        if batch and not first.batch and not mode.one_call:
            rows = _rows_of_each(first, argument, extras[0], context.current.get())
        else:
            rows = _rows_after(first, iter(argument if batch else [argument]), extras[0])
        for stage, more in zip(rest, extras[1:], strict=True):
            rows = _rows_after(stage, rows, more)
        return rows

    versions = [stage.map_version for stage in stages]
    return replace(
        first,
        function=function,
        setup=setup,
        shared=shared if any(stage.shared for stage in stages) else None,
        map_version=None if None in versions else ascii(versions),
        dependencies=tuple(it for stage in stages for it in stage.dependencies),
        batch=batch,
        records=stages[-1].records,
    )


def _rows_of_each(
    stage: Stage, records: list[Any], more: list[Any], call: context.CallContext
) -> Iterator[Any]:
    """Yield a stage's rows for each record of a batch, with `source()` describing that record."""
    base, offsets = call.batch
    for offset, record in zip(offsets, records, strict=True):
        with context.entered(call.at(base + offset, call.slot, call.delimiter)) as own:
            rows = list(_rows_after(stage, iter([record]), more))
        if flags := own.reads_at(base + offset):
            call.note_read(flags)
        yield from rows


def _rows_after(stage: Stage, arguments: Iterator[Any], more: list[Any]) -> Iterator[Any]:
    """Yield the records or pairs that a stage's function gives for these arguments."""
    unpacks = formats.mode(stage.each).unpacks and not stage.batch
    for argument in iter(lambda: list(islice(arguments, stage.batch)), []) if stage.batch else arguments:
        result = stage.function(*argument, *more) if unpacks else stage.function(argument, *more)
        if stage.records:
            yield from records_of(result)
        else:
            for pairs in chunks(result, context.blocks()):
                yield from zip(pairs.keys, pairs.values, strict=True)
