"""From a question to an acceptable answer: tool calls are run, and a bad reply is asked for again."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mrtree.errors import CallError
from mrtree.llm.client.agents import ANSWER, Agent
from mrtree.llm.client.routes import Model
from mrtree.llm.client.sending import Patience
from mrtree.llm.schema import Mismatch, Schema, conform

Message = dict[str, Any]
# Sends a request's body, and gives the first choice. A choice that the function accepts may be memoized.
Exchange = Callable[[dict[str, Any], Callable[[Message], bool] | None], Message]


@dataclass(frozen=True)
class Question:
    label: str  # for --dry-run: the operation and the level
    model: Model
    messages: tuple[Message, ...]
    schema: Schema | None = None  # without one, the answer is a text
    structured: bool = False  # ask by `response_format`, not by a function call
    check: Callable[[Any], None] | None = None  # raises `Mismatch`
    mend: Callable[[Any], Any] | None = None  # tidies every answer, and saves a last one that `check` rejects
    tries: int = 3
    agent: Agent | None = None
    patience: Patience = Patience()  # noqa: RUF009
    fresh: bool = False  # the answers of earlier runs do not count
    items: int | None = None  # for --dry-run: the length of the lists in the answer, if it is known
    draw: int = 0  # tells apart answers to the same question that are meant to differ

    def body(self, messages: list[Message], tools_allowed: bool) -> dict[str, Any]:
        body = {**self.model.settings, "messages": messages}
        functions = [tool.description for tool in self.agent.by_name.values()] if self.agent else []
        if self.schema and self.structured:
            wanted = {"name": "output", "schema": self.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        elif self.schema:
            functions.append({"name": ANSWER, "description": "Give the answer.", "parameters": self.schema})
        if functions:
            body["tools"] = [{"type": "function", "function": function} for function in functions]
            last: Any = {"type": "function", "function": {"name": ANSWER}} if self.schema else "none"
            body["tool_choice"] = "auto" if tools_allowed else last
        return body


def converse(question: Question, exchange: Exchange) -> Any:
    messages, agent = list(question.messages), question.agent
    turns = calls = rejections = 0
    while True:
        turns += 1
        allowed = agent is not None and turns < agent.max_turns and calls < agent.max_tool_calls
        body = question.body(messages, allowed)
        if rejections and len(body.get("tools", ())) == 1 and not agent:
            body["tool_choice"] = "required"  # means the same, and llama.cpp ignores a function's name here
        choice = exchange(body, _wants_tools if allowed else None)
        if agent and allowed and _wants_tools(choice):
            wanted = _calls(choice)
            messages.append({"role": "assistant", "content": _content(choice), "tool_calls": wanted})
            for call in wanted:
                calls += 1
                result = _run(agent, call["function"], calls)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            continue
        said, answer = _said(choice), None
        try:
            answer = _answer(question.schema, choice, said)
            if question.check:
                question.check(answer)
            return question.mend(answer) if question.mend else answer
        except Mismatch as reason:
            rejections += 1
            if rejections >= question.tries:
                if question.mend and answer is not None:
                    return question.mend(answer)
                tries = f" ({rejections} tries)" if rejections > 1 else ""
                raise CallError(f"{reason}{tries}", f"The last reply: {said}") from None
            if said and choice.get("finish_reason") != "length":
                messages.append({"role": "assistant", "content": said})
                messages.append(
                    {"role": "user", "content": f"That is not acceptable: {reason}. Answer again."}
                )
            else:  # some chat templates refuse two messages in a row from the user
                again = f"{messages[-1]['content']}\n\nAn earlier try failed: {reason}. Be much briefer."
                messages[-1] = {**messages[-1], "content": again}


def _content(choice: Message) -> str:
    content = (choice.get("message") or {}).get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return re.sub(r"\A\s*<think>.*?</think>", "", content, flags=re.DOTALL).strip()


def _calls(choice: Message) -> list[Message]:
    calls = []
    for number, call in enumerate((choice.get("message") or {}).get("tool_calls") or ()):
        name, arguments = call["function"].get("name"), call["function"].get("arguments") or ""
        function = {
            "name": name,
            "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
        }
        calls.append(
            {**call, "id": call.get("id") or f"call_{number}", "type": "function", "function": function}
        )
    return calls


def _wants_tools(choice: Message) -> bool:
    names = {call["function"]["name"] for call in _calls(choice)}
    return bool(names - {ANSWER}) and choice.get("finish_reason") != "length"


def _run(agent: Agent, function: Message, number: int) -> str:
    if number > agent.max_tool_calls:
        return "Error: no more tool calls are allowed. Answer now."
    if not (tool := agent.by_name.get(function["name"])):
        return f"Error: the tools are {', '.join(agent.by_name)}. Answer once you have their results."
    return tool.run(function["arguments"], agent.tool_timeout)


def _said(choice: Message) -> str:
    answers = (call["function"]["arguments"] for call in _calls(choice) if call["function"]["name"] == ANSWER)
    return str(next(answers, None) or _content(choice))


def _answer(schema: Schema | None, choice: Message, said: str) -> Any:
    if choice.get("finish_reason") == "length":
        raise Mismatch("the reply was cut off at the token limit")
    refusal = (choice.get("message") or {}).get("refusal")
    if refusal or choice.get("finish_reason") == "content_filter":
        raise CallError(f"the model refused: {refusal or 'content filter'}")
    if not said:
        raise Mismatch("the reply has no answer in it")
    if schema is None:
        return said
    bare = re.sub(r"\A```\w*\n(.*)```\Z", r"\1", said, flags=re.DOTALL).strip()
    (name, only), *others = schema["properties"].items()
    if not others and only["type"] == "string" and not _calls(choice) and not bare.startswith("{"):
        return conform({name: said}, schema)
    try:
        return conform(json.loads(bare, strict=False), schema)
    except (ValueError, RecursionError) as error:
        raise Mismatch(f"the answer is not JSON ({error})") from None
