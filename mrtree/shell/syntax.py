"""A command's quotes and placeholders.

A placeholder becomes a reference to a variable, never the text that it stands for. So whatever an input is
called, and even where this reads a command's quotes wrongly, bash does not parse the name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mrtree.errors import UsageError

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
_COMMENT = re.compile(r"(?<![^\s;&|(])#[^\n]*")
_HERE_DOCUMENT = re.compile(r"(?<!<)<<-?\s*(['\"\\]?)(\w+)[^\n]*\n(.*?)^\t*\2$", re.DOTALL | re.MULTILINE)
_INNER_SHELL = re.compile(r"""(?:\b(?:ba|da|z|k)?sh\s+(?:[^\s|;&'"]+\s+)*-[a-z]*c(?:\s+--)?|\beval)\s+\Z""")
_ARITHMETIC = re.compile(r"\(\(.*?\)\)", re.DOTALL)
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "$(": ")", "(": ")", "`": "`"}


class Token(NamedTuple):
    text: str
    quote: str  # that it stands in: ', $', " or none
    opened: int  # where that quote begins


def tokens(command: str) -> Iterator[Token]:
    """A comment is one token. The body of a here-document counts as in double quotes."""
    stack, escaped, at = [("", 0)], False, 0
    bodies = {it.start(3): it for it in _HERE_DOCUMENT.finditer(command)}
    while at < len(command):
        inside, opened = stack[-1]
        quote = inside if inside in ("'", "$'", '"') else ""
        if not quote and (body := bodies.pop(at, None)):
            if body[1] and PLACEHOLDER.search(body[3]):
                raise UsageError("a placeholder cannot stand in a here-document whose delimiter is quoted")
            yield from (Token(it[0], '"', at) for it in _TOKEN.finditer(body[3]))
            at = body.end(3)
            continue
        match = (not quote and not escaped and _COMMENT.match(command, at)) or _TOKEN.match(command, at)
        assert match
        text, at = match[0], match.end()
        yield Token(text, quote, opened)
        if escaped or (text == "\\" and quote != "'"):
            escaped = not escaped
        elif text == _CLOSERS.get(inside) or (text == "$'" and quote in ("'", "$'")):
            stack.pop()
        elif text in _CLOSERS and (not quote or (quote == '"' and text in ("$(", "`"))):
            stack.append((text, match.start()))


def unquoted(command: str) -> str:
    return "".join(token.text for token in tokens(command) if not token.quote)


def in_arithmetic(command: str) -> set[str]:
    """There bash would evaluate a name, and run any command in it."""
    return {it for sum in _ARITHMETIC.findall(command) for it in PLACEHOLDER.findall(sum)}


def with_variables(command: str) -> str:
    parts, at = [], 0
    for text, quote, opened in tokens(command):
        if text not in VARIABLES:
            parts.append(text)
        elif quote and text == "{in}":
            raise UsageError("{in} is several files, so it cannot stand inside quotes")
        elif quote and _INNER_SHELL.search(command, 0, opened):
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
