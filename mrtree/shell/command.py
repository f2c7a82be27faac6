"""Runs one shell command, and turns its exit code and stderr into a result or a failure."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from mrtree.blocks.held import Blob
from mrtree.errors import CallError, MrtreeError
from mrtree.shell.process import CommandProcess, inheritable_descriptors
from mrtree.worker import context
from mrtree.worker.errors import ended_with

_STORED_BLOCK = 1 << 20
_STDERR_KEPT = 1 << 14  # bytes, from its end
_CUT_OFF = 141  # 128 + SIGPIPE
_COUNTER = re.compile(rb"reporter:counter:([^,]*),([^,]*),\s*([-+]?\d{1,18})\s*")


class ParsedCommand(NamedTuple):
    """All that a worker needs to know of a command's text, as plain data. `parsing.parse` makes it."""

    option: str  # such as "--map"
    version: str  # the hash of its text and its scripts
    script: str  # for bash
    words: tuple[tuple[str, ...], ...]  # if it needs no shell; see `Script.plain_words`
    placeholders: frozenset[str]
    numbers: frozenset[str]  # the placeholders that stand in arithmetic
    exported: dict[str, str]  # the variables and functions that it names, which a Dask worker may lack
    numbered: bool  # whether it may read the number of its input


class Command:
    """A parsed command that can be run any number of times, from any thread."""

    def __init__(self, parsed: ParsedCommand) -> None:
        self.parsed = parsed
        self.option, self.version, self.placeholders = parsed.option, parsed.version, parsed.placeholders

    def run(
        self,
        stdin: Iterable[bytes] | None,
        variables: Mapping[str, str],
        files: Sequence[str] = (),
        timeout: float | None = None,
    ) -> Iterator[bytes]:
        """Yield the command's stdout as it comes, and raise at the end if the command failed.

        `timeout` is for a command inside a call that the engine does not time.
        """
        errors = _Stderr()
        with self._start(stdin is not None, variables, files) as process:
            if call := context.current.get(None):
                call.on_timeout = process.kill
            with self._killed_after(timeout, process) if timeout else nullcontext():
                yield from process.exchange(stdin or (), errors.add)
        if process.exit_code:
            raise self._failure(process.exit_code, errors.text())
        if printed := errors.text():
            sys.stderr.write(printed)
        for name, amount in errors.counters.items():
            context.count(name, amount)

    @contextmanager
    def _killed_after(self, seconds: float, process: CommandProcess) -> Iterator[None]:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
        if expired.is_set():
            raise CallError(f"{self.option} timed out after {seconds:g} s")

    def _start(self, has_stdin: bool, variables: Mapping[str, str], files: Sequence[str]) -> CommandProcess:
        how = self._environment | dict(variables), has_stdin, self._inherited
        if self._program:  # starting bash takes about as long as a short command does
            words = [
                "".join(variables[piece] if at % 2 else piece for at, piece in enumerate(word))
                for word in self.parsed.words
            ]
            with suppress(OSError):  # bash will say why, or run a script that has no #! line
                return CommandProcess(self._program, words, *how)
        words = [self._bash, "-o", "pipefail", "-c", self.parsed.script, "bash", *files]
        return CommandProcess(self._bash, words, *how)

    @cached_property
    def _environment(self) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if name} | self.parsed.exported
        if os.path.realpath(environment.get("PWD", "/")) != os.getcwd():  # bash would correct it too
            environment["PWD"] = os.getcwd()
        return environment

    @cached_property
    def _inherited(self) -> list[int]:
        return inheritable_descriptors()

    @cached_property
    def _program(self) -> str | None:
        return shutil.which(self.parsed.words[0][0]) if self.parsed.words else None

    @cached_property
    def _bash(self) -> str:
        if not (path := shutil.which("bash") or shutil.which("bash", path=os.defpath)):
            raise MrtreeError("a shell job needs bash, which is not on PATH")
        return path

    def _failure(self, code: int, stderr: str) -> Exception:
        last = stderr.strip().rpartition("\n")[2]
        if last.endswith(full := os.strerror(errno.ENOSPC)):
            return OSError(errno.ENOSPC, full)
        if code == _CUT_OFF and not last:
            last = "a pipe was closed early, so the rest was skipped; add || true to the pipeline"
        ending = ended_with(128 - code if 128 < code < 160 else code)  # bash reports a signal as 128 + N
        who = "" if self.option == "--map" else f"{self.option} "
        return CallError(f"{who}{ending}{last and f': {last}'}", stderr.rstrip())


class _Stderr:
    """Collects the end of a command's stderr, and the Hadoop counters in it."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self._lines = self._rest = b""

    def add(self, data: bytes) -> None:
        *lines, rest = (self._rest + data).split(b"\n")
        printed = []
        for line in lines:
            if counter := _COUNTER.fullmatch(line):
                self.counters[b".".join(counter.group(1, 2)).decode(errors="replace")] += int(counter[3])
            else:
                printed.append(line + b"\n")
        self._lines, self._rest = b"".join([self._lines, *printed])[-_STDERR_KEPT:], rest[-_STDERR_KEPT:]

    def text(self) -> str:
        return (self._lines + self._rest).decode(errors="backslashreplace")


def in_parts(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield the same bytes in parts of `size`, however they arrived."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= size:
            yield bytes(buffer[:size])
            del buffer[:size]
    if buffer:
        yield bytes(buffer)


def held(chunks: Iterable[bytes]) -> bytes | Blob:
    """Return an output as a value: bytes if it is small, and else a reference to the store."""
    parts = in_parts(chunks, _STORED_BLOCK)
    first = next(parts, b"")
    return first if len(first) < _STORED_BLOCK else Blob.write(context.blocks(), chain([first], parts))


def read_file(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _STORED_BLOCK), b"")


def written_by(command: Command, stdout: Iterable[bytes], path: str) -> None:
    """Finish a command whose result is the file `{out}`, and pass its stdout on as printed text."""
    for chunk in stdout:
        sys.stdout.write(chunk.decode(errors="backslashreplace"))
    if not os.path.isfile(path):
        raise CallError(f"{command.option} wrote no file at {{out}}")
