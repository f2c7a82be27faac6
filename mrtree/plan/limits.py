"""Job-wide limits on calls in flight and on their rate, first come first served.

A grant says how long its holder must still wait for its turn, so nothing here needs a timer.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple


class PermitRequest(NamedTuple):
    pool: str
    limit: int | None
    costs: tuple[tuple[str, float], ...] = ()  # each grant moves these meters on by so many seconds
    call: tuple[int, int] | None = None  # (task, position), if it is for a call of the stage itself


class Grant(NamedTuple):
    slot: int  # from 1, and unique among the pool's holders
    wait: float


Holder = tuple[int, int]  # worker, ticket


@dataclass(eq=False, repr=False)
class _Pool:
    waiting: deque[tuple[Holder, PermitRequest]] = field(default_factory=deque)
    free: list[int] = field(default_factory=list)
    held: int = 0


class Permits:
    """Each method returns the grants that have become possible."""

    def __init__(self) -> None:
        self._pools: defaultdict[str, _Pool] = defaultdict(_Pool)
        self._meters: dict[str, float] = {}  # when each has room again
        self._held: dict[Holder, tuple[PermitRequest, int]] = {}

    def request(self, holder: Holder, request: PermitRequest, now: float) -> list[tuple[Holder, Grant]]:
        pool = self._pools[request.pool]
        pool.waiting.append((holder, request))
        return self._grant(pool, now)

    def release(self, holder: Holder, now: float) -> list[tuple[Holder, Grant]]:
        if holder not in self._held:
            return []
        request, slot = self._held.pop(holder)
        pool = self._pools[request.pool]
        pool.held -= 1
        heapq.heappush(pool.free, slot)
        if not pool.held and not pool.waiting:  # a model job has a pool for each distinct request
            del self._pools[request.pool]
        return self._grant(pool, now)

    def forget(self, worker: int, now: float) -> list[tuple[Holder, Grant]]:
        for pool in self._pools.values():
            pool.waiting = deque(entry for entry in pool.waiting if entry[0][0] != worker)
        lost = [holder for holder in self._held if holder[0] == worker]
        return [grant for holder in lost for grant in self.release(holder, now)]

    def calls(self) -> list[tuple[int, int]]:
        """The (task, position) of each call in flight."""
        return [request.call for request, _ in self._held.values() if request.call]

    def _grant(self, pool: _Pool, now: float) -> list[tuple[Holder, Grant]]:
        grants = []
        while pool.waiting and pool.held < (pool.waiting[0][1].limit or pool.held + 1):
            holder, request = pool.waiting.popleft()
            turn = max([now, *(self._meters.get(meter, now) for meter, _ in request.costs)])
            self._meters.update((meter, turn + seconds) for meter, seconds in request.costs)
            pool.held += 1
            slot = heapq.heappop(pool.free) if pool.free else pool.held
            self._held[holder] = request, slot
            grants.append((holder, Grant(slot, turn - now)))
        return grants
