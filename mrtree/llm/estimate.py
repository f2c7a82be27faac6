"""--dry-run: the job's own steps, run against a model that only counts what it is asked."""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from mrtree.llm import tokens
from mrtree.llm.client.conversation import Question
from mrtree.llm.client.routes import Model
from mrtree.llm.client.sending import size_of
from mrtree.llm.client.session import Defaults, Session
from mrtree.llm.client.threads import Threads
from mrtree.llm.digests import digest
from mrtree.llm.schema import Schema
from mrtree.llm.steps import Row, Step, run_here
from mrtree.options import Options
from mrtree.text import count, printable, shorten

T = TypeVar("T")
R = TypeVar("R")

_FIELD = 40  # tokens assumed for a text field of an answer
_TEXT = 150  # and for an answer that is one text
_ITEMS = 3


class _InTurn(Threads):
    def map(self, function: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
        return list(map(function, arguments))


class CountingSession(Session):
    def __init__(self, options: Options, defaults: Defaults) -> None:
        super().__init__(options, defaults)
        self.threads = _InTurn(1)
        self.tallies: dict[str, Counter[str]] = {}
        self._memo: dict[bytes, bytes] = {}
        self._asked: set[bytes] = set()

    def recall(self, key: bytes) -> bytes | None:
        return self._memo.get(key)

    def remember(self, key: bytes, value: bytes) -> None:
        self._memo[key] = value

    def _answer(self, question: Question, body: dict[str, Any]) -> Any:
        key = digest(body, question.draw)
        answer = _placeholder(question.schema, key.hex()[:8], question.items or _ITEMS)
        if key not in self._asked:
            self._asked.add(key)
            self._tally(question.label, size_of(body), tokens.count(json.dumps(answer)))
        return answer

    def _vectors(self, label: str, model: Model, texts: list[str], is_last: bool) -> list[list[float]]:
        self._tally(label, size_of({"input": texts}), 0)
        return [[source.random() for _ in range(8)] for source in map(random.Random, texts)]

    def _tally(self, label: str, sent: int, received: int) -> None:
        self.tallies.setdefault(label, Counter()).update(calls=1, sent=sent, received=received)

    def lines(self, steps: Sequence[Step], rows: Iterable[Row]) -> Iterator[str]:
        failures: dict[str, list[str]] = {}

        def failed(step: Step, name: str, error: Exception) -> None:
            failures.setdefault(step.name, []).append(f"{name}: {error}")

        run_here(steps, rows, self, failed)
        table = [*self.tallies.items(), ("in all", sum(self.tallies.values(), Counter[str]()))]
        width = max(len(printable(label)) for label, _ in table)
        yield f"{'':<{width}}  {'calls':>9}  {'tokens in':>13}  {'tokens out':>13}"
        for label, tally in table:
            yield printable(label).ljust(width) + "  {calls:>9,}  {sent:>13,}  {received:>13,}".format_map(
                tally
            )
        yield (
            f"Estimated, before reuse, at {_FIELD} tokens for a text field, {_TEXT} for a summary and "
            f"{_ITEMS} items for a list; filters keep every row, and no two answers are alike."
        )
        for name, causes in failures.items():
            yield printable(
                f"Not counted: {count(len(causes), 'failure')} in {name}, as {shorten(causes[0], 200)}"
            )


def _placeholder(schema: Schema | None, mark: str, items: int, name: str = "") -> Any:
    match schema:
        case {"type": "object", "properties": fields}:
            return {field: _placeholder(kind, mark, items, field) for field, kind in fields.items()}
        case {"type": "array", "items": kind}:
            return [_placeholder(kind, f"{mark}{at}", _ITEMS) for at in range(items)]
        case {"enum": values}:
            return random.Random(mark).choice(values)
        case {"type": "boolean"}:
            return name not in ("is_match", "should_refine")
        case {"type": "integer" | "number"}:
            return 1
    return mark + " word" * ((_FIELD if schema else _TEXT) * 10 // 11 - 4)
