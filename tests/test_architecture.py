"""The scheduler does no I/O, and a run imports nothing heavy. `lint-imports` checks the layers."""

import ast
import subprocess
import sys

from support.cli import ROOT


def imports(path):
    """Those that run, and not those for the type checker."""
    nodes = [ast.parse(path.read_text())]
    for node in nodes:
        for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        nodes += node.orelse if for_types else ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_planning_has_no_io_and_no_clock():
    pure = "__future__ bisect collections dataclasses heapq importlib inspect itertools math typing"
    pure += " mrtree xxhash"
    for path in (ROOT / "mrtree/plan").glob("*.py"):
        assert {name.split(".")[0] for name in imports(path)} <= set(pure.split()), path


def test_a_run_and_its_workers_load_nothing_heavy(mr):
    mr.write(
        "job.py", "import sys\nfrom mrtree import Job\njob = Job(lambda file: dict.fromkeys(sys.modules))"
    )
    in_worker = {key for key, _ in mr.pairs("run", "job.py", "job.py")}
    assert "lmdb" in in_worker and not in_worker & {"typer", "rich", "pydantic", "numpy", "asyncio"}
    command = [sys.executable, "-X", "importtime", "-m", "mrtree", "--help"]
    for_help = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "typer" in for_help and not for_help & {"rich", "pydantic", "lmdb", "multiprocess"}
