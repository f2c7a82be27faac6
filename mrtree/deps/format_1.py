"""The cache keys of store format 1, so that slow calls and finished leaves survive the upgrade.

Format 1 did not know some of today's dependencies, such as the variables that a shell command names. Its
results are taken to have been made with the values that those have in the first run after the upgrade, and
are used only for as long as they keep them. Nothing is used where a revision has been raised since.
"""

from __future__ import annotations

import io
import os
import pickle
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from mrtree.deps import modules
from mrtree.deps.dependencies import Program, Revision
from mrtree.deps.hashing import cache_key
from mrtree.deps.keys import CodeVersion
from mrtree.deps.versions import CHOSEN_JOB, Digests, labelled
from mrtree.options import Options
from mrtree.plan.stage import LoadedJob, Stage

_TIMES = struct.Struct("<qqq")
_FRAME = struct.Struct("<3sQ")  # the start of a pickle, and the length of its first frame


class Format1Keys(NamedTuple):
    """What is needed to look up one stage's results of format 1."""

    versions: tuple[CodeVersion, ...]
    rooted: bool  # whether an item's key held its INPUT argument
    has_states: bool  # whether its partials and checkpoints are still right, and not only its calls

    def items(
        self, names: Sequence[str], marks: Sequence[bytes], roots: list[tuple[int, str]], number: int | None
    ) -> bytes:
        """Return the key of some whole inputs. `number` is that of the first, if results depend on it."""
        hasher = xxh3_128("\0".join(names).encode(errors="surrogatepass") + b"\0" + b"".join(marks))
        if self.rooted:
            hasher.update(ascii(roots).encode())
        if number is not None:
            hasher.update(b"%d" % number)
        return hasher.digest()


def mark(path: str, stamp: Sequence[int], digest: bytes | None) -> bytes:
    """Return what told one version of a file from another: its hash if it was hashed, else its times."""
    with suppress(OSError), open(path, "rb") as file:
        # The zero bytes that a rotated log may begin with were taken for text.
        if file.read(16) == bytes(16):
            return b"corrected"
    return digest.ljust(_TIMES.size) if digest else _TIMES.pack(*stamp[:3])


def has_wrong_sums(blocks: Iterable[bytes]) -> bool:
    """Return whether a partial may hold a sum of arrays, in which small integers wrapped around."""
    return any(name in block for block in blocks for name in (b"numpy", b"pandas", b"polars"))


def chunk_digest(argument: object) -> bytes:
    """Return the hash of a pickled `Chunk`, whose class had another module."""
    data = _without_memo(argument).replace(b"\x13mrtree.sources.file", b"\x12mrtree.inputs.file", 1)
    start, length = _FRAME.unpack_from(data)
    return xxh3_128_digest(_FRAME.pack(start, length - 1) + data[_FRAME.size :])


def _without_memo(argument: object) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True
    pickler.dump(argument)
    return file.getvalue()


def code_versions(
    loaded: LoadedJob, options: Options, now: Digests, then: Digests, generation: str, chunk_size: int | None
) -> list[CodeVersion]:
    """Return the version that format 1 would give each stage. `then` has the last such run's digests."""
    plan = loaded.plan
    code = labelled(plan.code, now)
    rest = labelled((it for it in plan.dependencies if it.label != CHOSEN_JOB), now)
    if any(it == Revision(it.label.removeprefix("mrtree's "), 1) for it in plan.code):
        code = [("the job", then.get("the job", ""))]  # the hash of a built-in job's source in that release
    return [
        CodeVersion(
            cache_key(
                *(generation, index, stage.each, chunk_size, rest),
                code if stage.map_version is None else stage.map_version,
                (options.model, options.context_tokens) if stage.costly else None,
            ),
            cache_key(code if stage.reduce_version is None else stage.reduce_version),
        )
        for index, stage in enumerate(plan.stages)
    ]


def keys_for(
    loaded: LoadedJob, stage: Stage, versions: Sequence[CodeVersion], ran: float
) -> Format1Keys | None:
    """Return a stage's keys, unless its results of format 1, last made at the time `ran`, may be stale."""
    if stage.batch or stage.records or stage.writer or _raised(stage.dependencies):
        return None
    programs = (it.paths[-1] for it in stage.dependencies if isinstance(it, Program) and it.paths)
    if any(os.path.exists(path) and os.path.getmtime(path) > ran for path in programs):
        return None
    if stage.map_version is None and modules.computes_imports(loaded.sources):
        return None
    texts = [source for _, source in loaded.sources.values()] + [loaded.spec.payload]
    rooted = all(any(word in text for text in texts) for word in (b"source", b"root"))
    return Format1Keys(tuple(versions), rooted, has_states=not _raised(stage.reduce_dependencies))


def _raised(dependencies: Sequence[object]) -> bool:
    return any(isinstance(it, Revision) and it.number > 1 for it in dependencies)
