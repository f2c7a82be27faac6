"""Model jobs, against the tests' fake server on 127.0.0.1. Its answers show which documents reached them."""

import json
import os
import random
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import ANSWER, MRTREE, Bench, Command, Invalid, timed, watched
from benchmarks.races import Skipped
from benchmarks.results import MB, Figure, Result
from tests.support.fake_model import Error, FakeModel, marks

IN_FLIGHT = 64
_FILLER = "The ferry left the pier late, and the crew told the passengers why. "
_MAP = {"type": "map", "prompt": "Note this: {{ input.text }}", "output": {"schema": {"text": "str"}}}
_ROWS = "{% for row in inputs %}{{ row.text }}\n{% endfor %}"
_REDUCE = {"type": "reduce", "reduce_key": "_all", "prompt": _ROWS, "output": {"schema": {"summary": "str"}}}


@contextmanager
def _served(bench: Bench, **settings: Any) -> Iterator[tuple[FakeModel, Path]]:
    if not find_spec("httpx2"):
        raise Skipped("needs the llm extra")
    with FakeModel(**settings) as server, bench.scratch() as folder:
        yield server, folder


def _pipeline(bench: Bench, server: FakeModel, folder: Path, order: list[int], *operations: Any) -> Command:
    """Write a pipeline over documents of about 250 tokens, and return the command that runs it."""
    (folder / "rows.json").write_text(json.dumps([{"text": f"m{at} {_FILLER * 15}"} for at in order]))
    named = [{"name": each["type"], **each} for each in operations]
    step = {"name": "all", "input": "rows", "operations": [each["name"] for each in named]}
    datasets = {"rows": {"type": "file", "path": "rows.json"}}
    pipeline = {"datasets": datasets, "operations": named, "pipeline": {"steps": [step]}}
    (folder / "job.yaml").write_text(json.dumps(pipeline))
    return bench.mrtree("job.yaml", "--name=job", f"--api-base={server.url}", f"--concurrency={IN_FLIGHT}")


def _require_all(folder: Path, count: int) -> None:
    if (found := marks((folder / ANSWER).read_text())) != set(range(count)):
        raise Invalid(f"{len(found):,} of {count:,} documents reached the result")


def _started(command: Command, folder: Path) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "MRTREE_STATE_DIR": str(folder / "state")}
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL)


def map_and_reduce(bench: Bench) -> Result:
    seconds, waits = [], []
    for _ in range(bench.rounds):
        with _served(bench, delay=0.1) as (server, folder):
            command = _pipeline(bench, server, folder, list(range(400)), _MAP, _REDUCE)
            seconds.append(timed(command, folder))
            waits.append(server.calls[0].began - (time.monotonic() - seconds[-1]))
            _require_all(folder, 400)
    with _served(bench, delay=0.1) as (server, folder):
        trace = watched(_pipeline(bench, server, folder, list(range(400)), _MAP, _REDUCE), folder)
    figures = [
        Figure("time", median(seconds), "s", 4),
        Figure("before the first call", median(waits), "s", 0.7),
        Figure("memory", trace.memory / MB, "MB", 300),
    ]
    return Result(f"Map and reduce of 400 documents, 100 ms a call, {IN_FLIGHT} in flight", figures=figures)


def large_group(bench: Bench) -> Result:
    order, chance, repeated = list(range(400)), random.Random(0), []
    with _served(bench, window=4096) as (server, folder):
        timed(_pipeline(bench, server, folder, order, _REDUCE), folder)
        _require_all(folder, 400)
        calls = len(server.taken())
        for place in [0, *chance.sample(range(400), 10)]:
            order.insert(place, len(order))
            timed(_pipeline(bench, server, folder, order, _REDUCE), folder)
            _require_all(folder, len(order))
            repeated.append(len(server.taken()))
    figures = [
        Figure("calls", calls, ""),
        Figure("calls after an insertion at the front", repeated[0], ""),
        Figure("after one at a random place, median of 10", median(repeated[1:]), "", 6),
        Figure("the most of those 10", max(repeated[1:]), ""),
    ]
    return Result(
        "One group of 400 documents, in a window of 4,096 tokens that it must learn", figures=figures
    )


def failed_fold(bench: Bench) -> Result:
    fold = _REDUCE | {"fold_prompt": "{{ output.summary }}\n" + _ROWS, "fold_batch_size": 10}
    with _served(bench, reply=lambda call: Error(400) if 300 in call.marks else None) as (server, folder):
        code = _started(_pipeline(bench, server, folder, list(range(400)), fold), folder).wait()
        if code != 3 or (folder / ANSWER).exists():
            raise Invalid(f"a fold with a failed batch exited with {code}")
        before, server.reply = len(server.taken()), lambda call: None
        timed([*MRTREE, "resume", "job"], folder)
        _require_all(folder, 400)
    figures = [Figure("calls before it", before, ""), Figure("calls of the resume", len(server.paid), "", 10)]
    return Result("A fold of 40 batches, of which the 31st fails", figures=figures)


def one_report(bench: Bench) -> Result:
    count = bench.data.scaled(40_000, least=6 * IN_FLIGHT)
    padded = {"delay": 0.5, "window": 128_000, "reply": lambda call: f"{call.usual()} {_FILLER * 6}"}
    with _served(bench, **padded) as (server, folder):
        (folder / "docs").mkdir()
        for at in range(count):
            (folder / f"docs/{at:05}.txt").write_text(f"m{at} {_FILLER * 60}")
        limits = "--name=job", f"--api-base={server.url}", f"--concurrency={IN_FLIGHT}"
        command, began = bench.mrtree("summarize", "docs", *limits), time.monotonic()
        for share in 1 / 3, 2 / 3:
            with _started(command, folder) as process:
                while len(server.calls) < share * count:
                    if process.poll() is not None:
                        raise Invalid(f"summarize exited with {process.returncode} before it was killed")
                    time.sleep(0.02)
                process.kill()
            command = [*MRTREE, "resume", "job"]
        trace = watched(command, folder)
        seconds = time.monotonic() - began
        _require_all(folder, count)
        footer = (folder / ANSWER).read_text().splitlines()[-1]
        if f"Covers {count:,} documents" not in footer:
            raise Invalid(f"the report ends: {footer}")
    prompts = Counter(call.prompt for call in server.paid)
    busy = sum(call.ended - call.began for call in server.paid) / (IN_FLIGHT * seconds)
    figures = [
        Figure("time, with both restarts", seconds, "s"),
        Figure("calls", len(prompts), ""),
        Figure("calls repeated", prompts.total() - len(prompts), "", 2 * IN_FLIGHT),
        Figure("depth", int(footer.split()[1].rstrip(".")), "", 3),
        Figure("call window left empty, from start to end", 100 * (1 - busy), "%", 20),
        Figure("memory of the last third", trace.memory / MB, "MB"),
    ]
    title = f"{count:,} documents into one report, 500 ms a call, {IN_FLIGHT} in flight, killed twice"
    return Result(title, figures=figures)


def _extract(bench: Bench, server: FakeModel, folder: Path, count: int, *options: str) -> Command:
    """Write documents of about 500 tokens, and return the command that extracts three fields from each."""
    (folder / "docs").mkdir()
    for at in range(count):
        (folder / f"docs/{at:05}.txt").write_text(f"m{at} {_FILLER * 30}")
    limits = "--name=job", f"--api-base={server.url}", f"--concurrency={IN_FLIGHT}"
    return bench.mrtree(
        "extract", "docs", "--set=fields=party, amount float?, signed date", *limits, *options
    )


def extract(bench: Bench) -> Result:
    count = bench.data.scaled(2000, least=2 * IN_FLIGHT)
    waits, fullness, calls, repeated = [], [], [], []
    for _ in range(bench.rounds):
        with _served(bench, delay=0.5) as (server, folder):
            command = _extract(bench, server, folder, count)
            seconds = timed(command, folder)
            began, paid = time.monotonic() - seconds, server.taken()
            _require_all(folder, count)
            waits.append(paid[0].began - began)
            span = max(call.ended for call in paid) - paid[0].began
            fullness.append(100 * sum(call.ended - call.began for call in paid) / (IN_FLIGHT * span))
            timed(command, folder)
            calls.append(len(paid))
            repeated.append(len(server.calls))
    figures = [
        Figure("calls", max(calls), "", count),
        Figure("calls of a rerun", max(repeated), "", 0),
        Figure(
            "call window kept full, from the first call to the last", median(fullness), "%", 90, at_least=True
        ),
        Figure("before the first call", median(waits), "s", 0.7),
    ]
    return Result(f"extract on {count:,} documents, 500 ms a call, {IN_FLIGHT} in flight", figures=figures)


def budget(bench: Bench) -> Result:
    count = bench.data.scaled(2000, least=2 * IN_FLIGHT)
    allowed = count * 250 / 1e6  # about half of the job, at a dollar for a million tokens
    with _served(bench, delay=0.1) as (server, folder):
        command = _extract(bench, server, folder, count, "--price=1,1", f"--budget={allowed}")
        if (code := _started(command, folder).wait()) != 1:
            raise Invalid(f"a job over its budget exited with {code}")
        spent = sum(call.tokens for call in server.paid) / 1e6
        timed([*MRTREE, "resume", "job", "--budget=1000"], folder)
        _require_all(folder, count)
    figures = [
        Figure("share of the budget spent", 100 * spent / allowed, "%", 100),
        Figure("calls repeated by the resume", len(server.paid) - count, "", 0),
    ]
    return Result(f"extract on {count:,} documents, stopped by --budget and resumed", figures=figures)


WORKLOADS: dict[str, Callable[[Bench], Result]] = {
    "model-speed": map_and_reduce,
    "extract": extract,
    "budget": budget,
    "large-group": large_group,
    "failed-fold": failed_fold,
    "one-report": one_report,
}
