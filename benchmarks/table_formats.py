"""Reading Parquet and compressed tables. Run as a script, this is the Pool program to compare with."""

import sys
from collections.abc import Callable
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import orjson

ROW_GROUP = 125_000


def _parquet(bench: Any) -> Path:
    import pyarrow.csv
    import pyarrow.parquet

    def make(path: Path, rows: int) -> None:
        table = pyarrow.csv.read_csv(bench.data.table())
        pyarrow.parquet.write_table(table, path, row_group_size=min(ROW_GROUP, 1 + rows // 8))

    return bench.data._find("row-groups.parquet", bench.data.scaled(5_000_000), make)


def _race(bench: Any, title: str, entrants: dict[str, Any], target: float) -> Any:
    from benchmarks import races

    return races.run(bench, races.Race(title, entrants, target, figures=lambda traces: []))


def parquet_records(bench: Any) -> Any:
    from benchmarks.measure import ANSWER

    path = _parquet(bench)
    pool = [sys.executable, "-P", __file__, str(bench.workers), ANSWER, path]
    entrants = {"pool": pool, "mrtree": bench.job("table.py", path)}
    return _race(bench, "Sum by key of a Parquet file, record by record", entrants, 1.0)


def gzip_records(bench: Any) -> Any:
    import gzip

    plain = bench.data.table()

    def make(path: Path, rows: int) -> None:
        path.write_bytes(gzip.compress(plain.read_bytes(), 6))

    packed = bench.data._find("packed.csv.gz", bench.data.scaled(5_000_000), make)
    entrants = {"plain file": bench.job("table.py", plain), "mrtree": bench.job("table.py", packed)}
    return _race(bench, "Sum by key of one .csv.gz file, record by record", entrants, 1.3)


def parquet_memory(bench: Any) -> Any:
    from benchmarks.measure import ANSWER, Invalid, watched
    from benchmarks.results import MB, Figure, Result

    def make(path: Path, rows: int) -> None:
        """Rows of 1 KB that do not compress, in groups of 1 GB, which is more than the memory allowed."""
        import random

        import pyarrow
        import pyarrow.parquet

        dice = random.Random("documents")
        block = pyarrow.table({"body": [dice.randbytes(512).hex() for _ in range(1000)]})
        table = pyarrow.concat_tables([block] * (rows // 1000))
        pyarrow.parquet.write_table(table, path, 1_000_000, use_dictionary=False, compression="none")

    rows = 1000 * bench.data.scaled(2_100)
    path = bench.data._find("documents.parquet", rows, make)
    with bench.scratch() as folder:
        trace = watched(bench.job("table_formats.py", path), folder)
        if orjson.loads((folder / ANSWER).read_bytes())["value"] != 1024 * rows:
            raise Invalid("the lengths of the documents do not add up")
    figures = [Figure("time", trace.seconds, "s"), Figure("memory", trace.memory / MB, "MB", 500)]
    return Result(f"Every record of a {path.stat().st_size / MB:,.0f} MB Parquet file", figures=figures)


WORKLOADS: dict[str, Callable[[Any], Any]] = {
    "parquet-records": parquet_records,
    "parquet-memory": parquet_memory,
    "gzip-records": gzip_records,
}


def _sums(path: str, group: int) -> dict[str, int]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(path).read_row_group(group, use_threads=False)
    total: dict[str, int] = {}
    for row in table.to_pylist():
        key = row["station"]
        total[key] = total.get(key, 0) + round(float(row["temperature"]) * 10)
    return total


def _pool(workers: str, answer: str, path: str) -> None:
    import pyarrow.parquet

    total: dict[str, int] = {}
    groups = range(pyarrow.parquet.read_metadata(path).num_row_groups)
    with Pool(int(workers)) as pool:
        for part in pool.imap(partial(_sums, path), groups):
            for key, value in part.items():
                total[key] = total.get(key, 0) + value
    with open(answer, "wb") as file:
        file.writelines(orjson.dumps({"key": key, "value": total[key]}) + b"\n" for key in sorted(total))


if __name__ == "__main__":
    _pool(*sys.argv[1:])
