"""One stage of a run: its scheduler, its stored results, and the leaves of a stage that reads stored rows."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any

from mrtree import formats
from mrtree.blocks.codec import Run
from mrtree.blocks.writer import RunWriter
from mrtree.deps import keys
from mrtree.deps.format_1 import Format1Keys
from mrtree.deps.keys import CodeVersion, ShardKeys
from mrtree.errors import UsageError
from mrtree.plan import tree
from mrtree.plan.events import Failure
from mrtree.plan.scheduler import Scheduler
from mrtree.plan.shards import ShardStatus
from mrtree.plan.tree import Leaf
from mrtree.runs.prepare import Prepared
from mrtree.sources.items import Items, LeafItems, StoredItems
from mrtree.store import addresses
from mrtree.store.database import Database, StoredBlocks
from mrtree.store.results import ReuseRules, StoredResults
from mrtree.worker.call_cache import always_reads
from mrtree.worker.messages import CallLookUp

_OBJECTS = 512  # in an item
_LOADED_LEAVES = 8


class StageRun:
    """A stage with its scheduler, to which its leaves are still to be added.

    `output_is_stale(number, versions)` says whether an input's --map-output file must be made again.
    """

    def __init__(
        self,
        job: Prepared,
        index: int,
        database: Database,
        versions: Sequence[CodeVersion],
        format_1: Format1Keys | None,
        *,
        generation: str,
        retry_tolerated: bool,
        stdin: str | None,
        output_is_stale: Callable[[int, list[bytes]], bool] | None = None,
        failed_inputs: bytes = b"",
    ) -> None:
        options, stages = job.options, job.loaded.plan.stages
        self.index, self.versions, self.failed_inputs = index, versions, failed_inputs
        self.stage = stage = stages[index]
        self.mode, self.blocks = formats.mode(stage.each), StoredBlocks(database)
        self.for_stage = index + 1 < len(stages)  # whether a later stage reads its result
        self.streams = options.stream and not self.for_stage
        self._database, self._generation, self._stdin = database, generation, stdin
        self._format_1, self._output_is_stale = format_1, output_is_stale
        self.items = lru_cache(_LOADED_LEAVES)(self._load_items)
        self._places: dict[tuple[ShardStatus, int], str] = {}
        form, root_form = "rows", ""
        if fold := stage.fold:
            form = fold.form if fold.revision == 1 else f"{fold.form} {fold.revision}"
            root_form = "items" if self.for_stage else "results"
        self.keys = [ShardKeys(version, form, root_form) for version in versions]
        rules = ReuseRules(
            self.keys,
            always_reads(stage),
            retry_failed=retry_tolerated or not any(stage.policy.tolerate),
            is_stale=self.is_stale if stage.redo or output_is_stale else None,
            writes=bool(stage.writer),
            format_1=format_1,
            checksum=options.checksum,
            batched=bool(stage.batch),
        )
        self.results = StoredResults(database, rules, self.items)
        self.scheduler = Scheduler(
            self.results,
            stage.policy,
            keyed=fold is not None,
            fan_in=options.fan_in,
            may_give_up=not (options.allow_incomplete or options.stream),
            writes=bool(stage.writer),
            streams=self.streams,
            step=(stage.reading.rows or formats.ARROW_ROWS) if self.mode.arrow else stage.batch or 1,
        )
        self.inputs = self.size = 0  # of the leaves so far
        self.stored_calls = self.results.stored_calls(1 << 16)

    def add_leaves(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            self.inputs += leaf.inputs
            self.size += leaf.size
            self.scheduler.add_leaf(leaf)

    @property
    def unit(self) -> tuple[str, int]:
        """What the stage's progress is counted in, and how many of those it has."""
        if not self.mode.stored:
            return "input" if self.inputs == self.scheduler.items else "range", self.scheduler.items
        noun = "item" if not self.mode.unpacks else "pair" if self.mode.loads_values else "key"
        return noun, self.scheduler.expected_calls

    def _load_items(self, leaf: ShardStatus) -> Items:
        data: LeafItems = leaf.leaf.data
        return data.load(self.blocks, leaf.shard.start, self.stage.numbered, self._stdin)

    def place(self, leaf: ShardStatus, position: int) -> str:
        """Return the input and line, or the key, of a call, as a message names it."""
        if (leaf, position) not in self._places:
            input, line, key = self.items(leaf).place(position, self.blocks)
            self._places[leaf, position] = Failure(leaf.shard.path, input, line, "", key).place
        return self._places[leaf, position]

    def is_stale(self, leaf: ShardStatus, start: int, stop: int) -> bool:
        """Return whether any of these items must be mapped again, although its result is stored."""
        items, redo, check = self.items(leaf), self.stage.redo, self._output_is_stale
        if redo and any(redo(items.name(item), item, self.look_up) for item in range(start, stop)):
            return True
        if not check or start == stop:
            return False
        inputs = [(item, item, item + 1) for item in range(start, stop)]
        if self.stage.writer:  # the leaf is one input
            inputs = [(leaf.number, leaf.shard.start, leaf.shard.stop)]
        return any(
            check(number, [keys.input_version(it.map, items.facts(a, b)) for it in self.versions])
            for number, a, b in inputs
        )

    def look_up(self, key: bytes) -> bytes | None:
        """Return what a call stored with `context.keep`."""
        return self._database.get(addresses.entry(self._generation, key))

    def call_look_up(self, always: bool = False) -> CallLookUp | None:
        """Return how to look calls up in the call cache, or None if too few are stored to be worth it."""
        every_call = self.mode.one_call or self.stage.waits or self.stage.costly
        enough = 1 if every_call else min(self.scheduler.expected_calls // 200 + 1, 1 << 16)
        if not always and self.stored_calls < enough:
            return None
        return CallLookUp(tuple(sorted(self.results.reads)), self._format_1)

    def result_items(self, single: bool) -> StoredItems:
        """Return the items of the stage that reads this one's result."""
        root = self.scheduler.root
        assert root and root.partial
        if self.stage.fold:
            return StoredItems.by_keys(root.partial.run, single)
        leaves = (it for it in self.scheduler.shards.values() if not it.children and it.shard.items)
        return StoredItems.of([(it.leaf.last, it.partial.run) for it in leaves if it.partial], single)


def object_items(objects: Iterable[Any], database: Database) -> StoredItems:
    """Store a library call's objects as they come, each under its number, and return them as items."""
    rest, runs = iter(objects), list[tuple[str, Run]]()
    while some := list(islice(rest, _OBJECTS)):
        first, are_large = len(runs) * _OBJECTS, not runs or runs[-1][1][0].size > 4096
        writer = RunWriter(StoredBlocks(database), keyed=False, first_rows=1 if are_large else 16)
        try:
            writer.add(list(range(first, first + len(some))), some)
            runs.append((str(first), writer.finish()))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(f"an item cannot be pickled: {error}") from None
        if database.pending_bytes > 8 << 20:
            database.commit()
    return replace(StoredItems.of(runs), are_objects=True)


def stored_leaves(items: StoredItems, leaf_size: int | None) -> Iterator[Leaf]:
    """Cut stored items into leaves, as List and Probe cut a job's inputs. There is at least one."""
    start, sizes = 0, [sum(ref.size for ref in run) for run in items.runs]
    while True:
        most = leaf_size or tree.default_leaf_size(start)
        stop = tree.shard_end(start, most, items.name) if items.count - start > most else items.count
        names = items.names[start:stop]
        ends = [len(names)] if leaf_size else tree.cut_by_size(sizes[start:stop], names.__getitem__, most)
        for a, b in pairwise([start, *(start + end for end in ends)]):
            some = items.slice(a, b)
            rows = [sum(ref.rows for ref in run) for run in some.runs]
            first_and_last = (some.names[0], some.names[-1]) if some.names else ("", "")
            data = LeafItems(some, some.facts(a, b))
            yield Leaf(
                b - a, sum(rows), sum(sizes[a:b]), *first_and_last, None if some.single else rows, data
            )
        if (start := stop) == items.count:
            return
