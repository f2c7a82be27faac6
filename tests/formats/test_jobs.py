"""The formats through the real command."""

import csv
import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cli import wait_for
from support.s3 import Server

ROWS = [{"city": ["Oslo", "Köln", "New York"][n % 3], "kg": n * 7 % 31 - 5} for n in range(300)]
STATS = "--set", "by=city", "--set", "of=kg"


@pytest.fixture
def tables(mr):
    """Write one table in every format."""
    with (mr.folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([ROWS[0], *map(dict.values, ROWS)])
    mr.write("a.csv.gz", gzip.compress((mr.folder / "a.csv").read_bytes()))
    mr.write("a.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS))
    pq.write_table(pa.Table.from_pylist(ROWS), mr.folder / "a.parquet", row_group_size=70)
    book = openpyxl.Workbook()
    for row in [ROWS[0], *map(dict.values, ROWS)]:
        book.active.append(list(row))
    book.save(mr.folder / "a.xlsx")
    return ["a.csv", "a.csv.gz", "a.jsonl", "a.parquet", "a.xlsx"]


def test_one_table_in_any_format_and_place_gives_the_same_stats(mr, tables):
    server = Server()
    try:
        mr.env |= server.env
        bucket = server.new_bucket("tables")
        with zipfile.ZipFile(mr.folder / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name in tables:
                archive.write(mr.folder / name, name)
                server.put(f"{bucket}/{name}", (mr.folder / name).read_bytes())

        def stats(*inputs):
            return dict(mr.pairs("run", "stats", *inputs, *STATS, "--split-size", "1K", "-j", "1", "--fresh"))

        once = stats(tables[0])
        assert once["Oslo"]["sum"] == sum(row["kg"] for row in ROWS[::3])
        fivefold = {key: it | {"count": 5 * it["count"], "sum": 5 * it["sum"]} for key, it in once.items()}
        assert stats(*tables) == stats("all.zip", "--members") == stats(f"{bucket}/") == fivefold
    finally:
        server.close()


def test_arrow_batches_blame_one_row_in_every_format(mr, tables):
    job = """
        from mrtree import Job, reducers

        def total(batch):
            if 300 in batch["kg"].to_pylist():
                raise ValueError("too heavy")
            yield "kg", sum(batch["kg"].to_pylist())

        job = Job(total, reducers.sum, each="arrow", batch=64)
    """
    mr.write("job.py", job)
    mr.write("b.csv", "city,kg\nOslo,1\n\nRome,300\nBonn,2\n")
    done = mr("run", "job.py", *tables, "b.csv", "--tolerate", "1")
    assert json.loads(done.stdout)["value"] == 5 * sum(row["kg"] for row in ROWS) + 3
    assert "b.csv:4" in done.stderr


def test_lines_that_are_left_out_are_counted_on_every_run(mr):
    mr.write("a.csv", "Loads\n\ncity,kg\n" + "Oslo,1\n" * 400 + "city,kg\nRome,2\n")
    mr.write("b.csv", b"\0\0\0city,kg\rRome,3\r\r")
    counts = {"title line": 1, "empty line": 2, "repeated header": 1, "leading zero byte": 3}
    for _ in range(2):
        done = mr("run", "stats", "a.csv", "b.csv", *STATS, "--split-size", "1K")
        assert "1 repeated header" in done.stderr
        assert mr.status(mr.status()[0]["id"])["tallies"] == counts


def test_a_flag_that_cannot_apply_stops_the_job(mr):
    assert (
        "--sheet is for the records"
        in mr("run", "wordcount", mr.write("a.txt"), "--sheet", "x", code=2).stderr
    )


@pytest.mark.parametrize(
    "name, module, extra", [("a.parquet", "pyarrow", "parquet"), ("a.xlsx", "python_calamine", "excel")]
)
def test_a_missing_extra_is_named(mr, tables, name, module, extra):
    mr.write(f"without/{module}.py", "raise ImportError")
    path = f"{mr.folder / 'without'}:{mr.env.get('PYTHONPATH', '')}"
    done = mr("run", "stats", name, *STATS, env={"PYTHONPATH": path}, code=1)
    assert f"pip install 'mrtree[{extra}]'" in done.stderr


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
def test_a_killed_run_keeps_the_ranges_that_it_mapped(mr, tables, name):
    job = """
        import os, time
        from mrtree import Job, reducers

        def weigh(record):
            print(file=open("calls", "a"))
            if os.path.getsize("calls") == 250:
                time.sleep(600)
            yield "kg", int(record["kg"])

        job = Job(weigh, reducers.sum, each="record")
    """
    mr.write("job.py", job)
    calls, command = mr.write("calls"), ("run", "job.py", name, "--split-size", "500", "-j", "1")
    process = mr.start(*command)
    wait_for(lambda: calls.stat().st_size == 250)
    process.terminate()
    process.wait()
    assert mr.pairs(*command) == [("kg", sum(row["kg"] for row in ROWS))]
    assert calls.stat().st_size < 250 + 150


def test_the_size_of_arrow_batches_is_part_of_a_result(mr, tables):
    mr.write("job.py", "import mrtree\njob = mrtree.Job(lambda batch: [(0, len(batch))], each='arrow')")
    for size, lengths in (128, [128, 128, 44]), (200, [200, 100]):
        assert [length for _, length in mr.pairs("run", "job.py", "a.parquet", "--batch", size)] == lengths
