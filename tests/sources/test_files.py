"""Local files: their stamps, what a `File` records of its reads, and the compiled system calls."""

import bz2
import gzip
import lzma
import os
import pickle
import random
import sys
import time

import pytest
from xxhash import xxh3_128_digest

from mrtree.blocks.kernel import compiled
from mrtree.deps.reads import BYTES, CONTENT, NAME, PICKLED, STAMP
from mrtree.errors import CallError
from mrtree.sources import compression, folders, inputs, local
from mrtree.sources.file import File, finish, listed_file
from mrtree.sources.stamps import PACKED

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACK = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
TEXT = b"a line\n" * 5000
READS = {
    "text": lambda file: file.text.encode(),
    "bytes": lambda file: file.bytes,
    "stream": lambda file: file.open().read().encode(),
    "path": lambda file: file.path.read_bytes(),
    "content": lambda file: b"".join(file._input.content()),
}


def stamped(path, head_tail=True):
    stamp = inputs.current(str(path)).stamp
    return listed_file(str(path), str(path), None, stamp if head_tail else (*stamp[:5], 0))


def append(path):
    with path.open("ab") as file:
        file.write(b"more\n")


def replace(path):
    status = path.stat()
    path.with_name("new").write_bytes(path.read_bytes())
    os.utime(path.with_name("new"), ns=(status.st_atime_ns, status.st_mtime_ns))
    path.with_name("new").replace(path)


@pytest.mark.parametrize("way", READS)
@pytest.mark.parametrize(
    "change, head_tail, expected",
    [
        (lambda path: path.chmod(0o600), False, b"old\n"),
        (lambda path: os.link(path, path.with_name("link")), True, b"old\n"),
        (append, True, b"old\n"),
        (append, False, b"old\nmore\n"),
        (replace, False, None),
        (lambda path: path.write_bytes(b"new\n"), False, None),
        (lambda path: path.write_bytes(b"o"), False, None),
        (lambda path: path.write_bytes(b"new and longer\n"), True, None),
    ],
)
def test_a_file_that_changes_after_it_is_stamped(save, way, change, head_tail, expected):
    path = save("a", b"old\n")
    file = stamped(path, head_tail)
    change(path)
    if expected:
        assert READS[way](file) == (path.read_bytes() if way == "path" else expected)
        finish(file)
    else:
        with pytest.raises(CallError, match="changed during the run"):
            READS[way](file), finish(file)


def test_an_open_file_is_read_as_it_was_opened(save):
    path = save("a", TEXT)
    with stamped(path, head_tail=False)._input.open() as stream:
        start = stream.read(10)
        append(path)
        save("new", "other").replace(path)
        assert start + stream.read() == TEXT
    with inputs.current(str(path)).open() as stream:
        stream.read(1)
        path.write_bytes(b"OTHER")
        with pytest.raises(CallError, match="changed during the run"):
            stream.read()


def test_a_name_that_is_no_file_gets_its_cause(save, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    names = [str(save("a")), str(tmp_path), str(tmp_path / "pipe"), str(tmp_path / "a/b"), "a\0b"]
    assert inputs.stat(names).errors == {
        1: "is a folder",
        2: "is not a regular file",
        3: "Not a directory",
        4: "embedded null byte",
    }


@pytest.mark.parametrize(
    "name, call, reads, hashed",
    [
        ("a", lambda file: None, 0, None),
        ("a", repr, NAME, None),
        ("a", lambda file: file.name, NAME, None),
        ("a", lambda file: file.path, NAME | STAMP, None),
        ("a", pickle.dumps, NAME | STAMP | PICKLED, None),
        ("a", READS["text"], CONTENT, "text"),
        ("a", READS["stream"], CONTENT, "text"),
        ("a", lambda file: (file.text, file.bytes), CONTENT | BYTES, "text"),
        ("a", lambda file: file.open("rb").read(), BYTES, "text"),
        ("a", lambda file: file.open().readline(), NAME | STAMP, None),
        ("a", lambda file: (it := file.open("rb"), it.seek(20_000), it.read()), NAME | STAMP, None),
        ("a", lambda file: (it := file.open(), it.read(), it.name), NAME | STAMP | CONTENT, "text"),
        ("a", lambda file: (it := file.open(), it.read(), it.fileno()), NAME | STAMP | CONTENT, "text"),
        ("a.gz", READS["text"], CONTENT, "text"),
        ("a.gz", READS["stream"], CONTENT, "text"),
        ("a.gz", READS["bytes"], BYTES, "raw"),
        ("a.gz", lambda file: file.open("rb").read(), NAME | CONTENT, "text"),
        ("a.gz", lambda file: (file.text, file.bytes), NAME | STAMP | CONTENT | BYTES, "raw"),
        ("a.gz", lambda file: file.open().readline(), NAME | STAMP, None),
    ],
)
def test_a_file_records_what_was_read(save, name, call, reads, hashed):
    raw = gzip.compress(TEXT) if name.endswith(".gz") else TEXT
    file = stamped(save(name, raw))
    call(file)
    finish(file)
    assert (file._reads, file._digest) == (
        reads,
        hashed and xxh3_128_digest(raw if hashed == "raw" else TEXT),
    )
    assert not hashed or file._digest == file._input.digest(raw=hashed == "raw")


def test_a_failed_read_ties_the_result_to_the_file(save):
    file = stamped(save("a", b"\xff"))
    with pytest.raises(CallError):
        _ = file.text
    assert file._reads & STAMP


def test_a_file_survives_pickling_also_from_version_0_1(save):
    path = save("a", "text")
    assert pickle.loads(pickle.dumps(stamped(path))).text == "text"
    status, old = path.stat(), File.__new__(File)
    state = {"_name": str(path), "_location": str(path), "_bytes": None, "_text": None, "_encoding": None}
    old.__setstate__((None, state | {"_stamp": (4, status.st_mtime_ns, status.st_ctime_ns, 0)}))
    assert old.text == old.open().read() == "text"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("zeros", [1, 300_000])
def test_leading_zero_bytes_are_left_out_and_counted(save, pack, zeros):
    path = save("a.log", pack(bytes(zeros) + b"a\0\n"))
    for way in "text", "stream":
        file = stamped(path)
        assert (READS[way](file), file._zeros) == (b"a\0\n", zeros)


def test_a_zero_byte_may_start_a_wide_character(save):
    file = File(save("a", "text".encode("utf-16-be")), "utf-16-be")
    assert file.text == file.open().read() == "text"


@pytest.mark.parametrize("kind", PACK)
def test_compression_is_found_by_the_first_bytes(save, kind):
    packed = PACK[kind](TEXT)
    for name in "log.1", "wrong.gz", "wrong.zst":
        file = stamped(save(name, packed))
        assert {READS[way](file) for way in ("text", "stream", "content")} == {TEXT}
        assert file._input.compression == kind
    assert File(save("log.1", packed)).open("rb").read() == packed
    assert File(save("empty", PACK[kind](b""))).text == ""
    with pytest.raises(CallError, match="if it is not compressed, rename it"):
        _ = File(save(f"a.{kind}", "<html>Not found</html>")).text


@pytest.mark.parametrize("kind, without", [*((kind, "nothing") for kind in PACK), ("gz", "isal")])
def test_streams_may_be_cut_into_blocks_anywhere(kind, without, monkeypatch):
    monkeypatch.setitem(sys.modules, without, None)
    parts = [b"x" * 300_000, b"", random.Random(0).randbytes(100), b"y" * compression.BLOCK]
    streams = [PACK[kind](part) for part in parts]
    if kind == "gz":  # with a file name in the header
        streams[2] = streams[2][:3] + b"\x08" + streams[2][4:10] + b"a name\0" + streams[2][10:]
    packed = b"".join(streams)
    for size in 1, 2, 3, 7, 64, 10_000:
        blocks = [packed[:10], *(packed[at : at + size] for at in range(10, len(packed), size))]
        inflated = list(compression.decompressed(blocks, kind))
        assert b"".join(inflated) == b"".join(parts)
        assert all(0 < len(block) <= compression.BLOCK for block in inflated)


@pytest.mark.parametrize("kind", PACK)
def test_zero_bytes_in_place_of_a_stream_are_damage(save, kind):
    stream = PACK[kind](b"line\n")
    hole = bytes(len(stream) | 1)  # xz allows padding in fours
    for data in bytes(4096), hole + stream, stream + hole + stream, stream + hole:
        with pytest.raises(CallError, match="zero bytes"):
            _ = File(save(f"a.{kind}", data)).text
    assert File(save(f"a.{kind}", stream.ljust(10240, b"\0"))).text == "line\n"  # as bsdtar pads it


@pytest.mark.kernel
def test_the_compiled_system_calls_agree_with_their_twins(tmp_path):
    native = compiled("mrtree.sources._files") or pytest.skip("not compiled")
    chance = random.Random(0)
    for prefix in "", "a shared start-":
        folder = tmp_path / f"d{prefix}"
        folder.mkdir()
        assert native.read_folder(str(folder)) == ([], set())
        makers = [lambda it: it.write_bytes(chance.randbytes(chance.choice([0, 1, 5000])))] * 3
        makers += [os.mkdir, os.mkfifo, lambda it: it.symlink_to(chance.choice(["none", __file__]))]
        for _ in range(300):
            name = prefix + "".join(chance.choices("aaaab é\uffff😀\udcff", k=chance.randrange(1, 14)))
            if not os.path.lexists(folder / name):
                chance.choice(makers)(folder / name)
        names, others = native.read_folder(str(folder))
        assert (names, others) == folders.read_folder_in_python(str(folder))
        paths = [*(f"{folder}/{name}" for name in names), "", "a\0b", "\ud800", "x" * 5000]
        packed = native.stat_all(paths)
        assert packed == local.stat_in_python(paths)
        for path, stamp in zip(paths, PACKED.iter_unpack(packed), strict=True):
            at = chance.randrange(6)
            for tried in stamp, (*stamp[:at], stamp[at] + 1, *stamp[at + 1 :]):
                assert native.read_unchanged(path, tried) == local.read_in_python(path, tried)
    with pytest.raises(FileNotFoundError):
        native.read_folder(str(tmp_path / "none"))


def test_stamping_outwaits_the_tick_of_a_fresh_change(save):
    path = save("a")
    assert inputs.current(str(path)).stamp[2] < time.time_ns() - 15_000_000
