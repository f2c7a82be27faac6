"""Answers `mrtree check`: tests on a sample whether a job's result can depend on its tree, or on the run."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple

from mrtree.blocks.folds import Aggregating, Fields
from mrtree.errors import CallError, MrtreeError, UsageError
from mrtree.inspection.calling import Caller, Pair, calling
from mrtree.inspection.comparing import same
from mrtree.inspection.dry_run import scratch_store
from mrtree.inspection.reloading import Unshown
from mrtree.inspection.shapes import Difference, Shaper
from mrtree.options import Options
from mrtree.plan.events import Failure
from mrtree.plan.stage import JobSpec, Stage
from mrtree.runs import prepare
from mrtree.runs.prepare import Prepared, copy_of_stdin
from mrtree.sources.items import ListedItems
from mrtree.sources.source import Page
from mrtree.text import brief_repr
from mrtree.worker.context import CallContext
from mrtree.worker.errors import explain

_INPUTS, _CALLS, _PAIRS, _SECONDS = 50, 2000, 200_000, 15  # the sample ends at whichever comes first
_KEYS, _VALUES = 100, 48
_IMMUTABLE = (int, float, complex, bool, str, bytes, type(None))


class Unrepeatable(NamedTuple):
    """A finding: two calls with the same argument gave different pairs."""

    place: str
    first: Pair | None
    second: Pair | None


class ChangedLater(NamedTuple):
    """A finding: the mapper changed a value after yielding it."""

    place: str
    key: Any
    given: Any
    now: Any


class SharedAndChanged(NamedTuple):
    """A finding: one object is the value of several pairs, and combining changes it."""

    key: Any
    value: Any


class NotAssociative(NamedTuple):
    """A finding: a key's result depends on how its values are grouped."""

    key: Any
    difference: Difference
    is_combiner: bool


class Raises(NamedTuple):
    """A call or a reduce that raised an exception."""

    place: str
    error: str


Finding = Unrepeatable | ChangedLater | SharedAndChanged | NotAssociative | Raises


@dataclass
class Checked:
    """What was tried and found in one job of a chain."""

    number: int
    reducer: str | None
    calls: int = 0
    keys: int = 0
    trees: int | None = None  # None if it has no combining code of the user's
    failed: list[Raises] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


class _Sampled(NamedTuple):
    place: str
    call: CallContext | None
    arguments: tuple[Any, Any]  # the same twice, since a mapper may change or use up its own


def check(spec: JobSpec, inputs: Sequence[str], options: Options) -> list[Checked]:
    """Check each job of a chain in turn, until one has a finding."""
    loaded = prepare.load_job(spec, options)
    stages = loaded.plan.stages
    if loaded.plan.shape == "raw" or (loaded.plan.uses_model and stages[0].map_version):
        raise UsageError("check is for a Job; a model's answers differ each time. Try: mrtree run --dry-run")
    job = prepare.prepare(loaded, inputs, options)
    checked: list[Checked] = []
    with (
        scratch_store(None) as (database, scratch),
        calling(job, database, scratch, copy_of_stdin(job, scratch)) as caller,
    ):
        sample = _first_calls(caller, list(caller.items(_sample_of(job), database)))
        with prepare.muted():
            for index, stage in enumerate(stages):
                if stage.name == "reduce":
                    continue
                after = next((it for it in stages[index + 1 : index + 2] if it.name == "reduce"), None)
                checker = _Checker(caller, index, stage, after, len(checked) + 1)
                rows = checker.run(sample)
                checked.append(checker.checked)
                if checker.checked.findings or (after and after.costly):
                    break
                sample = (_Sampled(f"key {brief_repr(it[0])}", None, (it, deepcopy(it))) for it in rows)
    return checked


def _sample_of(job: Prepared) -> Prepared:
    """Return the job with some of its inputs, from all through them. With --limit, those are the sample."""
    if job.options.limit or not job.listing:
        return job
    listed = [(name, page.root) for page in job.listing.pages() for name in page.names]
    chosen = listed[:: -(-len(listed) // _INPUTS) or 1]
    return replace(job, listing=None, pages=[Page([name], root, None, {}) for name, root in chosen])


def _first_calls(caller: Caller, leaves: list[ListedItems]) -> Iterator[_Sampled | Raises]:
    every = [(items, item) for items in leaves for item in range(items.count)]
    for items, item in every:
        try:
            both = zip(caller.arguments(0, items, item), caller.arguments(0, items, item), strict=True)
            for (call, one), (_, other) in islice(both, max(_CALLS // len(every), 1)):
                input, line, _ = items.place(call.position(), caller.blocks)
                yield _Sampled(Failure("", input, line, "").place, call, (one, other))
        except (CallError, OSError) as error:
            yield Raises(items.input(item), explain(error, detailed=False).error)


class _Checker:
    """Checks one stage, with the reducer stage that follows it, if any."""

    def __init__(self, caller: Caller, index: int, stage: Stage, after: Stage | None, number: int) -> None:
        self._caller, self._index, self._stage = caller, index, stage
        self._after = after if after and not after.costly else None
        self.checked = Checked(number, repr(stage.reducer) if stage.reducer else None)
        # For each mutable value: where it came from, its key, itself, and its pickle when it was yielded.
        self._yielded: list[tuple[str, Any, Any, bytes]] = []

    def run(self, sample: Iterator[_Sampled | Raises]) -> Iterator[Pair]:
        """Check the sample, and return the stage's rows for the next stage."""
        pairs, groups, fold = self._map(sample), defaultdict(list), self._stage.fold
        self._find_changed_values()
        if not fold or self.checked.findings:
            return iter(pairs)
        for key, value in pairs:
            groups[key].append(value)
        self.checked.keys = len(groups)
        if fold.runs_user_code:
            self._try_trees(groups)
        return self._rows(groups)

    def _map(self, sample: Iterator[_Sampled | Raises]) -> list[Pair]:
        checked, pairs, deadline = self.checked, list[Pair](), monotonic() + _SECONDS
        for it in islice(sample, _CALLS):
            outcome = it if isinstance(it, Raises) else self._call_twice(it)
            if isinstance(outcome, Raises):
                checked.failed.append(outcome)
            else:
                checked.calls += 1
                pairs += outcome
            if checked.findings or len(pairs) > _PAIRS or (checked.calls > 2 and monotonic() > deadline):
                break
        if checked.failed and not checked.calls:
            checked.findings.append(checked.failed.pop(0))
        return pairs

    def _call_twice(self, it: _Sampled) -> list[Pair] | Raises:
        seen: set[int] = set()

        def see(pair: Any) -> None:
            with suppress(Exception):  # the call's own check will say what is wrong with it
                if type(pair[1]) not in _IMMUTABLE:
                    self._yielded.append((it.place, pair[0], pair[1], pickle.dumps(pair[1])))
                    seen.add(id(pair[1]))

        try:
            first = self._caller.pairs(self._index, it.call, it.arguments[0], see)
            for pair in first:
                if id(pair[1]) not in seen:
                    see(pair)
            as_given = deepcopy(first)
            second = self._caller.pairs(self._index, it.call, it.arguments[1])
        except MrtreeError:
            raise
        except (Exception, SystemExit) as error:
            return Raises(it.place, explain(error, detailed=False).error)
        for one, other in zip(chain(as_given, [None]), chain(second, [None]), strict=False):
            if not same(one, other):
                self.checked.findings.append(Unrepeatable(it.place, one, other))
                break
        return first

    def _find_changed_values(self) -> None:
        for place, key, value, given in self._yielded:
            if pickle.dumps(value) != given and not same(pickle.loads(given), value):
                # This explains a second call that differs, too.
                self.checked.findings = [ChangedLater(place, key, pickle.loads(given), value)]
                return

    def _try_trees(self, groups: dict[Any, list[Any]]) -> None:
        checked, fold = self.checked, self._stage.fold
        assert fold
        cases = sorted(groups.items(), key=lambda group: -len(group[1]))[:_KEYS]
        if cases and len(cases[0][1]) < 4:  # too few to make a tree of, so one key borrows the others' values
            cases.append((cases[0][0], [value for _, values in cases for value in values]))
        owners: defaultdict[int, int] = defaultdict(int)
        for value in chain.from_iterable(groups.values()):
            owners[id(value)] += type(value) not in _IMMUTABLE
        checked.trees = 0
        for key, every in cases:
            shaper, values = Shaper(fold, key, self._finish), every[:: -(-len(every) // _VALUES)]
            if isinstance(flat := shaper.result(values, range(len(values))), Unshown):
                if every is groups[key]:
                    checked.findings.append(Raises(f"key {brief_repr(key)}", flat.why))
            elif difference := shaper.smallest_difference(values):
                checked.findings.append(
                    NotAssociative(key, difference, not isinstance(fold, Aggregating | Fields))
                )
            elif (shared := [it for it in values if owners[id(it)] > 1]) and shaper.changes_in_place(values):
                checked.findings.append(SharedAndChanged(key, shared[0]))
            checked.trees += shaper.tried
            if checked.findings:
                return

    def _finish(self, key: Any, value: Any) -> Any:
        if not self._after:
            return value
        rows = [row for _, row in self._caller.pairs(self._index + 1, None, (key, value))]
        return rows[0] if len(rows) == 1 else rows

    def _rows(self, groups: dict[Any, list[Any]]) -> Iterator[Pair]:
        assert self._stage.fold
        for key, values in groups.items():
            with suppress(Exception):  # a run would name this key; a later stage is checked on the others
                value = self._stage.fold.apply(key, values)
                yield from (
                    self._caller.pairs(self._index + 1, None, (key, value)) if self._after else [(key, value)]
                )
