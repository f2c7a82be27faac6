"""Dropping of names that were listed before, and of those that are never inputs.

Two names are one input if they have the same last part and their folders are the same real folder. So links
are resolved once for each folder, and listing a file costs no system call of its own.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from mrtree.sources.compression import STDIN
from mrtree.sources.urls import is_url, resolved


def _folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def by_folder(names: Iterable[str]) -> Iterator[list[str]]:
    """Cut names into short lists that each lie in one folder and repeat no name."""
    for _, same_folder in groupby(names, _folder_of):
        while run := list(dict.fromkeys(islice(same_folder, 1024))):
            yield run


class _SeenInFolder:
    """The last parts of the names that were listed in one real folder.

    While names come in sorted order none can be a repeat, and they are kept joined, in little memory.
    """

    __slots__ = ("_greatest", "_joined", "_names")

    def __init__(self) -> None:
        self._greatest = ""
        self._joined: list[str] = []
        self._names: set[str] | None = None

    def new(self, names: list[str], remember: bool) -> list[str]:
        if self._names is None:
            if not self._greatest or min(names) > self._greatest:
                if remember:
                    self._greatest = max(names)
                    self._joined.append("/".join(names))
                return names
            self._names = {name for joined in self._joined for name in joined.split("/")}
            self._joined = []
        names = [name for name in names if name not in self._names]
        self._names.update(names)
        return names


class SeenFiles:
    """Drops the names that were listed before, and those that are never inputs.

    A folder is written as a prefix of names, so it is empty or ends in a slash.
    """

    def __init__(self, never: Sequence[str]) -> None:
        self.outputs_found: dict[str, None] = {}
        self._real: dict[str, str] = {}
        self._seen: dict[str, _SeenInFolder] = {}  # by real folder
        # If a path of `never` is a link, both the link and its target are excluded.
        self._never = {resolved(path): path for path in never}
        for path in never:
            folder, _, last = path.rpartition("/")
            self._never[self._resolve(folder + "/") + last] = path
        self._never_prefixes = tuple(end + "/" for end in self._never)
        self._never_by_folder: dict[str, list[str]] = {}
        for end in self._never:
            self._never_by_folder.setdefault(_folder_of(end), []).append(end.rpartition("/")[2])

    def contains(self, path: str) -> bool:
        return (os.path.realpath(path) + "/").startswith(self._never_prefixes)

    def note_output(self, path: str) -> None:
        if given := self._never.get(os.path.realpath(path)):
            self.outputs_found[given] = None

    def new(self, runs: Iterable[list[str]], remember: bool) -> Iterator[list[str]]:
        """Yield each list without the names seen before. A list is of one folder, and has no repeats."""
        for run in runs:
            folder = _folder_of(run[0])
            real = self._resolve(folder)
            if real.startswith(self._never_prefixes):
                continue
            for last in self._never_by_folder.get(real, ()):
                if folder + last in run:
                    self.outputs_found[self._never[real + last]] = None
                    run = [name for name in run if name != folder + last]
            if run and (remember or real in self._seen):
                seen = self._seen.get(real) or self._seen.setdefault(real, _SeenInFolder())
                start = len(folder)
                lasts = seen.new([name[start:] for name in run], remember)
                if len(lasts) < len(run):
                    run = [folder + last for last in lasts]
            yield run if folder else ["./-" if name == STDIN else name for name in run]

    def _resolve(self, folder: str) -> str:
        """Return a folder's real path. It costs one system call if the parent is already resolved."""
        if (real := self._real.get(folder)) is None:
            parent, slash, last = folder[:-1].rpartition("/")
            if is_url(folder):
                real = os.path.join(resolved(folder), "")
            elif last in ("", ".", "..") or folder.count("/") > 100 or os.path.islink(folder[:-1]):
                real = os.path.join(os.path.realpath(folder), "")
            else:
                real = f"{self._resolve(parent + slash)}{last}/"
            self._real[folder] = real
        return real
