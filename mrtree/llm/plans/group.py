"""What a tree and a fold share: weighing rows against the window, and asking for one batch."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from mrtree.errors import CallError
from mrtree.llm import tokens, trace
from mrtree.llm.asking import SCRATCHPAD, with_context
from mrtree.llm.batches import Entry
from mrtree.llm.client.refusals import TooLong
from mrtree.llm.digests import digest
from mrtree.llm.steps import Row
from mrtree.text import count

if TYPE_CHECKING:
    from mrtree.llm.plans import Plan


class Call(NamedTuple):
    prompt: str
    answer: Any
    scratchpad: str


class Part(NamedTuple):
    """A row, or a model's answer for a run of rows."""

    value: Any
    name: str
    origin: trace.Origin
    rows: int = 1
    levels: int = 0
    call: Call | None = None


Render = Callable[[list[Part]], str]
Batch = list[Entry[Part]]


@dataclass
class Group:
    plan: Plan
    key: Any
    known: Mapping[str, Any]
    context: str | None
    window: int  # in estimated tokens; it shrinks when the server refuses
    calls: list[Call] = field(default_factory=list)

    def _first(self, parts: list[Part]) -> str:
        inputs = [part.value for part in parts]
        return with_context(self.plan.prompt, self.context, inputs=inputs, reduce_key=self.key)

    def _ask(self, label: str, prompt: str, parts: list[Part], notes: str | None = None) -> Part:
        asker = self.plan.asker
        changes = {"label": f"{asker.question.label}, {label}", **self.plan.adjust(prompt)}
        answer = asker.ask(prompt, self.known, notes, **changes)
        notes = answer.pop(SCRATCHPAD) if notes is not None and isinstance(answer, dict) else ""
        rows = sum(part.rows for part in parts)
        origin = self._keep(label, rows, answer, [part.origin for part in parts])
        call = Call(prompt if self.plan.keeps_calls else "", answer, notes)
        return Part(answer, parts[0].name, origin, rows, call=call)

    def _keep(self, label: str, rows: int, answer: Any, below: list[trace.Origin]) -> trace.Origin:
        label = f"{self.plan.asker.question.label}, {label}, of {count(rows, 'input')}"
        return trace.keep(self.plan.asker.session.remember, trace.answered(label, answer, below))

    def _with_key(self, answer: Any) -> Any:
        return {**answer, **self.known} if isinstance(answer, dict) else answer

    def _weighed(self, render: Render, part: Part) -> Entry[Part]:
        """With the tokens that it adds to a prompt, which only the template knows."""
        try:
            alone = render([part])
            return Entry(
                part, max(1, tokens.count(render([part, part])) - tokens.count(alone)), digest(alone)
            )
        except CallError as error:
            if "has no element" not in str(error):  # as `inputs[1]` has, in a batch of one
                raise CallError(f"{error}, in {part.name}") from None
            return Entry(part, tokens.count(as_text(part.value)), digest(part.value))

    def _room(self, render: Render, sample: Entry[Part], window: int) -> int:
        """The tokens that the entries of a batch may have."""
        try:
            fixed = tokens.count(render([sample.value])) - sample.tokens
        except CallError:
            fixed = 0
        # Rounded, so that it is the same whichever row is the sample.
        return (
            self.plan.asker.room_in(window) - self.plan.asker.overhead - _rounded(max(fixed, 16), math.ceil)
        )

    def _smaller(self, level: int, batch: Batch, window: int, error: TooLong, render: Render) -> int:
        """A window by which the refused batch is cut smaller. Raises if it cannot be."""
        if level == len(batch) == 1:
            raise CallError(f"{batch[0].value.name} alone is too long, and needs a split operation: {error}")
        if level > 1 and len(batch) == 2:
            raise CallError(f"two partial results are too long to combine; ask for shorter ones: {error}")
        size = tokens.count(render([entry.value for entry in batch])) + self.plan.asker.overhead
        told = corrected(error, size)
        if (
            told
            and told < window
            and self._room(render, batch[0], told) < sum(entry.tokens for entry in batch)
        ):
            return told
        return _rounded(0.7 * min(size, window), math.floor)


def corrected(error: TooLong, size: int) -> int | None:
    """The window in estimated tokens, if the server told its own in refusing `size` of them."""
    if error.limit and error.sent and error.sent > size:
        return _rounded(error.limit * size / error.sent, math.floor)
    return error.limit


def _rounded(number: float, to_whole: Callable[[float], int]) -> int:
    """To one of four steps in each doubling, so that a small change in the data seldom changes it."""
    return int(2 ** (to_whole(4 * math.log2(max(number, 1))) / 4))


def part_of(row: Row) -> Part:
    return Part(row.data, row.name, row.origin)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
