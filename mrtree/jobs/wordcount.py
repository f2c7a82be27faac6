"""How often each word occurs. Words are separated by white space, and keep their case."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from mrtree import Chunk, File, Job, reducers
from mrtree.blocks import words
from mrtree.blocks.codec import KERNEL

_WHOLE = 1 << 20  # bytes. A larger file is read a block at a time
_BLOCK = 4 << 20  # characters


def _blocks(file: File) -> Iterator[str]:
    with file.open() as stream:
        rest = ""
        while block := stream.read(max(_BLOCK, len(rest))):
            text = rest + block
            rest = "" if text[-1].isspace() else text.rsplit(maxsplit=1)[-1]
            yield text[: len(text) - len(rest)]
        yield rest


def _whole_text(source: File | Chunk | str) -> str | None:
    """Return the text of a file, or of a line or a chunk under `--each`. Return None for a large file."""
    if isinstance(source, File) and (source._stamp or source._input.stamp)[0] > _WHOLE:
        return None
    return source if isinstance(source, str) else source.text


def texts(source: File | Chunk | str) -> Iterable[str]:
    """Return a mapper's text in parts that cut no word in two."""
    text = _whole_text(source)
    return _blocks(source) if text is None else [text]  # type: ignore[arg-type]


def count_words(source: File | Chunk | str) -> Mapping[str, int]:
    if (text := _whole_text(source)) is None:
        return words.count_words(texts(source))
    return words.WordCounts(text) if KERNEL else Counter(text.split())


job = Job(mapper=count_words, reducer=reducers.sum, key_names=("word",))
