"""A group as a fold: each batch is read with the result so far, and a scratchpad."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from mrtree.llm import tokens, trace
from mrtree.llm.asking import with_context
from mrtree.llm.client.refusals import TooLong
from mrtree.llm.plans.group import Batch, Group, Part, Render, as_text, part_of
from mrtree.llm.steps import Row

_FOLD = """\
The task below is being done a batch of inputs at a time, in order. This is the result for the inputs so far:

{result}

Give the result for those and the following inputs together.

{task}"""
_SCRATCHPAD_TOKENS = 100  # of its instructions and its field


class Fold(Group):
    def reduce(self, rows: Iterable[Row]) -> Part:
        unread = map(part_of, rows)
        waiting = deque([next(unread)])
        done: list[trace.Origin] = []
        last: Part | None = None
        scratchpad, total = "", 0
        while waiting:
            render: Render = partial(self._next_fold, last.value) if last else self._first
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

    def _take(self, render: Render, waiting: deque[Part], unread: Iterator[Part], notes: int) -> Batch:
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

    def _next_fold(self, result: Any, parts: list[Part]) -> str:
        if not self.plan.fold_prompt:
            return _FOLD.format(result=as_text(result), task=self._first(parts))
        variables = {"inputs": [part.value for part in parts], "output": self._with_key(result)}
        return with_context(self.plan.fold_prompt, self.context, reduce_key=self.key, **variables)
