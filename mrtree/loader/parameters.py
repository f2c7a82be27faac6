"""Filling a job function's parameters from `--set`, by their annotations."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any

from mrtree.errors import UsageError

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def call_with(
    function: Callable[..., Any], settings: Mapping[str, str], extras: Mapping[str, Any], job: str
) -> Any:
    """`extras` are passed as they are, to the parameters that have their names."""
    parameters = inspect.signature(function, eval_str=True).parameters
    settable = {name: parameter for name, parameter in parameters.items() if name not in extras}
    arguments = {name: value for name, value in extras.items() if name in parameters}
    for spelled, text in settings.items():
        if (name := spelled.replace("-", "_")) not in settable:
            known = f"its parameters are {', '.join(settable)}" if settable else "it has none"
            raise UsageError(f"{job} has no parameter {spelled!r}; {known}")
        kind, default = settable[name].annotation, settable[name].default
        if kind is inspect.Parameter.empty:
            kind = str if default in (None, inspect.Parameter.empty) else type(default)
        try:
            arguments[name] = _convert(text, kind)
        except (ValueError, TypeError, KeyError, ArithmeticError):
            raise UsageError(f"--set {spelled} must be {_describe(kind)}, not {text!r}") from None
    for name, parameter in settable.items():
        if name not in arguments and parameter.default is inspect.Parameter.empty:
            raise UsageError(f"{job} needs --set {name}=VALUE")
    return function(**arguments)


def _choices(kind: Any) -> dict[str, Any]:
    if typing.get_origin(kind) is typing.Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return {str(member.value): member for member in kind}
    return {}


def _convert(text: str, kind: Any) -> Any:
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if choices := _choices(kind):
        return choices[text]
    if origin in (typing.Union, types.UnionType):
        for member in inner:
            with suppress(ValueError, TypeError, KeyError, ArithmeticError):
                return _convert(text, member)
        raise ValueError(text)
    if origin is typing.Annotated:
        return _convert(text, inner[0])
    if origin in (list, tuple, set, frozenset, Sequence):
        parts = [part.strip() for part in text.split(",")] if text else []
        fixed = origin is tuple and inner and inner[-1] is not ...
        kinds = inner if fixed else [inner[0] if inner else str] * len(parts)
        members = [_convert(part, member) for part, member in zip(parts, kinds, strict=True)]
        return members if origin is Sequence else origin(members)
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is type(None):
        return {"": None, "none": None}[text.lower()]
    if hasattr(kind, "fromisoformat"):
        return kind.fromisoformat(text)
    return text if kind is Any else kind(text)


def _describe(kind: Any) -> str:
    if choices := _choices(kind):
        return f"one of {', '.join(choices)}"
    plain = {int: "a whole number", float: "a number", bool: "true or false"}
    return plain.get(kind) or f"of type {kind.__name__ if isinstance(kind, type) else kind}"
