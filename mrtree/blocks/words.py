"""Counting the words of a text, split as `str.split` splits it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from mrtree.blocks.codec import KERNEL


def count_words(texts: Iterable[str]) -> dict[str, int]:
    """Return how often each word occurs in all the texts."""
    counts: Counter[str] = Counter()
    table = KERNEL.Table(KERNEL.Mode.SUM) if KERNEL else None
    for text in texts:
        if table is None or not table.add_words(text):
            counts.update(text.split())
    if table:
        rows, _ = table.rows()
        counts.update(dict(zip(*rows.columns(0, len(rows)), strict=True)))
    return counts


class WordCounts(Mapping[str, int]):
    """How often each word occurs in one text, worked out only when it is asked for.

    When a mapper returns this to a sum, the kernel splits the text straight into its table, and makes no
    `str` of any word.
    """

    __slots__ = ("_counts", "text")

    def __init__(self, text: str) -> None:
        self.text = text

    def as_dict(self) -> dict[str, int]:
        if not hasattr(self, "_counts"):
            self._counts = dict(count_words([self.text]))
        return self._counts

    def __getitem__(self, word: str) -> int:
        return self.as_dict()[word]

    def __iter__(self) -> Iterator[str]:
        return iter(self.as_dict())

    def __len__(self) -> int:
        return len(self.as_dict())
