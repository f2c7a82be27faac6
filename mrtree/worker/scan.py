"""The List and Probe tasks, which turn a job's inputs into leaves.

List cuts the names into groups by their count alone, and stores them in pages. Probe stamps one page, splits
or hashes the inputs that need it, and cuts each group into leaves by size. So a leaf never spans two groups,
and pages can be probed in any order. Both run in a worker, or in the coordinator when there is little to do.
"""

from __future__ import annotations

import pickle
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree import formats
from mrtree.blocks.codec import PROTOCOL
from mrtree.deps import cache_key, keys
from mrtree.deps.keys import ItemFacts, ShardKeys
from mrtree.deps.reads import BYTES, CONTENT
from mrtree.errors import CallError
from mrtree.formats import Split
from mrtree.plan import tree
from mrtree.plan.tree import Leaf
from mrtree.sources import inputs, stamps
from mrtree.sources.inputs import Input
from mrtree.sources.items import LeafItems, ListedItems
from mrtree.sources.stamps import PACKED, Stamp
from mrtree.sources.urls import is_url
from mrtree.store import addresses
from mrtree.worker import context
from mrtree.worker.messages import PageListed, Put

if TYPE_CHECKING:
    from mrtree.sources.listing import InputListing
    from mrtree.sources.source import Page

_FIRST_PAGE = 256  # names. Pages grow from there, so that mapping starts soon
_CACHED_ALONE = 256 << 10  # the splits or hash of a file this large have a cache entry of their own
_OPEN_BYTES = 16 << 10  # opening a file costs about as much as reading this
READ_TASK_BYTES = 32 << 20  # that one task reads

# List


class NamePage(NamedTuple):
    """Some whole groups of consecutive inputs. Their names are in a block, which is part of the manifest."""

    block: bytes
    inputs: int
    stamps: bytes | None = None  # packed, if they are known already
    errors: Mapping[int, str] = {}


class ListResult(NamedTuple):
    """What is known about a listing only at its end: see `sources.listing.InputListing`."""

    hidden: int = 0
    filtered: int = 0
    outputs_found: Sequence[str] = ()


class Paging(NamedTuple):
    """How names are cut into groups and pages."""

    leaf_size: int | None
    page_size: int


def name_pages(pages: Iterable[Page], paging: Paging) -> Iterator[NamePage]:
    """Cut listed names into groups, and store them as pages. There is always a page, perhaps empty."""
    waiting, listed = _Waiting(), 0
    for page in pages:
        if waiting.names and (page.stamps is None) != (waiting.stamps is None):
            listed += len(waiting.names)
            yield waiting.take_all(paging.leaf_size or tree.default_leaf_size(listed))
        waiting.add(page)
        while len(waiting.names) - waiting.grouped > (
            most := paging.leaf_size or tree.default_leaf_size(listed + waiting.grouped)
        ):
            waiting.groups.append((tree.shard_end(waiting.grouped, most, waiting.names.__getitem__), most))
            if waiting.grouped >= min(max(_FIRST_PAGE, listed), paging.page_size):
                listed += waiting.grouped
                yield waiting.take()
    if waiting.names or not listed:
        yield waiting.take_all(paging.leaf_size or tree.default_leaf_size(listed + waiting.grouped))


class _Waiting:
    """The names that are listed and in no page yet."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.roots: list[tuple[int, str]] = []
        self.stamps: bytearray | None = None
        self.errors: dict[int, str] = {}
        self.groups: list[
            tuple[int, int]
        ] = []  # where each ends, and the most items that its leaves may have

    @property
    def grouped(self) -> int:
        return self.groups[-1][0] if self.groups else 0

    def add(self, page: Page) -> None:
        if not self.names:
            self.roots, self.stamps = [], None if page.stamps is None else bytearray()
        if not self.roots or self.roots[-1][1] != page.root:
            self.roots.append((len(self.names), page.root))
        if self.stamps is not None:
            self.stamps += page.stamps or b""
        self.errors.update((len(self.names) + at, why) for at, why in page.errors.items())
        self.names += page.names

    def take_all(self, most: int) -> NamePage:
        self.groups.append((len(self.names), most))
        return self.take()

    def take(self) -> NamePage:
        count, roots = self.grouped, _roots_between(self.roots, 0, self.grouped)
        joined = "\0".join(self.names[:count]) if count else None
        block = context.blocks().put_once(pickle.dumps((joined, roots, self.groups), PROTOCOL))
        page = NamePage(block, count, None, {at: why for at, why in self.errors.items() if at < count})
        if self.stamps is not None:
            page = page._replace(stamps=bytes(self.stamps[: count * PACKED.size]))
            del self.stamps[: count * PACKED.size]
        self.roots, self.groups = _roots_between(self.roots, count, len(self.names)), []
        self.errors = {at - count: why for at, why in self.errors.items() if at >= count}
        del self.names[:count]
        return page


def _roots_between(roots: Sequence[tuple[int, str]], start: int, stop: int) -> list[tuple[int, str]]:
    first = max(bisect_right(roots, start, key=itemgetter(0)) - 1, 0)
    last = bisect_right(roots, stop - 1, key=itemgetter(0))
    return [(max(at - start, 0), root) for at, root in roots[first:last]]


def list_inputs(task: tuple[InputListing, Paging]) -> ListResult:
    """The List task: list all of a job's inputs, and report each page as soon as it is full."""
    listing, paging = task
    run = context.this_run()
    for page in name_pages(listing.pages(run.sources), paging):
        run.link.send(PageListed(page))
    return ListResult(listing.hidden, listing.filtered, listing.outputs_found)


# Probe


class ReadResult(NamedTuple):
    """What reading an input showed."""

    stamp: Stamp  # which opening it may have renewed
    splits: Sequence[Sequence[Any]] | None = None
    digest: bytes | None = None
    error: str | None = None
    is_plain: bool = False  # whether it is known not to be compressed, so that its bytes are its content
    entry: bytes | None = None  # the address at which a compressed file's splits are cached by its bytes


class ReadTask(NamedTuple):
    """A task that splits or hashes some inputs of a page."""

    inputs: Sequence[tuple[int, str, Stamp]]  # each with its index in the page
    digest_kind: int  # CONTENT or BYTES to hash them, or 0 to split them


class Probe(NamedTuple):
    """A task that makes the leaves of a page."""

    page: NamePage
    budget: int  # the bytes that it may read. If more must be, it returns `Deferred`
    # If the store has results that are known by their files' content: the keys to look leaves up by, and
    # the flags of all its results. The files of a leaf that is not found by its stamps are then hashed.
    shard_keys: Sequence[ShardKeys] = ()
    reads: Sequence[int] = ()
    read_results: Mapping[int, ReadResult] = {}


class Deferred(NamedTuple):
    """Asks for these tasks to run side by side, and for the probe to be made again with their results."""

    probe: Probe
    tasks: list[ReadTask]


class Probed(NamedTuple):
    leaves: list[Leaf]
    entries: list[bytes]  # the addresses of the store's entries that they were made from


def read_inputs(task: ReadTask) -> dict[int, ReadResult]:
    """Run a `ReadTask`: read inputs, to split them or to hash them."""
    run = context.this_run()
    options, found = run.config.options, {}
    for index, name, stamp in task.inputs:
        input = Input(
            name, run.config.stdin if name == "-" and run.config.stdin else name, stamp, run.sources
        )
        try:
            splits = digest = entry = None
            if not task.digest_kind:
                splits, entry = _split(input, run)
            if task.digest_kind or (splits is None and (options.checksum or name == "-")):
                digest = input.digest(raw=task.digest_kind != CONTENT)
            is_plain = bool(digest and options.checksum and not input.compression)
            found[index] = ReadResult(input.stamp, splits, digest, None, is_plain, entry)
        except (CallError, OSError) as error:
            found[index] = ReadResult(stamp, error=getattr(error, "strerror", None) or str(error))
    return found


def _split(input: Input, run: context.RunContext) -> tuple[Sequence[Sequence[Any]] | None, bytes | None]:
    """Return an input's splits and, for a large compressed file, the address at which they are cached.

    Each rotation renames every old log. To hash its bytes is much quicker than to decompress it again.
    """
    stage, stamp, entry = run.plan.stages[0], input.stamp, None
    size = run.config.options.split_size or formats.mode(stage.each).split_size
    if input.is_local and input.size >= _CACHED_ALONE and input.compression:
        settings = size, input.compression, formats.settings(input.name, stage.each, stage.reading)
        entry = addresses.SPLITS + keys.splits(run.config.generation, settings, input.digest(raw=True))
        if stored := run.link.committed([entry])[0]:
            return pickle.loads(stored), entry
    found = formats.split(input, stage.each, stage.reading, size, run.reader_scratch)
    splits = None if found is None else [tuple(it) for it in found]
    if not (splits and entry and input.stamp[:5] == stamp[:5]):
        return splits, None
    run.link.send(Put(entry, pickle.dumps(splits, PROTOCOL)))
    return splits, entry


def probe(task: Probe) -> Probed | Deferred:
    """The Probe task: stamp a page of inputs, and cut it into leaves."""
    return _Prober(task).run()


class _Prober:
    def __init__(self, task: Probe) -> None:
        self._task, self._run = task, context.this_run()
        self._stage, self._options = self._run.plan.stages[0], self._run.config.options
        self._mode = formats.mode(self._stage.each)
        joined, self._roots, self._groups = pickle.loads(self._run.link.get(task.page.block))
        self._names: list[str] = [] if joined is None else joined.split("\0")
        self._stamps, self._errors = task.page.stamps or b"", dict(task.page.errors)
        if self._mode.reads_files and self._names and not self._stamps:
            stdin = self._run.config.stdin
            locations = [stdin if name == "-" else name for name in self._names] if stdin else None
            self._stamps, self._errors = inputs.stat(self._names, locations, self._run.sources)
        self._sizes = memoryview(self._stamps).cast("q")[:: PACKED.size // 8].tolist() if self._stamps else []
        self._read_results = dict(task.read_results)
        self._entries: list[bytes] = []

    def run(self) -> Probed | Deferred:
        if self._mode.split_size:
            wanted, kind = [at for at in range(len(self._names)) if self._is_worth_splitting(at)], 0
        elif self._options.checksum or (self._run.config.stdin and "-" in self._names):
            wanted = [at for at, name in enumerate(self._names) if self._options.checksum or name == "-"]
            kind = BYTES
        else:
            wanted, kind = self._unknown_files()
        if deferred := self._read_unless_cached([at for at in wanted if at not in self._errors], kind):
            return deferred
        leaves = [
            leaf for start, stop, most in self._each_group() for leaf in self._leaves(start, stop, most, kind)
        ]
        return Probed(leaves, self._entries)

    def _stamp(self, at: int) -> Stamp:
        return PACKED.unpack_from(self._stamps, at * PACKED.size)

    def _each_group(self) -> Iterator[tuple[int, int, int]]:
        for (start, _), (stop, most) in pairwise([(0, 0), *self._groups]):
            yield start, stop, most

    def _is_worth_splitting(self, at: int) -> bool:
        """A small input that is slow to reach is read only once, by the task that maps it."""
        stamp = self._stamp(at)
        return stamps.is_local(stamp) or stamp[0] > (self._options.split_size or self._mode.split_size)

    @property
    def _stored_kind(self) -> int:
        """How the files of the stored results were hashed: CONTENT, BYTES, or 0 if they were not."""
        return next((it for it in (CONTENT, BYTES) if any(reads & it for reads in self._task.reads)), 0)

    def _unknown_files(self) -> tuple[list[int], int]:
        """Return the local files of the leaves that are not stored by stamp, and how to hash them."""
        every_reads, kind = self._task.reads, self._stored_kind
        wanted: list[int] = []
        for start, stop, most in self._each_group() if kind else ():
            for a, b in self._cuts(range(start, stop), self._sizes[start:stop], most):
                facts = self._whole_inputs(start + a, start + b, 0).facts(0, b - a)
                known = [
                    addresses.SHARD + maker.shard(1, is_root, facts.listed_key(reads))
                    for maker in self._task.shard_keys
                    for reads in every_reads
                    for is_root in (False, True)
                ]
                if not any(self._run.link.committed(known)):
                    wanted += (at for at in range(start + a, start + b) if not is_url(self._names[at]))
        return wanted, kind

    # Reading inputs, unless the store has what that would show

    def _cache_address(self, indexes: Sequence[int], kind: int) -> bytes:
        settings = kind, self._options.checksum, self._options.split_size
        identities = stamps.identities(b"".join(PACKED.pack(*self._stamp(at)) for at in indexes))
        reading = formats.settings("", self._stage.each, self._stage.reading)
        names = [self._names[at] for at in indexes]
        return addresses.SPLITS + keys.probe(
            self._run.config.generation, (settings, reading), names, identities
        )

    def _read_unless_cached(self, wanted: list[int], kind: int) -> Deferred | None:
        units = self._cache_units(wanted, kind)
        stored = self._run.link.committed(list(units)) if units else []
        missing = {
            address: some for (address, some), data in zip(units.items(), stored, strict=True) if not data
        }
        for some, data in zip(units.values(), stored, strict=True):
            for at, found in zip(some, pickle.loads(data) if data else (), strict=False):
                cached_input = ReadResult(*found)
                if not stamps.is_local(cached_input.stamp):  # a member may have moved within its archive
                    cached_input = cached_input._replace(stamp=self._stamp(at))
                self._read_results[at] = cached_input
        cached = {at for some in units.values() for at in some}
        unread = [at for some in missing.values() for at in some] + [at for at in wanted if at not in cached]
        tasks = self._read_tasks(sorted(at for at in unread if at not in self._read_results), kind)
        if sum(stamp[0] + _OPEN_BYTES for it in tasks for _, _, stamp in it.inputs) > self._task.budget:
            page = self._task.page._replace(stamps=self._stamps, errors=self._errors)
            return Deferred(self._task._replace(page=page), tasks)
        for task in tasks:
            self._read_results.update(read_inputs(task))
        for address, some in missing.items():
            found = [self._read_results[at] for at in some]
            if not any(
                it.error or it.stamp[:5] != self._stamp(at)[:5] for at, it in zip(some, found, strict=True)
            ):
                self._run.link.send(Put(address, pickle.dumps(list(map(tuple, found)), PROTOCOL)))
        self._entries += [*units, *(it.entry for it in self._read_results.values() if it.entry)]
        return None

    def _cache_units(self, wanted: list[int], kind: int) -> dict[bytes, list[int]]:
        """Return the inputs of each cache entry: a large file, or the small ones of a group."""
        ends, small = [stop for stop, _ in self._groups], dict[int, list[int]]()
        units = []
        for at in wanted:
            if self._names[at] == "-":
                continue
            if self._sizes[at] >= _CACHED_ALONE:
                units.append([at])
            elif not kind or self._options.checksum:  # a leaf that is found by content is then known by stamp
                small.setdefault(bisect_right(ends, at), []).append(at)
        return {self._cache_address(some, kind): some for some in (*units, *small.values())}

    def _read_tasks(self, indexes: list[int], kind: int) -> list[ReadTask]:
        batches: list[list[tuple[int, str, Stamp]]] = []
        filled = most = min(READ_TASK_BYTES, sum(self._sizes[at] + _OPEN_BYTES for at in indexes) // 8)
        for at in indexes:
            if filled >= most:
                batches.append([])
                filled = 0
            batches[-1].append((at, self._names[at], self._stamp(at)))
            filled += self._sizes[at] + _OPEN_BYTES
        return [ReadTask(batch, kind) for batch in batches]

    # Making leaves

    def _cuts(self, names: Sequence[Any], sizes: Sequence[int], most: int) -> Iterable[tuple[int, int]]:
        """Return the start and stop of each leaf over some items, which are cut by these names or indexes."""

        def name(at: int) -> str:
            return self._names[it] if isinstance(it := names[at], int) else str(it)

        if (self._options.leaf_size or self._stage.leaf_size) or not sizes:
            return pairwise([0, *tree.cut(len(names), name, most)])
        return pairwise([0, *tree.cut_by_size(sizes, name, most)])

    def _leaves(self, start: int, stop: int, most: int, kind: int) -> Iterator[Leaf]:
        if self._mode.split_size:
            yield from self._leaves_of_splits(start, stop, most)
            return
        sizes = self._sizes[start:stop]
        for a, b in self._cuts(range(start, stop), sizes, 1 if self._stage.writer else most):
            items = self._whole_inputs(start + a, start + b, kind)
            ends = (items.names[0], items.names[-1]) if items.names else ("", "")
            yield Leaf(b - a, b - a, sum(sizes[a:b]), *ends, None, self._stored(items))

    def _whole_inputs(self, start: int, stop: int, kind: int) -> ListedItems:
        names, packed = self._names[start:stop], self._stamps[start * PACKED.size : stop * PACKED.size]
        errors = {at - start: why for at, why in self._errors.items() if start <= at < stop}
        items = ListedItems(
            names, _roots_between(self._roots, start, stop), True, stamps=packed, errors=errors
        )
        if stamp_of := self._stage.value_stamp:
            return replace(items, versions=b"".join(cache_key(name, stamp_of(name)) for name in names))
        found = (
            [self._read_results.get(at) for at in range(start, stop)] if kind and self._read_results else []
        )
        if not any(found):
            return items
        stored_kind = self._stored_kind
        if stored_kind:  # these hashes only help to find stored results
            usable = [it and (kind == stored_kind or it.is_plain) and it.digest for it in found]
            digests = b"".join(it or cache_key(name) for name, it in zip(names, usable, strict=True))
            items = replace(items, digests=digests, digest_kind=stored_kind)
        if not (self._options.checksum or "-" in names):
            return items
        errors |= {at: it.error for at, it in enumerate(found) if it and it.error}
        versions = [
            (it and it.digest) or cache_key(self._stamp(at)[:5]) for at, it in enumerate(found, start)
        ]
        renewed = [PACKED.pack(*(it.stamp if it else self._stamp(at))) for at, it in enumerate(found, start)]
        return replace(items, stamps=b"".join(renewed), versions=b"".join(versions))

    def _leaves_of_splits(self, start: int, stop: int, most: int) -> Iterator[Leaf]:
        parts = [part for at in range(start, stop) for part in self._parts_of(at)]
        if self._stage.writer and parts:
            cuts: Iterable[tuple[int, int]] = pairwise(
                [*(at for at, it in enumerate(parts) if it.first), len(parts)]
            )
        else:
            cuts = self._cuts([it.cut_name for it in parts], [it.size for it in parts], most)
        for a, b in cuts:
            some, tallies = parts[a:b], Counter[str]()
            for name, amount in (pair for it in some if it.split for pair in it.split.left_out):
                tallies[name] += amount
            roots = [
                (at, _roots_between(self._roots, it.input, it.input + 1)[0][1]) for at, it in enumerate(some)
            ]
            items = ListedItems(
                [self._names[it.input] for it in some],
                [it for at, it in enumerate(roots) if not at or it[1] != roots[at - 1][1]],
                False,
                self._mode.has_lines,
                b"".join(PACKED.pack(*it.stamp) for it in some),
                b"".join(it.version for it in some),
                splits={at: tuple(it.split) for at, it in enumerate(some) if it.split},
                errors={at: it.error for at, it in enumerate(some) if it.error},
                parts=frozenset(at for at, it in enumerate(some) if not it.only),
            )
            ends = (self._item_name(some[0]), self._item_name(some[-1])) if some else ("", "")
            yield Leaf(
                *(len(some), sum(it.first for it in some), sum(it.size for it in some), *ends),
                [it.calls for it in some],
                self._stored(items)._replace(tallies=tuple(tallies.items())),
                some[-1].cut_name if some else "",
            )

    def _item_name(self, part: _Part) -> str:
        name = self._names[part.input]
        return name if part.first or not part.split else f"{name}@{part.split.start}"

    def _parts_of(self, at: int) -> Iterator[_Part]:
        name, stage = self._names[at], self._stage
        stamp, splits, digest, error, *_ = self._read_results.get(at) or ReadResult(self._stamp(at))
        error = error or self._errors.get(at)
        if not splits:
            version = cache_key(
                name, digest or stamp[:5], error, formats.settings(name, stage.each, stage.reading)
            )
            per_call = 64 if self._mode.has_lines else self._options.split_size or self._mode.split_size
            yield _Part(at, stamp, version, name, stamp[0], -(stamp[0] // per_call + 1), error=error)
            return
        found = [Split(*it) for it in splits]
        for number, split in enumerate(found):
            version, only = keys.split_version(split.digest, split.layout), len(found) == 1
            # A split's start and stop need not count bytes, so a share of the file's size is the least.
            size = max(split.stop - split.start, stamp[0] // len(found))
            yield _Part(
                at,
                stamp,
                version,
                name if only else version.hex(),
                size,
                split.lines,
                split,
                not number,
                only,
            )

    def _stored(self, items: ListedItems) -> LeafItems:
        facts = ItemFacts(b"") if self._stage.numbered else items.facts(0, items.count)
        return LeafItems(self._run.link.put_once(items.dump()), facts)


class _Part(NamedTuple):
    """An item that is one split of an input, or an input that has no splits."""

    input: int  # its index in the page
    stamp: Stamp
    version: bytes
    cut_name: str
    size: int
    calls: int  # see `plan.positions.Spans`
    split: Split | None = None
    first: bool = True  # of its input
    only: bool = True
    error: str | None = None
