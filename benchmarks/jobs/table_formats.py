from mrtree import Job, reducers


def group_by(batch):
    import pyarrow
    import pyarrow.compute as pc

    tenths = pc.round(pc.multiply(batch["temperature"], 10)).cast("int64")
    sums = pyarrow.table({"station": batch["station"], "tenths": tenths})
    sums = sums.group_by("station", use_threads=False).aggregate([("tenths", "sum")])
    return zip(sums["station"].to_pylist(), sums["tenths_sum"].to_pylist(), strict=True)


def length(record):
    yield "characters", len(record["body"])


grouped = Job(group_by, reducers.sum, each="arrow")
lengths = Job(length, reducers.sum, each="record")
