"""`--watch`: a run after each change, on the same workers, until a signal."""

import json
import os
import signal

import pytest
from support.calls import NOTE_CALL, take_calls
from support.cli import wait_for

JOB = (
    NOTE_CALL
    + """
import os, time
import helper
from mrtree import Job, reducers

def mapper(file):
    note_call(f"{file.name} {os.getpid()}")
    time.sleep(0.01)
    yield helper.KEY, int(file.text)

job = Job(mapper, reducers.sum)
"""
)


class Watching:
    """A watching job, and the events that it prints."""

    def __init__(self, mr, *arguments, **options):
        self.process = mr.start("run", *arguments, "--watch", "--progress", "json", **options)

    def next_run(self):
        """Wait until the job is watching again, and return the error of the run before that, if any."""
        error = None
        for event in map(json.loads, self.process.stderr):
            error = event["message"] if event["event"] == "error" else error
            if "Watching" in str(event):
                return error
        raise AssertionError(f"it ended with: {error}")


def replace(mr, name, text):
    """Change a file in one step, so that one change causes one run."""
    (mr.folder / name).parent.mkdir(exist_ok=True, parents=True)
    os.replace(mr.write(".new", text), mr.folder / name)


def test_inputs_and_code_are_watched_through_failures_until_a_signal(mr):
    mr.write("job.py", JOB), mr.write("helper.py", "KEY = 'a'"), mr.write("in/1", "1")
    job, pids = Watching(mr, "job.py", "in", "-o", "in/out.json", "-j", 1, "--fresh"), set()

    def after(name=None, text=None):
        if name:
            (mr.folder / name).unlink() if text is None else replace(mr, name, text)
        error, calls = job.next_run(), [call.split() for call in take_calls(mr)]
        pids.update(pid for _, pid in calls)
        return error or json.loads((mr.folder / "in/out.json").read_text()), [name for name, _ in calls]

    assert after() == ({"a": 1}, ["in/1"])
    assert after("in/new/2", "2") == ({"a": 3}, ["in/new/2"])
    assert "ValueError" in after("in/3", "x")[0]
    assert json.loads((mr.folder / "in/out.json").read_text()) == {"a": 3}
    assert after("in/3") == ({"a": 3}, [])
    assert "SyntaxError" in after("helper.py", "KEY = ")[0]
    assert after("helper.py", "KEY = 'b'") == ({"b": 3}, ["in/1", "in/new/2"])
    assert after("job.py", JOB.replace("reducers.sum", "reducers.max"))[0] == {"b": 2}
    assert len(pids) == 1
    job.process.send_signal(signal.SIGTERM)
    assert job.process.wait() == 143
    assert '"started"' not in job.process.stderr.read()  # its own output caused no run


def test_a_module_that_is_removed_is_watched_until_it_comes_back(mr):
    mr.write(
        "job.py", JOB.replace("import helper\n", "").replace("    yield", "    import helper\n    yield")
    )
    mr.write("helper.py", "KEY = 'a'"), mr.write("in/1", "1")
    job = Watching(mr, "job.py", "in", "-o", "out.json", "-j", 1)
    assert not job.next_run()
    (mr.folder / "helper.py").unlink()
    assert "helper" in job.next_run()
    replace(mr, "helper.py", "KEY = 'b'")
    assert not job.next_run() and json.loads((mr.folder / "out.json").read_text()) == {"b": 1}


def test_a_shell_job_watches_its_script_its_manifest_and_the_target_of_a_link(mr):
    mr.write("show.sh", "cat $1"), mr.write("list", "in/a\n"), mr.write("in/a", "1"), mr.write("far/b", "2")
    (mr.folder / "in/b").symlink_to("../far/b")
    job = Watching(mr, "--map", "sh show.sh {}", "-m", "list", "-o", "out")
    changes = ("in/a", "3", "3"), ("list", "in/a\nin/b\n", "32"), ("far/b", "4", "34")
    assert job.next_run() is None
    for name, text, output in *changes, ("show.sh", "cat $1 $1", "3344"):
        replace(mr, name, text)
        assert job.next_run() is None and (mr.folder / "out").read_text() == output


def test_an_empty_folder_is_waited_on_and_stdout_gets_each_result(mr):
    (mr.folder / "in").mkdir()
    job = Watching(mr, "wordcount", "in/*.txt")
    assert "nothing matches" in job.next_run()
    replace(mr, "in/a.txt", "x")
    assert json.loads(job.process.stdout.readline()) == {"key": "x", "value": 1}
    job.next_run()
    job.process.send_signal(signal.SIGINT)
    assert wait_for(job.process.poll) == 130


@pytest.mark.parametrize(
    ("arguments", "told"), [("-", "only once"), (". --dry-run", "--dry-run"), (". --model x", "--model")]
)
def test_what_no_change_could_mend_is_refused(mr, arguments, told):
    assert told in mr("run", "wordcount", "--watch", *arguments.split(), code=2).stderr
