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


def _candidates(command: str) -> Iterator[str]:
    program = before = ""
    for word in _words(command):
        path = os.path.expandvars(os.path.expanduser(word.removeprefix("--file=")))
        if not word.strip("|&;()"):
            program = ""
        elif before in _WRITES_NEXT or program == "tee":
            pass
        elif not program and not re.match(r"\w+=", word):
            program = os.path.basename(word)
            yield from [path] * ("/" in word)
        elif re.fullmatch(r"-[a-z]*c", before) and program.endswith("sh"):
            yield from _candidates(word)
        elif (
            path.lower().endswith(_SUFFIXES)
            or _INTERPRETER.fullmatch(os.path.basename(before))
            or (_TAKES_F.fullmatch(program) and re.fullmatch(r"-[a-zA-Z]*f|--file|--from-file", before))
            or word.startswith("--file=")
            or _has_shebang(path)
        ):
            yield path
        before = word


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
