"""Running one command, in a scratch folder with a store of its own, and seeing what it cost.

`timed` only waits, so that nothing disturbs the time. `watched` samples the process tree, and is for
every other figure. It needs Linux's /proc.
"""

import json
import os
import pty
import select
import shlex
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.data import Data

HERE = Path(__file__).parent
ANSWER = "answer.jsonl"
MRTREE = [sys.executable, "-m", "mrtree"]
_TICK = 0.05

Command = Sequence[str | Path]


class Invalid(Exception):
    """A command failed or gave a wrong answer, so its time means nothing."""


@dataclass(frozen=True)
class Bench:
    """The settings of a run of the benchmarks, and the commands that follow from them."""

    data: Data
    workers: int
    rounds: int

    def mrtree(self, *arguments: str | Path, progress: str = "json") -> Command:
        return [*MRTREE, "run", *arguments, "-j", str(self.workers), "-o", ANSWER, "--progress", progress]

    def job(self, name: str, *arguments: str | Path, progress: str = "json") -> Command:
        return self.mrtree(HERE / "jobs" / name, *arguments, progress=progress)

    def peer(self, name: str, workload: str, *inputs: Path) -> Command:
        return [sys.executable, "-P", HERE / "peers.py", name, workload, str(self.workers), ANSWER, *inputs]

    def record_peer(self, name: str, *arguments: str | Path) -> Command:
        return [sys.executable, "-P", HERE / "record_peers.py", name, str(self.workers), *arguments]

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self.data.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="run-", dir=self.data.cache) as folder:
            yield Path(folder)


@dataclass(frozen=True)
class Sample:
    """CPU seconds so far and anonymous bytes now, of the first process and of the whole tree."""

    time: float
    own_cpu: float
    cpu: float
    own_memory: int
    memory: int


@dataclass
class Trace:
    """The samples of one watched command."""

    began: float
    samples: list[Sample] = field(default_factory=list)
    events: dict[str, Sample] = field(default_factory=dict)  # at the first progress event of each kind

    @property
    def seconds(self) -> float:
        return self.samples[-1].time - self.began

    @property
    def workers_cpu(self) -> float:
        """The workers' CPU seconds at the end. A sample that is taken as they stop may miss one."""
        return self.samples[-1].cpu - self.samples[-1].own_cpu

    @property
    def memory(self) -> int:
        return max(sample.memory for sample in self.samples)

    @property
    def own_memory(self) -> int:
        return max(sample.own_memory for sample in self.samples)


def _start(command: Command, folder: Path, stderr: int) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "MRTREE_STATE_DIR": str(folder / "state"), "TERM": "xterm-256color"}
    null = subprocess.DEVNULL
    return subprocess.Popen(command, cwd=folder, env=environment, stdin=null, stdout=null, stderr=stderr)


def _require_success(command: Command, code: int, errors: bytes) -> None:
    if code:
        tail = errors[-2000:].decode(errors="replace")
        raise Invalid(f"{shlex.join(map(str, command))[:500]} exited with {code}:\n{tail}")


def timed(command: Command, folder: Path) -> float:
    """Run a command in a folder, and return the seconds that it took."""
    os.sync()  # or this run would pay for writing back the last one's files
    with tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        code = _start(command, folder, errors.fileno()).wait()
        seconds = time.perf_counter() - began
        errors.seek(0)
        _require_success(command, code, errors.read())
    return seconds


def watched(command: Command, folder: Path, *, on_terminal: bool = False) -> Trace:
    """Run a command in a folder, and sample the CPU time and memory of all its processes."""
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    if on_terminal:
        termios.tcsetwinsize(theirs, (40, 120))
    trace, errors = Trace(time.time()), bytearray()
    try:
        with _start(command, folder, theirs) as process:
            root, running, parsed = psutil.Process(process.pid), True, 0
            while running:
                # Not reaped yet, so that the last sample can still read its CPU time.
                running = not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                trace.samples.append(_sample(root))
                due = time.monotonic() + _TICK * running
                while select.select([ours], [], [], max(0, due - time.monotonic()))[0]:
                    errors += os.read(ours, 1 << 16)
                    end = errors.rfind(b"\n") + 1
                    for line in errors[parsed:end].splitlines():
                        if (
                            line.startswith(b'{"event"')
                            and (kind := json.loads(line)["event"]) not in trace.events
                        ):
                            trace.events[kind] = _sample(root)
                    parsed = end
    finally:
        os.close(ours)
        os.close(theirs)
    _require_success(command, process.returncode, bytes(errors))
    return trace


def _sample(root: psutil.Process) -> Sample:
    now, own = time.time(), root.cpu_times()
    own_memory = _anonymous(root.pid)
    cpu, memory = sum(own[:4]), own_memory  # the four are user and system, its own and of reaped children
    for child in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            cpu += sum(child.cpu_times()[:4])
            memory += _anonymous(child.pid)
    return Sample(now, own.user + own.system, cpu, own_memory, memory)


def _anonymous(pid: int) -> int:
    """A process's share of anonymous memory: pages that forked workers have in common count once."""
    with suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as lines:
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss_Anon:"))
    return 0
