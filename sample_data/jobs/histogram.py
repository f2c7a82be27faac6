"""How long words are in each folder: NumPy histograms, summed. Needs numpy.

mrtree run sample_data/jobs/histogram.py sample_data/docs
"""

import numpy as np

from mrtree import Job, reducers

LONGEST = 12  # and longer


def word_lengths(file):
    lengths = np.array([len(word) for word in file.text.split()], dtype=int)
    yield file.path.parent.name, np.bincount(lengths.clip(max=LONGEST), minlength=LONGEST + 1)


job = Job(mapper=word_lengths, reducer=reducers.sum, key_names=("folder",))
