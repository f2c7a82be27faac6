"""One stage's finished work in the store: the scheduler's `ResultCache`.

Positions are stored relative to a checkpoint's or a leaf's first item, since items move as inputs come and
go. Only tuples and built-in values are pickled here, so the format does not depend on mrtree's classes.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from mrtree.blocks.codec import PROTOCOL, BlockRef, Run
from mrtree.blocks.keys import Rank
from mrtree.deps import cache_key, keys
from mrtree.deps.format_1 import Format1Keys, has_wrong_sums
from mrtree.deps.keys import ItemFacts, ShardKeys
from mrtree.deps.reads import LINE, NAME, ROOT, STAMP
from mrtree.plan.positions import ITEM, items_touched
from mrtree.plan.shards import ShardStatus
from mrtree.plan.tasks import Cause, Checkpoint, Partial, TaskFailure
from mrtree.plan.tree import Shard
from mrtree.sources.items import DIGEST, Items
from mrtree.store import addresses
from mrtree.store.database import Database, StoredBlocks

_OFFSET_BYTES = 6  # the end of a checkpoint's address


def _plain_run(run: Run) -> list[Any]:
    return list(map(tuple, run))


def _run(plain: list[Any]) -> Run:
    return tuple(BlockRef(*ref) for ref in plain)


def plain_failures(failures: Iterable[TaskFailure], base: int) -> list[Any]:
    """Return failures as built-in values, with positions that count from `base`."""
    return [(it.start - base, it.stop - base, tuple(it.cause), *it[3:]) for it in failures]


def loaded_failures(plain: list[Any], base: int) -> tuple[TaskFailure, ...]:
    return tuple(
        TaskFailure(start + base, stop + base, Cause(*cause), *rest) for start, stop, cause, *rest in plain
    )


def _blocks(runs: Iterable[Run], failures: Iterable[TaskFailure]) -> list[bytes]:
    ids = chain((ref.id for run in runs for ref in run), (it.block for it in failures if it.block))
    return [addresses.BLOCK + id for id in ids]


def read_partial(database: Database, fingerprint: bytes, base: int = 0) -> Partial | None:
    if (data := database.get(addresses.SHARD + fingerprint)) is None:
        return None
    identity, run, calls, failures, *since_format_2 = pickle.loads(data)
    return Partial(
        fingerprint, identity, _run(run), calls, loaded_failures(failures, base), (), *since_format_2
    )


class ReuseRules(NamedTuple):
    """Which stored results a stage may use."""

    # The first is of the code that runs. After --keep-done, the second is for work that mixes it with older
    # code, and the rest are those older versions.
    keys: Sequence[ShardKeys]
    always_reads: int = 0  # `deps.reads` flags that every result of the stage has
    retry_failed: bool = True  # whether failed calls are made again
    # Whether the items from one number to another must be mapped again, although they are stored.
    is_stale: Callable[[ShardStatus, int, int], bool] | None = None
    writes: bool = False  # whether rows go to files, so that a finished leaf keeps none of them
    format_1: Format1Keys | None = None
    checksum: bool = False
    batched: bool = False  # whether the function gets several items or lines at once


class StoredResults:
    """Looks up and saves one stage's partials and checkpoints. `items` loads a leaf's items."""

    def __init__(self, database: Database, rules: ReuseRules, items: Callable[[ShardStatus], Items]) -> None:
        self._database, self._rules, self._items = database, rules, items
        self._keys = rules.keys
        self.reads: set[int] = set()  # the flags that stored results have
        self.load_reads()
        self._checkpoints: dict[bytes, list[bytes]] = {}  # the addresses of those of earlier runs, by prefix
        for address in database.keys(addresses.CHECKPOINT) if self.reads or rules.format_1 else ():
            self._checkpoints.setdefault(address[:-_OFFSET_BYTES], []).append(address)

    def load_reads(self) -> None:
        for it in self._keys:
            self.reads.update(address[-1] for address in self._database.keys(addresses.reads(it.version.map)))

    def _keys_for(self, by_older_code: bool) -> ShardKeys:
        """Return the `ShardKeys` under which new results are stored. See `ReuseRules.keys`."""
        return self._keys[1 if by_older_code else 0]

    def _note_reads(self, reads: int, by_older_code: bool) -> bytes:
        self._database.put(address := addresses.reads(self._keys_for(by_older_code).version.map, reads), b"")
        return address

    # Partials

    def partial(self, key: bytes) -> Partial | None:
        return read_partial(self._database, key)

    def parent_key(self, shard: Shard, children: Sequence[bytes]) -> bytes:
        return self._keys[0].shard(shard.level, shard.path == "/", b"".join(children))

    def key_range_key(self, identity: bytes, low: Rank | None, high: Rank | None) -> bytes:
        return keys.key_range(identity, low, high)

    def broken_key(self, partial: Partial) -> bytes:
        return keys.broken_merge(partial.identity, [ref.id for ref in partial.run])

    def _facts(self, leaf: ShardStatus) -> ItemFacts:
        facts: ItemFacts = leaf.leaf.data.facts
        # An item's number is not known until its leaf is added.
        return facts if facts.versions else self._items(leaf).facts(leaf.shard.start, leaf.shard.stop)

    def leaf(self, leaf: ShardStatus) -> Partial | list[Checkpoint]:
        return self._stored_leaf(leaf) or self._format_1_leaf(leaf) or self._stored_checkpoints(leaf)

    def _stored_leaf(self, leaf: ShardStatus) -> Partial | None:
        facts = self._facts(leaf) if self.reads else ItemFacts(b"")
        for maker in self._keys:
            for reads in sorted(self.reads):
                listed = maker.shard(1, leaf.is_root, facts.listed_key(reads))
                if found := self._usable(leaf, listed) or self._usable(leaf, keys.with_failures(listed)):
                    return found
                content = facts.key(reads) if reads & keys.BY_CONTENT else None
                if content and (found := self._usable(leaf, maker.shard(1, leaf.is_root, content))):
                    return self._copied(leaf, found, listed)  # so that the next run need not read the files
        return None

    def _format_1_leaf(self, leaf: ShardStatus) -> Partial | None:
        old = self._rules.format_1
        if not (old and old.has_states and (items := self._items(leaf)).single):
            return None
        content = items.format_1_key(leaf.shard.start, leaf.shard.stop, old, self._rules.checksum)
        for age, version in enumerate(old.versions):
            key = self._keys[0]._replace(version=version).shard(1, leaf.is_root, content)
            found = self._usable(leaf, key)
            if found and not has_wrong_sums(StoredBlocks(self._database).get(ref.id) for ref in found.run):
                reads, by_older_code = NAME | STAMP | ROOT * old.rooted, age > 0 and len(self._keys) > 1
                listed = self._keys_for(by_older_code).shard(
                    1, leaf.is_root, self._facts(leaf).listed_key(reads)
                )
                return self._copied(leaf, found, listed, self._note_reads(reads, by_older_code))
        return None

    def _usable(self, leaf: ShardStatus, key: bytes) -> Partial | None:
        partial = read_partial(self._database, key, leaf.shard.start * ITEM)
        if partial and self._holds(partial.failures, leaf, leaf.shard.start, leaf.shard.stop):
            return partial
        return None

    def _copied(self, leaf: ShardStatus, partial: Partial, key: bytes, *needs: bytes) -> Partial:
        copy = replace(partial, fingerprint=key, needs=(addresses.SHARD + partial.fingerprint, *needs))
        self._put_partial(copy, leaf.shard.start * ITEM)
        return copy

    def _holds(
        self, failures: Sequence[TaskFailure], leaf: ShardStatus | None, start: int, stop: int
    ) -> bool:
        # An item that failed as a whole may have been out of reach, which no key shows, so it is tried again.
        if any(it.whole or (self._rules.retry_failed and not it.final) for it in failures):
            return False
        return not (leaf and self._rules.is_stale and self._rules.is_stale(leaf, start, stop))

    def new_leaf(self, leaf: ShardStatus, checkpoints: Sequence[Checkpoint]) -> Partial:
        by_older_code, facts = any(it.by_older_code for it in checkpoints), self._facts(leaf)
        reads = keys.combined_reads([self._rules.always_reads, *(it.reads for it in checkpoints)])
        if len(leaf.failures) > sum(len(it.failures) for it in checkpoints):
            reads |= NAME | LINE | ROOT  # nothing recorded what those failed calls read
        digests = b"".join(it.digests for it in checkpoints)
        if leaf.failures or len(digests) != leaf.shard.items * DIGEST:
            reads = keys.by_stamp(reads)
        maker, needs = self._keys_for(by_older_code), [self._note_reads(reads, by_older_code)]
        fingerprint = identity = maker.shard(1, leaf.is_root, facts.listed_key(reads))
        if leaf.failures:
            identity = keys.identity_with_failures(fingerprint, leaf.failures, leaf.shard.start * ITEM)
            fingerprint = keys.with_failures(fingerprint)
        elif reads & keys.BY_CONTENT:
            content = facts._replace(
                content=addresses.block_id(digests), content_kind=reads & keys.BY_CONTENT
            )
            identity = maker.shard(1, leaf.is_root, content.key(reads) or b"")
        if leaf.failures or not self._rules.writes:
            # Rows that are in a file are not kept. A retry of tolerated failures repeats only quick calls.
            if not self._rules.writes:
                needs += (it.address for it in checkpoints if it.lasting or leaf.failures)
            needs += chain.from_iterable(it.needs for it in checkpoints)
        return Partial(fingerprint, identity, (), needs=tuple(needs))

    def save_partial(self, partial: Partial, base: int) -> None:
        """Store a partial and, if it is a leaf that is known by its files' content, a copy under that key."""
        if partial.identity != partial.fingerprint and not partial.failures:
            self._put_partial(replace(partial, fingerprint=partial.identity), base)
            partial = replace(partial, needs=(addresses.SHARD + partial.identity,))
        self._put_partial(partial, base)

    def _put_partial(self, partial: Partial, base: int) -> None:
        plain = (
            *(partial.identity, _plain_run(partial.run), partial.calls),
            *(plain_failures(partial.failures, base), partial.tallies, partial.reached),
        )
        needs = [*_blocks([partial.run], partial.failures), *partial.needs]
        self._database.put(addresses.SHARD + partial.fingerprint, pickle.dumps(plain, PROTOCOL), needs)

    # Checkpoints

    def _stored_checkpoints(self, leaf: ShardStatus) -> list[Checkpoint]:
        if not self._checkpoints:
            return []
        items, item = self._items(leaf), leaf.shard.start
        chosen: list[Checkpoint] = []
        while item < leaf.shard.stop:
            found = [*self._starting_at(item, leaf, items), *self._format_1_starting_at(item, leaf, items)]
            if self._rules.batched and items.single:
                found = [it for it in found if self._keeps_the_batches(it, leaf)]
            for checkpoint in sorted(found, key=lambda it: it.start):
                if not chosen or chosen[-1].stop <= checkpoint.start:
                    chosen.append(checkpoint)
            item = max(item + 1, chosen[-1].stop // ITEM if chosen else 0)
        return chosen

    def _keeps_the_batches(self, checkpoint: Checkpoint, leaf: ShardStatus) -> bool:
        """Return whether a checkpoint of files or values leaves the batches as a first run would cut them."""
        ends = {checkpoint.start, checkpoint.stop} - {leaf.shard.stop * ITEM}
        if all(leaf.spans.batch_end(end - ITEM) == end for end in ends):
            return True
        # The halves around a failure stay good while their leaf is the same.
        listed = (self._keys[0].shard(1, leaf.is_root, self._facts(leaf).listed_key(it)) for it in self.reads)
        return any(self._database.get(addresses.SHARD + keys.with_failures(it)) for it in listed)

    def _starting_at(self, item: int, leaf: ShardStatus, items: Items) -> Iterator[Checkpoint]:
        facts = items.facts(item, item + 1)
        for first_key in {facts.listed_key(reads) for reads in self.reads}:
            for age, maker in enumerate(self._keys):
                for it in self._load(maker, first_key, item, leaf):
                    if it.items_key == items.facts(*items_touched(it.start, it.stop)).listed_key(it.reads):
                        yield replace(it, by_older_code=age > 0)

    def _format_1_starting_at(self, item: int, leaf: ShardStatus, items: Items) -> Iterator[Checkpoint]:
        old, checksum = self._rules.format_1, self._rules.checksum
        if not (old and old.has_states and items.single):
            return
        first_key, reads = items.format_1_key(item, item + 1, old, checksum), NAME | STAMP | ROOT * old.rooted
        for age, version in enumerate(old.versions):
            for it in self._load(self._keys[0]._replace(version=version), first_key, item, leaf):
                start, stop = items_touched(it.start, it.stop)
                if it.items_key == cache_key(items.format_1_key(start, stop, old, checksum), []):
                    it = replace(it, by_older_code=age > 0 and len(self._keys) > 1, reads=reads)
                    first, every = items.facts(start, start + 1), items.facts(start, stop)
                    yield self.save_checkpoint(
                        replace(it, first_key=first.listed_key(reads), items_key=every.listed_key(reads))
                    )

    def _load(self, maker: ShardKeys, first_key: bytes, item: int, leaf: ShardStatus) -> Iterator[Checkpoint]:
        base = item * ITEM
        for address in self._checkpoints.get(addresses.CHECKPOINT + maker.checkpoint_prefix(first_key), ()):
            plain = pickle.loads(self._database.get(address) or b"")
            start, stop, items_key, runs, sealed, calls, failures, needs, lasting, *since_format_2 = plain
            start, stop, failures = start + base, stop + base, loaded_failures(failures, base)
            # Rows that wait to be written to a file are right whatever has become of the file.
            checked = None if self._rules.writes else leaf
            if stop <= leaf.shard.stop * ITEM and self._holds(failures, checked, *items_touched(start, stop)):
                reads, digests, tallies = since_format_2 or (0, b"", ())
                yield Checkpoint(
                    *(start, stop, tuple(map(_run, runs)), sealed, calls, failures, needs, False, lasting),
                    *(address, 0, reads, digests, tallies, first_key, items_key),
                )

    def save_checkpoint(self, it: Checkpoint) -> Checkpoint:
        """Store a checkpoint, and return it with its address."""
        offset = it.start % ITEM
        base, prefix = it.start - offset, self._keys_for(it.by_older_code).checkpoint_prefix(it.first_key)
        address = addresses.CHECKPOINT + prefix + offset.to_bytes(_OFFSET_BYTES)
        plain = (
            *(offset, it.stop - base, it.items_key, list(map(_plain_run, it.runs)), it.sealed, it.calls),
            *(plain_failures(it.failures, base), it.needs, it.lasting, it.reads, it.digests, it.tallies),
        )
        needs = [*_blocks(it.runs, it.failures), *it.needs, self._note_reads(it.reads, it.by_older_code)]
        self._database.put(address, pickle.dumps(plain, PROTOCOL), needs)
        return replace(it, address=address)

    # Calls

    def stored_calls(self, most: int) -> int:
        """Count the calls that are stored one by one, up to `most` for each version."""
        old = self._rules.format_1.versions if self._rules.format_1 else ()
        versions = [*(it.version for it in self._keys), *old]
        return sum(len(self._database.keys(addresses.calls(it.map), most)) for it in versions)
