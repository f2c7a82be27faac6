"""The entry point of the previous core, until it is replaced."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

from mrtree import formats
from mrtree.sources.inputs import Input


def line_of(name: str, split: formats.Split | None, each: str, offset: int) -> int | None:
    return formats.line_of(split, each, offset)


def read(name: str, location: str, stamp: Any, split: Any, each: str, *rest: Any) -> Any:
    opened = formats.read(Input(name, location, stamp), split, each, *rest, None)  # type: ignore[call-arg]
    return SimpleNamespace(**opened._asdict(), line=partial(formats.line_of, split, each))
