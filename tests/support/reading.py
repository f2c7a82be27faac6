"""Read a file as the workers would, without a job."""

import os

from mrtree.formats import readers, splits
from mrtree.plan.stage import Reading
from mrtree.sources import stamps


def stamp_of(path):
    with open(path, "rb") as file:
        now = os.fstat(file.fileno())
        return now.st_size, now.st_mtime_ns, now.st_ctime_ns, stamps.edge(file.fileno(), now.st_size)


def ranges_of(path, each, split_size, name=None, **reading):
    return splits.split(
        name or str(path), str(path), os.path.getsize(path), each, Reading(**reading), split_size
    )


def open_item(path, each, range=None, first=0, stop=None, split_size=1 << 20, name=None, **reading):
    return readers.read(
        name or str(path), str(path), stamp_of(path), range, each, Reading(**reading), first, stop, split_size
    )


def outcome(path, each="record", split_size=None, **options):
    """`(line, argument)` of every call and `(line, message)` of every unreadable record."""
    ranges = ranges_of(path, each, split_size, **options) if split_size else None
    good, bad = [], []
    for range in ranges or [None]:
        opened = open_item(path, each, range, split_size=split_size or 1 << 20, **options)
        for batch in opened.batches:
            good += zip(map(opened.line, batch.offsets), batch.arguments, strict=True)
            bad += [(opened.line(offset), why) for offset, why in batch.bad]
    return good, bad


def arguments(path, each="record", split_size=None, **options):
    good, bad = outcome(path, each, split_size, **options)
    assert not bad
    return [argument for _, argument in good]
