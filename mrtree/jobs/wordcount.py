"""How often each word occurs. Words are separated by white space, and keep their case."""

import os
from collections import Counter
from collections.abc import Iterator

from mrtree import Chunk, File, Job, reducers

_BLOCK = 1 << 20


def words(source: File | Chunk | str) -> Iterator[list[str]]:
    """A large file comes a block at a time. `--each` may make it a line or a chunk."""
    if isinstance(source, str):
        yield source.split()
    elif isinstance(source, Chunk) or os.path.getsize(source.path) <= _BLOCK:
        yield source.text.split()
    else:
        with source.open() as stream:
            rest = ""
            while block := stream.read(max(_BLOCK, len(rest))):
                found = (rest + block).split()
                rest = "" if block[-1].isspace() else found.pop()
                yield found
            yield rest.split()


def count_words(source: File | Chunk | str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for found in words(source):
        counts.update(found)
    return counts


job = Job(mapper=count_words, reducer=reducers.sum, key_names=("word",))
