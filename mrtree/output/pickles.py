"""One pickle of the whole answer, written row by row, whose bytes depend on the values alone.

Plain pickling also records which objects are shared, and the order in which a set happens to iterate.
Here the memo is off and sets are sorted. Protocol 3 has no frames, so pickles can be spliced into one.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any

from mrtree.errors import MrtreeError
from mrtree.output.answer import ResultRows
from mrtree.output.forms import sorted_set
from mrtree.text import printable

_PROTOCOL = 3
_START = pickle.PROTO + bytes([_PROTOCOL])
_SETS = b"cbuiltins\nset\n", b"cbuiltins\nfrozenset\n"
_SET_REDUCERS: tuple[object, ...] = set.__reduce__, frozenset.__reduce__


class _SortsSets:
    def reducer_override(self, value: Any) -> Any:
        if type(value).__reduce__ not in _SET_REDUCERS:
            return NotImplemented
        kind, _, state = value.__reduce__()
        return kind, (sorted_set(value, _body),), state


class _Quick(_SortsSets, pickle.Pickler):
    """In C, which asks `reducer_override` about subclasses of sets but not about plain ones."""


class _Thorough(_SortsSets, pickle._Pickler):
    pass


def _dump(kind: type[_Quick | _Thorough], value: Any) -> bytes:
    pickler = kind(file := io.BytesIO(), _PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def _body(value: Any) -> bytes:
    """The opcodes that leave `value` on the stack."""
    try:
        data = _dump(_Quick, value)
        if _SETS[0] in data or _SETS[1] in data:
            data = _dump(_Thorough, value)
    except (ValueError, RecursionError):  # a value that contains itself needs the memo
        data = pickle.dumps(value, _PROTOCOL)
    return data[len(_START) : -len(pickle.STOP)]


def pickled(answer: ResultRows) -> Iterator[bytes]:
    """A dict if no key repeats, else a list of pairs. Records are a list."""
    as_dict = answer.shape == "pairs" and answer.has_distinct_keys()
    yield _START + (pickle.EMPTY_DICT if as_dict else pickle.EMPTY_LIST)
    for key, value in answer.rows():
        try:
            if as_dict:
                yield _body(key) + _body(value) + pickle.SETITEM
            else:
                yield _body((key, value) if answer.shape == "pairs" else value) + pickle.APPEND
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise MrtreeError(printable(f"the value of key {key!r} cannot be pickled: {error}")) from None
    yield pickle.STOP
