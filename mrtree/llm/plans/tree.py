"""A group as a tree: batches of rows side by side, then batches of their results, until one is left."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain

from mrtree.errors import CallError
from mrtree.llm.asking import before, with_context
from mrtree.llm.batches import Entry, cut
from mrtree.llm.client.refusals import TooLong
from mrtree.llm.plans.group import Batch, Group, Part, Render, as_text, part_of
from mrtree.llm.steps import Row
from mrtree.text import count

_MERGE = """\
The task below was done separately on consecutive parts of its inputs. Combine the partial results into the \
one result that the task would give on all the inputs at once. Keep what any of them found, join what \
repeats, and add up counts.

<task>
{task}
</task>

{results}"""


class Tree(Group):
    _task: str | None = None  # the prompt's own words

    def reduce(self, rows: Iterable[Row]) -> Part:
        made = self._level(1, lambda: (self._weighed(self._first, part_of(row)) for row in rows))
        level = 1
        while len(made) > 1:
            level += 1
            entries = [self._weighed(self._merge, entry.value)._replace(mark=entry.mark) for entry in made]
            made = self._level(level, partial(iter, entries))
        return made[0].value

    def _level(self, level: int, entries: Callable[[], Iterator[Entry[Part]]]) -> Batch:
        batches = self._cut(level, entries(), self.window)
        made: Batch = []
        if level == 1 and not self.plan.asker.session.knows_window(self.plan.asker.question.model):
            # The first batch goes alone, to find the window. Left to a race, the cuts would differ by run.
            while not made:
                batch = next(batches)
                try:
                    made = [self._reduced(level, batch)]
                except TooLong as error:
                    self.window = self._smaller(level, batch, self.window, error, self._first)
                    batches = self._cut(level, entries(), self.window)
                except CallError:
                    self.plan.asker.session.threads.map(partial(self._settle, level, self.window), batches)
                    raise
        settled = self.plan.asker.session.threads.map(partial(self._settle, level, self.window), batches)
        made += chain.from_iterable(settled)
        if self.plan.keeps_calls:
            self.calls += (part.call for part, _, _ in made if part.call and part.levels == level)
        return made

    def _cut(self, level: int, entries: Iterable[Entry[Part]], window: int) -> Iterator[Batch]:
        first = next(rest := iter(entries))
        room = self._room(self._render(level), first, window)
        most = self.plan.most_rows if level == 1 else self.plan.most_results
        return cut(chain([first], rest), room, most, least=min(level, 2), salt=level)

    def _settle(self, level: int, window: int, batch: Batch) -> Batch:
        """The batch's answer or, if it is too long after all, those of its parts."""
        if level > 1 and len(batch) == 1:
            return batch
        try:
            return [self._reduced(level, batch)]
        except TooLong as error:
            window = self._smaller(level, batch, window, error, self._render(level))
        return [
            entry for part in self._cut(level, batch, window) for entry in self._settle(level, window, part)
        ]

    def _reduced(self, level: int, batch: Batch) -> Entry[Part]:
        parts = [entry.value for entry in batch]
        answer = self._ask(f"level {level}", self._render(level)(parts), parts)
        return Entry(answer._replace(levels=level), 0, batch[-1].mark)

    def _render(self, level: int) -> Render:
        return self._first if level == 1 else self._merge

    def _merge(self, parts: list[Part]) -> str:
        if self.plan.merge_prompt:
            outputs = [self._with_key(part.value) for part in parts]
            return with_context(self.plan.merge_prompt, self.context, outputs=outputs, reduce_key=self.key)
        results = (
            f"Partial result, from {count(part.rows, 'input')}:\n{as_text(part.value)}" for part in parts
        )
        if self._task is None:
            self._task = self.plan.prompt.instructions(reduce_key=self.key, retrieval_context="").strip()
            self._task += f"\n\nAll its inputs have {as_text(dict(self.known))}." if self.known else ""
        return before(_MERGE.format(task=self._task, results="\n\n".join(results)), self.context)
