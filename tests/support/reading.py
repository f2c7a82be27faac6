"""Reads a file as the workers would, without a job."""

import os
from collections import Counter

from mrtree import formats
from mrtree.plan.stage import Reading
from mrtree.sources import stamps
from mrtree.sources.inputs import Input


def stamp_of(path):
    with open(path, "rb") as file:
        now = os.fstat(file.fileno())
        return *stamps.from_status(now)[:5], stamps.head_tail(file.fileno(), now.st_size)


def input_of(path, name=None):
    return Input(name or str(path), str(path), stamp_of(path))


def ranges_of(path, each, split_size, name=None, scratch=None, **reading):
    return formats.split(input_of(path, name), each, Reading(**reading), split_size, scratch)


def open_item(
    path, each, range=None, first=0, stop=None, split_size=1 << 20, name=None, scratch=None, **reading
):
    input = input_of(path, name)
    return formats.read(input, range, each, Reading(**reading), first, stop, split_size, scratch)


def _opened(path, each, split_size, options):
    ranges = ranges_of(path, each, split_size, **options) if split_size else None
    for range in ranges or [None]:
        yield range, open_item(path, each, range, split_size=split_size or 1 << 20, **options)


def outcome(path, each="record", split_size=None, **options):
    """Return `(line, argument)` of every call, and `(line, message)` of every unreadable record."""
    good, bad = [], []
    for range, opened in _opened(path, each, split_size, options):
        for batch in opened.batches:
            rows = batch.arguments.to_pylist() if each == "arrow" and batch.offsets else batch.arguments
            good += zip((formats.line_of(range, each, at) for at in batch.offsets), rows, strict=True)
            bad += [(formats.line_of(range, each, offset), why) for offset, why in batch.bad]
    return good, bad


def arguments(path, each="record", split_size=None, **options):
    good, bad = outcome(path, each, split_size, **options)
    assert not bad
    return [argument for _, argument in good]


def left_out(path, each="record", split_size=None, **options):
    """Return how many of each kind the reader left out."""
    counts = Counter()
    for range, opened in _opened(path, each, split_size, options):
        counts.update(dict(range.left_out if range else opened.left_out))
        counts.update(kind for batch in opened.batches for _, kind in batch.left_out)
    return counts
