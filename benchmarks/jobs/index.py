from mrtree import Job, reducers


def postings(file):
    path = str(file.path)
    for word in set(file.text.split()):
        yield word, path


job = Job(mapper=postings, reducer=reducers.collect)
