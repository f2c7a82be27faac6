"""`--watch` on many files: how soon a new file reaches the output, and what waiting costs."""

import os
import subprocess
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measure import ANSWER, Bench, Invalid
from benchmarks.results import Figure, Result

_IDLE_SECONDS = 10


def watch(bench: Bench) -> Result:
    count = bench.data.scaled(40_000)
    with bench.scratch() as folder:
        for number in range(count):
            _write(folder / f"in/{number // 1000:02}/{number:05}.txt", f"common word{number % 1000}\n")
        command = [*bench.mrtree("wordcount", "in", "--state-dir", "state", progress="none"), "--watch"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
            try:
                _wait_for(process, folder / ANSWER, b'"common"')
                delays = [_add_file(process, folder, turn) for turn in range(bench.rounds + 2)]
                time.sleep(1)
                before = _cpu(process)
                time.sleep(idle := max(1, bench.data.scaled(_IDLE_SECONDS)))
                used = _cpu(process) - before
            finally:
                process.terminate()
    figures = [
        Figure("from a new file to the new output", median(delays), "s", 1.0),
        Figure("of one core, while nothing changes", 100 * used / idle, "%", 1.0),
    ]
    return Result(f"--watch on {count:,} files", figures=figures)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _add_file(process: subprocess.Popen[bytes], folder: Path, turn: int) -> float:
    """Add a file with a new word, and return the seconds until the output has that word."""
    time.sleep(1)  # so that the last run has ended
    began = time.perf_counter()
    _write(folder / f"in/00/new{turn}.txt", f"{(word := 'fresh' + 'x' * turn)}\n")
    _wait_for(process, folder / ANSWER, f'"{word}"'.encode())
    return time.perf_counter() - began


def _wait_for(process: subprocess.Popen[bytes], output: Path, word: bytes) -> None:
    deadline = time.monotonic() + 120
    while not (os.path.exists(output) and word in output.read_bytes()):
        if process.poll() is not None or time.monotonic() > deadline:
            raise Invalid(f"--watch did not write {word!r} to its output")
        time.sleep(0.01)


def _cpu(process: subprocess.Popen[bytes]) -> float:
    """Return the CPU seconds that a process and its workers have used."""
    root = psutil.Process(process.pid)
    return sum(sum(it.cpu_times()[:2]) for it in [root, *root.children(recursive=True)])


WORKLOADS = {"watch": watch}
