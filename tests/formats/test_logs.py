"""Logs with a hole at the start, and compressed files that are cut like plain ones."""

import bz2
import gzip
import lzma
import random

import pytest
from support.reading import arguments, left_out, open_item, outcome, ranges_of

from mrtree import formats
from mrtree.errors import CallError
from mrtree.sources import compression

chance = random.Random(0)
LINES = [f"GET /{chance.getrandbits(200):x}" for _ in range(8000)]
LOG = "".join(f"{line}\n" for line in LINES).encode()
SIZE = 50_000


def identities(ranges):
    return [(it.digest, it.layout, it.line, it.lines) for it in ranges]


@pytest.mark.parametrize("zeros", [1, 5000, 128 * 1024, 1 << 36])
def test_leading_zero_bytes_are_counted_and_move_no_cut(save, zeros):
    path = save("holed.log")
    with path.open("wb") as file:
        file.seek(zeros)
        file.write(LOG)
    assert identities(ranges_of(path, "line", SIZE)) == identities(
        ranges_of(save("a.log", LOG), "line", SIZE)
    )
    for size in None, SIZE:
        assert arguments(path, "line", size) == LINES
        assert left_out(path, "line", size) == {"leading zero byte": zeros}


def test_a_hole_stays_out_of_a_log_that_was_compressed_or_holds_nothing_else(save):
    path = save("a.log.2.gz", gzip.compress(bytes(300_000) + b'{"a": 1}\n'))
    assert outcome(path, "record", SIZE) == ([(1, {"a": 1})], [])
    assert outcome(save("a.log", bytes(300_000)), "line", SIZE) == ([], [])


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    "each, data",
    [("line", LOG[:-1]), ("chunk", LOG), ("record", b"Title\n\nverb,n\n" + LOG.replace(b" ", b","))],
    ids=["line", "chunk", "record"],
)
def test_a_compressed_file_has_the_ranges_of_the_plain_one_under_any_name(save, compress, each, data):
    data = data[:60_000]
    plain, packed = save("a.log", data), save("b.3", compress(data[:999]) + compress(data[999:]))
    assert ranges_of(packed, each, 20_000) == ranges_of(plain, each, 20_000)
    shown = (lambda chunk: chunk.bytes) if each == "chunk" else (lambda it: it)
    assert list(map(shown, arguments(packed, each, 20_000))) == list(
        map(shown, arguments(plain, each, 20_000))
    )


@pytest.fixture
def inflations(monkeypatch):
    """Count how often a file is inflated from its start."""
    started, decompressed = [], compression.decompressed
    monkeypatch.setattr(compression, "decompressed", lambda *it: started.append(1) or decompressed(*it))
    return started


def lines_of(path, range, scratch, first=0, stop=None):
    opened = open_item(path, "line", range, first, stop, scratch=scratch)
    return [line for batch in opened.batches for line in batch.arguments]


def test_other_workers_read_the_ranges_that_splitting_kept(save, tmp_path, inflations):
    path, folder = save("a.gz", gzip.compress(LOG)), str(tmp_path / "scratch")
    ranges = ranges_of(path, "line", SIZE, scratch=formats.Scratch(folder))
    parts = [lines_of(path, range, formats.Scratch(folder)) for range in reversed(ranges)]
    assert [line for part in reversed(parts) for line in part] == LINES
    assert len(inflations) == 1


def test_past_the_budget_a_worker_inflates_forwards_and_a_retry_costs_nothing(save, tmp_path, inflations):
    path, budget = save("a.gz", gzip.compress(LOG)), 128 * 1024
    scratch = formats.Scratch(str(tmp_path / "scratch"), budget)
    ranges = ranges_of(path, "line", SIZE, scratch=scratch)
    kept = [it for it in (tmp_path / "scratch/ranges").iterdir() if it.name != "used"]
    assert 0 < sum(it.stat().st_size for it in kept) <= budget
    kept[0].write_bytes(b"torn")
    for range in ranges:
        assert lines_of(path, range, scratch) == LINES[range.line - 1 :][: range.lines]
        assert lines_of(path, range, scratch, 3, 4) == [LINES[range.line + 2]]
    assert len(inflations) == 2
    assert lines_of(path, ranges[3], scratch, 0, 1) == [LINES[ranges[3].line - 1]]


def test_a_truncated_archive_gives_no_range(save):
    with pytest.raises(CallError, match="truncated"):
        ranges_of(save("a.gz", gzip.compress(LOG)[:-20]), "line", SIZE)


def test_a_chunk_says_how_much_it_holds(save):
    [range] = ranges_of(save("a.log", "ab\n" * 1200), "chunk", SIZE)
    assert (range.lines, range.chunk_lines, range.stop - range.start) == (1, 1200, 3600)
