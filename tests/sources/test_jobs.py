"""Whole jobs over S3 and archives: reruns, failures, kills, shell commands, outputs and Dask."""

import gzip
import io
import re
import shlex
import signal
import tarfile
import zipfile

import pytest
from support.calls import NOTE_CALL, take_calls
from support.cli import ROOT, wait_for
from support.cluster import Cluster

WORDS = f"""
import os, time
from mrtree import Job, reducers
{NOTE_CALL}
def words(file):
    text = file.text
    note_call(text)
    if text == "bad":
        raise ValueError("a bad one")
    while text == "wait" and not os.path.exists("go"):
        time.sleep(0.01)
    return [(word, 1) for word in text.split()]

job = Job(words, reducers.sum)
"""
LINES = """
from mrtree import Job, reducers
job = Job(lambda line: [('sum', int(line))], reducers.sum, each='line')
"""


def archive(kind, files):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as opened:
            for name, text in files.items():
                opened.writestr(zipfile.ZipInfo(name), text)
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as opened:
            for name, text in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(text)
                opened.addfile(entry, io.BytesIO(text.encode()))
    return file.getvalue()


def downloaded(s3):
    return sorted(request.path.split("/", 2)[2] for request in s3.downloads() if "/in/" in request.path)


def test_the_manuals_recipe_and_its_rerun(bucket, s3, mr):
    page = (ROOT / "docs/sources.md").read_text().replace("s3://my-bucket", bucket)
    mr.write("not_found.py", re.search(r"# not_found.py\n(.*?)```", page, re.DOTALL)[1])
    run, dry_run, shell = (shlex.split(line) for line in re.findall(r"^\$ mrtree (.*)", page, re.MULTILINE))
    line = b'10.0.0.1 - - [1/Jan/2025:00:00:00 +0000] "GET %b HTTP/1.1" 404 0\n'
    old = gzip.compress(line % b"/a" * 2)
    s3.put(f"{bucket}/logs/1.log.gz", old)
    s3.put(f"{bucket}/logs/2.log", line % b"/b")

    def logs_read():
        return sorted(it.path.rpartition("/")[2] for it in s3.downloads() if "/logs/" in it.path)

    mr(*run)
    assert s3.objects(bucket)["reports/not-found.csv"].split()[1:] == [b"/a,2", b"/b,1"]
    assert logs_read() == ["1.log.gz", "2.log"]
    mr(*dry_run)
    assert logs_read() == []
    s3.put(f"{bucket}/logs/3.log", line % b"/a")
    mr(*run)
    assert s3.objects(bucket)["reports/not-found.csv"].split()[1:] == [b"/a,3", b"/b,1"]
    assert logs_read() == ["3.log"]
    mr(*shell)
    assert int(s3.objects(bucket)["sizes/1.log.gz.txt"]) == len(old)
    assert logs_read() == ["1.log.gz"]
    mr(*shell)
    assert [it for it in s3.requests if it.method == "PUT"] == logs_read() == []
    stored = b"".join(path.read_bytes() for path in mr.state.rglob("*") if path.is_file())
    assert s3.env["AWS_SECRET_ACCESS_KEY"].encode() not in stored


@pytest.mark.slow
def test_a_killed_job_resumes_and_writes_nothing_until_it_is_complete(bucket, s3, mr):
    mr.write("job.py", WORDS)
    for name, text in {"a": "one", "b": "two", "c": "wait"}.items():
        s3.put(f"{bucket}/in/{name}", text)
    options = "-j", 1, "--leaf-size", 1, "--name", "job", "-o", f"{bucket}/out.txt"
    process = mr.start("run", "job.py", f"{bucket}/in", *options)
    wait_for(lambda: "wait" in take_calls(mr))
    wait_for(lambda: mr.status("job")["inputs"]["done"] == 2)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert "out.txt" not in s3.objects(bucket)
    s3.downloads()
    mr.write("go")
    mr("resume", "job")
    assert (take_calls(mr), downloaded(s3)) == (["wait"], ["in/c"])
    assert s3.objects(bucket)["out.txt"].split() == [b"one", b"1", b"two", b"1", b"wait", b"1"]
    assert f"{bucket}/in/b" in mr("why", "job", "two").stdout


def test_an_object_that_changes_during_the_run_fails_alone(bucket, s3, mr):
    mr.write("job.py", WORDS)
    s3.put(f"{bucket}/in/a", "one")
    s3.put(f"{bucket}/in/b", "old")
    s3.fault = lambda request: s3.put(f"{bucket}/in/b", "new") if request.path.endswith("/b") else None
    done = mr("run", "job.py", f"{bucket}/in/", code=3)
    assert re.search(rf"{bucket}/in/b +changed during the run", done.stderr)
    assert mr.pairs("run", "job.py", f"{bucket}/in/") == [("new", 1), ("one", 1)]
    assert take_calls(mr) == ["one", "new"]


@pytest.mark.parametrize("when", ["listing", "reading"])
def test_refused_credentials_are_one_message(bucket, s3, mr, when):
    for number in range(20):
        s3.put(f"{bucket}/in/{number}", "text")
    s3.fault = lambda it: (when == "listing" or "list-type" not in it.query) and (403, "ExpiredToken")
    done = mr("run", "wordcount", f"{bucket}/in/", "-q", code=1)
    assert done.stderr.count("were refused") == 1
    assert "/in/1" not in done.stderr
    assert "Traceback" not in done.stderr


def test_an_output_never_replaces_an_object_that_is_an_input(bucket, s3, mr):
    s3.put(f"{bucket}/in/a.txt", "one")
    s3.put(f"{bucket}/in/b.txt", "two")
    mr("run", "wordcount", f"{bucket}/in/", "-o", f"{bucket}/in/a.txt", code=2)
    assert s3.objects(bucket)["in/a.txt"] == b"one"
    for _ in range(2):
        mr("run", "wordcount", f"{bucket}/in/", "-o", f"{bucket}/in/out.txt")
        assert s3.objects(bucket)["in/out.txt"].split() == [b"one", b"1", b"two", b"1"]


@pytest.mark.parametrize("kind", ["zip", "tgz"])
def test_each_member_has_its_own_reuse_and_blame(mr, kind):
    mr.write("job.py", WORDS)
    files = {"a.txt": "one", "d/b.txt": "bad", "d/c.txt": "two", "skipped.md": "no"}
    mr.write(f"in/x.{kind}", archive(kind, files))
    mr.write(f"in/y.{kind}", archive(kind, files)[:-9])
    command = "run", "job.py", "in", "--members", "--include", "*.txt", "--name", "job"
    done = mr(*command, code=3)
    assert re.search(rf"in/x.{kind}/d/b.txt +ValueError", done.stderr)
    assert re.search(rf"in/y.{kind} .*truncated", done.stderr)
    assert sorted(take_calls(mr)) == ["bad", "one", "two"]
    (mr.folder / f"in/y.{kind}").unlink()
    mr.write(f"in/x.{kind}", archive(kind, files | {"d/b.txt": "now good"}))
    assert mr.pairs(*command) == [("good", 1), ("now", 1), ("one", 1), ("two", 1)]
    assert take_calls(mr) == ["now good"]
    assert f"in/x.{kind}/d/c.txt" in mr("why", "job", "two").stdout
    shell = "run", "--map", "echo {/} $(cat {})", f"in/x.{kind}", "--members", "--include", "c.*"
    assert mr(*shell).stdout == "c.txt two\n"
    assert mr("run", "--map", "cat", *shell[3:]).stdout == "two"
    assert not list(mr.state.rglob("c.txt"))


@pytest.mark.slow
def test_dask_hosts_read_objects_and_members_without_the_jobs_folder(bucket, s3, mr, tmp_path_factory):
    pytest.importorskip("distributed")
    numbers = "".join(f"{number}\n" for number in range(30_000))
    s3.put(f"{bucket}/in/large.txt", numbers)
    s3.put(f"{bucket}/in/packed.gz", gzip.compress(numbers.encode()))
    s3.put(f"{bucket}/in/a.tgz", archive("tgz", {"large.txt": numbers, "small.txt": "7\n"}))
    mr.write("job.py", LINES)
    command = "run", "job.py", f"{bucket}/in/", "--members", "--split-size", "64K"
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), workers=2)
    try:
        assert mr.pairs(*command, *cluster.options) == [("sum", 3 * sum(range(30_000)) + 7)]
    finally:
        cluster.close()
    s3.downloads()
    assert mr.pairs(*command) == [("sum", 3 * sum(range(30_000)) + 7)]
    assert downloaded(s3) == []


def test_a_split_member_is_found_again_after_it_moves_in_its_tar(mr):
    numbers = "".join(f"{number}\n" for number in range(60_000))
    mr.write("job.py", LINES)
    command = "run", "job.py", "a.tgz", "--members", "--split-size", "64K"
    mr.write("a.tgz", archive("tgz", {"large": numbers}))
    assert mr.pairs(*command) == [("sum", sum(range(60_000)))]
    mr.write("a.tgz", archive("tgz", {"before": "7\n", "large": numbers}))
    mr.write("job.py", LINES.replace("int(line)", "-int(line)"))
    assert mr.pairs(*command) == [("sum", -7 - sum(range(60_000)))]


def test_a_repaired_archive_is_resumed_as_its_members_and_a_renamed_one_is_not_mapped(mr):
    mr.write("job.py", WORDS)
    whole = archive("zip", {"a": "one", "b": "two"})
    mr.write("in/x.zip", whole[:-9])
    mr("run", "job.py", "in", "--members", "--name", "job", code=3)
    mr.write("in/x.zip", whole)
    assert (mr.pairs("resume", "job"), take_calls(mr)) == ([("one", 1), ("two", 1)], ["one", "two"])
    (mr.folder / "in/x.zip").rename(mr.folder / "in/y.zip")
    assert mr.pairs("run", "job.py", "in", "--members", "--name", "job") == [("one", 1), ("two", 1)]
    assert take_calls(mr) == []


def test_a_file_that_is_yielded_as_a_value_has_its_current_name(mr):
    job = "Job(lambda file: [(file.text, file)], lambda key, files: files[0].name)"
    mr.write("job.py", f"from mrtree import Job\njob = {job}")
    path = mr.write("in/old", "text")
    assert mr.pairs("run", "job.py", "in") == [("text", "in/old")]
    path.rename(path.with_name("new"))
    assert mr.pairs("run", "job.py", "in") == [("text", "in/new")]
