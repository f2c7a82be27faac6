"""`ModelClient`: a job's way to its models, which never pays twice for an answer.

An accepted answer is stored under its server and the content of its request: the model, its settings, the
messages and the schema. Nothing else is in that key, so a kill, a new input, a new name or timeout, or an
edit to another prompt repeats no call. A rejected reply is never stored, so `resume` asks again.

routes      where a model's name leads                 errors         what a reply means
transport   one request                                server         retries, and cut prompts
limits      concurrency, rates and budgets             conversation   from replies to an accepted answer
"""

from __future__ import annotations

import json
import math
import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from mrtree.deps import answers
from mrtree.errors import CallError, UsageError
from mrtree.llm import tokens
from mrtree.llm.client import routes
from mrtree.llm.client.conversation import Message, Question, converse
from mrtree.llm.client.errors import Refused, TooLong, Unusable
from mrtree.llm.client.limits import (
    RequestLimits,
    RequestRate,
    RequestThreads,
    finish_requests,
    request_tokens,
)
from mrtree.llm.client.routes import Model, Route
from mrtree.llm.client.server import OLLAMA_WINDOW, RetryPolicy, Server
from mrtree.llm.hashing import content_hash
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
_CONCURRENCY = 16
_ASSUMED_WINDOW = 128_000  # until a too-long error says less
_EMBEDDING_TOKENS = 100_000  # in one request

NamedModel = tuple[str, Mapping[str, Any]]  # a model's name and its settings


@dataclass(frozen=True)
class ModelDefaults:
    """A pipeline's settings for its models. The run's options override them."""

    model: str = DEFAULT_MODEL
    base: str | None = None
    embedding_base: str | None = None
    fallbacks: tuple[NamedModel, ...] = ()
    embedding_fallbacks: tuple[NamedModel, ...] = ()
    rates: tuple[RequestRate, ...] = ()


class ModelClient:
    """Answers questions and embeds texts, from the store where it can. Each process has its own."""

    is_dry_run = False

    def __init__(self, options: Options, defaults: ModelDefaults | None = None) -> None:
        if os.path.isfile(".env"):
            import dotenv

            dotenv.load_dotenv(".env")
        if options.budget and not options.price:
            raise UsageError("--budget needs --price IN,OUT, in dollars for a million tokens")
        for name, value in options.model_option:
            if name in ("max_tokens", "max_completion_tokens") and (type(value) is not int or value < 1):
                raise UsageError(f"--model-option {name} must be a whole number of at least 1, not {value!r}")
            if name in (*routes.RESERVED_SETTINGS, *routes.ADDRESS_SETTINGS):
                raise UsageError(f"--model-option cannot set {name}, which mrtree sets itself")
        self.options = options
        self.defaults = defaults = defaults or ModelDefaults()
        rates = defaults.rates
        if options.rate is not None:
            rates += (RequestRate("--rate", "llm_call", 1 / parse_rate(options.rate)),)
        concurrency = options.concurrency or _CONCURRENCY
        self.limits = RequestLimits(concurrency, rates, options.token_budget, options.price, options.budget)
        self.threads = RequestThreads(concurrency)
        self.servers: dict[Route, Server] = {}  # all that the job can call
        self._windows: dict[Route, int] = {}
        self._finders: dict[Route, Callable[[str | None], Model]] = {}  # from an --api-base
        self._has_format_1_answers: dict[Route, bool] = {}
        self._fallbacks = [self._find(*named, defaults.base) for named in defaults.fallbacks]

    def model(self, name: str | None = None, settings: Mapping[str, Any] | None = None) -> Model:
        """Return the model for an operation that asks for `name`. --model overrides it."""
        return self.exact_model(self.options.model or name or self.defaults.model, settings)

    def exact_model(self, name: str, settings: Mapping[str, Any] | None = None) -> Model:
        """Return the model of this name, whatever --model says."""
        return self._find(name, {**(settings or {}), **dict(self.options.model_option)}, self.defaults.base)

    def embedders(self, name: str | None) -> list[Model]:
        """Return an embedding model, and those to fall back on."""
        # A pipeline's own address for embeddings is kept, since --api-base may be a server that has none.
        own = self.defaults.embedding_base
        named = [(name or DEFAULT_EMBEDDING_MODEL, {}), *self.defaults.embedding_fallbacks]
        return [self._find(*each, own, keeps_base=bool(own)) for each in named]

    def _find(
        self, name: str, settings: Mapping[str, Any], base: str | None, keeps_base: bool = False
    ) -> Model:
        def find(api_base: str | None) -> Model:
            return routes.find(name, settings, None if keeps_base else api_base, base)

        model = find(self.options.api_base)
        if model.route not in self.servers:
            self.servers[model.route] = Server(model.route, self.limits, may_load=not self.is_dry_run)
            self._finders[model.route] = find
        return model

    def check(self) -> None:
        """Raise if some model of the job cannot be called."""
        for server in self.servers.values():
            server.check()

    @property
    def max_workers(self) -> int:
        """The worker processes to use. Requests wait on threads, so more would only add memory."""
        return 1 if any(route.kind == "gguf" for route in self.servers) else 2

    def window(self, model: Model) -> int:
        """Return the model's context window in tokens, or a large one if nobody has said."""
        return self.known_window(model) or _ASSUMED_WINDOW

    def known_window(self, model: Model) -> int:
        """Return the window that --context-tokens or the server gives, or else 0."""
        route = model.route
        if route not in self._windows:
            info, key = self.servers[route].info, answers.window_key(route.address, route.model)
            if info.window:
                self.keep(key, b"%d" % info.window)
            # If the server fails to say it this once, the batches must still be those of the last run.
            stated, given = info.window or int(self.look_up(key) or 0), self.options.context_tokens
            if info.software != "ollama":
                self._windows[route] = given or stated
            elif route.kind == "ollama" and not given and self._inherits_answers(model):
                self._windows[route] = min(stated or OLLAMA_WINDOW, OLLAMA_WINDOW)  # as release 0.1 assumed
            else:
                self._windows[route] = min(filter(None, [given, stated]), default=OLLAMA_WINDOW)
        return self._windows[route]

    def look_up(self, key: bytes) -> bytes | None:
        """Return what the job's store holds under a key from `deps.answers`."""
        return context.look_up(key)

    def keep(self, key: bytes, value: bytes) -> None:
        """Store a value at once. It lasts until --fresh."""
        context.keep(key, value)

    def tally(self, name: str, amount: int) -> None:
        """Add to a count that the run's summary shows."""
        context.tally(name, amount)

    def answer(self, question: Question) -> Any:
        """Return an accepted answer. Raises a `CallError`, or a `MrtreeError` if the job cannot go on."""
        body, model = question.body(list(question.messages), question.agent is not None), question.model
        # The server judges what fits, unless it is one that cuts a prompt without saying so.
        if self.options.context_tokens or self.servers[model.route].info.software == "ollama":
            window, size = self.window(model), request_tokens(body)
            if size > window:
                raise TooLong(f"about {size:,} tokens do not fit a window of {window:,}", window, size)
        request = self._request_hash(question, "answer", body, question.agent and question.agent.identity)
        return self._answer(question, request)

    def _answer(self, question: Question, request: bytes) -> Any:
        # Equal questions take turns, so that the second finds the answer to the first.
        with context.permit(request.hex(), 1):
            if stored := self._stored_answer(question, request):
                context.count("calls reused", 1)
                return stored[0]
            try:
                answer = _first_to_succeed(
                    [question.model, *self._fallbacks], partial(self._converse, question)
                )
            except Unusable:
                finish_requests()
                raise
            self._store(question.model, request, json.dumps(answer).encode())
            return answer

    def _stored_answer(self, question: Question, request: bytes) -> list[Any]:
        """Return a list of the stored answer, or an empty list if there is none that is still acceptable."""
        if (stored := self._stored(question.model, request)) is not None:
            with suppress(Mismatch):  # `validate` may have changed since
                answer = json.loads(stored)
                if question.check:
                    question.check(answer)
                return [answer]
        return []

    def _request_hash(self, question: Question, *content: Any) -> bytes:
        run = question.fresh and (self.is_dry_run or context.run_id())
        return content_hash(question.model.identity, question.sample, run, content)

    def _store(self, model: Model, request: bytes, value: bytes) -> None:
        self.keep(answers.answer_key(model.route.address, request), value)

    def _stored(self, model: Model, request: bytes) -> bytes | None:
        found = self.look_up(answers.answer_key(model.route.address, request))
        if found is None and self._inherits_answers(model):
            found = self.look_up(answers.format_1_answer_key(request))
            if found and (b"</think>" in found or b"<tool_call>" in found):
                return None  # release 0.1 took reasoning, or an unparsed function call, for the answer
        return found

    def _inherits_answers(self, model: Model) -> bool:
        """Tell whether release 0.1 left answers in this store that came from this model's server.

        That release did not record the server. It is worked out once, from its --api-base, and then stored.
        """
        route = model.route
        if route not in self._has_format_1_answers:
            servers = None
            if (api_base := self.look_up(answers.FORMAT_1_API_BASE)) is not None:
                key = answers.format_1_server_key(content_hash(route.model))
                if (servers := self.look_up(key)) is None:
                    finders = [find for it, find in self._finders.items() if it.model == route.model]
                    with suppress(UsageError):  # the model cannot have been called without an --api-base
                        earlier = [find(api_base.decode() or None).route.address for find in finders]
                        self.keep(key, servers := json.dumps(earlier).encode())
            self._has_format_1_answers[route] = route.address in json.loads(servers or "[]")
        return self._has_format_1_answers[route]

    def _converse(self, question: Question, model: Model, is_last: bool) -> Any:
        if model is not question.model:
            model = replace(model, settings={**question.model.settings, **model.settings})
        question = replace(question, model=model, retry=replace(question.retry, has_fallback=not is_last))
        server = self.servers[model.route]

        def exchange(body: dict[str, Any], is_worth_storing: Callable[[Message], bool] | None) -> Message:
            request = self._request_hash(question, "turn", body) if is_worth_storing else b""
            if is_worth_storing and (stored := self._stored(model, request)):
                return dict(json.loads(stored))
            choice = server.chat(body, question.retry)
            if is_worth_storing and is_worth_storing(choice):
                self._store(model, request, json.dumps(choice).encode())
            return choice

        return converse(question, exchange, server)

    def embed(
        self, label: str, models: Sequence[Model], texts: Sequence[str], batch: int = 256
    ) -> tuple[Model, list[Vector]]:
        """Return unit vectors, all from the first model that gives them all: two models' do not compare."""
        texts = [sendable(text) if text.strip() else "(empty)" for text in texts]

        def embed_all(model: Model, is_last: bool) -> tuple[Model, list[Vector]]:
            hashes = {text: content_hash("vector", model.identity, text) for text in texts}
            stored = ((text, self._stored(model, request)) for text, request in hashes.items())
            vectors = {text: array("f", data) for text, data in stored if data}

            size = len(next(iter(vectors.values()), ()))

            def fetch(entries: list[tokens.BatchEntry[str]]) -> None:
                some = [entry.value for entry in entries]
                for text, numbers in zip(some, self._vectors(label, model, some, is_last, size), strict=True):
                    length = math.hypot(*numbers) or 1
                    vectors[text] = array("f", [number / length for number in numbers])
                    self._store(model, hashes[text], vectors[text].tobytes())

            missing = [tokens.BatchEntry(it, tokens.count(it), b"") for it in hashes if it not in vectors]
            self.threads.map(fetch, tokens.cut_batches(missing, _EMBEDDING_TOKENS, batch))
            return model, [vectors[text] for text in texts]

        return _first_to_succeed(models, embed_all)

    def _vectors(
        self, label: str, model: Model, texts: list[str], is_last: bool, size: int
    ) -> list[list[float]]:
        """Fetch embeddings. `size` is the length of those that are stored, or 0, for --dry-run to match."""
        return self.servers[model.route].embed(model.settings, texts, RetryPolicy(has_fallback=not is_last))


def sendable(text: str) -> str:
    """Escape lone surrogates, which a file's name or a JSON string can hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _first_to_succeed(models: Sequence[Model], attempt: Callable[[Model, bool], T]) -> T:
    """Call `attempt` with each model, and whether it is the last, until one succeeds."""
    errors: list[Exception] = []
    for number, model in enumerate(models, 1):
        try:
            return attempt(model, number == len(models))
        except (CallError, Unusable) as error:
            if len(models) == 1 or (number == 1 and isinstance(error, TooLong)):
                raise
            errors.append(error)
    message = "; ".join(f"{model.route.model}: {error}" for model, error in zip(models, errors, strict=True))
    if all(isinstance(error, Unusable) for error in errors):
        raise Unusable(message)
    raise (Refused if any(isinstance(error, Refused) for error in errors) else CallError)(message)
