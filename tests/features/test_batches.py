"""`batch=N` and `each="arrow"`: where batches are cut, and how a failure is narrowed to one record."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.calls import NOTE_CALL, take_calls

from mrtree.formats import Batch
from mrtree.worker.batches import regrouped

# Each call's result names the whole batch, so the output shows where the batches were cut.
JOB = (
    NOTE_CALL
    + """
import asyncio, os, signal, time
from mrtree import Job

def number(it):
    return int(it.pop("n") if isinstance(it, dict) else it if isinstance(it, str) else it.text)

def once(name):
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True

def mapper(batch, fault):
    numbers = [number(it) for it in (batch if isinstance(batch, list) else batch.to_pylist())]
    note_call(numbers)
    time.sleep(0.005)
    if 13 in numbers and fault and not os.path.exists("mended") and ("once" not in fault or once("done")):
        if "crash" in fault:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in fault:
            time.sleep(60)
        raise ValueError("unlucky")
    yield str(numbers), 1

async def awaited(batch, fault):
    await asyncio.sleep(0)
    return list(mapper(batch, fault))

def job(fault="", waits=False):
    return Job(awaited if waits else mapper, setup=lambda: fault, batch=8)
"""
)
WHOLE = [list(range(start, min(start + 8, 30))) for start in range(0, 30, 8)]
HALVED = [WHOLE[0], [8, 9, 10, 11], [12], [14, 15], *WHOLE[2:]]


def inputs(mr, each, numbers=range(30)):
    mr.write("job.py", JOB)
    if each == "value":
        return ["--each", each, *numbers]
    if each == "file":
        for n in numbers:
            mr.write(f"in/{n:03}", str(n))
        return "in", "--each", each
    line = "{}\n" if each == "line" else '{{"n": {}}}\n'
    return mr.write("in.jsonl", "".join(map(line.format, numbers))).name, "--each", each


def batches(mr, *arguments, code=0):
    run = "run", "job.py", "--name", "job", "--allow-incomplete", "--format", "jsonl"
    return [json.loads(key) for key, _ in mr.pairs(*run, *arguments, code=code)]


@pytest.mark.parametrize(
    ("each", "how"),
    [
        ("line", "-j 2"),
        ("line", "--engine inline"),
        ("record", "--concurrency 3"),
        ("file", "-j 2 --set fault=crash-once"),
        ("value", "--set waits=true --set fault=raise-once --retries 1"),
        ("arrow", "-j 2 --set fault=raise-once --retries 1"),
    ],
)
def test_the_data_alone_cuts_the_batches(mr, each, how):
    assert batches(mr, *inputs(mr, each), *how.split()) == WHOLE


@pytest.mark.parametrize(
    ("each", "how", "error"),
    [
        ("record", "--set fault=raise", "ValueError: unlucky"),
        ("record", "--set fault=raise --concurrency 3 --retries 1", "(2 tries)"),
        ("file", "--set fault=raise --set waits=true", "ValueError: unlucky"),
        ("arrow", "--set fault=raise", "ValueError: unlucky"),
        ("line", "--set fault=crash", "killed by SIGKILL (3 tries)"),
        ("value", "--set fault=crash --concurrency 2", "killed by SIGKILL"),
        ("line", "--set fault=hang --timeout 1", "timed out"),
    ],
)
def test_a_failing_batch_is_halved_and_only_the_bad_record_is_retried(mr, each, how, error):
    assert batches(mr, *inputs(mr, each), *how.split(), code=3) == HALVED
    [failure] = mr.status("job")["failures"]
    where = {"file": ("in/013", None), "value": ("13", None)}.get(each, ("in.jsonl", 14))
    assert (failure["input"], failure["line"]) == where and error in failure["error"]
    mr.write("mended"), take_calls(mr)
    mr("resume", "job")
    assert take_calls(mr) == ["[13]"]


def test_unreadable_records_are_counted_once_and_tolerance_counts_records(mr):
    arguments = inputs(mr, "record")
    lines = (mr.folder / "in.jsonl").read_text().splitlines()
    lines[10] = lines[29] = "{broken"
    mr.write("in.jsonl", gzip.compress("\n".join(lines).encode() + b"\n"))
    found = batches(mr, *arguments, "--set", "fault=raise", "--retries", 1, "--tolerate", "10%")
    assert [n for batch in found for n in batch] == [n for n in range(29) if n not in (10, 13)]
    assert [it["line"] for it in mr.status("job")["failures"]] == [11, 14, 30]


@pytest.mark.parametrize("each", ["line", "arrow"])
def test_after_an_append_only_the_last_batch_is_called_again(mr, each):
    batches(mr, *inputs(mr, each))
    take_calls(mr)
    assert batches(mr, *inputs(mr, each, range(31)))[-1] == list(range(24, 31))
    assert take_calls(mr) == [str(list(range(24, 31)))]


def test_a_rerun_on_more_files_cuts_its_batches_as_a_first_run_would(mr):
    batches(mr, *inputs(mr, "file", range(1, 30)), "-j", 2)
    assert batches(mr, *inputs(mr, "file", [0]), "-j", 2) == WHOLE


def test_a_chained_job_gets_lists_of_pairs(mr):
    mr.write(
        "job.py",
        """
        from mrtree import Job, reducers
        counts = Job(lambda line: [(line, 1)], reducers.sum, each="line")
        job = counts.then(Job(lambda pairs: [("".join(key * n for key, n in pairs), 0)], batch=2))
        """,
    )
    mr.write("in", "a\nb\na\nc\n")
    assert mr.pairs("run", "job.py", "in", "--engine", "inline") == [("aab", 0), ("c", 0)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from("rrrbl "), max_size=6)), st.integers(1, 5), st.integers(0, 4))
def test_regrouping_keeps_every_line_and_ignores_how_they_were_read(reads, width, shift):
    lines = iter(range(1000))
    numbered = [[(next(lines), kind) for kind in kinds] for kinds in reads]

    def as_batch(some):
        offsets, bad, left_out = ([it for it in some if it[1] == kind] for kind in "rbl")
        return Batch([it[0] for it in offsets], offsets, bad, left_out)

    cells = {}
    for line in (line for some in numbered for line in some if line[1] != " "):
        cells.setdefault((line[0] + shift) // width, []).append(line)
    assert list(regrouped(map(as_batch, numbered), width, shift)) == list(map(as_batch, cells.values()))


def test_an_inline_run_stops_at_the_bad_record_of_a_batch(mr):
    done = mr("run", "job.py", *inputs(mr, "arrow"), "--set=fault=raise", "--engine=inline", code=1)
    assert "in.jsonl:14: ValueError: unlucky" in done.stderr
