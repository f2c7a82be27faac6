"""Reading Parquet and compressed tables."""

import gzip
import random
from pathlib import Path

import orjson

from benchmarks import races
from benchmarks.measure import ANSWER, Bench, Command, Invalid, watched
from benchmarks.results import MB, Figure, Result


def _race(bench: Bench, title: str, entrants: dict[str, Command], target: float) -> Result:
    return races.run(bench, races.Race(title, entrants, target, figures=lambda traces: []))


def parquet_records(bench: Bench) -> Result:
    races.need("pyarrow")
    path = bench.data.parquet()
    entrants = {"pool": bench.record_peer("rows", path, ANSWER), "mrtree": bench.job("table.py", path)}
    return _race(bench, "Sum by key of a Parquet file, record by record", entrants, 1.0)


def parquet_stats(bench: Bench) -> Result:
    races.need("pyarrow", "duckdb")
    path = bench.data.parquet()
    entrants = {
        "duckdb": bench.peer("duckdb", "stats", path),
        "mrtree": bench.mrtree("stats", path, "--set=by=station", "--set=of=temperature"),
    }
    return _race(bench, "Count, sum, min, max and mean by key of a Parquet file", entrants, 2.0)


def gzip_records(bench: Bench) -> Result:
    plain = bench.data.table()

    def make(path: Path, rows: int) -> None:
        path.write_bytes(gzip.compress(plain.read_bytes(), 6))

    packed = bench.data.find("packed.csv.gz", bench.data.scaled(5_000_000), make)
    entrants = {"plain file": bench.job("table.py", plain), "mrtree": bench.job("table.py", packed)}
    return _race(bench, "Sum by key of one .csv.gz file, record by record", entrants, 1.3)


def _write_documents(path: Path, rows: int) -> None:
    """Write rows of 1 KB that do not compress, in groups of 1 GB, which is more than the memory allowed."""
    import pyarrow.parquet

    dice = random.Random("documents")
    block = pyarrow.table({"body": [dice.randbytes(512).hex() for _ in range(1000)]})
    table = pyarrow.concat_tables([block] * (rows // 1000))
    pyarrow.parquet.write_table(table, path, 1_000_000, use_dictionary=False, compression="none")


def parquet_memory(bench: Bench) -> Result:
    races.need("pyarrow")
    rows = 1000 * bench.data.scaled(2_100)
    path = bench.data.find("documents.parquet", rows, _write_documents)
    with bench.scratch() as folder:
        trace = watched(bench.job("body_length.py", path), folder)
        if orjson.loads((folder / ANSWER).read_bytes())["value"] != 1024 * rows:
            raise Invalid("the lengths of the documents do not add up")
    figures = [Figure("time", trace.seconds, "s"), Figure("memory", trace.memory / MB, "MB", 500)]
    return Result(f"Every record of a {path.stat().st_size / MB:,.0f} MB Parquet file", figures=figures)


WORKLOADS = {
    "parquet-records": parquet_records,
    "parquet-stats": parquet_stats,
    "parquet-memory": parquet_memory,
    "gzip-records": gzip_records,
}
