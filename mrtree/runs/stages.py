"""Getting a stage ready to run: its items, its tree, and what the store has of it."""

from __future__ import annotations

import pickle
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mrtree.blocks.codec import Run
from mrtree.blocks.writer import RunWriter
from mrtree.errors import UsageError
from mrtree.loader import Loaded
from mrtree.options import Options
from mrtree.plan.positions import Spans
from mrtree.plan.scheduler import Scheduler
from mrtree.plan.stage import Plan, Stage
from mrtree.plan.tree import Shard, build_tree, default_leaf_size
from mrtree.runs.versions import sees_roots
from mrtree.sources.items import Items, ListedItems, StoredItems
from mrtree.sources.manifest import Manifest
from mrtree.store import addresses
from mrtree.store.database import Database, StoredBlocks
from mrtree.store.results import CodeVersion, StoredResults
from mrtree.worker.scan import Examining, Spread, survey

_OBJECTS = 512  # in an item


@dataclass(frozen=True)
class StagePlan:
    index: int
    stage: Stage
    items: Items
    spans: Spans
    tree: Shard
    eras: Sequence[CodeVersion]
    results: StoredResults
    for_stage: bool  # whether a later stage reads its result
    is_stale: Callable[[int], bool]  # whether an item must be mapped again, although it is stored


class RangeCache:
    """The ranges of files that have not changed, so that they need not be read to be split."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.used: list[bytes] = []

    def get(self, key: bytes) -> bytes | None:
        self.used.append(addresses.RANGES + key)
        return self._database.get(addresses.RANGES + key)

    def put(self, key: bytes, value: bytes) -> None:
        self._database.put(addresses.RANGES + key, value)


def spool_stdin(path: str) -> str:
    with open(0, "rb", closefd=False) as source, open(path, "wb") as file:
        shutil.copyfileobj(source, file, 1 << 20)
    return path


def split_size(stage: Stage, options: Options) -> int:
    if stage.each not in ("line", "record", "chunk"):
        return 0
    from mrtree.formats.splits import default_split_size

    return options.split_size or default_split_size(stage.each)


def listed_items(
    loaded: Loaded, manifest: Manifest, options: Options, stdin: str | None, spread: Spread, cache: RangeCache
) -> ListedItems:
    stage = loaded.plan.stages[0]
    items = ListedItems(
        stage.each,
        manifest.names,
        manifest.roots,
        stdin=stdin,
        rooted=sees_roots(loaded),
        numbered=stage.numbered,
    )
    if stage.each == "value":
        return items
    how = Examining(stage.each, stage.reading, split_size(stage, options), options.checksum)
    return survey(items, how, spread, cache)


def object_items(objects: Iterable[Any], database: Database) -> StoredItems:
    """A library call's objects go to the store as they come, each under its number."""
    rest, runs = iter(objects), list[tuple[str, Run]]()
    while some := list(islice(rest, _OBJECTS)):
        first = len(runs) * _OBJECTS
        writer = RunWriter(StoredBlocks(database), keyed=False)
        try:
            writer.add(list(range(first, first + len(some))), some)
            runs.append((str(first), writer.finish()))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(f"an item cannot be pickled: {error}") from None
        if database.pending_bytes > 8 << 20:
            database.commit()
    return StoredItems.of("object", runs)


def items_after(stage_plan: StagePlan, scheduler: Scheduler, each: str) -> StoredItems:
    """The items of the stage that reads this one's result."""
    assert scheduler.root.partial
    if stage_plan.stage.fold:
        return StoredItems.by_keys(each, scheduler.root.partial.run)
    leaves = (node for node in scheduler.nodes if not node.children and node.shard.items)
    return StoredItems.of(
        each, [(stage_plan.items.name(it.shard.stop - 1), it.partial.run) for it in leaves if it.partial]
    )


def plan_stage(
    plan: Plan,
    index: int,
    items: Items,
    eras: Sequence[CodeVersion],
    options: Options,
    database: Database,
    *,
    epoch: str,
    retry_tolerated: bool,
) -> StagePlan:
    stage, spans = plan.stages[index], items.spans()
    leaf_size = (
        (index == 0 and options.leaf_size) or stage.leaf_size or default_leaf_size(items.count, items.size)
    )
    tree = build_tree(items.count, items.name, leaf_size, options.fan_in)
    for_stage, redo = index + 1 < len(plan.stages), stage.redo

    def is_stale(item: int) -> bool:
        return bool(redo and redo(items.name(item), item, lambda it: database.get(addresses.note(epoch, it))))

    results = StoredResults(
        database,
        items,
        spans,
        eras,
        form=stage.fold.form if stage.fold else "rows",
        root_form="" if not stage.fold else "items" if for_stage else "results",
        retry_failed=retry_tolerated or not any(stage.policy.tolerate),
        redo=is_stale if redo else None,
        all_costly=stage.waits or stage.costly,
    )
    return StagePlan(index, stage, items, spans, tree, eras, results, for_stage, is_stale)


def schedule(stage_plan: StagePlan, options: Options) -> Scheduler:
    """Making a scheduler looks up all that is stored of its stage, and writes nothing."""
    keyed, may_give_up = stage_plan.stage.fold is not None, not options.allow_incomplete
    return Scheduler(
        stage_plan.tree,
        stage_plan.spans,
        stage_plan.results,
        stage_plan.stage.policy,
        keyed=keyed,
        may_give_up=may_give_up,
    )
