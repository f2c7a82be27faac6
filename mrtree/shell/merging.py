"""`--merge`: a combiner whose values are whole files. One is an input's path, or else bytes in the store."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from typing import Any

from mrtree import reducers
from mrtree.blocks.folds import Combining
from mrtree.blocks.held import Blob
from mrtree.errors import UsageError
from mrtree.shell import syntax
from mrtree.shell.mapping import Mapper, as_operand
from mrtree.shell.running import Command, held, read_file, written_by
from mrtree.worker import context

Whole = str | bytes | Blob


def suffix_of(output: str | None) -> str:
    """Many programs choose a format by it, so the files on the way to the output take it too."""
    match = re.search(r"(\.\w+)?\.(gz|bz2|xz|zst)\Z|\.\w+\Z", output or "", re.IGNORECASE)
    return match[0] if match else ""


def file_to_merge(mapper: Mapper, item: Any) -> list[tuple[str, Whole]]:
    if mapper.command:
        return [("merged", held(mapper.output(item)))]
    open(item._location, "rb").close()  # so that an unreadable input is blamed by itself
    return [("merged", item._location)]


class Merger:
    def __init__(self, text: str, suffix: str, width: int) -> None:
        self._command, self._suffix = Command("--merge", text, ["{in}", "{out}"]), suffix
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
            stdout = self._command.run(None, {syntax.VARIABLES["{out}"]: out}, paths)
            if "{out}" not in self._command.placeholders:
                return held(stdout)
            written_by(self._command, stdout, out)
            return held(read_file(out))


def _on_disk(file: Whole, path: str) -> str:
    if isinstance(file, str):
        return as_operand(file)
    chunks: Iterable[bytes] = [file] if isinstance(file, bytes) else file.chunks()
    with open(path, "wb") as copy:
        copy.writelines(chunks)
    return path
