"""The ordered list of a job's inputs, made page by page from its INPUT arguments and `--manifest`.

Two names are one input if they have the same last part and their folders are the same real folder. So links
are resolved once for each folder, and listing a file costs no system call of its own.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

from mrtree import text
from mrtree.errors import MrtreeError, UsageError
from mrtree.options import Options
from mrtree.sources import manifest_files, stamps
from mrtree.sources.compression import STDIN
from mrtree.sources.folders import Filters, Walker, is_glob
from mrtree.sources.inputs import Input, Sources
from mrtree.sources.source import Page

_FIRST_PAGE, _PAGE = 256, 8192  # pages double in size from one to the other, so that mapping starts soon


class _Origin(NamedTuple):
    """One INPUT argument, or the manifest."""

    kind: Literal["stdin", "glob", "folder", "file", "manifest", "value"]
    argument: str  # as it was given
    path: str  # with `~` expanded; for a manifest that is a pipe, the copy of it


class Listing:
    """The inputs of one job. Making one checks the arguments, and `pages` does the listing.

    With `values`, the inputs are the arguments and the manifest's lines themselves. `never` holds the
    absolute paths or URLs of files and folders that are not inputs, however they are reached. A manifest
    that can be read only once, such as stdin, is copied to the file `spool`.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        options: Options,
        *,
        values: bool,
        never: Sequence[str],
        spool: str,
        read_rows: Any = None,
    ) -> None:
        if options.manifest == STDIN and STDIN in arguments:
            raise UsageError("stdin cannot be both the manifest and an input")
        file_flags = {"--root": options.root, "--hidden": options.hidden, "--members": options.members}
        if values and (flag := next(filter(file_flags.get, file_flags), None)):
            raise UsageError(f"{flag} is for files; this job maps each value")
        self._options, self._values, self._never = options, values, tuple(never)
        self._read_rows = read_rows
        self._origins = [
            _value_origin(argument, spool) if values else _file_origin(argument)
            for argument in dict.fromkeys(arguments)
        ]
        if options.manifest:
            copy = spool + ".2" if values and STDIN in arguments else spool
            self._origins.append(_manifest_origin(options.manifest, copy))
        if not self._origins and not options.allow_empty:
            raise MrtreeError("no inputs; name files, folders or globs, or pass --manifest")
        self.sources = _sources(self._origins, options.root)  # where the inputs come from, for the job's id
        self.has_stdin = any(origin.kind == "stdin" for origin in self._origins)
        self.is_remote = False  # whether every input is a URL
        # These are known after the last page.
        self.hidden = 0  # entries that were skipped for their leading dot
        self.filtered = 0  # files that were named as arguments, and that a filter left out
        self.met: list[str] = []  # the paths of `never` that would have been inputs

    def pages(self, sources: Sources | None = None) -> Iterator[Page]:
        """Yield the inputs in their final order. Raise if there are none, unless that is allowed."""
        size, listed = _FIRST_PAGE, 0
        for root, runs in self._value_runs() if self._values else self._file_runs():
            names: list[str] = []
            for run in runs:
                names += run
                listed += len(run)
                while len(names) >= size:
                    yield Page(names[:size], root, None, {})
                    del names[:size]
                    size = min(2 * size, _PAGE)
            if names:
                yield Page(names, root, None, {})
        if not listed and not self._options.allow_empty:
            raise MrtreeError(self._why_empty())

    def _value_runs(self) -> Iterator[tuple[str, Iterable[list[str]]]]:
        filters = Filters(self._options.include, self._options.exclude)
        seen: set[str] = set()

        def new(found: Iterator[str]) -> Iterator[list[str]]:
            while run := dict.fromkeys(islice(found, _FIRST_PAGE)):
                yield [value for value in run if value not in seen]
                seen.update(run)

        for origin in self._origins:
            found: Iterable[str] = [origin.argument]
            if origin.kind == "manifest":
                found = manifest_files.values(_manifest_input(origin), self._options.null)
            yield origin.argument, new(iter(filters.listed(found)))

    def _file_runs(self) -> Iterator[tuple[str, Iterable[list[str]]]]:
        options = self._options
        filters = Filters(options.include, options.exclude)
        seen = _SeenFiles(self._never)
        walker = Walker(filters, options.hidden, seen.contains, seen.meet)
        self.filtered = 0
        for origin in self._origins:
            kind, argument, path = origin
            runs: Iterable[list[str]]
            if kind == "stdin":
                yield STDIN, [[STDIN]]
                continue
            if kind == "folder":
                runs = walker.walk(path)
            elif kind == "glob":
                matches = walker.glob(path)
                if not matches and not options.allow_empty:
                    raise MrtreeError(f"nothing matches {text.printable(argument)}")
                runs = _joined(walker.expand(matches))
            elif kind == "manifest":
                paths = manifest_files.paths(_manifest_input(origin), options.null, options.root)
                runs = _by_folder(filters.listed(paths))
            else:
                runs = list(_by_folder(filters.listed([path])))
                self.filtered += not runs
                if runs and os.path.islink(path) and seen.contains(path):
                    seen.meet(path)
                    continue
            # A walk repeats no file, so the last one need not be remembered.
            yield argument, seen.new(runs, remember=kind != "folder" or origin is not self._origins[-1])
        self.hidden, self.met = len(walker.skipped), list(seen.met)

    def _why_empty(self) -> str:
        arguments = ", ".join(origin.argument for origin in self._origins)
        message = f"no inputs in {text.shorten(text.printable(arguments), 200)}"
        if self._options.include or self._options.exclude:
            message += " that pass --include and --exclude"
        if self.hidden:
            message += f" ({self.hidden:,} hidden, which --hidden takes)"
        return message + "; pass --allow-empty if that is expected"


def _value_origin(argument: str, spool: str) -> _Origin:
    return _manifest_origin(STDIN, spool) if argument == STDIN else _Origin("value", argument, argument)


def _file_origin(argument: str) -> _Origin:
    if argument == STDIN:
        return _Origin("stdin", STDIN, STDIN)
    path = argument if os.path.lexists(argument) else os.path.expanduser(argument)
    if is_glob(path) and not os.path.lexists(path):
        return _Origin("glob", argument, path)
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise MrtreeError(
            f"cannot read the input {text.printable(path) or repr(path)}: {error.strerror}"
        ) from None
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        raise MrtreeError(
            f"{text.printable(path)} is neither a file nor a folder; "
            "to read a pipe, send it to stdin and pass -"
        )
    return _Origin("folder" if stat.S_ISDIR(mode) else "file", argument, path)


def _manifest_origin(manifest: str, spool: str) -> _Origin:
    """Check that a manifest can be read, and copy it to `spool` if another process could not read it."""
    try:
        with open(0 if manifest == STDIN else manifest, "rb", closefd=manifest != STDIN) as file:
            by_descriptor = manifest == STDIN or manifest.startswith(
                ("/dev/fd/", "/dev/stdin", "/proc/self/")
            )
            if not by_descriptor and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return _Origin("manifest", manifest, manifest)
            os.makedirs(os.path.dirname(spool) or ".", exist_ok=True)
            with open(spool, "wb") as copy:
                copy.writelines(iter(lambda: file.read(1 << 20), b""))
    except OSError as error:
        raise MrtreeError(f"cannot read the manifest {text.printable(manifest)}: {error.strerror}") from None
    return _Origin("manifest", manifest, spool)


def _manifest_input(origin: _Origin) -> Input:
    return Input(origin.argument, origin.path, stamps.from_status(os.stat(origin.path)))


def _sources(origins: Sequence[_Origin], root: str | None) -> tuple[str, ...]:
    """Return where the inputs come from. Named files count as their common folder, so more can be added."""

    def absolute(path: str) -> str:
        return path if path == STDIN else os.path.abspath(path)

    found = [absolute(path) for kind, _, path in origins if kind in ("stdin", "glob", "folder")]
    if folders := {os.path.dirname(path) for kind, _, path in origins if kind == "file"}:
        found.append(os.path.commonpath(list(map(os.path.abspath, folders))))
    found += [absolute(argument) for kind, argument, _ in origins if kind == "manifest"]
    if root:
        found.append(absolute(root))
    return tuple(dict.fromkeys(found))


def _folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _by_folder(names: Iterable[str]) -> Iterator[list[str]]:
    """Cut names into short lists that each lie in one folder and repeat no name."""
    for _, same_folder in groupby(names, _folder_of):
        while run := list(dict.fromkeys(islice(same_folder, 1024))):
            yield run


def _joined(runs: Iterable[list[str]]) -> Iterator[list[str]]:
    return _by_folder(name for run in runs for name in run)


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


class _SeenFiles:
    """Drops the local names that were listed before, and those that are never inputs.

    A folder is written as a prefix of names, so it is empty or ends in a slash.
    """

    def __init__(self, never: Sequence[str]) -> None:
        self.met: dict[str, None] = {}
        self._real: dict[str, str] = {}
        self._seen: dict[str, _SeenInFolder] = {}  # by real folder
        # If a path of `never` is a link, both the link and its target are excluded.
        self._never = {os.path.realpath(path): path for path in never}
        for path in never:
            folder, last = os.path.split(path)
            self._never[self._resolve(folder + "/") + last] = path
        self._never_prefixes = tuple(end + "/" for end in self._never)
        self._never_by_folder: dict[str, list[str]] = {}
        for end in self._never:
            self._never_by_folder.setdefault(_folder_of(end), []).append(end.rpartition("/")[2])

    def contains(self, path: str) -> bool:
        return (os.path.realpath(path) + "/").startswith(self._never_prefixes)

    def meet(self, path: str) -> None:
        if given := self._never.get(os.path.realpath(path)):
            self.met[given] = None

    def new(self, runs: Iterable[list[str]], remember: bool) -> Iterator[list[str]]:
        """Yield each run without its repeats. A run lies in one folder, and repeats none of its own names."""
        for run in runs:
            folder = _folder_of(run[0])
            real = self._resolve(folder)
            if real.startswith(self._never_prefixes):
                continue
            for last in self._never_by_folder.get(real, ()):
                if folder + last in run:
                    self.met[self._never[real + last]] = None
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
            if last in ("", ".", "..") or folder.count("/") > 100 or os.path.islink(folder[:-1]):
                real = os.path.join(os.path.realpath(folder), "")
            else:
                real = f"{self._resolve(parent + slash)}{last}/"
            self._real[folder] = real
        return real
