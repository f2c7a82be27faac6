"""What a result depends on. Every cache key is made in this package.

dependencies   code, files, variables, programs and revisions     files      hashing and watching files
versions       job ids, and the version of each stage's code      modules    the job's local modules
keys           the keys of shards, checkpoints, calls and splits  reads      what a call read of its input
format_1       the keys that release 0.1 used
"""

from mrtree.deps.dependencies import (
    FileDependency,
    Program,
    Revision,
    Value,
    Variable,
    command_version,
)
from mrtree.deps.hashing import cache_key

__all__ = ["FileDependency", "Program", "Revision", "Value", "Variable", "cache_key", "command_version"]
