"""Folders and globs, in sorted order, and the filters on names.

Not `os.walk` or `glob`: both pass over a folder that cannot be listed, and both circle in a loop of links.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from mrtree.errors import MrtreeError
from mrtree.text import printable

Entry = os.DirEntry[str]


def is_glob(argument: str) -> bool:
    return any(mark in argument for mark in "*?[")


class Filters:
    """`--include` and `--exclude`. A pattern is for a path's last part; with a slash, for several."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self.active = bool(include or exclude)
        self._included = _matcher(include) if include else None
        self.excludes = _matcher(exclude)

    def passes(self, path: str) -> bool:
        return (self._included is None or self._included(path)) and not self.excludes(path)

    def listed(self, paths: Iterable[str]) -> Iterable[str]:
        """Those that pass, and lie in no excluded folder. A walk never enters one, but a list may."""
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
    """Follows links, and walks each real folder once."""

    def __init__(self, filters: Filters, hidden: bool, forbids: Callable[[str], bool]) -> None:
        self.skipped: set[str] = set()  # hidden entries
        self._filters = filters
        self._hidden = hidden
        self._forbids = forbids
        self._walked: set[tuple[int, int]] = set()

    def walk(self, folder: str) -> Iterator[list[str]]:
        """The files below `folder`, in lists that each lie in one folder.

        Pipes and devices are not files; a broken link is a missing one.
        """
        filters = self._filters
        stack = [iter(self._enter(folder, self._walked))]
        while stack:
            files = []
            for entry in stack[-1]:
                if entry.name[0] == "." and not self._hidden:
                    self._skip(entry.path)
                elif entry.is_file(follow_symlinks=False) or self._links_to_input(entry):
                    files.append(entry.path)
                elif os.path.isdir(entry) and not filters.excludes(entry.path):
                    stack.append(iter(self._enter(entry.path, self._walked)))
                    break
            else:
                stack.pop()
            if files := list(filter(filters.passes, files)) if filters.active else files:
                yield files

    def glob(self, pattern: str) -> list[tuple[str, bool]]:
        """The paths that match, each with whether it is a folder."""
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
        for path, is_folder in matches:
            if not is_folder:
                if not self._filters.active or self._filters.passes(path):
                    yield [path]
            elif not self._filters.excludes(path):
                yield from self.walk(path)

    def _match(self, folder: str, part: str) -> Iterator[tuple[str, bool]]:
        literal = folder + part
        if not is_glob(part) or ("*" not in part and os.path.lexists(literal)):
            if os.path.isdir(literal or "/"):
                yield literal, True
            elif os.path.isfile(literal) and not self._forbids(literal):
                yield literal, False
            return
        matches = re.compile(fnmatch.translate(part)).match
        for entry in self._enter(folder, set()):
            if not matches(entry.name):
                continue
            path = folder + entry.name
            if entry.name[0] == "." and part[0] != "." and not self._hidden:
                self._skip(path)
            elif entry.is_file(follow_symlinks=False) or self._links_to_input(entry):
                yield path, False
            elif os.path.isdir(path) and not self._filters.excludes(path):
                yield path, True

    def _descend(self, folders: list[str]) -> list[str]:
        """These folders and all below them."""
        found, stack = [], folders[::-1]
        entered: set[tuple[int, int]] = set()
        while stack:
            folder = stack.pop()
            if entries := self._enter(folder, entered):
                found.append(folder)
            for entry in reversed(entries):
                path = folder + entry.name
                if entry.is_file(follow_symlinks=False) or not os.path.isdir(path):
                    continue
                if entry.name[0] == "." and not self._hidden:
                    self._skip(path)
                elif not self._filters.excludes(path):
                    stack.append(path + "/")
        return found

    def _enter(self, folder: str, entered: set[tuple[int, int]]) -> list[Entry]:
        """A folder's entries by name; none if it is forbidden or was entered before."""
        folder = folder or "."
        try:
            status = os.stat(folder)
            if (status.st_dev, status.st_ino) in entered or self._forbids(folder):
                return []
            entered.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as entries:
                return sorted(entries, key=attrgetter("name"))
        except OSError as error:
            raise MrtreeError(
                f"cannot list the folder {printable(folder)}: {error.strerror}; --exclude leaves it out"
            ) from None

    def _links_to_input(self, entry: Entry) -> bool:
        if not entry.is_symlink() or self._forbids(entry.path):
            return False
        return os.path.isfile(entry) or not os.path.exists(entry)

    def _skip(self, path: str) -> None:
        if not self._forbids(path):
            self.skipped.add(os.path.abspath(path))
