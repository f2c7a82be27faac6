"""Turn a pile of files into one answer on all cores, and never lose or repeat finished work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "File",
    "Incomplete",
    "Job",
    "MrtreeError",
    "Result",
    "llm",
    "mapreduce",
    "reducers",
    "run",
    "scan",
    "source",
]

if TYPE_CHECKING:
    from mrtree import llm, reducers
    from mrtree.api import Result, mapreduce, run, scan
    from mrtree.errors import Incomplete, MrtreeError
    from mrtree.job import Job
    from mrtree.sources.file import Chunk, File
    from mrtree.worker.context import source
else:
    # Each name is imported on first use, so that `mrtree --help` and every worker start fast.
    _HOMES = {
        "Chunk": "sources.file",
        "File": "sources.file",
        "Incomplete": "errors",
        "Job": "job",
        "MrtreeError": "errors",
        "source": "worker.context",
    }

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'mrtree' has no attribute {name!r}")
        if name in ("llm", "reducers"):
            return import_module(f"mrtree.{name}")
        globals()[name] = found = getattr(import_module(f"mrtree.{_HOMES.get(name, 'api')}"), name)
        return found

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
