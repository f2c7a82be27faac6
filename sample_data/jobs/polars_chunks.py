"""Passengers by route, for a CSV file of any size: polars sums each chunk, and mrtree the sums. Needs polars.

mrtree run sample_data/jobs/polars_chunks.py sample_data/sailings.csv
"""

import polars as pl

from mrtree import Job, reducers


def passengers(chunk):
    # Types are given, since polars would otherwise guess them anew from each chunk.
    types = {"route": pl.String, "passengers": pl.Int64}
    table = pl.read_csv(chunk.bytes, columns=list(types), schema_overrides=types)
    return table.group_by("route").agg(pl.col("passengers").sum()).iter_rows()


job = Job(mapper=passengers, each="chunk", reducer=reducers.sum, key_names=("route",))
