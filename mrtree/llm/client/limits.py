"""A job's limits on its requests: how many at once, how fast, and how many tokens and dollars in all."""

from __future__ import annotations

import contextvars
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mrtree.errors import CallError, MrtreeError
from mrtree.llm import tokens
from mrtree.worker import context

T = TypeVar("T")
R = TypeVar("R")

# Without max_tokens, a request reserves the longest reply so far. These are its floor and its first guess.
_REPLY_TOKENS, _FIRST_REPLY_TOKENS = 1024, 16_384
_IN_FLIGHT, _STOPPING = "_requests in flight", 1 << 30  # a counter, and what is added to it to stop the job
_LONGEST_DRAIN = 30  # seconds
_TIME_TO_STORE = 0.25  # seconds for the last answers to reach the store
_MOST_FAILURES = 25  # in one group. Past this many, the rest of its requests are not made


class Usage(NamedTuple):
    """The tokens that a request sent and received."""

    sent: int
    received: int


@dataclass(frozen=True)
class RequestRate:
    """A rate limit, as the seconds that each call or token uses up."""

    name: str
    unit: str  # "llm_call", "llm_tokens" or "embedding_call"
    seconds: float


@dataclass(frozen=True)
class RequestLimits:
    """The limits that all of a job's workers share. The coordinator keeps their counts."""

    concurrency: int
    rates: tuple[RequestRate, ...] = ()
    token_budget: int | None = None
    price: tuple[float, float] | None = None  # dollars for a million tokens sent, and received
    budget: float | None = None  # dollars

    def rate_costs(self, body: Mapping[str, Any], size: int) -> list[tuple[str, float]]:
        """Return the seconds that a request of `size` tokens uses up of each rate limit."""
        amounts = {"llm_call": 1, "llm_tokens": size} if "messages" in body else {"embedding_call": 1}
        return [(it.name, it.seconds * amounts[it.unit]) for it in self.rates if it.unit in amounts]

    def nanodollars(self, usage: Usage) -> int:
        """Return what these tokens cost, in a unit small enough for whole-number counters."""
        sent, received = self.price or (0, 0)
        return round(1000 * (usage.sent * sent + usage.received * received))

    def record(self, usage: Usage) -> None:
        """Add an answered request to the run's counters."""
        context.count("model calls", 1)
        context.count("tokens", sum(usage))
        if self.price:
            context.count("nanodollars", self.nanodollars(usage))
        if (self.budget or self.token_budget) and usage.received > context.count("_longest reply", 0):
            with context.permit("longest reply", 1):
                context.count("_longest reply", max(usage.received - context.count("_longest reply", 0), 0))

    @contextmanager
    def reserve(self, body: Mapping[str, Any], size: int, timeout: float) -> Iterator[None]:
        """Set aside a request's share of the budgets while it runs, or stop the job if none is left."""
        shares = []
        if self.budget or self.token_budget:
            with context.permit("budget", 1):
                shares = self._shares(body, size)
                for share in shares:
                    share.wait_for_room(timeout)
                for share in shares:
                    share.reserved(share.most)
        try:
            with _counted_in_flight():
                yield
        finally:
            for share in shares:
                share.reserved(-share.most)

    def _shares(self, body: Mapping[str, Any], size: int) -> list[_BudgetShare]:
        if not (reply := body.get("max_tokens") or body.get("max_completion_tokens")):
            longest = context.count("_longest reply", 0)
            reply = max(longest, _REPLY_TOKENS) if longest else _FIRST_REPLY_TOKENS
        prompt, whole = Usage(size, 0), Usage(size, int(reply) if "messages" in body else 0)
        shares = []
        if self.token_budget:
            shares.append(_BudgetShare("tokens", self.token_budget, sum(prompt), sum(whole)))
        if self.budget:
            costs = map(self.nanodollars, (prompt, whole))
            shares.append(_BudgetShare("nanodollars", round(self.budget * 1e9), *costs))
        return shares


@contextmanager
def _counted_in_flight() -> Iterator[None]:
    """Count a request as in flight. If the job is stopping, it is never sent."""
    if context.count(_IN_FLIGHT, 1) >= _STOPPING:
        context.count(_IN_FLIGHT, -1)
        _wait_for_requests()
        time.sleep(4 * _TIME_TO_STORE)  # by then the error that stops the job has been reported
        raise MrtreeError("stopped, since a model cannot be used")
    try:
        yield
    finally:
        context.count(_IN_FLIGHT, -1)


def finish_requests() -> None:
    """Before the job stops, wait for the answers that are on their way, since they will be paid for."""
    if context.count(_IN_FLIGHT, _STOPPING) % _STOPPING:
        _wait_for_requests()
    time.sleep(_TIME_TO_STORE)


def _wait_for_requests() -> None:
    deadline = time.monotonic() + _LONGEST_DRAIN
    while context.count(_IN_FLIGHT, 0) % _STOPPING and time.monotonic() < deadline:
        time.sleep(0.05)


class _BudgetShare(NamedTuple):
    """What one request needs of one budget: `least` for its prompt, and `most` with its reply."""

    counter: str
    budget: int
    least: int
    most: int

    def reserved(self, change: int) -> int:
        return context.count(f"_reserved {self.counter}", change)

    def wait_for_room(self, timeout: float) -> None:
        """Wait while the request does not fit beside those in flight, and raise if it does not fit alone.

        The job therefore stops only when none is in flight, and passes the budget by one reply at most.
        """
        deadline = time.monotonic() + timeout  # a worker that died never gives back what it reserved
        while True:
            reserved, spent = self.reserved(0), context.count(self.counter, 0)
            if spent + reserved + self.most <= self.budget:
                return
            if reserved and time.monotonic() < deadline:
                time.sleep(0.02)
            elif spent + self.least <= self.budget and spent < self.budget:
                return
            else:
                time.sleep(_TIME_TO_STORE)
                raise self._exhausted(spent)

    def _exhausted(self, spent: int) -> MrtreeError:
        if self.counter == "tokens":
            return MrtreeError(
                f"--token-budget {self.budget:,} is reached: {spent:,} tokens are spent, "
                f"and the next call needs about {self.least:,}"
            )
        return MrtreeError(
            f"--budget {dollars(self.budget)} is reached: {dollars(spent)} is spent, "
            f"and the next call needs at least {dollars(self.least)}"
        )


def dollars(nanodollars: int) -> str:
    """Format an amount as "$12.30", or with more decimals where it is small."""
    amount = nanodollars / 1e9
    return f"${amount:,.{2 if amount >= 1 or not amount else 4 if amount >= 0.001 else 6}f}"


def request_tokens(body: Mapping[str, Any], count: Callable[[str], int] = tokens.count) -> int:
    """Estimate the tokens of a request: its messages or texts, and its tools or schema."""
    texts = [*body.get("input", ()), *(message.get("content") or "" for message in body.get("messages", ()))]
    formats = [json.dumps(body[name]) for name in ("tools", "response_format") if name in body]
    return sum(count(text) + 4 for text in texts + formats)


class RequestThreads:
    """Runs the requests of one call side by side, so that a single group can use the job's concurrency.

    All the calls in a process share `size` threads, which bounds the number of batches in memory.
    """

    def __init__(self, size: int) -> None:
        self._free = threading.Semaphore(size)
        self._local = threading.local()

    def map(self, function: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
        """Return the results in order. After a `CallError` the rest still run, for a resume to reuse."""
        if getattr(self._local, "inside", False):  # waiting here for a thread could deadlock
            return list(map(function, arguments))
        results: dict[int, R] = {}
        errors: dict[int, BaseException] = {}
        stop, ended = threading.Event(), threading.Semaphore(0)

        def run(number: int, argument: T) -> None:
            self._local.inside = True
            try:
                results[number] = function(argument)
            except BaseException as error:
                errors[number] = error
                if not isinstance(error, CallError) or len(errors) >= _MOST_FAILURES:
                    stop.set()
            finally:
                self._free.release()
                ended.release()

        started = 0
        try:
            for argument in arguments:
                self._free.acquire()
                if stop.is_set():
                    self._free.release()
                    break
                in_context = contextvars.copy_context().run
                threading.Thread(target=in_context, args=(run, started, argument), daemon=True).start()
                started += 1
        except Exception as error:
            errors[started] = error
        for _ in range(started):
            ended.acquire()
        if errors:
            raise errors[min(errors, key=lambda number: (isinstance(errors[number], CallError), number))]
        return [results[number] for number in range(started)]
