"""One command in bash. It stays in its worker's process group, and so is stopped with it."""

from __future__ import annotations

import errno
import os
import re
import select
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain

from mrtree.blocks.held import Blob
from mrtree.errors import CallError, MrtreeError, UsageError
from mrtree.plan.tasks import fingerprint
from mrtree.shell import syntax
from mrtree.shell.scripts import scripts
from mrtree.worker import context
from mrtree.worker.errors import ended_with
from mrtree.worker.scan import file_digest

_PIPE = 1 << 16
_PART = 1 << 20
_KEPT = 1 << 14  # of stderr
_CUT_OFF = 141  # 128 + SIGPIPE
# Under pipefail, `yes | head` fails. This lets a pipeline pass whose only trouble was a closed pipe.
_FORGIVING = f"""trap 'set -- $? "${{PIPESTATUS[@]}}"; if [[ $1 = {_CUT_OFF} && ${{@: -1}} = 0
&& $- != *e* ]]; then for s; do [ $s = 0 -o $s = {_CUT_OFF} ] || exit $s; done;
exit 0; fi' EXIT; """.replace("\n", " ")
_COUNTER = re.compile(rb"reporter:counter:([^,]*),([^,]*),\s*([-+]?\d{1,18})\s*")


class Command:
    def __init__(self, option: str, text: str, allowed: Iterable[str] = ()) -> None:
        """Where nothing is `allowed`, braces are the command's own."""
        self.option = option
        self.placeholders: set[str] = set(syntax.PLACEHOLDER.findall(text)) if allowed else set()
        if unknown := sorted(self.placeholders.difference(allowed)):
            raise UsageError(f"{unknown[0]} means nothing in this {option}, which takes {' '.join(allowed)}")
        bare = syntax.unquoted(text).replace("||", ";")
        # Bash skips what follows `&&` when a pipeline is cut off, so that cannot be let pass.
        forgives = "|" in bare and "&&" not in bare.partition("|")[2]
        self._script = _FORGIVING * forgives + (syntax.with_variables(text) if allowed else text)
        named = [(path, file_digest(path, os.path.getsize(path))) for path in scripts(text)]
        self.version = fingerprint(text, named).hex()

    def run(
        self, stdin: Iterable[bytes] | None, variables: Mapping[str, str], files: Sequence[str] = ()
    ) -> Iterator[bytes]:
        """Its stdout, as it comes. Raises at the end if it failed."""
        pipe, errors = subprocess.PIPE, _Stderr()
        with subprocess.Popen(
            [_bash(), "-o", "pipefail", "-c", self._script, "bash", *files],
            bufsize=0,
            stdin=subprocess.DEVNULL if stdin is None else pipe,
            stdout=pipe,
            stderr=pipe,
            env={**os.environ, **variables},
        ) as process:
            if call := context.current_call.get(None):
                call.on_timeout = partial(_kill, process)
            try:
                yield from _exchange(process, iter(stdin or ()), errors)
            except BaseException:
                _kill(process)
                raise
        if process.returncode:
            raise self._failure(process.returncode, errors.text())
        sys.stderr.write(errors.text())
        for name, amount in errors.counters.items():
            context.count(name, amount)

    def _failure(self, code: int, stderr: str) -> Exception:
        last = stderr.strip().rpartition("\n")[2]
        if last.endswith(full := os.strerror(errno.ENOSPC)):
            return OSError(errno.ENOSPC, full)
        if code == _CUT_OFF and not last:
            last = "a pipe was closed early, so the rest was skipped; use ; and no && or set -e after it"
        ending = ended_with(128 - code if 128 < code < 160 else code)  # as bash reports a signal
        who = "" if self.option == "--map" else f"{self.option} "
        return CallError(f"{who}{ending}{last and f': {last}'}", stderr.rstrip())


@cache
def _bash() -> str:
    if not (path := shutil.which("bash") or shutil.which("bash", path=os.defpath)):
        raise MrtreeError("a shell job needs bash, which is not on PATH")
    return path


class _Stderr:
    """The end of what a command said, and its Hadoop counters."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self._lines = self._rest = b""

    def add(self, data: bytes) -> None:
        *lines, rest = (self._rest + data).split(b"\n")
        said = []
        for line in lines:
            if counter := _COUNTER.fullmatch(line):
                self.counters[b".".join(counter.group(1, 2)).decode(errors="replace")] += int(counter[3])
            else:
                said.append(line + b"\n")
        self._lines, self._rest = b"".join([self._lines, *said])[-_KEPT:], rest[-_KEPT:]

    def text(self) -> str:
        return (self._lines + self._rest).decode(errors="backslashreplace")


def _exchange(process: subprocess.Popen[bytes], stdin: Iterator[bytes], errors: _Stderr) -> Iterator[bytes]:
    """Feed and read side by side, so that no pipe fills."""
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
                        unsent = unsent[os.write(fd, unsent[:_PIPE]) :]
                        continue
                poller.unregister(fd)
                assert process.stdin
                process.stdin.close()
            elif not (data := os.read(fd, _PIPE)):
                poller.unregister(fd)
                reading.remove(fd)
            elif fd == stdout:
                yield data
            else:
                errors.add(data)


def _kill(process: subprocess.Popen[bytes]) -> None:
    import psutil

    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        for each in [root, *root.children(recursive=True)] if process.returncode is None else ():
            with suppress(psutil.Error):
                each.kill()


def in_parts(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes, in parts of `size`, however they arrived."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= size:
            yield bytes(buffer[:size])
            del buffer[:size]
    if buffer:
        yield bytes(buffer)


def held(chunks: Iterable[bytes]) -> bytes | Blob:
    """An output of any size, as a value."""
    parts = in_parts(chunks, _PART)
    first = next(parts, b"")
    return first if len(first) < _PART else Blob.write(context.blocks(), chain([first], parts))


def read_file(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _PART), b"")


def written_by(command: Command, stdout: Iterable[bytes], path: str) -> None:
    """Run a command whose result is the file `{out}`. Its stdout is then only something that it printed."""
    for chunk in stdout:
        sys.stdout.write(chunk.decode(errors="backslashreplace"))
    if not os.path.isfile(path):
        raise CallError(f"{command.option} wrote no file at {{out}}")
