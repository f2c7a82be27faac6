"""One stage's finished work, by fingerprint: the scheduler's `Known`.

Positions are stored relative to a piece's or a leaf's first item, since items move as inputs come and go.
Only tuples and built-in values are pickled here, so the format does not depend on mrtree's classes.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mrtree.blocks.encoding import PROTOCOL, BlockRef, Run
from mrtree.inputs.items import Items
from mrtree.planning.positions import ITEM, Spans, items_touched
from mrtree.planning.scheduler import with_failures
from mrtree.planning.tree import Shard
from mrtree.planning.work import Cause, Miss, Partial, Piece, fingerprint
from mrtree.store import addresses
from mrtree.store.database import Database


class Era(NamedTuple):
    """The fingerprints of one version of a stage's code."""

    map: bytes
    reduce: bytes


def _plain_run(run: Run) -> list[Any]:
    return list(map(tuple, run))


def _run(plain: list[Any]) -> Run:
    return tuple(BlockRef(*ref) for ref in plain)


def _plain_misses(misses: Iterable[Miss], base: int) -> list[Any]:
    return [(miss.start - base, miss.stop - base, tuple(miss.cause), *miss[3:]) for miss in misses]


def _misses(plain: list[Any], base: int) -> tuple[Miss, ...]:
    return tuple(Miss(start + base, stop + base, Cause(*cause), *rest) for start, stop, cause, *rest in plain)


def _blocks(runs: Iterable[Run]) -> list[bytes]:
    return [addresses.BLOCK + ref.id for run in runs for ref in run]


def read_partial(database: Database, fingerprint: bytes, base: int = 0) -> Partial | None:
    if (data := database.get(addresses.SHARD + fingerprint)) is None:
        return None
    identity, run, calls, misses = pickle.loads(data)
    return Partial(fingerprint, identity, _run(run), calls, _misses(misses, base))


class Ledger:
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
        eras: Sequence[Era],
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

    def _fingerprint(self, shard: Shard, era: Era, content: bytes) -> bytes:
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
                if partial and self._holds(partial.misses, leaf.start, leaf.stop):
                    return partial
        return None

    def _holds(self, misses: Sequence[Miss], start: int, stop: int) -> bool:
        if self._retry_failed and not all(miss.final for miss in misses):
            return False
        return not (self._redo and any(map(self._redo, range(start, stop))))

    def pieces(self, leaf: Shard) -> list[Piece]:
        if self._stored_pieces is None:
            self._stored_pieces = {}
            for address in self._database.keys(addresses.PIECE):
                self._stored_pieces.setdefault(address[:-6], []).append(address)
        if not self._stored_pieces:
            return []
        chosen: list[Piece] = []
        item = leaf.start
        while item < leaf.stop:
            digest = self._items.digest(item, item + 1)
            found = [
                piece
                for age, era in enumerate(self._piece_eras)
                for address in self._stored_pieces.get(addresses.pieces(era, digest), ())
                if (piece := self._piece(address, item, leaf, kept=age > 0))
            ]
            for piece in sorted(found, key=lambda piece: piece.start):
                if not chosen or chosen[-1].stop <= piece.start:
                    chosen.append(piece)
            item = max(item + 1, chosen[-1].stop // ITEM if chosen else 0)
        return chosen

    def _piece(self, address: bytes, item: int, leaf: Shard, kept: bool) -> Piece | None:
        base = item * ITEM
        start, stop, check, runs, sealed, calls, misses, keeps, lasting = pickle.loads(
            self._database.get(address) or b""
        )
        start, stop, misses = start + base, stop + base, _misses(misses, base)
        if stop > leaf.stop * ITEM or check != self._check(start, stop):
            return None
        if not self._holds(misses, *items_touched(start, stop)):
            return None
        return Piece(
            start, stop, tuple(map(_run, runs)), sealed, calls, misses, keeps, kept, lasting, address
        )

    def _check(self, start: int, stop: int) -> bytes:
        # What an offset means depends on whether the item's lines were counted, which its span tells.
        spans = [self._spans.of(position // ITEM) for position in (start, stop) if position % ITEM]
        return fingerprint(self._items.digest(*items_touched(start, stop)), spans)

    def save_piece(self, piece: Piece) -> Piece:
        item, offset = divmod(piece.start, ITEM)
        base = item * ITEM
        prefix = addresses.pieces(self._piece_eras[piece.kept], self._items.digest(item, item + 1))
        address = prefix + offset.to_bytes(6)
        plain = (
            *(offset, piece.stop - base, self._check(piece.start, piece.stop)),
            *(list(map(_plain_run, piece.runs)), piece.sealed, piece.calls),
            *(_plain_misses(piece.misses, base), piece.keeps, piece.lasting),
        )
        self._database.put(address, pickle.dumps(plain, PROTOCOL), [*_blocks(piece.runs), *piece.keeps])
        return replace(piece, address=address)

    def save_partial(self, partial: Partial, base: int) -> None:
        plain = partial.identity, _plain_run(partial.run), partial.calls, _plain_misses(partial.misses, base)
        needs = [*_blocks([partial.run]), *partial.keeps]
        self._database.put(addresses.SHARD + partial.fingerprint, pickle.dumps(plain, PROTOCOL), needs)

    def has_many_calls(self) -> bool:
        """Whether enough calls are stored one by one to be worth looking each call up."""
        enough = 1 if self._spans.single or self._all_costly else self._spans.total // 200 + 1
        return sum(len(self._database.keys(addresses.calls(era.map), enough)) for era in self._eras) >= enough
