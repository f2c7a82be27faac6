"""The scripts that a command names. Their content is in its fingerprint; that of files it writes is not."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

_SUFFIXES = (".awk", ".bash", ".jl", ".jq", ".js", ".lua", ".php", ".pl", ".py", ".r", ".rb", ".sed", ".sh")
_INTERPRETER = re.compile(r"(python|perl|ruby|node|lua|php|julia|Rscript|(ba|da|z|k)?sh|source|\.)[\d.]*")
_TAKES_F = re.compile(r"[gmn]?awk|g?sed|[efz]?grep|rg|jq|mlr|psql|make")
_WRITES_NEXT = (">", ">>", ">|", "&>", "&>>", "-o", "--output")


def scripts(command: str) -> list[str]:
    return sorted(set(filter(os.path.isfile, _candidates(command))))


def _candidates(command: str, folder: str = "") -> Iterator[str]:
    for inner in re.finditer(r"\$\(([^()]*)\)|`([^`]*)`", command):
        yield from _candidates(inner[1] or inner[2] or "", folder)
    earlier: list[str] = []  # the words so far of one simple command, without their folders
    for word in _words(command):
        path = os.path.join(folder, os.path.expandvars(os.path.expanduser(word.removeprefix("--file="))))
        before = earlier[-1] if earlier else ""
        if not word.strip("|&;()"):
            earlier = []
            continue
        if not earlier and re.match(r"\w+=", word):
            continue
        if earlier == ["cd"]:
            folder = path
        elif re.fullmatch(r"-[a-z]*c", before) and any(it.endswith("sh") for it in earlier):
            yield from _candidates(word, folder)
        elif before not in _WRITES_NEXT and "tee" not in earlier and _is_script(word, path, earlier):
            yield path
        earlier.append(os.path.basename(word))


def _is_script(word: str, path: str, earlier: list[str]) -> bool:
    if not earlier:
        return "/" in word
    return bool(
        path.lower().endswith(_SUFFIXES)
        or _INTERPRETER.fullmatch(earlier[-1])
        or (
            any(map(_TAKES_F.fullmatch, earlier)) and re.fullmatch(r"-[a-zA-Z]*f|--(from-)?file", earlier[-1])
        )
        or word.startswith("--file=")
        or _has_shebang(path)
    )


def _words(command: str) -> Iterator[str]:
    lexer = shlex.shlex(command.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError):  # quoting that only bash can read
        yield from lexer


def _has_shebang(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK | os.X_OK):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"#!"
