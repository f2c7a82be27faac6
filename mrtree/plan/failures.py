"""The policy on failures: whom to blame, when to retry, when to give up, and what is tolerated."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from mrtree.frozen import frozen
from mrtree.plan.positions import ITEM, Spans, item_end
from mrtree.plan.tasks import Cause, Death, TaskFailure
from mrtree.text import Tolerance

_DEATHS = 3
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0
_FAIL_FAST_CALLS = 100


@frozen
class Tries:
    """How often one call, or one merge, has raised an error or taken its worker down."""

    errors: int = 0
    deaths: int = 0

    def __bool__(self) -> bool:
        return bool(self.errors or self.deaths)

    @property
    def alone(self) -> bool:
        return self.deaths > 0

    @property
    def clean(self) -> bool:
        """Whether to use a new worker. The last try does, so it is not blamed for what others left behind."""
        return self.deaths == _DEATHS - 1

    def after(self, died: bool) -> Tries:
        return replace(self, deaths=self.deaths + 1) if died else replace(self, errors=self.errors + 1)

    def wait(self, retries: int, died: bool, seed: int) -> float | None:
        """Return the seconds until the next try, or None if there is none. `seed` spreads retries out."""
        if died:
            return 0.0 if self.deaths < _DEATHS else None
        if self.errors > retries:
            return None
        return min(_FIRST_WAIT * 2.0 ** min(self.errors - 1, 20), _LONGEST_WAIT) * (1 + seed * 37 % 101 / 400)

    def noted(self, cause: Cause) -> Cause:
        """Return the cause with the number of tries added to its message."""
        tries = self.errors + self.deaths
        return cause._replace(error=f"{cause.error} ({tries} tries)") if tries > 1 else cause


class Blame(NamedTuple):
    """What a lost map task leads to: failures of the suspected calls, or else a place to halve the task."""

    suspects: tuple[TaskFailure, ...] = ()
    middle: int | None = None


def blame(death: Death, start: int, stop: int, spans: Spans) -> Blame:
    """Decide which of the unreported calls from `start` to `stop` may have caused a worker's death."""
    if not (cause := death.cause) or start >= stop:
        return Blame()
    if calls := sorted({position for position in death.calls if start <= position < stop}):
        bounds = zip(calls, [*calls[1:], stop], strict=True)
        return Blame(tuple(TaskFailure(it, min(spans.batch_end(it), bound), cause) for it, bound in bounds))
    if death.reading is not None and start < item_end(death.reading):
        first = max(start, death.reading // ITEM * ITEM)
        return Blame((TaskFailure(first, min(stop, item_end(first)), cause, whole=True),))
    # It died between calls, so the task is halved until the guilty one is alone in it.
    if (middle := spans.advance(start, stop, spans.calls(start, stop) // 2)) < stop:
        return Blame(middle=middle)
    return Blame((TaskFailure(start, stop, cause, whole=stop > spans.batch_end(start)),))


class FailFastCheck:
    """Notices a job in which nothing can succeed: its first calls all fail, and in the same way."""

    def __init__(self, enabled: bool, tolerance: Tolerance) -> None:
        self._enabled, self._tolerance = enabled, tolerance
        self._enough: int | None = None  # failed calls; None while the stage may be too small to judge
        self._sort: str | None = None
        self._failed_once = self._failed = 0
        self._first: TaskFailure | None = None

    def turn_off(self) -> None:
        self._enabled = False

    def set_size(self, calls: int, final: bool) -> None:
        """Note how many calls the stage has so far. A share that is tolerated needs the final number."""
        enough = max(_FAIL_FAST_CALLS, self._tolerance.allowed(calls) + 1)
        if calls > enough and (final or not self._tolerance.percent):
            self._enough = enough

    def see(self, failure: TaskFailure, *, first_try: bool, last_try: bool) -> None:
        if self._sort not in (None, failure.cause.sort):
            self.turn_off()
        self._sort = failure.cause.sort
        self._failed_once += first_try * failure.calls
        self._failed += last_try * failure.calls
        if last_try and (self._first is None or failure.start < self._first.start):
            self._first = failure

    @property
    def holds_back(self) -> bool:
        """Whether new calls should wait to see how the retries end."""
        return self._enabled and self._enough is not None and self._failed_once >= self._enough

    @property
    def verdict(self) -> tuple[int, TaskFailure] | None:
        """The number of calls that failed alike and the first of them, if that is enough to give up."""
        if self._enabled and self._enough is not None and self._first and self._failed >= self._enough:
            return self._enough, self._first
        return None


class Verdict(NamedTuple):
    """How a stage's failures are judged."""

    tolerated: bool  # whether its failed calls are within the tolerance
    complete: bool


def judge(
    failures: Iterable[TaskFailure], tolerance: Tolerance, *, items: int, calls: int, succeeded: int | None
) -> Verdict:
    """Judge a stage of so many items and expected calls. `succeeded` is None if it was stopped early."""
    failed = lost_items = in_merges = 0
    for failure in failures:
        in_merges += failure.in_merge
        failed += 0 if failure.in_merge else failure.calls
        lost_items += failure.whole
    if succeeded is not None:
        calls = succeeded + failed
    nothing_left = succeeded == 0 and (failed > 1 or lost_items > 0)
    # Nobody knows how many lines a lost item had, so such items are held to the same share of all items.
    within = (
        failed <= tolerance.allowed(calls) and lost_items <= tolerance.allowed(items) and not nothing_left
    )
    return Verdict(within, within and not in_merges)
