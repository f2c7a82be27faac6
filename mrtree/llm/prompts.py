"""How one operation puts a prompt to its model: the system message, `validate` rules and gleaning."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mrtree.errors import CallError
from mrtree.llm import schema
from mrtree.llm.client import ModelClient, sendable
from mrtree.llm.client.conversation import Message, Question
from mrtree.llm.client.limits import request_tokens
from mrtree.llm.client.routes import Model
from mrtree.llm.templates import Expression, Template

SCRATCHPAD = "updated_scratchpad"

_SCRATCHPAD_USE = (
    f"The inputs come in batches, and later batches will not show this one. In {SCRATCHPAD}, keep any notes "
    "that they will need and that the answer has no place for, such as running counts. Your notes so far:"
)
_VERDICT = schema.record({"should_refine": {"type": "boolean"}, "improvements": {"type": "string"}})


@dataclass(frozen=True)
class Reviewer:
    """The settings of gleaning, in which a model reviews an answer and the first model then improves it."""

    rounds: int
    prompt: Template
    condition: Expression | None
    model: Model


@dataclass(frozen=True)
class Prompter:
    """Asks one operation's prompts, each with the same model, schema and checks."""

    client: ModelClient
    question: Question  # without its messages
    system: str
    rules: tuple[Expression, ...] = ()
    reviewer: Reviewer | None = None
    verbose: bool = False

    @property
    def window(self) -> int:
        """The model's context window, in tokens."""
        return self.client.window(self.question.model)

    @property
    def overhead(self) -> int:
        """The number of tokens in a request with an empty prompt."""
        return request_tokens(self.question.body(list(self._messages("", None)), True))

    def room_in(self, window: int) -> int:
        """Return how many tokens a request may have, leaving room in the window for its reply."""
        settings = self.question.model.settings
        reply = settings.get("max_tokens") or settings.get("max_completion_tokens")
        return window - int(min(reply, window // 2) if reply else min(window // 4, 8192))

    def ask(
        self,
        prompt: str,
        known: Mapping[str, Any] | None = None,
        scratchpad: str | None = None,
        **changes: Any,
    ) -> Any:
        """Return the model's answer to a prompt. `changes` replace fields of the `Question`.

        Rules see the answer as `output`, merged over the `known` fields. With a `scratchpad`, the answer
        has the new one under `SCRATCHPAD`.
        """
        question = replace(self.question, messages=self._messages(prompt, scratchpad), **changes)
        if scratchpad is not None and question.schema:
            fields = {**question.schema["properties"], SCRATCHPAD: {"type": "string"}}
            question = replace(question, schema=schema.record(fields))
        if self.rules:
            question = replace(question, check=lambda answer: self.validate(answer, known))
        answer = self.client.answer(question)
        if self.reviewer:
            answer = self._glean(self.reviewer, question, answer, lambda answer: _output(answer, known))
        if self.verbose:
            print(f"{question.label}: {json.dumps(answer, ensure_ascii=False)}")
        return answer

    def validate(self, answer: Any, known: Mapping[str, Any] | None) -> None:
        """Raise `Mismatch` if the answer fails one of the `validate` rules."""
        for rule in self.rules:
            try:
                if rule(output=_output(answer, known), input=known):
                    continue
                cause = ""
            except CallError as error:
                cause = f" ({str(error).removeprefix(f'{rule.location}: ')})"
            raise schema.Mismatch(f"the answer fails the rule {rule.source}{cause}")

    def _messages(self, prompt: str, scratchpad: str | None) -> tuple[Message, ...]:
        system = self.system
        if scratchpad is not None and self.question.schema:
            system += f"\n\n{_SCRATCHPAD_USE}\n{scratchpad or '(none yet)'}"
        return _message("system", system), _message("user", prompt)

    def _glean(
        self, reviewer: Reviewer, question: Question, answer: Any, output: Callable[[Any], Any]
    ) -> Any:
        """Have the reviewer judge the answer, and the model improve it, for up to its number of rounds."""
        for turn in range(reviewer.rounds):
            if reviewer.condition and not reviewer.condition(output=output(answer)):
                break
            said = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
            thread = (*question.messages, _message("assistant", said))
            review = (
                f"{reviewer.prompt.render(output=output(answer))}\n\nJudge the answer above by this. "
                "Say whether it should be refined and, if so, what the improvements are."
            )
            verdict = self.client.answer(
                replace(
                    question,
                    label=f"{question.label}, gleaning",
                    model=reviewer.model,
                    messages=(*thread, _message("user", review)),
                    schema=_VERDICT,
                    check=None,
                    sample=question.sample * reviewer.rounds + turn,
                )
            )
            if not verdict["should_refine"]:
                break
            again = _message(
                "user", f"Improve that answer as follows, and give all of it:\n{verdict['improvements']}"
            )
            answer = self.client.answer(
                replace(question, messages=(*thread, again), sample=question.sample * reviewer.rounds + turn)
            )
        return answer


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": sendable(content)}


def _output(answer: Any, known: Mapping[str, Any] | None) -> Any:
    return {**known, **answer} if known and isinstance(answer, dict) else answer


def with_context(template: Template, context: str | None, **variables: Any) -> str:
    """Render a template. Retrieved context goes first, unless the template has a place for it."""
    text = template.render(retrieval_context=context or "", **variables)
    return text if "retrieval_context" in template.uses else prepend_context(text, context)


def prepend_context(prompt: str, context: str | None) -> str:
    """Return the prompt with any retrieved context before it."""
    return prompt if context is None else f"Context that may help:\n{context}\n\n{prompt}"
