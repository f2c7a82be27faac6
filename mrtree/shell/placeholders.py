"""The placeholders of a command, such as `{}` and `{2.}`, and the environment variable behind each.

A placeholder is replaced by a reference to its variable, never by the text that it stands for. So bash
never parses an input's name, whatever that name is.
"""

from __future__ import annotations

import re

from mrtree.sources.names import NAME_PARTS

VARIABLES = {
    "{}": "MRTREE_INPUT",
    "{.}": "MRTREE_INPUT_ROOT",
    "{/}": "MRTREE_BASE",
    "{//}": "MRTREE_FOLDER",
    "{/.}": "MRTREE_BASE_ROOT",
    "{#}": "PARALLEL_SEQ",
    "{%}": "PARALLEL_JOBSLOT",
    "{out}": "MRTREE_OUT",
    "{in}": "@",
}
_POSITIONAL = r"\{(-?[1-9]\d*)(|\.|/|//|/\.)\}"


def pattern(sources: int = 0) -> re.Pattern[str]:
    """Return the regular expression of a placeholder. `{1}` is one only in a sweep, which has `sources`."""
    choices = [*map(re.escape, VARIABLES), *([_POSITIONAL] if sources else [])]
    return re.compile(rf"(?<![$\\])(?:{'|'.join(choices)})")


def positional(sources: int) -> list[str]:
    """Return `{1}`, `{-1}`, `{1.}` and so on, for a sweep with this many sources."""
    numbers = [*range(1, sources + 1), *range(-sources, 0)]
    return [f"{{{number}{part[1:]}" for number in numbers for part in NAME_PARTS]


def name_parts(placeholder: str, sources: int) -> list[tuple[str, int]]:
    """Return (key of `NAME_PARTS`, index of a word) for each word that a placeholder stands for.

    An item is one word, except in a sweep, where it has one from each source and `{}` stands for them all.
    """
    if match := re.fullmatch(_POSITIONAL, placeholder):
        number = int(match[1])
        return [(f"{{{match[2]}}}", number - 1 if number > 0 else sources + number)]
    return [(placeholder, index) for index in range(sources or 1)] if placeholder in NAME_PARTS else []


def word_variable(part: str, index: int, sources: int) -> str:
    """Return the variable that holds one part of one word."""
    return f"{VARIABLES[part]}_{index + 1}" if sources > 1 else VARIABLES[part]


def variables(placeholder: str, sources: int) -> list[str]:
    """Return the variables that a placeholder is replaced by."""
    words = [word_variable(part, index, sources) for part, index in name_parts(placeholder, sources)]
    return words or [VARIABLES[placeholder]]
