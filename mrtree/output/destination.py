"""Where a result goes, and in which format: a file, numbered shards, a URL or stdout.

All that can be wrong with a destination is found before the work starts.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mrtree.errors import MrtreeError, UsageError
from mrtree.frozen import frozen
from mrtree.output import compression, files, parts
from mrtree.output.encoders import to_utf8
from mrtree.output.parts import FORMATS, EncodingWorkers, Layout
from mrtree.output.receipts import Receipt, is_marked, mark, stamp_of
from mrtree.output.rows import ResultRows
from mrtree.sources.urls import is_url
from mrtree.text import printable, printable_lines

if TYPE_CHECKING:
    from mrtree.plan.stage import Shape

SHARD = "{shard}"
_SHARD_SIZE = 256 << 20
_BINARY = "pkl", "parquet"
_OTHER_SUFFIXES = {"ndjson": "jsonl"}


def layout_of(path: str | None, format: str | None, raw_cells: bool, shard_size: int | None = None) -> Layout:
    """Choose a file's format and compression by its suffixes. `format` wins, and None as `path` is stdout."""
    suffixes = os.path.basename(path or "").lower().split(".")[1:]
    packed = suffixes.pop() if suffixes and suffixes[-1] in compression.SUFFIXES else None
    known = ", ".join(FORMATS)
    if format is not None:
        if (name := format.lower().removeprefix(".")) not in FORMATS:
            raise UsageError(f"--format must be one of {known}, not {format!r}")
    elif (name := _OTHER_SUFFIXES.get(last := "".join(suffixes[-1:]), last)) not in FORMATS:
        if path is not None and not files.is_stream(path):
            raise UsageError(
                f"the suffix of {printable(path)} names no format. Use one of {known}, or pass --format"
            )
        name = "jsonl"
    if name == "parquet" and packed:
        raise UsageError(f"Parquet is compressed already; leave .{packed} out of {printable(str(path))}")
    if raw_cells and name not in ("csv", "tsv"):
        raise UsageError(f"--raw-cells is for CSV and TSV, and this output is {name}")
    return Layout(name, packed, shard_size, raw_cells)


def require_pyarrow(purpose: str = "Parquet") -> None:
    if not find_spec("pyarrow"):
        raise MrtreeError(f"{purpose} needs pyarrow. Install it with: pip install 'mrtree[parquet]'")


def shard_path(pattern: str, number: int) -> str:
    return pattern.replace(SHARD, f"{number:05}")


def existing_shards(pattern: str) -> list[str]:
    """Return the files that a `{shard}` pattern names and that exist now."""
    folder, name = os.path.split(pattern)
    if is_url(pattern):
        from mrtree.output import remote

        names = [url.rpartition("/")[2] for url in remote.versions(folder)]
    else:
        names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    matches = re.compile(r"(\d{5}|[1-9]\d{5})".join(map(re.escape, name.split(SHARD)))).fullmatch
    return [pattern.removesuffix(name) + it for it in sorted(filter(matches, names))]


@frozen
class Destination:
    """An output and its options. `path` is a file or a URL, or None or "-" for stdout."""

    path: str | None = None
    format: str | None = None
    top: int | None = None
    shape: Shape = "pairs"
    shard_size: int | None = None
    raw_cells: bool = False

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise UsageError(f"--top must be at least 1, not {self.top}")
        if self.shard_size and not self.is_sharded:
            raise UsageError("--shard-size needs numbered files, as in -o 'out/{shard}.jsonl'")
        if SHARD in os.path.dirname(self._file or ""):
            raise UsageError("{shard} belongs in the file's name, as in -o 'out/{shard}.jsonl'")
        if self.shape == "raw":
            given = {"--format": self.format, "--top": self.top, "--raw-cells": self.raw_cells}
            for option, value in (given | {SHARD: self.is_sharded}).items():
                if value:
                    raise UsageError(
                        f"{option} is for keys and values; this job's output is written as it is"
                    )
        elif self.shape == "records" and self.top is not None:
            raise UsageError("--top is for keys and values; this job's output is records")
        else:
            self.layout()

    @property
    def _file(self) -> str | None:
        return None if self.path == "-" else self.path

    @property
    def is_sharded(self) -> bool:
        return SHARD in (self._file or "")

    def layout(self) -> Layout:
        shard_size = (self.shard_size or _SHARD_SIZE) if self.is_sharded else None
        return layout_of(self._file, self.format, self.raw_cells, shard_size)

    def check(self) -> None:
        """Raise now what writing would raise later."""
        format, path = None if self.shape == "raw" else self.layout().format, self._file
        if format == "parquet":
            require_pyarrow()
        if path is None:
            if format in _BINARY and sys.stdout.isatty():
                raise UsageError(f"--format {format} is not for a terminal; pass -o FILE")
        elif is_url(path):
            from mrtree.output import remote

            remote.check(path)
        else:
            # The folder of shards is made when they are written, so the first missing one must be possible.
            while self.is_sharded and not os.path.exists(os.path.dirname(path) or "."):
                path = os.path.dirname(path)
            files.check_writable(path)

    def write(
        self,
        result: ResultRows,
        workers: EncodingWorkers | None = None,
        keep: Callable[[Sequence[Receipt]], None] = lambda receipts: None,
    ) -> int:
        """Write a result, and return how many files that made.

        `keep` is given their receipts, before they appear if they are local.
        """
        self.check()
        path = self._file
        try:
            if self.top is not None:
                result = result.top(self.top)
            if path is None and sys.stdout.isatty():
                files.write_stdout(self._for_terminal(result))
            elif path is None or files.is_stream(path):
                with closing(self._files(result, workers, None)) as contents:
                    chunks: Any = next(contents)
                    files.write_stdout(chunks) if path is None else files.write_atomically(path, chunks)
            else:
                with files.reporting_errors(path):
                    return self._write_files(path, result, workers, keep)
        except (MrtreeError, BrokenPipeError):
            raise
        except Exception as error:  # values bring their own code: their pickling, comparing and iterating
            cause = f"cannot write {path or 'the output'}: {type(error).__name__}: {error}"
            raise MrtreeError(printable(cause)) from error
        return 0

    def _files(self, result: ResultRows, workers: EncodingWorkers | None, scratch: str | None) -> Any:
        if self.shape == "raw":
            yield raw_bytes(result, on_terminal=False)
        else:
            yield from parts.encode_files(result, self.layout(), workers, scratch)

    def _write_files(
        self,
        path: str,
        result: ResultRows,
        workers: EncodingWorkers | None,
        keep: Callable[[Sequence[Receipt]], None],
    ) -> int:
        """Make every file under a temporary name, and only then put them all in place."""
        made: dict[str, str] = {}  # the temporary file of each final one
        with self._staging(path) as folder, closing(self._files(result, workers, folder)) as contents:
            for number, chunks in enumerate(contents):
                final = shard_path(path, number)
                made[final] = os.path.join(folder, f"file-{number}")
                files.write_new(made[final], chunks, like=None if is_url(path) else final)
                if self.is_sharded:  # a job with other parameters, and so another store, may write here next
                    mark(made[final], os.path.basename(path), final)
            if is_url(path):
                from mrtree.output import remote

                for final, temporary in made.items():
                    keep([Receipt(final, remote.upload(temporary, final))])
            else:
                keep([Receipt(final, stamp_of(new) or "", stamp_of(final)) for final, new in made.items()])
                for final, temporary in made.items():
                    os.replace(temporary, os.path.realpath(final))
        return len(made)

    @contextmanager
    def _staging(self, path: str) -> Iterator[str]:
        if is_url(path):
            import tempfile

            path = os.path.join(tempfile.gettempdir(), os.path.basename(path))
        elif self.is_sharded:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with files.staging_folder(os.path.realpath(path)) as folder:
            yield folder

    def _for_terminal(self, result: ResultRows) -> Iterable[bytes]:
        from mrtree.output import terminal

        if self.shape == "raw":
            return raw_bytes(result, on_terminal=True)
        if self.format is not None:
            return map(printable_bytes, parts.encode_whole(result, self.layout()))
        lines = terminal.table(result, shutil.get_terminal_size().columns, self.top or terminal.ROWS)
        return (_printable_text(line + "\n") for line in lines)


def remove_later_shards(pattern: str, written: int, is_own: Callable[[str], bool]) -> list[str]:
    """Remove the shards that an earlier, larger result left. Return any others with such names."""
    current, others = {shard_path(pattern, number) for number in range(written)}, []
    for path in reversed([it for it in existing_shards(pattern) if it not in current]):
        if not (is_own(path) or is_marked(path, os.path.basename(pattern))):
            others.append(path)
        elif is_url(path):
            from mrtree.output import remote

            remote.remove(path)
        else:
            with files.reporting_errors(path):
                os.unlink(path)
    return others[::-1]


def _printable_text(text: str) -> bytes:
    return printable_lines(text).encode(sys.stdout.encoding, "replace")


def printable_bytes(data: bytes) -> bytes:
    """Escape the control characters in encoded text, for a terminal."""
    return _printable_text(data.decode(errors="surrogateescape"))


def raw_bytes(result: ResultRows, on_terminal: bool) -> Iterator[bytes]:
    """Yield the values of a job whose output is written as it is, such as a command's."""
    for _, value in result.rows():
        if isinstance(value, str):
            yield _printable_text(value) if on_terminal else to_utf8(value)
        elif isinstance(value, bytes):
            yield value
        else:
            yield from value.chunks()
