"""A job's way to its models. No call is paid for twice.

An accepted answer goes into the engine's memo under the content of its request: the model, its settings, the
messages and the schema. Nothing else is in that key, so a kill, an insertion, a new name or timeout, or an
edit to another prompt repeats no call. A rejected reply is never stored, so `resume` asks again.
"""

from __future__ import annotations

import json
import math
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from mrtree.errors import CallError
from mrtree.llm import batches, tokens
from mrtree.llm.client import providers, routes
from mrtree.llm.client.conversation import Message, Question, converse
from mrtree.llm.client.refusals import TooLong, Unusable
from mrtree.llm.client.routes import Model, Route
from mrtree.llm.client.sending import Limits, Patience, Rate, send, size_of
from mrtree.llm.client.threads import Threads
from mrtree.llm.digests import digest
from mrtree.llm.schema import Mismatch
from mrtree.text import parse_rate
from mrtree.worker import context

if TYPE_CHECKING:
    from mrtree.options import Options

    Vector = array[float]
else:
    Vector = array

T = TypeVar("T")

DEFAULT_MODEL = "gpt-4o-mini"
DEFAULT_EMBEDDING_MODEL = "text-embedding-3-small"
CONCURRENCY = 16
_ASSUMED_WINDOW = 128_000  # until a too-long error says less
_OLLAMA_WINDOW = 4096  # its default; it cuts a longer prompt without a word
_EMBEDDING_TOKENS = 100_000  # in one request

Named = tuple[str, Mapping[str, Any]]  # a model and its settings


@dataclass(frozen=True)
class Defaults:
    """What a pipeline says about models. The run's options override it."""

    model: str = DEFAULT_MODEL
    base: str | None = None
    embedding_base: str | None = None
    fallbacks: tuple[Named, ...] = ()
    embedding_fallbacks: tuple[Named, ...] = ()
    rates: tuple[Rate, ...] = ()


class Session:
    def __init__(self, options: Options, defaults: Defaults) -> None:
        import dotenv

        dotenv.load_dotenv(".env")
        self.options = options
        self.defaults = defaults
        self.routes: dict[Route, None] = {}  # all that the job can call
        rates = defaults.rates
        if options.rate is not None:
            rates += (Rate("--rate", "llm_call", 1 / parse_rate(options.rate)),)
        self.limits = Limits(options.concurrency or CONCURRENCY, rates, options.token_budget)
        self.threads = Threads(self.limits.concurrency)
        self._windows: dict[Route, int] = {}
        self._lock = threading.Lock()
        self._fallbacks = [
            self._find(*named, options.api_base, defaults.base) for named in defaults.fallbacks
        ]

    def model(self, name: str | None = None, settings: Mapping[str, Any] | None = None) -> Model:
        name = self.options.model or name or self.defaults.model
        return self._find(name, settings or {}, self.options.api_base, self.defaults.base)

    def embedders(self, name: str | None) -> list[Model]:
        """An embedding model, and those to fall back on."""
        # A pipeline's own address for embeddings is kept, since --api-base may be a server that has none.
        own = self.defaults.embedding_base
        named = [(name or DEFAULT_EMBEDDING_MODEL, {}), *self.defaults.embedding_fallbacks]
        return [self._find(*each, None if own else self.options.api_base, own) for each in named]

    def _find(self, name: str, settings: Mapping[str, Any], forced: str | None, base: str | None) -> Model:
        model = routes.find(name, settings, forced, base)
        self.routes[model.route] = None
        return model

    def check(self) -> None:
        for route in self.routes:
            route.check()

    @property
    def max_workers(self) -> int:
        """Calls wait on threads, so more processes would add memory and nothing else."""
        return 1 if any(route.kind == "gguf" for route in self.routes) else 2

    def window(self, model: Model) -> int:
        return self._known_window(model) or _ASSUMED_WINDOW

    def knows_window(self, model: Model) -> bool:
        return bool(self._known_window(model))

    def _known_window(self, model: Model) -> int:
        if given := self._given_window(model):
            return given
        with self._lock:
            if model.route not in self._windows:
                # If the server fails to say it this once, the batches must still be those of the last run.
                key = digest("window", model.route.model, model.route.base)
                if stated := providers.stated_window(model.route):
                    self.remember(key, b"%d" % stated)
                self._windows[model.route] = stated or int(self.recall(key) or 0)
            return self._windows[model.route]

    def _given_window(self, model: Model) -> int | None:
        return self.options.context_tokens or (_OLLAMA_WINDOW if model.route.kind == "ollama" else None)

    def recall(self, key: bytes) -> bytes | None:
        return context.recall(key)

    def remember(self, key: bytes, value: bytes) -> None:
        context.remember(key, value)

    def answer(self, question: Question) -> Any:
        """Raises `TooLong`, another `CallError`, or a `MrtreeError` if the job cannot go on."""
        body = question.body(list(question.messages), question.agent is not None)
        # The server is the judge of what fits, except one that may cut a prompt in silence.
        if (window := self._given_window(question.model)) and (size := size_of(body)) > window:
            raise TooLong(f"about {size:,} tokens do not fit a window of {window:,}", window, size)
        return self._answer(question, body)

    def _answer(self, question: Question, body: dict[str, Any]) -> Any:
        key = self._key(question, "answer", body, question.agent and question.agent.identity)
        # Equal questions take turns, so that the second finds the answer to the first.
        with context.permit(key.hex(), 1):
            if (stored := self.recall(key)) is not None:
                with suppress(Mismatch):  # `validate` may have changed since
                    answer = json.loads(stored)
                    if question.check:
                        question.check(answer)
                    context.count("calls reused", 1)
                    return answer
            answer = _first_of([question.model, *self._fallbacks], partial(self._converse, question))
            self.remember(key, json.dumps(answer).encode())
            return answer

    def _key(self, question: Question, *content: Any) -> bytes:
        return digest(question.model.identity, question.draw, question.fresh and context.run_id(), content)

    def _converse(self, question: Question, model: Model, is_last: bool) -> Any:
        if model is not question.model:
            model = replace(model, settings={**question.model.settings, **model.settings})
        question = replace(question, model=model, patience=replace(question.patience, brief=not is_last))
        limits = replace(self.limits, concurrency=1) if model.route.kind == "gguf" else self.limits

        def exchange(body: dict[str, Any], keeps: Callable[[Message], bool] | None) -> Message:
            key = self._key(question, "turn", body) if keeps else b""
            if keeps and (stored := self.recall(key)):
                return dict(json.loads(stored))
            choice: Message = send(model.route, providers.CHAT, body, limits, question.patience)["choices"][0]
            if keeps and keeps(choice):
                self.remember(key, json.dumps(choice).encode())
            return choice

        return converse(question, exchange)

    def embed(
        self, label: str, models: Sequence[Model], texts: Sequence[str], batch: int = 256
    ) -> tuple[Model, list[Vector]]:
        """Vectors of length 1, all from the first model that gives them all: two models' do not compare."""
        texts = [sendable(text) if text.strip() else "(empty)" for text in texts]

        def embed_all(model: Model, is_last: bool) -> tuple[Model, list[Vector]]:
            keys = {text: digest("vector", model.identity, text) for text in texts}
            vectors = {text: array("f", data) for text, key in keys.items() if (data := self.recall(key))}

            def fetch(entries: list[batches.Entry[str]]) -> None:
                some = [entry.value for entry in entries]
                for text, numbers in zip(some, self._vectors(label, model, some, is_last), strict=True):
                    length = math.hypot(*numbers) or 1
                    vectors[text] = array("f", [number / length for number in numbers])
                    self.remember(keys[text], vectors[text].tobytes())

            missing = [batches.Entry(text, tokens.count(text), b"") for text in keys if text not in vectors]
            self.threads.map(fetch, batches.cut(missing, _EMBEDDING_TOKENS, batch))
            return model, [vectors[text] for text in texts]

        return _first_of(models, embed_all)

    def _vectors(self, label: str, model: Model, texts: list[str], is_last: bool) -> list[list[float]]:
        if model.route.kind == "onnx":
            from mrtree.llm.client.embedded import embed

            return embed(model.route.model, texts)
        body = {**model.settings, "input": texts}
        reply = send(model.route, providers.EMBEDDINGS, body, self.limits, Patience(brief=not is_last))
        if len(reply["data"]) != len(texts):
            raise CallError(f"{model.route.host} gave {len(reply['data'])} embeddings for {len(texts)} texts")
        return [
            entry["embedding"] for entry in sorted(reply["data"], key=lambda entry: entry.get("index", 0))
        ]


def sendable(text: str) -> str:
    """Without lone surrogates, which a file's name or a JSON string can hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _first_of(models: Sequence[Model], attempt: Callable[[Model, bool], T]) -> T:
    errors: list[Exception] = []
    for number, model in enumerate(models, 1):
        try:
            return attempt(model, number == len(models))
        except (CallError, Unusable) as error:
            if len(models) == 1 or (number == 1 and isinstance(error, TooLong)):
                raise
            errors.append(error)
    told = "; ".join(f"{model.route.model}: {error}" for model, error in zip(models, errors, strict=True))
    raise (Unusable if all(isinstance(error, Unusable) for error in errors) else CallError)(told)
