"""Tools: Python functions that a model may call before it answers."""

from __future__ import annotations

import inspect
import json
import threading
import typing
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from mrtree.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

ANSWER = "send_output"  # the function through which a model gives its answer


class Tool(Generic[P, R]):
    """A function, described for a model by its name, its docstring and its annotations."""

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function
        self.name = function.__name__
        if not self.name.isidentifier() or self.name == ANSWER:
            raise UsageError(f"a tool cannot be called {self.name}")
        hints = typing.get_type_hints(function, include_extras=True)
        self._parameters: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(f"the tool {self.name} must take {name} by keyword")
            default = ... if parameter.default is parameter.empty else parameter.default
            self._parameters[name] = hints.get(name, str), default
        self.description = {
            "name": self.name,
            "description": inspect.getdoc(function) or "",
            "parameters": self._arguments().model_json_schema(),
        }
        try:
            self.source = inspect.getsource(function)
        except (OSError, TypeError):  # typed at a prompt, or built in
            code = getattr(function, "__code__", None)
            self.source = repr(code and (code.co_code, code.co_consts, code.co_names))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def _arguments(self) -> Any:
        import pydantic

        return pydantic.create_model(self.name, __config__={"extra": "forbid"}, **self._parameters)

    def run(self, arguments: str, timeout: float) -> str:
        """Call the function with JSON arguments, and return the result or the error as text for the model."""
        future: Future[Any] = Future()

        def call() -> None:
            try:
                function: Callable[..., Any] = self.function
                result = function(**dict(self._arguments().model_validate_json(arguments or "{}")))
                if inspect.iscoroutine(result):
                    import asyncio

                    result = asyncio.run(result)
                future.set_result(result if isinstance(result, str) else json.dumps(result, default=str))
            except Exception as error:
                future.set_result(f"Error: {type(error).__name__}: {error}")

        threading.Thread(target=call, daemon=True).start()
        try:
            return str(future.result(timeout))
        except TimeoutError:
            return f"Error: no result in {timeout:g} s"


def tool(function: Callable[P, R]) -> Tool[P, R]:
    """Make a function a tool for an `Agent`. It can still be called as before."""
    return function if isinstance(function, Tool) else Tool(function)


@dataclass(frozen=True)
class Agent:
    """Settings that let a model call `tools` before it answers. On its last turn it can only answer."""

    tools: Sequence[Callable[..., Any]]
    max_turns: int = 5
    max_tool_calls: int = 20
    tool_timeout: float = 30

    def __post_init__(self) -> None:
        object.__setattr__(self, "tools", tuple(map(tool, self.tools)))
        if not self.tools or len(self.by_name) < len(self.tools):
            raise UsageError("an agent needs tools, with different names")
        if min(self.max_turns, self.max_tool_calls, self.tool_timeout) <= 0:
            raise UsageError("max_turns, max_tool_calls and tool_timeout must be more than 0")

    @property
    def by_name(self) -> dict[str, Tool[..., Any]]:
        return {each.name: each for each in map(tool, self.tools)}

    @property
    def identity(self) -> Any:
        """What the agent's answers depend on: its tools' descriptions and source code, and its limits."""
        described = [(each.description, each.source) for each in self.by_name.values()]
        return described, self.max_turns, self.max_tool_calls
