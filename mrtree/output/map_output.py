"""`--map-output`: one output file for each input, for Python and shell jobs alike.

`MapOutput` names and writes the files, in a worker. `MapOutputCheck` runs in the coordinator before the first
call: it refuses a pattern that would lose a file, finds the files that are stale, and prunes.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain, pairwise
from typing import TYPE_CHECKING

from mrtree.deps import cache_key
from mrtree.errors import CallError, MrtreeError, UsageError
from mrtree.output import receipts
from mrtree.output.receipts import Receipt, stamp_of
from mrtree.plan.stage import LookUp
from mrtree.sources.names import NAME_PARTS, without_suffix
from mrtree.sources.urls import canonical, is_url
from mrtree.text import printable

if TYPE_CHECKING:
    from mrtree.store.database import Database

Roots = Sequence[tuple[int, str]]  # (the index of its first input, an INPUT argument or a manifest file)

_UNCOMMITTED_SECONDS = 5  # how long a run can go on after the last record that it saved
_NOT_FOR_PATTERNS = "{%}", "{out}", "{in}", "{shard}"


def relative_name(name: str, root: str) -> str:
    """Return the value of `{rel}`: an input's path below the INPUT argument that listed it.

    Below a glob is below the folders that it starts with, and below a manifest is below its folder. An input
    that was named by itself gives its base name. The result never starts with `/` or holds `..`.
    """
    parts, top = _path_parts(name), _path_parts(root if name.startswith("~") else os.path.expanduser(root))
    if parts[: len(top)] != top:
        fixed = next((at for at, part in enumerate(top) if re.search(r"[*?\[]", part)), len(top) - 1)
        top = top[:fixed] if parts[:fixed] == top[:fixed] else []
    return "/".join(part for part in parts[len(top) :] or parts[-1:] if part != "..")


def _path_parts(path: str) -> list[str]:
    return [part for part in path.rpartition("://")[2].split("/") if part not in ("", ".")]


class MapOutput:
    """A `--map-output` pattern, and the writing of the files that it names.

    `of_files` is false if the inputs are values. `placeholders` are further functions of an input's name.
    `check_path` raises if a file could not be written, as when its suffix names no format.
    """

    def __init__(
        self,
        pattern: str,
        of_files: bool,
        placeholders: Mapping[str, Callable[[str], str]] | None = None,
        check_path: Callable[[str], None] | None = None,
    ) -> None:
        self.pattern, self.of_files, self.check_path = pattern, of_files, check_path
        self._of_name = {**NAME_PARTS, **(placeholders or {})}
        known = [*self._of_name, "{#}", "{rel}", "{rel.}", *_NOT_FOR_PATTERNS]
        self._placeholder = re.compile(rf"(?<![$\\])(?:{'|'.join(map(re.escape, known))})")
        used = set(self._placeholder.findall(pattern))
        if unknown := sorted(used.intersection(_NOT_FOR_PATTERNS)):
            raise UsageError(f"{unknown[0]} means nothing in --map-output")
        if not used:
            raise UsageError("--map-output must differ for each input, as in out/{rel} or out/{/.}.txt")
        self.numbered = "{#}" in used

    def path(self, name: str, number: int, root: str) -> str:
        """Return the output file of an input. `number` counts from 0."""

        def value(match: re.Match[str]) -> str:
            match match[0]:
                case "{#}":
                    return str(number + 1)
                case "{rel}":
                    return relative_name(name, root)
                case "{rel.}":
                    return without_suffix(relative_name(name, root))
            return self._of_name[match[0]](name)

        return self._placeholder.sub(value, self.pattern)

    def is_stale(self, path: str, versions: Collection[bytes], fetch: LookUp, format_1: LookUp) -> bool:
        """Whether a file must be made again. `fetch` reads the store, and `format_1` release 0.1's notes."""
        stored = fetch(receipts.address(path))
        return _is_stale(path, stamp_of(path), Receipt.load(stored) if stored else None, versions, format_1)

    @contextmanager
    def writing(
        self, path: str, name: str, version: bytes, keep: Callable[[Receipt], None], scratch: str
    ) -> Iterator[str]:
        """Give a temporary local path with the suffix of `path`, and then move that file into place."""
        folder, base = os.path.split(path)
        if is_url(path):
            from mrtree.output import remote

            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                yield (temporary := os.path.join(folder, base))
                try:
                    stamp = remote.upload(temporary, path)
                except MrtreeError as error:
                    raise CallError(str(error)) from None
            keep(Receipt(path, stamp, None, self.pattern, name, version.hex(), os.getcwd()))
            return
        os.makedirs(folder or ".", exist_ok=True)
        # The name is the same on every try, so the next one removes what a killed one left.
        temporary = os.path.join(folder, f".mrtree-{cache_key(base).hex()[:12]}-{base[-40:]}")
        try:
            _remove(temporary)
            yield temporary
            keep(
                Receipt(
                    path,
                    stamp_of(temporary) or "",
                    stamp_of(path),
                    self.pattern,
                    name,
                    version.hex(),
                    os.getcwd(),
                )
            )
            os.replace(temporary, path)
        finally:
            _remove(temporary)


def _is_stale(
    path: str, stamp: str | None, receipt: Receipt | None, versions: Collection[bytes], format_1: LookUp
) -> bool:
    if stamp is None:
        return True
    if receipt is None:
        return format_1(os.fsencode(path)) != stamp.encode()
    return stamp != receipt.stamp or bytes.fromhex(receipt.version) not in versions


class MapOutputCheck:
    """The output files of one run, compared with its inputs and with the receipts in the store.

    Making one raises `UsageError` if the run would lose a file. `own_outputs` has the indexes of the listed
    names that are the job's own files, and so are not inputs. Inputs are numbered without those.

    `format_1` looks up the notes that release 0.1 kept in place of receipts. `stopped_run` has the times of
    the first and the last record of the job's last run, if that did not reach its end. `value_files` is
    as in `Stage`. `other_files` are those that the job reads beside its inputs.
    """

    def __init__(
        self,
        files: MapOutput,
        names: Sequence[str],
        roots: Roots,
        database: Database | None,
        format_1: LookUp = lambda key: None,
        stopped_run: tuple[float, float] | None = None,
        value_files: Callable[[str], Iterable[str]] | None = None,
        other_files: Iterable[str] = (),
    ) -> None:
        self._files, self._format_1 = files, format_1
        self._real_folder = cache(os.path.realpath)
        self._listing = cache(_list_objects)
        stored = receipts.all_receipts(database) if database else []
        self._receipts = {self._place(receipt.path): receipt for receipt in stored}
        bounds = pairwise([*roots, (len(names), "")])
        root_of = [root for (first, root), (stop, _) in bounds for _ in range(first, stop)]
        listed = list(zip(names, root_of or [""] * len(names), strict=True))
        self._paths = self._paths_of(listed)
        if stopped_run and database and (files.of_files or value_files):
            self._replace_lost_receipts(listed, database, *stopped_run)
        self.own_outputs = self._find_own_outputs(names) if files.of_files else set()
        if self.own_outputs:
            listed = [it for index, it in enumerate(listed) if index not in self.own_outputs]
            self._paths = self._paths_of(listed)
            if not listed:
                raise UsageError(printable(f"every input is an output of this job, such as {names[0]}"))
        self._names = [name for name, _ in listed]
        self._check_paths()
        self._places = list(map(self._place, self._paths))
        self._stamps = list(map(self._stamp, self._paths))
        self._refuse_shared_paths()
        if files.of_files:
            other_files = chain(self._names, other_files)
        elif value_files:
            other_files = chain(chain.from_iterable(map(value_files, self._names)), other_files)
        self._refuse_to_replace(other_files)

    def is_stale(self, number: int, versions: Collection[bytes]) -> bool:
        """Whether an input's file is missing, was changed, or was made from none of `versions`."""
        receipt = self._receipts.get(self._places[number])
        return _is_stale(self._paths[number], self._stamps[number], receipt, versions, self._format_1)

    def prunable(self, passes_filters: Callable[[str], bool] = bool) -> list[Receipt]:
        """Return the receipts of the job's unchanged files whose inputs are gone or renumbered."""
        places, names = set(self._places), set(self._names)

        def exists(name: str, folder: str) -> bool:
            spellings = {name, name if is_url(name) or folder == os.getcwd() else os.path.join(folder, name)}
            return self._files.of_files and any(self._exists(it, passes_filters(name)) for it in spellings)

        def is_renumbered(receipt: Receipt) -> bool:
            return self._files.numbered and receipt.pattern == self._files.pattern

        return [
            receipt
            for place, receipt in self._receipts.items()
            if receipt.input is not None
            and place not in places
            and receipt.covers(self._stamp(receipt.path))
            and (
                is_renumbered(receipt)
                if receipt.input in names
                else not exists(receipt.input, receipt.folder)
            )
        ]

    def prune(self, database: Database, passes_filters: Callable[[str], bool] = bool) -> int:
        """Remove the files of `prunable`, and return how many there were."""
        gone = self.prunable(passes_filters)
        for receipt in gone:
            if is_url(receipt.path):
                from mrtree.output import remote

                remote.remove(receipt.path)
                continue
            try:
                _remove(receipt.path)
            except OSError as error:
                raise MrtreeError(printable(f"cannot prune {receipt.path}: {error.strerror}")) from None
        database.delete(receipt.address for receipt in gone)
        database.commit()
        return len(gone)

    def _paths_of(self, listed: Sequence[tuple[str, str]]) -> list[str]:
        return [self._files.path(name, number, root) for number, (name, root) in enumerate(listed)]

    def _replace_lost_receipts(
        self, listed: Sequence[tuple[str, str]], database: Database, began: float, ended: float
    ) -> None:
        """Record as stale the files that a killed run put in place after its last commit.

        That run was checked too, so a file that appeared at one of its output paths while it ran is its own.
        """
        for (name, _), path in zip(listed, self._paths, strict=True):
            with suppress(OSError, ValueError):
                is_new = began < os.lstat(path).st_ctime < ended + _UNCOMMITTED_SECONDS
                if is_new and (stamp := stamp_of(path)) and not self._is_own(path, stamp):
                    receipt = Receipt(path, stamp, None, self._files.pattern, name)
                    self._receipts[self._place(path)] = receipt
                    database.put(receipt.address, receipt.dump())

    def _check_paths(self) -> None:
        if self._paths and is_url(self._paths[0]):
            from mrtree.output import remote

            remote.check(self._paths[0])
        if check := self._files.check_path:
            from mrtree.sources.archive import has_archive_suffix

            for path in {tuple(path.rsplit(".", 2)[1:]): path for path in self._paths}.values():
                if not has_archive_suffix(path):  # a damaged archive is listed in place of its members
                    check(path)  # once for each suffix

    def _place(self, path: str) -> str:
        """Return one spelling for all the paths of a folder's entry. A link at the end is not followed."""
        if is_url(path := canonical(path)):
            return path
        folder, base = os.path.split(path)
        return os.path.join(self._real_folder(folder), base)

    def _stamp(self, path: str) -> str | None:
        return (
            self._listing(path.rpartition("/")[0]).get(path) if is_url(path) else stamp_of(self._place(path))
        )

    def _exists(self, name: str, passes_filters: bool) -> bool:
        """Whether an input that this run did not list is still there, as when a filter left it out."""
        if is_url(name):
            return not passes_filters or self._stamp(name) is not None  # it may be an archive's member
        try:
            os.lstat(name)
        except FileNotFoundError:
            return False
        except NotADirectoryError:  # a member of an archive, which is gone if it would have been listed
            archive = name
            while archive and not os.path.isfile(archive):
                archive = os.path.dirname(archive)
            return not (passes_filters and any(listed.startswith(archive + "/") for listed in self._names))
        except OSError:
            pass
        return True

    def _is_own(self, path: str, stamp: str | None) -> bool:
        if receipt := self._receipts.get(self._place(path)):
            return receipt.covers(stamp)
        return stamp is not None and self._format_1(os.fsencode(path)) == stamp.encode()

    def _find_own_outputs(self, names: Sequence[str]) -> set[int]:
        written = {it: old.path for it, old in self._receipts.items() if old.pattern == self._files.pattern}
        written |= {self._place(path): path for path in self._paths}
        paths = ((index, written.get(self._place(name))) for index, name in enumerate(names))
        return {index for index, path in paths if path and self._is_own(path, self._stamp(path))}

    def _refuse_shared_paths(self) -> None:
        owners: dict[str, str] = {}
        for name, path, place in zip(self._names, self._paths, self._places, strict=True):
            if (owner := owners.setdefault(place, name)) != name:
                raise UsageError(
                    printable(
                        f"--map-output gives {path} for both {owner} and {name}; "
                        "use {rel}, {} or {#} in it"
                    )
                )

    def _refuse_to_replace(self, inputs: Iterable[str]) -> None:
        """Compare by device and inode, which sees through every link and spelling."""
        foreign = {
            _identity(self._place(path)): path
            for path, stamp in zip(self._paths, self._stamps, strict=True)
            if stamp is not None and not self._is_own(path, stamp)
        }
        foreign.pop(None, None)
        for name in inputs if foreign else ():
            if _identity(name) in foreign:
                raise UsageError(
                    printable(
                        f"--map-output would replace the input {name}, which this job did not write. "
                        "Write to another folder or, if it is an old output, remove it"
                    )
                )


def _identity(name: str) -> object:
    """Return what all the names of one file share. That of an archive's member is the archive's."""
    if is_url(name := canonical(name)):
        return name
    try:
        found = os.stat(name)
    except NotADirectoryError:
        return _identity(os.path.dirname(name))
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino


def _list_objects(folder: str) -> Mapping[str, str]:
    from mrtree.output import remote

    return remote.versions(folder)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
