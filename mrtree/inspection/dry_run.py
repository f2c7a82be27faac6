"""--dry-run: what a run would do, and why.

It takes the run's own path, with no engine and over a store that never commits. Only the reasons are worked
out here, by comparing with the records of the latest run.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from mrtree.errors import CallError, DamagedStore
from mrtree.options import Options
from mrtree.plan import events
from mrtree.plan.positions import ITEM, items_touched
from mrtree.plan.shards import ShardStatus
from mrtree.plan.stage import JobSpec
from mrtree.plan.tasks import Map
from mrtree.plan.tree import Shard
from mrtree.runs import delivery, prepare
from mrtree.runs.runner import Runner
from mrtree.runs.stages import StageRun
from mrtree.sources.items import ListedItems
from mrtree.store import addresses, opening, records
from mrtree.store.database import Database
from mrtree.store.lock import is_held
from mrtree.store.records import JobRecord, ShardRecord
from mrtree.text import count
from mrtree.worker.arguments import item_slices
from mrtree.worker.call_cache import CallCache
from mrtree.worker.context import CallContext
from mrtree.worker.messages import StageTask


@dataclass(frozen=True)
class StagePreview:
    """What a run would do in one stage."""

    name: str
    root: Shard
    unit: str
    total: int
    size: int
    keyed: bool
    to_map: dict[str, list[int]]  # a leaf's path -> its items
    unfinished: list[str]  # the paths of the shards whose partials are not stored


@dataclass
class Preview:
    """What a run would do, and why."""

    id: str
    inputs: int
    hidden: int
    output: str | None
    notices: list[str]
    stages: list[StagePreview] = field(default_factory=list)
    later: list[str] = field(default_factory=list)  # the stages whose items are not known yet
    reasons: dict[str, list[str]] = field(default_factory=dict)  # why -> the inputs to map for that reason
    changes: list[str] = field(default_factory=list)  # beside the inputs
    removed: list[str] = field(default_factory=list)
    estimate: list[str] = field(default_factory=list)

    def see(self, event: events.Event) -> None:
        if isinstance(event, events.Listed):
            self.inputs, self.hidden = event.inputs, event.hidden
        elif isinstance(event, events.Notice):
            self.notices.append(event.text)


def preview(spec: JobSpec, inputs: Sequence[str], options: Options) -> Preview:
    loaded = prepare.load_job(spec, options)
    plan, output = loaded.plan, prepare.output_of(loaded, options)
    delivery.destination(output, options, plan.shape)
    job = prepare.prepare(loaded, inputs, options)
    found = Preview(job.id, 0, 0, output or options.map_output, [])
    with (
        scratch_store(job.folder, options.fresh) as (database, scratch),
        closing(Runner(job, database, found.see, scratch, None)) as runner,
    ):
        runner.run()
        for stage in runner.stages:
            found.stages.append(_stage_preview(stage, runner, database))
            if stage.scheduler.root and stage.scheduler.root.state != "done":
                break
        found.later = [stage.name for stage in plan.stages[len(found.stages) :]]
        _explain(found, runner, options, database)
        if options.prune and (prunable := runner.own_files.prunable()):
            found.notices.append(f"Would prune {count(prunable, 'file')}.")
        if plan.estimate:
            with prepare.muted():
                found.estimate = list(plan.estimate(_arguments(runner), runner.stages[0].look_up))
    if os.path.isdir(job.folder) and is_held(job.folder):
        found.notices.append(f"{job.id} is running, so a second run would be refused.")
    return found


@contextmanager
def scratch_store(folder: str | None, fresh: bool = False) -> Iterator[tuple[Database, str]]:
    """Give a view of the store in `folder`, or else an empty store, and a folder for what must be written."""
    with tempfile.TemporaryDirectory(prefix="mrtree-") as scratch:
        database = None
        if folder and os.path.exists(f"{folder}/data.mdb"):
            with suppress(*[DamagedStore] * fresh):  # which --fresh would replace
                database = opening.open_to_read(folder)
        with closing(database or Database(scratch)) as database:
            yield database, scratch


def _leaves(stage: StageRun) -> Iterator[ShardStatus]:
    return (shard for shard in stage.scheduler.shards.values() if not shard.children)


def _stage_preview(stage: StageRun, runner: Runner, database: Database) -> StagePreview:
    assert stage.scheduler.root
    unfinished = [shard for shard in stage.scheduler.shards.values() if not shard.has_ended]
    to_map = {
        leaf.shard.path: _not_cached(stage, leaf, _uncovered(leaf), runner, database)
        for leaf in _leaves(stage)
        if leaf.state == "waiting"
    }
    unit, total = stage.unit
    root, keyed = stage.scheduler.root.shard, stage.stage.fold is not None
    paths = [it.shard.path for it in unfinished]
    return StagePreview(stage.stage.name, root, unit, total, stage.size, keyed, to_map, paths)


def _uncovered(leaf: ShardStatus) -> list[int]:
    """Return the items of which some part is in no stored checkpoint."""
    edges = [leaf.shard.start * ITEM, *(edge for it in leaf.checkpoints for edge in (it.start, it.stop))]
    pending = zip(edges[::2], [*edges[1::2], leaf.shard.stop * ITEM], strict=True)
    return sorted(
        {item for start, stop in pending if start < stop for item in range(*items_touched(start, stop))}
    )


def _not_cached(
    stage: StageRun, leaf: ShardStatus, items: list[int], runner: Runner, database: Database
) -> list[int]:
    """Return those of these items whose one call is not in the call cache."""
    if not (stage.mode.one_call and (look_up := stage.call_look_up())):
        return items
    versions = tuple(it.map for it in stage.versions)
    task = StageTask(0, Map(0, leaf.number, 0, 0), stage.index, None, versions=versions, look_up=look_up)
    call = CallContext(runner.context, task, stage.items(leaf))
    cache = CallCache(call, stage.stage, {})
    return [
        item
        for item in items
        if not any(database.has(it.address for it in cache.candidates(item * ITEM, None, call)))
        or stage.is_stale(leaf, item, item + 1)
    ]


def _explain(found: Preview, runner: Runner, options: Options, database: Database) -> None:
    """Say why each input of the first stage would be mapped."""
    stage, comparison = runner.stages[0], None
    if runner.before and not options.fresh:
        comparison = _Comparison(runner, runner.before, options, database)
        found.changes, found.removed = comparison.changes, [] if options.limit else comparison.removed()
    reasons: dict[str, str] = {}  # an input that is split has the reason of its first item to map
    for leaf in _leaves(stage):
        for item in found.stages[0].to_map.get(leaf.shard.path, ()):
            items = stage.items(leaf)
            assert isinstance(items, ListedItems)
            if error := items.errors.get(item - items.first):
                reason = f"would fail: {error}"
            else:
                reason = comparison.reason(leaf, items, item) if comparison else "new"
            reasons.setdefault(
                items.input(item), "--fresh is given" if options.fresh and not error else reason
            )
    for input, why in reasons.items():
        found.reasons.setdefault(why, []).append(input)


class _Comparison:
    """Compares the first stage's items with those of the latest run."""

    def __init__(self, runner: Runner, before: JobRecord, options: Options, database: Database) -> None:
        self._runner, self._before, self._database = runner, before, database
        self._stage, versions = runner.stages[0], runner.versions
        self.changes = versions.changes
        if not self.changes and not versions.are_unchanged:
            self.changes = [
                "a command, or a script that it names" if before.runs_commands else "the job's settings"
            ]
        for name in "leaf_size", "fan_in", "split_size", "checksum":
            if before.options.get(name) != getattr(options, name):
                self.changes.append(f"--{name.replace('_', '-')}")
        self._names = dict.fromkeys(records.read_manifest(database, bytes.fromhex(before.manifest)))
        self._failed = {failure.input for failure in records.read_failures(database)}
        self._earlier = set(self._earlier_items())
        self._for_all = None
        if not versions.is_unchanged(0, "map") or "--checksum" in self.changes:
            self._for_all = f"{' and '.join(self.changes[:3])} changed"
        if len(before.stages[0].versions) > 1:
            self._otherwise = "kept from older code by --keep-done"
        elif before.state in ("complete", "incomplete"):
            self._otherwise = "unchanged, but stored only as part of a leaf that is made again"
        else:
            self._otherwise = "not finished before"

    def _earlier_items(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and version of the latest run's items, but for those in leaves that are reused."""
        reused = {leaf.leaf.data.items for leaf in _leaves(self._stage) if leaf.has_ended}
        for data in self._database.values(records.SHARDS):
            block = bytes.fromhex(records.load(ShardRecord, data).items or "")
            if block and block not in reused and (stored := self._database.get(addresses.BLOCK + block)):
                items = ListedItems.load(stored)
                yield from ((name, items.facts(at, at + 1).versions) for at, name in enumerate(items.names))

    def removed(self) -> list[str]:
        pages = records.read_pages(self._database, self._runner.scan.blocks if self._runner.scan else ())
        present = {name for names, _ in pages for name in names}
        return [name for name in self._names if name not in present]

    def reason(self, leaf: ShardStatus, items: ListedItems, item: int) -> str:
        name = items.input(item)
        if name not in self._names:
            return "new"
        if self._for_all:
            return self._for_all
        if self._before.format == 1:
            if items.stamps and items.stamp(item)[2] > self._before.updated * 1e9:
                return "changed"
        elif self._earlier and (name, items.facts(item, item + 1).versions) not in self._earlier:
            return "changed"
        if name in self._failed:
            return "failed before"
        if self._stage.is_stale(leaf, item, item + 1):
            return "its output is missing or changed"
        return "stored by an older mrtree" if self._before.format == 1 else self._otherwise


def _arguments(runner: Runner) -> Iterator[Any]:
    """Yield the arguments of all the first stage's calls."""
    stage = runner.stages[0]
    for leaf in _leaves(stage):
        start, stop = leaf.shard.start * ITEM, leaf.shard.stop * ITEM
        for part in item_slices(stage.items(leaf), start, stop, stage.stage, runner.context):
            with suppress(CallError, OSError):  # an input that cannot be read would lead to no call
                for batch in part.open().batches:
                    yield from batch.arguments
