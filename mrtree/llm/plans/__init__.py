"""How one group is reduced: by one call, by a tree, or by a fold. Every row is in exactly one batch.

A plan is a function of the rows, the window and the server's answers, and keeps no state of its own. Running
it again makes the same requests, and the memo answers those that were paid for: that is all there is to
resuming a fold at the batch where it stopped, or to redoing only the path above a new row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mrtree.llm import trace
from mrtree.llm.asking import Asker
from mrtree.llm.plans.fold import Fold
from mrtree.llm.plans.group import Call
from mrtree.llm.plans.tree import Tree
from mrtree.llm.steps import Row
from mrtree.llm.templates import Template


@dataclass(frozen=True)
class Plan:
    asker: Asker
    prompt: Template
    folds: bool = False
    fold_prompt: Template | None = None
    merge_prompt: Template | None = None
    most_rows: int | None = None  # in a batch
    most_results: int | None = None
    keeps_calls: bool = False
    # Changes to the question for one call, from its prompt.
    adjust: Callable[[str], Mapping[str, Any]] = lambda prompt: {}

    def reduce(
        self,
        rows: Iterable[Row],
        key: Any,
        known: Mapping[str, Any] | None = None,
        context: str | None = None,
    ) -> Outcome:
        """`rows` are read more than once, and there is at least one. `known` are the key's fields."""
        group: Fold | Tree = (Fold if self.folds else Tree)(
            self, key, known or {}, context, self.asker.window
        )
        result = group.reduce(rows)
        return Outcome(result.value, result.levels, result.origin, group.calls)


class Outcome(NamedTuple):
    answer: Any
    levels: int
    origin: trace.Origin
    calls: list[Call]  # in order, level by level, if the plan keeps them
