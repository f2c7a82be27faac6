"""Which values are the large ones."""

from __future__ import annotations

from collections.abc import Mapping, Set
from numbers import Number
from typing import Any

from mrtree.blocks.codec import SpilledValue


def is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, complex)


def figure(value: Any) -> Any:
    """The number that stands for a value: itself, or the sum or first number among its fields. Else None."""
    if isinstance(value, dict):
        value = next(filter(is_number, (value.get("sum"), next(iter(value.values()), None))), None)
    return value if is_number(value) else None


def length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | Set | Mapping | SpilledValue) else None


def weight(value: Any, form: str = "") -> Any:
    """Sorts the values first that bear most on a fold of this `form`. A NaN bears on any."""
    if (number := figure(value)) is None:
        return -(length(value) or 0)
    if number != number:
        return float("-inf")
    return number if form == "min" else -number if form == "max" else -abs(number)
