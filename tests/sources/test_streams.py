import bz2
import gzip
import lzma
import random
import sys

import pytest
from support.reading import arguments, open_item, outcome, stamp_of

from mrtree import formats
from mrtree.errors import CallError
from mrtree.plan.stage import Reading
from mrtree.sources.file import File, listed_file
from mrtree.sources.inputs import Input

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACK = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
LOG = b"".join(b"%d %f\n" % (n, random.Random(n).random()) for n in range(500))
kinds = pytest.mark.parametrize("kind", PACK)


def test_only_a_line_feed_ends_a_line(save):
    path = save("a.log", "\ufeffa\r\n\nb\rc\u2028d\x0c\n last ")
    assert arguments(path, "line") == arguments(path, "line", 1) == ["a", "", "b\rc\u2028d\x0c", " last "]


@pytest.mark.parametrize("encoding, junk", [(None, b"\xe9"), ("cp1252", b"\x81"), ("shift_jis", b"\xff")])
def test_an_undecodable_line_costs_only_itself(save, encoding, junk):
    good, bad = outcome(save("a.log", b"a\n%b\nc\n" % junk), "line", encoding=encoding)
    assert (good, bad) == ([(1, "a"), (3, "c")], [(2, f"not {encoding or 'UTF-8'}; pass --encoding")])


@kinds
def test_joined_members_are_all_read(save, kind):
    packed = PACK[kind](b"a\nb") + PACK[kind](b"") + PACK[kind](b"c\nd\n")
    path = save(f"a.log.{kind.upper()}", packed)
    assert arguments(path, "line") == arguments(save("spool", packed), "line", name="-") == ["a", "bc", "d"]
    assert File(path).text == File(path).open().read() == "a\nbc\nd\n"
    assert File(path).bytes == packed


@kinds
@pytest.mark.parametrize("each", ["line", "record", "chunk"])
def test_an_archive_cut_anywhere_fails_before_any_call(save, kind, each):
    member = PACK[kind](LOG)
    for length in (0, 1, 20, len(member) // 2, len(member) - 1, len(member) + 1, 2 * len(member) - 1):
        with pytest.raises(CallError, match=f"(truncated|damaged) .{kind} archive"):
            open_item(save(f"a.log.{kind}", (member * 2)[:length]), each)


@kinds
def test_a_damaged_later_member_is_not_taken_for_the_end(save, kind):
    member = PACK[kind](LOG)
    with pytest.raises(CallError, match=f"damaged .{kind} archive"):
        _ = File(save(f"a.{kind}", member + b"junk" + member[4:])).text


@pytest.mark.parametrize("stop", [None, 1])
def test_a_large_archive_says_that_it_may_still_fail(save, stop):
    packed = gzip.compress((b"x" * 999 + b"\n") * 10_000, 1)
    assert not open_item(save("small.gz", gzip.compress(LOG)), "line").fallible
    opened = open_item(save("large.gz", packed[:-1]), "line", stop=stop)
    assert opened.fallible
    assert next(opened.batches).arguments[0] == "x" * 999
    with pytest.raises(CallError, match="truncated"):
        list(opened.batches)


@pytest.mark.parametrize("first, stop", [(0, 0), (0, 1), (5, 6), (4999, 5002), (7000, None), (20_000, None)])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_only_the_calls_asked_for_are_given(save, name, first, stop):
    records = [f'{{"n": {n}}}' if n % 5000 else "7" for n in range(10_000)]
    path = save(name, "\n".join(records) if name == "a.jsonl" else f"[{','.join(records)}]")
    batches = list(open_item(path, "record", first=first, stop=stop).batches)
    wanted = range(10_000)[first:stop]
    assert [record["n"] for batch in batches for record in batch.arguments] == [n for n in wanted if n % 5000]
    assert [offset for batch in batches for offset in batch.offsets] == [n for n in wanted if n % 5000]
    assert [offset for batch in batches for offset, _ in batch.bad] == [n for n in wanted if not n % 5000]


def listed(path):
    return listed_file(str(path), str(path), None, stamp_of(path))


def test_a_growing_file_is_read_to_its_listed_size(save):
    path = save("a.log", "a\nb\n")
    files, stamp = [listed(path) for _ in range(3)], stamp_of(path)
    save("a.log", "a\nb\nc\n")
    assert files[0].text == files[1].open().read() == files[2].bytes.decode() == "a\nb\n"
    opened = formats.read(Input("a.log", str(path), stamp), None, "line", Reading(), 0, None, 1, None)
    assert [batch.arguments for batch in opened.batches] == [["a", "b"]]


@pytest.mark.parametrize("content", ["a\n", "x\ny\nz\n"])
def test_a_rewritten_file_fails(save, content):
    path = save("a.log", "a\nb\n")
    file, stamp = listed(path), stamp_of(path)
    save("a.log", content)
    with pytest.raises(CallError, match="changed during the run"):
        _ = file.text
    with pytest.raises(CallError, match="changed during the run"):
        formats.read(Input("a.log", str(path), stamp), None, "line", Reading(), 0, None, 1, None)


@pytest.mark.parametrize("encoding", [None, "utf-16", "utf-16-le"])
def test_a_files_text_has_no_mark_and_plain_line_ends(save, encoding):
    mark = "" if encoding == "utf-16" else "\ufeff"
    file = File(save("a.txt", f"{mark}é\r\nb\rc\n".encode(encoding or "utf-8")), encoding)
    with file.open() as stream:
        assert file.text == stream.read() == "é\nb\nc\n"


def test_a_file_in_another_encoding_names_the_option(save):
    file = File(save("a.txt", b"caf\xe9 "))
    with pytest.raises(CallError, match="not UTF-8 at byte 3; pass --encoding"):
        _ = file.text
    with pytest.raises(CallError, match="not UTF-8; pass --encoding"), file.open() as stream:
        stream.read()
