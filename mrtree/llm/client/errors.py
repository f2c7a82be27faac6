"""The table that says what a server's reply means, and an exception for each meaning.

Servers disagree about status codes: a bad key may be a 400, and one flagged document a 403. So a row of
`RULES` matches on the status and the words together, and the first row that matches decides.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Container, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from mrtree.errors import CallError, MrtreeError
from mrtree.llm.client.routes import Route
from mrtree.text import printable, shorten


class Meaning(Enum):
    """What to do after a request that gave no answer."""

    TOO_LONG = auto()  # send less
    SLOW_DOWN = auto()  # wait, and send it again
    CROWDED = auto()  # the same, with fewer requests at once
    LOADING = auto()  # wait until the model is loaded
    TRY_AGAIN = auto()
    UNREACHABLE = auto()  # try again, and then stop the job
    TIMED_OUT = auto()
    WRONG_FORMAT = auto()  # ask for the fields in another way
    INPUT_REFUSED = auto()  # fail the document that caused it
    REQUEST_FAILED = auto()  # fail this call
    JOB_STOPS = auto()  # blame no input


class ReplyRule(NamedTuple):
    """A row of the table. `words` is a regular expression, searched for in the reply's error."""

    name: str
    statuses: Container[int]
    words: str
    meaning: Meaning
    advice: str = ""


_FAILED, _CLIENT_ERROR = range(400, 600), range(400, 500)
_KEY, _QUOTA = "check the API key", "the account's quota is used up"

RULES = (
    # With status 200, the words are the reply's finish_reason.
    ReplyRule("filtered reply", [200], r"^(content_filter|refusal|safety)$", Meaning.INPUT_REFUSED),
    ReplyRule("broken-off reply", [200], r"error|abort|cancel|insufficient_system", Meaning.TRY_AGAIN),
    ReplyRule(
        "filtered prompt",
        (400, 403, 422, 451),
        r"content.?(filter|policy|management)|moderation|flagged|data_inspection_failed|prohibited.content",
        Meaning.INPUT_REFUSED,
    ),
    ReplyRule("no access", (401, 403), "", Meaning.JOB_STOPS, _KEY),
    ReplyRule(
        "bad key",
        [400],
        r"api.?key.{0,12}(not valid|invalid|expired)|(invalid|incorrect).api.?key",
        Meaning.JOB_STOPS,
        _KEY,
    ),
    ReplyRule("payment required", [402], "", Meaning.JOB_STOPS, _QUOTA),
    ReplyRule(
        "no credit",
        _CLIENT_ERROR,
        r"insufficient_quota|billing_hard_limit|credit balance is too low|specified API usage limits",
        Meaning.JOB_STOPS,
        _QUOTA,
    ),
    ReplyRule(
        "no such model",
        (404, 405, 501),
        "",
        Meaning.JOB_STOPS,
        "check the model's name, {model}, and that --api-base ends in /v1",
    ),
    # One request is over the account's tokens a minute, which no wait would cure.
    ReplyRule("over the rate by itself", [429], "request too large", Meaning.TOO_LONG),
    ReplyRule("rate limit", (429, 529), "", Meaning.SLOW_DOWN),
    ReplyRule("throttled", _FAILED, r"throttl|tokens.per.(minute|day)|please wait before", Meaning.SLOW_DOWN),
    ReplyRule("model is loading", [503], r"loading model|model.{0,40}loading", Meaning.LOADING),
    # llama-server's slots share one context, and other requests have filled it.
    ReplyRule("shared context is full", [500], r"context size has been exceeded|kv.cache", Meaning.CROWDED),
    ReplyRule("body too large", [413], "", Meaning.TOO_LONG),
    ReplyRule(
        "prompt too long",
        _FAILED,
        r"context.(length|size|window|limit)|maximum model length"
        r"|(prompt|input|string).{0,20}too.(long|large)"
        r"|too many (input )?tokens|exceeds the maximum number of tokens|request too large"
        r"|max_new_tokens` must be",
        Meaning.TOO_LONG,
    ),
    ReplyRule("batch too large", (400, 422), r"batch.size|in one batch", Meaning.TOO_LONG),
    ReplyRule(
        "answer format",
        (400, 422, 500),
        r"tool.choice|tool-call-parser|support (tools|function)|tools param|response_format|json_schema",
        Meaning.WRONG_FORMAT,
    ),
    ReplyRule("server error", (408, 409, *range(500, 600)), "", Meaning.TRY_AGAIN),
    ReplyRule("other error", range(201, 1000), "", Meaning.REQUEST_FAILED),
)

_LIMIT = r"(?:context (?:length|size|window)|model length|limit|tokens allowed|tokens >)\D{0,12}(\d[\d,]*\d)"
_SENT = r"(?:resulted in|requested|request (?:has )?\(?|token count \(|too long:) ?(\d[\d,]*\d)"


class TooLong(CallError):
    """The request does not fit. `limit` and `sent` are in the server's own tokens, if it gave them."""

    def __init__(self, message: str, limit: int | None = None, sent: int | None = None) -> None:
        super().__init__(message)
        self.limit = limit
        self.sent = sent


class Refused(CallError):
    """A content filter, or the model itself, refused something in the prompt."""


class WrongFormat(CallError):
    """The server does not support this way of asking for fields."""


class Transient(Exception):
    """The same request may succeed later. `wait` is the server's Retry-After, in seconds."""

    def __init__(self, meaning: Meaning, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.meaning = meaning
        self.wait = wait


class Unusable(MrtreeError):
    """No call to this model can succeed until the user acts."""


def rule_for(status: int, words: str) -> ReplyRule | None:
    """Return the first rule that matches a reply, or None for a good one."""
    matching = (it for it in RULES if status in it.statuses and re.search(it.words, words, re.IGNORECASE))
    return next(matching, None)


def error_for(route: Route, status: int, body: Any, headers: Mapping[str, str]) -> Exception:
    """Return the exception for a failed request. `body` is the reply's JSON, or else its text."""
    fields = _error_fields(body)
    text = route.redact(str(fields.get("message") or body or ""))
    words = f"{fields.get('type')} {fields.get('code')} {text}"
    rule = rule_for(status if status in _FAILED else 400, words)
    assert rule
    # A server quotes the start and end of a bad key, which `redact` cannot recognise.
    shown = re.sub(r"\S*\*{3}\S*", "[key]", shorten(printable(text), 400))
    advice = f" ({rule.advice.format(model=route.model)})" if rule.advice else ""
    message = f"{route.host} answered {status}: {shown}{advice}"
    if rule.meaning is Meaning.TOO_LONG:
        limit = fields.get("n_ctx") or _number(_LIMIT, text)
        return TooLong(message, limit, fields.get("n_prompt_tokens") or _number(_SENT, text))
    return _exception(rule.meaning, message, _retry_after(headers))


def check_choice(route: Route, choice: Mapping[str, Any]) -> None:
    """Raise if a reply with status 200 was refused, or was broken off by the server."""
    if refusal := (choice.get("message") or {}).get("refusal"):
        raise Refused(f"the model refused: {shorten(printable(str(refusal)), 400)}")
    reason = str(choice.get("finish_reason") or "")
    if not (rule := rule_for(200, reason or "error" * bool(choice.get("error")))):
        return
    if rule.meaning is Meaning.INPUT_REFUSED:
        raise Refused("the model refused: content filter")
    cause = route.redact(str(_error_fields(choice).get("message") if choice.get("error") else reason))
    raise _exception(rule.meaning, f"{route.host} broke off its reply: {shorten(printable(cause), 400)}")


def _exception(meaning: Meaning, message: str, wait: float | None = None) -> Exception:
    match meaning:
        case Meaning.JOB_STOPS:
            return Unusable(message)
        case Meaning.INPUT_REFUSED:
            return Refused(message)
        case Meaning.WRONG_FORMAT:
            return WrongFormat(message)
        case Meaning.REQUEST_FAILED:
            return CallError(message)
    return Transient(meaning, message, wait)


def _error_fields(body: Any) -> Mapping[str, Any]:
    """Find the error's `message`, `type` and `code` in whatever the server wrapped them in."""
    match body:
        case [first, *_]:
            return _error_fields(first)
        case {"error": dict() as inner}:
            return inner
        case {"error": str(message)} | {"detail": str(message)} if "message" not in body:
            return {"message": message}
        case dict():
            return {"message": json.dumps(body), **body}
    return {}


def _number(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text, re.IGNORECASE)
    return int(match[1].replace(",", "")) if match else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for header, seconds in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[header]) * seconds)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
