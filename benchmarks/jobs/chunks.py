import polars as pl

from mrtree import Job, reducers


def temperatures(chunk):
    table = pl.read_csv(chunk.bytes, schema={"station": pl.String, "temperature": pl.Float64})
    return table.group_by("station").agg(pl.col("temperature").sum()).iter_rows()


job = Job(mapper=temperatures, each="chunk", reducer=reducers.sum)
