"""The lines of `mrtree show`: one shard's range, children, partial result, failures and printed output."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from mrtree import text
from mrtree.inspection.failures import grouped
from mrtree.inspection.partials import Partials
from mrtree.inspection.reloading import Reloaded
from mrtree.inspection.stored import MissingClass, StoredTree, find_shard, run_of, trees
from mrtree.plan.tree import Shard
from mrtree.store.jobs import StoredJob
from mrtree.views.frame import SHARD_STYLES, failure_lines
from mrtree.views.lines import Line, crop, paragraph, table
from mrtree.views.values import shown, shown_key

_ROWS, _TRACEBACKS = 10, 10


def shard_lines(job: StoredJob, name: str, width: int) -> Iterator[Line]:
    tree, shard = find_shard(job, trees(job), name)
    sections = (
        _head(job, tree, shard),
        [crop(line, width) for line in _children(tree, shard)],
        list(_partial(job, tree, shard, width)),
        list(_failures(job, tree, shard, width)),
        _prints(job, tree, shard),
    )
    for number, section in enumerate(filter(None, sections)):
        yield from [[]] * bool(number) + section


def _seconds(tree: StoredTree, shard: Shard) -> float:
    return sum(tree.records[it.path].seconds for it in shard.walk())


def _range(tree: StoredTree, shard: Shard) -> str:
    record = tree.records[shard.path]
    return text.span(record.first, record.last)


def _time(tree: StoredTree, shard: Shard) -> str:
    leaves = [tree.records[it.path] for it in shard.leaves()]
    reused = shard.items and all(it.reused >= it.stop - it.start for it in leaves)
    return "reused" if reused else text.duration(_seconds(tree, shard))


def _head(job: StoredJob, tree: StoredTree, shard: Shard) -> list[Line]:
    record, below = tree.records[shard.path], text.count(len(shard.children), "shard")
    facts = [f"level {shard.level}, over {below}" if shard.children else "a leaf", _time(tree, shard)]
    if shard.children and record.seconds:
        facts[-1] += f" of work, {text.duration(record.seconds)} of it here"
    items = (
        f"items {shard.start + 1:,} to {shard.stop:,} of {tree.root.items:,}: " if shard.items else "no items"
    )
    return [
        [
            (f"{job.record.id} {tree.name(shard)}", "bold"),
            (f" {record.state}", SHARD_STYLES[record.state]),
            (f": {', '.join(facts)}", ""),
        ],
        [(items, "dim"), (_range(tree, shard), "")],
    ]


def _children(tree: StoredTree, shard: Shard) -> list[Line]:
    rows: list[list[Line]] = [
        [
            [(f"  {tree.name(it)}", "")],
            [(state := tree.records[it.path].state, SHARD_STYLES[state])],
            [(text.count(it.items, "item"), "")],
            [(_time(tree, it), "")],
            [(_range(tree, it), "dim")],
        ]
        for it in shard.children
    ]
    return [[("Children", "bold")], *table(rows, right=(2, 3))] if rows else []


def _partial(job: StoredJob, tree: StoredTree, shard: Shard, width: int) -> Iterator[Line]:
    if (run := run_of(job, tree, shard)) is None:
        yield [("No partial yet.", "dim")]
        return
    if not run and job.record.options.get("map_output"):
        yield [("Its rows are in the --map-output files, and not in the store.", "dim")]
        return
    code = Reloaded(job)
    partials, count = Partials(job, tree, code), sum(ref.rows for ref in run)
    noun = "record" if tree.stage.records else "stored row"
    size = f"{text.count(count, noun)}, {text.size(sum(ref.size for ref in run))}"
    yield [("Partial", "bold"), (f": {size}" + f"; the first {_ROWS}" * (count > _ROWS), "")]
    if partials.holds_states(shard) and isinstance(why := code.job(tree.index, "reduce"), str):
        yield [(f"These are the reducer's states as they are stored, since {text.printable(why)}.", "dim")]
    try:
        rows = list(islice(partials.rows(shard), _ROWS))
    except MissingClass as error:
        yield from paragraph(str(error), "yellow")
        return
    cells: list[list[Line]] = [
        [[("" if tree.stage.records else f"  {shown_key(key)}", "cyan")], [(shown(it, width), "")]]
        for key, it in rows
    ]
    yield from (crop(line, width) for line in table(cells))


def _failures(job: StoredJob, tree: StoredTree, shard: Shard, width: int) -> Iterator[Line]:
    names = {tree.name(it) for it in shard.walk()}
    found = grouped(it for it in job.iter_failures() if it.shard in names)
    if not found.total:
        return
    yield [(text.count(found.total, "failure"), "bold")]
    yield from failure_lines(found.first, width)
    if more := found.total - len(found.first):
        yield [(f"  and {more:,} more: {job.command('status', '--json')}", "dim")]
    traced = [kind for kind in found.kinds if kind.example.traceback]
    for kind in traced[:_TRACEBACKS]:
        others = f" and {kind.count - 1:,} more like it" * (kind.count > 1)
        yield []
        yield [(text.printable(kind.example.place), "bold"), (others, "dim")]
        yield from paragraph(kind.example.traceback, "", "  ")


def _prints(job: StoredJob, tree: StoredTree, shard: Shard) -> list[Line]:
    own = job.log(tree.records[shard.path]).rstrip("\n")
    lines: list[Line] = [[("Printed", "bold")], *paragraph(own, "", "  ")] if own else []
    below = (it for it in islice(shard.walk(), 1, None) if job.log(tree.records[it.path]))
    if names := [tree.name(it) for it in islice(below, _ROWS + 1)]:
        lines.append(
            [("Shards with prints: " + ", ".join(names[:_ROWS]) + ", …" * (len(names) > _ROWS), "dim")]
        )
    return lines
