"""Sending a request under the job's limits: its call window, its rates and its token budget."""

import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mrtree.errors import CallError, MrtreeError
from mrtree.llm import tokens
from mrtree.llm.client import providers
from mrtree.llm.client.refusals import Transient, Unusable
from mrtree.llm.client.routes import Route
from mrtree.text import duration
from mrtree.worker import context

FIRST_WAIT = 0.5  # it doubles with each try
_LONGEST_WAIT = 30
_LONGEST_RETRY_AFTER = 120
_TRIES = {"busy": 12, "broken": 5, "unreachable": 4}
_REPLY = 1024  # held back from the budget for each call in flight, unless max_tokens says how much


@dataclass(frozen=True)
class Rate:
    name: str  # of its meter
    counts: str  # "llm_call", "llm_tokens" or "embedding_call"
    seconds: float  # that each takes up


@dataclass(frozen=True)
class Limits:
    concurrency: int
    rates: tuple[Rate, ...] = ()
    budget: int | None = None


@dataclass(frozen=True)
class Patience:
    timeout: float = 120
    timeouts: int = 2  # more tries after one
    brief: bool = False  # another model stands ready, so try this one only twice


def send(
    route: Route, path: str, body: Mapping[str, Any], limits: Limits, patience: Patience
) -> dict[str, Any]:
    size = size_of(body)
    amounts = {"llm_call": 1, "llm_tokens": size} if path == providers.CHAT else {"embedding_call": 1}
    costs = [
        (rate.name, rate.seconds * amounts[rate.counts]) for rate in limits.rates if rate.counts in amounts
    ]
    room = (
        (body.get("max_tokens") or body.get("max_completion_tokens") or _REPLY) if "messages" in body else 0
    )
    failures: Counter[str] = Counter()
    while True:
        with context.permit("model", limits.concurrency, costs):
            try:
                with _within(limits.budget, size, room, patience.timeout):
                    reply = providers.post(route, path, body, patience.timeout)
                    context.count("tokens", _spent(reply, size))
                context.count("model calls", 1)
                return reply
            except Transient as error:
                failures[error.kind] += 1
                # The wait keeps its permit, so a server that is struggling gets fewer calls.
                time.sleep(_wait(error, failures[error.kind], patience))


def size_of(body: Mapping[str, Any]) -> int:
    texts = [*body.get("input", ()), *(message.get("content") or "" for message in body.get("messages", ()))]
    formats = [json.dumps(body[name]) for name in ("tools", "response_format") if name in body]
    return sum(tokens.count(text) + 4 for text in texts + formats)


def _spent(reply: dict[str, Any], size: int) -> int:
    usage = reply.get("usage") or {}
    told = usage.get("total_tokens") or (usage.get("prompt_tokens") or 0) + (
        usage.get("completion_tokens") or 0
    )
    return int(told) or size + tokens.count(json.dumps(reply.get("choices", "")))


def _wait(error: Transient, tries: int, patience: Patience) -> float:
    """Seconds until the next try. Raises if there is to be none."""
    most = patience.timeouts + 1 if error.kind == "timeout" else 2 if patience.brief else _TRIES[error.kind]
    if (error.wait or 0) > _LONGEST_RETRY_AFTER:
        raise Unusable(f"{error} (it asks for a wait of {duration(min(error.wait or 0, 1e7))})") from None
    if tries >= most:
        message = f"{error} ({tries} tries)" if tries > 1 else str(error)
        raise (Unusable if error.kind == "unreachable" else CallError)(message) from None
    if error.kind == "timeout":
        return 0
    if error.wait is not None:
        return error.wait
    return min(FIRST_WAIT * 2.0 ** (tries - 1), _LONGEST_WAIT) * random.uniform(0.75, 1)


@contextmanager
def _within(budget: int | None, size: int, room: int, longest: float) -> Iterator[None]:
    """Hold back a call's tokens while it runs.

    A call that does not fit beside those in flight waits for them. So the job stops only when none is in
    flight, and the budget is passed by one reply at most.
    """
    if budget is None:
        yield
        return
    with context.permit("budget", 1):
        deadline = time.monotonic() + longest  # a worker that died never gives back what it held
        while True:
            held, spent = context.count("_held", 0), context.count("tokens", 0)
            if spent + held + size + room <= budget:
                break
            if held and time.monotonic() < deadline:
                time.sleep(0.02)
            elif spent + size <= budget:
                break
            else:
                raise MrtreeError(
                    f"--token-budget {budget:,} is reached: {spent:,} tokens are spent, "
                    f"and the next call needs about {size:,}"
                )
        context.count("_held", size + room)
    try:
        yield
    finally:
        context.count("_held", -size - room)
