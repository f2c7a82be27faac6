"""One call of `--map`: what the command is given, and where its result goes."""

from __future__ import annotations

import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from mrtree.errors import CallError
from mrtree.formats.batches import ZEROS
from mrtree.shell import placeholders, streaming, sweeps
from mrtree.shell.command import Command, held, read_file, written_by
from mrtree.shell.placeholders import VARIABLES
from mrtree.sources.compression import BLOCK
from mrtree.sources.file import Chunk, File
from mrtree.sources.names import NAME_PARTS
from mrtree.worker import context

if TYPE_CHECKING:
    from mrtree.output.map_output import MapOutput


class Mapper:
    """Runs the --map command on one item. With no command, an item's result is its own content.

    `suffix` is that of a temporary `{out}` file. `sources` is the number of a sweep's sources, or 0.
    `reads_lines` says that such content is split into lines, and so cannot start with zero bytes.
    """

    def __init__(
        self, command: Command | None, files: MapOutput | None, suffix: str, sources: int, reads_lines: bool
    ) -> None:
        self.command, self.files, self._sources, self._reads_lines = command, files, sources, reads_lines
        used = command.placeholders if command else frozenset()
        self._writes_out = "{out}" in used
        self._suffix = suffix if self._writes_out and not files else ""
        # For each variable that holds a part of the name: its placeholder, the part, and the word.
        self._name_parts = [
            (placeholders.word_variable(part, index, sources), placeholder, part, index)
            for placeholder in sorted(used)
            for part, index in placeholders.name_parts(placeholder, sources)
        ]
        self.version = ascii((command and command.version, files and files.pattern, self._suffix))

    def whole(self, item: Any) -> list[tuple[str | None, Any]]:
        """Return the one pair of a job that only maps: the item's name and the command's result."""
        if self.files:
            deque(self.output(item, read_back=False), 0)
            return [(_name_of(item), b"")]
        return [(_name_of(item), held(self.output(item)))]

    def output(self, item: Any, read_back: bool = True) -> Iterator[bytes]:
        """Run the command, and yield its result: its stdout, or the file that it wrote."""
        if not self.command:
            yield from _without_zeros(_content(item)) if self._reads_lines else _content(item)
        elif self.files:
            from mrtree.worker.encode import input_file

            with input_file(self.files) as (unfinished, _):
                self._run_into(unfinished, item)
                yield from read_file(unfinished) if read_back else ()
        elif self._writes_out:
            with tempfile.TemporaryDirectory(dir=context.scratch()) as folder:
                self._run_into(path := f"{folder}/out{self._suffix}", item)
                yield from read_file(path)
        else:
            yield from self._run(item)

    def _run_into(self, path: str, item: Any) -> None:
        assert self.command
        if self._writes_out:
            written_by(self.command, self._run(item, path), path)
        else:
            with open(path, "wb") as file:
                file.writelines(self._run(item))

    def _run(self, item: Any, out: str = "") -> Iterator[bytes]:
        assert self.command
        call, variables = context.current.get(), streaming.variables(item)
        variables[VARIABLES["{#}"]], variables[VARIABLES["{%}"]] = str(call.item + 1), str(call.slot)
        variables[VARIABLES["{out}"]] = as_operand(out)
        words = sweeps.words_of(item) if self._sources else [item]
        for variable, placeholder, part, index in self._name_parts:
            text = _file_part(item, part) if isinstance(item, File) else NAME_PARTS[part](words[index])
            if placeholder in self.command.parsed.numbers and not re.fullmatch(r"\s*[-+]?\d+\s*", text):
                raise CallError(f"{placeholder} stands in arithmetic, and is not a whole number")
            variables[variable] = text
        return self.command.run(None if self._name_parts or self._sources else _content(item), variables)


def _name_of(item: File | Chunk | str) -> str | None:
    return item.name if isinstance(item, File) else item if isinstance(item, str) else None


def _file_part(file: File, part: str) -> str:
    """Return a placeholder's text for a file. For a URL or a member, `{}` alone makes a local copy."""
    text = NAME_PARTS[part](file._local() if part == "{}" or file._input.is_local else file.name)
    return as_operand(text) if part in ("{}", "{.}", "{//}") else text


def as_operand(path: str) -> str:
    """Return a spelling of `path` that no command takes for an option."""
    return f"./{path}" if path.startswith("-") else path


def _without_zeros(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Leave out and count the zero bytes that logrotate's copytruncate can leave at the start of a log."""
    for block in (rest := iter(blocks)):
        if zeros := len(block) - len(block := block.lstrip(b"\0")):
            context.tally(ZEROS, zeros)
        if block:
            yield block
            yield from rest


def _content(item: File | Chunk | str) -> Iterable[bytes]:
    """Yield what a command gets on stdin."""
    if isinstance(item, File):
        with item.open("rb") as file:
            yield from iter(partial(file.read, BLOCK), b"")
    else:
        yield item.bytes if isinstance(item, Chunk) else item.encode(errors="surrogateescape") + b"\n"
