"""Turns a question into an accepted answer: runs the tools that the model calls, and rejects bad replies."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

from mrtree.errors import CallError
from mrtree.llm.agents import ANSWER, Agent
from mrtree.llm.client.errors import Unusable, WrongFormat
from mrtree.llm.client.routes import Model
from mrtree.llm.client.server import AnswerFormat, RetryPolicy, Server
from mrtree.llm.schema import Mismatch, Schema, conform

Message = dict[str, Any]
# Sends a request's body and returns the first choice. A choice that the function accepts may be stored.
Exchange = Callable[[dict[str, Any], Callable[[Message], bool] | None], Message]

_CUT_OFF = ("length", "max_tokens", "model_length")  # values of finish_reason
_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Question:
    """All that is needed to get one answer from a model, and to judge it."""

    label: str  # for --dry-run: the operation and the level
    model: Model
    messages: tuple[Message, ...] = ()
    schema: Schema | None = None  # without one, the answer is a text
    structured: bool = False  # ask by `response_format`, not by a function call
    conform: Callable[[Any, Schema], Any] = conform  # fits parsed JSON to the schema, or raises `Mismatch`
    check: Callable[[Any], None] | None = None  # raises `Mismatch`
    repair: Callable[[Any], Any] | None = None  # applied to each answer, and to a last one that fails `check`
    tries: int = 3
    agent: Agent | None = None
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    fresh: bool = False  # the answers of earlier runs do not count
    items: int | None = None  # for --dry-run: the length of the lists in the answer, if it is known
    sample: int = 0  # tells apart answers to the same question that are meant to differ

    def body(
        self, messages: list[Message], may_call_tools: bool, format: AnswerFormat | None = None
    ) -> dict[str, Any]:
        """Return a request's body. Without a `format` it is the standard one, by which answers are stored."""
        format = format or ("schema" if self.structured else "function")
        body = {**self.model.settings, "messages": messages}
        offers_tools = may_call_tools or format == "function" or not self.schema
        functions = (
            [it.description for it in self.agent.by_name.values()] if self.agent and offers_tools else []
        )
        if self.schema and format == "schema" and not may_call_tools:
            wanted = {"name": "output", "schema": self.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
            if not self.structured:  # local servers enforce a schema, but do not show it to the model
                system = f"{messages[0]['content']}\n\nAnswer in JSON: {json.dumps(self.schema)}"
                body["messages"] = [{**messages[0], "content": system}, *messages[1:]]
        elif self.schema:
            functions.append({"name": ANSWER, "description": "Give the answer.", "parameters": self.schema})
        if functions:
            body["tools"] = [{"type": "function", "function": function} for function in functions]
            forced: Any = (
                {"type": "function", "function": {"name": ANSWER}} if format == "function" else format
            )
            body["tool_choice"] = "auto" if may_call_tools else forced if self.schema else "none"
        return body


def converse(question: Question, exchange: Exchange, server: Server) -> Any:
    """Exchange messages with the model until it gives an acceptable answer, or raise `CallError`."""
    messages, agent = list(question.messages), question.agent
    formats = _FormatChoice(question, server)
    turns = tool_calls = rejections = 0
    while True:
        may_call = agent is not None and turns + 1 < agent.max_turns and tool_calls < agent.max_tool_calls
        try:
            choice = exchange(
                question.body(messages, may_call, formats.current), _wants_tools if may_call else None
            )
        except WrongFormat as error:
            if agent and (may_call or not question.schema):
                raise Unusable(f"{error} (an agent needs a server that can call functions)") from None
            if not formats.replace_refused():
                raise
            continue
        turns += 1
        choice = _cleaned(choice, question)
        if agent and may_call and _wants_tools(choice):
            calls = _tool_calls(choice)
            messages.append({"role": "assistant", "content": _content(choice), "tool_calls": calls})
            for call in calls:
                tool_calls += 1
                result = _run_tool(agent, call["function"], tool_calls)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            continue
        text, answer = _answer_text(choice), None
        try:
            answer = _parse_answer(question, choice, text)
            formats.worked()
            if question.check:
                question.check(answer)
            return question.repair(answer) if question.repair else answer
        except Mismatch as reason:
            rejections += 1
            if rejections >= question.tries:
                if question.repair and answer is not None:
                    return question.repair(answer)
                tries = f" ({rejections} tries)" if rejections > 1 else ""
                raise CallError(f"{reason}{tries}", f"The last reply: {text}") from None
            is_whole = bool(text) and choice.get("finish_reason") not in _CUT_OFF
            formats.after_rejection(was_prose=is_whole and answer is None and not _tool_calls(choice))
            if is_whole:
                messages.append({"role": "assistant", "content": text})
                messages.append(
                    {"role": "user", "content": f"That is not acceptable: {reason}. Answer again."}
                )
            else:  # some chat templates refuse two messages in a row from the user
                again = f"{messages[-1]['content']}\n\nAn earlier try failed: {reason}. Be much briefer."
                messages[-1] = {**messages[-1], "content": again}


def first_format(question: Question, server: Server) -> AnswerFormat:
    """Return the way in which a question's fields are first asked for."""
    # Ollama and llama.cpp enforce a response format, but let a model ignore a forced function call.
    usual: AnswerFormat = "schema" if server.info.software and not question.agent else "function"
    return "schema" if question.structured else server.answer_format or usual


class _FormatChoice:
    """Chooses how to ask for fields, and moves on from a way that the server refuses or the model ignores."""

    def __init__(self, question: Question, server: Server) -> None:
        self._question, self._server = question, server
        self._refused: set[AnswerFormat] = set()
        self.current = self._first = first_format(question, server)

    def replace_refused(self) -> bool:
        """Move on from a format that the server refused. Return False if none is left."""
        self._refused.add(self.current)
        left = [it for it in get_args(AnswerFormat) if it not in self._refused and self._question.schema]
        self.current = left[0] if left else self.current
        return bool(left)

    def after_rejection(self, was_prose: bool) -> None:
        """Move to a stricter format, if there is one."""
        if self.current == "function" and not self._question.agent and "required" not in self._refused:
            self.current = "required"  # means the same, and some servers ignore a function's name
        elif self.current == "required" and was_prose and "schema" not in self._refused:
            self.current = "schema"

    def worked(self) -> None:
        """Have later questions start with this format, if the first one could not be used."""
        if self.current != self._first and (self._refused or self.current == "schema"):
            self._server.answer_format = self.current


def _cleaned(choice: Message, question: Question) -> Message:
    """Return the choice without the model's reasoning, and with function calls that came as text parsed."""
    message, content = choice.get("message") or {}, _content(choice)
    # Some chat templates write the opening tag themselves. A lone closing tag may also be a quotation.
    if content.startswith("<think>") or not any("</think>" in it["content"] for it in question.messages):
        unfinished = content.startswith("<think>") and "</think>" not in content
        content = "" if unfinished else content.split("</think>", 1)[-1].strip()
    calls = list(message.get("tool_calls") or ())
    if not calls and (question.schema or question.agent):
        written = [] if content.startswith("{") else _TOOL_CALL.findall(content)
        for call in map(_parse_call, written or [_without_fence(content)]):
            if call and (written or call["name"] == ANSWER):
                calls.append({"function": call})
        content = "" if calls or written else content
    return {**choice, "message": {**message, "content": content, "tool_calls": calls}}


def _parse_call(text: str) -> Message | None:
    try:
        call = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    match call:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            return {"name": name, "arguments": arguments}
    return None


def _content(choice: Message) -> str:
    content = (choice.get("message") or {}).get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return str(content).strip()


def _without_fence(text: str) -> str:
    return re.sub(r"\A```\w*\n(.*)```\Z", r"\1", text, flags=re.DOTALL).strip()


def _tool_calls(choice: Message) -> list[Message]:
    """Return the choice's function calls, each with an id and with its arguments as a string."""
    calls = []
    for number, call in enumerate((choice.get("message") or {}).get("tool_calls") or ()):
        arguments = call["function"].get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        function = {"name": call["function"].get("name"), "arguments": arguments}
        calls.append(
            {**call, "id": call.get("id") or f"call_{number}", "type": "function", "function": function}
        )
    return calls


def _wants_tools(choice: Message) -> bool:
    names = {call["function"]["name"] for call in _tool_calls(choice)}
    return bool(names - {ANSWER}) and choice.get("finish_reason") not in _CUT_OFF


def _run_tool(agent: Agent, function: Message, number: int) -> str:
    if number > agent.max_tool_calls:
        return "Error: no more tool calls are allowed. Answer now."
    if not (tool := agent.by_name.get(function["name"])):
        return f"Error: the tools are {', '.join(agent.by_name)}. Answer once you have their results."
    return tool.run(function["arguments"], agent.tool_timeout)


def _answer_text(choice: Message) -> str:
    functions = (call["function"] for call in _tool_calls(choice))
    return str(next((it["arguments"] for it in functions if it["name"] == ANSWER), None) or _content(choice))


def _parse_answer(question: Question, choice: Message, text: str) -> Any:
    """Return a reply's text, or its fields if there is a schema. Raises `Mismatch`."""
    if choice.get("finish_reason") in _CUT_OFF:
        raise Mismatch("the reply was cut off at the token limit")
    if not text:
        raise Mismatch("the reply has no answer in it")
    if (schema := question.schema) is None:
        return text
    bare = _without_fence(text)
    (name, only), *others = schema["properties"].items()
    if not others and only.get("type") == "string" and not _tool_calls(choice) and not bare.startswith("{"):
        return question.conform({name: text}, schema)
    try:
        parsed = json.loads(bare, strict=False)
    except (ValueError, RecursionError) as error:
        raise Mismatch(f"the answer is not JSON ({error})") from None
    return question.conform(parsed, schema)
