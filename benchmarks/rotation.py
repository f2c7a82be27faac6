"""A report of hits, bytes, visitors and p95 on two weeks of logs, before and after one rotation."""

import gzip
import random
import shutil
from pathlib import Path
from statistics import median

from benchmarks.measure import ANSWER, Bench, timed
from benchmarks.races import require_same
from benchmarks.results import Figure, Result

DAYS = 14


def _write_days(root: Path, lines: int) -> None:
    """Write one more day than is kept, each both plain and compressed."""
    root.mkdir()
    for day in range(DAYS + 1):
        dice = random.Random(day)
        data = "".join(
            f"10.0.{dice.randrange(200)}.{dice.randrange(250)} - - [{day + 1:02}/Mar/2025:00:00:00 +0000] "
            f'"GET /page/{int(dice.paretovariate(0.7)) % 500} HTTP/1.1" {404 if at % 50 == 0 else 200} '
            f"{dice.randrange(50_000)} {dice.lognormvariate(-3, 1):.3f}\n"
            for at in range(lines)
        ).encode()
        (root / f"{day}").write_bytes(data)
        (root / f"{day}.gz").write_bytes(gzip.compress(data, 6))


def _name(age: int) -> str:
    return "access.log" if not age else "access.log.1" if age == 1 else f"access.log.{age}.gz"


def _add(days: Path, logs: Path, today: int, age: int) -> None:
    shutil.copy(days / f"{today - age}{'.gz' * (age > 1)}", logs / _name(age))


def _rotate(days: Path, logs: Path) -> None:
    """Do what logrotate does with `compress` and `delaycompress`, and add the next day's log."""
    (logs / _name(DAYS - 1)).unlink()
    for age in [*range(DAYS - 2, 1, -1), 0]:
        (logs / _name(age)).replace(logs / _name(age + 1))
    _add(days, logs, DAYS, 2)
    _add(days, logs, DAYS, 0)


def rotation(bench: Bench) -> Result:
    lines = bench.data.scaled(150_000, least=100)
    days, first, again = bench.data.find("days", lines, _write_days), [], []
    for turn in range(bench.rounds):
        with bench.scratch() as folder, bench.scratch() as fresh:
            (logs := folder / "logs").mkdir()
            for age in range(DAYS):
                _add(days, logs, DAYS - 1, age)
            command = bench.job("log_report.py", logs)
            first.append(timed(command, folder))
            _rotate(days, logs)
            again.append(timed(command, folder))
            if not turn:
                timed(command, fresh)
                require_same("the rerun", folder / ANSWER, fresh / ANSWER)
    figures = [
        Figure("first run", median(first), "s"),
        Figure("after a rotation", median(again), "s"),
        Figure(
            "after a rotation / first run", median(b / a for a, b in zip(first, again, strict=True)), "x", 0.2
        ),
    ]
    return Result(f"A report on {DAYS} days of logs, {lines:,} lines each", figures=figures)


WORKLOADS = {"rotation": rotation}
