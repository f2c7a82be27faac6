"""A block: a column of keys and a column of values, each pickled, under the hash of those bytes.

Something too large for a block is kept in blocks of its own, and the row holds a `Held` in its place. Such a
thing is bound to the `Blocks` that its row was read from, so it can be read on without being passed around.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_128

PROTOCOL = 5

Columns = tuple[list[Any], list[Any]]


class Blocks(Protocol):
    def get(self, id: bytes, /) -> bytes: ...

    def put(self, data: bytes, holds: Sequence[bytes] = (), /) -> bytes:
        """Returns the id. `holds` are the ids of the blocks that this one refers to."""


class BlockRef(NamedTuple):
    id: bytes
    rows: int
    size: int
    first: Any = None  # keys, in a sorted run
    last: Any = None
    # Only where a later stage reads the run: the hash of the rows, and whether an item ends with them.
    digest: bytes = b""
    ends_item: bool = False


Run = tuple[BlockRef, ...]


class SpilledValue:
    """Stands in a row for data that has blocks of its own."""

    def __init__(self, blocks: Blocks, parts: list[Any]) -> None:
        self._blocks = blocks
        self.parts = parts  # each the data itself, or (a block's id, its length)

    def __len__(self) -> int:
        return sum(part[1] if type(part) is tuple else len(part) for part in self.parts)


def is_being_imported(module: object) -> bool:
    return type(module) is ModuleType and getattr(vars(module).get("__spec__"), "_initializing", False)


def _can_be_imported(cls: type) -> bool:
    module = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    return module is not None and not is_being_imported(module) and "<locals>" not in cls.__qualname__


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, PROTOCOL)
        self.holds: list[bytes] = []
        self.kinds: set[type] = set()  # of the objects that pickle has no opcode for

    def reducer_override(self, obj: Any) -> Any:
        self.kinds.add(type(obj))
        if isinstance(obj, SpilledValue):
            self.holds += [part[0] for part in obj.parts if type(part) is tuple]
            return type(obj), (obj.parts,)
        if isinstance(obj, type) and not _can_be_imported(obj):
            from mrtree.blocks.portable import dumps_class

            return pickle.loads, (dumps_class(obj),)
        return NotImplemented


# Classes that stored pickles name by an earlier home: (module, name) then, and now.
MOVED = {
    ("mrtree.inputs.file", "File"): ("mrtree.sources.file", "File"),
    ("mrtree.inputs.file", "Chunk"): ("mrtree.sources.file", "Chunk"),
    ("mrtree.tasks.services", "Source"): ("mrtree.worker.context", "SourceInfo"),
    ("mrtree.tasks.services", "source"): ("mrtree.worker.context", "source"),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, blocks: Blocks | None) -> None:
        super().__init__(file)
        self._blocks = blocks

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(*MOVED.get((module, name), (module, name)))
        return (
            partial(found, self._blocks)
            if isinstance(found, type) and issubclass(found, SpilledValue)
            else found
        )


def encode(keys: Sequence[Any], values: Sequence[Any]) -> tuple[bytes, list[bytes]]:
    """The block, and the ids of the blocks that it holds."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.fast = True  # keys have no cycles, and seldom repeat, so the memo would only cost time
    pickler.dump(keys)
    pickler.fast = False
    pickler.dump(values)
    return file.getvalue(), pickler.holds


def decode(data: bytes, blocks: Blocks) -> Columns:
    file = io.BytesIO(data)
    return pickle.load(file), _Unpickler(file, blocks).load()


def loads(data: bytes, blocks: Blocks | None = None) -> Any:
    """Load a stored pickle, finding moved classes by the rename table."""
    return _Unpickler(io.BytesIO(data), blocks).load()


def json_lines(data: bytes) -> bytes | None:
    """Return a block's pairs as JSON Lines, or None if the caller must decode and encode them itself."""
    return None


def decode_keys(data: bytes) -> list[Any]:
    """This runs none of the user's code."""
    return pickle.loads(data)  # type: ignore[no-any-return]


_loadable: set[type] = set()


def checked_size(values: list[Any], blocks: Blocks) -> int:
    """Raises if `values` cannot be stored and read back. Reading is tried once for each class."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(values)
    size = file.tell()
    if not pickler.kinds <= _loadable:
        file.seek(0)
        _Unpickler(file, blocks).load()
        _loadable.update(pickler.kinds)
    return size


class _Hasher:
    def __init__(self) -> None:
        self.hash = xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(data)


def content_digest(value: Any) -> bytes:
    """A hash that does not depend on which equal parts of `value` happen to be one object."""
    with suppress(ValueError, RecursionError):  # a cycle
        pickler = _Pickler(hasher := _Hasher())
        pickler.fast = True
        pickler.dump(value)
        return hasher.hash.digest()
    _Pickler(hasher := _Hasher()).dump(value)
    return hasher.hash.digest()
