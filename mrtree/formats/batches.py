"""Mapper arguments travel in batches, so that reading costs no Python step per line."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Batch(NamedTuple):
    offsets: Sequence[int]  # of each call within its item, increasing
    arguments: list[Any]
    bad: list[tuple[int, str]]  # the offset of each unreadable record, and why

    def within(self, first: int, stop: float) -> Batch:
        start, end = bisect_left(self.offsets, first), bisect_left(self.offsets, stop)
        bad = [entry for entry in self.bad if first <= entry[0] < stop]
        return Batch(self.offsets[start:end], self.arguments[start:end], bad)


class BadRecord(NamedTuple):
    """Stands where a record would."""

    why: str


def gather(records: Iterable[tuple[int, Any]]) -> Batch:
    """The slow way to a batch, from each record with its offset."""
    offsets, arguments, bad = [], [], []
    for offset, record in records:
        if type(record) is BadRecord:
            bad.append((offset, record.why))
        else:
            offsets.append(offset)
            arguments.append(record)
    return Batch(offsets, arguments, bad)
