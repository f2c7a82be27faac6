"""What workers give a mapper, and what they keep from it."""

import os
import sys

import pytest
from support.calls import NOTE_CALL


def values(mr, count):
    mr.write("values", "\n".join(map(str, range(count))))


MEETING = """
import asyncio, os, time
from mrtree import Job, reducers

def arrive(value):
    open(f"here/{value}", "w").close()

def company():
    return len(os.listdir("here"))

def threads(value):
    arrive(value)
    while company() < WIDTH:
        time.sleep(0.01)
    return [("met", 1)]

async def coroutines(value):
    arrive(value)
    while company() < WIDTH:
        await asyncio.sleep(0.01)
    return [("met", 1)]
"""


@pytest.mark.parametrize(
    ("mapper", "width", "options"),
    [
        ("threads", 3, ("-j", 3)),
        ("threads", 64, ("--concurrency", 64, "--leaf-size", 5)),
        ("coroutines", 64, ("--concurrency", 64, "--leaf-size", 5)),
    ],
)
def test_calls_run_side_by_side_within_a_leaf_and_across_leaves(mr, mapper, width, options):
    """No call ends until `width` of them have begun."""
    mr.write("job.py", f"{MEETING}\nWIDTH = {width}\njob = Job({mapper}, reducers.sum, each='value')")
    (mr.folder / "here").mkdir()
    values(mr, count := width * 3 - 1)
    assert mr.pairs("run", "job.py", "-m", "values", "--timeout", 60, *options) == [("met", count)]


def test_max_workers_caps_j(mr):
    job = (
        "Job(lambda value: time.sleep(0.02) or [(os.getpid(), 1)], reducers.sum, each='value', max_workers=1)"
    )
    mr.write("job.py", f"import os, time\nfrom mrtree import Job, reducers\njob = {job}")
    values(mr, 30)
    assert [count for _, count in mr.pairs("run", "job.py", "-m", "values", "-j", 4)] == [30]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere --memory counts mapped files")
def test_a_shared_table_is_in_no_workers_own_memory(mr):
    job = """
        import numpy as np, psutil
        from mrtree import Job, reducers

        def mapper(value, table):
            total, memory = table.sum(), psutil.Process().memory_info()
            return [(int(total), memory.rss - memory.shared)]

        job = Job(mapper, reducers.max, each="value", shared=lambda: np.ones(25_000_000))
    """
    mr.write("job.py", job)
    values(mr, 8)
    [(total, own)] = mr.pairs("run", "job.py", "-m", "values", "-j", 2)
    assert total == 25_000_000 and own < 100 << 20


def test_imports_are_made_as_the_job_file_has_them(mr):
    """Workers begin some imports early. Not one that a local module hides, or that code comes before."""
    mr.write("jobs/colorsys.py", "import os\nos.environ['TZPATH'] = os.environ['PYTHONTZPATH'] = '/mine'")
    job = "job = Job(lambda file: [(colorsys.os.environ['TZPATH'], zoneinfo.TZPATH)])"
    mr.write("jobs/job.py", f"from mrtree import Job\nimport colorsys\nimport zoneinfo\n{job}")
    assert mr.pairs("run", "jobs/job.py", "jobs/job.py") == [("/mine", ["/mine"])]


NOISY = """
import os, sys
from mrtree import Job, reducers
print("importing")

def mapper(file):
    print("\\x1b[31mout"), print("err", file=sys.stderr), os.system("echo child; cat")
    return [("n", 1)]

job = Job(mapper, reducers.sum)
"""


def test_under_cron_the_output_is_clean(mr):
    mr.write("job.py", NOISY)
    mr.env = {"HOME": str(mr.folder), "PATH": "/usr/bin:/bin"}
    closed = {"preexec_fn": lambda: os.close(0)}
    quiet = mr("run", "job.py", "job.py", "-q", **closed)
    assert (quiet.stdout, quiet.stderr) == ('{"key":"n","value":1}\n', "")
    assert "\x1b" not in mr("run", "job.py", "job.py", "--fresh", **closed).stderr
    [store] = mr.folder.rglob("data.mdb")
    assert store.parent.stat().st_mode & 0o777 == 0o700


def test_inline_stops_at_a_breakpoint_and_at_the_first_error(mr):
    job = """
def mapper(value):
    note_call(value)
    breakpoint()
    1 / 0

from mrtree import Job
job = Job(mapper, each="value")
"""
    mr.write("job.py", NOTE_CALL + job)
    values(mr, 5)
    done = mr("run", "job.py", "-m", "values", "--engine", "inline", input="p value * 3\nc\n", code=1)
    assert "'000'" in done.stdout and "ZeroDivisionError" in done.stderr
    assert (mr.folder / "calls").read_text() == "0\n"


def test_a_call_with_more_pairs_than_fit_spills_and_counts_only_if_it_succeeds(mr):
    job = """
        from mrtree import Job, reducers

        def mapper(value):
            for number in range(700_000):
                yield number % 350_000, 1
            assert value == "0"

        job = Job(mapper, reducers.sum, each="value", tolerate=1).then(
            Job(lambda key, count: [(count, key)], reducers.count)
        )
    """
    mr.write("job.py", job)
    values(mr, 2)
    assert mr.pairs("run", "job.py", "-m", "values") == [(2, 350_000)]
