"""Runs one shell command. It stays in its worker's process group, and so is stopped with the worker."""

from __future__ import annotations

import errno
import os
import re
import select
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from mrtree.blocks.held import Blob
from mrtree.errors import CallError, MrtreeError
from mrtree.worker import context
from mrtree.worker.errors import ended_with

_PIPE_BLOCK = 1 << 16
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
    functions: dict[str, str]  # exported functions as they are to run, by the variable that holds each
    numbered: bool  # whether it may read the number of its input


class Command:
    """A parsed command that can be run any number of times, from any thread."""

    def __init__(self, parsed: ParsedCommand) -> None:
        self.parsed = parsed
        self.option, self.version, self.placeholders = parsed.option, parsed.version, parsed.placeholders

    def run(
        self, stdin: Iterable[bytes] | None, variables: Mapping[str, str], files: Sequence[str] = ()
    ) -> Iterator[bytes]:
        """Yield the command's stdout as it comes, and raise at the end if the command failed."""
        errors = _Stderr()
        with self._start(stdin is not None, variables, files) as process:
            if call := context.current.get(None):
                call.on_timeout = partial(_kill, process)
            try:
                yield from _exchange(process, iter(stdin or ()), errors)
            except BaseException:
                _kill(process)
                raise
        if process.returncode:
            raise self._failure(process.returncode, errors.text())
        if printed := errors.text():
            sys.stderr.write(printed)
        for name, amount in errors.counters.items():
            context.count(name, amount)

    def _start(
        self, has_stdin: bool, variables: Mapping[str, str], files: Sequence[str]
    ) -> subprocess.Popen[bytes]:
        start: Callable[..., subprocess.Popen[bytes]] = partial(  # type: ignore[assignment]
            subprocess.Popen,
            bufsize=0,
            stdin=subprocess.PIPE if has_stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self._environment | {name.encode(): os.fsencode(it) for name, it in variables.items()},
        )
        if self._program:  # starting bash takes about as long as a short command does
            words = [
                "".join(variables[piece] if at % 2 else piece for at, piece in enumerate(word))
                for word in self.parsed.words
            ]
            with suppress(OSError):  # bash will say why, or run a script that has no #! line
                return start(words, executable=self._program)
        return start([self._bash, "-o", "pipefail", "-c", self.parsed.script, "bash", *files])

    @cached_property
    def _environment(self) -> dict[bytes, bytes]:
        added = dict(self.parsed.functions)
        if os.path.realpath(os.environ.get("PWD", "/")) != os.getcwd():  # bash would correct it too
            added["PWD"] = os.getcwd()
        return {**os.environb, **{os.fsencode(name): os.fsencode(value) for name, value in added.items()}}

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


def _exchange(process: subprocess.Popen[bytes], stdin: Iterator[bytes], errors: _Stderr) -> Iterator[bytes]:
    """Write a process's stdin and read its stdout and stderr at once, so that no pipe fills."""
    assert process.stdout and process.stderr
    poller, stdout = select.poll(), process.stdout.fileno()
    reading = {stdout, process.stderr.fileno()}
    for fd in reading:
        poller.register(fd, select.POLLIN)
    if process.stdin:
        os.set_blocking(process.stdin.fileno(), False)
        poller.register(process.stdin, select.POLLOUT)
    unsent, chunks = memoryview(b""), filter(None, stdin)
    while reading or (process.stdin and not process.stdin.closed):
        for fd, _ in poller.poll():
            if fd not in reading:
                unsent = unsent or memoryview(next(chunks, b""))
                with suppress(BrokenPipeError):  # it has read all that it wants
                    if unsent:
                        unsent = unsent[os.write(fd, unsent[:_PIPE_BLOCK]) :]
                        continue
                poller.unregister(fd)
                assert process.stdin
                process.stdin.close()
            elif not (data := os.read(fd, _PIPE_BLOCK)):
                poller.unregister(fd)
                reading.remove(fd)
            elif fd == stdout:
                yield data
            else:
                errors.add(data)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a command and every process that it started."""
    import psutil

    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        for each in [root, *root.children(recursive=True)] if process.returncode is None else ():
            with suppress(psutil.Error):
                each.kill()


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
