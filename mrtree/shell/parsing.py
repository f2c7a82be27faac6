"""Turns the text of a job's commands into what workers run and what results depend on."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from mrtree import deps
from mrtree.errors import UsageError
from mrtree.plan.stage import Dependency
from mrtree.shell.command import ParsedCommand
from mrtree.shell.dependencies import Names
from mrtree.shell.syntax import Script

_INPUT_NUMBER = re.compile(r"\{#\}|PARALLEL_SEQ|mapred\w*_(partition|(task|tip|attempt)_id)")
_OF_THE_MACHINE = frozenset(["PATH", "HOME", "PWD", "TMPDIR", "USER", "LOGNAME", "HOSTNAME", "SHELL"])
_CHANGES_BASH = ("BASH_ENV", "SHELLOPTS", "BASHOPTS")


def parse(
    option: str, text: str, allowed: Sequence[str] = (), sources: int = 0
) -> tuple[ParsedCommand, tuple[Dependency, ...]]:
    """Parse the command of one option. Where no placeholder is `allowed`, braces are the command's own."""
    script = Script(text, sources if allowed else None)
    used = frozenset(script.placeholders.values())
    for unknown in sorted(used.difference(allowed)):
        if re.match(r"\{-?\d", unknown):
            raise UsageError(f"{unknown} names a ::: source, and there {_sources(sources)}")
        takes = " ".join(it for it in allowed if not re.match(r"\{-?\d", it))
        raise UsageError(f"{unknown} means nothing in this {option}, which takes {takes}")
    edits, names = script.edits(), Names(script)
    needs_bash = names.functions or any(name in os.environ for name in _CHANGES_BASH)
    parsed = ParsedCommand(
        option,
        deps.command_version(text, sorted(names.scripts)),
        script.rewritten(edits),
        () if needs_bash else script.plain_words(),
        used,
        frozenset(edit.in_arithmetic for edit in edits if edit.in_arithmetic),
        {name: os.environ[name] for name in names.users_variables() - _OF_THE_MACHINE if name in os.environ}
        | {name: it.rewritten(it.edits()).partition(" ")[2] for name, it in names.functions.items()},
        numbered=any(map(_INPUT_NUMBER.search, [text, *names.variables])),
    )
    # Release 0.1 could take the wrong branch in these commands, so its results for them are not reused.
    corrected = any(it.branches_on_a_pipeline() for it in (script, *names.functions.values()))
    revision = [deps.Revision("handling of closed pipes", 2)] if corrected else []
    return parsed, (*names.dependencies(), *revision)


def _sources(count: int) -> str:
    return "is only 1" if count == 1 else f"are only {count}"
