"""The workloads as a careful person writes them without mrtree.

    python peers.py PEER WORKLOAD WORKERS OUTPUT INPUT...

An INPUT is a folder, a table, or a `.txt` file that lists files. The inputs are cut into 16 batches. A worker
folds a whole batch into one dict; the parent merges those in order as they arrive, and writes sorted JSON
Lines. Pool, joblib and dask.bag run the very same functions. "pool-tuned" is the Pool script after an hour
with a profiler: it reads bytes without a buffer, and rows as lists.
"""

import csv
import io
import os
import sys
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise

import orjson

BATCHES = 16


def walk(folder):
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (f"{parent}/{name}" for name in sorted(names))


def listed(source):
    return walk(source) if os.path.isdir(source) else read(source).splitlines()


def file_batches(sources):
    paths = [path for source in sources for path in listed(source)]
    return [paths[len(paths) * n // BATCHES : len(paths) * (n + 1) // BATCHES] for n in range(BATCHES)]


def line_batches(inputs):
    [path] = inputs
    size = os.path.getsize(path)
    cuts = []
    with open(path, "rb") as file:
        for number in range(BATCHES):
            file.seek(size * number // BATCHES)
            file.readline()  # the header, or the rest of a line
            cuts.append(file.tell())
    return [(path, start, end) for start, end in pairwise([*cuts, size])]


def read(path):
    with open(path) as file:
        return file.read()


def read_quickly(path):
    with open(path, "rb", buffering=0) as file:
        return file.read().decode()


def read_lines(path, start, end):
    with open(path, "rb") as file:
        file.seek(start)
        return io.TextIOWrapper(io.BytesIO(file.read(end - start)), "utf-8", newline="")


def wordcount(paths, read=read):
    counts = Counter()
    for path in paths:
        counts.update(read(path).split())
    return counts


def tiny(paths, read=read):
    return {"sum": sum(int(read(path)) for path in paths)}


def table(batch):
    tenths = defaultdict(int)
    for record in csv.DictReader(read_lines(*batch), ["station", "temperature"]):
        tenths[record["station"]] += round(float(record["temperature"]) * 10)
    return tenths


def table_tuned(batch):
    tenths = defaultdict(int)
    for station, temperature in csv.reader(read_lines(*batch)):
        tenths[station] += round(float(temperature) * 10)
    return tenths


def index(paths, read=read):
    postings = defaultdict(list)
    for path in paths:
        name = os.path.basename(path)
        for word in set(read(path).split()):
            postings[word].append(name)
    return postings


# How a workload is cut, what is done with a batch, and what a key's total starts as.
JOBS = {
    "wordcount": (file_batches, wordcount, int),
    "tiny": (file_batches, tiny, int),
    "table": (line_batches, table, int),
    "index": (file_batches, index, list),
}
TUNED = {work.__name__: partial(work, read=read_quickly) for work in (wordcount, tiny, index)}
TUNED["table"] = table_tuned


def pool(work, batches, workers):
    from multiprocessing import Pool

    with Pool(workers) as processes:
        yield from processes.imap(work, batches)


def joblib(work, batches, workers):
    from joblib import Parallel, delayed

    return Parallel(workers, return_as="generator")(map(delayed(work), batches))


def dask_bag(work, batches, workers):
    from dask import bag, delayed

    # Without `traverse=False`, dask would look for tasks in every path of every batch.
    parts = [delayed(lambda batch: [work(batch)])(delayed(batch, traverse=False)) for batch in batches]
    return bag.from_delayed(parts).compute(scheduler="processes", num_workers=workers, chunksize=1)


def duckdb(workload, path, workers):
    import duckdb

    names = ["count", "sum", "min", "max", "mean"] if workload == "stats" else ["sum"]
    columns = ", ".join(f"{name}(temperature)" for name in names)
    reader = "read_parquet" if path.endswith(".parquet") else "read_csv"
    query = f"select station, {columns} from {reader}(?) group by station"
    rows = duckdb.connect(config={"threads": workers}).execute(query, [path]).fetchall()
    if workload == "stats":
        return {station: dict(zip(names, values, strict=True)) for station, *values in rows}
    return dict(rows)


def answer(peer, workload, workers, inputs):
    if peer == "duckdb":
        return duckdb(workload, *inputs, workers)
    cut, work, zero = JOBS[workload]
    run = {"pool": pool, "pool-tuned": pool, "joblib": joblib, "dask.bag": dask_bag}[peer]
    totals = defaultdict(zero)
    for part in run(TUNED[workload] if peer == "pool-tuned" else work, cut(inputs), workers):
        for key, value in part.items():
            totals[key] += value
    return totals


def main(peer, workload, workers, output, *inputs):
    totals = answer(peer, workload, int(workers), inputs)
    with open(output, "wb") as file:
        for key in sorted(totals):
            file.write(orjson.dumps({"key": key, "value": totals[key]}, option=orjson.OPT_APPEND_NEWLINE))


if __name__ == "__main__":
    main(*sys.argv[1:])
