"""Finds what each input of a leaf contributed, by mapping it again: the store has only the leaf's total."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from mrtree import formats
from mrtree.errors import MrtreeError
from mrtree.inspection.calling import Caller, calling
from mrtree.inspection.reloading import Reloaded
from mrtree.inspection.stored import StoredTree, run_of
from mrtree.plan.tree import Shard
from mrtree.runs import prepare
from mrtree.runs.prepare import Prepared
from mrtree.sources import stamps
from mrtree.sources.items import Items, ListedItems, StoredItems
from mrtree.sources.source import Page
from mrtree.store import addresses, records
from mrtree.store.jobs import StoredJob
from mrtree.worker.call_cache import CachedCall
from mrtree.worker.errors import explain
from mrtree.worker.messages import CallLookUp

Wanted = Callable[[Any, Any], bool]  # whether a key and its value are what is asked about


@dataclass
class Contribution:
    """The values that one input, or one row of the stage before, gave."""

    name: str
    values: list[Any] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    error: str | None = None


class Remapper:
    """Maps a stored stage's leaves again, in this process."""

    def __init__(
        self, job: StoredJob, started: list[StoredTree], stage: int, code: Reloaded, stack: ExitStack
    ) -> None:
        self._job, self._started, self._stage, self._stack = job, started, stage, stack
        self._versions = tuple(it.map for it in code.saved_versions[stage])
        self._code = code
        self.calls = 0  # that were made again, and not found in the call cache

    @cached_property
    def _prepared(self) -> Prepared | str:
        if self._job.record.runs_commands:
            return "a command may have effects"
        return self._code.job(self._stage, "map")

    @property
    def refusal(self) -> str | None:
        """Why the inputs cannot be mapped again, if they cannot."""
        return self._prepared if isinstance(self._prepared, str) else None

    @cached_property
    def _caller(self) -> Caller:
        assert not isinstance(self._prepared, str)
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="mrtree-"))
        return self._stack.enter_context(
            calling(self._prepared, self._job.database, scratch, f"{self._job.folder}/stdin")
        )

    @cached_property
    def _look_up(self) -> CallLookUp:
        found = (key[-1] for it in self._versions for key in self._job.database.keys(addresses.reads(it)))
        return CallLookUp(tuple(sorted(set(found))), self._code.format_1(self._stage))

    @cached_property
    def _rows_before(self) -> StoredItems:
        job, before = self._job, self._started[self._stage - 1]
        single = formats.mode(job.record.stages[self._stage].each).one_call
        if before.stage.keyed:
            return StoredItems.by_keys(run_of(job, before, before.root) or (), single)
        return StoredItems.of([("", run_of(job, before, it) or ()) for it in before.root.leaves()], single)

    def _items_of(self, leaf: Shard) -> Iterator[tuple[str, Items, int | None]]:
        """Yield each of a leaf's items: its name, the items it is among, and its number unless it changed."""
        if self._stage:
            yield from (("", self._rows_before, item) for item in range(leaf.start, leaf.stop))
            return
        job, block = self._job, self._started[0].records[leaf.path].items
        if not block:
            yield from self._format_1_items(leaf)
            return
        items = ListedItems.load(
            job.blocks.get(bytes.fromhex(block)), leaf.start, stdin=f"{job.folder}/stdin"
        )
        for item in range(leaf.start, leaf.stop):
            yield items.input(item), items, None if _has_changed(items, item) else item

    def _format_1_items(self, leaf: Shard) -> Iterator[tuple[str, Items, int | None]]:
        """Yield a leaf's items by probing its inputs again, since format 1 did not store them."""
        record, database, prepared = self._job.record, self._job.database, self._prepared
        assert not isinstance(prepared, str)
        names = records.read_format_1_items(database, bytes.fromhex(record.marks or ""))
        wanted = set(names[leaf.start : leaf.stop])
        stored = records.manifest_pages(database, bytes.fromhex(record.manifest))
        pages = [Page([name], root, None, {}) for some, root in stored for name in some if name in wanted]
        position = names.index(names[leaf.start])  # of the first item of those inputs
        for items in self._caller.items(replace(prepared, pages=pages), database):
            for item, name in enumerate(items.names):
                if leaf.start <= position < leaf.stop or names.count(name) == 1:
                    changed = items.stamps and items.stamp(item)[2] > record.updated * 1e9
                    yield name, items, None if changed else item
                position += 1

    def contributions(self, leaf: Shard, wanted: Wanted) -> list[Contribution]:
        """Return the wanted values of each of a leaf's inputs that gave any."""
        # What failed is not called again, since it could crash this process.
        path = self._started[self._stage].name(leaf)
        failed = {(it.input, it.line, it.key) for it in self._job.iter_failures() if it.shard == path}
        found: dict[str, Contribution] = {}
        with prepare.muted():
            for name, items, item in self._items_of(leaf):
                for part in self._of_item(name, items, item, wanted, failed):
                    whole = found.setdefault(part.name, replace(part, values=[], lines=[]))
                    whole.values += part.values
                    whole.lines += part.lines
                    whole.error = whole.error or part.error
        return list(found.values())

    def _of_item(
        self, name: str, items: Items, item: int | None, wanted: Wanted, failed: set[tuple[Any, ...]]
    ) -> Iterator[Contribution]:
        if (name, None, None) in failed:
            return
        if item is None:
            yield Contribution(name, error="changed after the run")
            return
        caller = self._caller
        try:
            for call, argument in caller.arguments(self._stage, items, item, self._versions, self._look_up):
                if failed and tuple(items.place(call.position(), caller.blocks)) in failed:
                    continue
                self.calls += type(argument) is not CachedCall
                pairs = caller.pairs(self._stage, call, argument)
                if values := [value for key, value in pairs if wanted(key, value)]:
                    input, line, upstream = items.place(call.position(), caller.blocks)
                    yield Contribution(input or f"key {upstream}", values, [line] if line else [])
        except MrtreeError:
            raise
        except Exception as error:
            yield Contribution(name or "a row", error=f"fails now: {explain(error, detailed=False).error}")


def _has_changed(items: ListedItems, item: int) -> bool:
    """Return whether a local file is not as it was in the run. Reading any other input checks that itself."""
    if not items.stamps or not stamps.is_local(stamp := items.stamp(item)):
        return False
    try:
        return not stamps.matches(os.stat(items.location(item)), stamp)
    except OSError:
        return True
