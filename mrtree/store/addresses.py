"""The addresses of the store's entries: one letter for the kind, then a key that `deps` made."""

from xxhash import xxh3_128_digest

from mrtree.deps import keys

LENGTH = 17
BLOCK, CALL, READS, LOG, MANIFEST, CHECKPOINT, SPLITS, SHARD, TOP = (bytes([it]) for it in b"BCDLMPRST")
# Garbage collection drops these once nothing needs them.
COLLECTED = (BLOCK, CALL, READS, LOG, MANIFEST, CHECKPOINT, SPLITS, SHARD, TOP)
IMPORTS = b"I"  # the modules that a job imported as it ran
ENTRY = b"N"  # what a job asked to keep, such as a model's answer. Only --fresh drops it


def block_id(data: bytes) -> bytes:
    return xxh3_128_digest(data)


def calls(version: bytes) -> bytes:
    """Return the prefix of the stored calls of one version of a function."""
    return CALL + keys.call_prefix(version)


def call(version: bytes, argument: bytes) -> bytes:
    return CALL + keys.call(version, argument)


def reads(version: bytes, flags: int | None = None) -> bytes:
    """Return the entry which says that a result has these `deps.reads` flags, or the prefix of all such."""
    return READS + keys.reads_prefix(version) + (b"" if flags is None else bytes([flags]))


def entries(generation: str) -> bytes:
    return ENTRY + keys.entry_prefix(generation)


def entry(generation: str, key: bytes) -> bytes:
    return ENTRY + keys.entry(generation, key)
