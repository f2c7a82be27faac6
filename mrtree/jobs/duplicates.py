"""The built-in job `duplicates`: files with the same bytes.

Only those that share their size with another are read.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mrtree.errors import CallError
from mrtree.job import Job
from mrtree.sources.file import File


class Candidate(NamedTuple):
    """A file that may have a copy. It holds what an edit changes, so that the file is then hashed again."""

    path: str
    device: int
    inode: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> "Candidate":
        return cls(path, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def by_size(file: File) -> Iterator[tuple[int, Candidate]]:
    path = str(file.path)
    status = os.stat(path)
    yield status.st_size, Candidate.of(path, status)


def same_size(size: int, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    # Links to one file are not copies of it: deleting the "other one" could delete the only one.
    files: dict[tuple[int, int], Candidate] = {}
    for candidate in candidates:
        files.setdefault((candidate.device, candidate.inode), candidate)
    if len(files) > 1:
        yield from files.values()


def by_content(size: int, candidate: Candidate) -> Iterator[tuple[str, str]]:
    with open(candidate.path, "rb", buffering=0) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        now = os.fstat(file.fileno())
    if (now.st_size, now.st_mtime_ns) != (size, candidate.mtime_ns):
        raise CallError(f"{candidate.path} changed during the run")
    yield digest, candidate.path


def same_content(digest: str, paths: list[str]) -> Iterator[list[str]]:
    if len(paths) > 1:
        yield list(paths)


job = Job(mapper=by_size, reducer=same_size).then(
    Job(mapper=by_content, reducer=same_content, key_names=("sha256",))
)
