from xxhash import xxh3_128_hexdigest

from mrtree import Job, reducers


def by_text(doc):
    yield xxh3_128_hexdigest(doc["text"].encode()), doc


job = Job(by_text, reducers.first, each="record").then(Job(lambda digest, doc: doc, emits="records"))
