"""Finding the keys that a word on the command line means."""

from __future__ import annotations

import ast
import difflib
import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

_COMPARED = 30_000  # keys, in looking for near ones


def matching(text: str, keys: Iterable[Any]) -> list[Any]:
    """`text` is a key as an output shows it, its parts with commas between, or a Python or JSON literal."""
    literals = _literals(text)
    found = (key for key in keys if key in literals or (type(key) is not str and text in _spellings(key)))
    return list(dict.fromkeys(found))


def near(text: str, keys: Iterable[Any]) -> list[str]:
    return difflib.get_close_matches(text, list(dict.fromkeys(map(spelled, islice(keys, _COMPARED)))), 3)


def spelled(key: Any, comma: str = ",") -> str:
    return comma.join(spelled(part, comma) for part in key) if type(key) is tuple else str(key)


def _spellings(key: Any) -> tuple[str, ...]:
    if type(key) is tuple:
        return spelled(key), spelled(key, ", "), repr(key)
    return str(key), key.isoformat() if hasattr(key, "isoformat") else repr(key)


def _literals(text: str) -> set[Any]:
    found = {text}
    for parse in ast.literal_eval, json.loads:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.add(_as_key(parse(text)))
    return found


def _as_key(value: Any) -> Any:
    return tuple(map(_as_key, value)) if isinstance(value, list | tuple) else value
