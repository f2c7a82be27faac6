"""Count words.

mrtree run sample_data/jobs/word_count.py sample_data/docs --top 10
"""

from collections import Counter

from mrtree import Job, reducers


def words(file):
    return Counter(file.text.split())


job = Job(mapper=words, reducer=reducers.sum, key_names=("word",))
