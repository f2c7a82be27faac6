"""Object stores, against a real S3 server and a real web server."""

import functools
import gzip
import http.server
import io
import random
import sys
import tarfile
import threading
import zipfile

import pytest

from mrtree.errors import CallError, MrtreeError, UsageError
from mrtree.output import remote
from mrtree.sources import inputs
from mrtree.sources.file import File, finish, listed_files

KEYS = ["d/a.txt", "d/b.md", "d/sub/c.txt", "d/z [1] é+%20?.txt"]
LARGE = random.Random(0).randbytes(6 << 20)


def texts(files):
    return {name: file if isinstance(file, str) else file.text for name, file in files.items()}


def test_objects_prefixes_globs_and_filters(bucket, s3, listed):
    for key in [*KEYS, "d/.secret", "d/.git/config", "d/_SUCCESS", "d/empty/", "d2/other.txt"]:
        s3.put(f"{bucket}/{key}", "" if key.endswith("/") else key)
    a, b, c, z = KEYS
    for arguments, options, expected in [
        (["d"], {}, KEYS),
        (["d/"], {"hidden": True}, ["d/.git/config", "d/.secret", "d/_SUCCESS", *KEYS]),
        ([z, "d/sub", "d"], {}, [z, c, a, b]),
        (["d/*.txt"], {}, [a, z]),
        (["d/s*"], {}, [c]),
        (["*/**/[co]*.txt"], {}, [c, "d2/other.txt"]),
        (["d/.s*"], {}, ["d/.secret"]),
        (["d"], {"include": "*.txt", "exclude": "sub"}, [a, z]),
        (["d"], {"never": [f"{bucket}/{b}"]}, [a, c, z]),
    ]:
        files = listed(*(f"{bucket}/{it}" for it in arguments), **options)
        assert list(texts(files).items()) == [(f"{bucket}/{key}", key) for key in expected]
    for argument, message in (
        ("nothing", "no such object"),
        ("d/*.pdf", "nothing matches"),
        ("e/", "no inputs"),
    ):
        with pytest.raises(MrtreeError, match=message):
            listed(f"{bucket}/{argument}")


def test_a_long_listing_comes_in_pages_and_gives_the_stamps(bucket, s3, listed):
    names = [f"{bucket}/d/{number:05}" for number in range(2100)]
    for name in names:
        s3.put(name, "x")
    files = listed(bucket)
    assert list(files) == names
    assert [("list-type" in request.query) for request in s3.requests] == [True] * 3
    assert files[names[7]]._stamp == inputs.current(names[7]).stamp


def test_the_stamp_follows_the_content_alone(bucket, s3):
    url, stamps = f"{bucket}/a", []
    for data in "one", "one", "two":
        s3.put(url, data)
        stamps.append(inputs.current(url).stamp)
    assert stamps[0] == stamps[1] != stamps[2]


def test_a_large_object_is_read_by_range(bucket, s3, listed):
    s3.put(f"{bucket}/large", LARGE)
    [file] = listed(bucket).values()
    with file._input.open(3_000_000, 3_000_100) as part:
        assert part.read() == LARGE[3_000_000:3_000_100]
    assert [request.range for request in s3.downloads()] == ["bytes=3000000-3000099"]
    assert b"".join(file._input.blocks()) == LARGE
    assert len(s3.downloads()) <= 5


def test_an_object_that_changes_or_goes_fails_alone(bucket, s3, listed):
    for key, data in {"changed": "old", "gone": "x", "kept": "x", "large": LARGE, "shrunk": LARGE}.items():
        s3.put(f"{bucket}/{key}", data)
    changed, gone, kept, large, shrunk = listed(bucket).values()
    streams = [file.open("rb") for file in (large, shrunk)]
    assert [stream.read(10) for stream in streams] == [LARGE[:10]] * 2
    s3.put(changed.name, "new")
    s3.delete(gone.name)
    s3.put(large.name, LARGE[::-1])
    s3.put(shrunk.name, "x")
    for read in lambda: changed.text, lambda: gone.path, streams[0].read, streams[1].read:
        with pytest.raises(CallError, match=r"(changed|deleted) during the run"):
            read()
    assert kept.text == "x"


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (500, "InternalError"), "drop"])
def test_throttling_and_dropped_connections_are_retried(bucket, s3, listed, fault):
    s3.put(f"{bucket}/a", "some text")
    faults = iter([fault, None, fault, None])
    s3.fault = lambda request: next(faults)
    assert texts(listed(bucket)) == {f"{bucket}/a": "some text"}
    assert len(s3.requests) == 4


def test_a_fault_of_the_whole_bucket_blames_no_input(bucket, s3, listed, save, monkeypatch):
    save("m", "s3://no-such-bucket/a\ns3://no-such-bucket/b\n")
    for call in (
        lambda: listed("s3://no-such-bucket/d/"),
        lambda: listed(manifest="m"),
        lambda: remote.check("s3://no-such-bucket/out.csv"),
    ):
        with pytest.raises(MrtreeError, match="the bucket s3://no-such-bucket does not exist"):
            call()
    s3.put(f"{bucket}/a", "x")
    [file] = listed(bucket).values()
    s3.fault = lambda request: (403, "InvalidAccessKeyId")
    for call in lambda: file.text, lambda: inputs.stat([file.name]):
        with pytest.raises(MrtreeError, match="were refused"):
            call()
    s3.fault = lambda request: (403, "AccessDenied")
    assert inputs.stat([file.name]).errors == {0: "access denied"}
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(MrtreeError, match="no credentials for s3://bucket"):
        inputs.stat([file.name])


def test_a_missing_extra_is_named(bucket, listed, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(MrtreeError, match=r"pip install 'mrtree\[s3\]'"):
        listed(bucket)


def test_a_password_in_a_url_is_refused_and_not_repeated(listed):
    with pytest.raises(UsageError, match="holds a password") as refusal:
        listed("ftp://me:hunter2@127.0.0.1/a")
    assert "hunter2" not in str(refusal.value)


def test_small_objects_are_fetched_many_at_once_and_once_each(bucket, s3, sources):
    names = [f"{bucket}/{number}" for number in range(40)]
    for name in names:
        s3.put(name, name)
    packed = inputs.stat(names, None, sources).packed
    together = threading.Barrier(20, timeout=30)
    s3.fault = lambda request: together.wait() and None
    for name, file in zip(names, listed_files(names, None, packed, None, sources), strict=True):
        assert file.text == file.path.read_text() == file.open().read() == name
        finish(file)
    assert len(s3.downloads()) == 40
    assert not together.broken


def test_downloads_that_a_task_began_serve_the_next_task(bucket, s3, sources):
    names = [f"{bucket}/{number}" for number in range(10)]
    for name in names:
        s3.put(name, name)
    packed = inputs.stat(names, None, sources).packed
    together = threading.Barrier(10, timeout=30)
    s3.fault = lambda request: together.wait() and None
    first_task = listed_files(names, None, packed, None, sources)
    assert next(first_task).text == names[0]
    del first_task
    assert [it.text for it in listed_files(names[1:], None, packed[48:], None, sources)] == names[1:]
    assert len(s3.downloads()) == 10


def test_a_connection_that_keeps_dropping_stops_the_job(bucket, s3, listed):
    s3.put(f"{bucket}/a", "some text")
    [file] = listed(bucket).values()
    s3.fault = lambda request: "drop"
    with pytest.raises(MrtreeError, match="the connection broke 5 times"):
        _ = file.text


def test_the_path_of_an_object_is_a_copy_that_lasts_for_the_call(bucket, s3, listed):
    packed = gzip.compress(b"text")
    s3.put(f"{bucket}/d/a.txt.gz", packed)
    [file] = listed(bucket).values()
    path = file.path
    assert (path.name, path.read_bytes(), file.path, file.text) == ("a.txt.gz", packed, path, "text")
    finish(file)
    assert not path.parent.exists()
    assert File(file.name).text == "text"


def test_a_manifest_may_be_a_url_and_hold_urls(bucket, s3, listed, save):
    s3.put(f"{bucket}/d/a", "a")
    s3.put(f"{bucket}/d/list.txt.gz", gzip.compress(f"a\ngone\n{bucket}/d/a\n".encode()))
    expected = {f"{bucket}/d/a": "a", f"{bucket}/d/gone": "no such object"}
    assert texts(listed(manifest=f"{bucket}/d/list.txt.gz")) == expected
    save("relative", "a\ngone\n")
    assert texts(listed(manifest="relative", root=f"{bucket}/d")) == expected
    save("here/b", "b")
    save("here/m", f"{bucket}/d/a\nb\n")
    assert texts(listed(manifest="here/m")) == {f"{bucket}/d/a": "a", "here/b": "b"}
    with pytest.raises(MrtreeError, match=r"cannot read the manifest .* no such object"):
        listed(manifest=f"{bucket}/none")


def test_remote_archives_are_not_downloaded_to_be_listed_again(bucket, s3, listed):
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("large", LARGE)
        archive.writestr("x.txt", "zip")
    with tarfile.open(fileobj=tarred, mode="w:gz") as archive:
        entry = tarfile.TarInfo("x.txt")
        entry.size = 3
        archive.addfile(entry, io.BytesIO(b"tar"))
    s3.put(f"{bucket}/a.zip", zipped.getvalue())
    s3.put(f"{bucket}/b.tgz", tarred.getvalue())
    files = listed(bucket, members=True, include="*.txt")
    assert texts(files) == {f"{bucket}/a.zip/x.txt": "zip", f"{bucket}/b.tgz/x.txt": "tar"}
    ranges = [it.range.removeprefix("bytes=").split("-") for it in s3.downloads() if it.range]
    assert sum(int(last) - int(first) for first, last in ranges) < len(LARGE) // 10
    assert list(listed(bucket, members=True, include="*.txt")) == list(files)
    assert not s3.downloads()
    assert [File(name).text for name in files] == ["zip", "tar"]


@pytest.mark.parametrize("size", [10, 33 << 20])
def test_an_upload_appears_whole_or_not_at_all(bucket, s3, save, size):
    url, path = f"{bucket}/out/a.bin", str(save("a.bin", b"x" * size))
    remote.check(url)
    assert remote.version(url) is None
    s3.put(url, "old")
    old = remote.version(url)
    s3.fault = lambda it: it.method == "PUT" and "partNumber=1" not in it.query and (403, "AccessDenied")
    with pytest.raises(MrtreeError, match=r"cannot write .* access denied"):
        remote.upload(path, url)
    assert s3.objects(bucket) == {"out/a.bin": b"old"}
    s3.fault = None
    new = remote.upload(path, url)
    assert s3.objects(bucket) == {"out/a.bin": b"x" * size}
    assert remote.versions(f"{bucket}/out") == {url: new} != {url: old}
    remote.remove(url)
    assert s3.objects(bucket) == {}


def test_any_other_fsspec_file_system(tmp_path, save, listed):
    pytest.importorskip("fsspec")
    folder = f"file://{tmp_path}/d"
    version = remote.upload(str(save("new", "a")), f"{folder}/sub/a.txt")
    save("d/b.md", "b")
    assert remote.versions(f"{folder}/sub") == {f"{folder}/sub/a.txt": version}
    assert texts(listed(folder)) == {f"{folder}/b.md": "b", f"{folder}/sub/a.txt": "a"}
    [file] = listed(f"{folder}/*.md").values()
    save("d/b.md", "c!")
    with pytest.raises(CallError, match="changed"):
        _ = file.text


def test_a_web_server(bucket, tmp_path, save, listed):
    save("site/a.txt", "hello")
    save("site/large", LARGE)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            assert texts(listed(f"{site}/a.txt?v=1")) == {f"{site}/a.txt?v=1": "hello"}
            assert File(f"{site}/large").open("rb").read() == LARGE
            with pytest.raises(MrtreeError, match="no such object"):
                listed(f"{site}/none")
            with pytest.raises(UsageError, match="can only be read"):
                remote.check(f"{site}/out.csv")
        finally:
            server.shutdown()
