"""Turn a pile of files into one answer on all cores, and never lose or repeat finished work."""

__version__ = "0.2.0"

__all__ = [
    "Chunk",
    "File",
    "Incomplete",
    "Job",
    "MrtreeError",
    "Pool",
    "Result",
    "imap",
    "llm",
    "mapreduce",
    "reducers",
    "run",
    "scan",
    "source",
]

TYPE_CHECKING = False  # as `typing` has it, whose import would delay the start of the workers
if TYPE_CHECKING:
    from mrtree import llm, reducers
    from mrtree.api import mapreduce, run, scan
    from mrtree.errors import Incomplete, MrtreeError
    from mrtree.job import Job
    from mrtree.pool import Pool, imap
    from mrtree.pool import map as map
    from mrtree.result import Result
    from mrtree.sources.file import Chunk, File
    from mrtree.worker.context import source
else:

    def __getattr__(name: str) -> object:
        """Import each public name on first use, so that `mrtree --help` and every worker start fast."""
        from importlib import import_module

        if name not in __dir__():
            raise AttributeError(f"module 'mrtree' has no attribute {name!r}")
        if name in ("llm", "reducers"):
            return import_module(f"mrtree.{name}")
        homes = {
            "sources.file": ("Chunk", "File"),
            "errors": ("Incomplete", "MrtreeError"),
            "job": ("Job",),
            "pool": ("Pool", "imap", "map"),
            "result": ("Result",),
            "worker.context": ("source",),
        }
        home = next((home for home, names in homes.items() if name in names), "api")
        globals()[name] = found = getattr(import_module(f"mrtree.{home}"), name)
        return found

    def __dir__() -> list[str]:
        return [*__all__, "map", "__version__"]  # `import *` must not hide the built-in `map`
