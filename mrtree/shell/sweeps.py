"""Sweeps: `::: a b ::: 1 2` runs a command for every combination of words, as GNU parallel does.

A sweep is a job over values. Each value is one combination, with its words quoted as a shell would.
"""

from __future__ import annotations

import math
import os
import shlex
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from mrtree.errors import MrtreeError, UsageError
from mrtree.shell.placeholders import name_parts, positional
from mrtree.sources.names import NAME_PARTS
from mrtree.text import printable

SEPARATORS = (":::", ":::+", "::::", "::::+")
_MOST_COMBINATIONS = 10_000_000


class Sweep(NamedTuple):
    """The combinations of a command line, in order, and the number of words in each."""

    combinations: list[str]
    sources: int
    lists: list[str]  # the files after `::::`


def expand(arguments: Sequence[str], allow_empty: bool = False) -> Sweep:
    """Return the sweep that the INPUT arguments describe. The last source varies fastest."""
    if arguments[0] not in SEPARATORS:
        raise UsageError(
            printable(f"{arguments[0]} stands before the first :::. Put every input after a :::")
        )
    groups: list[list[list[str]]] = []  # the sources of one group are linked: they advance together
    lists: list[str] = []
    starts = [at for at, word in enumerate(arguments) if word in SEPARATORS]
    for start, stop in zip(starts, [*starts[1:], len(arguments)], strict=True):
        separator, words = arguments[start], list(arguments[start + 1 : stop])
        if separator.endswith("+") and not groups:
            raise UsageError(f"{separator} pairs its values with the source before it, and there is none")
        sources = list(map(_lines, words)) if separator.startswith("::::") else [words]
        lists += words if separator.startswith("::::") else ()
        if not (sources and (allow_empty or all(sources))):
            what = f"{separator} {words[sources.index([])]}" if words else separator
            raise UsageError(printable(f"{what} gives no values, so there is nothing to run"))
        if separator.endswith("+"):
            groups[-1] += sources
        else:
            groups += [[source] for source in sources]
    # As in GNU parallel, linked sources end with the shortest.
    rows = [list(map(shlex.join, zip(*group, strict=False))) for group in groups]
    if (total := math.prod(map(len, rows))) > _MOST_COMBINATIONS:
        raise UsageError(f"this sweep has {total:,} combinations; the limit is {_MOST_COMBINATIONS:,}")
    return Sweep(list(_distinct(map(" ".join, product(*rows)))), len(list(chain(*groups))), lists)


def _distinct(combinations: Iterable[str]) -> Iterator[str]:
    """Spell combinations so that none is dropped as a repeat or taken for stdin: `a`, `a #2`, `'-'`."""
    seen: Counter[str] = Counter()
    for combination in combinations:
        seen[combination] = times = seen[combination] + 1
        spelled = "'-'" if combination == "-" else combination
        yield spelled if times == 1 else f"{spelled} #{times}"


def _lines(path: str) -> list[str]:
    """Return the lines of a `::::` file, or of stdin for `-`."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            text = file.read().decode("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise MrtreeError(printable(f"cannot read :::: {path}: {error.strerror}")) from None
    if "\0" in text:
        raise MrtreeError(printable(f":::: {path} has a zero byte. It must be UTF-8 text, one value a line"))
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def words_of(combination: str) -> list[str]:
    """Return the words of a combination, one from each source."""
    is_plain = "'" not in combination and "#" not in combination
    return combination.split(" ") if is_plain else shlex.split(combination, comments=True)


def pattern_placeholders(sources: int) -> dict[str, Callable[[str], str]]:
    """Return a sweep's placeholders for --map-output, each with its function of a combination."""

    def value(placeholder: str, combination: str) -> str:
        words = words_of(combination)
        return " ".join(NAME_PARTS[part](words[index]) for part, index in name_parts(placeholder, sources))

    return {it: partial(value, it) for it in [*NAME_PARTS, *positional(sources)] if sources}


def file_stamps(find_program: Callable[[str], str | None], combination: str) -> bytes:
    """Return the stamps of the words that name a file or a program. A change to one makes the call stale."""
    stamps = []
    for at, word in enumerate(words_of(combination)):
        if word[:1].isalpha() and not os.path.exists(word):
            word = find_program(word) or ""
        try:
            it = os.stat(word)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(it.st_mode):
            stamps.append(b"%d %d %d %d %d" % (at, it.st_size, it.st_mtime_ns, it.st_ctime_ns, it.st_ino))
    return b",".join(stamps)
