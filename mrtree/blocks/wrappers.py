"""Copies the wrappers that `functools` puts around a script's functions, which cloudpickle cannot."""

import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

CachedFunction: Any = type(functools.cache(len))


def reduce_wrapper(obj: Any, is_copied: Callable[[Any], bool]) -> Any:
    """Return how to pickle a wrapper, or None. `is_copied` tells a function that cannot be imported."""
    if type(obj) is functools.cached_property:
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    if type(obj) is CachedFunction and is_copied(obj):
        return _cached, (obj.__wrapped__, obj.cache_parameters())
    if type(obj) is FunctionType and {"registry", "dispatch"} <= vars(obj).keys() and is_copied(obj):
        return _dispatching, (dict(vars(obj)["registry"]),)
    return None


def _cached(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatching(registry: Mapping[type, Callable[..., Any]]) -> Any:
    wrapper = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        wrapper.register(kind, function)
    return wrapper
