"""One call of `--map`: what the command is given, and where its result goes."""

from __future__ import annotations

import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from mrtree.errors import CallError, UsageError
from mrtree.shell import streaming, syntax
from mrtree.shell.keeping import KeptFiles
from mrtree.shell.running import Command, held, read_file, written_by
from mrtree.sources.compression import BLOCK
from mrtree.sources.file import Chunk, File
from mrtree.worker import context

_NUMBERED = re.compile(r"\{#\}|PARALLEL_SEQ|mapred\w*_(partition|(task|tip|attempt)_id)")
_ALLOWED = {
    "file": [*syntax.NAMES, "{#}", "{%}", "{out}"],
    "value": [*syntax.NAMES, "{#}", "{%}", "{out}"],
    "line": [*syntax.NAMES, "{%}", "{out}"],
    "chunk": ["{%}", "{out}"],
}


class Mapper:
    """With no command, an item's result is the item itself. `suffix` is for an `{out}` that is not kept."""

    def __init__(self, text: str | None, pattern: str | None, each: str, suffix: str) -> None:
        self.command = None if text is None else Command("--map", text, _ALLOWED[each])
        if pattern and each not in ("file", "value"):
            raise UsageError(f"--map-output names a file for each input, so it cannot go with --each {each}")
        self.kept = KeptFiles(pattern, each == "file") if pattern else None
        self._uses = self.command.placeholders if self.command else set()
        self._suffix = suffix if "{out}" in self._uses and not pattern else ""
        self._numbers = syntax.in_arithmetic(text or "")
        self.numbered = bool(_NUMBERED.search(f"{text} {pattern}"))
        self.version = ascii((self.command and self.command.version, pattern, self._suffix))

    def whole(self, item: Any) -> list[tuple[str | None, Any]]:
        """The mapper of a job that only maps."""
        if self.kept:
            deque(self.output(item, read_back=False), 0)
            return [(name_of(item), b"")]
        return [(name_of(item), held(self.output(item)))]

    def output(self, item: Any, read_back: bool = True) -> Iterator[bytes]:
        if not self.command:
            yield from _content(item)
        elif self.kept:
            path = self.kept.path(name_of(item) or "", context.current_call.get().item)
            with self.kept.making(path) as unfinished:
                self._run_into(unfinished, item)
            self.kept.note(path)
            yield from read_file(path) if read_back else ()
        elif "{out}" in self._uses:
            with tempfile.TemporaryDirectory(dir=context.scratch()) as folder:
                self._run_into(path := f"{folder}/out{self._suffix}", item)
                yield from read_file(path)
        else:
            yield from self._run(item)

    def _run_into(self, path: str, item: Any) -> None:
        assert self.command
        if "{out}" in self._uses:
            written_by(self.command, self._run(item, path), path)
        else:
            with open(path, "wb") as file:
                file.writelines(self._run(item))

    def _run(self, item: Any, out: str = "") -> Iterator[bytes]:
        assert self.command
        call, named = context.current_call.get(), self._uses & syntax.NAMES.keys()
        values = {"{#}": str(call.item + 1), "{%}": str(call.slot), "{out}": as_operand(out)}
        for placeholder in named:
            is_path = isinstance(item, File) and placeholder in ("{}", "{.}", "{//}")
            text = syntax.NAMES[placeholder](item._location if isinstance(item, File) else item)
            if placeholder in self._numbers and not re.fullmatch(r"\s*[-+]?\d+\s*", text):
                raise CallError(f"{placeholder} stands in arithmetic, and is not a whole number")
            values[placeholder] = as_operand(text) if is_path else text
        variables = {syntax.VARIABLES[placeholder]: value for placeholder, value in values.items()}
        return self.command.run(None if named else _content(item), variables | streaming.variables(item))


def name_of(item: File | Chunk | str) -> str | None:
    return item._name if isinstance(item, File) else item if isinstance(item, str) else None


def as_operand(path: str) -> str:
    """So spelled that no command takes it for an option."""
    return f"./{path}" if path.startswith("-") else path


def _content(item: File | Chunk | str) -> Iterable[bytes]:
    if isinstance(item, File):
        with item.open("rb") as file:
            yield from iter(partial(file.read, BLOCK), b"")
    else:
        yield item.bytes if isinstance(item, Chunk) else item.encode(errors="surrogateescape") + b"\n"
