"""What a failure does to a run. The table of faults itself is in engines/test_conformance.py."""

import gzip
import json
import re

import pytest
from support import faults
from support.calls import NOTE_CALL, take_calls

HEAD = "import ctypes, os, time\nfrom mrtree import Job, reducers\n" + NOTE_CALL


def write_job(mr, text, inputs=0):
    mr.write("job.py", HEAD + mr.write("job.py", text).read_text())
    for number in range(inputs):
        mr.write(f"in/{number:03}", str(number))


def test_an_incomplete_answer_never_looks_complete(mr):
    faults.plant(mr, bad := faults.FAULTS[:2])
    out, note = mr.write("out.json", "old"), mr.folder / "out.json.missing.json"
    said = mr("run", "job.py", "in", "-o", "out.json", "--name", "job", "-q", code=3).stderr
    assert said.splitlines()[0] == "2 of 4 inputs failed; the other 2 are saved. out.json was not written."
    assert re.search(r"\n  /  in/exception.txt +KeyError: 'date' \(job.py:\d+\)\n", said)
    assert said.endswith("Retry them: mrtree resume job\n") and out.read_text() == "old"
    assert mr("result", "job", code=3).stdout == ""
    mr("resume", "job", "--allow-incomplete", code=3)
    assert json.loads(out.read_text())["inputs"] == 2
    assert json.loads(note.read_text())["inputs"] == [fault.input for fault in bad]
    faults.cure(mr, bad)
    mr("resume", "job")
    assert json.loads(out.read_text())["inputs"] == 4 and not note.exists()


@pytest.mark.parametrize("fields", ["concurrency=8", "concurrency=8, retries=1"])
def test_calls_that_share_a_worker_with_a_guilty_one_are_not_blamed(mr, fields):
    bad = [it for it in faults.FAULTS if it.name in ("exception", "sigsegv", "hang-holding-the-gil")]
    faults.plant(mr, bad[: 2 if "retries" in fields else 3], fields)
    mr("run", "job.py", "in", "--name", "job", "-j", 1, "--timeout", 2, code=3)
    failed = {it["input"] for it in mr.status("job")["failures"]}
    assert failed == {it.input for it in bad[: 2 if "retries" in fields else 3]}


def test_retries_wait_longer_each_time(mr):
    job = """
        def mapper(file):
            note_call(time.monotonic())
            assert len(open("calls").readlines()) > 2
            yield "ok", 1
        job = Job(mapper, retries=1)
    """
    write_job(mr, job, 1)
    assert "(2 tries)" in mr("run", "job.py", "in", code=3).stderr
    take_calls(mr)
    assert mr.pairs("run", "job.py", "in", "--retries", 2) == [("ok", 1)]
    first, second, third = map(float, take_calls(mr))
    assert second - first >= 0.25 and third - second >= 0.5


@pytest.mark.parametrize(("tolerate", "code"), [("2", 0), ("1", 3), ("20%", 0), ("19%", 3)])
def test_tolerated_failures_are_listed_and_the_job_is_complete(mr, tolerate, code):
    write_job(mr, "job = Job(lambda file: [('n', 1 // (int(file.text) % 5))], reducers.count)", 10)
    done = mr("run", "job.py", "in", "--tolerate", tolerate, "--name", "job", code=code)
    assert done.stdout == ("" if code else '{"key":"n","value":8}\n')
    assert [(it["input"], it["tolerated"]) for it in mr.status("job")["failures"]] == [
        (name, not code) for name in ("in/000", "in/005")
    ]


def test_a_job_in_which_every_call_failed_is_never_complete(mr):
    write_job(mr, "job = Job(lambda file: 1 / 0, reducers.sum, tolerate=5)", 3)
    assert mr("run", "job.py", "in", code=3).stdout == ""


def test_a_job_that_could_read_no_line_is_never_complete(mr):
    (mr.folder / "cut.gz").write_bytes(gzip.compress(b"a word\n" * 100)[:-10])
    assert mr("run", "wordcount", "cut.gz", "--each=line", "--tolerate=5", code=3).stdout == ""


def test_a_spell_of_debugging_changes_neither_output_nor_engine(mr):
    write_job(mr, "job = Job(lambda file: [(os.getpid() == os.getpgrp(), 1 / int(file.text))])", 2)
    mr("run", "job.py", "in", "-o", "out.csv", "--name", "job", code=3)
    mr("run", "job.py", "in", "--engine", "inline", "--name", "job", code=1)
    mr.write("in/000", "2")
    mr("resume", "job")
    assert (mr.folder / "out.csv").read_text() == "key,value\ntrue,0.5\ntrue,1.0\n"


def test_an_unquoted_filter_is_remarked_on(mr):
    mr.write("a.gz"), mr.write("b.gz")
    said = mr("run", "extensions", ".", "--include", "a.gz", "b.gz").stderr
    assert "leaves out 1 file named as INPUT" in said


def test_a_lost_archive_is_not_tolerated_as_one_line(mr):
    write_job(mr, "job = Job(lambda line: [('n', 1)], reducers.sum, each='line', tolerate='1%')")
    mr.write("in/a", "x\n" * 1000), mr.write("in/b.gz", gzip.compress(b"x\n" * 50_000)[:-6])
    assert "truncated" in mr("run", "job.py", "in", code=3).stderr


def test_a_job_whose_first_hundred_calls_fail_alike_stops(mr):
    write_job(mr, "job = Job(lambda value: note_call(value) or {}[value], each='value')")
    mr.write("values", "\n".join(map(str, range(50_000))))
    said = mr("run", "job.py", "-m", "values", "-q", code=1).stderr
    assert "first 100 calls" in said and "0: KeyError: '0'" in said and len(take_calls(mr)) < 25_000


@pytest.mark.parametrize(
    ("field", "fault", "error"),
    [
        ("combiner", "1 / 0", "ZeroDivisionError"),
        ("combiner", "ctypes.string_at(0)", "killed by SIGSEGV"),
        ("combiner", "time.sleep(600)", "timed out"),
        ("reducer", "1 / 0", "ZeroDivisionError"),
        ("reducer", "ctypes.string_at(0)", "killed by SIGSEGV"),
    ],
)
def test_a_failed_combiner_or_reducer_names_its_key_and_keeps_the_work_below(mr, field, fault, error):
    job = f"""
        def add(key, values):
            if key == 1 and sum(values) == 3 and os.path.exists("broken"):
                {fault}
            return sum(values)
        job = Job(lambda file: note_call(1) or [(int(file.text) % 2, 1)], {field}=add)
    """
    write_job(mr, job, 6)
    mr.write("broken")
    mr("run", "job.py", "in", "--name", "job", "--leaf-size", 2, "--timeout", 2, code=3)
    [failure] = mr.status("job")["failures"]
    assert failure["key"] == "1" and failure["shard"].endswith("/") and error in failure["error"]
    (mr.folder / "broken").unlink()
    assert mr.pairs("resume", "job") == [(0, 3), (1, 3)] and len(take_calls(mr)) == 6


def test_a_bad_line_costs_only_itself(mr):
    job = """
        def mapper(line):
            yield "lines", 1
            if line == "segfault":
                ctypes.string_at(0)
            yield "sum", int(line)
        job = Job(mapper, reducers.sum, each="line", tolerate=10)
    """
    write_job(mr, job)
    lines = [b"1"] * 30_000
    lines[6], lines[20_000], lines[29_999] = b"word", b"segfault", b"\xff"
    mr.write("in/a.log", text := b"\n".join(lines))
    mr.write("in/b.log.gz", gzip.compress(text))
    mr.write("in/c.log.gz", gzip.compress(b"1\n" * 1000)[:-6])
    rows = mr.pairs("run", "job.py", "in", "--name", "job", "--split-size", "16K")
    assert rows == [("lines", 59_994), ("sum", 59_994)]
    places = [(it["input"], it["line"]) for it in mr.status("job")["failures"]]
    bad = [(name, line) for name in ("in/a.log", "in/b.log.gz") for line in (7, 20_001, 30_000)]
    assert places == [*bad, ("in/c.log.gz", None)]


@pytest.mark.parametrize("field", ["setup", "shared"])
@pytest.mark.parametrize(("fault", "told"), [("1 / 0", "ZeroDivisionError"), ("os._exit(9)", "code 9")])
def test_a_failure_in_setup_or_shared_exits_1_once(mr, field, fault, told):
    write_job(mr, f"job = Job(lambda file, made: None, {field}=lambda: {fault})", 4)
    said = mr("run", "job.py", "in", "-q", "--name", "job", code=1).stderr
    assert told in said and said.count(field) >= 1 and mr.status("job")["failures"] == []


def test_a_listed_file_that_is_missing_is_a_failed_input(mr):
    mr.write("a", "x"), mr.write("list", "a\ngone\n")
    assert "gone  No such file" in mr("run", "wordcount", "-m", "list", "--name", "job", code=3).stderr
    mr.write("gone", "x")
    assert mr.pairs("resume", "job") == [("x", 2)]


def test_no_input_is_an_error_unless_it_is_allowed(mr):
    (mr.folder / "in").mkdir()
    assert "--allow-empty" in mr("run", "wordcount", "in", code=1).stderr
    mr("run", "wordcount", "in", "--allow-empty", "-o", "out.json")
    assert json.loads((mr.folder / "out.json").read_text()) == {}


@pytest.mark.parametrize(
    ("job", "command", "code", "told"),
    [
        ("", ["run", "gone.py", "in"], 1, "gone.py does not exist"),
        ("def (", ["run", "job.py", "in"], 1, "SyntaxError"),
        ("import gone", ["run", "job.py", "in"], 1, "No module named 'gone'"),
        ("other = Job(print)", ["run", "job.py", "in"], 1, "job.py:other"),
        ("job = Job(print, sum)", ["run", "job.py", "in"], 1, "reducers.sum"),
        ("job = Job(lambda file: 5)", ["run", "job.py", "in"], 3, "returned int 5"),
        ("job = Job(lambda file: ('a', 1))", ["run", "job.py", "in"], 3, "a single pair"),
        ("job = Job(lambda file: ['ab'])", ["run", "job.py", "in"], 3, "gave 'ab' as a pair"),
        ("job = Job(note_call)", ["run", "job.py", "in", "-o", "no/out.csv"], 1, "there is no folder no"),
        ("job = Job(note_call)", ["run", "job.py", "in", "-j", "0"], 2, "at least 1"),
        ("", ["resume", "nobody"], 1, "no job 'nobody'"),
        ("", ["job.py", "in"], 2, "Did you mean: mrtree run job.py"),
    ],
)
def test_a_mistake_gets_one_message_without_mrtrees_frames(mr, job, command, code, told):
    write_job(mr, job, 1)
    said = mr(*command, "-q", code=code).stderr
    assert told in said and "/mrtree/" not in said and not take_calls(mr)


def test_no_call_takes_the_place_of_one_that_stops_the_job(mr):
    job = """
        from mrtree import MrtreeError

        def mapper(file):
            note_call(file.text)
            if file.text == "1":
                raise MrtreeError("out of credit")
            if file.text == "0":
                time.sleep(1)  # results are taken in order, so the error waits for this

        job = Job(mapper, concurrency=2)
    """
    write_job(mr, job, inputs=20)
    assert "out of credit" in mr("run", "job.py", "in", "-j", 1, code=1).stderr
    assert len(take_calls(mr)) < 10


def test_an_input_is_not_replaced_by_the_output_but_the_last_output_is(mr):
    data, _ = mr.write("a.txt", "one"), mr.write("b.txt", "two")
    for inputs in ["a.txt", "b.txt"], ["a.txt", "b.txt", "out.txt"]:  # as a shell expands *.txt
        mr("run", "wordcount", *inputs, "-o", "out.txt")
        assert (mr.folder / "out.txt").read_text() == "one\t1\ntwo\t1\n"
    for name in [], ["--name", "new"]:
        done = mr("run", "wordcount", "a.txt", "b.txt", "-o", "./a.txt", *name, code=2)
        assert "both an INPUT and the output" in done.stderr and data.read_text() == "one"
