"""Loads a stored job's code from its files, and says whether they changed. The store holds no code."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mrtree.blocks.folds import Broken, Fold
from mrtree.deps.format_1 import Format1Keys
from mrtree.errors import MrtreeError
from mrtree.runs import commands, prepare
from mrtree.runs.prepare import Prepared
from mrtree.runs.versions import RunVersions, saved_versions
from mrtree.store.jobs import StoredJob
from mrtree.worker.errors import explain


@dataclass(frozen=True)
class Unshown:
    """A placeholder for a value that could not be computed, with the reason."""

    why: str

    def __repr__(self) -> str:
        return f"<{self.why}>"


@dataclass(frozen=True)
class _Current:
    job: Prepared  # with no inputs
    versions: RunVersions


class Reloaded:
    """A stored job's code. It is loaded on first use, which also enters the job's working folder."""

    def __init__(self, stored: StoredJob) -> None:
        self._stored, self._record = stored, stored.record
        self.saved_versions = saved_versions(stored.record)

    def allow_its_classes(self) -> None:
        """Let the job file be imported, since a stored value may be of a class that it defines."""
        with suppress(OSError):
            self._record.spec.allow_its_classes()

    @cached_property
    def _current(self) -> _Current | str:
        record = self._record
        if record.from_python:
            return "the job was run from Python"
        try:
            options = replace(commands.saved_options(record, {}), engine="local", address=None)
            commands.enter_folder(record)
            loaded = prepare.load_job(record.spec, options)
            job = Prepared(loaded, options, str(self._stored.folder))
            return _Current(job, RunVersions(job, self._stored.database, record))
        except MrtreeError as error:
            return str(error).partition("\n")[0]

    def format_1(self, stage: int) -> Format1Keys | None:
        return None if isinstance(now := self._current, str) else now.versions.format_1[stage]

    def job(self, stage: int, part: str) -> Prepared | str:
        """Return the job if that `part` ("map" or "reduce") of a stage is unchanged, or else the reason."""
        if isinstance(now := self._current, str):
            return now
        if now.versions.is_unchanged(stage, part):
            return now.job
        return f"{' and '.join(now.versions.changes[:3]) or 'the job'} changed after the run"

    def fold(self, stage: int) -> Fold | None:
        job = self.job(stage, "reduce")
        return None if isinstance(job, str) else job.loaded.plan.stages[stage].fold


def presented(fold: Fold | None, key: Any, state: Any) -> Any:
    """Return the result that a key's state stands for. With no fold, return the state as it is."""
    if type(state) is Broken:
        return Unshown("failed")
    try:
        return fold.present(key, state) if fold else state
    except Exception as error:  # a user's `present` may need values that this shard does not have
        return Unshown(explain(error, detailed=False).error)
