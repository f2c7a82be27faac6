"""mrtree against its peers. Entrants take turns, and every answer must agree with the baseline's.

A first round warms the page cache and measures memory. The timed rounds follow, each in another order.
"""

import filecmp
import math
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from statistics import median

import orjson

from benchmarks.measure import ANSWER, Bench, Command, Invalid, Trace, timed, watched
from benchmarks.peers import TUNED, walk
from benchmarks.results import MB, Entry, Figure, Result


class Skipped(Exception):
    """A program that the workload needs is not installed."""


@dataclass(frozen=True)
class Race:
    title: str
    entrants: Mapping[str, Command]  # the first is the baseline, and the second is the one with the target
    target: float | None = None
    elsewhere: str | None = None  # an entrant whose workers are not its children, and so cannot be watched
    figures: Callable[[Mapping[str, Trace]], list[Figure]] = lambda traces: coordinator_figures(
        traces["mrtree"]
    )


def run(bench: Bench, race: Race) -> Result:
    names = list(race.entrants)
    traces: dict[str, Trace] = {}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with bench.scratch() as kept:
        expected = kept / ANSWER
        for turn in range(bench.rounds + 1):
            shift = turn % len(names)
            for name in names[shift:] + names[:shift]:
                with bench.scratch() as folder:
                    if turn:
                        seconds[name].append(timed(race.entrants[name], folder))
                    else:
                        traces[name] = watched(race.entrants[name], folder)
                    if expected.exists():
                        require_same(name, folder / ANSWER, expected)
                    else:
                        (folder / ANSWER).rename(expected)
    entries = [
        Entry(
            name,
            seconds[name],
            ratio=median(own / base for own, base in zip(seconds[name], seconds[names[0]], strict=True)),
            memory=None if name == race.elsewhere else traces[name].memory,
            target=race.target if name == names[1] else None,
        )
        for name in names
    ]
    return Result(race.title, entries, race.figures(traces))


def require_same(name: str, answer: Path, expected: Path) -> None:
    """The same rows in the same order. Sums of floats may differ by rounding."""
    if filecmp.cmp(answer, expected, shallow=False):
        return
    with answer.open("rb") as ours, expected.open("rb") as theirs:
        for number, (line, wanted) in enumerate(zip_longest(ours, theirs, fillvalue=b""), 1):
            if line != wanted and not _close(line, wanted):
                raise Invalid(f"{name} disagrees at line {number}: {line[:200]!r}, not {wanted[:200]!r}")


def _close(line: bytes, wanted: bytes) -> bool:
    try:
        (key, a), (wanted_key, b) = orjson.loads(line).values(), orjson.loads(wanted).values()
    except (ValueError, AttributeError):
        return False
    return key == wanted_key and type(a) is type(b) is float and math.isclose(a, b, abs_tol=1e-6)


def coordinator_figures(trace: Trace) -> list[Figure]:
    """Only the CPU used while tasks run limits the number of workers; the other phases are serial time."""
    started, stage, ended = (trace.events[kind] for kind in ("started", "stage", "ended"))
    serving, working = _while_tasks_run(trace)
    return [
        Figure("coordinator CPU: start-up", started.own_cpu, "s"),
        Figure("coordinator CPU: listing", stage.own_cpu - started.own_cpu, "s"),
        Figure("coordinator CPU: while tasks run", serving, "s"),
        Figure("coordinator CPU: output", trace.samples[-1].own_cpu - ended.own_cpu, "s"),
        Figure("workers' CPU while tasks run", working, "s"),
        Figure(
            "coordinator's share of all CPU", 100 * trace.samples[-1].own_cpu / trace.samples[-1].cpu, "%"
        ),
        # CPU time is counted in ticks of 10 ms.
        Figure("workers that it could feed (an estimate)", working / max(serving, 0.01), ""),
    ]


def _while_tasks_run(trace: Trace) -> tuple[float, float]:
    """The CPU time of the coordinator, and that of its workers."""
    stage, ended = trace.events["stage"], trace.events["ended"]
    return ended.own_cpu - stage.own_cpu, trace.workers_cpu - (stage.cpu - stage.own_cpu)


def _need(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise Skipped(f"needs {' and '.join(missing)}: pip install -e '.[bench]'")


def _against_pool(bench: Bench, workload: str, source: Path, title: str, target: float) -> Result:
    peers = ["pool-tuned"] if workload in TUNED else []
    peers += [name for name in ("joblib", "dask.bag") if find_spec(name.partition(".")[0])]
    entrants = {"pool": bench.peer("pool", workload, source), "mrtree": bench.job(f"{workload}.py", source)}
    entrants |= {name: bench.peer(name, workload, source) for name in peers}
    return run(bench, Race(title, entrants, target))


def _files(folder: Path) -> str:
    return f"{sum(1 for _ in walk(folder)):,} files"


def wordcount(bench: Bench) -> Result:
    docs = bench.data.docs()
    return _against_pool(bench, "wordcount", docs, f"Word count of {_files(docs)}", 1.25)


def tiny(bench: Bench) -> Result:
    folder = bench.data.tiny()
    return _against_pool(bench, "tiny", folder, f"Sum of {_files(folder)}, one number each", 1.5)


def table(bench: Bench) -> Result:
    path = bench.data.table()
    title = f"Sum by key of a {path.stat().st_size / MB:,.0f} MB CSV file, record by record"
    return _against_pool(bench, "table", path, title, 1.0)


def index(bench: Bench) -> Result:
    docs = bench.data.docs()
    return _against_pool(bench, "index", docs, f"Inverted index of {_files(docs)}", 1.15)


def chunks(bench: Bench) -> Result:
    _need("duckdb", "polars")
    path = bench.data.table()
    entrants = {"duckdb": bench.peer("duckdb", "table", path), "mrtree": bench.job("chunks.py", path)}
    title = f"Sum by key of a {path.stat().st_size / MB:,.0f} MB CSV file, in chunks with polars"
    return run(bench, Race(title, entrants, 2.5))


def shell(bench: Bench) -> Result:
    if not shutil.which("parallel"):
        raise Skipped("needs GNU parallel")
    count = bench.data.scaled(2_000)
    with bench.scratch() as folder:
        manifest = folder / "manifest.txt"
        manifest.write_text("".join(f"{path}\n" for path in walk(bench.data.empty_files(count))))
        script = f'exec parallel -k -j {bench.workers} "wc -c {{}}" < "$0" > {ANSWER}'
        entrants = {
            "parallel -k": ["sh", "-c", script, manifest],
            "mrtree": bench.mrtree("--map", "wc -c {}", "--manifest", manifest),
        }
        return run(bench, Race(f"{count:,} short shell commands", entrants, 0.6))


def dask_engine(bench: Bench) -> Result:
    _need("distributed")
    from distributed import LocalCluster

    docs = bench.data.docs()
    with LocalCluster(
        n_workers=bench.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    ) as cluster:
        job = partial(bench.job, "wordcount.py", docs)
        entrants = {
            "mrtree local": job(),
            "mrtree dask": job("--engine", "dask", "--address", cluster.scheduler_address),
        }
        title = f"Word count of {_files(docs)}, on a Dask cluster that is already up"
        figures = partial(_cluster_figures, bench, entrants["mrtree dask"])
        return run(bench, Race(title, entrants, 1.5, elsewhere="mrtree dask", figures=figures))


def _cluster_figures(bench: Bench, on_dask: Command, traces: Mapping[str, Trace]) -> list[Figure]:
    """The Dask scheduler runs in this process, so its CPU time is taken in a run that is not sampled."""
    _, working = _while_tasks_run(traces["mrtree local"])
    serving, _ = _while_tasks_run(traces["mrtree dask"])
    with bench.scratch() as folder:
        before = time.process_time()
        timed(on_dask, folder)
        scheduling = time.process_time() - before
    return [
        Figure("coordinator CPU: while tasks run", serving, "s"),
        Figure("Dask scheduler's CPU", scheduling, "s"),
        Figure("workers' CPU on the local engine", working, "s"),
        Figure("workers that both could feed (an estimate)", working / max(serving, scheduling), ""),
    ]


def rerun(bench: Bench) -> Result:
    """The new file is in the middle of the manifest, but in a scratch folder, so the data stays as it is."""
    docs = bench.data.docs()
    first, again = [], []
    for _ in range(bench.rounds):
        with bench.scratch() as folder, bench.scratch() as checking:
            (growing := folder / "growing").mkdir()
            (growing / "old.txt").write_text("here from the start\n")
            inputs = sorted(docs.iterdir())
            inputs.insert(len(inputs) // 2, growing)
            timed(bench.peer("pool", "wordcount", *inputs), checking)  # to warm the page cache
            command = bench.job("wordcount.py", *inputs)
            first.append(timed(command, folder))
            (growing / "new.txt").write_text("here for the RERUN\n")
            again.append(timed(command, folder))
            timed(bench.peer("pool", "wordcount", *inputs), checking)
            require_same("the rerun", folder / ANSWER, checking / ANSWER)
    ratio = median(second / whole for second, whole in zip(again, first, strict=True))
    entries = [Entry("first run", first, 1.0), Entry("mrtree rerun", again, ratio, target=0.25)]
    return Result(f"Word count of {_files(docs)} again, with one new file", entries)


WORKLOADS: dict[str, Callable[[Bench], Result]] = {
    "wordcount": wordcount,
    "tiny": tiny,
    "table": table,
    "index": index,
    "chunks": chunks,
    "rerun": rerun,
    "shell": shell,
    "dask": dask_engine,
}
