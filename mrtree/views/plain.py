"""Progress for a log: whole lines, no escape codes, and ever fewer of them as a run goes on."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TextIO

from mrtree import text
from mrtree.plan import events
from mrtree.views import wording, write
from mrtree.views.progress import Progress

_SHORTEST_PAUSE, _LONGEST_PAUSE = 10, 600  # seconds between lines; in between, the time that has passed
_FAILURES_SHOWN = 10


def notices_only(stream: TextIO, event: events.Event) -> None:
    if isinstance(event, events.Notice):
        write(stream, text.printable_lines(event.text) + "\n")


class PlainView:
    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock = stream, clock
        self._progress = Progress(clock())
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
            case events.Working() if elapsed >= self._next_line:
                self._next_line = elapsed + min(elapsed, _LONGEST_PAUSE)
                stage = progress.stages[event.stage]
                parts = [wording.amount(stage), *wording.pace(stage, now)]
                parts += [f"{progress.failures:,} failed"] if progress.failures else []
                parts += wording.counters(progress.counters)
                return [f"{wording.clock(elapsed):>7} {wording.percent(stage):>3}%  {', '.join(parts)}"]
            case events.Failed(failure=failure) if progress.failures <= _FAILURES_SHOWN:
                return [text.printable(f"  failed: {failure.place}: {failure.error}")]
            case events.Failed() if progress.failures == _FAILURES_SHOWN + 1:
                return ["  further failures are only counted here; mrtree status lists them"]
            case events.RunEnded():
                summary = f"{event.id} {event.state}: {wording.summary(event, progress.listed)}"
                return [summary, *wording.remarks(event, progress.counters)]
        return []
