"""--dry-run: what a run would do, and why.

The plan is the run's own: the same items, tree and scheduler, made over a store whose writes are never
committed. Only the reasons are worked out here, by comparing with the records of the latest run.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from mrtree.errors import CallError
from mrtree.inspection.stored import marked, stored_marks
from mrtree.options import Options
from mrtree.plan.events import Failure
from mrtree.plan.positions import ITEM, items_touched
from mrtree.plan.scheduler import Scheduler, ShardStatus
from mrtree.plan.stage import JobSpec
from mrtree.plan.tree import Shard
from mrtree.runs import delivery, prepare, runner, stages, versions
from mrtree.runs.prepare import Prepared
from mrtree.runs.stages import StagePlan
from mrtree.sources.items import Items, ListedItems
from mrtree.store import addresses, opening, records
from mrtree.store.database import Database, StoredBlocks
from mrtree.store.lock import is_held
from mrtree.store.records import JobRecord
from mrtree.store.results import CodeVersion
from mrtree.worker.arguments import sections


@dataclass(frozen=True)
class StagePreview:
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


def preview(spec: JobSpec, inputs: Sequence[str], options: Options) -> Preview:
    loaded = prepare.load_job(spec, options)
    plan, output = loaded.plan, prepare.output_of(loaded, options)
    delivery.destination(output, options, plan.shape)
    job = prepare.prepare(loaded, inputs, options)
    found = Preview(job.id, len(job.manifest.names), job.manifest.hidden, output, list(plan.notices))
    with scratch_store(None if options.fresh else job.folder) as (database, scratch):
        items = first_items(job, database, scratch)
        _stage_plan(found, job, items, database)
        if plan.estimate:
            with prepare.muted():
                found.estimate = list(plan.estimate(_arguments(job, items, database)))
    if os.path.isdir(job.folder) and is_held(job.folder):
        found.notices.append(f"{job.id} is running, so a second run would be refused.")
    return found


@contextmanager
def scratch_store(folder: str | None) -> Iterator[tuple[Database, str]]:
    """The store in `folder`, or else an empty one, and a folder for whatever must be written."""
    with tempfile.TemporaryDirectory(prefix="mrtree-") as scratch:
        exists = folder and os.path.exists(f"{folder}/data.mdb")
        with closing(opening.open_to_read(folder) if folder and exists else Database(scratch)) as database:
            yield database, scratch


def first_items(job: Prepared, database: Database, scratch: str) -> ListedItems:
    piped = job.loaded.plan.stages[0].each != "value" and job.manifest.has_stdin
    stdin = stages.spool_stdin(f"{scratch}/stdin") if piped else None
    return stages.listed_items(job.loaded, job.manifest, job.options, stdin, map, stages.RangeCache(database))


def _stage_plan(found: Preview, job: Prepared, first: ListedItems, database: Database) -> None:
    plan, before = job.loaded.plan, records.read_job(database)
    grounds = versions.grounds(job.loaded)
    epoch, plans = before.epoch if before else "", []
    eras = runner.current_eras(job, grounds, epoch)
    retry = runner.retries_tolerated(before, resumed=False)
    items: Items = first
    for index, era in enumerate(eras):
        stage_plan = stages.plan_stage(
            plan, index, items, [era], job.options, database, epoch=epoch, retry_tolerated=retry
        )
        plans.append(stage_plan)
        scheduler = stages.schedule(stage_plan, job.options)
        found.stages.append(_stage(stage_plan, scheduler, database))
        if scheduler.root.state != "done" or not stage_plan.for_stage:
            found.later = [stage.name for stage in plan.stages[index + 1 :]]
            break
        items = stages.items_after(stage_plan, scheduler, plan.stages[index + 1].each)
    reason: Callable[[int], str] = lambda item: "--fresh is given" if job.options.fresh else "new"  # noqa: E731
    if before:
        found.changes = _changes(job, before, grounds, eras)
        comparison = _Comparison(plans[0], first, before, database, found.changes)
        reason, found.removed = comparison.reason, [] if job.options.limit else comparison.removed()
    reasons: dict[str, str] = {}  # an input that is split has the reason of its first item to map
    for item in (item for some in found.stages[0].to_map.values() for item in some):
        unreadable = first.errors.get(item)
        reasons.setdefault(first.input(item), f"would fail: {unreadable}" if unreadable else reason(item))
    for input, why in reasons.items():
        found.reasons.setdefault(why, []).append(input)


def _stage(stage_plan: StagePlan, scheduler: Scheduler, database: Database) -> StagePreview:
    unfinished = [node for node in scheduler.nodes if node.state not in ("done", "failed")]
    recalls = stage_plan.items.single and stage_plan.results.has_many_calls()
    to_map = {}
    for leaf in (node for node in unfinished if not node.children and node.state == "waiting"):
        items = _uncovered(leaf)
        to_map[leaf.shard.path] = _not_recalled(stage_plan, items, database) if recalls else items
    return StagePreview(
        *(
            stage_plan.stage.name,
            stage_plan.tree,
            *stage_plan.items.unit,
            stage_plan.items.size,
            stage_plan.stage.fold is not None,
        ),
        *(to_map, [node.shard.path for node in unfinished]),
    )


def _uncovered(leaf: ShardStatus) -> list[int]:
    """The items of which some part is in no stored piece."""
    edges = [leaf.shard.start * ITEM]
    edges += [edge for checkpoint in leaf.checkpoints for edge in (checkpoint.start, checkpoint.stop)]
    gaps = zip(edges[::2], [*edges[1::2], leaf.shard.stop * ITEM], strict=True)
    return sorted(
        {item for start, stop in gaps if start < stop for item in range(*items_touched(start, stop))}
    )


def _not_recalled(stage_plan: StagePlan, items: list[int], database: Database) -> list[int]:
    era = stage_plan.eras[0].map
    calls = (addresses.call(era, stage_plan.items.digest(item, item + 1)) for item in items)
    return [
        item
        for item, call in zip(items, calls, strict=True)
        if not database.keys(call, 1) or stage_plan.is_stale(item)
    ]


def _changes(job: Prepared, before: JobRecord, grounds: dict[str, str], eras: list[CodeVersion]) -> list[str]:
    changes = versions.changes(before.grounds, grounds)
    if not changes and [saved[0] for saved in runner.saved_eras(before)] != eras:
        changes = ["a command, or a script that it names" if before.kind == "shell" else "the job's settings"]
    options = "leaf_size", "fan_in", "split_size", "checksum"
    differing = (name for name in options if before.options.get(name) != getattr(job.options, name))
    return changes + [f"--{name.replace('_', '-')}" for name in differing]


class _Comparison:
    """The first stage's items, beside those of the latest run."""

    def __init__(
        self,
        stage_plan: StagePlan,
        items: ListedItems,
        before: JobRecord,
        database: Database,
        changes: list[str],
    ) -> None:
        self._items, self._is_stale = items, stage_plan.is_stale
        self._names = dict.fromkeys(records.read_manifest(database, bytes.fromhex(before.manifest))[0])
        self._marked = set(stored_marks(database, before))
        self._now = list(marked(items.names, items.marks))
        self._failed = {records.load(Failure, data).input for data in database.values(records.FAILURES)}
        saved = runner.saved_eras(before)[0]
        self._for_all = None
        if saved[0].map != stage_plan.eras[0].map or "--checksum" in changes:
            self._for_all = f"{' and '.join(changes[:3])} changed"
        if len(saved) > 1:
            self._otherwise = "kept from older code by --keep-done"
        elif before.state in ("complete", "incomplete"):
            self._otherwise = "unchanged, but stored only as part of a leaf that is made again"
        else:
            self._otherwise = "not finished before"

    def removed(self) -> list[str]:
        present = set(self._items.names)
        return [name for name in self._names if name not in present]

    def reason(self, item: int) -> str:
        name = self._items.input(item)
        if name not in self._names:
            return "new"
        if self._for_all:
            return self._for_all
        if self._marked and self._now[item] not in self._marked:
            return "changed"
        if name in self._failed:
            return "failed before"
        if self._is_stale(item):
            return "its output is missing or changed"
        return self._otherwise


def _arguments(job: Prepared, items: ListedItems, database: Database) -> Iterator[Any]:
    reading = job.loaded.plan.stages[0].reading
    for section in sections(items, 0, items.count * ITEM, reading, StoredBlocks(database)):
        with suppress(CallError, OSError):  # an input that cannot be read would lead to no call
            for _, arguments, _ in section.open().batches:
                yield from arguments
