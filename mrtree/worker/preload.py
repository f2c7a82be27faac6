"""Slow imports that the first workers make while the coordinator is making them too, and not after it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec


def preload(job: str) -> None:
    """`job` is as on the command line. Whatever goes wrong here is met again, and reported, when it loads."""
    with suppress(Exception):
        for name in _modules(job):
            import_module(name)


def _modules(job: str) -> Iterator[str]:
    is_pipeline = job.lower().endswith((".yaml", ".yml"))
    if is_pipeline or job == "summarize":
        yield from ("mrtree.llm.pipeline.program" if is_pipeline else "mrtree.llm.summary", "openai")
    elif ".py" in job:
        yield from _opening_imports(job[: job.rindex(".py") + 3])


def _opening_imports(path: str) -> Iterator[str]:
    """Up to the first statement that is, or may run, the user's code: that could set up what follows it."""
    import ast

    from mrtree.deps.modules import is_local

    folder = os.path.dirname(os.path.realpath(path))
    with open(path, "rb") as file:
        statements = ast.parse(file.read()).body
    for statement in statements:
        match statement:
            case ast.Expr(ast.Constant()):
                continue
            case ast.Import([ast.alias(name)]) | ast.ImportFrom(str(name), level=0):
                top = name.partition(".")[0]
            case _:
                return
        spec = None if any(os.path.exists(f"{folder}/{top}{it}") for it in ("", ".py")) else find_spec(top)
        if top not in sys.modules and (not spec or not spec.origin or is_local(spec.origin)):
            return
        yield name
