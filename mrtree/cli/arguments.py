"""Parses a well-formed `mrtree run` without importing Typer.

Help, completion and every mistake are left to Typer. Both read the table in `options`, and a test checks
that they agree.
"""

from __future__ import annotations

from mrtree.cli.options import OPTIONS, RUN_OPTIONS

Given = dict[str, "str | bool | list[str]"]  # by the option's name


def parse_run(arguments: list[str]) -> tuple[list[str], Given] | None:
    """Return the words and the options of a `run` command line, or None if it is anything else."""
    if arguments[:1] != ["run"]:
        return None
    by_flag = {flag: OPTIONS[name] for name in RUN_OPTIONS for flag in OPTIONS[name].flags}
    words: list[str] = []
    given: Given = {}
    rest, in_sweep = arguments[:0:-1], False
    while rest:
        word = rest.pop()
        if word == "--":
            return [*words, *reversed(rest)], given
        if word == "-" or not word.startswith("-") or (in_sweep and _is_negative_number(word)):
            words.append(word)
            in_sweep |= word in (":::", ":::+")
            continue
        flag, attached, value = word.partition("=") if word[1] == "-" else (word[:2], word[2:], word[2:])
        if not (option := by_flag.get(flag)):
            return None
        if not option.metavar:
            if attached and word[1] == "-":
                return None
            if attached:  # as in -qj4
                if value[0] == "-":
                    return None
                rest.append(f"-{value}")
            given[option.name] = True
        elif not attached and not rest:
            return None
        else:
            value = value if attached else rest.pop()
            earlier = given.get(option.name)
            given[option.name] = (
                [*(earlier if isinstance(earlier, list) else ()), value] if option.repeats else value
            )
    return words, given


def _is_negative_number(word: str) -> bool:
    """Tell whether a word such as -1 or -.5 is a value of a sweep, and so not an unknown option."""
    return word[1:].removeprefix(".")[:1].isdigit()
