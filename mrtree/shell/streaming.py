"""`key<TAB>value` lines between commands, by the conventions of Hadoop streaming."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from mrtree import reducers
from mrtree.errors import CallError, UsageError
from mrtree.formats.framing import LIMIT, TOO_LONG
from mrtree.reducers import Reducer
from mrtree.shell.running import Command, in_parts
from mrtree.sources.file import Chunk, File
from mrtree.text import brief_repr
from mrtree.worker import context

Pair = tuple[bytes, bytes]

_SORTED_AT_ONCE = 32 << 20  # bytes of memory
_OF_TEXTS = ("count", "first", "last", "collect", "distinct")
_NUMBER = re.compile(rb"\s*[-+]?(?:(\d+)|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


def built_in(text: str) -> Reducer[Any, Any, Any] | None:
    """The reducer that `--reduce` names, if it is no command: `sum`, `top(3)`, `quantiles(0.5, 0.9)`."""
    if match := re.fullmatch(r"(top|quantiles)(?:\((.*)\))?", text):
        try:
            numbers = list(map(int if match[1] == "top" else float, (match[2] or "").split(",")))
            made: Reducer[Any, Any, Any] = getattr(reducers, match[1])(*numbers)
        except (ValueError, TypeError):
            raise UsageError(f"--reduce {text} should be like 'top(3)' or 'quantiles(0.5, 0.95)'") from None
        return made
    found = getattr(reducers, text) if text in reducers.__all__ else None
    return found if isinstance(found, Reducer) else None


def takes_numbers(reducer: Reducer[Any, Any, Any]) -> bool:
    return reducer._name not in _OF_TEXTS


def pairs(output: Iterable[bytes]) -> Iterator[Pair]:
    """A line ends at LF, CR or CRLF, and its key at the first tab."""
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
    """For a built-in reducer. Empty lines are passed over."""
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
    """The combiner gets one call's lines, sorted; in several portions, if they are many."""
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
    lines = _as_lines((key, value) for key, values in groups for value in values)
    return reduce.run(lines, _task_variables("r"))


def _as_lines(some: Iterable[Pair]) -> Iterator[bytes]:
    return in_parts(map(b"%b\t%b\n".__mod__, some), 1 << 16)


def variables(item: File | Chunk | str) -> dict[str, str]:
    """A mapper's, under Hadoop's new names and its old ones."""
    found = _task_variables("m")
    if not isinstance(item, str):
        path = item._location if isinstance(item, File) else context.source().path
        about = {"file": Path(os.path.abspath(path)).as_uri()}
        if isinstance(item, File):
            about |= {"start": "0", "length": str(item._listed()[0])}
        for name, value in about.items():
            found[f"mapreduce_map_input_{name}"] = found[f"map_input_{name}"] = value
    return found


def _task_variables(kind: str) -> dict[str, str]:
    run, number = context.run_id(), context.current_call.get().item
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
