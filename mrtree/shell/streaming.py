"""Passes `key<TAB>value` lines between commands, by the conventions of Hadoop streaming."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any
from urllib.parse import quote_from_bytes

from mrtree import reducers
from mrtree.errors import CallError, UsageError
from mrtree.formats.framing import LIMIT, TOO_LONG
from mrtree.reducers import Reducer
from mrtree.shell.command import Command, in_parts
from mrtree.sources.file import Chunk, File
from mrtree.sources.urls import is_url
from mrtree.text import brief_repr, printable
from mrtree.worker import context

Pair = tuple[bytes, bytes]

_SORTED_AT_ONCE = 32 << 20  # bytes of memory
_OF_TEXTS = re.compile(r"count|first|last|collect|(count_|approx_)?distinct|most_common.*")
# The reducers that take arguments: their type, and an example.
_WITH_ARGUMENTS: dict[str, tuple[type, str]] = {
    "top": (int, "3"),
    "most_common": (int, "3"),
    "quantiles": (float, "0.5, 0.95"),
    "approx_quantiles": (float, "0.5, 0.95"),
}
_NUMBER = re.compile(rb"\s*[-+]?(?:(\d+)|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


def built_in(text: str) -> Reducer[Any, Any, Any] | None:
    """Return the built-in reducer that `--reduce` names, if any: `sum`, `top(3)`, `quantiles(0.5, 0.9)`."""
    name, parenthesis, arguments = text.partition("(")
    if name in _WITH_ARGUMENTS:
        kind, example = _WITH_ARGUMENTS[name]
        try:
            made: Reducer[Any, Any, Any] = getattr(reducers, name)(*map(kind, arguments[:-1].split(",")))
        except (ValueError, TypeError):
            pass
        else:
            if arguments.endswith(")"):
                return made
        raise UsageError(f"--reduce {printable(text)} should be like '{name}({example})'")
    if parenthesis and name in ("agg", "fields"):
        raise UsageError(f"{name} needs values with fields, and a command gives one text for each key")
    found = getattr(reducers, text) if text in reducers.__all__ else None
    return found if isinstance(found, Reducer) else None


def takes_numbers(reducer: str) -> bool:
    """Tell whether the values of the built-in reducer with this name must be numbers."""
    return not _OF_TEXTS.fullmatch(reducer)


def pairs(output: Iterable[bytes]) -> Iterator[Pair]:
    """Split a command's output into pairs. A line ends at LF, CR or CRLF, and its key at the first tab."""
    unfinished: list[bytes] = []
    for chunk in output:
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1  # a last CR may be half of a CRLF
        if end:
            yield from _split(b"".join([*unfinished, chunk[:end]]))
            unfinished = []
        unfinished.append(chunk[end:])
        if not len(unfinished) % 64 and sum(map(len, unfinished)) > LIMIT:
            raise CallError(f"a line of its output is {TOO_LONG}")
    yield from _split(b"".join(unfinished))


def _split(lines: bytes) -> list[Pair]:
    return [line.partition(b"\t")[::2] for line in lines.splitlines()]


def decoded(output: Iterable[bytes], numbers: bool) -> Iterator[tuple[str, Any]]:
    """Yield the pairs of an output as text or numbers, for a built-in reducer. Empty lines are skipped."""
    for key, value in pairs(output):
        if not (key or value):
            continue
        name = key.decode(errors="surrogateescape")
        if not numbers:
            yield name, value.decode(errors="surrogateescape")
        elif match := _NUMBER.fullmatch(value):
            yield name, int(value) if match[1] else float(value)
        else:
            line = (key + b"\t" + value if value else key).decode(errors="replace")
            raise CallError(f"the reducer needs lines of key<TAB>number, and got {brief_repr(line)}")


def combined(mapped: Iterator[Pair], combine: Command | None) -> Iterator[Pair]:
    """Pipe one call's pairs, sorted, through --combine. If they are many, do so in portions."""
    if not combine:
        yield from mapped
        return
    while portion := list(_portion(mapped)):
        portion.sort(key=itemgetter(0))
        yield from pairs(combine.run(_as_lines(portion), _task_variables("m")))


def _portion(mapped: Iterator[Pair]) -> Iterator[Pair]:
    weight = 0
    for pair in mapped:
        yield pair
        if (weight := weight + len(pair[0]) + len(pair[1]) + 140) > _SORTED_AT_ONCE:
            return


def reduced(groups: Iterable[tuple[bytes, Iterable[bytes]]], reduce: Command) -> Iterator[bytes]:
    """Pipe all the sorted pairs through --reduce, and yield its stdout."""
    lines = _as_lines((key, value) for key, values in groups for value in values)
    return reduce.run(lines, _task_variables("r"))


def _as_lines(some: Iterable[Pair]) -> Iterator[bytes]:
    return in_parts(map(b"%b\t%b\n".__mod__, some), 1 << 16)


def variables(item: File | Chunk | str) -> dict[str, str]:
    """Return the environment variables that Hadoop gives a mapper, under their new and old names."""
    found = _task_variables("m")
    if not isinstance(item, str):
        name = item.name if isinstance(item, File) else context.source().name
        if isinstance(item, File) and item._input.is_local:
            name = item._input.location  # for stdin, the file that holds it
        uri = name if is_url(name) else "file://" + quote_from_bytes(os.fsencode(os.path.abspath(name)))
        found["mapreduce_map_input_file"] = found["map_input_file"] = uri
    if isinstance(item, File):
        found["mapreduce_map_input_start"] = found["map_input_start"] = "0"
        found["mapreduce_map_input_length"] = found["map_input_length"] = str(item._input.size)
    return found


def _task_variables(kind: str) -> dict[str, str]:
    """Return Hadoop's ids for the current call. `kind` is "m" for a mapper and "r" for a reducer."""
    run, number = context.run_id(), context.current.get().item
    task, is_map = f"{run}_0001_{kind}_{number:06}", str(kind == "m").lower()
    names = {
        "mapreduce_job_id mapred_job_id": f"job_{run}_0001",
        "mapreduce_task_id mapred_tip_id": f"task_{task}",
        "mapreduce_task_attempt_id mapred_task_id": f"attempt_{task}_0",
        "mapreduce_task_partition mapred_task_partition": str(number),
        "mapreduce_task_ismap mapreduce_task_is_map mapred_task_is_map": is_map,
        "mapreduce_job_local_dir job_local_dir": context.scratch(),
    }
    return {name: value for spellings, value in names.items() for name in spellings.split()}
