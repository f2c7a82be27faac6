"""The lines of `mrtree check`: what was tried and, for each finding, the counterexample and the fix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from mrtree.inspection import check
from mrtree.inspection.comparing import same
from mrtree.inspection.ranking import is_number
from mrtree.inspection.shapes import Difference, Tree
from mrtree.text import count, printable
from mrtree.views.lines import Line, paragraph
from mrtree.views.values import shown


def check_lines(stages: Sequence[check.Checked]) -> Iterator[Line]:
    for stage in stages:
        if len(stages) > 1:
            yield [(f"Job {stage.number} of the chain", "bold")]
        for finding in stage.findings:
            what, *details, fix = _described(finding)
            yield [("✗ ", "red"), (printable(what), "bold")]
            yield from paragraph("\n".join(map(printable, details)), "", "    ")
            yield from paragraph(f"Fix: {fix}", "", "  ")
        for line in () if stage.findings else _passed(stage):
            yield [("✓ ", "green"), (line, "")]
        if stage.failed:
            place, error = stage.failed[0]
            failed = f"{count(len(stage.failed), 'call')} failed, and could not be checked. {place}: {error}"
            yield [("! ", "yellow"), (printable(failed), "")]


def _passed(stage: check.Checked) -> Iterator[str]:
    yield f"The mapper gave the same pairs twice, and left them alone, in {count(stage.calls, 'call')}."
    if stage.trees:
        yield f"{count(stage.trees, 'tree')} agree with a flat reduce, for {count(stage.keys, 'key')}."
    elif stage.trees == 0:
        yield "The sample has too few values to make a tree of, so the combining was not checked."
    else:
        yield "None of the job's own code combines values, so the tree cannot change the answer."


def _described(finding: check.Finding) -> list[str]:
    """Return a finding as its headline, its details and its fix."""
    match finding:
        case check.Unrepeatable(place, first, second):
            return [
                f"The mapper is not deterministic. Called twice with {place}, it gave",
                *(shown(it) if it else "nothing more" for it in (first, second)),
                "keep the clock, unseeded random numbers and state between calls out of it.",
            ]
        case check.ChangedLater(place, key, given, now):
            return [
                f"The mapper reuses a value, and changes it in place after yielding it, at {place}",
                f"key {shown(key)} was given {shown(given)}",
                f"which then became {shown(now)}",
                "yield a new object each time, or a copy.",
            ]
        case check.SharedAndChanged(key, value):
            return [
                "One object is the value of several pairs, and the combining changes its values in place",
                f"key {shown(key)} has the shared {shown(value)}",
                "return a new object from the combiner, or yield a copy for each pair.",
            ]
        case check.NotAssociative(key, difference, is_combiner):
            who = "The combiner" if is_combiner else "The Reducer's combine"
            values = difference.values
            return [
                f"{who} is not associative: the result for key {shown(key)} depends on the tree",
                f"flat     {_drawn(range(len(values)), values)} gives {shown(difference.flat)}",
                f"a tree   {_drawn(difference.tree, values)} gives {shown(difference.grouped)}",
                _fix(difference, is_combiner),
            ]
    return [f"{finding.place} fails", finding.error, "run it with --engine inline, to stop at the error."]


def _drawn(tree: Tree, values: Sequence[Any]) -> str:
    parts = (repr(values[it]) if isinstance(it, int) else _drawn(it, values) for it in tree)
    return f"[{', '.join(part if len(part) < 400 else part[:400] + '…' for part in parts)}]"


def _fix(difference: Difference, is_combiner: bool) -> str:
    values, flat = difference.values, difference.flat
    if all(map(is_number, values)) and is_number(flat) and len(values) > 2:
        if flat == sorted(values)[len(values) // 2] and flat * len(values) != sum(values):
            return "a median of medians is no median. Use reducer=reducers.median, and no combiner."
        if same(flat * len(values), sum(values)):
            return "a mean of means is no mean. Use reducer=reducers.mean, or combine (sum, count) pairs."
    if type(flat) is int and flat == len(values):
        return "this counts partial results, not values. Use reducer=reducers.count, or yield 1 and add."
    if is_combiner:
        return (
            "a combiner gets its own results back, so it must return a value of the kind that it takes.\n"
            "Or pass the function as reducer=, which sees all of a key's values, once."
        )
    return "make combine(combine(a, b), c) equal combine(a, combine(b, c)), and leave the rest to present."
