"""Reads a shard's partial as results: what each key's result would be if the shard were the whole job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mrtree.blocks.folds import Broken, Fold
from mrtree.blocks.merge import merge
from mrtree.blocks.tables import joined
from mrtree.inspection.reloading import Reloaded, presented
from mrtree.inspection.stored import StoredTree, rows_of, run_of, values_of
from mrtree.plan.key_ranges import sorted_runs
from mrtree.plan.tree import Shard
from mrtree.store.jobs import StoredJob


def _broken(error: BaseException) -> Broken:
    return Broken(repr(error))


class Partials:
    """The partials of one stage, presented by the job's reducer if its code is unchanged."""

    def __init__(self, job: StoredJob, tree: StoredTree, code: Reloaded) -> None:
        self._job, self._tree, self._code = job, tree, code
        code.allow_its_classes()

    def holds_states(self, shard: Shard) -> bool:
        """Return whether a shard stores the reducer's intermediate states, and not results."""
        return self._tree.stage.keyed and shard.path != "/"

    def _fold(self, shard: Shard) -> Fold | None:
        return self._code.fold(self._tree.index) if self.holds_states(shard) else None

    def rows(self, shard: Shard) -> Iterator[tuple[Any, Any]]:
        run = run_of(self._job, self._tree, shard) or ()
        if not (fold := self._fold(shard)):
            yield from rows_of(self._job, run)
            return
        for keys, states in merge(sorted_runs(run), fold, self._job.blocks, None, None, _broken):
            yield from ((key, presented(fold, key, state)) for key, state in zip(keys, states, strict=True))

    def values(self, shard: Shard, key: Any) -> list[Any]:
        """Return a key's values in a shard. Only a stage with no reducer can have more than one."""
        run = run_of(self._job, self._tree, shard) or ()
        found = values_of(self._job, run, key, self._tree.stage.keyed)
        if found and (fold := self._fold(shard)):
            return [presented(fold, key, joined(fold, found, _broken))]
        return found
