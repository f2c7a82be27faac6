"""Jobs that release 0.1 left unfinished go on without repeating a slow call.

scripts/upgrade_fixture.py made them.
"""

import json
import os
import tarfile
from contextlib import closing

import pytest
from support.calls import take_calls
from support.cli import ROOT, wait_for

from mrtree.store.database import Database


@pytest.fixture
def runs(mr):
    """The command lines of the old jobs, whose stores now speak of the test's folder."""
    with tarfile.open(ROOT / "tests/fixtures/upgrade-1.tar.xz") as archive:
        archive.extractall(mr.folder, filter="data")
    about = json.loads((mr.folder / "about.json").read_text())
    for path, mtime in about["mtimes"].items():
        os.utime(mr.folder / path, ns=(mtime, mtime))
    for name in about["runs"]:
        with closing(Database(str(mr.state / name))) as database:
            database.put(b"#job", database.get(b"#job").replace(about["folder"].encode(), bytes(mr.folder)))
            database.commit()
    mr.write("cured")
    mr.env["WORD"] = "old"
    return {name: ["run", *words, "--name", name] for name, words in about["runs"].items()}


@pytest.mark.parametrize("how", ["resume", "run"])
@pytest.mark.parametrize(("name", "first"), [("values", 0), ("files", 0), ("lines", 10), ("chunks", 10)])
def test_a_killed_job_makes_only_the_calls_that_it_had_not_finished(mr, runs, name, first, how):
    assert mr.status(name)["state"] == "interrupted"
    answer = [("sum", sum(range(first, 60)))]
    assert mr.pairs(*(["resume", name] if how == "resume" else runs[name])) == answer
    assert sorted(map(int, take_calls(mr))) == list(range(50, 60))
    assert mr.pairs(*runs[name], "--fan-in=3", "--leaf-size=7") == answer and take_calls(mr) == []


def test_old_results_are_not_used_for_other_code(mr, runs):
    job = mr.folder / "job.py"
    job.write_text(job.read_text().replace('"sum"', '"total"'))
    assert "the job file changed" in mr("resume", "values", code=1).stderr
    assert mr.pairs("resume", "values", "--keep-done") == [
        ("sum", sum(range(50))),
        ("total", sum(range(50, 60))),
    ]
    assert mr.pairs(*runs["values"]) == [("total", sum(range(60)))]


def test_old_results_are_not_used_for_another_job_of_the_same_file(mr, runs):
    with closing(Database(str(mr.state / "values"))) as database:
        database.put(b"#job", database.get(b"#job").replace(b"job.py:values", b"job.py:other"))
        database.commit()
    assert mr.pairs(*runs["values"]) == [("sum", sum(range(60)))]
    assert len(take_calls(mr)) == 60


def test_old_results_outlast_a_second_interruption_under_keep_done(mr, runs):
    job = mr.folder / "job.py"
    stop = "    while not os.path.exists('go'):\n        time.sleep(0.01)\n    time.sleep(0.02)"
    job.write_text(job.read_text().replace("    time.sleep(0.02)", stop))
    process = mr.start("resume", "lines", "--keep-done", "-j1")
    wait_for(lambda: take_calls(mr))
    process.kill(), process.wait(), mr.write("go")
    assert mr.pairs("resume", "lines") == [("sum", sum(range(10, 60)))]
    assert sorted(map(int, take_calls(mr))) == list(range(50, 60))


def test_files_of_map_output_are_kept_and_variables_count_from_now_on(mr, runs):
    mr("resume", "shell")
    assert take_calls(mr) == ["3"]
    mr(*runs["shell"])
    assert take_calls(mr) == []
    mr(*runs["shell"], env={"WORD": "new"})
    assert len(take_calls(mr)) == 5 and (mr.folder / "out/1.txt").read_text() == "new 1\n"
