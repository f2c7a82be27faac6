"""Answers `mrtree why`: from the root down, the shards and then the inputs that made a key's value."""

from __future__ import annotations

import ast
import difflib
import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mrtree.blocks.folds import Fold
from mrtree.errors import MrtreeError
from mrtree.inspection.partials import Partials
from mrtree.inspection.ranking import weight
from mrtree.inspection.reloading import Reloaded, Unshown
from mrtree.inspection.remapping import Contribution, Remapper, Wanted
from mrtree.inspection.stored import StoredTree, keys_of, rows_of, run_of, trees
from mrtree.plan.tree import Shard
from mrtree.store.jobs import StoredJob
from mrtree.text import count, shared_folder, span
from mrtree.worker.errors import explain

_SHOWN = 5  # under one shard
_OPENED = 3  # shards under the root; below those, one
_COMPARED = 30_000  # keys, when looking for a near spelling


@dataclass
class WhyNode:
    """A shard or an input, with its part of the key's value."""

    name: str
    value: Any
    note: str = ""
    parts: list[WhyNode] = field(default_factory=list)
    more: str = ""  # what is not in `parts`


@dataclass(frozen=True)
class Account:
    """How one stage arrived at a key's value."""

    key: Any
    stage: str | None  # its name, if the job has others that map
    result: list[Any] | None  # what a reducer made of the root's value
    root: WhyNode
    remarks: list[str]
    records: list[Any] = field(default_factory=list)  # the first that match, if the stage emits records


def finished_stages(job: StoredJob) -> list[StoredTree]:
    if not (ended := [tree for tree in trees(job) if run_of(job, tree, tree.root) is not None]):
        id = job.record.id
        raise MrtreeError(f"{id} has no result yet: it is {job.state}. Its shards: mrtree show {id} /")
    return ended


def accounts(job: StoredJob, text: str, everything: bool) -> Iterator[Account]:
    """Yield an account for each stage that has the key, the last stage first."""
    started, code = finished_stages(job), Reloaded(job)
    mapping = [tree for tree in started if tree.stage.name != "reduce"]
    found = False
    for tree in reversed(mapping):
        if tree.stage.records:
            if account := _of_records(job, started, tree, code, text, everything):
                yield account
                found = True
            continue
        after = next((it for it in started[tree.index + 1 : tree.index + 2] if it not in mapping), None)
        for key in _matching(job, tree, text):
            with ExitStack() as stack:
                remapper = Remapper(job, started, tree.index, code, stack)
                walk = _KeyWalk(
                    tree, remapper, everything, Partials(job, tree, code), code.fold(tree.index), key
                )
                root = walk.root()
            result = Partials(job, after, code).values(after.root, key) if after else None
            stage = f"stage {tree.index + 1}" if len(mapping) > 1 else None
            yield Account(key, stage, result or None, root, walk.remarks())
            found = True
    if not found and job.record.options.get("map_output"):
        raise MrtreeError(
            f"{job.record.id} keeps no rows in its store: each input's are in its --map-output file"
        )
    if not found and started[-1].stage.records:
        raise MrtreeError(
            f"{job.record.id} has no record with {text!r}. Name one as FIELD=VALUE, such as id=7"
        )
    if not found:
        close = _near(text, keys_of(job, run_of(job, started[-1], started[-1].root) or ()))
        advice = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise MrtreeError(f"{job.record.id} has no key {text!r}.{advice}")


def _of_records(
    job: StoredJob, started: list[StoredTree], tree: StoredTree, code: Reloaded, text: str, everything: bool
) -> Account | None:
    """Return where the records came from that have `text`, which is FIELD=VALUE, if there are any."""
    name, _, value = text.partition("=")
    literals = _literals(value)

    def wanted(key: Any, record: Any) -> bool:
        if name not in record:
            return False
        return str(record[name]) == value or any((record[name] == it) is True for it in literals)

    def matching(shard: Shard) -> Iterator[Any]:
        return (row[1] for row in rows_of(job, run_of(job, tree, shard) or ()) if wanted(*row))

    code.allow_its_classes()
    if not (first := list(islice(matching(tree.root), _SHOWN))):
        return None
    with ExitStack() as stack:
        walk = _RecordWalk(
            tree, Remapper(job, started, tree.index, code, stack), everything, wanted, matching
        )
        root = walk.root()
    stage = f"stage {tree.index + 1}" if len(started) > 1 else None
    return Account(text, stage, None, root, walk.remarks(), first)


def _matching(job: StoredJob, tree: StoredTree, text: str) -> list[Any]:
    return _meant(text, keys_of(job, run_of(job, tree, tree.root) or ()))


class _Walk(ABC):
    """Follows a question down the tree of one stage, to its inputs."""

    def __init__(
        self, tree: StoredTree, remapper: Remapper, everything: bool, wanted: Wanted, form: str
    ) -> None:
        self._tree, self._remapper, self._everything = tree, remapper, everything
        self._wanted, self._form = wanted, form
        ends = tree.records["/"].first, tree.records["/"].last
        self._folder = shared_folder(*ends)  # it is left out of ranges
        self._refused = self._cut = False

    @abstractmethod
    def _of_shard(self, shard: Shard) -> list[Any]:
        """Return a shard's part of the answer: one value, several, or none."""

    @abstractmethod
    def _of_input(self, values: list[Any]) -> Any:
        """Return an input's part of the answer, from the wanted values that it gave."""

    def root(self) -> WhyNode:
        root = self._part(self._tree.root)
        assert root
        self._open(root, self._tree.root, _OPENED)
        return root

    def remarks(self) -> list[str]:
        remarks = []
        if self._refused:
            remarks.append(
                f"Only leaves are stored, and their inputs are not mapped again: {self._remapper.refusal}."
            )
        if calls := self._remapper.calls:
            remarks.append(
                f"Only leaves are stored, so their inputs were mapped again, in {count(calls, 'call')}."
            )
        return remarks + ["This follows the largest parts. To see every one, pass --all."] * self._cut

    def _part(self, shard: Shard) -> WhyNode | None:
        if not (values := self._of_shard(shard)):
            return None
        record = self._tree.records[shard.path]
        ends = span(record.first.removeprefix(self._folder), record.last.removeprefix(self._folder))
        value = values[0] if len(values) == 1 else values
        return WhyNode(self._tree.name(shard), value, "" if self._tree.index else ends)

    def _open(self, part: WhyNode, shard: Shard, opened: int) -> None:
        if shard.children:
            below = {it.name: (it, child) for child in shard.children if (it := self._part(child))}
            self._fill(part, [it for it, _ in below.values()], "shard")
            for it in part.parts if self._everything else part.parts[:opened]:
                self._open(*below[it.name], 1)
            self._cut |= not self._everything and len(below) > opened
        elif not self._remapper.refusal:
            given = self._remapper.contributions(shard, self._wanted)
            self._fill(part, list(map(self._input_node, given)), "key" if self._tree.index else "input")
        else:
            self._refused |= shard.items > 1

    def _fill(self, part: WhyNode, parts: list[WhyNode], noun: str) -> None:
        parts.sort(key=lambda it: weight(it.value, self._form))
        part.parts = parts if self._everything else parts[:_SHOWN]
        if rest := len(parts) - len(part.parts):
            part.more, self._cut = f"and {count(rest, f'more {noun}')}", True

    def _input_node(self, given: Contribution) -> WhyNode:
        if given.error:
            return WhyNode(given.name, Unshown(given.error))
        lines = ", ".join(map(str, given.lines[:_SHOWN])) + ", …" * (len(given.lines) > _SHOWN)
        note = f"line{'s' * (len(given.lines) > 1)} {lines}" if lines else ""
        return WhyNode(given.name, self._of_input(given.values), note)


class _KeyWalk(_Walk):
    """Follows one key, showing its value in each shard and input."""

    def __init__(
        self,
        tree: StoredTree,
        remapper: Remapper,
        everything: bool,
        partials: Partials,
        fold: Fold | None,
        key: Any,
    ) -> None:
        super().__init__(tree, remapper, everything, lambda it, _: it == key, fold.form if fold else "")
        self._partials, self._fold, self._key = partials, fold, key

    def _of_shard(self, shard: Shard) -> list[Any]:
        return self._partials.values(shard, self._key)

    def _of_input(self, values: list[Any]) -> Any:
        if not self._fold:
            return values[0] if len(values) == 1 else values
        try:
            return self._fold.apply(self._key, values)
        except Exception as error:
            return Unshown(explain(error, detailed=False).error)


class _RecordWalk(_Walk):
    """Follows the records that match, showing how many each shard and input gave."""

    def __init__(
        self,
        tree: StoredTree,
        remapper: Remapper,
        everything: bool,
        wanted: Wanted,
        matching: Callable[[Shard], Iterator[Any]],
    ) -> None:
        super().__init__(tree, remapper, everything, wanted, "")
        self._matching = matching

    def _of_shard(self, shard: Shard) -> list[Any]:
        return [found] if (found := sum(1 for _ in self._matching(shard))) else []

    def _of_input(self, values: list[Any]) -> Any:
        return len(values)


def _meant(text: str, keys: Iterable[Any]) -> list[Any]:
    """Return the keys that `text` means: as an output shows them, joined by commas, or as Python or JSON."""
    literals = _literals(text)
    found = (key for key in keys if key in literals or (type(key) is not str and text in _spellings(key)))
    return list(dict.fromkeys(found))


def _near(text: str, keys: Iterable[Any]) -> list[str]:
    """Return up to three keys that are spelled nearly like `text`."""
    return difflib.get_close_matches(text, list(dict.fromkeys(map(_spelled, islice(keys, _COMPARED)))), 3)


def _spelled(key: Any, comma: str = ",") -> str:
    return comma.join(_spelled(part, comma) for part in key) if type(key) is tuple else str(key)


def _spellings(key: Any) -> tuple[str, ...]:
    if type(key) is tuple:
        return _spelled(key), _spelled(key, ", "), repr(key)
    return str(key), key.isoformat() if hasattr(key, "isoformat") else repr(key)


def _literals(text: str) -> set[Any]:
    found = {text}
    for parse in ast.literal_eval, json.loads:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.add(_as_key(parse(text)))
    return found


def _as_key(value: Any) -> Any:
    return tuple(map(_as_key, value)) if isinstance(value, list | tuple) else value
