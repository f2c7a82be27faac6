"""Keeps track of the user's own modules that a pool's caller has imported, to notice a reload."""

import sys
from types import ModuleType

from mrtree.deps.modules import is_local


class LocalModules:
    """The caller's local modules. `importlib.reload` gives a module a new spec, which is how it is seen."""

    def __init__(self) -> None:
        self._specs: dict[ModuleType, object] = {}
        self._count = 0  # of `sys.modules`, when it was last searched
        self._find_new()

    def _find_new(self) -> None:
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            for name, module in list(sys.modules.items()):
                is_module = type(module) is ModuleType and name != "__main__"
                if is_module and is_local(str(vars(module).get("__file__"))):
                    self._specs.setdefault(module, module.__spec__)

    def paths(self) -> list[str]:
        self._find_new()
        return [str(module.__file__) for module in list(self._specs)]

    def reloaded(self) -> list[str]:
        """Return the paths of those that were reloaded since the last call."""
        self._find_new()
        changed = [module for module, spec in list(self._specs.items()) if module.__spec__ is not spec]
        self._specs.update({module: module.__spec__ for module in changed})
        return [str(module.__file__) for module in changed]
