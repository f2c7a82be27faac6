"""Short, safe, one-line text for a user's keys and values."""

from __future__ import annotations

import reprlib
from itertools import islice
from typing import Any

from mrtree.blocks.held import Values
from mrtree.text import printable, shorten

_FEW = 6
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 160
_SHORT.maxdict = _FEW


def shown(value: Any, width: int = 100) -> str:
    """Return a value as one line of at most `width` characters."""
    if type(value) is int and value.bit_length() < 200:
        return f"{value:,}"
    if type(value) is Values or (type(value) is list and len(value) > _FEW):
        text = f"{len(value):,} values: {_SHORT.repr(list(islice(value, _FEW + 1)))}"
    else:
        try:
            text = _SHORT.repr(value)
        except ValueError:  # an integer of thousands of digits
            text = f"<a long {type(value).__name__}>"
    return shorten(printable(" ".join(text.split()) if "\n" in text else text), max(width, 10))


def shown_key(key: Any, width: int = 60) -> str:
    return shorten(printable(key if type(key) is str and key.strip() else repr(key)), width)
