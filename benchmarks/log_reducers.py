"""The sketches on one key with very many values, and a user's `Reducer` beside its calls alone."""

import math
import sys

import orjson

from benchmarks.measure import ANSWER, Bench, Invalid, watched
from benchmarks.races import Race, run
from benchmarks.results import MB, Figure, Result

INPUTS = 1000
SKETCHES = """
from itertools import repeat

from mrtree import Job, reducers


def job(each: int):
    both = reducers.fields(distinct=reducers.approx_distinct, p95=reducers.approx_quantiles(0.95))
    return Job(lambda n: zip(repeat("key"), range(int(n) * each, (int(n) + 1) * each)), both, each="value")
"""
OWN = """
import json
import sys
from multiprocessing import Pool

EACH = {each}


def pairs(n):
    for number in range(int(n) * EACH, (int(n) + 1) * EACH):
        yield number % 1000, number % 997


def prepare(value):
    return value, 1


def combine(a, b):
    return a[0] + b[0], a[1] + b[1]


def present(state):
    return state[0] / state[1]


def job():
    from mrtree import Job, reducers

    return Job(pairs, reducers.Reducer(prepare, combine, present), each="value")


def reduce_some(inputs):
    states = {{}}
    for n in inputs:
        for key, value in pairs(n):
            states[key] = combine(states[key], prepare(value)) if key in states else prepare(value)
    return states


if __name__ == "__main__":
    total = {{}}
    with Pool(int(sys.argv[1])) as pool:
        for states in pool.imap(reduce_some, [range(n, n + 50) for n in range(0, {inputs}, 50)]):
            for key, state in states.items():
                total[key] = combine(total[key], state) if key in total else state
    with open(sys.argv[2], "w") as file:
        for key in sorted(total):
            print(json.dumps({{"key": key, "value": present(total[key])}}, separators=(",", ":")), file=file)
"""


def sketches(bench: Bench) -> Result:
    each = bench.data.scaled(50_000)
    values = INPUTS * each
    with bench.scratch() as folder:
        (folder / "job.py").write_text(SKETCHES)
        trace = watched(bench.mrtree("job.py", *map(str, range(INPUTS)), f"--set=each={each}"), folder)
        found = orjson.loads((folder / ANSWER).read_bytes())["value"]
    errors = abs(found["distinct"] / values - 1), abs(found["p95"] / (0.95 * (values - 1)) - 1)
    if not math.isfinite(sum(errors)) or max(errors) > 0.05:
        raise Invalid(f"the estimates {found} are far from the truth")
    figures = [
        Figure("time", trace.seconds, "s"),
        Figure("memory", trace.memory / MB, "MB", 200),
        Figure("error of approx_distinct", 100 * errors[0], "%", 2),
        Figure("error of approx_quantiles", 100 * errors[1], "%", 1),
    ]
    return Result(f"approx_distinct and approx_quantiles of {values:,} values of one key", figures=figures)


def own_reducer(bench: Bench) -> Result:
    each = bench.data.scaled(10_000)
    with bench.scratch() as folder:
        script = folder / "own.py"
        script.write_text(OWN.format(each=each, inputs=INPUTS))
        entrants = {
            "Pool": [sys.executable, str(script), str(bench.workers), ANSWER],
            "mrtree": bench.mrtree(script, *map(str, range(INPUTS))),
        }
        title = f"a Reducer of the user's, on {INPUTS * each:,} values of 1,000 keys"
        return run(bench, Race(title, entrants, figures=lambda traces: []))


WORKLOADS = {"sketches": sketches, "own-reducer": own_reducer}
