"""What each input of a leaf gave for one key. The store has only their sum, so they are mapped again."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from mrtree.errors import MrtreeError
from mrtree.inspection.calling import Caller, calling
from mrtree.inspection.reloading import Reloaded
from mrtree.inspection.stored import StoredTree, marked, run_of, stored_marks
from mrtree.plan.tree import Shard
from mrtree.runs import prepare, stages
from mrtree.runs.prepare import Prepared
from mrtree.sources.items import Items, ListedItems, StoredItems
from mrtree.sources.manifest import Manifest
from mrtree.store import records
from mrtree.store.jobs import StoredJob
from mrtree.worker.call_cache import CachedCall
from mrtree.worker.errors import explain


@dataclass
class Contribution:
    """What one input, or one row of the stage before, gave."""

    name: str
    values: list[Any] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    trouble: str | None = None


class Remapper:
    """`refusal` says why it cannot be used, if so."""

    def __init__(
        self, job: StoredJob, started: list[StoredTree], stage: int, code: Reloaded, stack: ExitStack
    ) -> None:
        self._job, self._started, self._stage, self._stack = job, started, stage, stack
        self._eras = tuple(era.map for era in code.saved_eras[stage])
        self._code = code
        self.calls = 0  # that were made, not recalled

    @cached_property
    def _prepared(self) -> Prepared | str:
        if self._job.record.kind == "shell":
            return "a command may have effects"
        return self._code.job(self._stage, "map")

    @property
    def refusal(self) -> str | None:
        return self._prepared if isinstance(self._prepared, str) else None

    @cached_property
    def _caller(self) -> Caller:
        assert not isinstance(self._prepared, str)
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="mrtree-"))
        return self._stack.enter_context(calling(self._prepared, self._job.database, scratch))

    @cached_property
    def _items(self) -> Items:
        job, prepared = self._job, self._prepared
        assert not isinstance(prepared, str)
        if self._stage:
            before, each = self._started[self._stage - 1], job.record.stages[self._stage].each
            if before.stage.keyed:
                return StoredItems.by_keys(each, run_of(job, before, before.root) or ())
            return StoredItems.of(each, [("", run_of(job, before, it) or ()) for it in before.root.leaves()])
        names, roots = records.read_manifest(job.database, bytes.fromhex(job.record.manifest))
        manifest = Manifest(list(names), roots, 0, ())
        stdin = f"{job.folder}/stdin" if manifest.has_stdin else None
        cache = stages.RangeCache(job.database)
        return stages.listed_items(prepared.loaded, manifest, prepared.options, stdin, map, cache)

    @cached_property
    def _now(self) -> list[tuple[str, int | None]]:
        """Each item of the run, and its number now, unless it has changed."""
        items = self._items
        if not isinstance(items, ListedItems):
            return [("", item) for item in range(items.count)]
        present = {it: item for item, it in enumerate(marked(items.names, items.marks))}
        return [(it[0], present.get(it)) for it in stored_marks(self._job.database, self._job.record)]

    @cached_property
    def _failed(self) -> set[tuple[Any, ...]]:
        """These are not called: one may take this process down."""
        return {(it.input, it.line, it.key) for it in self._job.failures()}

    def gifts(self, leaf: Shard, key: Any) -> list[Contribution]:
        found: dict[str, Contribution] = {}
        with prepare.muted():
            for name, item in self._now[leaf.start : leaf.stop]:
                for gift in self._of_item(name, item, key):
                    whole = found.setdefault(gift.name, replace(gift, values=[], lines=[]))
                    whole.values += gift.values
                    whole.lines += gift.lines
                    whole.trouble = whole.trouble or gift.trouble
        return list(found.values())

    def _of_item(self, name: str, item: int | None, key: Any) -> Iterator[Contribution]:
        if (name, None, None) in self._failed:
            return
        if item is None:
            yield Contribution(name, trouble="changed after the run")
            return
        caller, items = self._caller, self._items
        try:
            for call, argument in caller.arguments(self._stage, items, item, self._eras):
                if self._failed and tuple(items.place(call.position(), caller.blocks)) in self._failed:
                    continue
                self.calls += type(argument) is not CachedCall
                if values := [value for it, value in caller.pairs(self._stage, call, argument) if it == key]:
                    input, line, upstream = items.place(call.position(), caller.blocks)
                    yield Contribution(input or f"key {upstream}", values, [line] if line else [])
        except MrtreeError:
            raise
        except Exception as error:
            yield Contribution(name or "a row", trouble=f"fails now: {explain(error, detailed=False).error}")
