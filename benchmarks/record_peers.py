"""The Pool scripts that the record benchmarks race against.

python record_peers.py filter WORKERS CORPUS OUT [zlib-ng]
python record_peers.py arrow|rows WORKERS TABLE.parquet OUT.jsonl
"""

import gzip
import os
import sys
from collections import Counter
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import orjson

LEVEL = 6  # mrtree's


def filter_file(task):
    source, target, library = task
    if library == "zlib-ng":
        from zlib_ng.gzip_ng import open as open_gzip
    else:
        open_gzip = gzip.open
    with open_gzip(source, "rb") as file:
        docs = map(orjson.loads, file.read().splitlines())
    with open_gzip(unfinished := f"{target}.tmp", "wb", compresslevel=LEVEL) as file:
        lines = bytearray()
        for doc in docs:
            if len(doc["text"]) > 1000:
                kept = {**doc, "words": doc["text"].count(" ") + 1}
                lines += orjson.dumps(kept, option=orjson.OPT_APPEND_NEWLINE)
        file.write(lines)
    os.replace(unfinished, target)


def filter_corpus(workers, corpus, out, library="zlib"):
    os.makedirs(out)
    tasks = [(path, Path(out, path.name), library) for path in sorted(Path(corpus).iterdir())]
    with Pool(int(workers)) as pool:
        pool.map(filter_file, tasks, chunksize=1)


def sum_row_group(task):
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(task[0]).read_row_group(task[1], use_threads=False)
    sums = table.group_by("station", use_threads=False).aggregate([("temperature", "sum")])
    return dict(zip(sums["station"].to_pylist(), sums["temperature_sum"].to_pylist(), strict=True))


def sum_rows(task):
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(task[0]).read_row_group(task[1], use_threads=False)
    total = {}
    for row in table.to_pylist():
        key = row["station"]
        total[key] = total.get(key, 0) + round(float(row["temperature"]) * 10)
    return total


def sum_table(work, workers, path, out):
    import pyarrow.parquet

    totals = Counter()
    tasks = [(path, group) for group in range(pyarrow.parquet.ParquetFile(path).num_row_groups)]
    with Pool(int(workers)) as pool:
        for sums in pool.imap(work, tasks):
            totals.update(sums)
    with open(out, "wb") as file:
        file.writelines(orjson.dumps({"key": key, "value": totals[key]}) + b"\n" for key in sorted(totals))


if __name__ == "__main__":
    scripts = {"arrow": partial(sum_table, sum_row_group), "rows": partial(sum_table, sum_rows)}
    (scripts | {"filter": filter_corpus})[sys.argv[1]](*sys.argv[2:])
