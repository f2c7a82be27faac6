"""What `codec` and `portable` agree on: the pickle protocol, the rename table, and unfinished modules."""

from types import MappingProxyType, ModuleType

PROTOCOL = 5

# The rename table: classes that stored pickles name by an earlier home, as (module, name) then and now.
MOVED = MappingProxyType(
    {
        ("mrtree.inputs.file", "File"): ("mrtree.sources.file", "File"),
        ("mrtree.inputs.file", "Chunk"): ("mrtree.sources.file", "Chunk"),
        ("mrtree.tasks.services", "Source"): ("mrtree.worker.context", "SourceInfo"),
        ("mrtree.tasks.services", "source"): ("mrtree.worker.context", "source"),
        ("mrtree.llm.summary.notes", "_Note"): ("mrtree.llm.summary", "Note"),
    }
)


def is_being_imported(module: object) -> bool:
    """Return whether a module's own code is still running."""
    return type(module) is ModuleType and getattr(vars(module).get("__spec__"), "_initializing", False)
