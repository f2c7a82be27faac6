"""Clean a corpus of JSON Lines, and remove its exact duplicates, keeping the first of each.

mrtree run sample_data/jobs/clean_corpus.py sample_data/corpus -o 'clean/{shard}.parquet'

To clean without removing duplicates, into one file for each input:

mrtree run sample_data/jobs/clean_corpus.py:clean_only sample_data/corpus --map-output 'clean/{rel}'
"""

from hashlib import sha256

from mrtree import Job, reducers


def clean(doc):
    words = doc["text"].split()
    if len(words) >= 5:
        yield {**doc, "text": " ".join(words), "words": len(words)}


def by_text(raw):
    for doc in clean(raw):
        yield sha256(doc["text"].encode(errors="surrogatepass")).hexdigest()[:32], doc


def without_key(digest, doc):
    return doc


clean_only = Job(clean, each="record", emits="records")

# `first` is the first in input order. The records come out in the order of their hashes, which shuffles them.
job = Job(by_text, reducers.first, each="record").then(Job(without_key, emits="records"))
