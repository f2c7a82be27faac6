from mrtree import Job


def keep(doc):
    if len(doc["text"]) > 1000:
        yield {**doc, "words": doc["text"].count(" ") + 1}


job = Job(keep, each="record", emits="records")
