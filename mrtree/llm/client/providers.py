"""One request to one provider, in OpenAI's format, with no retry. Errors become `refusals`.

The clients are slow to import, so only a process that makes a call imports them.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mrtree.llm.client.refusals import Transient, meaning
from mrtree.llm.client.routes import Route
from mrtree.text import printable, shorten

if TYPE_CHECKING:
    import openai

CHAT = "/chat/completions"
EMBEDDINGS = "/embeddings"

# What llama.cpp (under "meta"), vLLM, OpenRouter and Groq call it in their lists of models.
_WINDOW_FIELDS = ("n_ctx", "max_model_len", "context_length", "context_window")

_lock = threading.Lock()
_clients: dict[Route, openai.OpenAI] = {}


def post(route: Route, path: str, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    if route.kind == "litellm":
        return _through_litellm(route, path, body, timeout)
    client = _client(route)
    import httpx2
    import openai

    try:
        # `post` leaves out the SDK's conversion to and from typed objects, which is most of its CPU time.
        limits = httpx2.Timeout(timeout, connect=min(timeout, 10))
        text = client.post(
            path, cast_to=str, body={"model": route.model, **body}, options={"timeout": limits}
        )
    except openai.APIStatusError as error:
        raise meaning(route, error.status_code, error.body, error.response.headers) from None
    except openai.APIConnectionError as error:
        cause = route.redact(str(error.__cause__ or error))
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            raise Transient("unreachable", f"cannot reach {route.host}: {cause}") from None
        if isinstance(error, openai.APITimeoutError):
            raise Transient("timeout", f"{route.host} did not answer in {timeout:g} s") from None
        raise Transient("broken", f"the connection to {route.host} broke: {cause}") from None
    return _reply(route, text, "choices" if path == CHAT else "data")


def _reply(route: Route, text: str, needed: str) -> dict[str, Any]:
    try:
        reply = json.loads(text)
    except ValueError:
        reply = None
    match reply:
        case dict() if isinstance(reply.get(needed), list) and reply[needed]:
            return reply
        case {"error": {"code": int(status)} as error}:  # a gateway that had already sent its 200
            raise meaning(route, status, error, {})
    shown = shorten(printable(route.redact(text)), 200)
    raise Transient("broken", f"{route.host} answered with something other than OpenAI's format: {shown}")


def stated_window(route: Route) -> int | None:
    """The model's window, if its server tells it."""
    if route.kind == "litellm":
        try:
            return int(_litellm().get_model_info(route.model)["max_input_tokens"])
        except Exception:  # a plain Exception, for a model that is not in its table
            return None
    if route.is_openai or route.kind in ("azure", "ollama"):
        return None
    client = _client(route)
    import openai

    try:
        listed = json.loads(client.get("/models", cast_to=str, options={"timeout": 10}))["data"]
        [entry] = [entry for entry in listed if entry["id"] == route.model] or listed
        fields = {**entry, **(entry.get("meta") or {})}
        return next((int(fields[name]) for name in _WINDOW_FIELDS if fields.get(name)), None)
    except (openai.APIError, LookupError, TypeError, ValueError):
        return None


def _client(route: Route) -> openai.OpenAI:
    with _lock:
        if route not in _clients:
            _clients[route] = _connect(route)
        return _clients[route]


def _connect(route: Route) -> openai.OpenAI:
    import openai

    if route.kind == "gguf":
        from mrtree.llm.client.embedded import serve

        base, key = serve(route.model)
        route = replace(route, base=base, key=key)
    common: dict[str, Any] = {"max_retries": 0, "default_headers": dict(route.headers)}
    if route.kind == "azure":
        version = route.version or "2024-10-21"
        return openai.AzureOpenAI(
            azure_endpoint=str(route.base), api_key=route.key, api_version=version, **common
        )
    return openai.OpenAI(base_url=route.base, api_key=route.key or "none", **common)


def _litellm() -> Any:
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or its import fetches a table
    with _lock:
        import litellm

    litellm.suppress_debug_info = True
    return litellm


def missing_keys(model: str) -> list[str]:
    found = _litellm().validate_environment(model)
    return [] if found["keys_in_environment"] else list(found["missing_keys"])


def _through_litellm(route: Route, path: str, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    litellm = _litellm()
    call = litellm.completion if path == CHAT else litellm.embedding
    given = {"api_base": route.base, "api_key": route.key, "extra_headers": dict(route.headers)}
    addressing = {name: value for name, value in given.items() if value}
    try:
        return dict(
            call(model=route.model, timeout=timeout, max_retries=0, **addressing, **body).model_dump()
        )
    except litellm.Timeout:
        raise Transient("timeout", f"{route.host} did not answer in {timeout:g} s") from None
    except Exception as error:  # its errors share no base class of its own
        headers = getattr(error, "litellm_response_headers", None) or {}
        raise meaning(route, getattr(error, "status_code", 400), str(error), headers) from None
