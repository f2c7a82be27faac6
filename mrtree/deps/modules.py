"""The code that a job's results depend on: its file, and the local modules that it can import.

Local means: not the standard library's, not an installed package's, and not mrtree's own. Each is read once,
and every process runs it from those very bytes, whatever is on disk or in a `.pyc` by then.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name, spec_from_file_location
from types import ModuleType
from typing import Any

from mrtree.plan.stage import ModuleSources

_OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_local(path: str) -> bool:
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return path.endswith(".py") and not installed and not path.startswith((_OWN, _STANDARD))


def is_own(path: str) -> bool:
    return path.startswith(_OWN)


def _read(path: str) -> tuple[str, bytes]:
    with open(path, "rb") as file:
        return path, file.read()


class Importer:
    """Imports local modules from `sources`, and adds to it those that it has to read."""

    def __init__(self, sources: ModuleSources) -> None:
        self.sources = sources

    def install(self) -> None:
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, Importer))]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name not in self.sources:
            spec = _find(name, path)
            if spec is None and any(known.startswith(f"{name}.") for known in self.sources):
                return ModuleSpec(name, None, is_package=True)  # a package that only its modules vouch for
            if not (spec and spec.origin and is_local(spec.origin)):
                return spec
            self.sources[name] = _read(spec.origin)
        origin = self.sources[name][0]
        folders = [os.path.dirname(origin)] if origin.endswith("/__init__.py") else None
        loader: Any = self
        return spec_from_file_location(name, origin, loader=loader, submodule_search_locations=folders)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, source = self.sources[module.__name__]
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)


def _find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    finders = (finder for finder in sys.meta_path if not isinstance(finder, Importer))
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


def gather(sources: ModuleSources, names: Iterable[str] = ()) -> None:
    """Add the local ones of `names`, and all that any module in `sources` may import later. Runs none."""
    wanted, scanned = set(names), set[str]()
    while wanted or len(scanned) < len(sources):
        for name in wanted:
            _add(sources, name)
        fresh = sources.keys() - scanned
        wanted = {name for module in fresh for name in _imports(module, *sources[module])} - sources.keys()
        scanned |= fresh


def _add(sources: ModuleSources, dotted: str) -> None:
    parts, folders = dotted.split("."), None
    if parts[0] in ("mrtree", "__main__", ""):
        return
    for length in range(1, len(parts) + 1):
        name = ".".join(parts[:length])
        try:
            spec = getattr(sys.modules.get(name), "__spec__", None) or _find(name, folders)
        except (ImportError, KeyError, ValueError):
            spec = None
        if spec and spec.origin and name not in sources:
            if not is_local(spec.origin):
                return
            with suppress(OSError):
                sources[name] = _read(spec.origin)
        # Under pytest a module can be loaded without its parents, so a missing one does not end the search.
        folders = list(spec.submodule_search_locations or ()) if spec else []


def _imports(module: str, path: str, source: bytes) -> Iterator[str]:
    package = module if path.endswith("/__init__.py") else module.rpartition(".")[0]
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # whoever imports it will be told
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(base, names, level):
                with suppress(ImportError):
                    base = resolve_name("." * level + (base or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield name
