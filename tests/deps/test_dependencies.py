"""What a result depends on is recorded as it happens, and no output replaces an input."""

import gzip
import json
import os
import shutil
from contextlib import closing

import pytest
from support.calls import NOTE_CALL, take_calls
from support.cli import wait_for

import mrtree
from mrtree.jobs import wordcount
from mrtree.store import addresses, opening

HEAD = (
    NOTE_CALL
    + "import copy, dataclasses, importlib, os, pickle, time\nfrom mrtree import Job, reducers, source\n"
)


def job_of(mr, expression, fields="", each="file"):
    mr.write(
        "job.py",
        f"{HEAD}job = Job(lambda it: note_call(1) or [('k', {expression})], each={each!r}, {fields})",
    )


def stored(mr, kind):
    with closing(opening.open_to_read(str(mr.state / "job"))) as database:
        return len(database.keys(kind))


def values(mr, *arguments, **options):
    return [value for _, value in mr.pairs("run", "job.py", *arguments, "--name=job", **options)]


@pytest.mark.parametrize(
    "root",
    [
        "dataclasses.astuple(source())[2]",
        "vars(source())['ro' + 'ot']",
        "copy.copy(source()).root",
        "pickle.loads(pickle.dumps(source())).root",
        'repr(source()).split("root=\'")[1].split("\'")[0]',
    ],
)
def test_a_root_counts_however_it_is_read(mr, root):
    mr.write("data/east/a.txt", "x")
    job_of(mr, root)
    assert values(mr, "data") == ["data"] and values(mr, "data/east") == ["data/east"]


@pytest.mark.parametrize("pause", [0, 0.01], ids=["quick", "slow"])
@pytest.mark.parametrize(
    ("each", "expression", "is_redone"),
    [
        ("file", "it.text", False),
        ("file", "it.bytes.decode()", False),
        ("file", "it.text and str(it.path)", True),
        ("file", "it.text and repr(it)", True),
        ("file", "it.text and source().name", True),
        ("line", "it", False),
        ("line", "source().line", False),
        ("line", "str(source().path)", True),
    ],
)
def test_a_renamed_file_is_mapped_again_only_if_its_name_was_read(mr, each, expression, is_redone, pause):
    mr.write("in/old", "x")
    job_of(mr, f"time.sleep({pause}) or {expression}", each=each)
    [before] = values(mr, "in")
    take_calls(mr)
    (mr.folder / "in/old").rename(mr.folder / "in/new")
    assert values(mr, "in") == [before.replace("old", "new") if is_redone else before]
    assert len(take_calls(mr)) == is_redone


def test_a_file_that_is_yielded_as_a_value_depends_on_its_name(mr):
    for name in "abc":
        mr.write(f"in/{name}", name)
    mr.write(
        "job.py", HEAD + "job = Job(lambda it: [(it.text, it)]).then(Job(lambda key, it: [(key, it.name)]))"
    )
    assert values(mr, "in", "-j1") == ["in/a", "in/b", "in/c"]
    (mr.folder / "in/c").rename(mr.folder / "in/d")
    assert values(mr, "in", "-j1") == ["in/a", "in/b", "in/d"]


def test_a_moved_or_copied_folder_keeps_its_work(mr):
    for number in range(150):
        mr.write(f"in/{number}", str(number))
    job_of(mr, "int(it.text)", "reducer=reducers.sum")
    total = values(mr, "in")
    take_calls(mr)
    shutil.copytree(mr.folder / "in", mr.folder / "copy")
    assert "Nothing to map" in mr("run", "job.py", "copy", "--name=job", "--dry-run").stdout
    assert values(mr, "copy") == values(mr, mr.folder / "in") == total and take_calls(mr) == []


@pytest.mark.parametrize("engine", ["local", "inline"])
def test_a_module_that_is_imported_by_a_computed_name_counts_even_if_it_was_absent(mr, engine):
    mr.write("in/a.txt")
    job = """
def label(file):
    try:
        return importlib.import_module("rules_" + file.path.suffix[1:]).LABEL
    except ImportError:
        return "none"
job = Job(lambda file: note_call(1) or [("k", label(file))])
"""
    mr.write("job.py", HEAD + job)
    run = "in", f"--engine={engine}"
    assert values(mr, *run) == ["none"]
    for label in "one", "two":
        mr.write("rules_txt.py", f"LABEL = {label!r}")
        assert "the module rules_txt changed" in mr("run", "job.py", *run, "--name=job", "--dry-run").stdout
        assert values(mr, *run) == values(mr, *run) == [label]
    assert len(take_calls(mr)) == 3


@pytest.mark.parametrize("edited", ["data/rate", "data/new"])
def test_a_file_that_is_edited_during_the_run_stops_it_and_nothing_stale_is_kept(mr, edited):
    mr.write("in/a"), mr.write("in/b"), mr.write("data/rate", "1")
    job = """
def mapper(file):
    note_call(file.name)
    while file.name == "in/b" and not os.path.exists("go"):
        time.sleep(0.01)
    yield "k", sum(int(open(f"data/{name}").read()) for name in os.listdir("data"))
job = Job(mapper, depends=["data"])
"""
    mr.write("job.py", HEAD + job)
    process = mr.start("run", "job.py", "in", "--name=job", "-j1")
    wait_for(lambda: "in/b" in take_calls(mr))
    mr.write(edited, "100"), mr.write("go")
    out, err = process.communicate()
    assert (process.returncode, out) == (1, "") and "the file data changed during the run" in err
    assert mr.status("job")["state"] == "failed"
    (mr.folder / "data/new").unlink(missing_ok=True), mr.write("data/rate", "1")
    assert [value for _, value in mr.pairs("resume", "job")] == [1, 1]


@pytest.mark.parametrize("fields", ["", "map_version='1'"])
@pytest.mark.parametrize("pause", [0, 0.01])
def test_the_jobs_of_one_file_share_no_results_under_one_name(mr, fields, pause):
    mr.write("in", "text")
    jobs = f"""
def giving(number):
    return Job(lambda file: time.sleep({pause}) or [("k", number)], reducers.sum, {fields})
job, a, b = map(giving, range(3))
"""
    mr.write("job.py", HEAD + jobs)
    found = [
        mr.pairs("run", f"job.py{it}", "in", "--name=job")[0][1] for it in (":a", ":b", "", ":job", ":a")
    ]
    assert found == [1, 2, 0, 0, 1]


def test_fresh_reads_a_file_again_to_split_it(mr):
    mr.write("in", "1\n" * 200_000)
    mr.write("job.py", f"{HEAD}job = Job(lambda line: [('k', 1)], reducers.sum, each='line')")

    def cached_splits():
        with closing(opening.open_to_read(str(mr.state / "job"))) as database:
            return database.keys(addresses.SPLITS)

    values(mr, "in")
    before = cached_splits()
    values(mr, "in")
    assert cached_splits() == before and len(before) == 1
    assert values(mr, "in", "--fresh") == [200_000] and cached_splits() != before


def test_a_renamed_compressed_file_is_split_again_only_if_its_name_or_bytes_need_it(mr):
    def compress(name, digit):
        (mr.folder / "in" / name).write_bytes(gzip.compress(b"a,b\n" + b"%d,2\n" % digit * 100_000, 0))

    def rerun(*rename):
        if rename:
            os.rename(*(mr.folder / "in" / name for name in rename))
        return values(mr, "in"), len(take_calls(mr))

    (mr.folder / "in").mkdir()
    job = """
from mrtree import formats
def split(*arguments, original=formats.split):
    return note_call(1) or original(*arguments)
formats.split = split
job = Job(lambda row: [("k", int(row.get("a", 0)))], reducers.sum, each="record")
"""
    mr.write("job.py", HEAD + job), compress("1.csv.gz", 1)
    assert rerun() == ([100_000], 1)
    assert (
        rerun() == rerun("1.csv.gz", "2.csv.gz") == rerun() == rerun("2.csv.gz", "3.csv.gz") == ([100_000], 0)
    )
    compress("3.csv.gz", 3)
    assert rerun() == ([300_000], 1)
    assert rerun("3.csv.gz", "3.gz") == ([300_000], 1)


def test_a_rerun_tries_an_input_again_that_was_out_of_reach(mr):
    mr.write("in/a/a", "1\n"), mr.write("in/b/b", "bad\n10\n"), mr.write("outage")
    job = """
def mapper(line):
    if os.path.exists("outage"):
        os.remove("outage"), os.rename("in/b", "away")
    yield "k", int(line)
job = Job(mapper, reducers.sum, each="line", tolerate=1)
"""
    mr.write("job.py", HEAD + job)
    assert values(mr, "in", "-j1", "--leaf-size=1") == [1]
    (mr.folder / "away").rename(mr.folder / "in/b")
    assert values(mr, "in", "-j1", "--leaf-size=1") == [11]


@pytest.mark.parametrize("engine", ["local", "inline"])
def test_a_forked_child_may_import_and_what_it_reads_counts(mr, engine):
    job = """
import multiprocessing
def name_in_child(_):
    try:
        import no_such_module
    except ImportError:
        return given.name
def mapper(file):
    global given
    given, text = file, file.text
    with multiprocessing.get_context("fork").Pool(2) as pool:
        yield pool.apply(name_in_child, [0]), text
job = Job(mapper)
"""
    mr.write("job.py", HEAD + job), mr.write("in/a", "x")
    assert mr.pairs("run", "job.py", "in", "--engine", engine) == [("in/a", "x")]
    (mr.folder / "in/a").rename(mr.folder / "in/b")
    done = mr("run", "job.py", "in", "--engine", engine)
    assert json.loads(done.stdout)["key"] == "in/b" and "Traceback" not in done.stderr


def test_a_program_in_a_trap_counts_and_a_name_there_stays_text(mr):
    mr.write("in/a;echo b", "")
    for version in "12":
        mr.write("bin/tool", f'#!/bin/sh\necho {version} "$1"\n').chmod(0o755)
        path = {"PATH": f"{mr.folder}/bin:{mr.env['PATH']}"}
        assert mr("run", "--map", "trap 'tool {}' EXIT", "in", env=path).stdout == f"{version} in/a;echo b\n"


@pytest.mark.parametrize("others", [1, 3000], ids=["listed at once", "listed by a worker"])
def test_an_output_replaces_no_input_but_the_jobs_own_last_output(mr, others):
    for number in range(others):
        mr.write(f"in/{number}.txt", "word")
    data = mr.write("in/z.jsonl", "mine")
    (mr.folder / "link.jsonl").symlink_to("in/z.jsonl")
    for inputs, output in [("in", "in/z.jsonl"), ("in/*", "./in/../in/z.jsonl"), ("in", "link.jsonl")]:
        assert "both an INPUT and the output" in mr("run", "wordcount", inputs, "-o", output, code=2).stderr
    run = "run", "wordcount", "in", "--name=job", "-o", "in/out.jsonl"
    mr(*run), mr(*run), mr(*run, "--fresh")
    assert len((mr.folder / "in/out.jsonl").read_text().splitlines()) == 2
    for command in "resume", "result":
        mr(command, "job", "-o", "in/z.jsonl", code=2)
    mr.write("in/out.jsonl", "edited by hand")
    mr(*run, code=2)
    assert data.read_text() == "mine" and (mr.folder / "in/out.jsonl").read_text() == "edited by hand"


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs extended attributes")
def test_a_job_knows_its_own_output_without_its_store(mr):
    mr.write("in/a.txt", "word")
    run = "run", "wordcount", "in", "--name=job", "-o", "in/out.jsonl"
    mr(*run), mr("rm", "job"), mr(*run)
    mr("result", "job", "-o", "in/out.jsonl", "--top=1")
    assert "1 input," in mr(*run).stderr
    mr("run", "wordcount", "in", "--name=other", "-o", "in/out.jsonl", code=2)

    output = mr.folder / "in/out.jsonl"
    output.unlink()
    for _ in range(2):
        assert dict(mrtree.run(wordcount.job, mr.folder / "in", output=output, workers=1)) == {"word": 1}


def test_a_job_that_is_killed_while_its_inputs_are_listed_resumes(mr):
    mr.write("values", "\n".join(map(str, range(60_000))))
    job = """
import sys
def watch(event, arguments):
    if event == "open" and arguments[0] == "values" and "mrtree.worker.process" in sys.modules:
        while not os.path.exists("go"):
            time.sleep(0.01)
sys.addaudithook(watch)
job = Job(lambda value: note_call(value) if value == "0" else [("k", int(value))], reducers.sum, each="value")
"""
    mr.write("job.py", HEAD + job)
    process = mr.start("run", "job.py", "-m", "values", "--name=job", "-j2", "--progress=json")
    wait_for(lambda: take_calls(mr))  # mapping has begun, although the listing cannot end
    process.kill()
    assert "listed" not in [json.loads(line)["event"] for line in process.communicate()[1].splitlines()]
    mr.write("go")
    assert mr.pairs("resume", "job") == [("k", sum(range(60_000)))]


@pytest.mark.parametrize("victim", ["in/0.txt", "in/999.txt"], ids=["within", "beyond"])
def test_a_trial_run_replaces_no_input(mr, victim):
    for number in range(1000):
        mr.write(f"in/{number}.txt", "word")
    done = mr("run", "wordcount", "in", "--limit=2", "-o", victim, code=2)
    assert "both an INPUT and the output" in done.stderr and (mr.folder / victim).read_text() == "word"


def test_a_folder_that_receives_a_file_while_it_is_listed_is_no_error(mr):
    for number in range(6000):
        mr.write(f"in/{number}", "1")
    # Only a worker makes the file, so its listing differs from the one that the coordinator began.
    job = """
import sys
if "mrtree.worker.process" in sys.modules:
    open("in/00", "a").close()
job = Job(lambda file: [("k", len(file.text))], reducers.sum)
"""
    mr.write("job.py", HEAD + job)
    assert values(mr, "in") == [6000]


@pytest.mark.parametrize("pause", [0, 0.01], ids=["quick", "slow"])
def test_a_files_dates_count_if_the_mapper_took_its_path_from_source(mr, pause):
    path = mr.write("in/a", "x")
    job_of(mr, f"time.sleep({pause}) or it.text and source().path.stat().st_mtime")
    for mtime in 1000, 2000:
        os.utime(path, (mtime, mtime))
        assert values(mr, "in") == [mtime]


@pytest.mark.parametrize("read", ["it.text", "it.bytes.decode()"])
def test_checksum_finds_the_work_on_renamed_files(mr, read):
    for name in "abc":
        mr.write(f"in/{name}", name)
    job_of(mr, read)
    values(mr, "in", "--checksum"), take_calls(mr)
    for name in "abc":
        (mr.folder / "in" / name).rename(mr.folder / "in" / f"{name}.1")
    assert values(mr, "in", "--checksum") == list("abc") and take_calls(mr) == []


def test_a_stored_file_can_be_read_after_it_was_touched_under_checksum(mr):
    path = mr.write("in/a", "a")
    job = "job = Job(lambda it: [('k', it)], lambda key, files: ''.join(it.text for it in files))"
    mr.write("job.py", HEAD + job)
    run = "in", "--checksum", "--leaf-size=1"
    assert values(mr, *run) == ["a"]
    os.utime(path, (1, 1)), mr.write("in/b", "b")
    assert values(mr, *run) == ["ab"]


@pytest.mark.parametrize("how", ["run", "resume"])
def test_slow_calls_of_an_interrupted_first_run_are_found_by_content(mr, how):
    for name in "abcz":
        mr.write(f"in/{name}", name)
    job = """
def mapper(file):
    note_call(file.text)
    time.sleep(0.01)
    while file.text == "z" and not os.path.exists("go"):
        time.sleep(0.01)
    yield "k", 1
job = Job(mapper, reducers.sum)
"""
    mr.write("job.py", HEAD + job)
    process = mr.start("run", "job.py", "in", "--name=job", "-j1")
    wait_for(lambda: "z" in take_calls(mr))
    wait_for(lambda: stored(mr, addresses.CALL) >= 6)  # each under its content and under its stamp
    process.terminate(), process.wait(), mr.write("go")
    for name in "abc":
        (mr.folder / "in" / name).chmod(0o600)
    assert (values(mr, "in") if how == "run" else [mr.pairs("resume", "job")[0][1]]) == [4]
    assert take_calls(mr) == ["z"]


def test_one_slow_line_in_a_hundred_is_not_mapped_again(mr):
    path = mr.write("in", "".join(f"{number}\n" for number in range(1, 1000)))
    job = """
def mapper(line):
    if line.endswith("00"):
        note_call(line), time.sleep(0.02)
    yield "k", 1
job = Job(mapper, reducers.sum, each="line")
"""
    mr.write("job.py", HEAD + job)
    values(mr, "in"), take_calls(mr)
    path.write_text(path.read_text() + "1000\n")
    assert values(mr, "in") == [1000] and take_calls(mr) == ["1000"]


def test_runs_on_different_selections_keep_each_others_work(mr):
    for name in "abcd":
        mr.write(name, name)
    job_of(mr, "it.text")
    for selection in ["ab", "bc", "d"] * 2:
        assert values(mr, *selection, "--leaf-size=1") == list(selection)
    assert len(take_calls(mr)) == 4
