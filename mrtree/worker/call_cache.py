"""The call cache: slow calls, stored one by one under a hash of what they were given and what they read."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from mrtree import formats
from mrtree.blocks.codec import content_digest, decode, encode
from mrtree.deps import format_1, keys
from mrtree.deps.keys import ItemFacts
from mrtree.deps.reads import DELIMITER, LINE, NAME, ROOT, STAMP
from mrtree.plan.positions import ITEM
from mrtree.plan.stage import Stage
from mrtree.sources.file import File
from mrtree.sources.items import DIGEST, ListedItems
from mrtree.store import addresses
from mrtree.worker import context
from mrtree.worker.collect import CallResult
from mrtree.worker.context import CallContext
from mrtree.worker.messages import Put
from mrtree.worker.pairs import checked_columns

SLOW = 0.003  # seconds
_LOOK_AHEAD = 32
_FORMAT_1 = -1  # in place of a stored call's `reads`


class CachedCall(NamedTuple):
    """Takes the place of the argument of a call that need not be made."""

    outcome: CallResult


class _Candidate(NamedTuple):
    """An address at which a call may be stored."""

    address: bytes
    age: int  # of the code version; 0 is the present one
    reads: int


def always_reads(stage: Stage) -> int:
    """Return the `deps.reads` flags that every result of a stage has, whatever its calls do."""
    mode = formats.mode(stage.each)
    if mode.stored or (stage.by_content and not stage.map_output and not stage.numbered and not mode.values):
        return 0
    return NAME | STAMP if mode.one_call else NAME


class CallCache:
    """Stores and looks up the calls of one task. `digests` gets the hash of each file whose call is found."""

    def __init__(self, call: CallContext, stage: Stage, digests: dict[str, bytes | None]) -> None:
        assert call.task and call.items
        self._task, self._items, self._link = call.task, call.items, call.run.link
        self._stage, self._log, self._digests = stage, call.log, digests
        self._mode, self._checksum = formats.mode(stage.each), call.run.config.options.checksum
        self._announced: set[tuple[int, int]] = set()  # (age, reads) that the store has been told of
        self._last_facts = -1, ItemFacts(b"")
        self.by_argument = not call.items.single  # if so, `digest` must come before the call can change it

    def digest(self, position: int, argument: Any) -> Any:
        """Return what `store` needs to know of a call's argument: its hash, or else the argument itself."""
        if not self.by_argument:
            return argument if type(argument) is File else True
        try:
            return content_digest((position // ITEM, argument) if self._stage.numbered else argument)
        except RecursionError:  # such a call is made, but never stored by itself
            return b""

    def _facts(self, item: int) -> ItemFacts:
        if (last := self._last_facts)[0] != item:  # read once, since calls may be stored from other threads
            self._last_facts = last = item, self._items.facts(item, item + 1)
        return last[1]

    def _key(self, digest: Any, position: int, reads: int, call: CallContext) -> bytes | None:
        item = position // ITEM
        if not self.by_argument:
            return self._facts(item).key(reads)
        if not (reads and isinstance(self._items, ListedItems)):
            return keys.argument_key(digest, 0, ())
        name, line, _ = self._items.place(position)
        fields = {NAME: name, LINE: line, ROOT: self._items.root(item), DELIMITER: call.delimiter}
        return keys.argument_key(digest, reads, tuple(it for flag, it in fields.items() if reads & flag))

    def store(self, digest: Any, position: int, outcome: CallResult, call: CallContext) -> CallResult:
        """Store a call that has just ended, and return its result with the address."""
        if outcome.runs or digest == b"":
            return outcome
        reads, content = call.reads_at(position), None
        if not self.by_argument:
            if type(digest) is File:
                reads, content = keys.file_reads(reads | digest._reads), digest._digest
            reads = keys.combined_reads([reads, always_reads(self._stage)])
        pairs = list(chain.from_iterable(it.keys for it in outcome.pairs))
        data, holds = encode(pairs, list(chain.from_iterable(it.values for it in outcome.pairs)))
        tallies = [it[1:] for it in self._log.tallies[-1000:] if it[0] == position]
        payload = pickle.dumps((reads, content, tallies, data))
        address = self._put(payload, [addresses.BLOCK + id for id in holds], digest, position, 0, call)
        return outcome._replace(stored_at=address)

    def _put(
        self, payload: bytes, needs: list[bytes], digest: Any, position: int, age: int, call: CallContext
    ) -> bytes:
        """Store a call. One that read only a file's content goes under that, and its stamp points there."""
        version, (reads, content, *_) = self._task.versions[age], pickle.loads(payload)
        if reads & keys.BY_CONTENT and content:
            item = position // ITEM
            facts = self._items.facts(item, item + 1)
            facts = facts._replace(content=addresses.block_id(content), content_kind=reads & keys.BY_CONTENT)
            target = addresses.call(version, facts.key(reads) or b"")
            self._link.store(Put(target, payload, needs))
            return self._point_to(target, reads, position, age, call)
        address = addresses.call(version, self._key(digest, position, keys.by_stamp(reads), call) or b"")
        entry = Put(address, payload, [*needs, self._announce(age, reads)], call_of=self._task.task.shard)
        self._link.store(entry, temporary=bool(self._stage.writer))
        return address

    def _point_to(self, target: bytes, reads: int, position: int, age: int, call: CallContext) -> bytes:
        key = self._key(None, position, keys.by_stamp(reads), call) or b""
        address = addresses.call(self._task.versions[age], key)
        self._link.send(
            Put(address, target, [target, self._announce(age, reads)], call_of=self._task.task.shard)
        )
        return address

    def _announce(self, age: int, reads: int) -> bytes:
        address = addresses.reads(self._task.versions[age], reads)
        if (age, reads) not in self._announced:
            self._announced.add((age, reads))
            self._link.send(Put(address, b""))
        return address

    def with_cached_calls(
        self, base: int, calls: Iterable[tuple[int, Any]], call: CallContext
    ) -> Iterator[tuple[int, Any]]:
        """Yield the calls, with a `CachedCall` for the argument of each that is stored."""
        rest = iter(calls)
        while ahead := deque(islice(rest, _LOOK_AHEAD)):
            wanted = [self.candidates(base + offset, argument, call) for offset, argument in ahead]
            found = iter(self._link.committed([it.address for some in wanted for it in some]))
            for candidates in wanted:
                offset, argument = ahead.popleft()
                stored = [(it, data) for it, data in zip(candidates, found, strict=False) if data]
                yield offset, (stored and self._load(base + offset, argument, call, *stored[0])) or argument

    def candidates(self, position: int, argument: Any, call: CallContext) -> list[_Candidate]:
        """Return the addresses at which a call may be stored, the best first."""
        assert self._task.look_up
        every_reads, old = self._task.look_up
        digest = self.digest(position, argument)
        flags = dict.fromkeys([*map(keys.by_stamp, every_reads), *every_reads])
        known = {key: reads for reads in flags if (key := self._key(digest, position, reads, call))}
        found = [
            _Candidate(addresses.call(version, key), age, reads)
            for age, version in enumerate(self._task.versions)
            for key, reads in known.items()
        ]
        if old:
            item, accepts_older_code = position // ITEM, len(self._task.versions) > 1
            if not self.by_argument:
                digest = self._items.format_1_key(item, item + 1, old, self._checksum)
            elif self._mode.chunks:
                digest = format_1.chunk_digest((item, argument) if self._stage.numbered else argument)
            found += (
                _Candidate(addresses.call(it.map, digest), age > 0 and accepts_older_code, _FORMAT_1)
                for age, it in enumerate(old.versions)
            )
        return found

    def is_stale(self, item: int) -> bool:
        """Return whether an item must be mapped again, although its call is stored."""
        stage, items = self._stage, self._items
        if stage.redo and stage.redo(items.name(item), item, context.look_up):
            return True
        if not stage.map_output or stage.writer:
            return False
        assert isinstance(items, ListedItems)
        versions = [keys.input_version(it, items.facts(item, item + 1)) for it in self._task.versions]
        path = stage.map_output.path(items.input(item), item, items.root(item))
        return bool(stage.map_output.is_stale(path, versions, self._link.fetch, context.look_up))

    def _load(
        self, position: int, argument: Any, call: CallContext, found: _Candidate, payload: bytes | None
    ) -> CachedCall | None:
        address, age, _ = found
        if found.reads == _FORMAT_1:
            payload = self._from_format_1(position, call, payload or b"")
        elif payload and payload.startswith(addresses.CALL):
            payload = self._link.fetch(payload)
        if not payload or self.is_stale(position // ITEM):
            return None
        reads, content, tallies, data = pickle.loads(payload)
        if found.reads == _FORMAT_1:
            address = self._put(payload, [address], self.digest(position, argument), position, age, call)
        elif found.reads & keys.BY_CONTENT:  # so that the next run need not read the file
            address = self._point_to(address, reads, position, age, call)
        self._log.reads.add(reads)
        self._log.tallies += ((position, name, amount) for name, amount in tallies)
        if content and len(content) == DIGEST:
            self._digests[self._items.name(position // ITEM)] = content
        pairs = checked_columns(*decode(data, self._link), self._link)
        return CachedCall(CallResult([pairs], stored_at=address, by_older_code=age > 0, is_cached=True))

    def _from_format_1(self, position: int, call: CallContext, stored: bytes) -> bytes | None:
        """Return a call of format 1 in today's form, unless it asked for `source()` and got another."""
        old = self._task.look_up and self._task.look_up.format_1
        assert old
        source, data = pickle.loads(stored)
        reads = NAME | STAMP | ROOT * old.rooted if not self.by_argument and not self._mode.stored else 0
        if source and isinstance(items := self._items, ListedItems):
            root = items.root(position // ITEM) if old.rooted else None
            if source != (*items.place(position), root, call.delimiter):
                return None
            reads = NAME | LINE | DELIMITER | ROOT * old.rooted
        return pickle.dumps((reads, None, [], data))
