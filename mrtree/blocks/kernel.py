"""The choice between the compiled modules and their Python twins, which give the same bytes more slowly."""

import os
from importlib import import_module
from typing import Any


def _pure_is_asked_for() -> bool:
    return os.environ.get("MRTREE_PURE", "0") not in ("", "0")


def compiled(name: str) -> Any:
    """Return the compiled module of this full name, or None if it was not built or MRTREE_PURE is set."""
    if _pure_is_asked_for():
        return None
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def describe() -> str:
    """Return the line of `--version` that says which kernel is in use."""
    if compiled("mrtree.blocks._kernel"):
        return "kernel: compiled"
    why = "MRTREE_PURE is set" if _pure_is_asked_for() else "installed without a C compiler"
    return f"kernel: pure Python ({why})"
