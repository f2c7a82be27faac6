"""Carries changes to the globals of the user's own modules from a pool's caller to its workers.

A worker imports such a module afresh, and so would miss an assignment like `config.SCALE = 10`. But most
globals must not be sent: a copy would break the identity of a sentinel, or undo the work of an initializer.
So the module's source is consulted, and of the globals that a function names, two kinds are sent:

- one that the source sets to a literal, and that now has another value;
- one that is computed, as in `DATA = Path("data")`, and holds a simple value that cannot be changed in place.
"""

from __future__ import annotations

import ast
import io
import os
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial, reduce
from importlib import import_module
from itertools import islice
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from mrtree.blocks import portable
from mrtree.blocks.wrappers import CachedFunction
from mrtree.deps.modules import is_local

GlobalName = tuple[str, str]  # a module, and a name in it or `Class.attribute`

_LARGEST = 1 << 20  # bytes of one pickled value
_MOST_ENTRIES = 1000  # of a container, that are looked at for functions
_SCALARS = type(None), bool, int, float, str, bytes
_PLAIN = (*_SCALARS, tuple, list, dict, set)
_LRU_CACHE = type(lru_cache(print))
# Calls whose result is meant to differ at each import.
_VOLATILE = frozenset(
    [
        "time",
        "time_ns",
        "monotonic",
        "perf_counter",
        "now",
        "utcnow",
        "today",
        "strftime",
        "getpid",
        "random",
        "randint",
        "randrange",
        "choice",
        "getrandbits",
        "urandom",
        "token_hex",
        "uuid1",
        "uuid4",
        "mkdtemp",
        "mkstemp",
    ]
)
_COMPUTED = object()


class SentGlobal(NamedTuple):
    """A global that a function names. With no `data`, it is to have the value that the import gives it."""

    value: Any = None
    data: bytes | None = None


# In the caller


def used_by(code: Iterable[Any], copied_modules: Collection[str]) -> dict[GlobalName, SentGlobal]:
    """Return the globals that some functions and classes name in local modules, however indirectly."""

    def is_imported(module: Any) -> bool:
        is_users = type(module) is ModuleType and is_local(str(vars(module).get("__file__")))
        return is_users and module.__name__ not in ("__main__", *copied_modules)

    found: dict[GlobalName, SentGlobal] = {}
    waiting, seen, all_names = list(code), dict[int, Any](), set[str]()
    while waiting:
        if id(function := waiting.pop()) in seen:
            continue
        seen[id(function)] = function
        waiting += (held := _held_by(function))
        if type(function) is not FunctionType or not _is_users(function):
            continue
        all_names.update(names := sorted(set(_names(function.__code__))))
        imported = map(sys.modules.get, [function.__globals__.get("__name__", ""), *names])
        named: list[Any] = [*imported, *map(function.__globals__.get, names), *held]
        for module in (modules := list(dict.fromkeys(filter(is_imported, named)))):
            for name in filter(vars(module).__contains__, names):
                if is_imported(value := vars(module)[name]):
                    modules += [value] * (value not in modules)
                    continue
                waiting.append(value)
                if (module.__name__, name) not in found and name in (defaults := _defaults_of(module)):
                    found[module.__name__, name] = _to_send(value, defaults[name])
    for kind in seen.values():
        if issubclass(type(kind), type) and is_imported(owner := sys.modules.get(kind.__module__)):
            found |= _class_attributes(kind, owner, all_names)
    return found


def _class_attributes(kind: type, module: Any, names: set[str]) -> dict[GlobalName, SentGlobal]:
    """Return the named attributes of a class that its source sets to a literal, and that are still plain."""
    defaults, found = _defaults_of(module), {}
    for name in sorted(names.intersection(vars(kind))) if vars(module).get(kind.__name__) is kind else ():
        value, default = vars(kind)[name], defaults.get(dotted := f"{kind.__name__}.{name}", _COMPUTED)
        if default is not _COMPUTED and type(value) in _PLAIN:
            found[module.__name__, dotted] = _to_send(value, default)
    return found


def _is_users(function: FunctionType) -> bool:
    names = function.__globals__
    return names.get("__name__") == "__main__" or is_local(str(names.get("__file__")))


def _held_by(value: Any) -> list[Any]:
    """Return what a value holds that may be, or lead to, a function: methods, wrapped functions and so on."""
    kind = type(value)
    if kind is FunctionType:
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
        return held if _is_users(value) or "__wrapped__" in vars(value) else []
    if kind in (dict, list, tuple, MappingProxyType):
        entries = value if kind in (list, tuple) else value.values()
        return list(filter(callable, islice(entries, _MOST_ENTRIES)))
    if kind in (CachedFunction, _LRU_CACHE, staticmethod, classmethod):
        return [value.__wrapped__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is property:
        return [value.fget]
    if not issubclass(kind, type):
        return [] if kind in _SCALARS else [kind]
    module = sys.modules.get(value.__module__)
    is_users = value.__module__ == "__main__" or is_local(str(getattr(module, "__file__", "")))
    return [*value.__bases__, *vars(value).values()] if is_users else []


def _names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _defaults_of(module: ModuleType) -> Mapping[str, Any]:
    try:
        return _defaults(path := str(module.__file__), os.stat(path).st_mtime_ns)
    except (OSError, SyntaxError, ValueError):
        return {}


@lru_cache(256)
def _defaults(path: str, mtime: int) -> Mapping[str, Any]:
    """Return the literal that a module's source assigns to each global, or `_COMPUTED`."""
    with open(path, "rb") as file:
        waiting: list[ast.AST] = [ast.parse(file.read())]
    found: dict[str, Any] = {}
    volatile: set[str] = set()
    while waiting:
        match node := waiting.pop():
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), value=ast.expr() as value
            ):
                found[name] = _COMPUTED if name in found else _literal(value)
                calls = (ast.unparse(it.func) for it in ast.walk(value) if isinstance(it, ast.Call))
                volatile.update(name for it in calls if it.rpartition(".")[2] in _VOLATILE)
            case ast.Name(name, ast.Store()):
                found[name] = _COMPUTED
            case ast.ClassDef():
                found |= {f"{node.name}.{name}": _literal(value) for name, value in _assignments(node.body)}
            case _ if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                waiting += ast.iter_child_nodes(node)
    return {name: value for name, value in found.items() if name not in volatile}


def _assignments(statements: Iterable[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), value=ast.expr() as value
            ):
                yield name, value


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _COMPUTED


def _to_send(value: Any, default: Any) -> SentGlobal:
    if default is _COMPUTED:
        is_path = type(value).__module__.startswith("pathlib")
        pickler = portable.PortablePickler if is_path or type(value) in _SCALARS else None
    elif type(default) in _SCALARS:  # so it can only have been assigned to
        pickler = None if hasattr(type(value), "__del__") else portable.PortablePickler
    else:  # the import may have filled it, with objects that must stay themselves
        pickler = _PlainPickler
    with suppress(Exception):  # a lock or a connection does not pickle, and the worker makes its own
        if pickler and not _is_same(value, default):
            pickler(file := _SmallFile()).dump(value)
            return SentGlobal(value, file.getvalue())
    return SentGlobal()


def _is_same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in _PLAIN and bool(a == b)


class _PlainPickler(portable.PortablePickler):
    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST:
            raise OverflowError
        return super().write(data)


# In a worker


class ReceivedGlobals:
    """Sets what the caller sends, but only when that changes, so what an initializer or a call set stays."""

    def __init__(self) -> None:
        self._last: dict[GlobalName, bytes | None] = {}
        self._imported: dict[GlobalName, Any] = {}  # the values that were replaced

    def apply(self, sent: Mapping[GlobalName, bytes | None]) -> None:
        for key, data in sent.items():
            if data != self._last.get(key):
                self._last[key] = data
                with suppress(ImportError):  # the call that needs the module will say so
                    self._set(key, pickle.loads(data) if data else self._imported[key])

    def _set(self, key: GlobalName, value: Any) -> None:
        *path, name = key[1].split(".")
        owner = reduce(getattr, path, import_module(key[0]))
        current = vars(owner).get(name)
        is_container = type(current) in (dict, list, set)
        self._imported.setdefault(key, current.copy() if current is not None and is_container else current)
        if current is None or not is_container or type(value) is not type(current):
            setattr(owner, name, value)
        elif value != current:  # other names may refer to it
            current.clear()
            (current.extend if type(current) is list else current.update)(value)
