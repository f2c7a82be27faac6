"""For each word, the files that hold it, in input order."""

from itertools import chain

from mrtree import File, Job, reducers, source
from mrtree.jobs.wordcount import texts


def postings(file: File) -> dict[str, str]:
    return dict.fromkeys(chain.from_iterable(map(str.split, texts(file))), str(source().path))


job = Job(mapper=postings, reducer=reducers.collect, key_names=("word",))
