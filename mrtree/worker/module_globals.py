"""Carries the globals of the user's own modules from a pool's caller to its workers.

A worker imports such a module afresh, and so would miss an assignment like `config.SCALE = 10`. The globals
that a function names are therefore sent with it. A worker takes one only when the caller's value has changed,
so what an initializer or an earlier call has put there stays.
"""

from __future__ import annotations

import inspect
import io
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mrtree.deps.modules import is_local

Globals = dict[tuple[str, str], bytes]  # by module and name: the pickled value

_LARGEST = 1 << 20  # bytes. A larger value is taken to be what the import makes


def used_by(code: Iterable[Any], copied_modules: Collection[str]) -> Globals:
    """Return the data that some functions and classes name in local modules, however indirectly."""

    def is_imported(module: Any) -> bool:
        is_users = type(module) is ModuleType and is_local(str(vars(module).get("__file__")))
        return is_users and module.__name__ not in ("__main__", *copied_modules)

    found: Globals = {}
    waiting, seen = [it for each in code for it in _functions_of(each)], set[FunctionType]()
    while waiting:
        if (function := waiting.pop()) in seen or not _is_users(function):
            continue
        seen.add(function)
        names = sorted(set(_names(function.__code__)))
        own = sys.modules.get(function.__globals__.get("__name__", ""))
        modules = [own, *map(function.__globals__.get, names)]
        for module in (modules := list(dict.fromkeys(filter(is_imported, modules)))):
            assert module
            for name in filter(vars(module).__contains__, names):
                if is_imported(value := vars(module)[name]):
                    modules += [value] * (value not in modules)
                elif callable(value):
                    waiting += _functions_of(value)
                elif data := _pickled(value):
                    found[module.__name__, name] = data
    return found


def _is_users(function: FunctionType) -> bool:
    names = function.__globals__
    return names.get("__name__") == "__main__" or is_local(str(names.get("__file__")))


def _functions_of(value: Any) -> list[FunctionType]:
    """Return a function, the one that it wraps, or the methods of a class."""
    if isinstance(value, type):
        members = [it for base in value.__mro__[:-1] for it in vars(base).values()]
        found = [it.fget if isinstance(it, property) else it for it in members]
    else:
        found = [value]
    wrapped = [inspect.getattr_static(it, "__wrapped__", None) for it in found if callable(it)]
    plain = [it.__func__ for it in found if isinstance(it, staticmethod | classmethod)]
    return [it for it in (*found, *wrapped, *plain) if type(it) is FunctionType]


def _names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST:
            raise OverflowError
        return super().write(data)


def _pickled(value: Any) -> bytes | None:
    try:
        pickle.dump(value, file := _SmallFile(), pickle.HIGHEST_PROTOCOL)
    except Exception:  # such as a lock or a connection, of which the worker's import makes its own
        return None
    return file.getvalue()


def apply(values: Globals, last: Globals) -> None:
    """Set in this worker's modules those of `values` that differ from the `last` that the caller sent."""
    for (module, name), data in values.items():
        if last.get((module, name)) != data:
            last[module, name] = data
            with suppress(ImportError):  # the call that needs the module will say so
                namespace = vars(import_module(module))
                if name not in namespace or _pickled(namespace[name]) != data:  # a sentinel must stay itself
                    namespace[name] = pickle.loads(data)
