"""Token counts without a tokenizer, and text cut by them.

The count depends on the text alone, never on what a server reported: batches are cut by it, and the same
batches must come out on every run. It is a weighted count of bytes, a little high for English and code.
Digits and other scripts weigh more, since "bytes / 4" is several times too low for them. Where it is still
too low, the server's too-long error corrects it.
"""

import string
from bisect import bisect_right
from collections.abc import Iterator

_LETTERS = (string.ascii_letters + " ").encode()
_BREAKS = ("\n\n", "\n", ". ", "。", " ")
_MOST_CHARACTERS = 5  # in a token


def count(text: str) -> int:
    data = text.encode(errors="replace")
    others = len(data.translate(None, _LETTERS))
    wide = len(data) - len(text.encode("ascii", "ignore"))
    hundredths = 22 * (len(data) - others) + 60 * (others - wide) + 35 * wide
    return -(-hundredths // 100)


def split(text: str, most: int) -> Iterator[str]:
    """Parts of at most `most` tokens that join to `text`. Each ends a paragraph or a word if it can."""
    start = 0
    while start < len(text):
        ahead = text[start : start + most * _MOST_CHARACTERS + 1]
        end = _longest_prefix(ahead, most)
        if start + end < len(text):
            found = ((ahead.rfind(mark, end * 3 // 4, end), mark) for mark in _BREAKS)
            end = next((at + len(mark) for at, mark in found if at >= 0), end)
        yield ahead[:end]
        start += end


def _longest_prefix(text: str, most: int) -> int:
    return max(1, bisect_right(range(1, len(text) + 1), most, key=lambda end: count(text[:end])))
