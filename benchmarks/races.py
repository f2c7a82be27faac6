"""mrtree against its peers. Entrants take turns, and every answer must agree with the baseline's.

A first round warms the page cache and measures memory. The timed rounds follow, each in another order.
"""

import filecmp
import math
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from statistics import median

import orjson

from benchmarks.measure import ANSWER, HERE, MRTREE, Bench, Command, Invalid, Trace, timed, watched
from benchmarks.peers import walk
from benchmarks.results import MB, Entry, Figure, Result

FIRST_JOB = 14  # times `python -c pass`: half of what version 0.1 took


class Skipped(Exception):
    """A program that the workload needs is not installed."""


@dataclass(frozen=True)
class Race:
    """Programs that give the same answer, to be timed against one another."""

    title: str
    entrants: Mapping[str, Command]  # the first is the baseline, and the second is the one with the target
    target: float | None = None
    elsewhere: str | None = None  # an entrant whose workers are not its children, and so cannot be watched
    figures: Callable[[Mapping[str, Trace]], list[Figure]] = lambda traces: coordinator_figures(
        traces["mrtree"]
    )


def run(bench: Bench, race: Race) -> Result:
    """Time each entrant, and raise `Invalid` if one fails or disagrees with the baseline."""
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
            ratio=_ratio(seconds[name], seconds[names[0]]),
            memory=None if name == race.elsewhere else traces[name].memory,
            target=race.target if name == names[1] else None,
        )
        for name in names
    ]
    return Result(race.title, entries, race.figures(traces))


def _ratio(seconds: list[float], baseline: list[float]) -> float:
    return median(own / base for own, base in zip(seconds, baseline, strict=True))


def require_same(name: str, answer: Path, expected: Path) -> None:
    """Raise unless two files have the same rows in the same order. Sums of floats may differ by rounding."""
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
    return key == wanted_key and _same_value(a, b)


def _same_value(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and all(_same_value(a[name], b[name]) for name in a)
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, abs_tol=1e-6)
    return type(a) is type(b) and a == b


def coordinator_figures(trace: Trace) -> list[Figure]:
    """Split the coordinator's CPU time into phases. Only that used while tasks run limits the workers."""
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
        Figure(
            "workers that it could feed (an estimate)", working / max(serving, 0.01), "", 64, at_least=True
        ),
    ]


def _while_tasks_run(trace: Trace) -> tuple[float, float]:
    """Return the CPU time of the coordinator, and that of its workers."""
    stage, ended = trace.events["stage"], trace.events["ended"]
    return ended.own_cpu - stage.own_cpu, trace.workers_cpu - (stage.cpu - stage.own_cpu)


def need(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise Skipped(f"needs {' and '.join(missing)}: pip install -e '.[bench]'")


def _against_pool(
    bench: Bench, workload: str, source: Path, title: str, target: float, builtin: bool = False
) -> Result:
    """Race a job against the peers. They are handed a list of a folder's files, which mrtree must find."""
    peers = ["pool-tuned"]
    peers += [name for name in ("joblib", "dask.bag") if not builtin and find_spec(name.partition(".")[0])]
    with bench.scratch() as folder:
        given = _manifest(folder, source) if source.is_dir() else source
        job = bench.mrtree(workload, source) if builtin else bench.job(f"{workload}.py", source)
        entrants = {"pool": bench.peer("pool", workload, given), "mrtree": job}
        entrants |= {name: bench.peer(name, workload, given) for name in peers}
        return run(bench, Race(title, entrants, target))


def _manifest(folder: Path, *sources: Path) -> Path:
    """Write a list of the files of `sources` into `folder`."""
    manifest = folder / "manifest.txt"
    manifest.write_text("".join(f"{path}\n" for source in sources for path in walk(source)))
    return manifest


def _files(folder: Path) -> str:
    return f"{sum(1 for _ in walk(folder)):,} files"


def wordcount(bench: Bench) -> Result:
    docs = bench.data.docs()
    return _against_pool(bench, "wordcount", docs, f"Word count of {_files(docs)}", 0.8)


def builtin_wordcount(bench: Bench) -> Result:
    docs = bench.data.docs()
    title = f"Word count of {_files(docs)}, by the built-in job"
    return _against_pool(bench, "wordcount", docs, title, 0.35, builtin=True)


def tiny(bench: Bench) -> Result:
    folder = bench.data.tiny()
    return _against_pool(bench, "tiny", folder, f"Sum of {_files(folder)}, one number each", 1.0)


def table(bench: Bench) -> Result:
    path = bench.data.table()
    title = f"Sum by key of a {path.stat().st_size / MB:,.0f} MB CSV file, record by record"
    return _against_pool(bench, "table", path, title, 0.65)


def index(bench: Bench) -> Result:
    docs = bench.data.docs()
    return _against_pool(bench, "index", docs, f"Inverted index of {_files(docs)}", 0.8)


def chunks(bench: Bench) -> Result:
    need("duckdb", "polars")
    path = bench.data.table()
    entrants = {"duckdb": bench.peer("duckdb", "table", path), "mrtree": bench.job("chunks.py", path)}
    title = f"Sum by key of a {path.stat().st_size / MB:,.0f} MB CSV file, in chunks with polars"
    return run(bench, Race(title, entrants, 2.5))


def stats(bench: Bench) -> Result:
    need("duckdb")
    path = bench.data.table()
    entrants = {
        "duckdb": bench.peer("duckdb", "stats", path),
        "mrtree": bench.mrtree("stats", path, "--set=by=station", "--set=of=temperature"),
    }
    title = f"Count, sum, min, max and mean by key of a {path.stat().st_size / MB:,.0f} MB CSV file"
    return run(bench, Race(title, entrants, 2.0))


def first_job(bench: Bench) -> Result:
    """Time the README's first job, which is nearly all start-up, beside a Python that does nothing."""
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "mrtree": [*MRTREE, "run", "wordcount", HERE.parent / "sample_data" / "docs", "--top", "10"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(1 + 5 * bench.rounds):
        for name, command in commands.items():
            with bench.scratch() as folder:
                seconds[name].append(timed(command, folder))
    idle, job = (times[1:] for times in seconds.values())  # the first run compiles the modules
    entries = [Entry("python -c pass", idle, 1.0), Entry("mrtree", job, _ratio(job, idle), target=FIRST_JOB)]
    return Result("The README's first job", entries)


def shell(bench: Bench) -> Result:
    if not shutil.which("parallel"):
        raise Skipped("needs GNU parallel")
    count = bench.data.scaled(2_000)
    with bench.scratch() as folder:
        manifest = _manifest(folder, bench.data.empty_files(count))
        script = f'exec parallel -k -j {bench.workers} "wc -c {{}}" < "$0" > {ANSWER}'
        entrants = {
            "parallel -k": ["sh", "-c", script, manifest],
            "mrtree": bench.mrtree("--map", "wc -c {}", "--manifest", manifest),
        }
        return run(bench, Race(f"{count:,} short shell commands", entrants, 0.5))


def dask_engine(bench: Bench) -> Result:
    need("distributed")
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
    """Estimate the workers that Dask could feed. Its scheduler runs in this process, and is timed apart."""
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
    """Time a word count again with one new file, beside Pool's full run.

    The new file is in the middle of the inputs, but in a scratch folder, so the data stays as it is.
    """
    docs = bench.data.docs()
    jobs = {"mrtree built-in": "wordcount", "mrtree job file": HERE / "jobs" / "wordcount.py"}
    seconds: dict[str, list[float]] = {name: [] for name in ("pool", *jobs)}
    for _ in range(bench.rounds):
        with bench.scratch() as folder, bench.scratch() as checking:
            (growing := folder / "growing").mkdir()
            (growing / "old.txt").write_text("here from the start\n")
            inputs = sorted(docs.iterdir())
            inputs.insert(len(inputs) // 2, growing)
            for name, job in jobs.items():
                (folder / name).mkdir()
                timed(bench.mrtree(job, *inputs), folder / name)
            (growing / "new.txt").write_text("here for the RERUN\n")
            pool = bench.peer("pool", "wordcount", _manifest(checking, *inputs))
            seconds["pool"].append(timed(pool, checking))
            for name, job in jobs.items():
                seconds[name].append(timed(bench.mrtree(job, *inputs), folder / name))
                require_same(name, folder / name / ANSWER, checking / ANSWER)
    entries = [
        Entry(name, times, _ratio(times, seconds["pool"]), target=0.06 if name in jobs else None)
        for name, times in seconds.items()
    ]
    return Result(f"Word count of {_files(docs)} again with one new file, beside Pool's full run", entries)


WORKLOADS: dict[str, Callable[[Bench], Result]] = {
    "wordcount": wordcount,
    "builtin-wordcount": builtin_wordcount,
    "tiny": tiny,
    "table": table,
    "index": index,
    "chunks": chunks,
    "stats": stats,
    "rerun": rerun,
    "first-job": first_job,
    "shell": shell,
    "dask": dask_engine,
}
