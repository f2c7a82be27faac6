"""The cache keys of shards, checkpoints, calls and splits.

Each key is a hash of a stage's `CodeVersion`, which holds the cache generation, and of those facts about the
items that the calls read. A result is stored with its `reads` flags, and a lookup tries each combination of
flags that the store has for that version. There are seldom more than two.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_128_digest

from mrtree.deps.hashing import cache_key
from mrtree.deps.reads import BYTES, CONTENT, LINE, NAME, PICKLED, ROOT, STAMP
from mrtree.plan.tasks import TaskFailure

BY_CONTENT = CONTENT | BYTES


class CodeVersion(NamedTuple):
    """Hashes of all that a stage's function, and its reducer, depend on beside the inputs."""

    map: bytes
    reduce: bytes


class ItemFacts(NamedTuple):
    """A hash of each thing that calls can read of some consecutive items."""

    versions: bytes  # known without mapping: the content of splits and rows, the stamps of whole files
    names: bytes = b""
    lines: bytes = b""
    roots: bytes = b""
    content: bytes = b""  # of whole files, if they have been hashed
    content_kind: int = 0  # how they were: CONTENT or BYTES
    stamps: bytes = b""  # of whole files whose `versions` are not their stamps

    def key(self, reads: int) -> bytes | None:
        """Return the hash of the facts that `reads` names, or None if they include unknown content."""
        if reads & BY_CONTENT not in (0, self.content_kind):
            return None
        parts = (
            bytes([reads]),
            self.content if reads & BY_CONTENT else self.versions,
            self.names if reads & NAME else b"",
            self.lines if reads & LINE else b"",
            self.roots if reads & ROOT else b"",
            self.stamps if reads & PICKLED else b"",
        )
        return xxh3_128_digest(b"".join(parts))

    def listed_key(self, reads: int) -> bytes:
        """Return the key that can be made without reading any file."""
        key = self.key(by_stamp(reads))
        assert key
        return key


def by_stamp(reads: int) -> int:
    """Return the flags with a whole file's content replaced by its name and stamp."""
    return reads & ~BY_CONTENT | NAME | STAMP if reads & BY_CONTENT else reads


def file_reads(reads: int) -> int:
    """Return what the result of one call on a whole file depends on, from what the call did with it."""
    if reads & STAMP or not reads & BY_CONTENT:  # a file that is never opened counts by name and stamp
        return reads & ~BY_CONTENT | NAME | STAMP
    return reads & ~CONTENT if reads & BYTES else reads


def combined_reads(each_call: Sequence[int] | set[int]) -> int:
    """Return the flags of a result that several calls made."""
    reads = 0
    for flags in each_call:
        reads |= flags
    return by_stamp(reads) if reads & STAMP or reads & BY_CONTENT == BY_CONTENT else reads


class ShardKeys(NamedTuple):
    """Makes the keys of one stage's partials and checkpoints.

    `form` names the form of the fold's states. The root of a keyed stage holds results and not states, so
    its key has `root_form` too.
    """

    version: CodeVersion
    form: str
    root_form: str

    def shard(self, level: int, is_root: bool, content: bytes) -> bytes:
        """Return a shard's key. `content` is the key of a leaf's items, or the children's identities."""
        return cache_key(*self.version, self.form, self.root_form if is_root else "", level, content)

    def checkpoint_prefix(self, first_item: bytes) -> bytes:
        """Return the start of the keys of the checkpoints that begin in an item."""
        return xxh3_128_digest(cache_key(self.version.map, self.form) + first_item)[:10]


def with_failures(leaf: bytes) -> bytes:
    """Return the key that a leaf is stored under if some of its calls failed."""
    return cache_key(leaf, "failed")


def identity_with_failures(leaf: bytes, failures: Sequence[TaskFailure], base: int) -> bytes:
    """Return the identity of a leaf with failures: a hash of its key and each failure's range and kind."""
    return cache_key(leaf, [(it.start - base, it.stop - base, it.whole, it.block) for it in failures])


def key_range(shard: bytes, low: object, high: object) -> bytes:
    return cache_key(shard, low, high)


def broken_merge(shard: bytes, blocks: Sequence[bytes]) -> bytes:
    return cache_key(shard, "broken", blocks)


def call_prefix(version: bytes) -> bytes:
    """Return the start of the keys of all the calls of one version of a function."""
    return version[:4]


def call(version: bytes, argument: bytes) -> bytes:
    return call_prefix(version) + xxh3_128_digest(version + argument)[:12]


def argument_key(digest: bytes, reads: int, source: tuple[object, ...]) -> bytes:
    """Return the key of a line, record or row, with the fields of `source()` that its call read."""
    return cache_key(digest, reads, source)


def reads_prefix(version: bytes) -> bytes:
    """Return the start of the entries that list the `reads` flags which one version's results have."""
    return version[:15]


def probe(generation: str, settings: object, names: Sequence[str], identities: bytes) -> bytes:
    """Return the key of the splits or hashes of some inputs, which hold while their stamps are the same."""
    listed = xxh3_128_digest("\0".join(names).encode(errors="surrogatepass") + b"\0" + identities)
    return cache_key(generation, settings, listed)


def splits(generation: str, settings: object, digest: bytes) -> bytes:
    """Return the key of the splits of any compressed file whose bytes have this digest."""
    return cache_key(generation, "splits", settings, digest)


def split_version(digest: bytes, layout: bytes) -> bytes:
    return xxh3_128_digest(digest + layout)


def input_version(version: bytes, items: ItemFacts) -> bytes:
    """Return what a --map-output file is made from: one input's items, and the code."""
    return cache_key(version, items.versions, items.names)


def entry_prefix(generation: str) -> bytes:
    """Return the start of the keys of the entries that are kept until --fresh, such as model answers."""
    return cache_key(generation)[:4]


def entry(generation: str, key: bytes) -> bytes:
    return entry_prefix(generation) + xxh3_128_digest(key)
