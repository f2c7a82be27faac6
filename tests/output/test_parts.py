"""Compressed and sharded files, and encoding in workers: the bytes depend on the rows alone."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pytest

from mrtree.blocks.codec import BlockRef, encode
from mrtree.errors import MrtreeError, UsageError
from mrtree.output import Destination, ResultRows, files, parts

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECOMPRESS = {"gz": gzip.decompress, "zst": zstd.decompress, "bz2": bz2.decompress, "xz": lzma.decompress}


def records(count=300):
    dice = random.Random(count)
    texts = ('é,"\n=' + "word " * dice.choice([1, 5, 40]) for _ in range(count))
    return [
        {"id": n, "text": text, "score": n / 8} | ({"late": "x"} if n > 250 else {})
        for n, text in enumerate(texts)
    ]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A function that stores rows in blocks of random sizes, writes them, and returns the files' bytes."""
    for name, size in (
        ("_PART_BYTES", 3000),
        ("_TASK_BYTES", 6000),
        ("_SMALL_RESULT", 0),
        ("_SMALL_RESULT_OTHERWISE", 0),
    ):
        monkeypatch.setattr(parts, name, size)

    def write(name, values, keys=None, seed=0, workers=None, **options):
        dice, store, run, start = random.Random(seed), {}, [], 0
        shape, keys = ("pairs", keys) if keys else ("records", [None] * len(values))
        while start < len(values):
            stop = min(start + dice.choice([1, 7, 60]), len(values))
            store[id := b"%d" % start] = encode(keys[start:stop], values[start:stop])[0]
            run.append(BlockRef(id, stop - start, len(store[id])))
            start = stop

        def in_workers(function, tasks):
            write.tasks += len(tasks := list(tasks))
            return (
                pickle.loads(pickle.dumps(function(pickle.loads(pickle.dumps(it)), store))) for it in tasks
            )

        helpers = workers and parts.EncodingWorkers(in_workers, 3, workers == "local")
        to = Destination(str(tmp_path / name), shape=shape, **options)
        to.write(ResultRows.of(tuple(run), store, shape), helpers)
        paths = sorted(tmp_path.glob(name.replace("{shard}", "*")))
        assert not list(tmp_path.rglob(".mrtree*"))
        return [path.read_bytes() for path in paths]

    write.tasks = 0
    return write


@pytest.mark.parametrize("shape", ["records", "pairs", "prose"])
@pytest.mark.parametrize("name", ["a.{}", "a.{}.gz", "{{shard}}.{}", "new/{{shard}}.{}.zst"])
def test_the_bytes_depend_on_neither_blocks_nor_workers(write, name, shape):
    values = [it["text"] for it in records()] if shape == "prose" else records()
    keys = None if shape == "records" else [f"k{n:03}" for n in range(len(values))]
    options = {"shard_size": 9000} if "shard" in name else {}
    for format in parts.FORMATS if name.endswith("{}") else parts.FORMATS.keys() - {"parquet"}:
        found = [
            write(name.format(format), values, keys, seed, workers, **options)
            for seed, workers in enumerate([None, "local", "remote"])
        ]
        assert found[0] == found[1] == found[2], format
        assert len(found[0]) > 2 or not options
    assert write.tasks > 50


@pytest.mark.parametrize("suffix", DECOMPRESS)
@pytest.mark.parametrize("count", [0, 300])
def test_a_compressed_file_holds_the_plain_one(write, suffix, count):
    for format in "jsonl", "json", "csv", "pkl":
        [packed] = write(f"a.{format}.{suffix}", records(count), workers="local")
        assert packed and [DECOMPRESS[suffix](packed)] == write(f"a.{format}", records(count))


def test_shards_are_whole_files_near_their_size(write):
    shards = write("{shard}.jsonl", records(), shard_size=4000)
    assert b"".join(shards) == write("all.ndjson", records())[0]
    assert all(3400 < len(shard) <= 4000 for shard in shards[:-1])
    assert [
        row for it in write("{shard}.json", records(), shard_size=4000) for row in json.loads(it)
    ] == records()
    tables = [
        list(csv.reader(io.StringIO(it.decode()))) for it in write("{shard}.csv", records(), shard_size=4000)
    ]
    assert {tuple(table[0]) for table in tables} == {("id", "text", "score", "late")}
    assert [int(row[0]) for table in tables for row in table[1:]] == list(range(300))


@pytest.mark.parametrize("workers", [None, "local"])
def test_no_shard_appears_or_changes_unless_all_can_be_written(write, tmp_path, workers):
    before = write("{shard}.jsonl", records(100), shard_size=4000)
    with pytest.raises(MrtreeError, match=r"'id': -1.*type type"):
        write("{shard}.jsonl", [*records(), {"id": -1, "bad": int}], workers=workers, shard_size=4000)
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == before


def test_parts_are_joined_where_the_system_cannot_copy_a_range(write, monkeypatch):
    expected = write("a.jsonl", records())
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    assert write("a.jsonl", records(), workers="local") == expected


def test_a_killed_writers_folder_is_removed_and_a_live_one_is_not(tmp_path):
    target = str(tmp_path / "a.jsonl")
    with files.staging_folder(target) as folder:
        files.write_atomically(target, [b"x"])
        assert os.path.isdir(folder)
    os.mkdir(folder)
    files.write_new(f"{folder}/file-0", [b"half"])
    Destination(target).check()
    assert os.listdir(tmp_path) == ["a.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "a.parquet.gz"}, "compressed already"),
        ({"path": "a.gz"}, "names no format"),
        ({"path": "{shard}/a.csv"}, "in the file's name"),
        ({"shard_size": 5}, "needs numbered files"),
        ({"path": "a.jsonl", "raw_cells": True}, "for CSV and TSV"),
        ({"path": "{shard}.txt", "shape": "raw"}, "written as it is"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Destination(**options)


def test_raw_cells_have_no_protective_quote(write):
    rows = [{"=a": "=1+1", "b": "+44 20"}, {"=a": 1, "b": "@x"}]
    assert write("a.csv", rows, raw_cells=True) == [b"=a,b\n=1+1,+44 20\n1,@x\n"]


def test_half_an_emoji_is_written_as_its_escape(write):
    pq = pytest.importorskip("pyarrow.parquet")
    assert write("a.csv", [1, 2], ["a\ud83d", "\ude00 caf\udce9"]) == [
        b"key,value\na\\ud83d,1\n\\ude00 caf\xe9,2\n"
    ]
    rows = [{"t\ud83d": "\udca9", "in": {"list": ["a\ud83d"]}}]
    for format in "csv", "jsonl", "json":
        assert "udca9" in write(f"a.{format}", rows)[0].decode()
    table = pq.read_table(io.BytesIO(write("a.parquet", rows)[0]))
    assert table.to_pylist() == [{"t\\ud83d": "\\udca9", "in": {"list": ["a\\ud83d"]}}]


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.jsonl.zst", "a.csv", "a.csv.gz", "a.csv.zst", "{shard}.parquet"]
)
@pytest.mark.parametrize("library", ["pandas", "polars", "duckdb"])
def test_other_programs_read_the_records_back(write, tmp_path, name, library):
    module = pytest.importorskip(library)
    if library == "pandas" and name.endswith(".zst"):
        pytest.importorskip("zstandard")
    rows = [{"late": None} | row for row in records()]
    write(name, rows, workers="local", **({"shard_size": 9000} if "shard" in name else {}))
    format, path = name.split(".")[1], str(tmp_path / name.replace("{shard}", "*"))
    if library == "duckdb":
        found = module.sql(f"from '{path}'").to_arrow_table().to_pylist()
    elif library == "polars":
        more = {} if format == "parquet" else {"infer_schema_length": None}
        found = getattr(module, "read_ndjson" if format == "jsonl" else f"read_{format}")(
            path, **more
        ).to_dicts()
    else:
        read = {
            "jsonl": lambda: module.read_json(path, lines=True, precise_float=True),
            "csv": lambda: module.read_csv(path),
        }
        frame = read.get(format, lambda: module.read_parquet(tmp_path))()
        found = frame.astype(object).where(frame.notna(), None).to_dict("records")
    assert found == rows


MOMENT = datetime(2024, 1, 2, 3, tzinfo=UTC)
TYPED = {
    "struct<a: int64, b: list<element: struct<c: date32[day]>>>": [
        {"a": 1, "b": [{"c": date(2024, 1, 2)}]},
        {"a": None, "b": []},
    ],
    "decimal128(38, 3)": [Decimal("-12345678901234567890.5"), Decimal("0.001"), 7],
    "list<element: list<element: double>>": [[[1, 2.5]], [[], None]],
    "uint64": [2**64 - 1, 0],
    "time64[us]": [time(1, 2, 3, 4)],
    "duration[us]": [timedelta(days=-1, microseconds=5)],
    "struct<at: timestamp[us, tz=UTC], raw: binary>": [{"at": MOMENT, "raw": b"\xff"}],
    "null": [None],
}


@pytest.mark.parametrize("type", TYPED)
def test_records_keep_their_types_in_parquet(write, type):
    pq = pytest.importorskip("pyarrow.parquet")
    rows = [{"x": value} for value in [*TYPED[type], None] for _ in range(40)]
    table = pq.read_table(io.BytesIO(write("a.parquet", rows, workers="local")[0]))
    assert (str(table.schema.types[0]), table.to_pylist()) == (type, rows)


def test_numpy_and_pandas_values_are_typed_and_mixed_ones_become_json(write):
    pq, pd = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pandas")
    vector, exact = np.arange(4, dtype=np.float32)[::2], pd.Timestamp("2024-01-02T03:04:05.000000006")
    columns = {
        "vector": ([vector, vector], "list<element: float>", [[0, 2], [0, 2]]),
        "wider": ([vector, [0.1]], "list<element: double>", [[0, 2], [0.1]]),
        "matrix": ([np.eye(1, dtype=np.uint8), None], "list<element: list<element: int64>>", [[[1]], None]),
        "moment": ([exact, pd.NaT], "timestamp[ns]", [exact, None]),
        "series": ([pd.Series({"a": 1}), pd.NA], "struct<a: int64>", [{"a": 1}, None]),
        "codes": ([{404: {3, 1}}, None], "struct<404: list<element: int64>>", [{"404": [1, 3]}, None]),
        "mixed": ([{"a": 1}, {"a": "1"}], "string", ['{"a":1}', '{"a":"1"}']),
        "inexact": ([Decimal("0.1"), 0.5], "string", ["0.1", "0.5"]),
        "empty": ([{}, {}], "string", ["{}", "{}"]),
    }
    rows = [{name: column[0][at] for name, column in columns.items()} for at in (0, 1)]
    table = pq.read_table(io.BytesIO(write("a.parquet", rows)[0]))
    found = {name: (str(table[name].type), table[name].to_pylist()) for name in columns}
    assert found == {name: column[1:] for name, column in columns.items()}


def test_no_records_give_a_parquet_file_that_every_reader_takes(write, tmp_path):
    duckdb, pd, pl = map(pytest.importorskip, ("duckdb", "pandas", "polars"))
    write("a.parquet", [])
    path = tmp_path / "a.parquet"
    assert len(pd.read_parquet(path)) == len(pl.read_parquet(path)) == len(duckdb.sql(f"from '{path}'")) == 0
