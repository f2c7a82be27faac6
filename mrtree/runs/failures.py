"""A run's failures, named by input and line. There can be millions, so they stay in the store."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from mrtree.plan.events import Failure, shard_path
from mrtree.plan.positions import ITEM
from mrtree.plan.shards import ShardStatus
from mrtree.plan.tasks import TaskFailure
from mrtree.runs.stages import StageRun
from mrtree.sources.items import ListedItems
from mrtree.store.results import loaded_failures
from mrtree.worker.arguments import split_of


def named(stage: StageRun, shard: ShardStatus, failure: TaskFailure, tolerated: bool = False) -> Failure:
    """Return a failure as the user sees it, with its input's present name."""
    path, (error, detail, _) = shard_path(stage.index, shard.shard.path), failure.cause
    if failure.in_merge:
        input = shard.leaf.first if stage.stage.writer else None
        return Failure(path, input, None, error, failure.key, detail)
    items = stage.items(shard)
    input, line, key = items.place(failure.start, stage.blocks)
    lines = size = None
    if (
        stage.mode.chunks
        and isinstance(items, ListedItems)
        and (split := split_of(items, failure.start // ITEM))
    ):
        lines, size = split.chunk_lines, split.stop - split.start
    return Failure(path, input, None if failure.whole else line, error, key, detail, tolerated, lines, size)


def one_by_one(stage: StageRun, failure: TaskFailure) -> Sequence[TaskFailure]:
    """Return the failures that one entry of the scheduler's stands for."""
    if not failure.block:
        return [failure]
    return loaded_failures(pickle.loads(stage.blocks.get(failure.block)), failure.start // ITEM * ITEM)


def of_stage(stage: StageRun, tolerated: bool) -> Iterator[Failure]:
    """Yield a stage's failures in input order, and then those of its merges."""
    for shard in stage.scheduler.shards.values():
        for entry in sorted(shard.failures, key=lambda it: it.start):
            for failure in one_by_one(stage, entry):
                yield named(stage, shard, failure, tolerated)


class RunFailures(Sequence[Failure]):
    """The failures of the stages that have ended. It can be read only while the store is open."""

    def __init__(self) -> None:
        self._stages: list[tuple[StageRun, bool]] = []
        self._count = 0

    def add(self, stage: StageRun, tolerated: bool) -> None:
        if count := sum(shard.failed_calls for shard in stage.scheduler.shards.values()):
            self._stages.append((stage, tolerated))
            self._count += count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Failure]:
        return (failure for stage, tolerated in self._stages for failure in of_stage(stage, tolerated))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(islice(self, *index.indices(len(self))))
        return next(islice(self, range(len(self))[index], None))
