"""One run's code versions: which stored results it may use, and the check that they stay right."""

from __future__ import annotations

import os
from dataclasses import replace

from mrtree import formats
from mrtree.deps import format_1, imports, versions
from mrtree.deps.answers import FORMAT_1_API_BASE
from mrtree.deps.files import FileWatch
from mrtree.deps.format_1 import Format1Keys
from mrtree.deps.keys import CodeVersion
from mrtree.deps.modules import Import
from mrtree.errors import MrtreeError
from mrtree.runs import summary
from mrtree.runs.prepare import Prepared
from mrtree.store import addresses
from mrtree.store.database import Database
from mrtree.store.records import JobRecord


class DependencyChanged(MrtreeError):
    """A file that the job depends on was changed during the run."""


def saved_versions(record: JobRecord) -> list[list[CodeVersion]]:
    return [_from_hex(stage.versions) for stage in record.stages]


def _from_hex(rows: list[list[str]]) -> list[CodeVersion]:
    return [CodeVersion(*map(bytes.fromhex, row)) for row in rows]


def to_hex(some: list[CodeVersion] | tuple[CodeVersion, ...]) -> list[list[str]]:
    return [[part.hex() for part in version] for version in some]


class RunVersions:
    """The digests of a job's dependencies as they are now, and the versions that each stage accepts.

    `before` is the record of the job's last run.
    """

    def __init__(self, job: Prepared, database: Database, before: JobRecord | None) -> None:
        self._job, self._database, self._before = job, database, before
        plan, options = job.loaded.plan, job.options
        self.generation = os.urandom(8).hex() if options.fresh else before.generation if before else ""
        self._watch = FileWatch()
        for label, dependency in versions.all_dependencies(plan).items():
            if paths := getattr(dependency, "paths", None):
                self._watch.add(label, paths)
        self._imports_address = addresses.IMPORTS + imports.list_key(self.generation, plan.code)
        self._imports = imports.RunTimeImports(database.get(self._imports_address))
        if self._imports.has_changed:
            database.put(self._imports_address, self._imports.dump())
        plan = replace(plan, code=(*plan.code, *self._imports.dependencies))
        self.digests = versions.digests(plan)
        mode = formats.mode(plan.stages[0].each)
        self._chunk_size = (options.split_size or mode.split_size) if mode.chunks else None
        current = versions.code_versions(plan, options, self.digests, self.generation, self._chunk_size)
        self.stages = [[version] for version in current]
        self.format_1: list[Format1Keys | None] = [None] * len(current)
        self._comparable = current  # as the last run would have computed them
        if before and not options.fresh:
            self._adopt(before)

    def _adopt(self, before: JobRecord) -> None:
        """Find out which results of format 1 still hold."""
        loaded, stages = self._job.loaded, self._job.loaded.plan.stages
        if before.format == 1:
            if before.uses_model:
                api_base = (before.options.get("api_base") or "").encode()
                self._database.put(addresses.entry(self.generation, FORMAT_1_API_BASE), api_base)
            # Its keys do not say which built-in job, or which job of a file, made a result.
            if os.path.basename(before.target) != os.path.basename(loaded.spec.target):
                return
            self._comparable = format_1.code_versions(
                loaded,
                self._job.options,
                self.digests,
                before.dependencies,
                self.generation,
                self._chunk_size,
            )
            ran = max(before.started, before.updated)
            self.format_1 = [
                format_1.keys_for(loaded, stage, [old], ran)
                for stage, old in zip(stages, self._comparable, strict=True)
            ]
            return
        for index, (stage, now) in enumerate(zip(before.stages, self.stages, strict=False)):
            if stage.format_1 and _from_hex(stage.versions)[0].map == now[0].map:
                old, rooted, has_states = stage.format_1
                same_reducer = _from_hex(stage.versions)[0] == now[0]
                self.format_1[index] = Format1Keys(
                    tuple(_from_hex(old[:1])), rooted, has_states and same_reducer
                )

    def is_unchanged(self, stage: int, part: str) -> bool:
        """Return whether a stage's "map" or "reduce" code is what the last run had."""
        saved = saved_versions(self._before) if self._before else []
        if stage >= min(len(saved), len(self._comparable)):
            return False
        return bool(getattr(saved[stage][0], part) == getattr(self._comparable[stage], part))

    @property
    def are_unchanged(self) -> bool:
        return bool(self._before and [it[0] for it in saved_versions(self._before)] == self._comparable)

    @property
    def changes(self) -> list[str]:
        """The labels of the dependencies that have changed since the last run."""
        if not (before := self._before):
            return []
        changed = versions.changes(before.dependencies, self.digests)
        if before.format == 1:  # it knew fewer kinds of dependency
            return [label for label in changed if label in before.dependencies and label in self.digests]
        return changed

    def resume(self, keep_done: bool) -> None:
        """Accept the resumed run's versions. Raise if the code has changed, unless `keep_done`."""
        before, options = self._before, self._job.options
        assert before
        # With no change that has a name, a model job has another server, or mrtree has been upgraded.
        is_edited = bool(self.changes) or not (before.uses_model or before.format == 1)
        if not self.are_unchanged and not keep_done:
            if not is_edited:
                return
            other = "a script or the suffix of -o" if before.runs_commands else "the job's code"
            raise MrtreeError(
                f"{before.id} was started before {' and '.join(self.changes[:5]) or other} changed.\n"
                f"Keep what is done, and run only the rest with the new code: "
                f"{summary.command(f'resume {before.id} --keep-done', options)}\n"
                "Or redo it all with the new code, by the same `mrtree run` command as before."
            )
        for index, saved in enumerate(saved_versions(before)[: len(self.stages)]):
            [now] = self.stages[index]
            if before.format > 1:
                self.stages[index] = versions.accepted_versions(now, saved)
                if len(self.stages[index]) > 1 and (unconverted := before.stages[index].format_1):
                    # The first of these versions stands for the code that runs, and the rest for older code.
                    first = [] if self.format_1[index] else [now]
                    rows, rooted, has_states = unconverted
                    self.format_1[index] = Format1Keys((*first, *_from_hex(rows)), rooted, has_states)
            elif len(old := versions.accepted_versions(self._comparable[index], saved)) > 1:
                self.stages[index] = versions.accepted_versions(now, old)
                rooted = bool((keys := self.format_1[index]) and keys.rooted)
                self.format_1[index] = Format1Keys(tuple(old), rooted, has_states=True)

    def imported(self, found: Import) -> None:
        """Record a module that a worker imported, before any result that depends on it."""
        if self._imports.add(found):
            self._database.put(self._imports_address, self._imports.dump())

    def check(self) -> None:
        """Raise if a file that the job depends on has changed. This is called before each commit."""
        if label := self._watch.changed():
            raise DependencyChanged(f"Stopped, since {label} changed during the run.")
