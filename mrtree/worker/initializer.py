"""A pool's initializer, and how the functions of later calls see what it set up.

A function of the caller's script is copied to a worker with the globals that it uses, so each call sees their
current values. But an initializer exists to set globals in the worker. So a global or a class that the
initializer uses keeps its value in the worker, unless the caller has changed it since the pool was made.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from mrtree.blocks import portable
from mrtree.errors import MrtreeError
from mrtree.worker import module_globals
from mrtree.worker.errors import blame
from mrtree.worker.guard import Guard
from mrtree.worker.module_globals import GlobalName, ReceivedGlobals, SentGlobal
from mrtree.worker.wire import Start

K = TypeVar("K")

_Global = tuple[int, str]  # the id of a module's globals in the caller, and a name


class _Copies(NamedTuple):
    """What a pickle copies by value."""

    namespaces: dict[int, dict[str, Any]]
    functions: dict[int, FunctionType]  # by their ids in the caller


class _Initialized(NamedTuple):
    """What the initializer left in this worker."""

    copies: _Copies
    classes: Mapping[portable.ClassName, type]
    received: ReceivedGlobals


_initialized: ContextVar[_Initialized] = ContextVar("mrtree initializer")
_namespaces: ContextVar[dict[int, dict[str, Any]]] = ContextVar("mrtree globals")  # of the current function


class _RecordingPickler(portable.PortablePickler):
    """Records the functions that it copies, and the globals that they use."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.copies = _Copies({}, {})
        self.globals: dict[_Global, Any] = {}
        self.code: list[Any] = []  # every function and class, copied or not
        self.module_globals: dict[GlobalName, SentGlobal] = {}

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if callable(obj):
            self.code.append(obj)
        if _copies_a_function(obj, reduced):
            _, (_, namespace, *_), (_, slots), *_ = reduced
            self.copies.namespaces[module := id(obj.__globals__)] = namespace
            self.copies.functions[id(obj)] = obj
            self.globals.update({(module, name): value for name, value in slots["__globals__"].items()})
        return reduced


def _copies_a_function(obj: Any, reduced: Any) -> bool:
    return isinstance(obj, FunctionType) and reduced is not NotImplemented and len(reduced) == 6


class ItemPickler(portable.PortablePickler):
    """Pickles a map's items, so that their functions and methods share the globals of the map's function."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if not _copies_a_function(obj, reduced):
            return reduced
        make, (code, namespace, *more), state, _, _, set_state = reduced
        arguments = make, code, id(obj.__globals__), namespace, *more
        return _function_of_item, arguments, state, None, None, partial(_add_new_globals, set_state)


def _function_of_item(
    make: Callable[..., Any], code: Any, module: int, own: dict[str, Any], *more: Any
) -> Any:
    if (namespaces := _namespaces.get(None)) is None:  # this is the caller
        return make(code, own, *more)
    if module not in namespaces:
        namespaces[module] = own | _initialized.get().copies.namespaces.get(module, {})
    return make(code, namespaces[module], *more)


def _add_new_globals(set_state: Callable[[Any, Any], None], function: FunctionType, state: Any) -> None:
    attributes, slots = state
    new = {name: value for name, value in slots["__globals__"].items() if name not in function.__globals__}
    set_state(function, (attributes, slots | {"__globals__": new}))


def _dump(value: Any) -> tuple[bytes, _RecordingPickler]:
    pickler = _RecordingPickler(file := io.BytesIO())
    with portable.copying_unfinished_modules():
        pickler.dump(value)
        pickler.dump(pickler.copies)
        copied = cloudpickle.list_registry_pickle_by_value()
        pickler.module_globals = module_globals.used_by(pickler.code, copied)
    sent = {name: it.data for name, it in pickler.module_globals.items()}
    return file.getvalue() + pickle.dumps(sent), pickler


def _undump(data: bytes, received: ReceivedGlobals) -> tuple[Any, _Copies]:
    """Load what `_dump` made, in a worker."""
    unpickler = pickle.Unpickler(file := io.BytesIO(data))
    value, copies = unpickler.load(), unpickler.load()
    received.apply(pickle.load(file))
    return value, copies


class Initializer:
    """The caller's side: the pickled initializer, and a hash of each global and class that it uses."""

    def __init__(
        self, function: Callable[..., object] | None, arguments: Iterable[Any], runs_here: bool
    ) -> None:
        self._call = function and partial(function, *arguments)
        payload, pickler = _dump(None if runs_here else self._call)
        self.payload = payload if function and not runs_here else b""
        self.modules, self._module_globals = tuple(pickler.modules), pickler.module_globals
        self._functions = pickler.copies.functions  # kept, so that their ids stay theirs
        self._globals, self._classes = _hashes(pickler.globals), _hashes(pickler.classes)

    def version(self, value: Any) -> bytes:
        """Return a hash of the initializer, and of the module globals that it and `value` use, or b""."""
        call = pickle.loads(self.payload) if self.payload else self._call
        used = self._module_globals | _dump(value)[1].module_globals
        state = [(name, used[name].value) for name in sorted(used) if used[name].data]
        return b"".join(portable.versions(filter(None, [call, state])))

    def dumps(self, value: Any) -> tuple[bytes, tuple[str, ...]]:
        """Pickle `value` for this pool's workers, like `portable.dumps`."""
        body, pickler = _dump(value)
        now = _hashes({name: it for name, it in pickler.globals.items() if name in self._globals})
        kept = [name for name in now if now[name] == self._globals[name]]
        classes = _hashes({name: it for name, it in pickler.classes.items() if name in self._classes})
        changed = [name for name in classes if classes[name] != self._classes[name]]
        return pickle.dumps(_Loads(body, kept, changed)), tuple(sorted({*pickler.modules, *self.modules}))


def _hashes(values: Mapping[K, Any]) -> dict[K, bytes]:
    return dict(zip(values, portable.versions(values.values()), strict=True)) if values else {}


class _Loads(NamedTuple):
    """Unpickles as the result of `_load`."""

    body: bytes
    kept: list[_Global]
    changed: list[portable.ClassName]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _load, tuple(self)


def _load(body: bytes, kept: list[_Global], changed: list[portable.ClassName]) -> Any:
    if not (before := _initialized.get(None)):  # this is the caller
        return pickle.loads(body)
    portable.use_classes({name: cls for name, cls in before.classes.items() if name not in changed})
    value, copies = _undump(body, before.received)
    _namespaces.set(copies.namespaces)
    for module, namespace in copies.namespaces.items():
        for name, initial in before.copies.namespaces.get(module, {}).items():
            if name not in namespace or ((module, name) in kept and not _is_copy(namespace[name], copies)):
                namespace[name] = initial
    for id, function in copies.functions.items():  # as in `def init(x): work.x = x`
        if id in before.copies.functions:
            vars(function).update(vars(before.copies.functions[id]))
    return value


def _is_copy(value: Any, copies: _Copies) -> bool:
    return isinstance(value, FunctionType) and value in copies.functions.values()


def _script_class(name: str) -> type:
    """Find a class of the caller's script in the worker's `__main__`, so that calls can use `pickle`."""
    if found := portable.copied_class(("__main__", name)):
        return found
    raise AttributeError(f"{name!r} of the caller's script was not copied to this worker")


def run(start: Start, guard: Guard) -> None:
    """Prepare a new worker of a pool, and call the initializer in it. Its change of folder lasts."""
    sys.path[:] = start.path
    if start.authkey:
        import multiprocessing

        multiprocessing.current_process().authkey = start.authkey
    classes: dict[portable.ClassName, type] = {}
    portable.use_classes(classes)
    vars(sys.modules["__main__"])["__getattr__"] = _script_class
    copies = _Copies({}, {})
    received = ReceivedGlobals()
    if start.initializer:
        guard.keeps_folder = lambda: True
        try:
            call, copies = _undump(start.initializer, received)
            call()
        except BaseException as error:
            cause = blame(error)
            raise MrtreeError(f"the initializer failed: {cause.error}\n{cause.detail}".rstrip()) from None
        finally:
            guard.keeps_folder = lambda: False
            guard.restore()
    _initialized.set(_Initialized(copies, classes, received))
