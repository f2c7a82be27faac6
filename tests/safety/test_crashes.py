import os
import random
import resource
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from support.calls import NOTE_CALL, take_calls
from support.cli import wait_for
from support.processes import descendants, is_alive
from support.stores import check_store

from mrtree.store import addresses
from mrtree.store.database import Database

# Its sums change with any regrouping, and its second key shows the order of its values.
JOB = """
import os, time
from mrtree import Job

def mapper(value):
    note_call(value)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    while value == "30" and os.path.exists("gate"):
        time.sleep(0.01)
    return [("sum", 10 ** (int(value) % 9) / 7), ("order", [value]), (int(value), "x" * 2000)]

job = Job(mapper, combiner=lambda key, it: sum(it[1:], it[0]) if len(it) > 1 else it[0], each="value")
"""
RUN = "run", "job.py", "-m", "values", "--name", "job", "--leaf-size", 4, "--fan-in", 2

# Forks, so that mrtree is imported once. Each child commits after every message.
KILL_AT_EVERY_COMMIT = """
import itertools, os, signal, sys
from mrtree.runs import coordinator
from mrtree.cli.app import app
from mrtree.runs import commands
from mrtree.store.database import Database

coordinator._TICK, commit = 0, Database.commit

def run(state, fatal=None):
    def deadly(database):
        commit(database)
        if database.commits == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    Database.commit = deadly
    app([*sys.argv[1:], "--engine", "inline", "-q", "--state-dir", state, "-o", f"{state}.jsonl"])

for number in itertools.count(1):
    if run(f"killed/{number}", fatal=number) != signal.SIGKILL:
        break
    os.system(f"cp -r killed/{number} finished/")
    assert run(f"finished/{number}") == 0
"""


def prepare(mr, count):
    mr.write("job.py", NOTE_CALL + JOB)
    mr.write("values", "\n".join(map(str, range(count))))
    calm = mr(*RUN, "--state-dir", "calm", "--engine", "inline").stdout
    take_calls(mr)
    return calm


def calls_made(mr):
    return len((mr.folder / "calls").read_text().split()) if (mr.folder / "calls").exists() else 0


def stored_calls(mr):
    with closing(Database(str(mr.state / "job"), readonly=True)) as database:
        return len(database.keys(addresses.CALL))


def test_a_kill_at_any_commit_changes_no_byte(mr):
    calm = prepare(mr, 9)
    (mr.folder / "killed").mkdir(), (mr.folder / "finished").mkdir()
    subprocess.run([sys.executable, "-c", KILL_AT_EVERY_COMMIT, *map(str, RUN)], cwd=mr.folder, check=True)
    outputs = list((mr.folder / "finished").glob("*.jsonl"))
    assert len(outputs) > 15 and {path.read_text() for path in outputs} == {calm}
    for store in (mr.folder / "killed").glob("*/job"):
        check_store(store)


@pytest.mark.slow
def test_kills_at_random_times_under_changing_workers_change_no_byte(mr):
    calm, chance, command = prepare(mr, 400), random.Random(1), RUN
    for _ in range(5):
        goal = calls_made(mr) + chance.randrange(5, 50)
        process = mr.start(*command, "-j", chance.randint(1, 4), env={"PAUSE": "0.02"})
        wait_for(lambda: calls_made(mr) >= goal)  # noqa: B023
        process.kill()
        process.wait()
        check_store(mr.state / "job")
        command = "resume", "job"
    assert mr("resume", "job", "-o", "-", cwd="/").stdout == calm


def test_a_kill_loses_only_the_call_in_flight_of_what_status_had_seen(mr):
    calm = prepare(mr, 40)
    mr.write("gate")
    process = mr.start(*RUN, "-j", 2, env={"PAUSE": "0.02"})
    wait_for(lambda: calls_made(mr) > 30 and mr.status("job")["inputs"]["done"] >= 35)
    assert mr.status("job")["state"] == "running"
    said = mr(*RUN, code=75).stderr
    assert f"pid {process.pid}" in said and "job is already running" in said
    mr("rm", "job", code=75)
    family = descendants(process.pid)
    process.kill()
    wait_for(lambda: not any(map(is_alive, family)), seconds=10)
    assert mr.status("job")["state"] == "interrupted"
    (mr.folder / "gate").unlink()
    take_calls(mr)
    assert mr("resume", "job").stdout == calm
    assert "30" in (again := take_calls(mr)) and len(again) <= 5


def test_calls_that_ended_behind_a_slow_one_survive_a_kill(mr):
    job = """
import os, time
from mrtree import Job, reducers

def mapper(line):
    note_call(line)
    while (line == "0" or int(line) > 20) and os.path.exists("gate"):
        time.sleep(0.01)
    if not os.path.exists("gate"):
        assert line == "0" or int(line) > 20

job = Job(mapper, each="line", concurrency=4)
"""
    mr.write("job.py", NOTE_CALL + job)
    mr.write("lines", "\n".join(map(str, range(5000)))), mr.write("gate")
    process = mr.start("run", "job.py", "lines", "--name", "job", "-j", 1)
    wait_for(lambda: calls_made(mr) == 24)
    wait_for(lambda: stored_calls(mr) == 20)
    process.kill()
    process.wait()
    (mr.folder / "gate").unlink()
    mr("resume", "job")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_exits(mr, number, code):
    calm = prepare(mr, 40)
    mr.write("gate")
    process = mr.start(*RUN, "-j", 1, env={"PAUSE": "0.01"}, start_new_session=True)
    wait_for(lambda: calls_made(mr) == 31)
    os.killpg(process.pid, number)
    out, said = process.communicate()
    assert (process.returncode, out) == (code, "") and said.endswith("Go on: mrtree resume job\n")
    status = mr.status("job")
    assert (status["state"], status["failures"]) == ("interrupted", [])
    (mr.folder / "gate").unlink()
    assert mr("resume", "job").stdout == calm and len(take_calls(mr)) <= 31 + 15


def test_a_full_disk_blames_no_input_and_keeps_the_old_output(mr):
    calm = prepare(mr, 400)
    output = mr.write("out.jsonl", "old")

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    said = mr(*RUN, "-o", output, "-q", preexec_fn=limited, code=1).stderr
    assert "full" in said and "mrtree resume job" in said and output.read_text() == "old"
    assert "are saved" not in said  # the count would take in what the last commit lost
    assert mr.status("job")["failures"] == []
    check_store(mr.state / "job")
    mr("resume", "job")
    assert output.read_text() == calm


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "cut to its header": lambda data: data[:1000],
    "emptied": lambda data: b"",
    "half zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "garbage": lambda data: random.Random(0).randbytes(len(data)),
    "a letter changed": lambda data: data.replace(b"x" * 2000, b"y" + b"x" * 1999),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_gives_a_message_and_a_way_on(mr, damage):
    calm = prepare(mr, 60)
    data, where = mr.folder / "calm/job/data.mdb", ("--state-dir", "calm")
    data.write_bytes(DAMAGE[damage](data.read_bytes()))
    for command in ("result", "job"), (*RUN, "--engine", "inline"):
        done = mr(*command, *where, code=1)
        assert "is damaged" in done.stderr and "--fresh" in done.stderr and not done.stdout
    assert mr(*RUN, *where, "--engine", "inline", "--fresh").stdout == calm


def test_a_store_from_a_newer_version_is_left_alone(mr):
    prepare(mr, 2)
    with closing(Database(str(mr.folder / "calm/job"))) as database:
        database.put(b"#format", b"99")
        database.commit()
    assert "from a newer mrtree" in mr(*RUN, "--state-dir", "calm", "--fresh", code=1).stderr
    assert [job["state"] for job in mr.status("--state-dir=calm")] == ["unreadable"]
    mr("rm", "job", "--state-dir", "calm")
    assert not list((mr.folder / "calm").iterdir())
