"""The built-in job `extensions`: how many files have each extension. No file is read."""

from mrtree import reducers
from mrtree.job import Job
from mrtree.sources.file import File
from mrtree.worker.context import source


def extension(file: File) -> dict[str, int]:
    suffix = source().path.suffix[1:]
    return {suffix: 1} if suffix else {}


job = Job(mapper=extension, reducer=reducers.sum, key_names=("extension",))
