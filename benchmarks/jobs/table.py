from mrtree import Job, reducers


def temperature(record):
    yield record["station"], float(record["temperature"])


job = Job(mapper=temperature, each="record", reducer=reducers.sum)
