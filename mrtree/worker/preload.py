"""Makes a job's slow imports in a worker while the coordinator is making them too, and not after it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import MappingProxyType

from mrtree.deps.modules import is_local
from mrtree.plan.stage import JobSpec

_MODEL_JOBS = MappingProxyType({"summarize": "mrtree.llm.summary", "extract": "mrtree.llm.extraction"})


def import_worker_code(for_maps: bool) -> None:
    """Import what workers need for a pool's maps, or for runs. The fork server does this once for all."""
    of_runs = "mrtree.worker.state", "mrtree.store.database", JobSpec.loader.partition(":")[0]
    for name in ("mrtree.worker.calls", "mrtree.worker.initializer") if for_maps else of_runs:
        import_module(name)


def import_early(job: str) -> None:
    """Import the libraries of `job`, the JOB of the command line. Errors are left for loading to report."""
    with suppress(Exception):
        for name in _modules(job):
            import_module(name)


def _modules(job: str) -> Iterator[str]:
    if job.lower().endswith((".yaml", ".yml")):
        yield from ("mrtree.llm.pipeline.compiler", "httpx2")
    elif job.isidentifier():
        yield f"mrtree.jobs.{job}"
        if job in _MODEL_JOBS:
            yield from (_MODEL_JOBS[job], "httpx2")
    elif ".py" in job:
        yield from _opening_imports(job[: job.rindex(".py") + 3])


def _opening_imports(path: str) -> Iterator[str]:
    """Yield a file's imports up to the first statement that may run user code, which could affect them."""
    import ast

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
