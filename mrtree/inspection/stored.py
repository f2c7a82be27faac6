"""A stored job's trees, rebuilt from its shard records, and the rows of their partials."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mrtree.blocks.codec import Columns, Run, decode, decode_keys
from mrtree.blocks.keys import rank
from mrtree.errors import MrtreeError, UsageError
from mrtree.plan.events import shard_path
from mrtree.plan.tree import Shard
from mrtree.store.jobs import StoredJob
from mrtree.store.records import ShardRecord, StageRecord


@dataclass(frozen=True)
class StoredTree:
    """The tree of a stage that has started, with the record of each shard."""

    index: int
    stage: StageRecord
    root: Shard
    records: dict[str, ShardRecord]  # by path, parents first

    def name(self, shard: Shard | ShardRecord) -> str:
        return shard_path(self.index, shard.path)


def trees(job: StoredJob) -> list[StoredTree]:
    """Return the tree of each stage that has one yet."""
    stages: defaultdict[int, dict[str, ShardRecord]] = defaultdict(dict)
    for record in job.shards():
        stopped = job.state != "running" and record.state in ("mapping", "reducing")
        stages[record.stage][record.path] = replace(record, state="waiting") if stopped else record
    found = []
    with suppress(LookupError):  # a stage's records may not all be committed yet
        for index, stage in enumerate(job.record.stages):
            if stage.depth:
                found.append(StoredTree(index, stage, _shard("/", stages[index]), stages[index]))
    return found


def _shard(path: str, records: dict[str, ShardRecord]) -> Shard:
    record = records[path]
    children = tuple(_shard(f"{path.rstrip('/')}/{at}", records) for at in range(record.children))
    return Shard(path, record.level, record.start, record.stop, children)


def find_shard(job: StoredJob, started: list[StoredTree], name: str) -> tuple[StoredTree, Shard]:
    """Return the shard that a user names, such as `/3/12` or `2:/3`, and its tree."""
    if not (match := re.fullmatch(r"(?:([1-9]\d{0,8}):)?(/|(?:/\d{1,9})+/?)", name, re.ASCII)):
        raise UsageError(f"a shard is named by its path, such as /, /3/12 or 2:/3, not {name!r}")
    id, stage = job.record.id, int(match[1] or 1)
    if stage > len(job.record.stages):
        raise UsageError(f"{id} has no stage {stage}; its last is {len(job.record.stages)}")
    if stage > len(started):
        raise UsageError(f"stage {stage} of {id} has no tree yet, so it has no shards")
    tree = started[stage - 1]
    shard = tree.root
    for index in map(int, filter(None, match[2].split("/"))):
        if index >= len(shard.children):
            ends = f"ends at {tree.name(shard.children[-1])}" if shard.children else "is a leaf"
            raise UsageError(f"{id} has no shard {name}: {tree.name(shard)} {ends}")
        shard = shard.children[index]
    return tree, shard


def run_of(job: StoredJob, tree: StoredTree, shard: Shard) -> Run | None:
    """Return the blocks of a shard's partial, or None if it has none yet."""
    fingerprint = tree.records[shard.path].fingerprint
    return job.run(fingerprint) if fingerprint else None


def keys_of(job: StoredJob, run: Run) -> Iterator[Any]:
    return (key for ref in run for key in decode_keys(job.blocks.get(ref.id)))


def rows_of(job: StoredJob, run: Run) -> Iterator[tuple[Any, Any]]:
    """Yield a run's rows. A long list of values stays in the store until it is iterated."""
    return (row for ref in run for row in zip(*_decoded(job, job.blocks.get(ref.id)), strict=True))


def values_of(job: StoredJob, run: Run, key: Any, keyed: bool) -> list[Any]:
    """Return a key's values in a run. A `keyed` run is sorted, and has at most one."""
    found = []
    for ref in run:
        if keyed and not rank(ref.first) <= rank(key) <= rank(ref.last):
            continue
        if key in decode_keys(data := job.blocks.get(ref.id)):
            found += [value for it, value in zip(*_decoded(job, data), strict=True) if it == key]
    return found


def _decoded(job: StoredJob, data: bytes) -> Columns:
    try:
        return decode(data, job.blocks)
    except MrtreeError:
        raise
    except Exception as error:  # unpickling imports and runs the user's classes
        raise MissingClass(f"the values of {job.record.id} cannot be read here: {error!r}") from None


class MissingClass(MrtreeError):
    """A stored value is of a class that can no longer be imported."""
