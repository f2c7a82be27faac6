"""The keys of the store. Those of finished work are all one letter and 16 bytes; see docs/store.md."""

from xxhash import xxh3_128_digest

from mrtree.plan.tasks import fingerprint

LENGTH = 17

BLOCK, CALL, LOG, MANIFEST, PIECE, RANGES, SHARD, TOP = (bytes([letter]) for letter in b"BCLMPRST")
SWEPT = (BLOCK, CALL, LOG, MANIFEST, PIECE, RANGES, SHARD, TOP)  # dropped once nothing needs them
NOTE = b"N"  # what a job asked to be remembered. Only --fresh drops it


def block_id(data: bytes) -> bytes:
    return xxh3_128_digest(data)


def calls(era: bytes) -> bytes:
    """The prefix of the stored calls of one version of a function."""
    return CALL + era[:4]


def call(era: bytes, argument: bytes) -> bytes:
    return calls(era) + xxh3_128_digest(era + argument)[:12]


def checkpoints(era: bytes, item: bytes) -> bytes:
    """The prefix of the pieces that start in an item."""
    return PIECE + xxh3_128_digest(era + item)[:10]


def notes(epoch: str) -> bytes:
    return NOTE + fingerprint(epoch)[:4]


def note(epoch: str, key: bytes) -> bytes:
    return notes(epoch) + xxh3_128_digest(key)
