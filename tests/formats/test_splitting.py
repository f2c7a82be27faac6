import csv
import gzip
import io
import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.reading import arguments, open_item, outcome, ranges_of

from mrtree.errors import CallError
from mrtree.formats import framing
from mrtree.formats.batches import BadRecord
from mrtree.formats.header import Header
from mrtree.formats.rows import CsvReader
from mrtree.sources import inputs

SPECTRUM = Path(__file__).parents[3] / "shared/outside/csv-spectrum"
quick = settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

cells = st.text('ab ,;"\n\r\té\u2028', max_size=5)
junk = st.lists(
    st.sampled_from([b"a", b",", b",", b'"', b'"', b"\n", b"\n", b"\r", b" ", b"\xff"]), max_size=40
)


def every_size(path):
    return [None, *range(1, path.stat().st_size + 2)]


@quick
@given(
    st.lists(st.tuples(cells.map("x".__add__), cells), max_size=4),
    st.sampled_from(",;\t§"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back_at_every_split_size(save, rows, delimiter, quoting):
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter, quoting=quoting).writerows([("k", "v"), *rows])
    path = save("a.csv", written.getvalue())
    for size in every_size(path):
        assert arguments(path, split_size=size, delimiter=delimiter) == [{"k": k, "v": v} for k, v in rows]


@quick
@given(junk, st.sampled_from(["record", "line"]), st.integers(1, 9))
def test_any_bytes_give_the_same_records_and_failures_at_every_split_size(
    save, monkeypatch, body, each, block
):
    path = save("a.csv", b"k,v\n1,2\n" + b"".join(body))
    whole = outcome(path, each, delimiter=",")
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "BLOCK", block)
        for size in every_size(path):
            assert outcome(path, each, size, delimiter=",") == whole


@settings(quick, max_examples=400)
@given(junk, st.sampled_from([("k",), ("k", "v"), ("k", None), (None, "v")]), st.booleans())
def test_the_bulk_paths_agree_with_reading_row_by_row(body, names, spaced):
    piece = b"".join(body) + b"\n"
    table = CsvReader(Header(",", names, spaced, 0), None)
    rows = framing.Quoting(",", len(names), spaced).rows(piece)
    records = list(map(table.record, rows))
    batch = table.parse(piece, 0)
    assert batch.arguments == [record for record in records if type(record) is dict]
    assert [why for _, why in batch.bad] == [record.why for record in records if type(record) is BadRecord]


@quick
@given(junk, st.integers(1, 12))
def test_ranges_tile_the_file_and_count_its_lines(save, body, size):
    data = b"x\n" + b"".join(body)
    ranges = ranges_of(save("a.log", data), "line", size)
    assert (ranges[0].start, ranges[-1].stop) == (0, len(data))
    assert all(a.stop == b.start and a.line + a.lines == b.line for a, b in pairwise(ranges))
    assert sum(range.lines for range in ranges) == len(io.BytesIO(data).readlines())


@quick
@given(junk, st.integers(1, 12))
def test_chunks_are_the_same_from_an_archive_and_from_ranges(save, body, size):
    data = b"k,v\n1,2\n" + b"".join(body)
    plain, packed = save("a.csv", data), save("a.csv.gz", gzip.compress(data))
    chunks = [
        [chunk.bytes for chunk in arguments(path, "chunk", size, delimiter=",")] for path in (plain, packed)
    ]
    assert chunks[0] == chunks[1]
    assert all(chunk.startswith(b"k,v\n") for chunk in chunks[0])
    assert b"".join(chunk[4:] for chunk in chunks[0]) == data[4:].removesuffix(b"\n") + b"\n"


@pytest.mark.skipif(not SPECTRUM.is_dir(), reason="csv-spectrum is not beside the checkout")
def test_csv_spectrum_at_every_split_size():
    tables = sorted(SPECTRUM.glob("csvs/*.csv"))
    assert tables
    for path in tables:
        expected = json.loads((SPECTRUM / "json" / f"{path.stem}.json").read_text())
        for size in every_size(path):
            assert arguments(path, split_size=size) == expected, (path.name, size)


@pytest.mark.parametrize("name, each", [("a.log", "line"), ("a.csv", "record"), ("a.csv", "chunk")])
def test_an_appended_file_keeps_every_range_but_the_last(save, name, each):
    rows = "n,note\n" + "".join(f'{n},"two\nlines"\n' for n in range(200))
    before = ranges_of(save(name, rows), each, 100)
    after = ranges_of(save(name, rows + "200,more\n" * 50), each, 100)
    assert len(before) > 20
    assert after[: len(before) - 1] == before[:-1]


def test_a_new_header_changes_every_range(save):
    old, new = (ranges_of(save("a.csv", f"{names}\n1,2\n3,4\n"), "record", 1) for names in ("a,b", "b,a"))
    assert [range.digest for range in old] == [range.digest for range in new]
    assert all(a.layout != b.layout for a, b in zip(old, new, strict=True))


@pytest.mark.parametrize("edited", ["1\nX\n3\n", "1\n"])
def test_a_range_whose_bytes_changed_fails_before_any_call(save, edited):
    ranges = ranges_of(save("a.log", "1\n2\n3\n"), "line", 1)
    with pytest.raises(CallError, match="changed during the run"):
        open_item(save("a.log", edited), "line", ranges[1])


@pytest.mark.parametrize(
    "name, content, reading",
    [
        ("a.json", b'[{"a": "1"}]', {}),
        ("a.csv", "a\n1\n".encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", b"a\r1\r", {}),
    ],
)
def test_what_cannot_be_split_is_read_whole(save, name, content, reading):
    path = save(name, content)
    assert ranges_of(path, "record", 1, **reading) is None
    assert arguments(path, **reading) == [{"a": "1"}]


def test_a_single_byte_encoding_is_split(save):
    path = save("a.csv", "größe;n\né;1\nü;2\n".encode("cp1252"))
    assert len(ranges_of(path, "record", 1, encoding="cp1252")) == 2
    assert arguments(path, split_size=1, encoding="cp1252") == [
        {"größe": "é", "n": "1"},
        {"größe": "ü", "n": "2"},
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("each", ["line", "record", "chunk"])
@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf"])
def test_an_empty_file_has_no_calls(save, name, each, content):
    path = save(name, content)
    assert outcome(path, each) == outcome(path, each, 1) == ([], [])


@pytest.mark.parametrize("size", [None, 1, 50, 1000])
@pytest.mark.parametrize("block", [7, 64, 4096])
def test_a_line_over_the_limit_costs_only_itself(save, monkeypatch, size, block):
    monkeypatch.setattr(framing, "LIMIT", 100)
    monkeypatch.setattr(inputs, "BLOCK", block)
    path = save("a.log", f"a\n{'b' * 100}\n{'c' * 101}\nd\n{'e' * 999}")
    good, bad = outcome(path, "line", size)
    assert good == [(1, "a"), (2, "b" * 100), (4, "d")]
    assert bad == [(3, framing.TOO_LONG), (5, framing.TOO_LONG)]
    chunks, bad = outcome(path, "chunk", size)
    assert "".join(chunk.text for _, chunk in chunks) == f"a\n{'b' * 100}\nd\n"
    assert len(bad) == 2


def test_an_unclosed_quote_is_followed_no_further_than_the_limit(monkeypatch):
    monkeypatch.setattr(framing, "LIMIT", 1000)
    blocks = iter([b'1,"open\n', *[b"2,shut\n" * 10] * 1000])
    framer = framing.Framer(blocks, framing.Quoting(",", 2, False))
    assert framer.take(1) == b'1,"open\n'
    assert len(list(blocks)) > 980
