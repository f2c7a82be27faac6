"""What workers give a mapper, and what they keep from it."""

import gzip
import os
import sys
import textwrap
import time

import psutil
import pytest
from support.calls import NOTE_CALL
from support.cli import wait_for
from support.processes import descendants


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


ORDINARY = """
import atexit, gzip, multiprocessing, os, sqlite3, subprocess, sys
import mrtree
from mrtree import Job, reducers

archive = gzip.open(f"{os.getpid()}.gz", "wt")

def square(n):
    return n * n

def fork(end):
    if not (child := os.fork()):
        return end()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def spawn():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(square, [3])

DEEDS = {
    "chdir": lambda: os.chdir("/"),
    "close-fd": lambda: os.close(1),
    "close-stdout": lambda: sys.stdout.close(),
    "fork-exit": lambda: fork(lambda: sys.exit(4)),
    "fork-raise": lambda: fork(lambda: 1 / 0),
    "fork-return": lambda: fork(lambda: "child"),
    "pool-of-mrtree": lambda: mrtree.map(square, [2], workers=1)[0],
    "pool-spawned": spawn,
}

def setup():
    atexit.register(lambda: archive.write("bye"))
    return open("log", "a"), sqlite3.connect(":memory:")

def mapper(file, made):
    log, database = made
    print(name := file.text), database.execute("select 1"), archive.write("."), log.write(".")
    return {name: DEEDS.get(name, str)()}

job = Job(mapper, setup=setup)
"""


def test_a_mapper_may_do_what_python_code_does(mr):
    results = {"chdir": None, "close-fd": None, "close-stdout": None, "fork-exit": 4, "fork-raise": 1}
    results |= {"fork-return": 0, "pool-of-mrtree": 4, "pool-spawned": 9}
    rows = [row for name, value in results.items() for row in [(name, value), *[("other", "")] * 9]]
    for number, (name, _) in enumerate(rows):
        mr.write(f"in/{number:03}", name)
    mr.write("job.py", ORDINARY)
    assert mr.pairs("run", "job.py", "in", "-j", 1) == rows
    assert (mr.folder / "log").read_text() == "." * len(rows)
    written = [gzip.decompress(path.read_bytes()) for path in mr.folder.glob("*.gz")]
    assert b"." * len(rows) + b"bye" in written


def test_a_concurrent_call_that_changes_folder_moves_no_other(mr):
    job = """
        import os, time
        from mrtree import Job

        def mapper(value):
            if value == "0":
                os.chdir("/")
                open(f"{os.path.dirname(__file__)}/moved", "w").close()
            while value != "0" and not os.path.exists("moved"):
                time.sleep(0.01)
            return {value: os.getcwd()}

        job = Job(mapper, each="value", concurrency=3)
    """
    mr.write("job.py", job)
    values(mr, 6)
    (mr.folder / "moved").touch()
    done = mr("run", "job.py", "-m", "values", "-j", 1, "--allow-incomplete", code=None)
    assert done.stdout.count(str(mr.folder)) == 5
    assert (
        '"/"' in done.stdout or "os.chdir would change" in done.stderr
    )  # where threads cannot have their own


@pytest.mark.parametrize(("deaths", "code"), [(2, 0), (3, 1)])
def test_a_worker_that_dies_in_setup_is_replaced_twice(mr, deaths, code):
    job = f"""
        import os
        from mrtree import Job

        def setup():
            note_call("setup")
            if len(open("calls").readlines()) <= {deaths}:
                os.kill(os.getpid(), 9)

        job = Job(lambda value, _: {{value: 1}}, each="value", setup=setup)
    """
    mr.write("job.py", NOTE_CALL + textwrap.dedent(job))
    done = mr("run", "job.py", "a", "-j", 1, code=code)
    assert "in setup or shared: killed by SIGKILL" in done.stderr if code else '"a"' in done.stdout


WAITS_FOR_GO = """
import os, time
from mrtree import Job

def mapper(value):
    open("reached", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    time.sleep(0.1)
    return {value: 1}

job = Job(mapper, each="value")
"""


@pytest.mark.parametrize("options", [(), ("--concurrency", 2)])
def test_time_in_which_the_job_is_stopped_is_no_timeout(mr, options):
    mr.write("job.py", WAITS_FOR_GO)
    process = mr.start("run", "job.py", "a", "--timeout", 2, *options)
    wait_for((mr.folder / "reached").exists)
    family = [psutil.Process(process.pid), *descendants(process.pid)]
    for member in family:
        member.suspend()
    time.sleep(4)
    mr.write("go")
    for member in reversed(family):
        member.resume()
    assert '"a"' in process.communicate()[0]


def test_the_death_of_the_fork_server_is_blamed_on_no_input(mr):
    mr.write("job.py", WAITS_FOR_GO)
    process = mr.start("run", "job.py", "a", "-j", 1)
    for _ in range(4):
        wait_for((mr.folder / "reached").exists)
        (mr.folder / "reached").unlink()
        [server] = psutil.Process(process.pid).children()
        server.kill()
    mr.write("go")
    assert '"a"' in process.communicate()[0]


@pytest.mark.skipif(sys.platform != "linux", reason="--memory needs Linux")
def test_memory_counts_the_pages_of_forked_children_once(mr):
    job = """
        import multiprocessing, time
        from mrtree import Job

        def mapper(value):
            table = b"x" * 60_000_000
            with multiprocessing.get_context("fork").Pool(5) as pool:
                pool.map(time.sleep, [1] * 5)
            return {value: len(table)}

        job = Job(mapper, each="value")
    """
    mr.write("job.py", job)
    assert mr.pairs("run", "job.py", "a", "--memory", "250M") == [("a", 60_000_000)]


@pytest.mark.parametrize("how", ["-j1", "--concurrency=2", "--engine=inline"])
def test_a_call_that_changes_folder_can_still_read_its_file(mr, how):
    mr.write("in/a", "1"), mr.write("elsewhere/in/a", "2")
    job = "job = Job(lambda file: os.chdir('elsewhere') or [(file.text, file.open().read())])"
    mr.write("job.py", f"import os\nfrom mrtree import Job\n{job}")
    assert mr.pairs("run", "job.py", "in", how) == [("1", "1")]
