"""The lines of `--dry-run`: the tree, what would run in it, and why."""

from __future__ import annotations

from functools import partial

from mrtree import text
from mrtree.inspection.dry_run import Preview, StagePreview
from mrtree.plan.events import ShardChanged, ShardState, StageStarted
from mrtree.text import count, printable
from mrtree.views import wording
from mrtree.views.frame import tree_lines
from mrtree.views.lines import Line, paragraph
from mrtree.views.outline import CollapsedShards
from mrtree.views.progress import ShardProgress, StageProgress, level_widths

_TREE_ROWS, _EXAMPLES = 12, 5


def dry_run_lines(found: Preview, width: int) -> list[Line]:
    first = found.stages[0]
    inputs = count(found.inputs, "input") + wording.aside({"hidden skipped": found.hidden})
    about = [inputs, text.size(first.size), wording.shape(level_widths(first.root))]
    lines: list[Line] = [[(found.id, "bold"), (" dry run", "cyan"), (f": {', '.join(about)}", "")]]
    lines += [line for notice in found.notices for line in paragraph(notice, "yellow")]
    tree = tree_lines(_as_progress(first), width, _TREE_ROWS, unfold=True, note=partial(_note, first.keyed))
    lines += [[], *tree, []]
    if found.changes:
        lines.append([(f"Changed since the last run: {printable(', '.join(found.changes))}.", "")])
    lines += _first_stage(found)
    lines += [[(_later_stage(number, it), "")] for number, it in enumerate(found.stages[1:], 2)]
    for number, name in enumerate(found.later, len(found.stages) + 1):
        lines.append(
            [
                (
                    f"Stage {number}, {printable(name)}: would run on the items that change.",
                    "",
                )
            ]
        )
    lines.append([(f"Would write {printable(found.output) if found.output else 'to stdout'}.", "")])
    return [*lines, [], *paragraph("\n".join(found.estimate))] if found.estimate else lines


def _first_stage(found: Preview) -> list[Line]:
    stage, lines = found.stages[0], list[Line]()
    if not stage.unfinished:
        lines.append([(f"Nothing to map: all {count(found.inputs, 'input')} are stored.", "green")])
    else:
        mapped = sum(map(len, found.reasons.values()))
        ranges = f" ({sum(map(len, stage.to_map.values())):,} of {stage.total:,} ranges)"
        what = wording.share(mapped, found.inputs, "input") + (ranges if stage.unit == "range" else "")
        lines.append([(f"Would map {what}{_reducing(stage)}.", "bold")])
    groups = [*found.reasons.items(), *([("no longer listed", found.removed)] if found.removed else [])]
    digits = len(f"{max(found.inputs, len(found.removed)):,}")
    for why, names in sorted(groups, key=lambda group: len(group[1])):
        lines.append([(f"  {len(names):>{digits},} ", "cyan"), (printable(why), "")])
        shown = names[:_EXAMPLES] if len(names) <= _EXAMPLES or not why.startswith("unchanged") else []
        more = [f"and {len(names) - len(shown):,} more"] if 0 < len(shown) < len(names) else []
        lines += [[(" " * (digits + 5) + printable(name), "dim")] for name in shown + more]
    return lines


def _reducing(stage: StagePreview) -> str:
    shards = wording.share(len(stage.unfinished), sum(level_widths(stage.root)), "shard")
    return f", and reduce {shards}" if stage.keyed else ""


def _later_stage(number: int, stage: StagePreview) -> str:
    items = wording.share(sum(map(len, stage.to_map.values())), stage.root.items, "item")
    doing = f"would map {items} ({count(stage.total, stage.unit)} in all){_reducing(stage)}"
    return f"Stage {number}, {printable(stage.name)}: {doing if stage.unfinished else 'stored'}."


def _as_progress(stage: StagePreview) -> StageProgress:
    """Return a preview in the form that the tree is drawn from. Stored shards are shown as done.

    If few shards are left, they are marked as running, so that they get rows of their own.
    """
    progress = StageProgress(StageStarted(0, stage.name, stage.root, stage.unit, stage.total, stage.size))
    unfinished = set(stage.unfinished)
    left: ShardState = "mapping" if len(unfinished) <= sum(progress.shards) // 2 + 1 else "waiting"
    for shard in reversed(list(stage.root.walk())):
        done = 1 if shard.children else shard.items - len(stage.to_map.get(shard.path, ()))
        progress.change(ShardChanged(0, shard.path, left if shard.path in unfinished else "done", done))
    return progress


def _note(keyed: bool, row: ShardProgress | CollapsedShards) -> Line:
    items, states = (
        (row.shard.items, {row.state}) if isinstance(row, ShardProgress) else (row.items, {*row.states()})
    )
    if states == {"done"}:
        return [("stored", "dim")]
    steps = [f"map {to_map:,}"] if (to_map := round(items - row.done)) else []
    return [(", ".join(steps + ["reduce"] * keyed) or "join", "cyan")]
