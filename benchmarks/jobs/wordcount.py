from collections import Counter

from mrtree import Job, reducers


def words(file):
    return Counter(file.text.split())


job = Job(mapper=words, reducer=reducers.sum)
