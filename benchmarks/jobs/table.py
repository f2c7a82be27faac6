from mrtree import Job, reducers


def temperature(record):
    yield record["station"], round(float(record["temperature"]) * 10)


job = Job(mapper=temperature, each="record", reducer=reducers.sum)
