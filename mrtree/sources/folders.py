"""Listing of local folders and globs in sorted order, and the filters on names.

`os.walk` and `glob` are not used, because both silently pass over a folder that cannot be listed, and both
go round a loop of links.
"""

from __future__ import annotations

import fnmatch
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from mrtree.blocks.kernel import compiled
from mrtree.errors import MrtreeError
from mrtree.text import printable

_RUN = 8192  # the most paths that are made at once
_PARQUET = (".parquet", ".parq", ".pq")
BOOKKEEPING = re.compile(r"_(SUCCESS|(common_|spark_)?metadata|temporary|(started|committed)_\w+)")


def is_glob(argument: str) -> bool:
    return any(mark in argument for mark in "*?[")


class Filters:
    """The patterns of `--include` and `--exclude`.

    A pattern matches the last part of a path. One with a slash matches the last several parts.
    """

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self.active = bool(include or exclude)
        self._included = _matcher(include) if include else None
        self.excludes = _matcher(exclude)

    def passes(self, path: str) -> bool:
        return (self._included is None or self._included(path)) and not self.excludes(path)

    def listed(self, paths: Iterable[str]) -> Iterable[str]:
        """Return the paths that pass and lie in no excluded folder, for paths that no walk has filtered."""
        if not self.active:
            return paths
        return (path for path in paths if self.passes(path) and not any(map(self.excludes, _folders(path))))


def _folders(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    names, paths = [], []
    for pattern in (pattern.removeprefix("./").rstrip("/") for pattern in patterns):
        if "/" in pattern:
            paths += ["*/" + pattern.lstrip("/").replace("**/", folders) for folders in ("", "*/")]
        else:
            names.append(pattern)
    by_name, by_path = (
        re.compile("|".join(map(fnmatch.translate, some)) or "(?!)") for some in (names, paths)
    )
    return lambda path: bool(by_name.match(path, path.rfind("/") + 1) or by_path.match("/" + path))


class Walker:
    """Lists folders and expands globs. It follows links, and walks each real folder once.

    `forbids` says whether a path is never an input, and `meet` is told of each such file that would have
    been one.
    """

    def __init__(
        self,
        filters: Filters,
        hidden: bool,
        forbids: Callable[[str], bool],
        note_output: Callable[[str], None] = lambda path: None,
    ) -> None:
        self.skipped: set[str] = set()  # the hidden entries that were passed over
        self._filters = filters
        self._hidden = hidden
        self._forbids = forbids
        self._meet = note_output
        self._walked: set[tuple[int, int]] = set()

    def walk(self, folder: str) -> Iterator[list[str]]:
        """Yield the files below `folder` in sorted order, in lists that each lie in one folder.

        Pipes and devices are left out. A broken link is listed, so that it fails as a missing file.
        """
        stack = [self._runs(folder)]
        while stack:
            found = next(stack[-1], None)
            if found is None:
                stack.pop()
            elif isinstance(found, str):
                stack.append(self._runs(found))
            elif files := list(filter(self._filters.passes, found)) if self._filters.active else found:
                yield files

    def _runs(self, folder: str) -> Iterator[list[str] | str]:
        """Yield what one folder holds, in order: a list for a run of files, and a string for a subfolder."""
        names, others = self._enter(folder, self._walked)
        prefix = os.path.join(folder, "")
        if not self._hidden:
            hidden = slice(bisect_left(names, "."), bisect_left(names, "/"))
            for name in names[hidden]:
                self._skip(prefix + name)
                others.discard(name)
            del names[hidden]
            if bookkeeping := _parquet_bookkeeping(prefix, names):
                self.skipped.update(os.path.abspath(prefix + name) for name in bookkeeping)
                names, others = [name for name in names if name not in bookkeeping], others - bookkeeping
        folders = {name for name in others if not self._links_to_input(prefix + name)}
        start = 0
        for stop in (*sorted(bisect_left(names, name) for name in folders), len(names)):
            for first in range(start, stop, _RUN):
                yield [prefix + name for name in names[first : min(stop, first + _RUN)]]
            if stop < len(names):
                path = prefix + names[stop]
                if os.path.isdir(path) and not self._filters.excludes(path):
                    yield path
            start = stop + 1

    def glob(self, pattern: str) -> list[tuple[str, bool]]:
        """Return the paths that match a glob, in sorted order, each with whether it is a folder."""
        parts = pattern.split("/")
        while parts[-1] == "**":  # a folder that matches is walked anyway
            parts[-1:] = [""] if len(parts) > 1 else ["*"]
        folders = [""]
        for part in parts[:-1]:
            if part == "**":
                folders = self._descend(folders)
            else:
                found = (match for folder in folders for match in self._match(folder, part))
                folders = [path + "/" for path, is_folder in found if is_folder]
        matches = [match for folder in folders for match in self._match(folder, parts[-1])]
        return sorted(matches, key=lambda match: match[0].replace("/", "\0"))

    def expand(self, matches: Iterable[tuple[str, bool]]) -> Iterator[list[str]]:
        """Yield the files among a glob's matches, and those below its folders, as `walk` does."""
        for path, is_folder in matches:
            if not is_folder:
                if not self._filters.active or self._filters.passes(path):
                    yield [path]
            elif not self._filters.excludes(path):
                yield from self.walk(path)

    def _match(self, folder: str, part: str) -> Iterator[tuple[str, bool]]:
        """Yield the entries of a folder that match one part of a glob, each with whether it is a folder."""
        literal = folder + part
        if not is_glob(part) or ("*" not in part and os.path.lexists(literal)):
            if os.path.isdir(literal or "/"):
                yield literal, True
            elif os.path.isfile(literal) and self._allows(literal):
                yield literal, False
            return
        names, others = self._enter(folder, set())
        bookkeeping = () if part[0] == "_" or self._hidden else _parquet_bookkeeping(folder, names)
        for name in filter(re.compile(fnmatch.translate(part)).match, names):
            path = folder + name
            if (name[0] == "." and part[0] != "." and not self._hidden) or name in bookkeeping:
                self._skip(path)
            elif name not in others or self._links_to_input(path):
                yield path, False
            elif os.path.isdir(path) and not self._filters.excludes(path):
                yield path, True

    def _descend(self, folders: list[str]) -> list[str]:
        """Return these folders and all the folders below them."""
        found, stack = [], folders[::-1]
        entered: set[tuple[int, int]] = set()
        while stack:
            folder = stack.pop()
            names, others = self._enter(folder, entered)
            if names:
                found.append(folder)
            bookkeeping = _parquet_bookkeeping(folder, names)
            for name in sorted(others, reverse=True):
                path = folder + name
                if not os.path.isdir(path):
                    continue
                if (name[0] == "." or name in bookkeeping) and not self._hidden:
                    self._skip(path)
                elif not self._filters.excludes(path):
                    stack.append(path + "/")
        return found

    def _enter(self, folder: str, entered: set[tuple[int, int]]) -> tuple[list[str], set[str]]:
        """Return a folder's sorted names, and those of them that are not regular files.

        A folder that is excluded, or is in `entered` already, counts as empty.
        """
        folder = folder or "."
        try:
            status = os.stat(folder)
            if (status.st_dev, status.st_ino) in entered or self._forbids(folder):
                return [], set()
            entered.add((status.st_dev, status.st_ino))
            return read_folder(folder)
        except OSError as error:
            raise MrtreeError(
                f"cannot list the folder {printable(folder)}: {error.strerror}; --exclude leaves it out"
            ) from None

    def _links_to_input(self, path: str) -> bool:
        """Return whether `path` is a link to a file, or a broken link."""
        is_file_link = os.path.islink(path) and (os.path.isfile(path) or not os.path.exists(path))
        return is_file_link and self._allows(path)

    def _allows(self, file: str) -> bool:
        if not self._forbids(file):
            return True
        if self._filters.passes(file):
            self._meet(file)
        return False

    def _skip(self, path: str) -> None:
        if not self._forbids(path):
            self.skipped.add(os.path.abspath(path))


def read_folder_in_python(folder: str) -> tuple[list[str], set[str]]:
    """Return a folder's sorted names, and those of them that are not regular files."""
    names, others = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            names.append(entry.name)
            if not entry.is_file(follow_symlinks=False):
                others.add(entry.name)
    names.sort()
    return names, others


_native = compiled("mrtree.sources._files")
read_folder: Callable[[str], tuple[list[str], set[str]]] = (
    _native.read_folder if _native else read_folder_in_python
)


def _parquet_bookkeeping(folder: str, names: list[str]) -> set[str]:
    """Return the entries, such as `_SUCCESS`, that Spark and the like keep in a folder of Parquet files."""
    found = set(filter(BOOKKEEPING.fullmatch, names[bisect_left(names, "_") : bisect_left(names, "`")]))
    return found if found and _holds_parquet(folder, names) else set()


def _holds_parquet(folder: str, names: list[str], depth: int = 8) -> bool:
    """Return whether a folder holds Parquet files, itself or in its first `key=value` folders."""
    if any(name.lower().endswith(_PARQUET) for name in names):
        return True
    for name in islice((name for name in names if "=" in name), 2 if depth else 0):
        with suppress(OSError):
            if _holds_parquet(f"{folder}{name}/", sorted(os.listdir(folder + name)), depth - 1):
                return True
    return False
