"""How one group is reduced: by one call, by a tree, or by a fold. Every row is in exactly one batch.

A plan is a function of the rows, the window and the server's answers, and keeps no state of its own. Running
it again makes the same requests, and the memo answers those that were paid for: that is all there is to
resuming a fold at the batch where it stopped, or to redoing only the path above a new row.
"""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from mrtree.errors import CallError
from mrtree.llm import tokens, trace
from mrtree.llm.asking import SCRATCHPAD, Asker, before, with_context
from mrtree.llm.batches import Entry, cut
from mrtree.llm.client.refusals import TooLong
from mrtree.llm.digests import digest
from mrtree.llm.steps import Row
from mrtree.llm.templates import Template
from mrtree.text import count

_MERGE = """\
The task below was done separately on consecutive parts of its inputs. Combine the partial results into the \
one result that the task would give on all the inputs at once. Keep what any of them found, join what \
repeats, and add up counts.

<task>
{task}
</task>

{results}"""
_FOLD = """\
The task below is being done a batch of inputs at a time, in order. This is the result for the inputs so far:

{result}

Give the result for those and the following inputs together.

{task}"""
_SCRATCHPAD_TOKENS = 100  # of its instructions and its field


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
        group = _Group(self, key, known or {}, context, self.asker.window)
        result = group.fold(rows) if self.folds else group.tree(rows)
        return Outcome(result.value, result.levels, result.origin, group.calls)


class Call(NamedTuple):
    prompt: str
    answer: Any
    scratchpad: str


class Outcome(NamedTuple):
    answer: Any
    levels: int
    origin: trace.Origin
    calls: list[Call]  # in order, level by level, if the plan keeps them


class _Part(NamedTuple):
    """A row, or a model's answer for a run of rows."""

    value: Any
    name: str
    origin: trace.Origin
    rows: int = 1
    levels: int = 0
    call: Call | None = None


_Render = Callable[[list[_Part]], str]
_Batch = list[Entry[_Part]]


@dataclass
class _Group:
    plan: Plan
    key: Any
    known: Mapping[str, Any]
    context: str | None
    window: int  # in estimated tokens; it shrinks when the server refuses
    calls: list[Call] = field(default_factory=list)
    _task: str | None = None

    # The tree

    def tree(self, rows: Iterable[Row]) -> _Part:
        made = self._level(1, lambda: (self._weighed(self._first, _part(row)) for row in rows))
        level = 1
        while len(made) > 1:
            level += 1
            entries = [self._weighed(self._merge, entry.value)._replace(mark=entry.mark) for entry in made]
            made = self._level(level, partial(iter, entries))
        return made[0].value

    def _level(self, level: int, entries: Callable[[], Iterator[Entry[_Part]]]) -> _Batch:
        batches = self._cut(level, entries(), self.window)
        made: _Batch = []
        if level == 1 and not self.plan.asker.session.knows_window(self.plan.asker.question.model):
            # The first batch goes alone, to find the window. Left to a race, the cuts would differ by run.
            while not made:
                batch = next(batches)
                try:
                    made = [self._reduced(level, batch)]
                except TooLong as error:
                    self.window = self._smaller(level, batch, self.window, error)
                    batches = self._cut(level, entries(), self.window)
                except CallError:
                    self.plan.asker.session.threads.map(partial(self._settle, level, self.window), batches)
                    raise
        settled = self.plan.asker.session.threads.map(partial(self._settle, level, self.window), batches)
        made += chain.from_iterable(settled)
        if self.plan.keeps_calls:
            self.calls += (part.call for part, _, _ in made if part.call and part.levels == level)
        return made

    def _cut(self, level: int, entries: Iterable[Entry[_Part]], window: int) -> Iterator[_Batch]:
        first = next(rest := iter(entries))
        room = self._room(self._render(level), first, window)
        most = self.plan.most_rows if level == 1 else self.plan.most_results
        return cut(chain([first], rest), room, most, least=min(level, 2), salt=level)

    def _settle(self, level: int, window: int, batch: _Batch) -> _Batch:
        """The batch's answer or, if it is too long after all, those of its parts."""
        if level > 1 and len(batch) == 1:
            return batch
        try:
            return [self._reduced(level, batch)]
        except TooLong as error:
            window = self._smaller(level, batch, window, error)
        return [
            entry for part in self._cut(level, batch, window) for entry in self._settle(level, window, part)
        ]

    def _reduced(self, level: int, batch: _Batch) -> Entry[_Part]:
        parts = [entry.value for entry in batch]
        answer = self._ask(f"level {level}", self._render(level)(parts), parts)
        return Entry(answer._replace(levels=level), 0, batch[-1].mark)

    def _render(self, level: int) -> _Render:
        return self._first if level == 1 else self._merge

    def _first(self, parts: list[_Part]) -> str:
        inputs = [part.value for part in parts]
        return with_context(self.plan.prompt, self.context, inputs=inputs, reduce_key=self.key)

    def _merge(self, parts: list[_Part]) -> str:
        if self.plan.merge_prompt:
            outputs = [self._with_key(part.value) for part in parts]
            return with_context(self.plan.merge_prompt, self.context, outputs=outputs, reduce_key=self.key)
        results = (
            f"Partial result, from {count(part.rows, 'input')}:\n{_text(part.value)}" for part in parts
        )
        if self._task is None:
            self._task = self.plan.prompt.instructions(reduce_key=self.key, retrieval_context="").strip()
            self._task += f"\n\nAll its inputs have {_text(dict(self.known))}." if self.known else ""
        return before(_MERGE.format(task=self._task, results="\n\n".join(results)), self.context)

    # The fold

    def fold(self, rows: Iterable[Row]) -> _Part:
        unread = map(_part, rows)
        waiting = deque([next(unread)])
        done: list[trace.Origin] = []
        last: _Part | None = None
        scratchpad, total = "", 0
        while waiting:
            render: _Render = partial(self._next_fold, last.value) if last else self._first
            batch = self._take(render, waiting, unread, tokens.count(scratchpad))
            parts = [entry.value for entry in batch]
            is_alone = not last and not waiting
            try:
                last = self._ask("fold", render(parts), parts, None if is_alone else scratchpad)
            except TooLong as error:
                self.window = self._smaller(1, batch, self.window, error, render)
                waiting.extendleft(reversed(parts))
                continue
            assert last.call
            scratchpad, total = last.call.scratchpad, total + last.rows
            done.append(last.origin)
            if self.plan.keeps_calls:
                self.calls.append(last.call)
        assert last
        if len(done) > 1:
            last = last._replace(origin=self._keep(f"{len(done)} folds", total, last.value, done))
        return last._replace(levels=len(done))

    def _take(self, render: _Render, waiting: deque[_Part], unread: Iterator[_Part], notes: int) -> _Batch:
        """As many rows as fit. One is left `waiting`, if there is one."""
        batch = [self._weighed(render, waiting.popleft())]
        room = self._room(render, batch[0], self.window) - notes - _SCRATCHPAD_TOKENS - batch[0].tokens
        while part := waiting.popleft() if waiting else next(unread, None):
            entry = self._weighed(render, part)
            room -= entry.tokens
            if room < 0 or len(batch) == self.plan.most_rows:
                waiting.appendleft(part)
                break
            batch.append(entry)
        return batch

    def _next_fold(self, result: Any, parts: list[_Part]) -> str:
        if not self.plan.fold_prompt:
            return _FOLD.format(result=_text(result), task=self._first(parts))
        variables = {"inputs": [part.value for part in parts], "output": self._with_key(result)}
        return with_context(self.plan.fold_prompt, self.context, reduce_key=self.key, **variables)

    # Both

    def _ask(self, label: str, prompt: str, parts: list[_Part], notes: str | None = None) -> _Part:
        asker = self.plan.asker
        changes = {"label": f"{asker.question.label}, {label}", **self.plan.adjust(prompt)}
        answer = asker.ask(prompt, self.known, notes, **changes)
        notes = answer.pop(SCRATCHPAD) if notes is not None and isinstance(answer, dict) else ""
        rows = sum(part.rows for part in parts)
        origin = self._keep(label, rows, answer, [part.origin for part in parts])
        call = Call(prompt if self.plan.keeps_calls else "", answer, notes)
        return _Part(answer, parts[0].name, origin, rows, call=call)

    def _keep(self, label: str, rows: int, answer: Any, below: list[trace.Origin]) -> trace.Origin:
        label = f"{self.plan.asker.question.label}, {label}, of {count(rows, 'input')}"
        return trace.keep(self.plan.asker.session.remember, trace.answered(label, answer, below))

    def _with_key(self, answer: Any) -> Any:
        return {**answer, **self.known} if isinstance(answer, dict) else answer

    def _weighed(self, render: _Render, part: _Part) -> Entry[_Part]:
        """With the tokens that it adds to a prompt, which only the template knows."""
        try:
            alone = render([part])
            return Entry(
                part, max(1, tokens.count(render([part, part])) - tokens.count(alone)), digest(alone)
            )
        except CallError as error:
            if "has no element" not in str(error):  # as `inputs[1]` has, in a batch of one
                raise CallError(f"{error}, in {part.name}") from None
            return Entry(part, tokens.count(_text(part.value)), digest(part.value))

    def _room(self, render: _Render, sample: Entry[_Part], window: int) -> int:
        """The tokens that the entries of a batch may have."""
        try:
            fixed = tokens.count(render([sample.value])) - sample.tokens
        except CallError:
            fixed = 0
        # Rounded, so that it is the same whichever row is the sample.
        return (
            self.plan.asker.room_in(window) - self.plan.asker.overhead - _rounded(max(fixed, 16), math.ceil)
        )

    def _smaller(
        self, level: int, batch: _Batch, window: int, error: TooLong, render: _Render | None = None
    ) -> int:
        """A window by which the refused batch is cut smaller. Raises if it cannot be."""
        if level == len(batch) == 1:
            raise CallError(f"{batch[0].value.name} alone is too long, and needs a split operation: {error}")
        if level > 1 and len(batch) == 2:
            raise CallError(f"two partial results are too long to combine; ask for shorter ones: {error}")
        render = render or self._render(level)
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


def _part(row: Row) -> _Part:
    return _Part(row.data, row.name, row.origin)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
