"""One stage's finished work, by fingerprint: the scheduler's `Known`.

Positions are stored relative to a piece's or a leaf's first item, since items move as inputs come and go.
Only tuples and built-in values are pickled here, so the format does not depend on mrtree's classes.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mrtree.blocks.codec import PROTOCOL, BlockRef, Run
from mrtree.plan.positions import ITEM, Spans, items_touched
from mrtree.plan.scheduler import with_failures
from mrtree.plan.tasks import Cause, Checkpoint, Partial, TaskFailure, fingerprint
from mrtree.plan.tree import Shard
from mrtree.sources.items import Items
from mrtree.store import addresses
from mrtree.store.database import Database


class CodeVersion(NamedTuple):
    """The fingerprints of one version of a stage's code."""

    map: bytes
    reduce: bytes


def _plain_run(run: Run) -> list[Any]:
    return list(map(tuple, run))


def _run(plain: list[Any]) -> Run:
    return tuple(BlockRef(*ref) for ref in plain)


def _plain_misses(failures: Iterable[TaskFailure], base: int) -> list[Any]:
    return [
        (failure.start - base, failure.stop - base, tuple(failure.cause), *failure[3:])
        for failure in failures
    ]


def _failures(plain: list[Any], base: int) -> tuple[TaskFailure, ...]:
    return tuple(
        TaskFailure(start + base, stop + base, Cause(*cause), *rest) for start, stop, cause, *rest in plain
    )


def _blocks(runs: Iterable[Run]) -> list[bytes]:
    return [addresses.BLOCK + ref.id for run in runs for ref in run]


def read_partial(database: Database, fingerprint: bytes, base: int = 0) -> Partial | None:
    if (data := database.get(addresses.SHARD + fingerprint)) is None:
        return None
    identity, run, calls, failures = pickle.loads(data)
    return Partial(fingerprint, identity, _run(run), calls, _failures(failures, base))


class StoredResults:
    """`eras[0]` is the code that runs. After --keep-done, `eras[1]` is for work that mixes it with older
    code, and the rest are those older versions.

    `form` is that of the fold's states. The root of a keyed stage holds results, not states, and so has a
    fingerprint of its own, made with `root_form`.
    """

    def __init__(
        self,
        database: Database,
        items: Items,
        spans: Spans,
        eras: Sequence[CodeVersion],
        *,
        form: str,
        root_form: str,
        retry_failed: bool,
        redo: Callable[[int], bool] | None,
        all_costly: bool,
    ) -> None:
        self._all_costly = all_costly
        self._database, self._items, self._spans, self._eras = database, items, spans, eras
        self._form, self._root_form, self._retry_failed, self._redo = form, root_form, retry_failed, redo
        self._piece_eras = [fingerprint(era.map, form) for era in eras]
        self._stored_pieces: dict[bytes, list[bytes]] | None = None

    def leaf_fingerprint(self, leaf: Shard, kept: bool) -> bytes:
        return self._fingerprint(leaf, self._eras[kept], self._items.digest(leaf.start, leaf.stop))

    def parent_fingerprint(self, shard: Shard, children: Sequence[bytes]) -> bytes:
        return self._fingerprint(shard, self._eras[0], b"".join(children))

    def _fingerprint(self, shard: Shard, era: CodeVersion, content: bytes) -> bytes:
        return fingerprint(
            *era, self._form, self._root_form if shard.path == "/" else "", shard.level, content
        )

    def partial(self, fingerprint: bytes) -> Partial | None:
        return read_partial(self._database, fingerprint)

    def leaf(self, leaf: Shard) -> Partial | None:
        digest = self._items.digest(leaf.start, leaf.stop)
        for era in self._eras:
            complete = self._fingerprint(leaf, era, digest)
            for home in complete, with_failures(complete):
                partial = read_partial(self._database, home, leaf.start * ITEM)
                if partial and self._holds(partial.failures, leaf.start, leaf.stop):
                    return partial
        return None

    def _holds(self, failures: Sequence[TaskFailure], start: int, stop: int) -> bool:
        if self._retry_failed and not all(failure.final for failure in failures):
            return False
        return not (self._redo and any(map(self._redo, range(start, stop))))

    def checkpoints(self, leaf: Shard) -> list[Checkpoint]:
        if self._stored_pieces is None:
            self._stored_pieces = {}
            for address in self._database.keys(addresses.PIECE):
                self._stored_pieces.setdefault(address[:-6], []).append(address)
        if not self._stored_pieces:
            return []
        chosen: list[Checkpoint] = []
        item = leaf.start
        while item < leaf.stop:
            digest = self._items.digest(item, item + 1)
            found = [
                checkpoint
                for age, era in enumerate(self._piece_eras)
                for address in self._stored_pieces.get(addresses.checkpoints(era, digest), ())
                if (checkpoint := self._piece(address, item, leaf, kept=age > 0))
            ]
            for checkpoint in sorted(found, key=lambda checkpoint: checkpoint.start):
                if not chosen or chosen[-1].stop <= checkpoint.start:
                    chosen.append(checkpoint)
            item = max(item + 1, chosen[-1].stop // ITEM if chosen else 0)
        return chosen

    def _piece(self, address: bytes, item: int, leaf: Shard, kept: bool) -> Checkpoint | None:
        base = item * ITEM
        start, stop, check, runs, sealed, calls, failures, keeps, lasting = pickle.loads(
            self._database.get(address) or b""
        )
        start, stop, failures = start + base, stop + base, _failures(failures, base)
        if stop > leaf.stop * ITEM or check != self._check(start, stop):
            return None
        if not self._holds(failures, *items_touched(start, stop)):
            return None
        return Checkpoint(
            start, stop, tuple(map(_run, runs)), sealed, calls, failures, keeps, kept, lasting, address
        )

    def _check(self, start: int, stop: int) -> bytes:
        # What an offset means depends on whether the item's lines were counted, which its span tells.
        spans = [self._spans.of(position // ITEM) for position in (start, stop) if position % ITEM]
        return fingerprint(self._items.digest(*items_touched(start, stop)), spans)

    def save_piece(self, checkpoint: Checkpoint) -> Checkpoint:
        item, offset = divmod(checkpoint.start, ITEM)
        base = item * ITEM
        prefix = addresses.checkpoints(self._piece_eras[checkpoint.kept], self._items.digest(item, item + 1))
        address = prefix + offset.to_bytes(6)
        plain = (
            *(offset, checkpoint.stop - base, self._check(checkpoint.start, checkpoint.stop)),
            *(list(map(_plain_run, checkpoint.runs)), checkpoint.sealed, checkpoint.calls),
            *(_plain_misses(checkpoint.failures, base), checkpoint.keeps, checkpoint.lasting),
        )
        self._database.put(
            address, pickle.dumps(plain, PROTOCOL), [*_blocks(checkpoint.runs), *checkpoint.keeps]
        )
        return replace(checkpoint, address=address)

    def save_partial(self, partial: Partial, base: int) -> None:
        plain = (
            partial.identity,
            _plain_run(partial.run),
            partial.calls,
            _plain_misses(partial.failures, base),
        )
        needs = [*_blocks([partial.run]), *partial.keeps]
        self._database.put(addresses.SHARD + partial.fingerprint, pickle.dumps(plain, PROTOCOL), needs)

    def has_many_calls(self) -> bool:
        """Whether enough calls are stored one by one to be worth looking each call up."""
        enough = 1 if self._spans.single or self._all_costly else self._spans.total // 200 + 1
        return sum(len(self._database.keys(addresses.calls(era.map), enough)) for era in self._eras) >= enough
