"""Encoding and decoding blocks, and loading every stored pickle.

A block is a column of keys and a column of values, stored under the hash of its bytes. It is either two
pickles, one after the other, or in the kernel's `packed` form.

A value too large for a block is kept in blocks of its own, and its row holds a `SpilledValue`. That is bound
to the `Blocks` that the row was read from, so whoever gets the value can read it.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections import defaultdict, namedtuple
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial, reduce
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_128

from mrtree.blocks import packed
from mrtree.blocks.kernel import compiled

PROTOCOL = 5
KERNEL = compiled("mrtree.blocks._kernel")  # None where the Python twins are in use

_HEAP_TYPE = 1 << 9  # in the `__flags__` of a class that is not built into Python

Columns = tuple[list[Any], list[Any]]


class Blocks(Protocol):
    """A place where blocks are stored by their ids."""

    def get(self, id: bytes, /) -> bytes: ...

    def put(self, data: bytes, holds: Sequence[bytes] = (), /) -> bytes:
        """Store a block and return its id. `holds` are the ids of the blocks that it refers to."""


class BlockRef(NamedTuple):
    """What is known of a stored block without reading it."""

    id: bytes
    rows: int
    size: int
    first: Any = None  # keys, in a sorted run
    last: Any = None
    # Only where a later stage reads the run: the hash of the rows, and whether an item ends with them.
    digest: bytes = b""
    ends_item: bool = False


Run = tuple[BlockRef, ...]


class EncodedBlock(NamedTuple):
    """A block that is ready to be stored."""

    data: bytes
    rows: int
    first: Any = None
    last: Any = None
    holds: Sequence[bytes] = ()


class SpilledValue:
    """A value whose data is in blocks of its own."""

    def __init__(self, blocks: Blocks, parts: list[Any]) -> None:
        self._blocks = blocks
        self.parts = parts  # each the data itself, or (a block's id, its length)

    def __len__(self) -> int:
        return sum(part[1] if type(part) is tuple else len(part) for part in self.parts)


def is_being_imported(module: object) -> bool:
    """Return whether a module's own code is still running."""
    return type(module) is ModuleType and getattr(vars(module).get("__spec__"), "_initializing", False)


def _can_be_imported(thing: type | FunctionType) -> bool:
    module = None if thing.__module__ == "__main__" else sys.modules.get(thing.__module__)
    if module is None or is_being_imported(module):
        return False
    if isinstance(thing, type) and not thing.__flags__ & _HEAP_TYPE:
        return True
    try:
        return reduce(getattr, thing.__qualname__.split("."), module) is thing  # type: ignore[comparison-overlap]
    except AttributeError:
        return False


@lru_cache(256)
def _row_class(fields: tuple[str, ...], name: str) -> type:
    """Return a class for the rows of pandas' `itertuples`. Stored blocks name this: do not move it."""
    return namedtuple(name, fields, rename=True, module="pandas.core.frame")


class _BlockPickler(pickle.Pickler):
    """A pickler that also takes spilled values, and classes that no other process could import."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, PROTOCOL)
        self.holds: list[bytes] = []
        self.kinds: set[type] = set()  # of the objects that pickle has no opcode for

    def reducer_override(self, obj: Any) -> Any:
        self.kinds.add(type(obj))
        if isinstance(obj, SpilledValue):
            self.holds += [part[0] for part in obj.parts if type(part) is tuple]
            return type(obj), (obj.parts,)
        if isinstance(obj, type):
            if _can_be_imported(obj):
                return NotImplemented
            if obj.__module__.startswith("pandas.") and hasattr(obj, "_fields"):  # a new class for each table
                return _row_class, (obj._fields, obj.__name__)
            from mrtree.blocks.portable import dumps_class

            return pickle.loads, (dumps_class(obj),)
        if type(obj) is defaultdict:
            factory = obj.default_factory
            if type(factory) is partial or (type(factory) is FunctionType and not _can_be_imported(factory)):
                return defaultdict, (_Copied(factory),), None, None, iter(obj.items())
        return NotImplemented


class _Copied:
    """Pickles as the function that it holds, even if that is a lambda or a local function."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> Any:
        from mrtree.blocks.portable import dumps

        return pickle.loads, (dumps(self._function)[0],)


# The rename table: classes that stored pickles name by an earlier home, as (module, name) then and now.
MOVED = MappingProxyType(
    {
        ("mrtree.inputs.file", "File"): ("mrtree.sources.file", "File"),
        ("mrtree.inputs.file", "Chunk"): ("mrtree.sources.file", "Chunk"),
        ("mrtree.tasks.services", "Source"): ("mrtree.worker.context", "SourceInfo"),
        ("mrtree.tasks.services", "source"): ("mrtree.worker.context", "source"),
        ("mrtree.llm.summary.notes", "_Note"): ("mrtree.llm.summary", "Note"),
    }
)


class _Unpickler(pickle.Unpickler):
    """An unpickler that applies the rename table, and binds spilled values to their blocks."""

    def __init__(self, file: io.BytesIO, blocks: Blocks | None) -> None:
        super().__init__(file)
        self._blocks = blocks

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(*MOVED.get((module, name), (module, name)))
        if found is pickle.loads:  # of a pickle within this one, which may name a moved class too
            return loads
        if isinstance(found, type) and issubclass(found, SpilledValue):
            return partial(found, self._blocks)  # type: ignore[arg-type]
        return found


def loads(data: bytes, blocks: Blocks | None = None) -> Any:
    """Load a stored pickle, finding moved classes by the rename table."""
    return _Unpickler(io.BytesIO(data), blocks).load()


def _key_pickler(file: io.BytesIO, keys: Sequence[Any]) -> _BlockPickler:
    pickler = _BlockPickler(file)
    pickler.fast = True  # keys have no cycles, and seldom repeat, so the memo would only cost time
    pickler.dump(keys)
    pickler.fast = False
    return pickler


def encode(keys: Sequence[Any], values: Sequence[Any]) -> tuple[bytes, list[bytes]]:
    """Return a pickled block, and the ids of the blocks that it refers to."""
    pickler = _key_pickler(file := io.BytesIO(), keys)
    pickler.dump(values)
    return file.getvalue(), pickler.holds


def decode(data: bytes, blocks: Blocks) -> Columns:
    """Return the keys and the values of a block of either form."""
    if data[:1] != packed.MARK:
        file = io.BytesIO(data)
        return _Unpickler(file, None).load(), _Unpickler(file, blocks).load()
    if not KERNEL:
        return packed.unpack(data)
    rows = KERNEL.read_block(data)
    return rows.columns(0, len(rows))  # type: ignore[no-any-return]


def decode_keys(data: bytes) -> list[Any]:
    """Return the keys of a block. This runs none of the user's code."""
    if data[:1] != packed.MARK:
        return loads(data)  # type: ignore[no-any-return]
    return list(KERNEL.read_block(data)) if KERNEL else packed.unpack(data)[0]


def json_lines(data: bytes) -> bytes | None:
    """Return a block's pairs as JSON Lines, or None if the caller must decode and encode them itself."""
    return KERNEL.read_block(data).json_lines() if KERNEL and data[:1] == packed.MARK else None


class PickledValues(NamedTuple):
    """A column of values, as the second half of a block."""

    data: bytes
    holds: Sequence[bytes]

    def with_keys(self, keys: list[Any]) -> EncodedBlock:
        _key_pickler(file := io.BytesIO(), keys)
        return EncodedBlock(file.getvalue() + self.data, len(keys), holds=self.holds)


class _LoadCheck:
    passed = False


@lru_cache(256)
def _load_check(kinds: frozenset[type]) -> _LoadCheck:
    """Return the record of whether a pickle with objects of these classes has been loaded."""
    return _LoadCheck()


def checked_pickle(values: list[Any], blocks: Blocks) -> PickledValues:
    """Pickle values, and raise if they cannot be loaded again. Loading is tried once for the same classes."""
    pickler = _BlockPickler(file := io.BytesIO())
    pickler.dump(values)
    data = file.getvalue()
    if pickler.kinds and not (check := _load_check(frozenset(pickler.kinds))).passed:
        loads(data, blocks)
        check.passed = True
    return PickledValues(data, pickler.holds)


class _Hasher:
    """A file that hashes what is written to it."""

    def __init__(self) -> None:
        self.hash = xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(data)


def content_digest(value: Any) -> bytes:
    """Return a hash of a value that does not depend on which of its equal parts happen to be one object."""
    with suppress(ValueError, RecursionError):  # a cycle
        pickler = _BlockPickler(hasher := _Hasher())
        pickler.fast = True
        pickler.dump(value)
        return hasher.hash.digest()
    _BlockPickler(hasher := _Hasher()).dump(value)
    return hasher.hash.digest()
