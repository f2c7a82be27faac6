"""The jobs in a state folder: finding, reading, compacting and removing them."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from mrtree.blocks.codec import Columns, Run, decode
from mrtree.blocks.held import in_memory
from mrtree.errors import AlreadyRunning, MrtreeError, UsageError
from mrtree.plan.events import Failure, JobState
from mrtree.store import addresses, garbage, opening, packs, records
from mrtree.store.database import StoredBlocks, damaged
from mrtree.store.lock import is_held, without_readers
from mrtree.store.records import JobRecord, ShardRecord, TaskRecord
from mrtree.store.results import read_partial

_READER_WAIT = 2  # seconds


def state_folder(option: str | None) -> Path:
    """Return the folder that holds all stores: the option, or $MRTREE_STATE_DIR, or the default."""
    if chosen := option or os.environ.get("MRTREE_STATE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_state_path("mrtree")


def folders(state: Path) -> list[Path]:
    """Return the stores in a state folder. `rm` and `gc` must touch nothing else that a user keeps there."""
    if not state.is_dir():
        return []
    return sorted(path for path in state.iterdir() if os.path.isfile(path / opening.MARKER))


def find(state: Path, prefix: str) -> Path:
    """Return the store whose id is `prefix`, or else the only one that begins with it."""
    known = folders(state)
    found = [it for it in known if it.name == prefix] or [it for it in known if it.name.startswith(prefix)]
    if not found or not prefix:
        raise MrtreeError(f"no job {prefix!r} in {state}. List them: mrtree status")
    if len(found) > 1:
        raise UsageError(f"{prefix!r} could be {' or '.join(it.name for it in found[:10])}")
    return found[0]


def remove(folder: Path) -> None:
    opening.remove(os.fspath(folder))


def size(folder: Path) -> int:
    """Return the bytes in a store's files, apart from a run's scratch files."""
    total = sum(packs.sizes(os.fspath(folder)).values())
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def compact(folder: Path) -> None:
    """Give a store's unused space back to the file system."""
    with (
        opening.open_to_write(os.fspath(folder)) as database,
        without_readers(database.folder, _READER_WAIT) as alone,
    ):
        database.commit()
        if not alone:
            raise AlreadyRunning(f"{folder.name} is being read by another command. Try again when that ends")
        garbage.collect_packs(database, most_dead=0.02, budget=math.inf)
        # LMDB reuses free pages but never gives them back, so its file is copied and the copy renamed.
        copy = folder / "scratch"
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        try:
            database.copy_compact(os.fspath(copy))
            database.close()
            with open(copy / "data.mdb", "rb") as file:
                os.fchmod(file.fileno(), 0o600)
                os.fsync(file.fileno())
            (folder / "lock.mdb").unlink()  # it counts the old file's transactions
            os.replace(copy / "data.mdb", folder / "data.mdb")
        finally:
            shutil.rmtree(copy, ignore_errors=True)


class NeverRun(MrtreeError):
    """The store has only runs with --limit, or its first run stopped before it recorded anything."""


class StoredJob:
    """A snapshot of a job's store. It can be opened while the job runs, and no later run changes it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        held = is_held(os.fspath(folder))
        self.database = opening.open_to_read(os.fspath(folder))
        self.blocks = StoredBlocks(self.database)
        try:
            if (record := records.read_job(self.database)) is None:
                raise NeverRun(f"{folder.name} has had no full run yet. Start one with: mrtree run")
            self._count_failures(record)
        except BaseException:
            self.close()
            raise
        self.record: JobRecord = record
        self.state: JobState = record.state
        if held and is_held(os.fspath(folder)):
            self.state = "running"
        elif record.state == "running" and not held and not is_held(os.fspath(folder)):
            self.state = "interrupted"

    def _count_failures(self, record: JobRecord) -> None:
        """Add to a record's counts the failures that are stored but that it does not count."""
        if record.format == 1:
            for failure in self.iter_failures():
                record.failures += 1
                record.tolerated += failure.tolerated
        elif record.state == "running":  # a stage's failures are counted when it ends
            for stage in range(len(record.stages)):
                root = self.database.get(records.numbered(records.SHARDS, stage, 0))
                if not root or records.load(ShardRecord, root).state not in ("done", "failed"):
                    record.failures += len(self.database.keys(records.FAILURES + stage.to_bytes(2)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def command(self, name: str, *arguments: str) -> str:
        """Return an mrtree command on this job, ready to paste into a shell."""
        import shlex

        state = self.folder.parent
        elsewhere = ["--state-dir", os.fspath(state)] if state != state_folder(None) else []
        return shlex.join(["mrtree", name, self.folder.name, *arguments, *elsewhere])

    def shards(self) -> list[ShardRecord]:
        """Return the latest run's shards, stage by stage, parents first."""
        return [records.load(ShardRecord, data) for data in self.database.values(records.SHARDS)]

    def iter_failures(self) -> Iterator[Failure]:
        """Yield the failures of the latest run, in order. There can be millions."""
        return records.read_failures(self.database)

    def tasks(self) -> list[TaskRecord]:
        return [records.load(TaskRecord, data) for data in self.database.values(records.TASKS)]

    def log(self, shard: ShardRecord) -> str:
        """Return what a shard's calls printed."""
        return (self.database.get(shard.log) or b"").decode(errors="replace")

    def look_up(self, key: bytes) -> bytes | None:
        """Return an entry that a call kept with `context.keep`."""
        return self.database.get(addresses.entry(self.record.generation, key))

    def run(self, fingerprint: str) -> Run:
        """Return the blocks of the partial with this fingerprint."""
        if (partial := read_partial(self.database, bytes.fromhex(fingerprint))) is None:
            raise damaged(os.fspath(self.folder), "a partial is missing")
        return partial.run

    def columns(self, run: Run) -> Iterator[Columns]:
        """Yield a run's blocks, decoded. Below the root, a reducer's values are its states, not results."""
        return (in_memory(decode(self.blocks.get(ref.id), self.blocks)) for ref in run)
