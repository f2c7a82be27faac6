from mrtree import Job, reducers


def number(file):
    yield "sum", int(file.text)


job = Job(mapper=number, reducer=reducers.sum)
