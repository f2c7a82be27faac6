import pytest
from support.model_jobs import here

HEAD = """
import itertools, random, statistics
from collections import Counter
import numpy as np
from mrtree import Job, reducers

def number(file):
    yield "n", int(file.text)

def refilled(file, buffer=[]):
    buffer[:] = [file.text]
    yield "n", buffer

def growing(file):
    seen = []
    for letter in "ab":
        seen.append(letter)
        yield letter, seen

def extend(key, values):
    for value in values[1:]:
        values[0].extend(value)
    return values[0]

def shared(file):
    names = [file.text]
    return [("a", names), ("b", names)]
"""


@pytest.fixture
def check(mr, monkeypatch):
    monkeypatch.chdir(mr.folder)
    for at, number in enumerate([3, 50, 7, 1000, 12, 90, 4, 31]):
        mr.write(f"in/{at}", str(number))

    def run(job):
        mr.write("job.py", f"{HEAD}\njob = {job}")
        return here("check", "job.py", "in")

    return run


@pytest.mark.parametrize(
    ("job", "told"),
    [
        ("Job(number, combiner=lambda k, v: sum(v) / len(v))", "reducers.mean"),
        ("Job(number, combiner=lambda k, v: statistics.median(v))", "reducers.median"),
        ("Job(number, combiner=lambda k, v: len(v))", "reducers.count"),
        ("Job(number, combiner=lambda k, v: {'n': sum(v)})", "of the kind that it takes"),
        ("Job(number, reducers.Reducer(int, lambda a, b: a - b, int))", "combine(combine(a, b), c)"),
        ("Job(lambda f: [(f.text, int(f.text))], combiner=lambda k, v: len(v))", "not associative"),
        ("Job(lambda file: [('n', random.random())], reducers.sum)", "not deterministic"),
        ("Job(lambda file, ids=itertools.count(): [(next(ids), 1)])", "not deterministic"),
        ("Job(refilled, reducers.collect)", "changes it in place"),
        ("Job(growing, reducers.collect)", "was given ['a']"),
        ("Job(shared, combiner=extend)", "One object is the value of several pairs"),
        ("Job(lambda file: 1 / 0)", "ZeroDivisionError"),
        ("Job(number).then(Job(lambda k, v: [(k, v)], combiner=lambda k, v: len(v)))", "reducers.count"),
    ],
)
def test_an_unsafe_job_is_caught_with_its_fix(check, job, told):
    done = check(job)
    assert done.code == 1 and told in done.out and "Fix: " in done.out


def test_the_counterexample_is_the_smallest(check):
    said = check("Job(number, combiner=lambda k, v: sum(v) / len(v))").out
    assert "flat     [90, 4, 31] gives 41.6" in said and "a tree   [[90], [4, 31]] gives 53.75" in said


@pytest.mark.parametrize(
    "job",
    [
        "Job(number, reducers.median)",
        "Job(number, lambda k, v: sum(v) / len(v))",
        "Job(lambda f: [('n', 1 / int(f.text)), ('n', -1 / int(f.text))], combiner=lambda k, v: sum(v))",
        "Job(lambda f: [('n', np.ones(3) / int(f.text))], combiner=lambda k, v: sum(v))",
        "Job(lambda f: [('n', Counter(f.text))], combiner=lambda k, v: sum(v, Counter()))",
        "Job(lambda f: [('n', [f.text])], combiner=extend)",
        "Job(lambda f: [('n', [f.text])], lambda k, v: sorted(v[0]), lambda k, v: sum(v[::-1], []))",
    ],
)
def test_a_safe_job_passes(check, job):
    done = check(job)
    assert done.code == 0 and "✗" not in done.out, done.out
