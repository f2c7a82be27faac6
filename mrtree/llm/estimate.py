"""--dry-run for model jobs: runs the job's own steps against a client that only counts what it is asked."""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from mrtree.errors import UsageError
from mrtree.llm import steps, tokens
from mrtree.llm.client import ModelClient, ModelDefaults
from mrtree.llm.client.conversation import Question, first_format
from mrtree.llm.client.limits import RequestThreads, Usage, dollars, request_tokens
from mrtree.llm.client.routes import Model
from mrtree.llm.schema import Schema
from mrtree.llm.steps import Row, Step
from mrtree.options import Options
from mrtree.plan.stage import LookUp, Plan
from mrtree.sources.file import File
from mrtree.text import count, printable, shorten

T = TypeVar("T")
R = TypeVar("R")

_FIELD_TOKENS = 40  # assumed for a text field of an answer
_TEXT_TOKENS = 150  # and for an answer that is one text
_LIST_ITEMS = 3


def document_plan(job: str, make_steps: Callable[[ModelClient], list[Step]], options: Options) -> Plan:
    """Return the plan, with its --dry-run, of a job whose first step is applied to each `File`."""
    if options.each:
        raise UsageError(f"--each is not for {job}, which reads whole files")

    def estimate(files: Iterator[File], look_up: LookUp) -> Iterator[str]:
        client = CountingClient(options, look_up=look_up)
        first, *rest = make_steps(client)
        unwrapping = replace(first, apply=lambda row: first.apply(row.data))
        return client.lines([unwrapping, *rest], (Row(file, file.name, "") for file in files))

    client = ModelClient(options)
    first, *rest = make_steps(client)
    return Plan(
        steps.stages(first, "file", rest, client),
        shape="records",
        max_workers=client.max_workers,
        uses_model=True,
        check=client.check,
        estimate=estimate,
        depth=steps.depth,
    )


class _NoThreads(RequestThreads):
    def map(self, function: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
        return list(map(function, arguments))


class CountingClient(ModelClient):
    """Gives stored answers as they are, and counts every other request and gives a placeholder for it."""

    is_dry_run = True

    def __init__(
        self, options: Options, defaults: ModelDefaults | None = None, look_up: LookUp | None = None
    ) -> None:
        super().__init__(options, defaults)
        self.threads = _NoThreads(1)
        self._counts: dict[str, Counter[str]] = {}  # by label
        self._look_up = look_up
        self._kept: dict[bytes, bytes] = {}
        self._asked: set[bytes] = set()
        self._reused = 0

    def look_up(self, key: bytes) -> bytes | None:
        return self._kept.get(key) or (self._look_up(key) if self._look_up else None)

    def keep(self, key: bytes, value: bytes) -> None:
        self._kept[key] = value

    def tally(self, name: str, amount: int) -> None:
        pass

    def _answer(self, question: Question, request: bytes) -> Any:
        is_new = request not in self._asked
        self._asked.add(request)
        if stored := self._stored_answer(question, request):
            self._reused += is_new
            return stored[0]
        answer = _placeholder(question.schema, request.hex()[:8], question.items or _LIST_ITEMS)
        if is_new:
            format = first_format(question, self.servers[question.model.route])
            sent = question.body(list(question.messages), question.agent is not None, format)
            if self.servers[question.model.route].info.software:
                sent.pop("response_format", None)  # these servers enforce it without adding it to the prompt
            self._count(
                question.label, Usage(request_tokens(sent, tokens.expected), tokens.count(json.dumps(answer)))
            )
        return answer

    def _vectors(
        self, label: str, model: Model, texts: list[str], is_last: bool, size: int
    ) -> list[list[float]]:
        self._count(label, Usage(request_tokens({"input": texts}, tokens.expected), 0))
        return [[source.random() for _ in range(size or 8)] for source in map(random.Random, texts)]

    def _count(self, label: str, usage: Usage) -> None:
        self._counts.setdefault(label, Counter()).update(calls=1, sent=usage.sent, received=usage.received)

    def lines(self, chain: Sequence[Step], rows: Iterable[Row]) -> Iterator[str]:
        """Run the steps, and yield a table of the calls, tokens and dollars that they would take."""
        failures: dict[str, list[str]] = {}

        def failed(step: Step, name: str, error: Exception) -> None:
            failures.setdefault(step.name, []).append(f"{name}: {error}")

        steps.run_in_memory(chain, rows, self, failed)
        table = [*self._counts.items(), ("in all", sum(self._counts.values(), Counter[str]()))]
        width, is_priced, cost = max(len(printable(label)) for label, _ in table), bool(self.limits.price), 0
        yield (
            f"{'':<{width}}  {'calls':>9}  {'tokens in':>13}  {'tokens out':>13}"
            + f"{'cost':>13}" * is_priced
        )
        for label, counts in table:
            cost = self.limits.nanodollars(Usage(counts["sent"], counts["received"]))
            numbers = "  {calls:>9,}  {sent:>13,}  {received:>13,}".format_map(counts)
            yield printable(label).ljust(width) + numbers + f"{dollars(cost):>13}" * is_priced
        if self._reused:
            yield f"Left out, as already stored: {count(self._reused, 'answer')}."
        if self.limits.budget and cost > self.limits.budget * 1e9:
            yield "That is over --budget, so a run would stop part of the way."
        yield (
            f"Estimated at {_FIELD_TOKENS} tokens for a text field, {_TEXT_TOKENS} for a summary and "
            f"{_LIST_ITEMS} items for a list; filters keep every row, and no two answers are alike."
        )
        for name, causes in failures.items():
            yield printable(
                f"Not counted: {count(len(causes), 'failure')} in {name}, as {shorten(causes[0], 200)}"
            )


def _placeholder(schema: Schema | None, seed: str, items: int, name: str = "") -> Any:
    """Return a made-up answer of a typical size, which differs with the seed."""
    match schema:
        case {"type": [kind, *_]} if schema:
            return _placeholder({**schema, "type": kind}, seed, items, name)
        case {"anyOf": [dict() as kind, *_]}:
            return _placeholder(kind, seed, items, name)
        case {"type": "object", "properties": fields}:
            return {field: _placeholder(kind, seed, items, field) for field, kind in fields.items()}
        case {"type": "array", "items": kind}:
            return [_placeholder(kind, f"{seed}{at}", _LIST_ITEMS) for at in range(items)]
        case {"enum": values}:
            return random.Random(seed).choice(values)
        case {"format": "date"}:
            return "2000-01-01"
        case {"type": "boolean"}:
            return name not in ("is_match", "should_refine")
        case {"type": "integer" | "number"}:
            return 1
    return seed + " word" * ((_FIELD_TOKENS if schema else _TEXT_TOKENS) * 10 // 11 - 4)
