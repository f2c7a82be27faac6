"""Cutting a sequence into batches that fit a budget.

By content, a batch ends after the entry with the smallest hash among those that leave it at least 60% full,
as shards do in `planning.tree`. So one more entry changes its own batch and now and then a neighbour, where
cuts by position would change every later one, and each of those is a call to pay for again.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

T = TypeVar("T")

_FULL = 0.6


class Entry(NamedTuple, Generic[T]):
    value: T
    tokens: int
    mark: bytes  # stands for its content. Above the rows, that of the last row below it


def cut(
    entries: Iterable[Entry[T]],
    tokens: float,
    most: int | None = None,
    least: int = 1,
    salt: int | None = None,
) -> Iterator[list[Entry[T]]]:
    """Batches of at most `tokens` and `most` entries, unless `least` entries are more. The last may be short.

    Without a `salt`, each is as full as it can be. No more than one batch is held.
    """
    held: list[Entry[T]] = []
    total = 0
    for entry in entries:
        held.append(entry)
        total += entry.tokens
        while len(held) > least and (total > tokens or len(held) > (most or len(held))):
            end = _end(held[:-1], tokens, most, least, salt)
            yield held[:end]
            del held[:end]
            total = sum(entry.tokens for entry in held)
    if held:
        yield held


def _end(fitting: list[Entry[T]], tokens: float, most: int | None, least: int, salt: int | None) -> int:
    if salt is None:
        return len(fitting)
    totals = enumerate(accumulate(entry.tokens for entry in fitting), 1)
    ends = [
        end
        for end, total in totals
        if end >= least and (total >= _FULL * tokens or (most and end >= _FULL * most))
    ]
    # Among equal rows the last wins, which makes the widest batch.
    return min(
        reversed(ends), key=lambda end: xxh3_64_intdigest(fitting[end - 1].mark, salt), default=len(fitting)
    )
