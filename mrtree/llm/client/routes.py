"""Finds the server, the key and the settings that a model's name stands for. It opens no connection."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from mrtree.errors import MrtreeError, UsageError
from mrtree.llm import extras

LOCAL_EMBEDDINGS = "sentence-transformer"

_OPENAI = "https://api.openai.com/v1"
_COMPATIBLE = ("openai", "hosted_vllm", "lm_studio", "litellm_proxy")
_LITELLM = (
    "anthropic bedrock cerebras cohere databricks deepseek fireworks_ai gemini groq mistral openrouter "
    "perplexity together_ai vertex_ai voyage xai azure_ai"
)
ADDRESS_SETTINGS = ("api_base", "base_url", "api_key", "api_version", "extra_headers")
RESERVED_SETTINGS = (
    "model",
    "messages",
    "stream",
    "n",
    "tools",
    "tool_choice",
    "response_format",
    "num_retries",
    "timeout",
)


@dataclass(frozen=True)
class Route:
    """Where a model is served, and how to sign in there."""

    kind: Literal["openai", "azure", "ollama", "litellm", "gguf", "onnx"]
    model: str  # as its server knows it
    base: str | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)
    version: str | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # The name as it was written, if what was taken for a provider's prefix may be part of the model's id.
    whole_name: str | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether this is a provider's own service, which lists no windows and refuses a long prompt."""
        return self.base == _OPENAI or self.kind in ("azure", "litellm")

    @property
    def address(self) -> str:
        """The server's URL without a password or a query. Answers are stored under it."""
        prefix = self.model.partition("/")[0].upper()
        from_litellm = self.kind == "litellm" and _variable(f"{prefix}_API_BASE", f"{prefix}_BASE_URL")
        parts = urlsplit(self.base or from_litellm or "")
        return parts._replace(netloc=parts.netloc.rpartition("@")[2].lower(), query="").geturl()

    @property
    def other_name(self) -> str:
        """The end of a message: how to send the whole name to the server, if that may have been meant."""
        return (
            f" (if {self.host} knows it by this id, write openai/{self.whole_name})"
            if self.whole_name
            else ""
        )

    def as_listed(self) -> Route:
        """Return the route for a server that lists the whole name as a model's id."""
        key = self.key or _variable("OPENAI_API_KEY")
        return replace(self, kind="openai", model=str(self.whole_name), key=key, whole_name=None)

    @property
    def host(self) -> str:
        """The server's name for messages, without a password, a path or a query."""
        return urlsplit(self.base).netloc.rpartition("@")[2] if self.base else self.model

    def redact(self, text: str) -> str:
        """Replace every key and password that the text may quote."""
        keys = (value for name, value in os.environ.items() if name.endswith("_API_KEY"))
        password = self.base and urlsplit(self.base).password
        for secret in (self.key, password, *dict(self.headers).values(), *keys):
            if secret and len(secret) >= 6:  # a shorter one stands in for no key, and may be a common word
                text = text.replace(secret, "[key]")
        return text

    def check(self) -> None:
        """Raise if an extra, a file, an address or a key is missing."""
        if self.kind in ("gguf", "onnx"):
            extras.need("local", f"the model {self.model}")
            if self.model != LOCAL_EMBEDDINGS and not os.path.isfile(self.model):
                raise MrtreeError(f"there is no model file {self.model}")
        elif self.kind == "litellm":
            extras.need("litellm", f"the model {self.model}{self.other_name}")
        elif not self.base:
            raise MrtreeError(f"the model azure/{self.model} needs AZURE_API_BASE or --api-base")
        elif not self.key and self.kind == "azure":
            raise MrtreeError(f"the model azure/{self.model} needs AZURE_API_KEY")
        elif not self.key and self.base == _OPENAI:
            raise MrtreeError(
                f"the model {self.model} needs OPENAI_API_KEY, or --api-base for a server of your own"
            )
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise MrtreeError(f"the API key for {self.host} has a character that no key has")


@dataclass(frozen=True)
class Model:
    """A model, with the settings that go in each request to it."""

    route: Route
    settings: Mapping[str, Any]
    identity: Any  # what an answer depends on, apart from the server

    @property
    def version(self) -> Any:
        """All that this model's answers depend on, for a stage's version."""
        return self.identity, self.route.address


def find(name: str, settings: Mapping[str, Any], forced_base: str | None, base: str | None) -> Model:
    """Return the model that a name stands for. `forced_base` is --api-base, and `base` the pipeline's."""
    base = forced_base or settings.get("api_base") or settings.get("base_url") or base
    key = settings.get("api_key")
    if isinstance(key, str) and key.startswith("os.environ/"):
        key = _variable(key.partition("/")[2])
    kind, model, base, key = _address(name, base, key)
    if base and not _is_url(base):
        raise UsageError(f"the address of the model {name} must be like http://127.0.0.1:8080/v1")
    version = settings.get("api_version") or _variable("AZURE_API_VERSION", "OPENAI_API_VERSION")
    headers = dict(settings.get("extra_headers") or {})
    for header, variable in ("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID"):
        if kind == "openai" and (value := _variable(variable)):
            headers.setdefault(header, value)
    base = base and base.rstrip("/")
    is_ambiguous = base not in (None, _OPENAI) and (kind == "litellm" or name.startswith("openai/"))
    route = Route(
        kind,
        model,
        base,
        key,
        version if kind == "azure" else None,
        tuple(headers.items()),
        name if is_ambiguous else None,
    )
    body = {setting: value for setting, value in settings.items() if setting not in ADDRESS_SETTINGS}
    if kind != "litellm":
        body.pop("drop_params", None)  # asks litellm to leave out what a provider lacks; these lack nothing
        extra = body.pop("extra_body", None) or {}
        if not isinstance(extra, Mapping) or not extra.keys().isdisjoint(RESERVED_SETTINGS):
            raise UsageError(f"extra_body must be a JSON object with none of {', '.join(RESERVED_SETTINGS)}")
        body.update(extra)
    is_file = kind in ("gguf", "onnx") and os.path.isfile(model)
    stamp = (os.path.getsize(model), os.path.getmtime(model)) if is_file else None
    return Model(route, body, (model, stamp, sorted(body.items())))


def _address(name: str, base: str | None, key: str | None) -> tuple[Any, str, str | None, str | None]:
    """Return the kind of route, the model's name at its server, the server's address and the key."""
    prefix, slash, rest = name.partition("/")
    if name.lower().endswith((".gguf", ".onnx")) and not (slash and prefix in _COMPATIBLE):
        path = os.path.expanduser(name)
        if os.path.exists(path) or not (base or _variable("OPENAI_BASE_URL")):  # llama.cpp names models so
            return name[-4:].lower(), os.path.abspath(path), None, None
    if name == LOCAL_EMBEDDINGS:
        return "onnx", name, None, None
    if slash and prefix == "azure":
        base = base or _variable("AZURE_API_BASE", "AZURE_OPENAI_ENDPOINT")
        return "azure", rest, base, key or _variable("AZURE_API_KEY", "AZURE_OPENAI_API_KEY")
    if slash and prefix in ("ollama", "ollama_chat"):
        base = base or _variable("OLLAMA_API_BASE") or "http://127.0.0.1:11434"
        return "ollama", rest, base.rstrip("/").removesuffix("/v1") + "/v1", key
    if slash and prefix in _LITELLM.split():
        return "litellm", name, base, key
    if slash and prefix in _COMPATIBLE[1:]:
        base = base or _variable(f"{prefix.upper()}_API_BASE")
        key = key or _variable(f"{prefix.upper()}_API_KEY")
        if not base:
            raise UsageError(f"the model {name} needs --api-base")
        return "openai", rest, base, key
    base = base or _variable("OPENAI_BASE_URL", "OPENAI_API_BASE")
    if slash and prefix == "openai":
        name = rest
    elif (not base or base.rstrip("/") == _OPENAI) and (slash or name.startswith(("claude", "gemini"))):
        return "litellm", name, None, key
    return "openai", name, base or _OPENAI, key or _variable("OPENAI_API_KEY")


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
