"""mrtree alone, at sizes that would show memory growing with the data, or cores standing idle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import orjson

from benchmarks.measure import ANSWER, MRTREE, Bench, Invalid, Trace, timed, watched
from benchmarks.results import MB, Figure, Result

MOST_MB = 500


@contextmanager
def _run(bench: Bench, job: str, inputs: int, **settings: object) -> Iterator[tuple[Trace, Path]]:
    sets = [f"--set={name}={value}" for name, value in settings.items()]
    command = bench.job(f"limits.py:{job}", bench.data.empty_files(inputs), *sets)
    with bench.scratch() as folder:
        yield watched(command, folder), folder


def _rows(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / ANSWER).open("rb") as lines:
        yield from map(orjson.loads, lines)


def _require(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise Invalid(f"{what}: {found}, where it should be {expected}")


def _require_counts(folder: Path, keys: int, total: int) -> None:
    rows = counted = 0
    last = ""
    for row in _rows(folder):
        _require("keys ascend", row["key"] > last, True)
        last, rows, counted = row["key"], rows + 1, counted + row["value"]
    _require("keys and their total", (rows, counted), (keys, total))


def _cost(trace: Trace, label: str = "") -> list[Figure]:
    return [
        Figure(f"time{label}", trace.seconds, "s"),
        Figure(f"memory{label}", trace.memory / MB, "MB", MOST_MB),
    ]


def keys(bench: Bench) -> Result:
    pairs = bench.data.scaled(1_000)
    figures, peaks = [], []
    for inputs in (600, 6_000):
        with _run(bench, "distinct_keys", inputs, pairs=pairs) as (trace, folder):
            _require_counts(folder, inputs * pairs, inputs * pairs)
        figures += _cost(trace, f", {inputs * pairs:,} keys")
        peaks.append(trace.memory)
    growth = Figure("growth of memory", peaks[1] / peaks[0], "x", 1.5)
    return Result("Ten times the distinct keys", figures=[*figures, growth])


def one_call(bench: Bench) -> Result:
    distinct = bench.data.scaled(5_000_000)
    with _run(bench, "one_call", 1, pairs=10 * distinct, keys=distinct) as (trace, folder):
        _require_counts(folder, distinct, 10 * distinct)
    return Result(f"One call that yields {10 * distinct:,} pairs, of {distinct:,} keys", figures=_cost(trace))


def slow_first(bench: Bench) -> Result:
    inputs, size = bench.data.scaled(4_000, least=2), MB // 4
    with _run(bench, "slow_first", inputs, seconds=20 * bench.data.scale, size=size) as (trace, folder):
        rows = [(row["key"], len(row["value"])) for row in _rows(folder)]
    _require("rows are whole and in input order", rows == [(number, size) for number in range(inputs)], True)
    title = f"A map-only job with {inputs * size / MB:,.0f} MB of output, whose first input is the slowest"
    return Result(title, figures=_cost(trace))


def hot_key(bench: Bench) -> Result:
    inputs, pairs = 1_000, 10 * bench.data.scaled(2_000)
    figures = []
    for reducer, size in ("sum", int), ("collect", len):
        with _run(bench, "hot_key", inputs, pairs=pairs, reducer=reducer) as (trace, folder):
            sizes = {row["key"]: size(row["value"]) for row in _rows(folder)}
        _require("hot and all values", (sizes["hot"], sum(sizes.values())), (900 * pairs, inputs * pairs))
        first, last = trace.events["stage"], trace.events["ended"]
        busy = (trace.workers_cpu + last.own_cpu - first.cpu) / (last.time - first.time) / bench.workers
        figures += [
            Figure(f"{reducer}: time", trace.seconds, "s"),
            Figure(f"{reducer}: memory", trace.memory / MB, "MB"),
            Figure(f"{reducer}: cores busy while tasks run", 100 * busy, "%"),
            Figure(f"{reducer}: longest time with a core idle", _longest_idle(trace, bench.workers), "s"),
        ]
    return Result(f"One key with 90% of {inputs * pairs:,} values", figures=figures)


def _longest_idle(trace: Trace, workers: int) -> float:
    first, last = trace.events["stage"].time, trace.events["ended"].time
    samples = [sample for sample in trace.samples if first <= sample.time <= last]
    longest = stretch = 0.0
    for before, after in pairwise(samples[::4]):  # far enough apart for CPU time's ticks of 10 ms
        seconds = after.time - before.time
        stretch = stretch + seconds if (after.cpu - before.cpu) / seconds < workers - 0.7 else 0.0
        longest = max(longest, stretch)
    return longest


def many_inputs(bench: Bench) -> Result:
    fewer = bench.data.scaled(200_000)
    figures, seconds = [], []
    for inputs in (fewer, 10 * fewer):
        with _run(bench, "many_inputs", inputs) as (trace, folder):
            _require_counts(folder, 1, inputs)
            first_call = min(map(float, (folder / "first-calls").read_text().split()))
        seconds.append(trace.seconds)
        figures += [
            Figure(f"{inputs:,} inputs: first call after", first_call - trace.began, "s", 1),
            Figure(f"{inputs:,} inputs: coordinator's memory", trace.own_memory / MB, "MB", 200),
            Figure(f"{inputs:,} inputs: time", trace.seconds, "s"),
        ]
    growth = Figure("growth of time (10 is linear)", seconds[1] / seconds[0], "x")
    return Result("Ten times the inputs", figures=[*figures, growth])


def window(bench: Bench) -> Result:
    count, figures = bench.data.scaled(4_000, least=128), []
    for kind in "threads", "asyncio":
        with bench.scratch() as folder:
            (folder / "values").write_text("\n".join(map(str, range(count))))
            setting = f"--set=asynchronous={kind == 'asyncio'}"
            timed(bench.job("limits.py:uneven", "-m", "values", "--leaf-size=40", setting), folder)
            [calls] = (row["value"] for row in _rows(folder))
        _require("calls", len(calls), count)
        steps = sorted(step for began, ended in calls for step in [(began, 1), (ended, -1)])
        full = sum(ended - began for began, ended in calls) / (64 * (steps[-1][0] - steps[0][0]))
        figures += [
            Figure(f"{kind}: left empty, from first call to last", 100 * (1 - full), "%", 10),
            Figure(f"{kind}: most in flight", max(accumulate(step for _, step in steps)), "", 64),
        ]
    return Result(f"{count:,} calls of 20 to 600 ms, in a window of 64", figures=figures)


def live_tree(bench: Bench) -> Result:
    """The same job, whose calls only wait, on a terminal with the tree and without."""
    inputs = bench.data.scaled(40_000)
    job = "limits.py:waiting", bench.data.empty_files(inputs), "--leaf-size=40", "--set=seconds=0.0005"
    shares = []
    for _ in range(bench.rounds):
        traces = {}
        for view in ("none", "tree"):
            with bench.scratch() as folder:
                traces[view] = watched(bench.job(*job, progress=view), folder, on_terminal=True)
                _require_counts(folder, 1, inputs)
        extra = traces["tree"].samples[-1].own_cpu - traces["none"].samples[-1].own_cpu
        shares.append(100 * extra / traces["tree"].seconds)
    share = Figure("share of a core, its imports included", median(shares), "%", 3)
    return Result(f"The live tree of {inputs:,} inputs, at 120x40", figures=[share])


def start_up(bench: Bench) -> Result:
    with bench.scratch() as folder:
        seconds = [timed([*MRTREE, "--help"], folder) for _ in range(3 * bench.rounds)]
    return Result("mrtree --help", figures=[Figure("time", median(seconds), "s", 0.4)])


WORKLOADS: dict[str, Callable[[Bench], Result]] = {
    "keys": keys,
    "one-call": one_call,
    "slow-first": slow_first,
    "hot-key": hot_key,
    "many-inputs": many_inputs,
    "window": window,
    "live-tree": live_tree,
    "help": start_up,
}
