"""A command's quotes and placeholders.

A placeholder becomes a reference to a variable, never the text that it stands for. So whatever an input is
called, and even where this reads a command's quotes wrongly, bash does not parse the name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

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
PLACEHOLDER = re.compile(r"(?<![$\\])(?:" + "|".join(map(re.escape, VARIABLES)) + ")")


def _without_extension(name: str) -> str:
    """As GNU parallel has it: all of `.bashrc` is an extension."""
    return re.sub(r"\.[^/.]*\Z", "", name)


NAMES: dict[str, Callable[[str], str]] = {
    "{}": str,
    "{.}": _without_extension,
    "{/}": os.path.basename,
    "{//}": lambda name: os.path.dirname(name.rstrip("/") or name) or ".",
    "{/.}": lambda name: _without_extension(os.path.basename(name)),
}

_TOKEN = re.compile(rf"{PLACEHOLDER.pattern}|\$\(|\$'|.", re.DOTALL)
_INNER_SHELL = re.compile(r"(?:\b(?:ba|da|z|k)?sh\s+(?:-[a-z]+\s+)*-[a-z]*c|\beval)\s+\Z")
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "$(": ")", "(": ")", "`": "`"}


class Token(NamedTuple):
    text: str
    quote: str  # that it stands in: ', $', " or none
    opened: int  # where that quote begins


def tokens(command: str) -> Iterator[Token]:
    stack, escaped = [("", 0)], False
    for match in _TOKEN.finditer(command):
        text, (inside, opened) = match[0], stack[-1]
        quote = inside if inside in ("'", "$'", '"') else ""
        yield Token(text, quote, opened)
        if escaped or (text == "\\" and quote != "'"):
            escaped = not escaped
        elif text == _CLOSERS.get(inside) or (text == "$'" and quote in ("'", "$'")):
            stack.pop()
        elif text in _CLOSERS and (not quote or (quote == '"' and text in ("$(", "`"))):
            stack.append((text, match.start()))


def unquoted(command: str) -> str:
    return "".join(token.text for token in tokens(command) if not token.quote)


def with_variables(command: str) -> str:
    parts, at = [], 0
    for text, quote, opened in tokens(command):
        if text not in VARIABLES:
            parts.append(text)
        elif quote and text != "{in}" and _INNER_SHELL.search(command, 0, opened):
            # The quotes hold a script for another shell, so that one must be left to expand the variable.
            script = command[opened + len(quote) : at].replace('\\"', '"')
            *_, last = tokens(f"{script} ")
            reference = _reference(text, last.quote)
            parts.append(re.sub(r'[$"]', r"\\\g<0>", reference) if quote == '"' else reference)
        else:
            parts.append(_reference(text, quote))
        at += len(text)
    return "".join(parts)


def _reference(placeholder: str, quote: str) -> str:
    variable = f"${{{VARIABLES[placeholder]}}}"
    if quote == '"':
        return variable
    word = variable if placeholder in ("{#}", "{%}") else f'"{variable}"'  # a number may stand in $(( ))
    return f"'{word}{quote}" if quote else word
