"""`show` and `why`, and the last line of a run."""

import pytest
from support.calls import NOTE_CALL, take_calls
from support.cli import wait_for

JOB = """
import os, time
from mrtree import Job, reducers

def mapper(file):
    note_call(file.path)
    print("reading", file.path)
    while file.text == "gate" and os.path.exists("gate"):
        time.sleep(0.01)
    yield ("n", 2024), 1 if file.text == "gate" else int(file.text)

job = Job(mapper, reducers.sum)
"""
RUN = "run", "job.py", "in", "--name", "job", "--leaf-size", 3, "--fan-in", 3


def prepare(mr, job=JOB, **odd):
    mr.write("job.py", NOTE_CALL + job)
    for letter in "abcdefghijkl":
        mr.write(f"in/{letter}", odd.get(letter, "1"))


def rows(text):
    """The name and the value in each line of a tree."""
    return [tuple(line.lstrip("│├└─ ").split()[:2]) for line in text.split("\n\n")[1].splitlines()]


def test_show_reads_a_finished_subtree_during_a_run(mr):
    prepare(mr, a="40", l="gate")
    mr.write("gate")
    mr.start(*RUN, "-j", 2)
    wait_for(lambda: " /0/0 done" in mr("show", "job", "/0/0", code=None).stdout)
    leaf = mr("show", "job", "/0/0").stdout
    assert "in/a … " in leaf and "('n', 2024)  4" in leaf and "  reading in/a\n" in leaf
    root = mr("show", "job", "/").stdout
    assert "Children\n  /0  " in root and "No partial yet" in root
    assert "has no shard /7" in mr("show", "job", "/7", code=2).stderr
    assert "no result yet" in mr("why", "job", "n,2024", code=1).stderr


def test_show_has_the_traceback(mr):
    prepare(mr, e="oops")
    said = mr(*RUN, code=3).stderr
    command = said.split("Tracebacks: mrtree ")[1].splitlines()[0].split()
    shown = mr(*command).stdout
    assert "in/e" in shown and "in mapper" in shown and "ValueError" in shown and "mrtree/" not in shown


@pytest.mark.parametrize("key", ["n,2024", "n, 2024", '["n",2024]'])
def test_why_leads_to_the_largest_input(mr, key):
    prepare(mr, h="900", i="-30")
    mr(*RUN, "--engine", "inline")
    said = mr("why", "job", key).stdout
    assert said.startswith("('n', 2024) = 880\n")
    assert next(row for row in rows(said) if row[0].startswith("in/")) == ("in/h", "900")
    inputs = [row for row in rows(mr("why", "job", key, "--all").stdout) if row[0].startswith("in/")]
    assert len(inputs) == 12 and sum(int(value) for _, value in inputs) == 880


def test_why_says_when_it_maps_again_and_when_it_cannot(mr):
    mr.write(
        "job.py",
        "from mrtree import *\njob = Job(lambda line: [(line, 1)], lambda k, v: len(v), each='line')",
    )
    mr.write("in/a", "x\ny\nx\n"), mr.write("in/b", "x\n")
    mr(*RUN)
    said = mr("why", "job", "x").stdout
    assert said.startswith("x = 3\n") and "lines 1, 3" in said and "were mapped again" in said
    mr.write("in/b", "changed\n")
    assert "changed after the run" in mr("why", "job", "x").stdout
    mr.write("job.py", "from mrtree import *\njob = Job(print)")
    assert "not mapped again: the job file" in mr("why", "job", "x").stdout
    assert "has no key 'xx'. Did you mean 'x'?" in mr("why", "job", "xx", code=1).stderr


def test_why_goes_through_a_chain_and_runs_no_command(mr):
    prepare(mr, JOB + "job = job.then(Job(lambda key, n: [('twice', 2 * n)], reducers.sum))")
    mr(*RUN)
    assert "key ('n', 2024)  24" in mr("why", "job", "twice").stdout
    mr("run", "--map", "echo >> calls; cat", "--reduce", "count", "in", "--name", "shell")
    take_calls(mr)
    assert "a command may have effects" in mr("why", "shell", "1").stdout and not take_calls(mr)


@pytest.mark.parametrize(
    ("job", "told"),
    [
        ("Job(lambda value: time.sleep(3 * (value == '3')), each='value')", "Held up by 3,"),
        (
            "Job(lambda it: [(max(it, '1'), 1)], lambda k, v: time.sleep(3 * (len(v) - 1)), each='value')",
            "Held up by key '1',",
        ),
    ],
)
def test_the_summary_names_a_straggler_or_a_hot_key(mr, job, told):
    mr.write("job.py", f"import time\nfrom mrtree import Job\njob = {job}")
    assert told in mr("run", "job.py", *"0123456789", "-j", 2).stderr


def test_show_and_why_on_a_job_that_emits_records(mr):
    job = "Job(lambda line: {'id': int(line), 'odd': int(line) % 2 == 1}, each='line', emits='records')"
    prepare(mr, f"from mrtree import Job\njob = {job}", c="4\n7\n", k="7\n")
    mr(*RUN, "--engine", "inline")
    shown = mr("show", "job", "/").stdout
    assert "13 records" in shown and "{'id': 1, 'odd': True}" in shown and "None" not in shown
    said = mr("why", "job", "id=7").stdout
    assert said.startswith("id=7: 2 records\n  {'id': 7, 'odd': True}\n") and "line 2" in said
    assert [row for row in rows(said) if row[0].startswith("in/")] == [("in/c", "1"), ("in/k", "1")]
    assert mr("why", "job", "odd=false").stdout.startswith("odd=false: 1 record\n")
    assert "FIELD=VALUE" in mr("why", "job", "7", code=1).stderr
