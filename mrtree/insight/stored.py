"""A stored job's trees, rebuilt from its shard records."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from mrtree.errors import UsageError
from mrtree.planning.events import shard_path
from mrtree.planning.tree import Shard
from mrtree.store.jobs import StoredJob
from mrtree.store.records import ShardRecord, StageRecord


@dataclass(frozen=True)
class StoredTree:
    """A stage that has started."""

    index: int
    stage: StageRecord
    root: Shard
    records: dict[str, ShardRecord]  # by path, parents first

    def name(self, shard: Shard | ShardRecord) -> str:
        return shard_path(self.index, shard.path)


def trees(job: StoredJob) -> list[StoredTree]:
    stages: defaultdict[int, dict[str, ShardRecord]] = defaultdict(dict)
    for record in job.shards():
        stopped = job.state != "running" and record.state in ("mapping", "reducing")
        stages[record.stage][record.path] = replace(record, state="waiting") if stopped else record
    return [
        StoredTree(index, job.record.stages[index], _shard("/", records), records)
        for index, records in stages.items()
        if index < len(job.record.stages)  # a run with other stages may have started since `job` was opened
    ]


def _shard(path: str, records: dict[str, ShardRecord]) -> Shard:
    record = records[path]
    children = tuple(_shard(f"{path.rstrip('/')}/{at}", records) for at in range(record.children))
    return Shard(path, record.level, record.start, record.stop, children)


def find_shard(job: StoredJob, started: list[StoredTree], name: str) -> tuple[StoredTree, Shard]:
    """`name` is as `events.shard_path` spells it."""
    if not (match := re.fullmatch(r"(?:([1-9]\d{0,8}):)?(/|(?:/\d{1,9})+/?)", name, re.ASCII)):
        raise UsageError(f"a shard is named by its path, such as /, /3/12 or 2:/3, not {name!r}")
    id, stage = job.record.id, int(match[1] or 1)
    if stage > len(job.record.stages):
        raise UsageError(f"{id} has no stage {stage}; its last is {len(job.record.stages)}")
    if stage > len(started):
        raise UsageError(f"stage {stage} of {id} has not started, so it has no shards")
    tree = started[stage - 1]
    shard = tree.root
    for index in map(int, filter(None, match[2].split("/"))):
        if index >= len(shard.children):
            ends = f"ends at {tree.name(shard.children[-1])}" if shard.children else "is a leaf"
            raise UsageError(f"{id} has no shard {name}: {tree.name(shard)} {ends}")
        shard = shard.children[index]
    return tree, shard
