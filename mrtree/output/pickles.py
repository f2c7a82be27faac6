"""Pickles that can be joined into one, and whose bytes depend only on the values.

Plain pickling also records which objects are shared, and the order in which a set happens to iterate. Here
the memo is off and sets are sorted. Protocol 3 has no frames, so the opcodes of many pickles can be joined.
"""

import io
import pickle
from typing import Any

from mrtree.output.values import sorted_set

_PROTOCOL = 3
START = pickle.PROTO + bytes([_PROTOCOL])
_SETS = b"cbuiltins\nset\n", b"cbuiltins\nfrozenset\n"
_SET_REDUCERS: tuple[object, ...] = set.__reduce__, frozenset.__reduce__


class _SortsSets:
    def reducer_override(self, value: Any) -> Any:
        if type(value).__reduce__ not in _SET_REDUCERS:
            return NotImplemented
        kind, _, state = value.__reduce__()
        return kind, (sorted_set(value, opcodes),), state


class _CPickler(_SortsSets, pickle.Pickler):
    """The quick pickler, which asks `reducer_override` about subclasses of sets but not about plain ones."""


class _PythonPickler(_SortsSets, pickle._Pickler):
    """The slow pickler, which asks about every set."""


def _dump(kind: type[_CPickler | _PythonPickler], value: Any) -> bytes:
    pickler = kind(file := io.BytesIO(), _PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def opcodes(value: Any) -> bytes:
    """Return the pickle opcodes that leave `value` on the stack."""
    try:
        data = _dump(_CPickler, value)
        if _SETS[0] in data or _SETS[1] in data:
            data = _dump(_PythonPickler, value)
    except (ValueError, RecursionError):  # a value that contains itself needs the memo
        data = pickle.dumps(value, _PROTOCOL)
    return data[len(START) : -len(pickle.STOP)]
