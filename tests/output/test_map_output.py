"""`--map-output` for Python jobs, and the rules that shell jobs share."""

import gzip
import json
import os
import shutil
import zipfile

import pytest
from support.cli import wait_for
from support.s3 import Server

from mrtree.output.map_output import relative_name

JOB = """
import os, time
from mrtree import Job

def copy(doc):
    with open("calls", "a") as file:
        print(doc["n"], file=file)
    while doc.get("wait") and not os.path.exists("go"):
        time.sleep(0.01)
    if doc["n"]:
        yield {"n": 60 // doc["n"] if doc["n"] > 0 else 1 // 0}

job = Job(copy, each="record", emits="records")
"""


def lines(*numbers):
    return "".join(f'{{"n":{n}}}\n' for n in numbers).encode()


@pytest.fixture
def run(mr):
    mr.write("job.py", JOB)
    mr.write("raw/a.jsonl", lines(1, 2))
    mr.write("raw/deep/b.jsonl.gz", gzip.compress(lines(3)))
    mr.write("raw/none.jsonl.gz", gzip.compress(lines(0)))

    def run(*more, pattern="clean/{rel}", engine="inline", **options):
        arguments = "job.py", "raw", "--name", "job", "--map-output", pattern, "--engine", engine
        return mr("run", *arguments, *more, **options)

    return run


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(it.relative_to(folder)): gzip.decompress(it.read_bytes())
        if it.suffix == ".gz"
        else it.read_bytes()
        for it in paths
    }


CLEAN = {"a.jsonl": lines(60, 30), "deep/b.jsonl.gz": lines(20), "none.jsonl.gz": b""}


@pytest.mark.parametrize(
    ("name", "root", "expected"),
    [
        ("raw/x/a.csv", "raw/", "x/a.csv"),
        ("x/a.csv", ".", "x/a.csv"),
        ("../raw/a.csv", "../raw", "a.csv"),
        ("raw/x/a.csv", "raw/x/a.csv", "a.csv"),
        ("raw/x/a.csv", "raw/*/*.csv", "x/a.csv"),
        ("a[1]/b.csv", "a[1]", "b.csv"),
        ("a.zip/x/b.csv", "a.zip", "x/b.csv"),
        ("s3://b/raw//../../a.csv", "s3://b/raw/", "a.csv"),
        ("lists/x/a.csv", "lists/manifest.txt", "x/a.csv"),
        ("/data/../a.csv", "manifest.txt", "data/a.csv"),
    ],
)
def test_rel_is_the_path_below_the_input_and_never_leads_out(name, root, expected):
    assert relative_name(name, root) == expected


@pytest.mark.parametrize("engine", ["local", "inline"])
def test_a_rerun_makes_only_the_stale_files(mr, run, calls, engine):
    assert run(engine=engine).stdout == ""
    assert (contents(mr.folder / "clean"), calls()) == (CLEAN, ["0", "1", "2", "3"])
    run(engine=engine)
    assert calls() == []
    mr.write("raw/a.jsonl", lines(4))
    mr.write("clean/deep/b.jsonl.gz", gzip.compress(b"edited"))
    run(engine=engine)
    assert (contents(mr.folder / "clean"), calls()) == (CLEAN | {"a.jsonl": lines(15)}, ["3", "4"])


def test_files_follow_the_code_the_names_and_the_options(mr, run):
    mr.write("raw/c.jsonl", lines(5))
    run()
    mr.write("job.py", JOB.replace("60", "120"))
    mr.write("raw/bad.jsonl", lines(6, -1))
    assert (
        "bad.jsonl:2" in run(code=3, engine="local").stderr
    )  # so the first code's results are still in the store
    assert "bad.jsonl" not in contents(mr.folder / "clean")
    mr.write("job.py", JOB)
    os.unlink(mr.folder / "raw/bad.jsonl")
    for old, new in ("a", "t"), ("c", "a"), ("t", "c"):
        os.rename(mr.folder / f"raw/{old}.jsonl", mr.folder / f"raw/{new}.jsonl")
    run()
    assert contents(mr.folder / "clean") == CLEAN | {"a.jsonl": lines(12), "c.jsonl": lines(60, 30)}
    run("--format", "csv")
    assert contents(mr.folder / "clean")["c.jsonl"] == b"n\n60\n30\n"


def test_a_tolerated_line_is_left_out_and_a_large_input_is_one_file(mr, run):
    mr.write("raw/a.jsonl", lines(*[1] * 3000, -1, *[2] * 3000))
    run("--tolerate", "1", "--split-size", "4K", engine="local")
    assert contents(mr.folder / "clean") == CLEAN | {"a.jsonl": lines(*[60] * 3000, *[30] * 3000)}


def test_prune_removes_only_unchanged_files_of_inputs_that_are_gone(mr, run):
    mr.write("raw/edited.jsonl", lines(1))
    run()
    mr.write("clean/mine.jsonl", "mine")
    mr.write("clean/edited.jsonl", "edited")
    os.unlink(mr.folder / "raw/edited.jsonl")
    shutil.rmtree(mr.folder / "raw/deep")
    run("--fresh")
    run("--prune", "--dry-run")
    assert len(contents(mr.folder / "clean")) == 5
    run("--prune", "--exclude", "none*")
    assert contents(mr.folder / "clean").keys() == {"a.jsonl", "none.jsonl.gz", "mine.jsonl", "edited.jsonl"}


def test_the_jobs_own_files_in_the_input_folder_are_not_inputs(mr, run, calls):
    run(pattern="raw/out/{rel}")
    os.unlink(mr.folder / "raw/a.jsonl")
    calls()
    run("--fresh", pattern="raw/out/{rel}")
    assert (contents(mr.folder / "raw/out"), calls()) == (CLEAN, ["0", "3"])


@pytest.mark.parametrize("how", ["itself", "another input", "folder link", "input link"])
def test_no_file_replaces_an_input(mr, run, calls, how):
    pattern = {"itself": "raw/{rel}", "another input": "raw/deep/{rel}"}.get(how, "clean/{rel}")
    if how == "another input":
        mr.write("raw/deep/a.jsonl", lines(5))
    elif how == "folder link":
        os.symlink("raw", mr.folder / "clean")
    elif how == "input link":
        os.symlink(mr.write("clean/a.jsonl", lines(5)), mr.folder / "raw/link.jsonl")
    before = contents(mr.folder / "raw")
    assert "would replace the input" in run(pattern=pattern, code=2).stderr
    assert (contents(mr.folder / "raw"), calls()) == (before, [])


def test_a_killed_run_leaves_no_part_of_a_file_and_resumes(mr, run, calls):
    mr.write("raw/z.jsonl", lines(5) + b'{"n":6,"wait":true}\n')
    process = mr.start("run", "job.py", "raw", "--map-output", "clean/{rel}", "--name", "job", "-j", "2")
    wait_for(lambda: all((mr.folder / "clean" / name).exists() for name in CLEAN))
    process.kill()
    process.communicate()
    assert contents(mr.folder / "clean") == CLEAN
    mr.write("go")
    mr("resume", "job")
    assert contents(mr.folder / "clean") == CLEAN | {"z.jsonl": lines(12, 10)}
    assert "clean/{rel}" in mr("result", "job", "-o", "all.jsonl", code=2).stderr


def test_a_chain_runs_as_one_mapper(mr, run):
    chain = """
pairs = Job(lambda docs, by: [(doc["n"] * by, len(docs)) for doc in docs], batch=2, setup=lambda: 10)
last = Job(lambda key, size, name: {name: [key, size]}, emits="records", shared=lambda: "both")
job = job.then(pairs).then(last)
"""
    mr.write("job.py", JOB + chain)
    run(pattern="clean/{/}.json")
    found = {name: json.loads(text) for name, text in contents(mr.folder / "clean").items()}
    assert found == {
        "a.jsonl.json": [{"both": [600, 2]}, {"both": [300, 2]}],
        "b.jsonl.gz.json": [{"both": [200, 1]}],
        "none.jsonl.gz.json": [],
    }


@pytest.mark.parametrize("each, lines", [("line", [1, 2, 3]), ("chunk", [None])])
def test_a_later_batch_does_not_change_what_the_first_job_of_a_chain_sees(mr, each, lines):
    job = f"""
        from mrtree import Job, source
        first = Job(lambda text: {{"n": source().line}}, each="{each}", emits="records")
        job = first.then(Job(lambda docs: docs, batch=2, emits="records"))
    """
    mr.write("job.py", job), mr.write("a.txt", "x\ny\nz\n")
    mr("run", "job.py", "a.txt", "--map-output", "{/.}.jsonl")
    assert [json.loads(it)["n"] for it in (mr.folder / "a.jsonl").read_text().split()] == lines


def test_prune_removes_the_file_of_an_input_that_has_a_new_number(mr, run):
    run(pattern="clean/{#}.jsonl")
    (mr.folder / "raw/a.jsonl").unlink()
    run("--prune", pattern="clean/{#}.jsonl")
    assert contents(mr.folder / "clean") == {"1.jsonl": lines(20), "2.jsonl": b""}


@pytest.mark.parametrize(
    "arguments",
    [
        "run same.py in --depends kept/a.jsonl -o kept/a.jsonl",
        "run same.py in --depends kept -o kept/a.jsonl",
        "run same.py in --depends kept --map-output kept/{rel}",
        "run same.py -m a.txt --map-output {/.}.txt",
        "run --map ./script.sh in -o script.sh",
        "result job -o a.txt",
        "result job -o same.py --format jsonl",
    ],
)
def test_no_output_replaces_a_file_that_the_job_reads_beside_its_inputs(mr, arguments):
    texts = {
        "same.py": SAME,
        "kept/a.jsonl": "mine",
        "a.txt": "in/a.jsonl\n",
        "script.sh": "#!/bin/sh\ncat\n",
    }
    for name, text in texts.items():
        mr.write(name, text).chmod(0o755)
    mr.write("in/a.jsonl", lines(1))
    mr("run", "same.py", "-m", "a.txt", "--name=job", "--engine=inline")
    assert "replace" in mr(*arguments.split(), code=2).stderr
    assert {name: (mr.folder / name).read_text() for name in texts} == texts


def test_the_store_keeps_no_copy_of_the_records(mr, run):
    mr.write("job.py", JOB.replace('yield {"n":', 'yield {"text": os.urandom(1 << 20).hex(), "n":'))
    mr.write("raw/a.jsonl", lines(*[1] * 15))
    run(engine="local")
    sizes = [
        sum(it.stat().st_blocks for it in folder.rglob("*")) for folder in (mr.state, mr.folder / "clean")
    ]
    assert sizes[0] < sizes[1] / 50


def test_a_value_that_cannot_be_written_fails_its_input_alone(mr, run):
    mr.write("job.py", JOB.replace("60 // doc", 'int if doc["n"] == 3 else 60 // doc'))
    message = run(code=3, engine="local").stderr
    assert "deep/b.jsonl.gz" in message and "cannot be written" in message
    assert contents(mr.folder / "clean").keys() == {"a.jsonl", "none.jsonl.gz"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job.py raw --map-output {rel}.out", "names no format"),
        ("job.py raw --map-output {rel}.csv -o all.csv", "cannot go with -o"),
        ("job.py raw --prune", "--prune"),
        ("wordcount raw --map-output {rel}.csv", "cannot have a reducer"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_call(mr, run, calls, arguments, message):
    assert message in mr("run", *arguments.split(), "--engine", "inline", code=2).stderr
    assert calls() == []


def test_resume_retries_a_tolerated_line_and_writes_its_file_again(mr, run):
    mr.write("job.py", JOB.replace("1 // 0", 'int(open("fix").read())'))
    mr.write("raw/a.jsonl", lines(1, -1, 2))
    run("--tolerate", "1", engine="local")
    mr.write("fix", "7")
    mr("resume", "job")
    assert contents(mr.folder / "clean") == CLEAN | {"a.jsonl": lines(60, 7, 30)}


def test_a_file_that_appeared_just_before_a_kill_is_still_the_jobs_own(mr):
    for name in "abc":
        mr.write(f"in/{name}", name)
    # The command for c kills the coordinator at once, when the other files' receipts may be uncommitted.
    command = "if [ {/} = c ] && mkdir killed; then until [ -s pid ]; do sleep 0.01; done; "
    command += 'kill -9 "$(cat pid)"; exit 1; fi; cat {}'
    run = "run", "--map", command, "--map-output", "{}.out", "in", "-j", "1"
    process = mr.start(*run)
    mr.write("pid", str(process.pid))
    assert process.wait() == -9
    mr(*run)
    assert contents(mr.folder / "in") == {name + end: name.encode() for name in "abc" for end in ("", ".out")}


@pytest.fixture
def s3(mr):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    server = Server()
    mr.env = {name: value for name, value in mr.env.items() if not name.startswith("AWS_")} | server.env
    yield server
    server.close()


def test_files_and_shards_may_be_urls(s3, mr, run, calls):
    def stored(folder):
        found = {key.partition("/")[::2]: data for key, data in s3.objects(bucket).items()}
        return {name: gzip.decompress(data) for (top, name), data in found.items() if top == folder}

    bucket = s3.new_bucket("outputs")
    run(pattern=bucket + "/clean/{rel}")
    calls()
    os.unlink(mr.folder / "raw/a.jsonl")
    run("--prune", pattern=bucket + "/clean/{rel}")
    assert (stored("clean"), calls()) == ({it: CLEAN[it] for it in CLEAN if it != "a.jsonl"}, [])
    mr.write("raw/a.jsonl", lines(1, 2))
    shards = "run", "job.py", "raw", "--engine", "inline", "-o", bucket + "/all/{shard}.jsonl.gz"
    mr(*shards, "--shard-size", "10")
    assert len(stored("all")) == 3
    mr(*shards)
    assert stored("all") == {"00000.jsonl.gz": lines(60, 30, 20)}


SAME = 'from mrtree import Job\njob = Job(lambda record: record, each="record", emits="records")\n'


@pytest.mark.parametrize(
    "arguments",
    [
        "in --map-output new/../in/{rel}",
        "file://HERE/in/ --map-output in/{rel}",
        "in --map-output file://HERE/in/{rel}",
        "file://HERE/in/ -o in/a.jsonl",
        "in -o file://HERE/in/a.jsonl",
        "in -o same.py --format jsonl",
    ],
)
def test_no_spelling_lets_an_output_replace_an_input_or_the_job(mr, arguments):
    files = (
        mr.write("in/a.jsonl", '{"a": 1}\n'),
        mr.write("in/b.jsonl", '{"a": 2}\n'),
        mr.write("same.py", SAME),
    )
    before = [it.read_text() for it in files]
    assert (
        "replace" in mr("run", "same.py", *arguments.replace("HERE", str(mr.folder)).split(), code=2).stderr
    )
    assert [it.read_text() for it in files] == before


def test_prune_keeps_the_files_of_inputs_that_were_only_left_out(mr):
    mr.write("same.py", SAME), mr.write("in/c.jsonl", '{"a": 3}\n'), mr.write("elsewhere/d.jsonl", "")
    with zipfile.ZipFile(mr.folder / "in/all.zip", "w") as archive:
        archive.writestr("a.jsonl", '{"a": 1}\n'), archive.writestr("b.jsonl", '{"a": 2}\n')
    run = "run", mr.folder / "same.py", "--members", "--name=job", "--map-output", f"{mr.folder}/out/{{rel}}"
    mr(*run, "in")
    mr(*run, "in", "--include=a.jsonl", "--prune")
    mr(*run, "d.jsonl", "--prune", cwd=mr.folder / "elsewhere")
    assert {it.name for it in (mr.folder / "out").rglob("*.jsonl")} == {f"{it}.jsonl" for it in "abcd"}
    (mr.folder / "in/all.zip").write_bytes(b"PK\x03\x04")
    assert "1 of 2 inputs failed" in mr(*run, "in", code=3).stderr


def test_only_the_jobs_own_shards_are_removed(mr):
    mr.write("same.py", SAME), mr.write("in.jsonl", '{"a": "some text"}\n' * 300)
    mine = mr.write("out/00099.jsonl", "mine")
    run = "run", "same.py", "in.jsonl", "-o", "out/{shard}.jsonl"
    mr(*run, "--shard-size=1K")
    assert len(list(mine.parent.iterdir())) > 3
    mr.write("out/00001.jsonl", "edited")
    assert "2 files with a shard's name that this job did not write" in mr(*run).stderr
    assert sorted(it.stem for it in mine.parent.iterdir()) == ["00000", "00001", "00099"]


def test_the_shards_that_another_job_left_are_removed_too(mr):
    try:
        os.setxattr(mr.write("same.py", SAME), "user.test", b"")
    except (OSError, AttributeError):
        pytest.skip("needs extended attributes")
    mr.write("in.jsonl", '{"a": "some text"}\n' * 300)
    run = "run", "same.py", "in.jsonl", "-o", "out/{shard}.jsonl"
    mr(*run, "--shard-size=1K", "--name=one")
    shutil.copy2(mr.folder / "out/00001.jsonl", mr.folder / "out/20251.jsonl")
    mr(*run, "--name=other")
    assert sorted(os.listdir(mr.folder / "out")) == ["00000.jsonl", "20251.jsonl"]
