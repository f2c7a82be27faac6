"""From a manifest to items: look at every input, and split or hash those that need it."""

from __future__ import annotations

import io
import os
import pickle
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from xxhash import xxh3_128

from mrtree.errors import CallError
from mrtree.plan.stage import Reading
from mrtree.plan.tasks import fingerprint
from mrtree.sources.items import MARK, ListedItems
from mrtree.sources.stamps import PACKED, edge, without_edges
from mrtree.sources.streams import span

if TYPE_CHECKING:
    from mrtree.formats.splits import Split

_STAT_BATCH = 8192
_READ_BATCH = 64 << 20
_FEW = 5000  # so few inputs can all be opened at no cost that anyone notices
_FEW_TO_COUNT = 1000  # and so few can have their lines counted, which lets slow lines use every core

# Like `map`, but perhaps in the workers.
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Cache(Protocol):
    def get(self, key: bytes, /) -> bytes | None: ...
    def put(self, key: bytes, value: bytes, /) -> None: ...


class _Stats(NamedTuple):
    stamps: bytes
    errors: dict[int, str]
    size: int
    newest: int  # ctime


@dataclass(frozen=True)
class Examining:
    each: str
    reading: Reading
    split_size: int
    checksum: bool


class _Content(NamedTuple):
    ranges: list[Split] | None = None
    digest: bytes | None = None
    error: str | None = None


def survey(items: ListedItems, how: Examining, spread: Spread, cache: Cache) -> ListedItems:
    """`items` has one name for each input, and nothing more yet."""
    locations = list(map(items.location, range(items.count))) if items.stdin else items.names
    starts = range(0, items.count, _STAT_BATCH)
    batches = [locations[start : start + _STAT_BATCH] for start in starts]
    stats = list(spread(partial(_stat_all, items.count <= _FEW), batches))
    del batches
    marks = io.BytesIO()  # `join` would hold all of them twice
    marks.writelines(without_edges(it.stamps) for it in stats)
    items = replace(
        items,
        stamps=b"".join(it.stamps for it in stats),
        marks=marks.getvalue(),
        errors={
            start + at: why for start, it in zip(starts, stats, strict=True) for at, why in it.errors.items()
        },
        size=sum(it.size for it in stats),
        split_size=how.split_size,
    )
    _outwait_clock(max((it.newest for it in stats), default=0))
    contents = _examine_all(items, how, spread, cache)
    return _with_contents(items, contents) if contents else items


def _stat_all(open_all: bool, locations: list[str]) -> _Stats:
    stamps, ctimes, errors, size = [], [], {}, 0
    look, pack, is_file = os.stat, PACKED.pack, stat.S_ISREG
    for location in locations:
        try:
            found = look(location)
            if is_file(found.st_mode):
                size += found.st_size
                ctimes.append(ctime := found.st_ctime_ns)
                stamps.append(pack(found.st_size, found.st_mtime_ns, ctime, 0))
                continue
            errors[len(stamps)] = "is a folder" if stat.S_ISDIR(found.st_mode) else "is not a regular file"
        except (OSError, ValueError) as error:
            errors[len(stamps)] = getattr(error, "strerror", None) or str(error)
        ctimes.append(0)
        stamps.append(bytes(PACKED.size))
    # An edge costs more than a stat. Of many inputs, only the newest are likely to be growing.
    by_age = sorted(range(len(stamps)), key=ctimes.__getitem__)
    for at in set(by_age if open_all else by_age[-(len(by_age) // 64 + 8) :]) - errors.keys():
        with suppress(OSError), io.FileIO(locations[at]) as file:
            *listed, _ = PACKED.unpack(stamps[at])
            stamps[at] = pack(*listed, edge(file.fileno(), listed[0]))
    return _Stats(b"".join(stamps), errors, size, max(ctimes))


def _outwait_clock(newest: int) -> None:
    """A file's times move in ticks. Once its last tick is over, any further change must show in them."""
    tick = 0.02 if newest % 1_000_000_000 else 2.0
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def _examine_all(items: ListedItems, how: Examining, spread: Spread, cache: Cache) -> dict[int, _Content]:
    if items.single and not how.checksum and not items.stdin:
        return {}
    contents, keys = {}, {}
    batches: list[list[tuple[int, str, str, int]]] = [[]]
    filled = 0
    for item, stamp in enumerate(PACKED.iter_unpack(items.stamps)):
        name, size = items.names[item], stamp[0]
        by_content = how.checksum or items.location(item) != name
        splits = not items.single and (size > how.split_size or items.count <= _FEW_TO_COUNT)
        if item in items.errors or not (by_content or splits):
            continue
        if not by_content:
            keys[item] = fingerprint(name, stamp[:3], how)
            if (known := cache.get(keys[item])) is not None:
                contents[item] = _Content(_unpack(known))
                continue
        if filled > _READ_BATCH:
            batches.append([])
            filled = 0
        batches[-1].append((item, name, items.location(item), size))
        filled += size + 16_384
    for found in spread(partial(_examine, how, items.count <= _FEW_TO_COUNT), batches):
        contents.update(found)
        for item, content in found.items():
            if item in keys and not content.error:
                cache.put(keys[item], pickle.dumps(content.ranges and list(map(tuple, content.ranges))))
    return contents


def _unpack(data: bytes) -> list[Split] | None:
    from mrtree.formats.splits import Split

    return [Split(*row) for row in pickle.loads(data) or ()] or None


def _examine(how: Examining, split_all: bool, inputs: list[tuple[int, str, str, int]]) -> dict[int, _Content]:
    from mrtree.formats.splits import split

    found = {}
    for item, name, location, size in inputs:
        ranges = digest = None
        try:
            if how.each != "file" and (split_all or size > how.split_size):
                ranges = split(name, location, size, how.each, how.reading, how.split_size)
            if (how.checksum or location != name) and len(ranges or ()) < 2:
                digest = file_digest(location, size)
            found[item] = _Content(ranges, digest)
        except (CallError, OSError) as error:
            found[item] = _Content(error=getattr(error, "strerror", None) or str(error))
    return found


def file_digest(location: str, size: int) -> bytes:
    hasher = xxh3_128()
    with open(location, "rb", buffering=0) as file:
        for block in span(file.fileno(), 0, size):
            hasher.update(block)
    return hasher.digest()


def _with_contents(inputs: ListedItems, contents: dict[int, _Content]) -> ListedItems:
    names: list[str] = []
    stamps, marks = bytearray(), bytearray()
    ranges, continued, errors, roots = {}, set(), {}, []
    root_at = dict(inputs.roots)
    for input, name in enumerate(inputs.names):
        content = contents.get(input, _Content())
        if input in root_at:
            roots.append((len(names), root_at[input]))
        if error := inputs.errors.get(input) or content.error:
            errors[len(names)] = error
        first = len(names)
        for part, mark in _parts(content, inputs.marks[input * MARK : (input + 1) * MARK]):
            if part:
                ranges[len(names)] = part
            if len(names) > first:
                continued.add(len(names))
            names.append(name)
            stamps += inputs.stamps[input * PACKED.size : (input + 1) * PACKED.size]
            marks += mark.ljust(MARK)
    return replace(
        inputs,
        names=names,
        roots=roots,
        stamps=bytes(stamps),
        marks=bytes(marks),
        ranges=ranges,
        continued=frozenset(continued),
        errors=errors,
    )


def _parts(content: _Content, times: bytes) -> Iterator[tuple[Split | None, bytes]]:
    if content.ranges and len(content.ranges) > 1:
        for part in content.ranges:
            yield part, fingerprint(part.digest, part.layout, part.start, part.line)
    else:  # the same mark whether or not its lines were counted
        yield content.ranges[0] if content.ranges else None, content.digest or times
