"""Slow calls, stored one by one as the function gave them, under a hash of what it was given."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from mrtree.blocks.codec import content_digest, decode, encode
from mrtree.plan.positions import ITEM
from mrtree.plan.stage import Stage
from mrtree.sources.items import Items, ListedItems
from mrtree.store import addresses
from mrtree.worker import context
from mrtree.worker.collect import CallResult
from mrtree.worker.context import CallContext
from mrtree.worker.link import Link
from mrtree.worker.messages import Put
from mrtree.worker.pairs import checked_columns

SLOW = 0.003  # seconds
_LOOK_AHEAD = 32


class CachedCall(NamedTuple):
    """Takes the place of the argument of a call that need not be made."""

    outcome: CallResult


class CallCache:
    def __init__(self, link: Link, stage: Stage, items: Items, eras: tuple[bytes, ...]) -> None:
        self._link, self._stage, self._items, self._eras = link, stage, items, eras
        self.by_argument = not items.single  # if so, `digest` must come before the call, which may change it

    def digest(self, position: int, argument: Any) -> bytes:
        item = position // ITEM
        if not self.by_argument:
            return self._items.digest(item, item + 1)
        return content_digest((item, argument) if self._stage.numbered else argument)

    def store(self, digest: bytes, position: int, outcome: CallResult, call: CallContext) -> CallResult:
        if outcome.runs:
            return outcome
        keys = list(chain.from_iterable(pairs.keys for pairs in outcome.pairs))
        data, holds = encode(keys, list(chain.from_iterable(pairs.values for pairs in outcome.pairs)))
        source = self._source(position, call) if call.asked_at == position else None
        address = addresses.call(self._eras[0], digest)
        self._link.send(Put(address, pickle.dumps((source, data)), [addresses.BLOCK + id for id in holds]))
        return outcome._replace(stored_at=address)

    def _source(self, position: int, call: CallContext) -> tuple[Any, ...] | None:
        """What `source()` gives. The result of a call that asked holds only where that is the same."""
        items = self._items
        if not self.by_argument or not isinstance(items, ListedItems):
            return None
        root = items.root(position // ITEM) if items.rooted else None
        return *items.place(position, self._link), root, call.delimiter

    def recalling(
        self, base: int, calls: Iterable[tuple[int, Any]], call: CallContext
    ) -> Iterator[tuple[int, Any]]:
        rest = iter(calls)
        while ahead := deque(islice(rest, _LOOK_AHEAD)):
            digests = [self.digest(base + offset, argument) for offset, argument in ahead]
            wanted = [addresses.call(era, digest) for digest in digests for era in self._eras]
            found = zip(wanted, self._link.committed(wanted), strict=True)
            while ahead:
                offset, argument = ahead.popleft()
                stored = [(age, *it) for age, it in enumerate(islice(found, len(self._eras))) if it[1]]
                yield offset, (stored and self._recall(base + offset, call, *stored[0])) or argument

    def _recall(
        self, position: int, call: CallContext, age: int, address: bytes, memo: Any
    ) -> CachedCall | None:
        source, data = pickle.loads(memo)
        item, redo = position // ITEM, self._stage.redo
        if source not in (None, self._source(position, call)) or (
            redo and redo(self._items.name(item), item, context.recall)
        ):
            return None
        pairs = checked_columns(*decode(data, self._link), self._link)
        return CachedCall(CallResult([pairs], stored_at=address, kept=age > 0, recalled=True))
