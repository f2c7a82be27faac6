"""From INPUT arguments and `--manifest` to the ordered list of a job's inputs.

Two names are one input if they have the same last part and their folders are the same folder. So links
are resolved once per folder, and no file costs a system call.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from mrtree import text
from mrtree.errors import MrtreeError, UsageError
from mrtree.options import Options
from mrtree.sources import manifest_files
from mrtree.sources.compression import STDIN
from mrtree.sources.local import Filters, Walker, is_glob


@dataclass(frozen=True)
class Manifest:
    names: list[str]  # as the user spelled them
    roots: list[tuple[int, str]]  # (index of its first name, INPUT argument or manifest file)
    hidden: int  # entries that were skipped for their leading dot
    sources: tuple[str, ...]  # where the inputs come from, for the job's id
    filtered: int = 0  # files that were named as arguments, and that a filter left out

    @property
    def has_stdin(self) -> bool:
        """Of a manifest of files. Stdin is a root by itself, so millions of names need not be searched."""
        return any(self.names[first : first + 1] == [STDIN] for first, _ in self.roots)


def list_inputs(arguments: Sequence[str], options: Options, *, each: str, never: Sequence[str]) -> Manifest:
    """`never` holds the absolute paths of files and folders that are not inputs, however they are reached."""
    if options.manifest == STDIN and STDIN in arguments:
        raise UsageError("stdin cannot be both the manifest and an input")
    filters = Filters(options.include, options.exclude)
    if each == "value":
        manifest = _list_values(arguments, options, filters)
    else:
        manifest = _list_files(arguments, options, filters, never)
    if not manifest.names and not options.allow_empty:
        raise MrtreeError(_why_empty(arguments, options, manifest.hidden))
    return manifest


def _list_values(arguments: Sequence[str], options: Options, filters: Filters) -> Manifest:
    if options.root or options.hidden:
        raise UsageError(f"{'--root' if options.root else '--hidden'} is for files; this job maps each value")
    values: dict[str, None] = {}
    roots, sources = [], []
    origins = [(argument, argument == STDIN) for argument in arguments]
    if options.manifest:
        origins.append((options.manifest, True))
    for origin, is_list in origins:
        first = len(values)
        found = manifest_files.values(origin, options.null) if is_list else [origin]
        values.update(dict.fromkeys(filters.listed(found)))
        if len(values) > first:
            roots.append((first, origin))
        if is_list:
            sources.append(_absolute(origin))
    return Manifest(list(values), roots, 0, tuple(sources))


def _list_files(
    arguments: Sequence[str], options: Options, filters: Filters, never: Sequence[str]
) -> Manifest:
    inputs = _Inputs(never)
    walker = Walker(filters, options.hidden, inputs.forbids)
    sources: dict[str, None] = {}
    folders_of_files, filtered = set(), 0
    for argument in dict.fromkeys(arguments):
        path = argument if os.path.lexists(argument) else os.path.expanduser(argument)
        if argument == STDIN:
            inputs.add_stdin()
        elif is_glob(path) and not os.path.lexists(path):
            matches = walker.glob(path)
            if not matches and not options.allow_empty:
                raise MrtreeError(f"nothing matches {text.printable(argument)}")
            inputs.add(argument, walker.expand(matches))
        elif _is_folder(path):
            inputs.add(argument, walker.walk(path))
        else:
            if not (os.path.islink(path) and inputs.forbids(path)):
                inputs.add(argument, _by_folder(filters.listed([path])))
            filtered += not any(filters.listed([path]))
            folders_of_files.add(os.path.dirname(path))
            continue
        sources[_absolute(path)] = None
    if folders_of_files:
        sources[os.path.commonpath([os.path.abspath(folder) for folder in folders_of_files])] = None
    if options.manifest:
        paths = manifest_files.paths(options.manifest, options.null, options.root)
        inputs.add(options.manifest, _by_folder(filters.listed(paths)))
        sources[_absolute(options.manifest)] = None
        if options.root:
            sources[os.path.abspath(options.root)] = None
    return Manifest(inputs.names, inputs.roots, len(walker.skipped), tuple(sources), filtered)


def _folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _by_folder(names: Iterable[str]) -> Iterator[list[str]]:
    return (list(dict.fromkeys(some)) for _, some in groupby(names, _folder_of))


class _Inputs:
    """The names so far, without repeats and without what is never an input."""

    def __init__(self, never: Sequence[str]) -> None:
        self.names: list[str] = []
        self.roots: list[tuple[int, str]] = []
        # Folders are written as prefixes of names: "" or ending in a slash.
        self._real: dict[str, str] = {}
        self._first_spelling: dict[str, str] = {}  # by real folder
        # Names under that spelling. Most folders are met once, and a list is enough until they are met again.
        self._seen: dict[str, list[str] | set[str]] = {}
        # A forbidden path that is a link is forbidden at both of its ends.
        ends = {os.path.realpath(path) for path in never}
        ends.update(self._resolve(folder + "/") + last for folder, last in map(os.path.split, never))
        self._never = tuple(end + "/" for end in ends)
        self._never_parts = [(end[: end.rfind("/") + 1], end[end.rfind("/") + 1 :]) for end in ends]

    def forbids(self, path: str) -> bool:
        return (os.path.realpath(path) + "/").startswith(self._never)

    def add_stdin(self) -> None:
        self.roots.append((len(self.names), STDIN))
        self.names.append(STDIN)

    def add(self, root: str, found: Iterable[list[str]]) -> None:
        """Each list lies in one folder, and repeats no name."""
        names, first = self.names, len(self.names)
        for some in found:
            folder = _folder_of(some[0])
            if (usual := self._usual_spelling(folder)) is None:
                continue
            identities = some if usual == folder else [usual + name[len(folder) :] for name in some]
            if seen := self._seen[usual]:
                self._seen[usual] = seen = seen if isinstance(seen, set) else set(seen)
                some = [name for name, it in zip(some, identities, strict=True) if it not in seen]
                seen.update(identities)
            else:
                self._seen[usual] = identities
            names += some if folder else ["./-" if name == STDIN else name for name in some]
        if len(names) > first:
            self.roots.append((first, root))

    def _usual_spelling(self, folder: str) -> str | None:
        """How this folder was spelled when it was first met, or None if it is forbidden."""
        real = self._resolve(folder)
        if real not in self._first_spelling:
            if real.startswith(self._never):
                return None
            self._first_spelling[real] = folder
            self._seen[folder] = [folder + last for parent, last in self._never_parts if parent == real]
        return self._first_spelling[real]

    def _resolve(self, folder: str) -> str:
        """`realpath`, at one system call a folder where its parent has been met."""
        if (real := self._real.get(folder)) is None:
            parent, slash, last = folder[:-1].rpartition("/")
            if last in ("", ".", "..") or folder.count("/") > 100 or os.path.islink(folder[:-1]):
                real = os.path.join(os.path.realpath(folder), "")
            else:
                real = f"{self._resolve(parent + slash)}{last}/"
            self._real[folder] = real
        return real


def _is_folder(path: str) -> bool:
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
    return stat.S_ISDIR(mode)


def _absolute(source: str) -> str:
    return source if source == STDIN else os.path.abspath(source)


def _why_empty(arguments: Sequence[str], options: Options, hidden: int) -> str:
    origins = [*arguments, *filter(None, [options.manifest])]
    if not origins:
        return "no inputs; name files, folders or globs, or pass --manifest"
    message = f"no inputs in {text.shorten(text.printable(', '.join(origins)), 200)}"
    if options.include or options.exclude:
        message += " that pass --include and --exclude"
    if hidden:
        message += f" ({hidden:,} hidden, which --hidden takes)"
    return message + "; pass --allow-empty if that is expected"
