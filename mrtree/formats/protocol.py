"""What a format must provide, and what it is given."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cached_property
from importlib import import_module
from itertools import chain
from typing import Any, BinaryIO, Protocol, cast

from mrtree.errors import CallError, MrtreeError
from mrtree.formats.batches import Opened, Split
from mrtree.formats.modes import REVISION, Mode, flags_given
from mrtree.formats.scratch import Scratch
from mrtree.formats.text import Text
from mrtree.plan.stage import Reading
from mrtree.sources.compression import plain_suffix
from mrtree.sources.inputs import Input
from mrtree.sources.streams import HEAD, refuse_archive


class Format(Protocol):
    """A module that reads one kind of file. `registry.FORMATS` says which inputs it gets."""

    def split(self, request: Request) -> list[Split] | None:
        """Cut the input into at least one split. Return None if it can only be read from its start."""

    def read(self, request: Request, split: Split | None, first: int, stop: float) -> Opened:
        """Open a split, or the whole input. The batches must cover `first <= offset < stop`, or more."""


class Request:
    """One input, and how the job wants it read. It is used for one split or read, and opens nothing early."""

    def __init__(
        self, input: Input, mode: Mode, reading: Reading, split_size: int, scratch: Scratch | str | None
    ) -> None:
        self.input, self.mode, self.reading, self.split_size = input, mode, reading, split_size
        self.scratch = scratch if isinstance(scratch, Scratch) else Scratch(scratch)
        self.suffix = plain_suffix(input.name)
        self._blocks = input.content()

    def again(self) -> Request:
        """Return an equal request that has read nothing yet."""
        return Request(self.input, self.mode, self.reading, self.split_size, self.scratch)

    @cached_property
    def magic(self) -> bytes:
        """The first 512 bytes, decompressed."""
        start = b""
        while len(start) < HEAD and (block := next(self._blocks, b"")):
            start += block
        self._blocks = chain([start], self._blocks)
        return start[:HEAD]

    @cached_property
    def text(self) -> Text:
        """The input as text, from the open file that gave `magic`."""
        refuse_archive(self.magic)
        return Text(self.input, self._blocks, self.reading, self.suffix)

    def open(self) -> BinaryIO:
        """Open the decompressed bytes as a seekable file. A compressed input goes to a temporary one."""
        if not self.input.compression:
            return cast(BinaryIO, self.input.open())
        import tempfile

        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.writelines(self.input.content())
        file.seek(0)
        return cast(BinaryIO, file)

    def layout(self, format: str, details: Any = None) -> bytes:
        """Pack a `Split.layout`: the format, its revision, and the JSON `details` that its reader needs."""
        return json.dumps([format, REVISION[format], self.reading.encoding, details]).encode()

    def refuse(self, settings: Iterable[str], what: str) -> None:
        """Raise if the job has any of these settings, which mean nothing for this kind of input."""
        if flags := flags_given(self.reading, settings):
            raise CallError(f"is {what}, to which {flags[0]} does not apply")


def unpack(split: Split) -> tuple[str, Any]:
    """Return the format and the details that `Request.layout` packed."""
    format, _, _, details = json.loads(split.layout.partition(b"\n")[0])
    return format, details


def library(module: str, purpose: str, extra: str) -> Any:
    """Import a library of an extra. If it is missing, stop the job with the line that installs it."""
    try:
        return import_module(module)
    except ImportError:
        raise MrtreeError(f"{purpose} needs the {extra} extra: pip install 'mrtree[{extra}]'") from None
