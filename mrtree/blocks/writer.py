"""Cutting rows into the blocks of a run."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from typing import Any

from xxhash import xxh3_64_intdigest

from mrtree.blocks.codec import BlockRef, Blocks, EncodedBlock, Run, content_digest, decode, encode
from mrtree.blocks.folds import Broken, Fold, Listing

BLOCK_BYTES = 256 << 10  # a merge holds one block of each of its runs
LONGEST_LIST = 65_536  # a longer one is spilled, and later merges pass on only the ids of its blocks
PICKLED_ROWS = 2048  # the most that a pickled block of a sorted run has

# No merge reads a job's result. In larger blocks, an object that many rows share is pickled less often.
_FINAL_SCALE = 16
_ITEM_ROWS = 128  # on average


class RunWriter:
    """Stores rows as blocks of about equal size, and returns the references to them.

    `fold` is given if the values are its states. With `for_stage`, a later stage will read the run. That
    stage's items end after the keys that have a certain hash, so a changed key disturbs only its own item.
    """

    def __init__(
        self,
        blocks: Blocks,
        *,
        keyed: bool,
        fold: Fold | None = None,
        for_stage: bool = False,
        final: bool = False,
        first_rows: int = 16,
    ) -> None:
        self._blocks, self._keyed, self._fold, self._for_stage = blocks, keyed, fold, for_stage
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._refs: list[BlockRef] = []
        self._has_lists = isinstance(fold, Listing)
        self._scale = _FINAL_SCALE if final and self._has_lists else 1
        self._room = first_rows  # in rows, or in values where each row is a list. It follows the sizes

    def add(self, keys: list[Any], values: list[Any]) -> None:
        start = 0
        if self._for_stage:
            for stop, key in enumerate(keys, 1):
                if not xxh3_64_intdigest(ascii(key).encode()) % _ITEM_ROWS:
                    self._take(keys[start:stop], values[start:stop], everything=True)
                    self._refs[-1] = self._refs[-1]._replace(ends_item=True)
                    start = stop
        self._take(keys[start:], values[start:], everything=False)

    def add_block(self, block: EncodedBlock) -> None:
        """Add rows that are encoded already."""
        if self._for_stage:
            self.add(*decode(block.data, self._blocks))
            return
        if self._keys:
            self._take([], [], everything=True)
        id = self._blocks.put(block.data, block.holds)
        self._refs.append(BlockRef(id, block.rows, len(block.data), block.first, block.last))

    def finish(self) -> Run:
        self._take([], [], everything=True)
        return tuple(self._refs)

    def _take(self, more_keys: list[Any], more_values: list[Any], everything: bool) -> None:
        """Write as many full blocks as there are rows for; with `everything`, the rest too."""
        keys, values = self._keys + more_keys, self._values + more_values
        weights: Any = range(len(keys) + 1)
        if self._has_lists:
            weights = [0, *accumulate([len(value) if type(value) is list else 1 for value in values])]
        start = 0
        while start < len(keys):
            last_that_fits = bisect_right(weights, weights[start] + self._room) - 1
            stop = min(max(last_that_fits, start + 1), start + PICKLED_ROWS)
            if stop == len(keys) and not everything and weights[stop] - weights[start] < self._room:
                break
            size = self._write(keys[start:stop], values[start:stop])
            fitting = (weights[stop] - weights[start]) * self._scale * BLOCK_BYTES // size
            self._room = max(1, min(fitting, self._room * 16, self._scale * LONGEST_LIST))
            start = stop
        self._keys, self._values = keys[start:], values[start:]

    def _write(self, keys: list[Any], values: list[Any]) -> int:
        """Store rows as one block, or as several if they prove large. Return the bytes that they came to."""
        if self._has_lists and type(values[0]) is list and len(values[0]) > LONGEST_LIST:
            values[0] = self._spill(values[0])
        data, holds = encode(keys, values)
        size = len(data)
        if size > 4 * self._scale * BLOCK_BYTES:
            if half := len(keys) // 2:
                return self._write(keys[:half], values[:half]) + self._write(keys[half:], values[half:])
            if (spilled := self._spill(values[0])) is not values[0]:
                data, holds = encode(keys, values := [spilled])
        first, last = (keys[0], keys[-1]) if self._keyed else (None, None)
        digest = content_digest((keys, values)) if self._for_stage else b""
        self._refs.append(BlockRef(self._blocks.put(data, holds), len(keys), len(data), first, last, digest))
        return size

    def _spill(self, state: Any) -> Any:
        return self._fold.spill(state, self._blocks) if self._fold and type(state) is not Broken else state
