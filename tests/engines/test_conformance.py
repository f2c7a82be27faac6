"""What every engine must do. Each answer is compared with the inline engine's bytes, or with a known one."""

import json
import os
from itertools import accumulate

import psutil
import pytest
from support import faults
from support.calls import NOTE_CALL, take_calls
from support.cli import SAMPLES, wait_for
from support.fake_model import FakeModel, marks
from support.processes import is_alive

pytestmark = pytest.mark.xdist_group("cluster")

FLOATS = """
from helper import weigh
from mrtree import Job, reducers

def words(file):
    return [(word[:2], weigh(word)) for word in set(file.text.split())]

job = Job(words, combiner=lambda key, values: sum(values)).then(
    Job(lambda key, value: [(key[0], value)], lambda key, values: values)
)
"""


def test_the_bytes_are_those_of_one_process(mr, engine):
    mr.write("job.py", FLOATS)
    mr.write("helper.py", "def weigh(word): return 1 / len(word)")
    run = "run", "job.py", SAMPLES / "docs", "--leaf-size", 3, "--fan-in", 3
    assert mr(*run, *engine).stdout == mr(*run, "--engine", "inline", "--fresh").stdout != ""


def test_every_fault_costs_only_its_input_and_is_all_that_resume_runs(mr, engine):
    faults.plant(mr, faults.FAULTS)
    done = mr("run", "job.py", "in", "--name", "job", *faults.LIMITS, *engine, "--allow-incomplete", code=3)
    rows = [tuple(json.loads(line).values()) for line in done.stdout.splitlines()]
    assert rows == faults.answer(mr, without=faults.FAULTS)
    failures, calls = mr.status("job")["failures"], take_calls(mr)
    assert len(failures) == len(faults.FAULTS)
    for fault in faults.FAULTS:
        fault.check(failures)
        assert calls.count(fault.input) == fault.tries, fault.name
    children = [int(pid) for pid in (mr.folder / "children").read_text().split()]
    wait_for(lambda: not any(is_alive(psutil.Process(pid)) for pid in children if psutil.pid_exists(pid)))
    faults.cure(mr, faults.FAULTS)
    assert mr.pairs("resume", "job") == faults.answer(mr)
    assert sorted(take_calls(mr)) == sorted(fault.input for fault in faults.FAULTS)


WAITING = """
import asyncio, time
from mrtree import Job, reducers

async def wait(value):
    began = time.time()
    await asyncio.sleep(0.05)
    return [("calls", (began, time.time()))]

job = Job(wait, reducers.collect, each="value")
"""


def test_concurrency_and_rate_hold_for_the_whole_job(mr, engine):
    mr.write("job.py", WAITING)
    mr.write("values", "\n".join(map(str, range(60))))
    [(_, calls)] = mr.pairs("run", "job.py", "-m", "values", "--concurrency", 5, *engine)
    steps = sorted(step for began, ended in calls for step in [(began, 1), (ended, -1)])
    assert len(calls) == 60 and 1 < max(accumulate(step for _, step in steps)) <= 5
    [(_, calls)] = mr.pairs(
        "run", "job.py", "-m", "values", "--concurrency", 50, "--rate", "40/s", "--fresh", *engine
    )
    assert max(calls)[0] - min(calls)[0] > 1


SHARING = """
import os, time
import numpy as np
from mrtree import Job, reducers

def table():
    note_call("shared")
    return np.arange(3_000_000)

def setup(table):
    note_call("setup")
    return table

def look(value, table):
    time.sleep(0.05)
    return [((int(table[-int(value)]), table.flags.writeable, os.environ["SEASON"]), 1)]

job = Job(look, reducers.sum, each="value", shared=table, setup=setup, env=["SEASON"])
"""


def test_shared_is_made_once_and_setup_once_for_each_worker(mr, engine):
    mr.write("job.py", NOTE_CALL + SHARING)
    mr.write("values", "\n".join(map(str, range(1, 21))))
    rows = mr.pairs("run", "job.py", "-m", "values", *engine, env={"SEASON": "dry"})
    assert rows == [([3_000_000 - back, False, "dry"], 1) for back in range(20, 0, -1)]
    calls = take_calls(mr)
    assert calls.count("shared") == 1 and calls.count("setup") in (1, 2)


def test_a_shell_job(mr, engine):
    for number in range(9):
        mr.write(f"in/{number}", f"{9 - number}\n")
    commands = "--map", "sed s/^/n/ {}", "--merge", "sort -m {in}", "--fan-in", 2
    assert mr("run", *commands, "in", *engine).stdout.split() == [f"n{number}" for number in range(1, 10)]


def test_a_model_job_calls_the_server_that_the_coordinator_names(mr, engine):
    for number in range(6):
        mr.write(f"in/{number}.txt", f"m{number} and more")
    with FakeModel() as server:
        run = "run", "summarize", "in", "--model", "hosted_vllm/small", *engine
        report = mr(*run, env={"HOSTED_VLLM_API_BASE": server.url}).stdout
    assert marks(report) == set(range(6)) and len(server.paid) == 7


@pytest.mark.slow
def test_prints_are_kept_and_no_worker_outlives_a_killed_coordinator(mr, engine):
    mr.write(
        "job.py",
        """
        import os, subprocess
        from mrtree import Job

        def mapper(file):
            print("reading", file.path)
            if os.path.exists("block"):
                subprocess.run("trap '' TERM HUP; echo $PPID $$ > new; mv new pids; sleep 600", shell=True)

        job = Job(mapper)
        """,
    )
    mr.write("a"), mr.write("block")
    process = mr.start("run", "job.py", "a", "--name", "job", *engine)
    wait_for((mr.folder / "pids").exists)
    family = [psutil.Process(int(pid)) for pid in (mr.folder / "pids").read_text().split()]
    process.kill()
    wait_for(lambda: not any(map(is_alive, family)), seconds=10)
    os.unlink(mr.folder / "block")
    done = mr("resume", "job", "-q")
    assert (done.stdout, done.stderr) == ("", "")
    assert "reading a" in mr("show", "job", "/").stdout
