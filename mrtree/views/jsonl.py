"""Progress for a program: one JSON object a line. docs/inspecting.md lists the events and their fields."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TextIO

from mrtree.plan import events
from mrtree.text import printable
from mrtree.views import write
from mrtree.views.progress import ENDED, Progress

_PAUSE = 1.0  # seconds between "progress" events
_SURROGATE = re.compile("[\ud800-\udfff]")


def dumps(value: Any, indent: int | None = None) -> str:
    """ASCII JSON that any parser takes. A byte of a file name that is not UTF-8 reads `\\xe9`."""
    return json.dumps(_valid(value), indent=indent)


def _valid(value: Any) -> Any:
    match value:
        case str():
            return _SURROGATE.sub(lambda match: printable(match[0]), value)
        case dict():
            return {_valid(key): _valid(item) for key, item in value.items()}
        case list() | tuple():
            return [_valid(item) for item in value]
    return value


def emit(stream: TextIO, event: str, **fields: Any) -> None:
    write(stream, dumps({"event": event, "time": round(time.time(), 3), **fields}) + "\n")


class JsonView:
    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock = stream, clock
        self._progress = Progress(clock())
        self._next_progress = self._progress.began + _PAUSE

    def __call__(self, event: events.Event, /) -> None:
        now, stream, progress = self._clock(), self._stream, self._progress
        progress.apply(event, now)
        match event:
            case events.RunStarted():
                emit(stream, "started", **asdict(event))
            case events.Listed():
                emit(stream, "listed", **asdict(event))
            case events.StageStarted():
                size = {"unit": event.unit, "total": event.total, "bytes": event.bytes}
                levels = progress.stages[event.stage].shards
                emit(stream, "stage", stage=event.stage + 1, name=event.name, **size, levels=levels)
            case events.ShardChanged() if event.state in ENDED:
                emit(
                    stream,
                    "shard",
                    path=events.shard_path(event.stage, event.path),
                    state=event.state,
                    reused=0 < event.done <= event.reused,
                    seconds=round(event.seconds, 3),
                )
            case events.Working() if now >= self._next_progress:
                self._next_progress = now + _PAUSE
                stage = progress.stages[event.stage]
                emit(
                    stream,
                    "progress",
                    stage=event.stage + 1,
                    done=stage.whole(stage.root.done),
                    total=stage.start.total,
                    reused=stage.whole(stage.root.reused),
                    failures=progress.failures,
                    rate=stage.rate(now),
                    seconds_left=stage.seconds_left(now),
                    counters=dict(progress.counters),
                )
            case events.Failed():
                # Whether it is tolerated is not known until the stage ends.
                fields = {name: value for name, value in asdict(event.failure).items() if name != "tolerated"}
                emit(stream, "failure", **fields)
            case events.Notice():
                emit(stream, "notice", text=event.text)
            case events.RunEnded():
                emit(stream, "ended", **asdict(event), counters=dict(progress.counters))
