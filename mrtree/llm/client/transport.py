"""Sends one request, in OpenAI's format, over HTTP or through litellm, or runs it in this process.

Nothing here retries. The libraries are slow to import, so each is imported when it is first used. HTTP
requests run on an event loop, which lets the caller decide how long to wait, and close the connection when
it gives up.
"""

from __future__ import annotations

import asyncio
import json
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from mrtree.llm.client.errors import Meaning, Transient, Unusable, error_for
from mrtree.llm.client.routes import LOCAL_EMBEDDINGS, Route
from mrtree.text import printable, shorten

if TYPE_CHECKING:
    import httpx2

CHAT = "/chat/completions"
EMBEDDINGS = "/embeddings"

_CONNECT_SECONDS = 10
_MINILM = "Xenova/all-MiniLM-L6-v2"
_MINILM_TOKENS = 256  # the length that it was trained on
_ONNX_BATCH = 32


class Transport:
    """The connections of one process to one route. It can be used from any thread."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._idle: list[httpx2.AsyncClient] = []
        self._tls: Any = None
        self._azure: Any = None
        self._llama: Any = None  # llama.cpp's server, which stops when it is collected
        self._encoder: tuple[Any, Any] | None = None

    def post(self, path: str, body: Mapping[str, Any], longest: float) -> Future[dict[str, Any]]:
        """Start a request. The caller cancels it when it gives up, which is within `longest` seconds."""
        if self._route.kind == "litellm":
            return _in_thread(partial(self._through_litellm, path, body, longest))
        return self._start(self._post(self._served_route(), path, body))

    def ask(self, path: str, body: Mapping[str, Any] | None = None, timeout: float = 10) -> Any:
        """Return the JSON or text at a path, by GET or, with a body, by POST. `..` leaves the base's /v1."""
        future = self._start(self._request(self._served_route(), path, body))
        try:
            return future.result(timeout)
        except TimeoutError:
            future.cancel()
            raise Transient(Meaning.TIMED_OUT, f"{self._route.host} did not answer") from None

    def _start(self, request: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._lock:
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_loop, args=(self._loop, self._idle), daemon=True).start()
                weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False
        return asyncio.run_coroutine_threadsafe(request, self._loop)

    async def _post(self, route: Route, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        reply = await self._request(route, path, {"model": route.model, **body})
        match reply:
            case {"choices": [dict(), *_]} if path == CHAT:
                return dict(reply)
            case {"data": [dict(), *_]} if path == EMBEDDINGS:
                return dict(reply)
            case {"error": {"code": int(status)}}:  # from a gateway that had already sent its 200
                raise error_for(route, status, reply, {})
        shown = shorten(printable(route.redact(str(reply))), 200)
        raise Transient(
            Meaning.TRY_AGAIN, f"{route.host} answered with something other than OpenAI's format: {shown}"
        )

    async def _request(self, route: Route, path: str, body: Mapping[str, Any] | None) -> Any:
        import httpx2

        try:
            response = await (self._azure_post if route.kind == "azure" else self._http)(route, path, body)
        except httpx2.RequestError as error:
            raise _connection_error(route, error) from None
        try:
            reply = json.loads(response.content)
        except ValueError:
            reply = response.text
        if not response.is_success:
            raise error_for(route, response.status_code, reply, response.headers)
        return reply

    async def _http(self, route: Route, path: str, body: Mapping[str, Any] | None) -> httpx2.Response:
        import httpx2

        # Each request in flight has a client of its own, since one pool slows down with many connections.
        self._tls = self._tls or httpx2.create_ssl_context()
        timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
        client = self._idle.pop() if self._idle else httpx2.AsyncClient(verify=self._tls, timeout=timeout)
        base = urlsplit(str(route.base))
        url = base._replace(path=os.path.normpath(base.path + path)).geturl()
        headers = httpx2.Headers({"Authorization": f"Bearer {route.key or 'none'}"})
        headers.update(dict(route.headers))
        try:
            method = "GET" if body is None else "POST"
            return await client.request(method, url, json=body, headers=headers, follow_redirects=True)
        finally:
            self._idle.append(client)

    async def _azure_post(self, route: Route, path: str, body: Mapping[str, Any] | None) -> httpx2.Response:
        """Send a request through OpenAI's SDK, which knows Azure's URLs and ways of signing in."""
        import httpx2
        import openai

        self._azure = self._azure or openai.AsyncAzureOpenAI(
            azure_endpoint=str(route.base),
            api_key=route.key,
            api_version=route.version or "2024-10-21",
            default_headers=dict(route.headers),
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            max_retries=0,
        )
        try:
            response: httpx2.Response = await self._azure.post(path, cast_to=httpx2.Response, body=body)
        except openai.APIStatusError as error:
            return error.response
        except openai.APIConnectionError as error:
            raise _connection_error(route, error.__cause__ or error) from None
        return response

    def _through_litellm(self, path: str, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        route, litellm = self._route, import_litellm()
        call = litellm.completion if path == CHAT else litellm.embedding
        given = {"api_base": route.base, "api_key": route.key, "extra_headers": dict(route.headers)}
        addressing = {name: value for name, value in given.items() if value}
        try:
            reply = call(model=route.model, timeout=timeout, max_retries=0, **addressing, **body)
        except Exception as error:  # litellm's errors share no base class of its own
            # litellm reports a failed connection as a 500. The HTTP library's own error is behind it.
            cause: BaseException | None = error
            while cause and not any(it.__name__ == "TransportError" for it in type(cause).__mro__):
                cause = cause.__cause__ or cause.__context__
            if cause:
                raise _connection_error(route, cause) from None
            headers = getattr(error, "litellm_response_headers", None) or {}
            raise error_for(route, getattr(error, "status_code", 400), str(error), headers) from None
        return dict(reply.model_dump())

    def _served_route(self) -> Route:
        """Return the route to connect to. For a GGUF file, start llama.cpp's server on 127.0.0.1 first."""
        with self._lock:
            if self._route.kind == "gguf" and not self._llama:
                import xllamacpp

                key = secrets.token_hex(16)  # keeps the machine's other users out
                params = xllamacpp.CommonParams()
                params.model.path, params.hostnames, params.port = self._route.model, ["127.0.0.1"], 0
                params.api_keys, params.n_parallel, params.verbosity = [key], 1, 1
                try:
                    self._llama = xllamacpp.Server(params)
                except Exception as error:
                    raise Unusable(f"cannot load {self._route.model}: {error}") from None
                self._route = replace(self._route, base=f"{self._llama.listening_address}/v1", key=key)
            return self._route

    def embed_with_onnx(self, texts: Sequence[str]) -> list[list[float]]:
        """Return, for each text, the mean of the ONNX model's first output over its tokens."""
        import numpy

        vectors = []
        with self._lock:
            tokenizer, model = self._encoder = self._encoder or _load_encoder(self._route.model)
            for start in range(0, len(texts), _ONNX_BATCH):
                encoded = tokenizer.encode_batch(list(texts[start : start + _ONNX_BATCH]))
                mask = numpy.array([text.attention_mask for text in encoded], numpy.int64)
                ids = numpy.array([text.ids for text in encoded], numpy.int64)
                arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
                states = model.run(None, {it.name: arrays[it.name] for it in model.get_inputs()})[0]
                vectors += ((states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)).tolist()
        return vectors


def import_litellm() -> Any:
    """Import litellm, set up to fetch and print nothing."""
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    litellm.suppress_debug_info = True
    return litellm


def _run_loop(loop: asyncio.AbstractEventLoop, clients: list[httpx2.AsyncClient]) -> None:
    loop.run_forever()
    for client in clients:
        with suppress(Exception):
            loop.run_until_complete(client.aclose())
    loop.close()


def _in_thread(call: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _connection_error(route: Route, error: BaseException) -> Transient:
    """Translate an error of httpx2, or of httpx, whose classes have the same names."""
    cause = route.redact(str(error) or type(error).__name__)
    if type(error).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError"):
        return Transient(Meaning.UNREACHABLE, f"cannot reach {route.host}: {cause}")
    return Transient(Meaning.TRY_AGAIN, f"the connection to {route.host} broke: {cause}")


def _load_encoder(model: str) -> tuple[Any, Any]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        if model == LOCAL_EMBEDDINGS:
            weights, words = (hf_hub_download(_MINILM, it) for it in ("onnx/model.onnx", "tokenizer.json"))
        else:
            weights, words = model, os.path.join(os.path.dirname(model), "tokenizer.json")
        tokenizer = Tokenizer.from_file(words)
        session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise Unusable(f"cannot load the embedding model {model}: {error}") from None
    tokenizer.enable_truncation(_MINILM_TOKENS)
    tokenizer.enable_padding()
    return tokenizer, session
