"""The two views that only append lines: plain text for a person, and JSON for a program."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TextIO

from mrtree import text
from mrtree.plan import events
from mrtree.views import wording
from mrtree.views.progress import ENDED, RunProgress
from mrtree.views.streams import write

_SHORTEST_PAUSE, _LONGEST_PAUSE = 10, 600  # seconds between plain lines; the pause doubles each time
_JSON_PAUSE = 1.0  # seconds between "listing" or "progress" events
_FAILURES_SHOWN = 10
_SURROGATE = re.compile("[\ud800-\udfff]")
_ONLY_IF_SET = ("lines", "bytes", "tallies", "lost_lines", "lost_bytes")


def notices_only(stream: TextIO, event: events.Event) -> None:
    """Write the notices among the events, and nothing else. This is the view "none"."""
    if isinstance(event, events.Notice):
        write(stream, text.printable_lines(event.text) + "\n")


class PlainView:
    """A view for a log file: whole lines, no escape codes, and ever fewer of them as a run goes on."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock = stream, clock
        self._progress = RunProgress(clock())
        self._next_line: float = _SHORTEST_PAUSE

    def __call__(self, event: events.Event, /) -> None:
        now = self._clock()
        self._progress.apply(event, now)
        notices_only(self._stream, event)
        for line in self._lines(event, now):
            write(self._stream, line + "\n")

    def _lines(self, event: events.Event, now: float) -> list[str]:
        progress = self._progress
        elapsed = now - progress.began
        match event:
            case events.StageStarted() if run := progress.start:
                which = f" stage {event.stage + 1} of {len(run.stages)}, {text.printable(event.name)}"
                parts = [
                    text.count(event.total, event.unit),
                    text.size(event.bytes),
                    wording.shape(progress.stages[event.stage].shards),
                    text.count(run.workers, "worker"),
                ]
                return [f"{run.id}{which if len(run.stages) > 1 else ''}: {', '.join(parts)}"]
            case events.RunStarted():
                self._next_line = _SHORTEST_PAUSE
            case events.ListingProgress() if elapsed >= self._next_line:
                return [self._progress_line(elapsed, "", wording.listing(event))]
            case events.Working() if elapsed >= self._next_line and (stage := progress.stage):
                parts = [wording.amount(stage), *wording.pace(stage, now)]
                return [self._progress_line(elapsed, f"{wording.percent(stage)}%", parts)]
            case events.Failed(failure=failure) if progress.failures <= _FAILURES_SHOWN:
                return [text.printable(f"  failed: {failure.place}: {wording.error(failure)}")]
            case events.Failed() if progress.failures == _FAILURES_SHOWN + 1:
                return ["  further failures are only counted here; mrtree status lists them"]
            case events.RunEnded():
                summary = f"{event.id} {event.state}: {wording.summary(event, progress.listed)}"
                return [summary, *wording.remarks(event, progress)]
        return []

    def _progress_line(self, elapsed: float, percent: str, parts: list[str]) -> str:
        self._next_line = elapsed + min(elapsed, _LONGEST_PAUSE)
        failed = [f"{self._progress.failures:,} failed"] if self._progress.failures else []
        parts = [*parts, *failed, *wording.spent(self._progress)]
        return f"{wording.clock(elapsed):>7} {percent:>4}  {', '.join(parts)}"


def dumps(value: Any, indent: int | None = None) -> str:
    """Return ASCII JSON that any parser takes. A byte of a file name that is not UTF-8 reads `\\xe9`."""
    return json.dumps(_valid(value), indent=indent)


def _valid(value: Any) -> Any:
    match value:
        case str():
            return _SURROGATE.sub(lambda match: text.printable(match[0]), value)
        case dict():
            return {_valid(key): _valid(item) for key, item in value.items()}
        case list() | tuple():
            return [_valid(item) for item in value]
    return value


def fields_of(record: events.Failure | events.RunEnded, without: str = "") -> dict[str, Any]:
    """Return a record's fields for JSON, leaving out those that apply to few jobs unless they are set."""
    fields = vars(record).items()
    return {name: value for name, value in fields if name != without and (value or name not in _ONLY_IF_SET)}


def emit(stream: TextIO, event: str, **fields: Any) -> None:
    """Write one event as a line of JSON."""
    write(stream, dumps({"event": event, "time": round(time.time(), 3), **fields}) + "\n")


class JsonView:
    """A view for a program: one JSON object a line. docs/inspecting.md lists the events and their fields."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock = stream, clock
        self._progress = RunProgress(clock())
        self._next_progress = self._progress.began + _JSON_PAUSE

    def __call__(self, event: events.Event, /) -> None:
        now, stream, progress = self._clock(), self._stream, self._progress
        progress.apply(event, now)
        match event:
            case events.RunStarted():
                emit(stream, "started", id=event.id, stages=event.stages, workers=event.workers)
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
            case events.ListingProgress() if now >= self._next_progress:
                self._next_progress = now + _JSON_PAUSE
                counts = {"inputs": event.inputs, "done": event.done, "reused": event.reused}
                emit(
                    stream,
                    "listing",
                    **counts,
                    failures=progress.failures,
                    counters=wording.json_counters(progress.counters),
                )
            case events.Working() if now >= self._next_progress and (stage := progress.stage):
                self._next_progress = now + _JSON_PAUSE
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
                    counters=wording.json_counters(progress.counters),
                )
            case events.Failed():
                # Whether it is tolerated is not known until the stage ends.
                emit(stream, "failure", **fields_of(event.failure, without="tolerated"))
            case events.Notice():
                emit(stream, "notice", text=event.text)
            case events.RunEnded():
                emit(
                    stream,
                    "ended",
                    **fields_of(event, without="done"),
                    counters=wording.json_counters(progress.counters),
                )
