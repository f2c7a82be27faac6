import pyarrow as pa

from mrtree import Job, reducers


def sums(batch):
    table = pa.table(batch).group_by("station", use_threads=False).aggregate([("temperature", "sum")])
    return zip(table["station"].to_pylist(), table["temperature_sum"].to_pylist(), strict=True)


job = Job(sums, reducers.sum, each="arrow")
