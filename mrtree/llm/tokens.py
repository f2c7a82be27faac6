"""Estimates token counts without a tokenizer, and cuts texts and sequences to fit a number of tokens.

The count depends on the text alone, never on what a server reported, since the same batches must come out on
every run. It is a weighted count of bytes, close for English and code. Digits and other scripts weigh
more, since "bytes / 4" is several times too low for them. Where it is still too low, the server's error
corrects it.
"""

from __future__ import annotations

import re
import string
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

_LETTERS = (string.ascii_letters + " ").encode()
_BREAKS = ("\n\n", "\n", ". ", "。", " ")
_TOKEN = r" ?[A-Za-z]{1,12}|\d| ?[!-/:-@\[-`{-~]{1,3}|\s+"
_MOST_CHARACTERS = 5  # in a token


def count(text: str) -> int:
    """Return the estimated number of tokens in a text."""
    data = text.encode(errors="replace")
    others = len(data.translate(None, _LETTERS))
    wide = len(data) - len(text.encode("ascii", "ignore"))
    hundredths = 22 * (len(data) - others) + 60 * (others - wide) + 35 * wide
    return -(-hundredths // 100)


def expected(text: str) -> int:
    """Return a closer, slower estimate, for --dry-run. It counts words, digits and runs of punctuation."""
    wide = len(text.encode(errors="replace")) - len(text.encode("ascii", "ignore"))
    return round(1.05 * len(re.findall(_TOKEN, text, re.ASCII)) + 0.35 * wide)


def split(text: str, most: int) -> Iterator[str]:
    """Yield parts of at most `most` tokens that join to `text`. Each ends a paragraph or a word if it can."""
    start = 0
    while start < len(text):
        ahead = text[start : start + most * _MOST_CHARACTERS + 1]
        end = _longest_prefix(ahead, most)
        if start + end < len(text):
            found = ((ahead.rfind(mark, end * 3 // 4, end), mark) for mark in _BREAKS)
            end = next((at + len(mark) for at, mark in found if at >= 0), end)
        yield ahead[:end]
        start += end


def _longest_prefix(text: str, most: int) -> int:
    return max(1, bisect_right(range(1, len(text) + 1), most, key=lambda end: count(text[:end])))


T = TypeVar("T")

_FULL = 0.6


class BatchEntry(NamedTuple, Generic[T]):
    """A value to put in a batch, with its size."""

    value: T
    tokens: int
    fingerprint: bytes  # of its content or, for a partial result, of the last row below it


def cut_batches(
    entries: Iterable[BatchEntry[T]],
    tokens: float,
    most: int | None = None,
    least: int = 1,
    salt: int | None = None,
) -> Iterator[list[BatchEntry[T]]]:
    """Yield batches of at most `tokens` and `most` entries, but of `least` entries except for the last.

    Without a `salt`, each batch is as full as it can be. With one, a batch ends after the entry with the
    smallest hash among those that leave it at least 60% full. A new entry then changes its own batch and now
    and then a neighbour, where cuts by position would change every later one, each a call to pay for again.
    """
    held: list[BatchEntry[T]] = []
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


def _end(fitting: list[BatchEntry[T]], tokens: float, most: int | None, least: int, salt: int | None) -> int:
    """Return how many of the entries that fit go into the next batch."""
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
        reversed(ends),
        key=lambda end: xxh3_64_intdigest(fitting[end - 1].fingerprint, salt),
        default=len(fitting),
    )
