"""How many files have each extension. No file is read, and one without an extension is not counted."""

from mrtree import File, Job, reducers, source


def extension(file: File) -> dict[str, int]:
    suffix = source().path.suffix[1:]
    return {suffix: 1} if suffix else {}


job = Job(mapper=extension, reducer=reducers.sum, key_names=("extension",))
