from mrtree import Job, reducers


def length(record):
    yield "characters", len(record["body"])


job = Job(length, reducers.sum, each="record")
