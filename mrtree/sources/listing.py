"""The ordered list of a job's inputs, made page by page from its INPUT arguments and `--manifest`."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any, Literal, NamedTuple

from mrtree import text
from mrtree.errors import CallError, MrtreeError, UsageError
from mrtree.options import Options
from mrtree.sources import manifest_files, stamps, urls
from mrtree.sources.compression import STDIN
from mrtree.sources.folders import BOOKKEEPING, Filters, Walker, is_glob
from mrtree.sources.inputs import Input, Sources, current
from mrtree.sources.manifest_files import ReadRows
from mrtree.sources.repeats import SeenFiles, by_folder
from mrtree.sources.source import Page, cause, pack
from mrtree.sources.stamps import Stamp
from mrtree.sources.urls import is_url

_FIRST_PAGE, _PAGE = 256, 8192  # pages double in size from one to the other, so that mapping starts soon


_Stamped = dict[str, Stamp | str]  # names, each with its stamp or the reason why it cannot be read
_Run = list[str] | _Stamped  # some consecutive inputs


class _Origin(NamedTuple):
    """One INPUT argument, or the manifest."""

    kind: Literal["stdin", "glob", "folder", "file", "url", "manifest", "value"]
    argument: str  # as it was given
    path: str  # with `~` expanded; for a manifest that is a pipe, the copy of it


class InputListing:
    """The inputs of one job. Making one checks the arguments, and `pages` does the listing.

    With `values`, the inputs are the arguments and the manifest's lines themselves. `never` holds the
    absolute paths or URLs of files and folders that are not inputs, however they are reached. A manifest
    that can be read only once, such as stdin, is copied to the file `spool`. `read_rows` reads a manifest
    that is a table or JSON.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        options: Options,
        *,
        values: bool,
        never: Sequence[str],
        spool: str,
        read_rows: ReadRows,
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
        if self.has_stdin and options.members:
            raise UsageError("--members cannot read an archive from stdin; save it to a file first")
        # These are known after the last page.
        self.hidden = 0  # entries that were skipped for their leading dot
        self.filtered = 0  # files that were named as arguments, and that a filter left out
        self.outputs_found: list[str] = []  # the paths of `never` that would have been inputs

    def pages(self, sources: Sources | None = None) -> Iterator[Page]:
        """Yield the inputs in their final order. Raise if there are none, unless that is allowed."""
        opened = sources or Sources()
        try:
            empty = True
            for page in _paged(self._value_runs(opened) if self._values else self._file_runs(opened)):
                empty = False
                yield page
        finally:
            if not sources:
                opened.close()
        if empty and not self._options.allow_empty:
            raise MrtreeError(self._why_empty())

    def _value_runs(self, sources: Sources) -> Iterator[tuple[str, Iterable[_Run]]]:
        filters = Filters(self._options.include, self._options.exclude)
        seen: set[str] = set()

        def new(found: Iterator[str]) -> Iterator[list[str]]:
            while run := dict.fromkeys(islice(found, _FIRST_PAGE)):
                yield [value for value in run if value not in seen]
                seen.update(run)

        for origin in self._origins:
            found: Iterable[str] = [origin.argument]
            if origin.kind == "manifest":
                found = manifest_files.values(_manifest_input(origin, sources), self._options.null)
            yield origin.argument, new(iter(filters.listed(found)))

    def _file_runs(self, sources: Sources) -> Iterator[tuple[str, Iterable[_Run]]]:
        finder = _Finder(self._options, self._never, sources, self._read_rows)
        for origin in self._origins:
            yield origin.argument, finder.runs(origin, last=origin is self._origins[-1])
        self.hidden, self.filtered, self.outputs_found = (
            len(finder.hidden),
            finder.filtered,
            list(finder.seen.outputs_found),
        )

    def _why_empty(self) -> str:
        arguments = ", ".join(origin.argument for origin in self._origins)
        message = f"no inputs in {text.shorten(text.printable(arguments), 200)}"
        if self._options.include or self._options.exclude:
            message += " that pass --include and --exclude"
        if self.outputs_found:
            return f"{message} but the output itself. Write to another file"
        if self.hidden:
            message += f" ({self.hidden:,} hidden, which --hidden takes)"
        return message + "; pass --allow-empty if that is expected"


class _Finder:
    """Finds the files, objects and members that each argument names, and drops repeats among them."""

    def __init__(self, options: Options, never: Sequence[str], sources: Sources, read_rows: ReadRows) -> None:
        self.seen = SeenFiles(never)
        self.filtered = 0
        self._options, self._sources, self._read_rows = options, sources, read_rows
        self._filters = Filters(options.include, options.exclude)
        # With --members, --include cannot be applied until archives have been told from other files.
        self._early_filters = Filters((), options.exclude) if options.members else self._filters
        self._walker = Walker(self._early_filters, options.hidden, self.seen.contains, self.seen.note_output)
        self.hidden = self._walker.skipped

    def runs(self, origin: _Origin, last: bool) -> Iterable[_Run]:
        if origin.kind == "stdin":
            return [[STDIN]]
        # A walk repeats no file, so the last one need not be remembered.
        remember = not (last and origin.kind in ("folder", "url"))
        runs: Iterable[_Run]
        if origin.kind == "url":
            runs = self._objects(origin.path, remember)
        else:
            runs = self.seen.new(self._files(origin), remember)
        return self._with_members(runs, origin) if self._options.members else runs

    def _files(self, origin: _Origin) -> Iterable[list[str]]:
        kind, argument, path = origin
        options = self._options
        if kind == "folder":
            return self._walker.walk(path)
        if kind == "glob":
            if not (matches := self._walker.glob(path)) and not options.allow_empty:
                raise MrtreeError(f"nothing matches {text.printable(argument)}")
            return by_folder(chain.from_iterable(self._walker.expand(matches)))
        if kind == "manifest":
            manifest = _manifest_input(origin, self._sources)
            paths = manifest_files.paths(manifest, options.null, options.root, self._read_rows)
            return by_folder(self._early_filters.listed(paths))
        if not any(self._early_filters.listed([path])):
            self.filtered += 1
        elif os.path.islink(path) and self.seen.contains(path):
            self.seen.note_output(path)
        else:
            return [[path]]
        return ()

    def _objects(self, url: str, remember: bool) -> Iterator[_Stamped]:
        matched = False
        for spelled, found in self._sources.remote.find(url):
            matched = matched or bool(found)
            # A key that ends in a slash is how consoles mark an empty folder.
            files = (name for name in found if name == url or not name.endswith(("/", "_$folder$")))
            names = [name for name in files if self._is_wanted(name, spelled, self._early_filters)]
            self.filtered += url in found and not names
            yield {name: found[name] for run in self.seen.new(by_folder(names), remember) for name in run}
        if not matched and is_glob(url) and not self._options.allow_empty:
            raise MrtreeError(f"nothing matches {text.printable(url)}")

    def _is_wanted(self, name: str, spelled: int, filters: Filters) -> bool:
        """Apply a walk's rules to what follows the first `spelled` characters of a URL or a member's name."""
        end = spelled - 1
        for part in name[spelled:].split("/"):
            end += len(part) + 1
            if filters.active and end < len(name) and filters.excludes(name[:end]):
                return False
            if part.startswith((".", "_")) and not self._options.hidden and _is_hidden(part):
                self.hidden.add(name[:end])
                return False
        return not filters.active or filters.passes(name)

    def _with_members(self, runs: Iterable[_Run], origin: _Origin) -> Iterator[_Run]:
        """Put its members in the place of each archive. One that cannot be read is one failed input."""
        from mrtree.sources.archive import has_archive_suffix

        archives = self._sources.archives
        for run in runs:
            for name in run:
                found = run[name] if isinstance(run, dict) else None
                stamp = None if isinstance(found, str) else found
                # The first bytes of an object cost a request, so only one that was named is looked into.
                if is_url(name) and name != origin.path:
                    is_archive = has_archive_suffix(name)
                else:
                    is_archive = archives.is_archive(name, stamp)
                if is_archive:
                    yield from self._members(name, stamp)
                elif self._filters.passes(name):
                    yield {name: stamp} if stamp else [name]
                else:
                    self.filtered += name == origin.path

    def _members(self, archive: str, stamp: Stamp | None) -> Iterator[_Stamped]:
        try:
            members = iter(self._sources.archives.list(archive, stamp).items())
        except (CallError, OSError) as error:
            yield {archive: cause(error)}
            return
        spelled = len(archive) + 1
        while some := {f"{archive}/{path}": found for path, found in islice(members, _PAGE)}:
            yield {
                name: found for name, found in some.items() if self._is_wanted(name, spelled, self._filters)
            }


def _is_hidden(part: str) -> bool:
    return part.startswith(".") or BOOKKEEPING.fullmatch(part) is not None


def _paged(roots: Iterable[tuple[str, Iterable[_Run]]]) -> Iterator[Page]:
    """Regroup runs into pages. A page has one root, and stamps for all of its names or for none."""
    size = _FIRST_PAGE
    for root, runs in roots:
        for stamped, alike in groupby(filter(None, runs), lambda run: isinstance(run, dict)):
            entries: Iterator[Any] = chain.from_iterable(
                run.items() if isinstance(run, dict) else run for run in alike
            )
            while some := list(islice(entries, size)):
                if stamped:
                    yield Page([name for name, _ in some], root, *pack(found for _, found in some))
                else:
                    yield Page(some, root, None, {})
                if len(some) == size:
                    size = min(2 * size, _PAGE)


def _value_origin(argument: str, spool: str) -> _Origin:
    return _manifest_origin(STDIN, spool) if argument == STDIN else _Origin("value", argument, argument)


def _file_origin(argument: str) -> _Origin:
    if argument == STDIN:
        return _Origin("stdin", STDIN, STDIN)
    if is_url(argument):
        urls.check(argument)
        return _Origin("url", argument, argument)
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
    if is_url(manifest):
        urls.check(manifest)
        return _Origin("manifest", manifest, manifest)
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


def _manifest_input(origin: _Origin, sources: Sources) -> Input:
    try:
        if is_url(origin.path):
            return current(origin.path, sources)
        return Input(origin.argument, origin.path, stamps.from_status(os.stat(origin.path)))
    except (CallError, OSError) as error:
        raise MrtreeError(
            f"cannot read the manifest {text.printable(origin.argument)}: {cause(error)}"
        ) from None


def _sources(origins: Sequence[_Origin], root: str | None) -> tuple[str, ...]:
    """Return where the inputs come from. Named files count as their common folder, so more can be added."""

    def absolute(path: str) -> str:
        return path.rstrip("/") if path == STDIN or is_url(path) else os.path.abspath(path)

    found = [absolute(path) for kind, _, path in origins if kind in ("stdin", "glob", "folder", "url")]
    if folders := {os.path.dirname(path) for kind, _, path in origins if kind == "file"}:
        found.append(os.path.commonpath(list(map(os.path.abspath, folders))))
    found += [absolute(argument) for kind, argument, _ in origins if kind == "manifest"]
    if root:
        found.append(absolute(root))
    return tuple(dict.fromkeys(found))
