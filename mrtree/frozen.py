"""A decorator for internal dataclasses that are never changed, which is quick to apply.

`@dataclass(frozen=True)` compiles six methods for each class, and that was a fifth of mrtree's start-up time.
`@frozen` compiles only `__init__`. So it is mypy, and not Python, that refuses an assignment to a field.
"""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Make a dataclass that is compared, hashed and shown by its fields."""
    for name, method in ("__eq__", _equal), ("__hash__", _hash), ("__repr__", _repr):
        if name not in vars(cls):
            setattr(cls, name, method)
    return dataclass(eq=False, repr=False)(cls)


def _compared(self: Any) -> tuple[Any, ...]:
    return tuple(getattr(self, it.name) for it in fields(self) if it.compare)


def _equal(self: Any, other: Any) -> Any:
    return _compared(self) == _compared(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_compared(self))


def _repr(self: Any) -> str:
    shown = (f"{it.name}={getattr(self, it.name)!r}" for it in fields(self) if it.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
