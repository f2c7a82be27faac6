"""Slow calls, stored one by one as the function gave them, under a hash of what it was given."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from mrtree.blocks.encoding import content_digest, decode, encode
from mrtree.inputs.items import Items, ListedItems
from mrtree.planning.positions import ITEM
from mrtree.planning.stages import Stage
from mrtree.store import addresses
from mrtree.tasks import services
from mrtree.tasks.collecting import Outcome
from mrtree.tasks.link import Link
from mrtree.tasks.messages import Put
from mrtree.tasks.pairs import checked_columns
from mrtree.tasks.services import Call

SLOW = 0.003  # seconds
_LOOK_AHEAD = 32


class Recalled(NamedTuple):
    """Takes the place of the argument of a call that need not be made."""

    outcome: Outcome


class Memos:
    def __init__(self, link: Link, stage: Stage, items: Items, eras: tuple[bytes, ...]) -> None:
        self._link, self._stage, self._items, self._eras = link, stage, items, eras
        self.by_argument = not items.single  # if so, `digest` must come before the call, which may change it

    def digest(self, position: int, argument: Any) -> bytes:
        item = position // ITEM
        if not self.by_argument:
            return self._items.digest(item, item + 1)
        return content_digest((item, argument) if self._stage.numbered else argument)

    def store(self, digest: bytes, position: int, outcome: Outcome, call: Call) -> Outcome:
        if outcome.runs:
            return outcome
        keys = list(chain.from_iterable(pairs.keys for pairs in outcome.pairs))
        data, holds = encode(keys, list(chain.from_iterable(pairs.values for pairs in outcome.pairs)))
        source = self._source(position, call) if call.asked_at == position else None
        address = addresses.call(self._eras[0], digest)
        self._link.send(Put(address, pickle.dumps((source, data)), [addresses.BLOCK + id for id in holds]))
        return outcome._replace(stored_at=address)

    def _source(self, position: int, call: Call) -> tuple[Any, ...] | None:
        """What `source()` gives. The result of a call that asked holds only where that is the same."""
        items = self._items
        if not self.by_argument or not isinstance(items, ListedItems):
            return None
        root = items.root(position // ITEM) if items.rooted else None
        return *items.place(position, self._link), root, call.delimiter

    def recalling(self, base: int, calls: Iterable[tuple[int, Any]], call: Call) -> Iterator[tuple[int, Any]]:
        rest = iter(calls)
        while ahead := deque(islice(rest, _LOOK_AHEAD)):
            digests = [self.digest(base + offset, argument) for offset, argument in ahead]
            wanted = [addresses.call(era, digest) for digest in digests for era in self._eras]
            found = zip(wanted, self._link.committed(wanted), strict=True)
            while ahead:
                offset, argument = ahead.popleft()
                stored = [(age, *it) for age, it in enumerate(islice(found, len(self._eras))) if it[1]]
                yield offset, (stored and self._recall(base + offset, call, *stored[0])) or argument

    def _recall(self, position: int, call: Call, age: int, address: bytes, memo: Any) -> Recalled | None:
        source, data = pickle.loads(memo)
        item, redo = position // ITEM, self._stage.redo
        if source not in (None, self._source(position, call)) or (
            redo and redo(self._items.name(item), item, services.recall)
        ):
            return None
        pairs = checked_columns(*decode(data, self._link), self._link)
        return Recalled(Outcome([pairs], stored_at=address, kept=age > 0, recalled=True))
