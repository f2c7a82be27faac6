"""Folds that estimate a count of distinct values, or quantiles, in bounded memory.

Each state depends only on the values that went into it, and not on how they were grouped. So joining is
exact, and the estimate is the same for every tree.
"""

from __future__ import annotations

import math
import numbers
import struct
import sys
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, date, datetime
from itertools import accumulate, repeat
from operator import add, rshift
from typing import Any

from xxhash import xxh3_64_intdigest

from mrtree.blocks.folds import Fold, nans
from mrtree.blocks.keys import plain
from mrtree.errors import CallError

_INDEX_BITS = 14
_REGISTERS = 1 << _INDEX_BITS  # the standard error is 1.04 / sqrt(this), or 0.81%
_RANK_BITS = 64 - _INDEX_BITS
_MOST_HASHES = 1024


class DistinctSketch(Fold):
    """HyperLogLog, for `approx_distinct`.

    A state is the set of the values' 64-bit hashes while that is small, so small counts are exact. After
    that it is `bytes` of registers. A hash's low bits choose a register, which keeps the highest rank seen:
    the position of the first 1 among the other bits.
    """

    form = "hyperloglog"

    def lift(self, values: list[Any]) -> set[int] | bytes:
        return self.join([set(map(xxh3_64_intdigest, _encoded(values)))])

    def join(self, states: list[Any]) -> set[int] | bytes:
        hashes: set[int] = set().union(*(state for state in states if type(state) is set))
        dense = [state for state in states if type(state) is bytes]
        if not dense and len(hashes) <= _MOST_HASHES:
            return hashes
        registers = bytearray(_bytewise_max(dense))
        for number in hashes:
            rank = _RANK_BITS + 1 - (number >> _INDEX_BITS).bit_length()
            if rank > registers[index := number % _REGISTERS]:
                registers[index] = rank
        return bytes(registers)

    def present(self, key: Any, state: Any) -> int:
        if type(state) is set:
            return len(state)
        # Otmar Ertl's improved estimator, which needs no table of corrections for small counts.
        weight = sum(state.count(rank) / 2**rank for rank in range(1, max(state) + 1))
        weight += _REGISTERS * _sigma(state.count(0) / _REGISTERS)
        return round(_REGISTERS**2 / (2 * math.log(2) * weight))

    def empty(self) -> int:
        return 0


def _encoded(values: list[Any]) -> Iterable[bytes]:
    """Return bytes for each value, which are the same exactly for values that are equal."""
    kinds = set(map(type, values))
    if kinds == {str}:
        return map(str.encode, set(values), repeat("utf-8"), repeat("surrogatepass"))
    if kinds == {int}:
        return map(b"\xffn%x".__mod__, set(values))
    return map(_encode, values)


def _encode(value: Any) -> bytes:
    # UTF-8 never holds the byte 0xff, so nothing else is taken for a string.
    match value:
        case str():
            return value.encode("utf-8", "surrogatepass")
        case int():
            return b"\xffn%x" % value
        case bytes():
            return b"\xffb" + value
        case None:
            return b"\xff0"
        case tuple():
            return b"\xfft" + b"".join(b"%d:%b" % (len(part), part) for part in map(_encode, value))
        case datetime() if value != value:  # pandas's NaT
            return _encode(math.nan)
        case datetime() if value.utcoffset() is not None:
            return b"\xffd" + value.astimezone(UTC).isoformat().encode()
        case date():
            return b"\xffd" + value.isoformat().encode()
        case numbers.Number() if hasattr(value, "as_integer_ratio"):
            try:
                ratio = value.as_integer_ratio()
            except (ValueError, OverflowError):  # NaN or an infinity
                return b"\xffn%r" % float(value)  # type: ignore[arg-type]
            return b"\xffn%x" % ratio[0] if ratio[1] == 1 else b"\xffn%x/%x" % ratio
    try:
        if (converted := plain(value)) is not value:  # a NumPy scalar
            return _encode(converted)
    except CallError:
        pass
    raise TypeError(f"approx_distinct cannot count a {type(value).__name__}; make it a str, number or tuple")


def _bytewise_max(registers: list[bytes]) -> bytes:
    """Return the largest byte at each position. All bytes are compared at once, as parts of one integer."""
    if len(registers) < 2:
        return registers[0] if registers else bytes(_REGISTERS)
    top_bits = int.from_bytes(b"\x80" * _REGISTERS)
    largest = 0
    for other in map(int.from_bytes, registers):
        # No register reaches 128, so a byte keeps its top bit exactly where `largest` is at least `other`.
        keep = ((((largest | top_bits) - other) & top_bits) >> 7) * 0xFF
        largest = other ^ ((largest ^ other) & keep)
    return largest.to_bytes(_REGISTERS)


def _sigma(share: float) -> float:
    """Return the weight of the registers that are still empty, from their share of all registers."""
    total, factor = share, 1
    while (term := (share := share * share) * factor) and total + term != total:
        total, factor = total + term, 2 * factor
    return total


_DROPPED = 13  # of a float's high 32 bits. That leaves its sign, its exponent and 7 bits of its fraction
_HIGH_WORD = int(sys.byteorder == "little")


class QuantileSketch(Fold):
    """A histogram of the values rounded to 8 significant bits, for `approx_quantiles`.

    Rounding moves a value by at most 0.4%, and there are 128 buckets for each doubling. A state is the
    counts by bucket, the least value and the greatest. If any value is NaN, so are the last two.
    """

    form = "rounded histogram"

    def __init__(self, shares: tuple[float, ...]) -> None:
        self._shares = shares

    def lift(self, values: list[Any]) -> tuple[dict[int, int], float, float]:
        try:
            floats = array("d", values)
        except TypeError as error:
            raise TypeError(f"approx_quantiles takes numbers: {error}") from None
        if math.isnan(sum(floats)) and nans(floats):
            return {}, math.nan, math.nan
        words = memoryview(floats).cast("B").cast("I")[_HIGH_WORD::2]
        buckets = map(rshift, map(add, words, repeat(1 << _DROPPED - 1)), repeat(_DROPPED))
        return dict(Counter(buckets)), min(floats) + 0.0, max(floats) + 0.0

    def join(self, states: list[Any]) -> tuple[dict[int, int], float, float]:
        if not all(counts for counts, _, _ in states):
            return {}, math.nan, math.nan
        largest, *others = sorted((counts for counts, _, _ in states), key=len, reverse=True)
        total = largest.copy()
        for counts in others:
            for bucket, count in counts.items():
                total[bucket] = total.get(bucket, 0) + count
        return total, min(state[1] for state in states), max(state[2] for state in states)

    def present(self, key: Any, state: Any) -> Any:
        counts, least, greatest = state
        ordered = sorted((_value_of(bucket), count) for bucket, count in counts.items())
        ends = list(accumulate(count for _, count in ordered))

        def value_at(place: int) -> float:
            if place in (0, ends[-1] - 1):
                return float(greatest if place else least)
            # More digits would only show the rounding.
            value = float(f"{ordered[bisect_right(ends, place)][0]:.4g}")
            return float(min(max(value, least), greatest)) + 0.0

        def quantile(share: float) -> float:
            below, fraction = divmod(share * (ends[-1] - 1), 1)
            low = value_at(int(below))
            if not fraction or low == (high := value_at(int(below) + 1)):
                return low
            return float(f"{low * (1 - fraction) + high * fraction:.12g}")

        results = [quantile(share) if counts else math.nan for share in self._shares]
        return results if len(results) > 1 else results[0]


def _value_of(bucket: int) -> float:
    value: float = struct.unpack(">d", (bucket << _DROPPED + 32).to_bytes(8))[0]
    return value
