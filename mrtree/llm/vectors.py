"""Exact search among vectors of length 1, by SimSIMD, which needs no NumPy."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Sequence
from typing import Any

from mrtree.llm.client.session import Vector


class Vectors:
    def __init__(self, vectors: Sequence[Vector]) -> None:
        self._count = len(vectors)
        self._matrix = _matrix(vectors) if vectors else None

    def cosines(self, query: Vector) -> list[float]:
        import simsimd

        if self._matrix is None:
            return []
        table: Any = memoryview(simsimd.cdist(_matrix([query]), self._matrix, metric="dot"))  # type: ignore[arg-type]
        return list(table.tolist()[0])

    def nearest(self, query: Vector, count: int) -> list[int]:
        """Their numbers, the nearest first."""
        return heapq.nlargest(count, range(self._count), key=self.cosines(query).__getitem__)


def _matrix(vectors: Sequence[Vector]) -> Any:
    flat = array("f")
    for vector in vectors:
        flat.extend(vector)
    return memoryview(flat).cast("B").cast("f", (len(vectors), len(vectors[0])))
