"""`--merge`: a combiner whose values are whole files."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from typing import Any

from mrtree import reducers
from mrtree.blocks.folds import Combining
from mrtree.blocks.held import Blob
from mrtree.errors import UsageError
from mrtree.shell.command import Command, held, read_file, written_by
from mrtree.shell.mapping import Mapper, as_operand
from mrtree.shell.placeholders import VARIABLES
from mrtree.worker import context

Whole = str | bytes | Blob  # the path of a local input, or the content of any other file


def suffix_of(output: str | None) -> str:
    """Return the output's suffix. Intermediate files get it too, since programs choose a format by it."""
    match = re.search(r"(\.\w+)?\.(gz|bz2|xz|zst)\Z|\.\w+\Z", output or "", re.IGNORECASE)
    return match[0] if match else ""


def file_to_merge(mapper: Mapper, item: Any) -> list[tuple[str, Whole]]:
    """The mapper of a job with --merge: it gives the command's result, or else the input itself."""
    if mapper.command:
        return [("merged", held(mapper.output(item)))]
    path = item._local()
    if not item._input.is_local:  # its local copy is removed after this call
        return [("merged", held(read_file(path)))]
    open(path, "rb").close()  # so that an unreadable input fails by itself, and not the merge
    return [("merged", path)]


class Merger:
    """Makes a reducer from the --merge command, which gets up to `width` files at a time."""

    def __init__(self, command: Command, suffix: str, width: int) -> None:
        self._command, self._suffix = command, suffix
        if "{in}" not in self._command.placeholders:
            raise UsageError("--merge needs {in} for its files, as in: --merge 'sort -m {in}'")
        self.reducer = reducers.from_fold("merge", Combining(self._merge, width))
        self.version = ascii((self._command.version, suffix, width))

    def _merge(self, key: str, files: list[Whole]) -> Whole:
        if len(files) == 1:
            return held(read_file(files[0])) if isinstance(files[0], str) else files[0]
        with tempfile.TemporaryDirectory(dir=context.scratch()) as folder:
            paths = [_on_disk(file, f"{folder}/{at}{self._suffix}") for at, file in enumerate(files)]
            out = f"{folder}/out{self._suffix}"
            stdout = self._command.run(None, {VARIABLES["{out}"]: out}, paths)
            if "{out}" not in self._command.placeholders:
                return held(stdout)
            written_by(self._command, stdout, out)
            return held(read_file(out))


def _on_disk(file: Whole, path: str) -> str:
    """Return the name of a file with this content, which is written to `path` if it has none."""
    if isinstance(file, str):
        return as_operand(file)
    chunks: Iterable[bytes] = [file] if isinstance(file, bytes) else file.chunks()
    with open(path, "wb") as copy:
        copy.writelines(chunks)
    return path
