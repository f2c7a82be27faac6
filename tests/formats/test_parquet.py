import datetime
import gzip
from decimal import Decimal

import duckdb
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reading import arguments, open_item, outcome, ranges_of

from mrtree.errors import CallError
from mrtree.formats import Scratch, parquet

ROWS = [{"n": n, "word": f"w{n % 7}"} for n in range(100)]


@pytest.fixture
def write(save):
    def write(rows, name="a.parquet", **options):
        table = pa.Table.from_pylist(rows) if isinstance(rows, list) else rows
        pq.write_table(table, path := save(name), **options)
        return path

    return write


def test_values_keep_their_types(write):
    row = {
        "n": 2**62,
        "x": 0.1,
        "price": Decimal("1.10"),
        "day": datetime.date(2024, 2, 29),
        "at": datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.UTC),
        "tags": ["a", None],
        "inner": {"k": b"\xff"},
        "none": None,
    }
    assert arguments(write([row])) == arguments(write([row], "no-suffix"), split_size=1) == [row]


def test_a_file_is_split_by_row_group_and_any_rows_can_be_read(write):
    path = write(ROWS, row_group_size=10)
    assert [(it.line, it.lines) for it in ranges_of(path, "record", 1)] == [
        (n, 10) for n in range(1, 100, 10)
    ]
    assert outcome(path, "record", 500) == (list(enumerate(ROWS, 1)), [])
    [whole] = ranges_of(path, "record", 1 << 20)
    batches = open_item(path, "record", whole, 15, 32).batches
    assert [pair for it in batches for pair in zip(it.offsets, it.arguments, strict=True)] == list(
        enumerate(ROWS)
    )[15:32]


def test_a_large_row_group_is_decoded_once_for_all_the_tasks_of_a_worker(write, monkeypatch):
    monkeypatch.setattr(parquet, "_IN_MEMORY", 200)
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 8)
    starts, tables = [], parquet._tables
    monkeypatch.setattr(parquet, "_tables", lambda *it: starts.append(1) or tables(*it))
    [whole], scratch = ranges_of(path := write(ROWS), "record", 1), Scratch()

    def rows(first, stop):
        batches = open_item(path, "record", whole, first, stop, scratch=scratch).batches
        return [record for batch in batches for record in batch.arguments]

    for first, stop in (0, 3), (3, 30), (29, 30), (50, 56), (56, None), (99, None):
        assert rows(first, stop) == ROWS[first:stop]
    assert len(starts) == 1
    assert rows(5, 20) == ROWS[5:20]


def test_a_row_group_is_known_by_the_content_of_the_wanted_columns(write):
    edited = [*ROWS[:55], {"n": -1, "word": ROWS[55]["word"]}, *ROWS[56:]]
    paths = write(ROWS, row_group_size=50), write(edited, "b.parquet", row_group_size=50)
    for columns, same in ((), [True, False]), (("word",), [True, True]):
        old, new = (ranges_of(path, "record", 1, columns=columns) for path in paths)
        assert [a.digest == b.digest for a, b in zip(old, new, strict=True)] == same


def test_columns_are_chosen_and_ordered(write):
    path = write(ROWS[:2], "year=2024/a.parquet")
    assert list(arguments(path, columns=("word", "year", "n"))[1].items()) == [
        ("word", "w1"),
        ("year", 2024),
        ("n", 1),
    ]
    assert arguments(path, split_size=1, columns=("year",)) == [{"year": 2024}] * 2
    with pytest.raises(CallError, match="--columns names 'w', but its columns are n, word, year"):
        outcome(path, columns=("w",))


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_folders_become_columns(tmp_path, writer):
    rows = [
        {"n": 1, "year": 2023, "city": "São Paulo/SP"},
        {"n": 2, "year": 2024, "city": None},
        {"n": 3, "year": 2024, "city": "01234"},
    ]
    folder = tmp_path / "run=7" / "table"
    folder.parent.mkdir()
    if writer == "pandas":
        pandas.DataFrame(rows).to_parquet(folder, partition_cols=["year", "city"])
    elif writer == "polars":
        polars.DataFrame(rows).write_parquet(folder, partition_by=["year", "city"])
    else:
        duckdb.from_arrow(pa.Table.from_pylist(rows)).write_parquet(
            str(folder), partition_by=["year", "city"]
        )
    found = [record for path in folder.rglob("*.parquet") for record in arguments(path, split_size=1)]
    assert sorted(found, key=lambda record: record["n"]) == rows


def test_equal_files_in_other_folders_have_other_layouts(write):
    [a], [b] = (ranges_of(write(ROWS, f"k={k}/a.parquet"), "record", 1) for k in "ab")
    assert (a.digest == b.digest, a.layout == b.layout) == (True, False)


def test_a_value_that_python_cannot_hold_costs_only_its_row(write):
    words = pa.array([b"a", b"b", b"\xff"]).view(pa.string())
    good, bad = outcome(write(pa.table({"at": pa.array([0, 2**62, 0], pa.timestamp("us")), "word": words})))
    assert good == [(1, {"at": datetime.datetime(1970, 1, 1), "word": "a"})]
    assert [(line, why.split(":")[0][-6:]) for line, why in bad] == [(2, "n 'at'"), (3, "'word'")]


def test_odd_but_sound_files(write, save):
    assert arguments(write(pa.table({"n": pa.array([], pa.int64())})), split_size=1) == []
    assert arguments(write(pa.table([[1], [2]], ["a", "a"]))) == [{"a": 1, "a.1": 2}]
    assert arguments(save("a.parquet.gz", gzip.compress(write(ROWS).read_bytes())), split_size=1) == ROWS
    assert arguments(save("a.csv", "PAR1,PAR2\n1,2\n")) == [{"PAR1": "1", "PAR2": "2"}]


def test_damage_is_never_an_empty_or_short_file(write, save):
    data = write(ROWS).read_bytes()
    for damaged in b"", bytes(len(data)), data[:-9], data[:8] + bytes(200) + data[208:]:
        with pytest.raises(CallError, match="damaged"):
            outcome(save("b.parquet", damaged), split_size=1)


@pytest.mark.parametrize(
    "each, reading, message",
    [
        ("line", {}, 'is a Parquet file, not text; read it with each="record"'),
        ("record", {"skip": 1}, "is Parquet, to which --skip does not apply"),
    ],
)
def test_parquet_is_not_read_as_text(write, each, reading, message):
    with pytest.raises(CallError, match=message):
        outcome(write(ROWS), each, **reading)


@pytest.mark.parametrize("split_size", [None, 1])
def test_a_named_range_index_of_pandas_is_a_column(save, split_size):
    frame = pandas.DataFrame({"v": [7] * 5}, pandas.RangeIndex(101, 111, 2, name="id"))
    frame.to_parquet(path := save("a.parquet"), row_group_size=2)
    assert arguments(path, split_size=split_size) == frame.reset_index().to_dict("records")
    assert len({it.digest for it in ranges_of(path, "record", 1)}) == 3
