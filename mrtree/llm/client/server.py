"""One model server as a worker sees it: what it says about itself, and how requests to it are retried.

A request leaves `Server.send` as a whole reply to a prompt that was read whole, or as an exception from
`errors`. What a worker learns here (a lower concurrency, a format that works) changes how it sends
requests, never which questions are asked, so no cache key depends on it.
"""

from __future__ import annotations

import json
import random
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from mrtree.errors import CallError, MrtreeError
from mrtree.llm import tokens
from mrtree.llm.client import errors, transport
from mrtree.llm.client.errors import Meaning, Refused, TooLong, Transient, Unusable, WrongFormat
from mrtree.llm.client.limits import RequestLimits, Usage, request_tokens
from mrtree.llm.client.routes import Route
from mrtree.llm.client.transport import CHAT, EMBEDDINGS, Transport
from mrtree.text import duration
from mrtree.worker import context

# How fields are asked for: by a call of a named function, by any function call, or by `response_format`.
AnswerFormat = Literal["function", "required", "schema"]

FIRST_WAIT = 0.5  # seconds. It doubles with each try
OLLAMA_WINDOW = 4096  # its smallest default
_LONGEST_WAIT = 30
_LONGEST_RETRY_AFTER = 120
_LOADING_SECONDS = 600
_TRIES = {
    Meaning.SLOW_DOWN: 12,
    Meaning.CROWDED: 12,
    Meaning.LOADING: _LOADING_SECONDS,  # a second apart
    Meaning.TRY_AGAIN: 5,
    Meaning.UNREACHABLE: 4,
}
_FAILURES_IN_A_ROW = 10  # after which a trivial request tests whether the server still answers at all
# What llama.cpp (under "meta"), vLLM, OpenRouter and Groq call the window in their lists of models.
_WINDOW_FIELDS = ("n_ctx", "max_model_len", "context_length", "context_window")

_SMALLEST_WINDOW = 240  # a smaller count of prompt tokens is a placeholder, not a window
_USUAL_RATIO = 0.8  # of the server's count to our estimate. English is above this
_PADDING = "Please read all of the text that follows. " * 8  # about 70 tokens


@dataclass(frozen=True)
class RetryPolicy:
    """How long to wait for a reply, and how often to ask again."""

    timeout: float = 120
    retries_per_timeout: int = 2
    has_fallback: bool = False  # another model is ready, so this one gets only two tries


class ServerInfo(NamedTuple):
    """What a server says about itself."""

    route: Route  # with the model's name as this server knows it
    window: int | None = None
    software: Literal["ollama", "llama.cpp"] | None = None


class Server:
    """Sends a job's requests to one route, within the job's limits. It can be used from any thread."""

    def __init__(self, route: Route, limits: RequestLimits, may_load: bool = True) -> None:
        self._route = route
        self._limits = limits
        self._may_load = may_load  # whether Ollama may be made to load the model, to tell its window
        self._lock = threading.Lock()
        self._transport = Transport(route)
        self._info: ServerInfo | None = None
        self._concurrency = 1 if route.kind == "gguf" else limits.concurrency
        self._failures_in_a_row = 0
        self._most_texts: int | None = None  # in a request for embeddings
        self._truncation = _TruncationCheck(self)
        self.answer_format: AnswerFormat | None = None  # that worked after another had not

    def check(self) -> None:
        """Raise if no request could succeed, as without an API key or an extra."""
        route = self.info.route if self._route.kind == "litellm" and self._route.whole_name else self._route
        route.check()
        if route.kind == "litellm" and not route.key:
            found = transport.import_litellm().validate_environment(route.model)
            if not found["keys_in_environment"] and (missing := found["missing_keys"]):
                raise MrtreeError(f"the model {route.model} needs {' or '.join(missing)}{route.other_name}")

    @property
    def info(self) -> ServerInfo:
        """What the server says about itself. It is asked once, and a server that does not say is no error."""
        with self._lock:
            if not self._info:
                self._info = self._describe()
                if self._info.route != self._route:
                    self._transport = Transport(self._info.route)
            return self._info

    def _describe(self) -> ServerInfo:
        route = self._route
        is_listed = not route.is_hosted or route.whole_name  # there is a list of models worth reading
        models = self._listed_models() if is_listed else {}
        if route.whole_name in models and (route.kind == "litellm" or route.model not in models):
            route = route.as_listed()
        if route.kind == "litellm":
            with suppress(Exception):  # a plain Exception, for a model that is not in its table
                known = transport.import_litellm().get_model_info(route.model)
                return ServerInfo(route, int(known["max_input_tokens"]))
        if route.is_hosted:
            return ServerInfo(route)
        entry = models.get(route.model) or (next(iter(models.values())) if len(models) == 1 else {})
        fields = {**entry, **(entry.get("meta") or {})}
        window = next((fields[name] for name in _WINDOW_FIELDS if type(fields.get(name)) is int), None)
        if route.kind == "ollama" or (not window and self._ask("/..") == "Ollama is running"):
            return ServerInfo(route, self._ollama_window(), "ollama")
        is_llama = route.kind == "gguf" or entry.get("owned_by") == "llamacpp"
        return ServerInfo(route, window or None, "llama.cpp" if is_llama else None)

    def _ask(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Return what the server has at a path, or None. Wait while it loads its model."""
        for _ in range(_LOADING_SECONDS):
            try:
                return self._transport.ask(path, body, _LOADING_SECONDS if body else 10)
            except (Transient, CallError, Unusable) as error:
                if getattr(error, "meaning", None) is not Meaning.LOADING:
                    return None
                time.sleep(min(1, 2 * FIRST_WAIT))
        raise Unusable(f"{self._route.host} is still loading its model after {duration(_LOADING_SECONDS)}")

    def _listed_models(self) -> dict[Any, dict[str, Any]]:
        match self._ask("/models"):
            case {"data": list(entries)}:
                return {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}
        return {}

    def _ollama_window(self) -> int | None:
        """Return the window that Ollama uses, which it tells only for a model that is loaded."""
        names = self._route.model, f"{self._route.model}:latest"
        for is_loaded in False, True:
            running = self._ask("/../api/ps")
            if not isinstance(running, dict) or "models" not in running:
                break
            for entry in running["models"] or ():
                if entry.get("name") in names:
                    return entry.get("context_length") or None
            if is_loaded or not self._may_load:
                break
            self._ask("/../api/generate", {"model": self._route.model})  # with no prompt, this only loads
        return None

    def chat(self, body: Mapping[str, Any], retry: RetryPolicy) -> dict[str, Any]:
        """Return the first choice of a chat completion. Raises `TooLong` if the server cut the prompt."""
        self._truncation.check_request(body)
        reply = self._chat_or_stop(body, retry)
        self._truncation.check_reply(body, reply, retry)
        return dict(reply["choices"][0])

    def embed(self, settings: Mapping[str, Any], texts: list[str], retry: RetryPolicy) -> list[list[float]]:
        """Return a vector for each text. A batch that the server refuses is halved."""
        if self._route.kind == "onnx":
            return self._transport.embed_with_onnx(texts)
        half = len(texts) // 2
        if len(texts) <= (self._most_texts or len(texts)):
            try:
                data = self.send(EMBEDDINGS, {**settings, "input": texts}, retry)["data"]
            except CallError as error:
                # Servers word their limit on a batch in many ways, but all allow eight texts.
                if len(texts) <= (1 if isinstance(error, TooLong) else 8):
                    raise
                self._most_texts = min(len(texts) - half, self._most_texts or len(texts))
            else:
                if len(data) != len(texts):
                    raise CallError(f"{self._route.host} gave {len(data)} embeddings for {len(texts)} texts")
                return [entry["embedding"] for entry in sorted(data, key=lambda it: it.get("index", 0))]
        return self.embed(settings, texts[:half], retry) + self.embed(settings, texts[half:], retry)

    def _chat_or_stop(self, body: Mapping[str, Any], retry: RetryPolicy) -> dict[str, Any]:
        """Send a request, and stop the job if requests keep failing whatever their input."""
        try:
            reply = self.send(CHAT, body, retry)
        except (TooLong, Refused, WrongFormat):
            raise
        except CallError:
            with self._lock:
                self._failures_in_a_row += 1
                is_due = self._failures_in_a_row % _FAILURES_IN_A_ROW == 0
            if is_due:
                trivial = {**body, "messages": [{"role": "user", "content": "Say OK."}]}
                try:
                    self.send(CHAT, trivial, replace(retry, retries_per_timeout=0, has_fallback=True))
                except CallError as error:
                    raise Unusable(f"{error} (every request now fails, even a trivial one)") from None
            raise
        self._failures_in_a_row = 0
        return reply

    def send(self, path: str, body: Mapping[str, Any], retry: RetryPolicy) -> dict[str, Any]:
        """Send a request within the job's limits, and again while it fails in a way that may pass."""
        route, size = self.info.route, request_tokens(body)
        failures: Counter[Meaning] = Counter()
        while True:
            concurrency = self._concurrency
            with context.permit("model", concurrency, self._limits.rate_costs(body, size)):
                try:
                    with self._limits.reserve(body, size, retry.timeout):
                        reply = self._exchange(path, body, retry.timeout)
                        self._limits.record(_usage(reply, size))
                    if path == CHAT:
                        errors.check_choice(route, reply["choices"][0])
                    return reply
                except Transient as error:
                    if error.meaning is Meaning.CROWDED:
                        self._concurrency = min(self._concurrency, max(1, concurrency // 2))
                    failures[error.meaning] += 1
                    # The wait keeps its permit, so a server that is struggling gets fewer requests.
                    time.sleep(_seconds_to_wait(error, failures[error.meaning], retry))

    def _exchange(self, path: str, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        """Make one request. The timeout starts again while the server answers those queued ahead of it."""
        counter, most_ahead = f"_answers of {self._route.address}", 2 * self._limits.concurrency
        first = last = context.count(counter, 0)
        future = self._transport.post(path, body, timeout * (most_ahead + 1))
        while True:
            try:
                reply = future.result(timeout)
            except TimeoutError:
                answers = context.count(counter, 0)
                if answers == last or answers - first >= most_ahead:
                    future.cancel()
                    message = f"{self._route.host} did not answer in {timeout:g} s"
                    raise Transient(Meaning.TIMED_OUT, message) from None
                last = answers
            else:
                context.count(counter, 1)
                return reply


class _TruncationCheck:
    """Finds prompts that a server cut to fit its window without saying so, as Ollama does.

    A reply is suspect if the server's count of prompt tokens is well below our estimate, or is the size of a
    window. Tokenizers differ too much for that to be proof. So the prompt is sent again with a little more
    text, for a reply of one token: a server that reads it all now counts more.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._lowest_ratio = _USUAL_RATIO  # that needs no test
        self._longest_whole = 0  # of the prompts that were tested and found whole
        self._cut_at: int | None = None

    def check_request(self, body: Mapping[str, Any]) -> None:
        """Raise `TooLong` for a prompt that is sure to be cut, so that it is not paid for."""
        if self._cut_at and (size := _message_tokens(body)) > 3 * self._cut_at:
            raise self._error(self._cut_at, size)

    def check_reply(self, body: Mapping[str, Any], reply: Mapping[str, Any], retry: RetryPolicy) -> None:
        """Raise `TooLong` if the server answered without reading all of the prompt."""
        info, counted = self._server.info, _prompt_tokens(reply)
        if counted < _SMALLEST_WINDOW or (info.route.is_hosted and not info.route.whole_name):
            return
        size = _message_tokens(body)
        is_ollama = info.software == "ollama" or reply.get("system_fingerprint") == "fp_ollama"
        if not self._is_suspect(counted, size, is_ollama):
            return
        with self._lock:
            if not self._is_suspect(counted, size, is_ollama):
                return
            if counted == self._cut_at or not self._counts_more(body, counted, retry):
                self._cut_at = counted
                raise self._error(counted, size)
            self._longest_whole = max(self._longest_whole, counted)
            self._lowest_ratio = min(self._lowest_ratio, 0.9 * counted / size)

    def _is_suspect(self, counted: int, size: int, is_ollama: bool) -> bool:
        window = self._server.info.window
        sizes = [1 << bits for bits in range(9 if is_ollama else 11, 21)] if is_ollama or not window else []
        if is_ollama and window:
            sizes = [window, window // 2]  # some versions keep only half
        is_window_sized = any(it - 8 <= counted <= it + 4 for it in sizes)
        if counted == self._cut_at or (is_ollama and is_window_sized):
            return True
        return counted > self._longest_whole and (is_window_sized or counted < self._lowest_ratio * size)

    def _counts_more(self, body: Mapping[str, Any], counted: int, retry: RetryPolicy) -> bool:
        *earlier, last = body["messages"]
        padded = {**last, "content": f"{last['content']}\n\n{_PADDING}"}
        limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
        try:
            reply = self._server.send(CHAT, {**body, "messages": [*earlier, padded], limit: 1}, retry)
        except TooLong:
            return True  # this server refuses what does not fit, so it cut nothing
        except CallError as error:
            raise CallError(f"cannot tell whether the server read the whole prompt: {error}") from None
        return _prompt_tokens(reply) > counted + tokens.count(_PADDING) // 2

    def _error(self, counted: int, size: int) -> TooLong:
        return TooLong(
            f"{self._server.info.route.host} cut a prompt of about {size:,} tokens to {counted:,}; "
            "raise its context window, or pass --context-tokens",
            counted,
        )


def _message_tokens(body: Mapping[str, Any]) -> int:
    """Return a low estimate of the tokens in a request's messages."""
    size = sum(len((message.get("content") or "").encode(errors="replace")) for message in body["messages"])
    return min(size // 4, request_tokens({"messages": body["messages"]})) + 1


def _prompt_tokens(reply: Mapping[str, Any]) -> int:
    return int((reply.get("usage") or {}).get("prompt_tokens") or 0)


def _usage(reply: Mapping[str, Any], size: int) -> Usage:
    """Return the server's token counts, or our estimate if it gave none."""
    usage, sent = reply.get("usage") or {}, _prompt_tokens(reply)
    received, total = int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0)
    if sent:
        return Usage(sent, max(received, total - sent))  # some count reasoning only in the total
    if total:
        return Usage(total - received, received)
    return Usage(size, tokens.count(json.dumps(reply["choices"])) if "choices" in reply else 0)


def _seconds_to_wait(error: Transient, tries: int, retry: RetryPolicy) -> float:
    """Return the seconds until the next try, or raise if there is to be none."""
    if error.meaning is Meaning.TIMED_OUT:
        most = retry.retries_per_timeout + 1
    else:
        most = 2 if retry.has_fallback else _TRIES[error.meaning]
    if error.wait and error.wait > _LONGEST_RETRY_AFTER:
        raise Unusable(f"{error} (it asks for a wait of {duration(min(error.wait, 1e7))})") from None
    if tries >= most:
        stops = error.meaning in (Meaning.UNREACHABLE, Meaning.LOADING)
        raise (Unusable if stops else CallError)(
            f"{error} ({tries} tries)" if tries > 1 else str(error)
        ) from None
    if error.meaning is Meaning.TIMED_OUT:
        return 0
    longest = 1 if error.meaning is Meaning.LOADING else _LONGEST_WAIT
    backoff = min(FIRST_WAIT * 2.0 ** min(tries - 1, 20), longest) * random.uniform(0.75, 1)
    # The first Retry-After is trusted. One that did not help, such as 0, must not use up the tries.
    return error.wait if error.wait and tries == 1 else max(error.wait or 0, backoff)
