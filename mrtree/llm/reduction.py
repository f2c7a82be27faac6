"""Has a model read more than fits in one call: a group of rows by a tree or a fold, and a long text in parts.

Every row is in exactly one batch. The requests follow from the rows, the window and the answers alone, so
running a reduce again makes the same requests, and the store answers those that were paid for. That is how a
fold resumes at the batch where it stopped, and how a new row redoes only the path above it.
"""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from mrtree.errors import CallError
from mrtree.llm import tokens, trace
from mrtree.llm.client.errors import Refused, TooLong
from mrtree.llm.hashing import content_hash
from mrtree.llm.prompts import SCRATCHPAD, Prompter, prepend_context, with_context
from mrtree.llm.steps import Row
from mrtree.llm.templates import Template
from mrtree.llm.tokens import BatchEntry, cut_batches
from mrtree.text import count


@dataclass(frozen=True)
class ReducePlan:
    """The prompts and limits by which each group of one operation is reduced."""

    prompter: Prompter
    prompt: Template
    folds: bool = False
    fold_prompt: Template | None = None
    merge_prompt: Template | None = None
    most_rows: int | None = None  # in a batch
    most_results: int | None = None
    keeps_calls: bool = False
    # Changes to the question for one call, from its prompt.
    adjust: Callable[[str], Mapping[str, Any]] = lambda prompt: {}
    leaves_out_refused: bool = False  # a tree goes on without a row that the model refuses

    def reduce(
        self,
        rows: Iterable[Row],
        key: Any,
        known: Mapping[str, Any] | None = None,
        context: str | None = None,
    ) -> ReduceResult:
        """Reduce one group. `rows`, never empty, is iterated repeatedly. `known` are the key's fields."""
        group: SequentialReduce | TreeReduce = (SequentialReduce if self.folds else TreeReduce)(
            self, key, known or {}, context, self.prompter.window
        )
        result = group.reduce(rows)
        return ReduceResult(
            result.value, result.levels, result.origin, group.calls, dict(sorted(group.refused.items()))
        )


class ReduceResult(NamedTuple):
    """The answer for a group, and how it was reached."""

    answer: Any
    levels: int
    origin: trace.Origin
    calls: list[ModelCall]  # in order, level by level, if the plan keeps them
    refused: Mapping[str, str]  # the name of each row that was left out, and the refusal


class ModelCall(NamedTuple):
    """One call of a reduce, kept for `persist_intermediates` and `enable_observability`."""

    prompt: str
    answer: Any
    scratchpad: str


class ReduceInput(NamedTuple):
    """A row, or a model's answer for consecutive rows."""

    value: Any
    name: str
    origin: trace.Origin
    span: range  # the numbers of its rows in the group
    rows: int = 1
    levels: int = 0
    call: ModelCall | None = None


_Render = Callable[[list[ReduceInput]], str]
_Batch = list[BatchEntry[ReduceInput]]


@dataclass
class _GroupReduce:
    """What a tree and a fold share: measuring rows against the window, and asking about one batch."""

    plan: ReducePlan
    key: Any
    known: Mapping[str, Any]
    context: str | None
    window: int  # in estimated tokens; it shrinks when the server refuses
    calls: list[ModelCall] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)

    def _first_prompt(self, parts: list[ReduceInput]) -> str:
        inputs = [part.value for part in parts]
        return with_context(self.plan.prompt, self.context, inputs=inputs, reduce_key=self.key)

    def _ask(
        self, label: str, prompt: str, parts: list[ReduceInput], notes: str | None = None
    ) -> ReduceInput:
        """Ask about one batch, and return the answer as an input for the next level."""
        prompter = self.plan.prompter
        changes = {"label": f"{prompter.question.label}, {label}", **self.plan.adjust(prompt)}
        answer = prompter.ask(prompt, self.known, notes, **changes)
        notes = answer.pop(SCRATCHPAD) if notes is not None and isinstance(answer, dict) else ""
        rows = sum(part.rows for part in parts)
        origin = self._keep(label, rows, answer, [part.origin for part in parts])
        call = ModelCall(prompt if self.plan.keeps_calls else "", answer, notes)
        return ReduceInput(
            answer, parts[0].name, origin, range(parts[0].span.start, parts[-1].span.stop), rows, call=call
        )

    def _keep(self, label: str, rows: int, answer: Any, below: list[trace.Origin]) -> trace.Origin:
        label = f"{self.plan.prompter.question.label}, {label}, of {count(rows, 'input')}"
        return trace.store(self.plan.prompter.client.keep, trace.answered(label, answer, below))

    def _with_key(self, answer: Any) -> Any:
        return {**answer, **self.known} if isinstance(answer, dict) else answer

    def _measure(self, render: _Render, part: ReduceInput) -> BatchEntry[ReduceInput]:
        """Return an input with the tokens that it adds to a prompt, which only the template knows."""
        try:
            alone = render([part])
            return BatchEntry(
                part, max(1, tokens.count(render([part, part])) - tokens.count(alone)), content_hash(alone)
            )
        except CallError as error:
            if "has no element" not in str(error):  # as `inputs[1]` has, in a batch of one
                raise CallError(f"{error}, in {part.name}") from None
            return BatchEntry(part, tokens.count(_as_text(part.value)), content_hash(part.value))

    def _room(self, render: _Render, sample: BatchEntry[ReduceInput], window: int) -> int:
        """Return how many tokens the entries of a batch may have."""
        try:
            fixed = tokens.count(render([sample.value])) - sample.tokens
        except CallError:
            fixed = 0
        # Rounded, so that it is the same whichever row is the sample.
        return (
            self.plan.prompter.room_in(window)
            - self.plan.prompter.overhead
            - _rounded(max(fixed, 16), math.ceil)
        )

    def _smaller_window(self, level: int, batch: _Batch, window: int, error: TooLong, render: _Render) -> int:
        """Return a window by which a batch that was too long is cut smaller. Raises if it cannot be."""
        if level == len(batch) == 1:
            raise CallError(f"{batch[0].value.name} alone is too long, and needs a split operation: {error}")
        if level > 1 and len(batch) == 2:
            raise CallError(f"two partial results are too long to combine; ask for shorter ones: {error}")
        size = tokens.count(render([entry.value for entry in batch])) + self.plan.prompter.overhead
        stated = _corrected_window(error, size)
        if (
            stated
            and stated < window
            and self._room(render, batch[0], stated) < sum(entry.tokens for entry in batch)
        ):
            return stated
        return _rounded(0.7 * min(size, window), math.floor)


def _corrected_window(error: TooLong, size: int) -> int | None:
    """Return the window in estimated tokens, if the server gave its own in refusing `size` of them."""
    if error.limit and error.sent and error.sent > size:
        return _rounded(error.limit * size / error.sent, math.floor)
    return error.limit


def _rounded(number: float, to_whole: Callable[[float], int]) -> int:
    """Round to one of four steps in each doubling, so that a small change in the data seldom changes it."""
    return int(2 ** (to_whole(4 * math.log2(max(number, 1))) / 4))


def _inputs_of(rows: Iterable[Row]) -> Iterator[ReduceInput]:
    return (ReduceInput(row.data, row.name, row.origin, range(at, at + 1)) for at, row in enumerate(rows))


def _halves(batch: _Batch) -> list[_Batch]:
    return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


_MERGE = """\
The task below was done separately on consecutive parts of its inputs. Combine the partial results into the \
one result that the task would give on all the inputs at once. Keep what any of them found, join what \
repeats, and add up counts.

<task>
{task}
</task>

{results}"""


class TreeReduce(_GroupReduce):
    """Reduces batches of rows side by side, then batches of their results, until one is left."""

    _task: str | None = None  # the prompt's own words
    _rows: Iterable[Row] = ()

    def reduce(self, rows: Iterable[Row]) -> ReduceInput:
        self._rows = rows
        made = self._level(1, self._row_entries)
        level = 1
        while len(made) > 1:
            level += 1
            entries = [
                self._measure(self._merge_prompt, entry.value)._replace(fingerprint=entry.fingerprint)
                for entry in made
            ]
            made = self._level(level, partial(iter, entries))
        if not made:
            raise Refused(f"every input was refused: {self.refused[min(self.refused)]}")
        return made[0].value

    def _row_entries(self, start: int = 0, stop: int | None = None) -> Iterator[BatchEntry[ReduceInput]]:
        return (self._measure(self._first_prompt, it) for it in islice(_inputs_of(self._rows), start, stop))

    def _level(self, level: int, entries: Callable[[], Iterator[BatchEntry[ReduceInput]]]) -> _Batch:
        """Return the results of one level of the tree."""
        batches = self._cut(level, entries(), self.window)
        made: _Batch = []
        if level == 1 and not self.plan.prompter.client.known_window(self.plan.prompter.question.model):
            # The first batch goes alone, to find the window. Left to a race, the cuts would differ by run.
            while not made:
                batch = next(batches)
                try:
                    made = [self._reduce_batch(level, batch)]
                except TooLong as error:
                    self.window = self._smaller_window(level, batch, self.window, error, self._first_prompt)
                    batches = self._cut(level, entries(), self.window)
                except Refused as error:
                    batches = chain(self._narrow(level, batch, error), batches)
                    break
                except CallError:
                    self.plan.prompter.client.threads.map(
                        partial(self._reduce_or_split, level, self.window), batches
                    )
                    raise
        settled = self.plan.prompter.client.threads.map(
            partial(self._reduce_or_split, level, self.window), batches
        )
        made += chain.from_iterable(settled)
        if self.plan.keeps_calls:
            self.calls += (part.call for part, _, _ in made if part.call and part.levels == level)
        return made

    def _cut(self, level: int, entries: Iterable[BatchEntry[ReduceInput]], window: int) -> Iterator[_Batch]:
        first = next(rest := iter(entries))
        room = self._room(self._render(level), first, window)
        most = self.plan.most_rows if level == 1 else self.plan.most_results
        return cut_batches(chain([first], rest), room, most, least=min(level, 2), salt=level)

    def _reduce_or_split(self, level: int, window: int, batch: _Batch) -> _Batch:
        """Return a batch's answer or, if it is too long or is refused, the answers for its parts."""
        if level > 1 and len(batch) == 1:
            return batch
        try:
            return [self._reduce_batch(level, batch)]
        except TooLong as error:
            window = self._smaller_window(level, batch, window, error, self._render(level))
            smaller = list(self._cut(level, batch, window))
        except Refused as error:
            if level > 1 and len(batch) == 2:
                return self._without_refused_rows(level, batch, error)
            smaller = self._narrow(level, batch, error)
        return [entry for part in smaller for entry in self._reduce_or_split(level, window, part)]

    def _narrow(self, level: int, batch: _Batch, error: Refused) -> list[_Batch]:
        """Return the halves of a refused batch. A single row is left out, or fails the group by name."""
        if len(batch) > 1:
            return _halves(batch)
        if not self.plan.leaves_out_refused:
            raise Refused(f"{batch[0].value.name}: {error}")
        self.refused[batch[0].value.name] = str(error)
        return []

    def _without_refused_rows(self, level: int, pair: _Batch, error: Refused) -> _Batch:
        """Redo two partial results whose merge was refused without the rows to blame, or raise if none is."""
        replaced = [it for entry in pair for it in self._accepted_results(level, entry)]
        if sum(it.value.rows for it in replaced) == sum(it.value.rows for it in pair):
            raise error
        return replaced

    def _accepted_results(self, level: int, result: BatchEntry[ReduceInput]) -> _Batch:
        """Return a partial result if the merge prompt is accepted with it alone, else those of its halves."""
        try:
            self._reduce_batch(level, [result])
        except Refused as error:
            span = result.value.span
            rows = [
                it for it in self._row_entries(span.start, span.stop) if it.value.name not in self.refused
            ]
            halves = self._narrow(1, rows, error) if rows else []
        else:
            return [result]
        batches = (batch for half in halves for batch in self._cut(1, half, self.window))
        results = (it for batch in batches for it in self._reduce_or_split(1, self.window, batch))
        return [it for result in results for it in self._accepted_results(level, result)]

    def _reduce_batch(self, level: int, batch: _Batch) -> BatchEntry[ReduceInput]:
        parts = [entry.value for entry in batch]
        answer = self._ask(f"level {level}", self._render(level)(parts), parts)
        return BatchEntry(answer._replace(levels=level), 0, batch[-1].fingerprint)

    def _render(self, level: int) -> _Render:
        return self._first_prompt if level == 1 else self._merge_prompt

    def _merge_prompt(self, parts: list[ReduceInput]) -> str:
        if self.plan.merge_prompt:
            outputs = [self._with_key(part.value) for part in parts]
            return with_context(self.plan.merge_prompt, self.context, outputs=outputs, reduce_key=self.key)
        results = (
            f"Partial result, from {count(part.rows, 'input')}:\n{_as_text(part.value)}" for part in parts
        )
        if self._task is None:
            self._task = self.plan.prompt.instructions(reduce_key=self.key, retrieval_context="").strip()
            self._task += f"\n\nAll its inputs have {_as_text(dict(self.known))}." if self.known else ""
        return prepend_context(_MERGE.format(task=self._task, results="\n\n".join(results)), self.context)


_FOLD = """\
The task below is being done a batch of inputs at a time, in order. This is the result for the inputs so far:

{result}

Give the result for those and the following inputs together.

{task}"""
_SCRATCHPAD_TOKENS = 100  # of its instructions and its field


class SequentialReduce(_GroupReduce):
    """Reduces a group as a fold: each batch is read with the result so far, and a scratchpad."""

    def reduce(self, rows: Iterable[Row]) -> ReduceInput:
        unread = _inputs_of(rows)
        waiting = deque([next(unread)])
        done: list[trace.Origin] = []
        last: ReduceInput | None = None
        scratchpad, total, most = "", 0, self.plan.most_rows
        while waiting:
            render: _Render = partial(self._next_fold, last.value) if last else self._first_prompt
            batch = self._take(render, waiting, unread, tokens.count(scratchpad), most)
            parts = [entry.value for entry in batch]
            is_alone = not last and not waiting
            try:
                last = self._ask("fold", render(parts), parts, None if is_alone else scratchpad)
            except TooLong as error:
                self.window = self._smaller_window(1, batch, self.window, error, render)
                waiting.extendleft(reversed(parts))
                continue
            except Refused as error:
                if len(parts) == 1:
                    raise Refused(f"{parts[0].name}: {error}") from None
                waiting.extendleft(reversed(parts))
                most = len(parts) // 2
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

    def _take(
        self,
        render: _Render,
        waiting: deque[ReduceInput],
        unread: Iterator[ReduceInput],
        notes: int,
        most: int | None,
    ) -> _Batch:
        """Return as many rows as fit in the next call. Any next row is left in `waiting`."""
        batch = [self._measure(render, waiting.popleft())]
        room = self._room(render, batch[0], self.window) - notes - _SCRATCHPAD_TOKENS - batch[0].tokens
        while part := waiting.popleft() if waiting else next(unread, None):
            entry = self._measure(render, part)
            room -= entry.tokens
            if room < 0 or len(batch) == most:
                waiting.appendleft(part)
                break
            batch.append(entry)
        return batch

    def _next_fold(self, result: Any, parts: list[ReduceInput]) -> str:
        if not self.plan.fold_prompt:
            return _FOLD.format(result=_as_text(result), task=self._first_prompt(parts))
        variables = {"inputs": [part.value for part in parts], "output": self._with_key(result)}
        return with_context(self.plan.fold_prompt, self.context, reduce_key=self.key, **variables)


_SHORTEST_PART = 32  # tokens


def ask_in_parts(
    prompter: Prompter,
    text: str,
    prompt: Callable[[str, int, bool], str],
    check: Callable[[str, Any], None] | None = None,
    longest: int = 1 << 30,
) -> list[tuple[str, Any]]:
    """Ask about a text, in as many parts as the window needs, and return each part with its answer.

    `prompt` gets a part, the window, and whether there are other parts. `check` gets a part and its answer.
    """

    def read(text: str, window: int, is_part: bool) -> list[tuple[str, Any]]:
        room = prompter.room_in(window) - prompter.overhead - tokens.count(prompt("", window, True))
        if room < _SHORTEST_PART:
            raise CallError(f"a window of {window:,} tokens has no room for the text")
        parts = [part for part in tokens.split(text, min(room, longest)) if part.strip()]
        if len(parts) > 1:
            return list(chain(*prompter.client.threads.map(lambda part: read(part, window, True), parts)))
        whole = prompt(parts[0], window, is_part)
        try:
            return [(parts[0], prompter.ask(whole, check=check and partial(check, parts[0])))]
        except TooLong as error:
            size = tokens.count(whole) + prompter.overhead
            stated, smaller = _corrected_window(error, size), min(size, window)
            return read(text, stated if stated and stated < smaller else int(0.7 * smaller), True)

    return read(text, prompter.window, False)
