"""The code that a job's results depend on: its file, and the local modules that it can import.

Local means: not the standard library's, not an installed package's, and not mrtree's own. Each is read once,
and every process runs it from those very bytes, whatever is on disk or in a `.pyc` by then.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name, spec_from_file_location
from types import ModuleType
from typing import Any, NamedTuple

from mrtree.deps.hashing import cache_key
from mrtree.plan.stage import ModuleSources

_OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = os.path.dirname(os.__file__)


def is_local(path: str) -> bool:
    """Return whether a file is Python source of the user's own."""
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return path.endswith(".py") and not installed and not path.startswith((_OWN, _STANDARD + os.sep))


def is_own(path: str) -> bool:
    """Return whether a file is part of mrtree."""
    return path.startswith(_OWN)


class Import(NamedTuple):
    """A local module that was imported from its one path, or that was looked for in vain at `paths`."""

    name: str
    paths: tuple[str, ...]
    digest: str  # of its source; empty if it was not found

    def current_digest(self) -> str:
        for path in self.paths:
            with suppress(OSError):
                return cache_key(_read(path)[1]).hex()
        return ""


def _read(path: str) -> tuple[str, bytes]:
    with open(path, "rb") as file:
        return path, file.read()


class Importer:
    """An import hook that runs local modules from `sources`, and adds to it those that it has to read.

    `report` is told of each of those, and of each module that a local file could have provided but did not.
    """

    def __init__(self, sources: ModuleSources, report: Callable[[Import], None] | None = None) -> None:
        self.sources, self._report = sources, report or (lambda found: None)
        self._replaced: list[Any] = []

    def install(self) -> None:
        self._replaced = [finder for finder in sys.meta_path if isinstance(finder, Importer)]
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder not in self._replaced)]

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path[:] = [*self._replaced, *(finder for finder in sys.meta_path if finder is not self)]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name not in self.sources:
            spec = _find(name, path)
            if spec is None and any(known.startswith(f"{name}.") for known in self.sources):
                return ModuleSpec(name, None, is_package=True)  # a package that only its modules vouch for
            if spec is None and (places := _local_places(name, path)):
                self._report(Import(name, places, ""))
            if not (spec and spec.origin and is_local(spec.origin)):
                return spec
            self.sources[name] = _read(origin := os.path.abspath(spec.origin))
            self._report(Import(name, (origin,), cache_key(self.sources[name][1]).hex()))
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


def _local_places(name: str, folders: Sequence[str] | None) -> tuple[str, ...]:
    """Return the files that would provide a module, if a user made one."""
    stems = (os.path.abspath(os.path.join(folder, name.rpartition(".")[2])) for folder in folders or sys.path)
    return tuple(filter(is_local, (stem + end for stem in stems for end in (".py", "/__init__.py"))))


def gather(sources: ModuleSources, names: Iterable[str] = ()) -> None:
    """Add the local ones of `names`, and all that any module in `sources` may import later. None is run."""
    wanted, scanned = set(names), set[str]()
    while wanted or len(scanned) < len(sources):
        for name in wanted:
            _add(sources, name)
        fresh = sources.keys() - scanned
        wanted = {name for module in fresh for name in _imports(module, *sources[module])} - sources.keys()
        scanned |= fresh


def computes_imports(sources: ModuleSources) -> bool:
    """Return whether any of these modules imports by a name that it computes."""
    return any("" in _imports(module, *source) for module, source in sources.items())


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
    """Yield the names that a module's source imports anywhere, and "" for each that it computes."""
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
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"), [first, *_]
            ):
                yield first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) else ""
