"""Nothing finished is redone, and nothing stale is reused."""

import gzip
import os
import random

import pytest
from support.calls import NOTE_CALL, take_calls
from support.model_jobs import here

JOB = """
import os, time
from mrtree import Job, reducers

def job(scale: int = 1):
    def mapper(file):
        import helper
        note_call(file.path.name)
        time.sleep(0.02)
        assert file.text != "bad"
        yield "sum", int(file.text) * scale * helper.FACTOR

    return Job(mapper, reducers.sum, depends=["table.txt"], env=["SEASON"])
"""
RUN = "run", "job.py", "in", "--name", "job", "--leaf-size", 4, "--fan-in", 4


def first_run(mr, count=4, job=JOB, *options):
    mr.write("job.py", NOTE_CALL + job)
    mr.write("helper.py", "FACTOR = 1")
    mr.write("table.txt", "a")
    for number in range(count):
        mr.write(f"in/{number:02}", "1")
    assert total(mr, *options) == count and len(take_calls(mr)) == count


def total(mr, *options, **how):
    [(_, value)] = mr.pairs(*RUN, *options, **how)
    return value


def rewrite_in_disguise(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_changed_input_costs_one_call(mr):
    first_run(mr, 30)
    assert total(mr) == 30 and take_calls(mr) == []
    mr.write("in/0", "5")
    plan = mr(*RUN, "--dry-run").stdout
    assert "Would map 1 of 31 inputs" in plan and "1 new" in plan and "in/0\n" in plan
    assert total(mr) == 35 and take_calls(mr) == ["0"]
    assert mr.status("job")["inputs"]["reused"] == 30
    (mr.folder / "in/17").unlink()
    assert total(mr) == 34 and take_calls(mr) == []
    rewrite_in_disguise(mr.folder / "in/20", "7")
    assert "1 changed" in mr(*RUN, "--dry-run").stdout
    assert total(mr) == 40 and take_calls(mr) == ["20"]


@pytest.mark.parametrize(
    ("change", "options", "env", "told", "expected"),
    [
        (("job.py", NOTE_CALL + JOB.replace("* scale", "* 3")), (), {}, "the job file changed", 12),
        (("helper.py", "FACTOR = 2"), (), {}, "the module helper changed", 8),
        (("table.txt", "b"), (), {}, "the file table.txt changed", 4),
        (None, (), {"SEASON": "wet"}, "the variable SEASON changed", 4),
        (None, ("--set", "scale=5"), {}, "the parameter scale changed", 20),
        (None, ("--fresh",), {}, "--fresh is given", 4),
    ],
)
def test_whatever_the_result_depends_on_is_noticed(mr, change, options, env, told, expected):
    first_run(mr)
    if change:
        rewrite_in_disguise(mr.folder / change[0], change[1])
    assert told in mr(*RUN, *options, "--dry-run", env=env).stdout and take_calls(mr) == []
    assert total(mr, *options, env=env) == expected and len(take_calls(mr)) == 4


def test_a_folder_that_the_job_depends_on_counts_through_its_links(mr):
    mr.write("elsewhere/table", "a"), mr.write("data/other")
    (mr.folder / "data/link").symlink_to("../elsewhere")
    first_run(mr, 1, JOB, "--depends", "data")
    mr.write("elsewhere/table", "b")
    assert total(mr, "--depends", "data") == len(take_calls(mr)) == 1


def test_map_version_lets_the_reducer_change(mr):
    job = JOB.replace("depends=", "map_version='1', depends=")
    first_run(mr, 6, job)
    mr.write("job.py", NOTE_CALL + job.replace("reducers.sum", "lambda key, values: -sum(values)"))
    assert total(mr) == -6 and take_calls(mr) == []
    mr.write("job.py", NOTE_CALL + job.replace("'1'", "'2'"))
    assert total(mr) == 6 and len(take_calls(mr)) == 6


def test_checksum_looks_at_content_alone(mr):
    first_run(mr, 4, JOB, "--checksum")
    mr.write("in/00", "1"), mr.write("in/01", "2")
    assert total(mr, "--checksum") == 5 and take_calls(mr) == ["01"]


def test_a_trial_or_a_subset_leaves_the_full_job_alone(mr):
    first_run(mr, 10)
    assert total(mr, "--limit", 3) == 3
    assert mr.pairs("result", "job") == [("sum", 10)] and mr.status("job")["inputs"]["total"] == 10
    assert total(mr, "--include", "0[12]") == 2
    assert total(mr) == 10 and take_calls(mr) == []


def test_resume_after_an_edit_offers_to_keep_what_is_done(mr):
    first_run(mr)
    mr.write("in/01", "bad")
    mr(*RUN, code=3)
    mr.write(
        "job.py", NOTE_CALL + JOB.replace('assert file.text != "bad"', "").replace("int(file.text)", "10")
    )
    assert "resume job --keep-done" in mr("resume", "job", code=1).stderr
    take_calls(mr)
    assert mr.pairs("resume", "job", "--keep-done") == [("sum", 13)] and take_calls(mr) == ["01"]
    assert total(mr) == 40 and sorted(take_calls(mr)) == ["00", "02", "03"]


def test_a_growing_glob_and_a_dated_output_find_the_same_job(mr):
    first_run(mr)
    mr("run", "job.py", "in/00", "in/01", "-o", "monday.csv")
    take_calls(mr)
    mr("run", "job.py", "in/00", "in/01", "in/02", "-o", "tuesday.csv")
    assert take_calls(mr) == ["02"] and len(mr.status()) == 2


LINES = """
from mrtree import Job, reducers
job = Job(lambda line: note_call(line) or [("sum", int(line))], reducers.sum, each="line")
"""


def test_an_appended_log_maps_only_its_tail(mr):
    mr.write("job.py", NOTE_CALL + LINES)
    log = mr.write("in/log", "".join(f"{number}\n" for number in range(3000)))
    total(mr, "--split-size", "1K")
    take_calls(mr)
    with log.open("a") as file:
        file.write("3000\n")
    assert total(mr, "--split-size", "1K") == sum(range(3001))
    assert min(map(int, take_calls(mr))) > 2790


def test_piped_data_is_known_by_its_content(mr):
    mr.write("job.py", NOTE_CALL + LINES)
    for data, expected, calls in ("1\n2\n", 3, 2), ("1\n2\n", 3, 0), ("1\n3\n", 4, 2):
        packed = gzip.compress(data.encode(), mtime=0).decode(errors="surrogateescape")
        assert mr.pairs("run", "job.py", "-", input=packed) == [("sum", expected)]
        assert len(take_calls(mr)) <= calls


def test_a_small_change_upstream_redoes_little_downstream(mr):
    job = """
from mrtree import Job, reducers
counts = Job(lambda file: [(word, 1) for word in file.text.split()], reducers.sum)
job = counts.then(Job(lambda word, n: note_call(word) or [("sum", n)], reducers.sum))
"""
    mr.write("job.py", NOTE_CALL + job)
    mr.write("in/a", " ".join(map(str, range(60_000))))
    assert total(mr) == len(take_calls(mr)) == 60_000
    mr.write("in/b", "5000 new")
    assert total(mr) == 60_002 and len(take_calls(mr)) < 20_000


@pytest.mark.slow
def test_a_store_stays_small_over_a_hundred_reruns(mr, monkeypatch):
    monkeypatch.chdir(mr.folder)
    chance = random.Random(0)

    def run(state):
        assert here("run", "wordcount", "in", "--engine=inline", "--name=job", "--state-dir", state).code == 0
        return (mr.folder / state / "job/data.mdb").stat().st_size

    def change(number):
        mr.write(f"in/{number:03}", " ".join(f"{chance.getrandbits(200):x}" for _ in range(20)))

    for number in range(200):
        change(number)
    for _ in range(100):
        change(chance.randrange(200))
        size = run("old")
    assert size <= 3 * run("fresh")
    before = mr("result", "job", "--state-dir", "old").stdout
    mr("gc", "--state-dir", "old", "--older-than", "1d")
    assert (mr.folder / "old/job/data.mdb").stat().st_size < size
    assert mr("result", "job", "--state-dir", "old").stdout == before
    mr("gc", "--state-dir", "old", "--older-than", "0.001s")
    assert mr.status("--state-dir=old") == []
