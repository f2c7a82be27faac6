"""What a server's error means: wait, send less, fail this call, or stop the job."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from mrtree.errors import CallError, MrtreeError
from mrtree.llm.client.routes import Route
from mrtree.text import printable, shorten

# The wordings of OpenAI, vLLM, llama.cpp, Anthropic, Gemini, LM Studio and TGI. "Request too large" is
# OpenAI's 429 for one request that is over the account's tokens a minute, which no wait would cure.
_TOO_LONG = re.compile(
    r"context.(length|size|window|limit)|maximum model length|(prompt|input|string).{0,20}too.(long|large)"
    r"|too many (input )?tokens|exceeds the maximum number of tokens|request too large"
    r"|max_new_tokens` must be",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"(?:context (?:length|size|window)|model length|limit|tokens allowed|tokens >)\D{0,12}(\d[\d,]*\d)",
    re.IGNORECASE,
)
_SENT = re.compile(
    r"(?:resulted in|requested|request (?:has )?\(?|token count \(|too long:) ?(\d[\d,]*\d)", re.IGNORECASE
)
_NO_CREDIT = re.compile(r"insufficient_quota|billing_hard_limit|credit balance is too low", re.IGNORECASE)


class TooLong(CallError):
    """The prompt does not fit. `limit` and `sent` are in the server's own tokens, where it told them."""

    def __init__(self, message: str, limit: int | None = None, sent: int | None = None) -> None:
        super().__init__(message)
        self.limit = limit
        self.sent = sent


class Transient(Exception):
    """The same request may succeed later."""

    def __init__(
        self,
        kind: Literal["busy", "broken", "unreachable", "timeout"],
        message: str,
        wait: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.wait = wait


class Unusable(MrtreeError):
    """No call to this model can succeed until someone acts."""


def meaning(route: Route, status: int, body: Any, headers: Mapping[str, str]) -> Exception:
    fields = body if isinstance(body, dict) else {}
    said = route.redact(str(fields.get("message") or body or ""))
    everything = f"{fields.get('type')} {fields.get('code')} {said}"
    message = f"{route.host} answered {status}: {shorten(printable(said), 400)}"
    if status in (401, 403):
        # A server quotes the start and end of a bad key, which `redact` cannot know for one.
        return Unusable(re.sub(r"\S*\*{3}\S*", "[key]", message) + " (check the API key)")
    if status == 402 or _NO_CREDIT.search(everything):
        return Unusable(f"{message} (the account's quota is used up)")
    if status in (404, 405, 501):
        return Unusable(f"{message} (check the model's name, {route.model}, and that --api-base ends in /v1)")
    if status == 413 or _TOO_LONG.search(everything):
        limit = fields.get("n_ctx") or _number(_LIMIT, said)
        return TooLong(message, limit, fields.get("n_prompt_tokens") or _number(_SENT, said))
    if status in (408, 409, 429) or status >= 500:
        return Transient("busy" if status == 429 else "broken", message, _wait(headers))
    return CallError(message)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(match[1].replace(",", "")) if match else None


def _wait(headers: Mapping[str, str]) -> float | None:
    for header, seconds in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[header]) * seconds)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
