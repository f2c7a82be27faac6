"""Pickles what no other process can import: lambdas, closures, and the classes of a script or the REPL.

cloudpickle does the work. The main change is that a class that is copied keeps one identity, by its name,
so that its instances come back as instances of the caller's own class, in this run and in later ones.
Stored blocks name `_adopt`, `_fill`, `_fill_enum` and `_code`: do not move them.
"""

from __future__ import annotations

import dis
import io
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle
from xxhash import xxh3_128_digest

from mrtree.blocks.wrappers import CachedFunction, reduce_wrapper

PROTOCOL = 5

ClassName = tuple[str, str]  # a scope, and a qualified name
Renames = Mapping[tuple[str, str], tuple[str, str]]  # (module, name), then and now


class _Registry:
    """The copied classes of this process. As with `sys.modules`, one for each process is the very point.

    `pickle.loads` gives `_adopt` no argument through which another could be passed.
    """

    def __init__(self) -> None:
        self.by_name: ContextVar[MutableMapping[ClassName, type]] = ContextVar(
            "mrtree classes",
            default=WeakValueDictionary(),  # noqa: B039
        )
        self.names: WeakKeyDictionary[type, ClassName] = WeakKeyDictionary()
        self.unfilled: WeakSet[type] = WeakSet()
        self.lock = threading.RLock()


_REGISTRY = _Registry()


def use_classes(classes: MutableMapping[ClassName, type]) -> None:
    """Keep this context's copied classes in `classes`, so that a lasting worker takes new definitions."""
    _REGISTRY.by_name.set(classes)


def copied_class(name: ClassName) -> type | None:
    return _REGISTRY.by_name.get().get(name)


def _adopt(name: ClassName, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    classes = _REGISTRY.by_name.get()
    if (found := classes.get(name)) is None:
        classes[name] = found = make(*arguments)
        _REGISTRY.names[found], found.__qualname__ = name, name[1]
        _REGISTRY.unfilled.add(found)
    return found


def _fill(set_state: Callable[[type, Any], None], cls: type, state: Any) -> None:
    if cls in _REGISTRY.unfilled:
        _REGISTRY.unfilled.discard(cls)
        set_state(cls, state)


def _fill_enum(set_state: Callable[[type, Any], None], members: dict[str, Any], cls: Any, state: Any) -> None:
    set_state(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


def _is_copied(function: Any) -> bool:
    """Return whether another process could not import a function by its name."""
    copied = "__main__", *cloudpickle.list_registry_pickle_by_value()
    return function.__module__ in copied or "<locals>" in function.__qualname__


def _code(make: Callable[..., CodeType], arguments: tuple[Any, ...], filename: str) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


class PortablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Records the modules that the pickle needs, and the classes that it copies."""

    _copies_slots = True

    def __init__(self, file: io.BytesIO, buffer_callback: Any = None) -> None:
        super().__init__(file, PROTOCOL, buffer_callback)
        self.modules: set[str] = set()
        self.classes: dict[ClassName, type] = {}
        self.kinds: set[type] = set()  # of the objects that pickle has no opcode for

    def reducer_override(self, obj: Any) -> Any:
        self.kinds.add(type(obj))
        if wrapper := reduce_wrapper(obj, _is_copied):
            return wrapper
        reduced = super().reducer_override(obj)
        if isinstance(obj, CodeType):
            self.modules.update(_imports(obj))
            return self._reduce_code(obj)
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif reduced is NotImplemented and isinstance(obj, type | FunctionType | CachedFunction):
            self.modules.add(obj.__module__ or "")
        elif isinstance(obj, type) and len(reduced) == 6:
            make, (*arguments, random_id, extra), state, _, _, set_state = reduced
            state[0].pop("__firstlineno__", None)  # Python 3.13's. A class that has moved is the same class
            # The classes that one function makes all have one name.
            scope = random_id if "<locals>" in obj.__qualname__ else obj.__module__
            if self.classes.get((scope, obj.__qualname__), obj) is not obj:
                # `@dataclass(slots=True)` makes a second class, whose methods still refer to the first.
                scope += " (earlier)"
            name = _REGISTRY.names.setdefault(obj, (scope, obj.__qualname__))
            _REGISTRY.by_name.get()[name] = self.classes[name] = obj
            if issubclass(obj, Enum):
                if members := _own_attributes(obj):
                    set_state = partial(_fill_enum, set_state, members)
            elif self._copies_slots and "__slots__" in vars(
                obj
            ):  # they work only if the class is made with them
                arguments[-1] = {**arguments[-1], "__slots__": vars(obj)["__slots__"]}
            skeleton = name, make, (*arguments, None, extra)
            return _adopt, skeleton, state, None, None, partial(_fill, set_state)
        return reduced

    def _reduce_code(self, code: CodeType) -> Any:
        # cloudpickle drops the file's name, which a traceback needs.
        return _code, (*self.dispatch_table[CodeType](code), code.co_filename)


def _own_attributes(cls: type[Enum]) -> dict[str, Any]:
    """Return what an enum's `__init__` has set on each member."""
    builtin = "_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"
    members = {
        name: {key: value for key, value in vars(member).items() if key not in builtin}
        for name, member in cls.__members__.items()
    }
    return {name: attributes for name, attributes in members.items() if attributes}


@lru_cache(1024)
def _imports(code: CodeType) -> tuple[str, ...]:
    return tuple(it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME")


class _HashingPickler(PortablePickler):
    """Leaves out the order of sets, which strings are one object, and where in its file a function is.

    A class or function of mrtree's that has moved is written under its first name, so the hash stays.
    """

    _copies_slots = False  # they are among the class's attributes too

    def __init__(self, file: io.BytesIO, moved: Renames) -> None:
        super().__init__(file)
        self._moved, self._first_names = moved, {now: then for then, now in moved.items()}
        self._next_strings: list[str] = []

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented and isinstance(obj, type | FunctionType):
            self._next_strings = list(self._first_names.get((obj.__module__, obj.__qualname__), ()))
        return reduced

    def _reduce_code(self, code: CodeType) -> Any:
        return self.dispatch_table[CodeType](code.replace(co_filename="", co_firstlineno=1, co_linetable=b""))

    def persistent_id(self, obj: Any) -> bytes | None:
        if type(obj) is str:
            return (self._next_strings.pop(0) if self._next_strings else obj).encode(errors="surrogatepass")
        return (
            b"".join(sorted(_hash(it, self._moved) for it in obj)) if type(obj) in (set, frozenset) else None
        )


class _DataPickler(pickle.Pickler):
    """The standard pickler, which is quicker. It refuses what another process could not import."""

    def __init__(self, file: io.BytesIO, buffer_callback: Any) -> None:
        super().__init__(file, PROTOCOL, buffer_callback=buffer_callback)
        self.kinds: set[type] = set()

    @cached_property
    def _cannot_import(self) -> set[str]:
        return {"__main__", *(module.__name__ for module in _unfinished_modules())}

    def reducer_override(self, obj: Any) -> Any:
        self.kinds.add(type(obj))
        if isinstance(obj, type | FunctionType | CachedFunction) and obj.__module__ in self._cannot_import:
            raise pickle.PicklingError
        return NotImplemented


def _unfinished_modules() -> set[ModuleType]:
    """Return the modules that some thread is importing. The stacks are far shorter than `sys.modules`."""
    frames = (frame for top in sys._current_frames().values() for frame in _stack(top))
    found = set()
    for frame in frames:
        if frame.f_code.co_name == "<module>" and (name := frame.f_globals.get("__name__")) != "__main__":
            module = sys.modules.get(name or "")
            if module and frame.f_globals is getattr(module, "__dict__", None) and module.__spec__:
                found.add(module)
    return found


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@contextmanager
def copying_unfinished_modules() -> Iterator[None]:
    """Copy by value from any module that is being imported: to import it again would start its job again."""
    with _REGISTRY.lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [it for it in _unfinished_modules() if it.__name__ not in registered]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def dumps(value: Any) -> tuple[bytes, tuple[str, ...]]:
    """Return the pickle of `value`, and the modules that it refers to or that its code imports."""
    pickler = PortablePickler(file := io.BytesIO())
    with copying_unfinished_modules():
        pickler.dump(value)
    return file.getvalue(), tuple(sorted(pickler.modules))


def dumps_data(
    value: Any, in_band: bool = False, copier: type[PortablePickler] = PortablePickler
) -> tuple[bytes, list[pickle.PickleBuffer], set[type]]:
    """Pickle a value that is most likely plain data. Also return its buffers and the types of its objects."""
    buffers: list[pickle.PickleBuffer] = []
    keep = None if in_band else buffers.append
    pickler: _DataPickler | PortablePickler = _DataPickler(file := io.BytesIO(), keep)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        buffers.clear()
        pickler = copier(file := io.BytesIO(), keep)
        with copying_unfinished_modules():
            pickler.dump(value)
    return file.getvalue(), buffers, pickler.kinds


@lru_cache(256)
def dumps_class(cls: type) -> bytes:
    return dumps(cls)[0]


def version(value: Any, moved: Renames) -> bytes:
    """Return a hash that is the same wherever the code and the data are. `moved` is `codec.MOVED`."""
    with copying_unfinished_modules():
        return _hash(value, moved)


def versions(values: Iterable[Any]) -> list[bytes]:
    """Return a hash of each value's content, which is likewise the same in every process."""
    with copying_unfinished_modules():
        return list(map(_content_hash, values))


def versions_and_modules(values: Iterable[Any]) -> list[tuple[bytes, frozenset[str]]]:
    """Return what `versions` does, each with the modules that the value refers to."""
    with copying_unfinished_modules():
        return list(map(_hash_and_modules, values))


class _ContentPickler(_HashingPickler):
    """Also tells strings, sets and frozensets apart, and leaves out what pickle itself caches in a class."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and reduced[0] is _adopt:
            reduced[2][0].pop("__slotnames__", None)
        return reduced

    def persistent_id(self, obj: Any) -> bytes | None:
        if type(obj) in (set, frozenset):
            return b"\xff" + type(obj).__name__.encode() + b"".join(sorted(map(_content_hash, obj)))
        return super().persistent_id(obj)


def _content_hash(value: Any) -> bytes:
    return _hash_and_modules(value)[0]


def _hash_and_modules(value: Any) -> tuple[bytes, frozenset[str]]:
    if type(value) in (int, float, str, bytes):
        return xxh3_128_digest(pickle.dumps(value, PROTOCOL)), frozenset()
    (pickler := _ContentPickler(file := io.BytesIO(), {})).dump(value)
    return xxh3_128_digest(file.getbuffer()), frozenset(pickler.modules)


def _hash(value: Any, moved: Renames) -> bytes:
    _HashingPickler(file := io.BytesIO(), moved).dump(value)
    return xxh3_128_digest(file.getvalue())
