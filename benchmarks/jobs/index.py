import os

from mrtree import Job, reducers


def postings(file):
    name = os.path.basename(file.name)
    for word in set(file.text.split()):
        yield word, name


job = Job(mapper=postings, reducer=reducers.collect)
