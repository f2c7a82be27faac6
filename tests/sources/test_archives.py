"""`--members`: the files in zip and tar archives."""

import gzip
import io
import os
import random
import tarfile
import zipfile

import pytest

from mrtree.errors import CallError
from mrtree.sources import compression, inputs, members
from mrtree.sources.file import File, finish

FILES = {"z.txt": b"last\n", "d/b.md": b"b" * 3000, "d.txt": b"", "d/é/" + "long" * 40: b"long\n"}
KINDS = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz"]


def pack(kind, files):
    """The bytes of an archive. `files` is a dict, or a list of pairs."""
    file, pairs = io.BytesIO(), files.items() if isinstance(files, dict) else files
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in pairs:
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    else:
        with tarfile.open(fileobj=file, mode="w:" + kind[4:]) as archive:
            for name, data in pairs:
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def contents(files):
    """The bytes of each listed file, or the cause of its failure."""

    def content(file):
        try:
            return file if isinstance(file, str) else file.bytes
        except CallError as error:
            return str(error)

    return {name: content(file) for name, file in files.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_members_are_listed_like_the_unpacked_folder(save, listed, kind):
    files = {**FILES, ".hidden": b"x", "d/.git/config": b"x"}
    for name, data in files.items():
        save(f"unpacked/{name}", data)
    for archive in f"a.{kind}", "no-suffix":
        save(archive, pack(kind, {f"./{name}": data for name, data in files.items()}))
        for options in {}, {"hidden": True}, {"include": "*.txt"}, {"exclude": "d"}, {"include": "d/*.md"}:
            expected = contents(listed("unpacked", **options)).items()
            found = contents(listed(archive, members=True, **options))
            assert list(found.items()) == [
                (name.replace("unpacked", archive), data) for name, data in expected
            ]


def test_other_files_stay_inputs_and_documents_stay_whole(save, listed):
    for name in "in/a.zip", "in/b.docx", "in/skipped.zip":
        save(name, pack("zip", {"x.txt": b"x", "y.md": b"y"}))
    save("in/c.txt")
    save("in/d.md")
    found = listed("in", members=True, exclude="skipped.zip", include=["*.txt", "*.docx"])
    assert list(found) == ["in/a.zip/x.txt", "in/b.docx", "in/c.txt"]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_member_keeps_its_stamp_while_others_change(save, listed, kind):
    name = f"a.{kind}"
    save(name, pack(kind, {"changed": b"one", "kept": b"same"}))
    changed, kept = listed(name, members=True).values()
    assert inputs.current(kept.name).stamp == kept._stamp
    assert inputs.Input(kept.name, kept.name, kept._stamp, kept._input._sources).head == b"same"
    save(name, pack(kind, {"added": b"x" * 999, "changed": b"two", "kept": b"same"}))
    _, changed_now, kept_now = listed(name, members=True).values()
    assert kept_now._stamp[:5] == kept._stamp[:5]
    assert changed_now._stamp[:5] != changed._stamp[:5]
    assert (changed_now.text, kept_now.text) == ("two", "same")
    with pytest.raises(CallError, match="changed during the run"):
        _ = changed.text
    assert inputs.stat([f"{name}/none", "none/x"]).errors == {0: "is not in its archive", 1: os.strerror(2)}


def test_a_compressed_tar_is_inflated_once_for_all_workers(save, listed, tmp_path, monkeypatch):
    inflations, decompressed = [], compression.decompressed
    monkeypatch.setattr(
        compression, "decompressed", lambda *args: inflations.append(1) or decompressed(*args)
    )
    save("a.tgz", pack("tar.gz", {f"{number}": b"%d" % number for number in range(20)}))
    files = listed("a.tgz", members=True)
    assert list(listed("a.tgz", members=True)) == list(files)
    for scratch, expected in (".scratch", 1), (".scratch", 1), (".other-host", 2), (".other-host", 2):
        worker = inputs.Sources(str(tmp_path / scratch))
        for name, file in files.items():
            assert inputs.Input(name, name, file._stamp, worker).head.decode() == name.removeprefix("a.tgz/")
        assert len(inflations) == expected


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_large_member_is_read_by_range(save, listed, kind):
    data = random.Random(0).randbytes(5 << 20)
    save(f"a.{kind}", pack(kind, {"before": b"x", "large.bin": data}))
    file = listed(f"a.{kind}", members=True)[f"a.{kind}/large.bin"]
    for start in 4_000_000, 17:
        with file._input.open(start, start + 100) as part:
            assert part.read() == data[start : start + 100]
    path = file.path
    assert (path.name, path.read_bytes()) == ("large.bin", data)
    finish(file)
    assert not path.exists()


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_name_never_leads_outside(save, listed, sources, tmp_path, kind):
    save(f"a.{kind}", pack(kind, {"../../up": b"x", "d/../../up": b"x", f"{tmp_path}/absolute": b"y"}))
    files = listed(f"a.{kind}", members=True)
    assert not [name for name in files if ".." in name.split("/") or "//" in name]
    assert sorted(map(str, contents(files).values())) == ["b'y'", *["its name leads out of the archive"] * 2]
    assert files[f"a.{kind}{tmp_path}/absolute"].path.is_relative_to(tmp_path / ".scratch")
    assert not (tmp_path / "absolute").exists()


def test_links_and_repeated_names_in_a_tar(tmp_path, listed):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, kind, target, data in [
            ("a", tarfile.REGTYPE, "", b"old"),
            ("hard-link", tarfile.LNKTYPE, "a", b""),
            ("symbolic-link", tarfile.SYMTYPE, str(tmp_path / "a.tar"), b""),
            ("pipe", tarfile.FIFOTYPE, "", b""),
            ("a", tarfile.REGTYPE, "", b"new"),
        ]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.size = kind, target, len(data)
            archive.addfile(entry, io.BytesIO(data))
    assert contents(listed("a.tar", members=True)) == {"a.tar/a": b"new", "a.tar/hard-link": b"old"}


def test_inflation_past_the_limit_fails_before_it_is_done(save, listed, monkeypatch):
    monkeypatch.setattr(members, "FREE_SIZE", 1 << 20)
    files = {"bomb": bytes(8 << 20), "fine": b"x"}
    save("a.zip", pack("zip", files))
    save("b.tgz", pack("tar.gz", files)[:-2000])  # the cut is never reached
    found = contents(listed("a.zip", "b.tgz", members=True))
    assert found.pop("a.zip/fine") == b"x"
    assert {name: "times its compressed size" in why for name, why in found.items()} == {
        "a.zip/bomb": True,
        "b.tgz": True,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_archive_never_passes_for_a_shorter_one(save, listed, sources, kind):
    chance = random.Random(1)
    files = {f"{number}": chance.randbytes(6000) for number in range(5)}
    whole = pack(kind, files)
    end = 5 * 6656 if kind == "tar" else len(whole) - 1  # a tar's padding holds nothing
    cuts = [0, 1, 512, 6656, 2 * 6656, end, *(chance.randrange(end) for _ in range(8))]
    damaged = [whole[:cut] for cut in cuts] + [bytes(len(whole)), bytes(10240)]
    damaged += [whole[:cut].ljust(len(whole), b"\0") for cut in (512, 6656, 7000)]
    damaged.append(whole[:6656] + bytes(6656) + whole[2 * 6656 :])
    for number, data in enumerate(damaged):
        save(f"{number}.{kind}", data)
        found = contents(listed(f"{number}.{kind}", members=True))
        failures = [why for why in found.values() if isinstance(why, str)]
        assert failures, number
        assert all("damaged" in why or "truncated" in why for why in failures), failures
        assert len(found) in (1, 5)


def test_a_zip_cut_after_a_zip_inside_it_is_damaged(save, listed):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner.zip", pack("zip", FILES))
    save("a.zip", file.getvalue()[:-30])
    assert "truncated" in listed("a.zip", members=True)["a.zip"]


def test_an_empty_archive_is_empty(save, listed):
    save("a.zip", pack("zip", {}))
    save("b.tgz", pack("tar.gz", {}))
    assert listed("a.zip", "b.tgz", members=True, allow_empty=True) == {}


@pytest.mark.parametrize("kind", [*KINDS[:3], "v7"])
def test_an_archive_is_not_text_but_keeps_its_bytes(save, kind):
    data = pack(kind.replace("v7", "tar"), {"a": b"text"})
    if kind == "v7":  # the old format has no magic
        header = data[:148] + b" " * 8 + data[156:257] + bytes(255)
        data = header[:148] + b"%06o\0 " % sum(header) + header[156:] + data[512:]
    file = File(save("archive", data), "latin-1")
    for read in lambda: file.text, file.open:
        with pytest.raises(CallError, match="pass --members"):
            read()
    assert file.bytes == file.path.read_bytes() == file.open("rb").read() == data


def test_a_compressed_member_is_decompressed(save, listed):
    save("a.zip", pack("zip", {"log.gz": gzip.compress(b"text")}))
    assert listed("a.zip", members=True)["a.zip/log.gz"].text == "text"
