"""Pickling what no other process can import: lambdas, closures, and the classes of a script or the REPL.

cloudpickle does the work. It is changed in one way: a class that is copied keeps one identity, by its name,
so that its instances come back as instances of the caller's own class, in this run and in later ones.
Stored blocks name `_adopt`, `_fill` and `_code`: do not move them.
"""

from __future__ import annotations

import dis
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle
from xxhash import xxh3_128_digest

from mrtree.blocks.codec import PROTOCOL, is_being_imported

_Name = tuple[str, str]  # a scope, and a qualified name

_classes: WeakValueDictionary[_Name, type] = WeakValueDictionary()
_names: WeakKeyDictionary[type, _Name] = WeakKeyDictionary()
_empty: WeakSet[type] = WeakSet()


def _adopt(name: _Name, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    if (found := _classes.get(name)) is None:
        _classes[name] = found = make(*arguments)
        _names[found], found.__qualname__ = name, name[1]
        _empty.add(found)
    return found


def _fill(set_state: Callable[[type, Any], None], cls: type, state: Any) -> None:
    if cls in _empty:
        _empty.discard(cls)
        set_state(cls, state)


def _code(make: Callable[..., CodeType], arguments: tuple[Any, ...], filename: str) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, PROTOCOL)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, CodeType):
            self.modules.update(it.argval for it in dis.get_instructions(obj) if it.opname == "IMPORT_NAME")
            return self._reduce_code(obj)
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif reduced is NotImplemented and isinstance(obj, type | FunctionType):
            self.modules.add(obj.__module__ or "")
        elif isinstance(obj, type) and len(reduced) == 6:
            make, (*arguments, random_id, extra), state, _, _, set_state = reduced
            state[0].pop("__firstlineno__", None)  # Python 3.13's. A class that has moved is the same class
            # The classes that one function makes all have one name.
            scope = random_id if "<locals>" in obj.__qualname__ else obj.__module__
            _classes[name := _names.setdefault(obj, (scope, obj.__qualname__))] = obj
            skeleton = name, make, (*arguments, None, extra)
            return _adopt, skeleton, state, None, None, partial(_fill, set_state)
        return reduced

    def _reduce_code(self, code: CodeType) -> Any:
        # cloudpickle drops the file's name, which a traceback needs.
        return _code, (*self.dispatch_table[CodeType](code), code.co_filename)


class _Hashing(_Pickler):
    """Leaves out the order of sets, which strings are one object, and where in its file a function is."""

    def _reduce_code(self, code: CodeType) -> Any:
        return self.dispatch_table[CodeType](code.replace(co_filename="", co_firstlineno=1, co_linetable=b""))

    def persistent_id(self, obj: Any) -> bytes | None:
        if type(obj) is str:
            return obj.encode(errors="surrogatepass")
        return b"".join(sorted(map(_hash, obj))) if type(obj) in (set, frozenset) else None


@contextmanager
def _copying_unfinished_modules() -> Iterator[None]:
    """To import a module that starts a job as it is imported would be to start the job again."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        it for name, it in list(sys.modules.items()) if name not in registered and is_being_imported(it)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def dumps(value: Any) -> tuple[bytes, tuple[str, ...]]:
    """The pickle, and the modules that it refers to or that its code imports."""
    pickler = _Pickler(file := io.BytesIO())
    with _copying_unfinished_modules():
        pickler.dump(value)
    return file.getvalue(), tuple(sorted(pickler.modules))


@lru_cache(256)
def dumps_class(cls: type) -> bytes:
    return dumps(cls)[0]


def version(value: Any) -> bytes:
    """A hash that is the same in every process that has the same code and the same data."""
    with _copying_unfinished_modules():
        return _hash(value)


def _hash(value: Any) -> bytes:
    _Hashing(file := io.BytesIO()).dump(value)
    return xxh3_128_digest(file.getvalue())
