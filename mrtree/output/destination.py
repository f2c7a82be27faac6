"""Where an answer goes and in which format. All that can be wrong with that is found before the work."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from mrtree.errors import MrtreeError, UsageError
from mrtree.output import files, jsons, pickles, terminal, texts
from mrtree.output.answer import ResultRows
from mrtree.text import printable, printable_lines

if TYPE_CHECKING:
    from mrtree.plan.stage import Shape


def _parquet(answer: ResultRows) -> Iterator[bytes]:
    from mrtree.output.parquet import parquet

    return parquet(answer)


FORMATS: dict[str, Callable[[ResultRows], Iterator[bytes]]] = {
    "jsonl": jsons.json_lines,
    "json": jsons.json_document,
    "csv": partial(texts.delimited, delimiter=","),
    "tsv": partial(texts.delimited, delimiter="\t"),
    "txt": texts.plain_text,
    "md": texts.markdown,
    "pkl": pickles.pickled,
    "parquet": _parquet,
}
_BINARY = "pkl", "parquet"


@dataclass(frozen=True)
class Destination:
    """`path` is a file, or None or "-" for stdout. `format` wins over the file's suffix."""

    path: str | None = None
    format: str | None = None
    top: int | None = None
    shape: Shape = "pairs"

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise UsageError(f"--top must be at least 1, not {self.top}")
        if self.shape == "raw":
            for option, value in ("--format", self.format), ("--top", self.top):
                if value is not None:
                    raise UsageError(
                        f"{option} is for keys and values; this job's output is written as it is"
                    )
        elif self.shape == "records" and self.top is not None:
            raise UsageError("--top is for keys and values; this job's output is records")
        elif self._format not in (None, *FORMATS):
            known = ", ".join(FORMATS)
            if self.format is not None:
                raise UsageError(f"--format must be one of {known}, not {self.format!r}")
            raise UsageError(
                f"the suffix of {printable(str(self.path))} names no format. "
                f"Use one of {known}, or pass --format"
            )

    @property
    def _file(self) -> str | None:
        return None if self.path == "-" else self.path

    @property
    def _format(self) -> str | None:
        """The format that was asked for, if any."""
        if self.format is not None:
            return self.format.lower().removeprefix(".")
        if self._file is None or self.shape == "raw":
            return None
        suffix = os.path.splitext(self._file)[1][1:].lower()
        return None if suffix not in FORMATS and files.is_stream(self._file) else suffix

    def check(self) -> None:
        if self._format == "parquet" and not find_spec("pyarrow"):
            raise MrtreeError("Parquet needs pyarrow. Install it with: pip install 'mrtree[parquet]'")
        if self._file is not None:
            files.check_writable(self._file)
        elif self._format in _BINARY and sys.stdout.isatty():
            raise UsageError(f"--format {self._format} is not for a terminal; pass -o FILE")

    def write(self, answer: ResultRows) -> None:
        self.check()
        try:
            if self._file is None:
                files.write_stdout(self._chunks(answer, sys.stdout.isatty()))
            else:
                files.write_atomically(self._file, self._chunks(answer, on_terminal=False))
        except (MrtreeError, BrokenPipeError):
            raise
        except Exception as error:  # values bring their own code: their pickling, comparing and iterating
            cause = f"cannot write {self._file or 'the output'}: {type(error).__name__}: {error}"
            raise MrtreeError(printable(cause)) from error

    def _chunks(self, answer: ResultRows, on_terminal: bool) -> Iterator[bytes]:
        if self.shape == "raw":
            return _joined(answer, on_terminal)
        if self.top is not None:
            answer = answer.top(self.top)
        if not on_terminal:
            return FORMATS[self._format or "jsonl"](answer)
        if self._format is not None:
            return (
                _for_terminal(chunk.decode(errors="surrogateescape"))
                for chunk in FORMATS[self._format](answer)
            )
        lines = terminal.table(answer, shutil.get_terminal_size().columns, self.top or terminal.ROWS)
        return (_for_terminal(line + "\n") for line in lines)


def _for_terminal(text: str) -> bytes:
    return printable_lines(text).encode(sys.stdout.encoding, "replace")


def _joined(answer: ResultRows, on_terminal: bool) -> Iterator[bytes]:
    for _, value in answer.rows():
        if isinstance(value, str):
            yield _for_terminal(value) if on_terminal else texts.encode(value)
        elif isinstance(value, bytes):
            yield value
        else:
            yield from value.chunks()
