"""When a failed call is tried again, and when a job is not worth going on with."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mrtree.plan.tasks import Cause, TaskFailure

_DEATHS = 3
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0
ALIKE = 100


@dataclass(frozen=True)
class Tries:
    """What has happened to one call, or to one merge."""

    errors: int = 0
    deaths: int = 0

    def __bool__(self) -> bool:
        return bool(self.errors or self.deaths)

    @property
    def alone(self) -> bool:
        return self.deaths > 0

    @property
    def clean(self) -> bool:
        """The last try gets a new worker, so that no call is blamed for what another left behind."""
        return self.deaths == _DEATHS - 1

    def after(self, died: bool) -> Tries:
        return replace(self, deaths=self.deaths + 1) if died else replace(self, errors=self.errors + 1)

    def wait(self, retries: int, died: bool, seed: int) -> float | None:
        """Seconds until the next try, or None if there is to be none. `seed` keeps retries from bunching."""
        if died:
            return 0.0 if self.deaths < _DEATHS else None
        if self.errors > retries:
            return None
        return min(_FIRST_WAIT * 2.0 ** min(self.errors - 1, 20), _LONGEST_WAIT) * (1 + seed * 37 % 101 / 400)

    def noted(self, cause: Cause) -> Cause:
        tries = self.errors + self.deaths
        return cause._replace(error=f"{cause.error} ({tries} tries)") if tries > 1 else cause


class FailFastCheck:
    """Watches for a job in which nothing can succeed: its first calls all fail, and in the same way."""

    def __init__(self, enough: int | None) -> None:
        self._enough = enough  # None once the doubt is gone
        self._sort: str | None = None
        self._failed_once = self._failed = 0
        self._first: TaskFailure | None = None

    def dispel(self) -> None:
        self._enough = None

    def see(self, failure: TaskFailure, *, first_try: bool, last_try: bool) -> None:
        if self._sort not in (None, failure.cause.sort):
            self.dispel()
        self._sort = failure.cause.sort
        self._failed_once += first_try
        self._failed += last_try
        if last_try and (self._first is None or failure.start < self._first.start):
            self._first = failure

    @property
    def holds_back(self) -> bool:
        """Whether new calls should wait to see how the retries end."""
        return self._enough is not None and self._failed_once >= self._enough

    @property
    def verdict(self) -> tuple[int, TaskFailure] | None:
        """How many calls it took, and the first of them."""
        if self._enough is not None and self._first and self._failed >= self._enough:
            return self._enough, self._first
        return None
