"""`mrtree.Pool` against `multiprocessing.Pool`, on the same programs (jobs/pool_programs.py)."""

import json
import sys
from functools import partial
from statistics import median

from benchmarks.measure import ANSWER, HERE, Bench, Command, timed
from benchmarks.races import Race, run
from benchmarks.results import Figure, Result


def _command(bench: Bench, library: str, program: str) -> Command:
    script = HERE / "jobs/pool_programs.py"
    return [sys.executable, "-P", script, library, program, str(bench.workers), str(bench.data.scale)]


def _race(program: str, title: str, target: float, bench: Bench) -> Result:
    entrants = {
        "Pool": _command(bench, "multiprocessing", program),
        "mrtree": _command(bench, "mrtree", program),
    }
    return run(bench, Race(title, entrants, target, figures=lambda traces: []))


def _figure(program: str, title: str, label: str, unit: str, target: float, bench: Bench) -> Result:
    values = []
    for _ in range(bench.rounds):
        with bench.scratch() as folder:
            timed(_command(bench, "mrtree", program), folder)
            values.append(json.loads((folder / ANSWER).read_text())["value"])
    return Result(title, figures=[Figure(label, median(values), unit, target)])


WORKLOADS = {
    "small-map": partial(_figure, "small", "A map of 100 items on a warm pool", "one map", "ms", 5),
    "kmeans": partial(_race, "kmeans", "20 rounds of k-means, one map each", 1.2),
    "kmeans-mapreduce": partial(_race, "kmeans-mapreduce", "20 rounds of k-means, one mapreduce each", 1.2),
    "trivial-map": partial(_race, "trivial", "A map of 1,000,000 trivial items", 2),
    "uneven-map": partial(_race, "uneven", "A map of 2,000 calls of 1 to 100 ms", 1.0),
    "endless-imap": partial(
        _figure, "endless", "An endless imap with a slow reader", "growth in memory", "MB", 20
    ),
}
