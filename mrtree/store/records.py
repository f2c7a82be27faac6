"""What the store says about the latest run: its job, shards, failures and tasks.

They are JSON by the standard library, since orjson refuses the file names that are not UTF-8.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Any, TypeVar

from mrtree.blocks.codec import PROTOCOL
from mrtree.plan.events import JobState, ShardState
from mrtree.plan.stage import JobSpec, Shape
from mrtree.store import addresses
from mrtree.store.database import Database, damaged

JOB, SHARDS, FAILURES, TASKS = b"#job", b"s", b"f", b"t"
_MANIFEST_PART = 16_384
_MARKS_PART = 1 << 20

T = TypeVar("T")


@dataclass
class StageRecord:
    name: str
    each: str
    eras: list[list[str]]  # see `ledger.Ledger`; in hex
    keyed: bool
    unit: str = ""  # these are known once the stage has started
    total: int = 0
    depth: int = 0
    records: bool = False  # it emits records, which have no keys


@dataclass
class JobRecord:
    id: str
    kind: str  # the recipe's three fields
    target: str
    settings: dict[str, str]
    options: dict[str, Any]
    folder: str  # the working folder
    run_id: str  # the same for a run and its resumes
    epoch: str  # changed by --fresh
    manifest: str  # its address, in hex
    grounds: dict[str, str]  # what the code's fingerprint was made of, by the words that name each part
    stages: list[StageRecord]
    shape: Shape
    key_names: list[str]
    uses_model: bool
    started: float
    updated: float = 0.0
    state: JobState = "running"  # read it through `StoredJob.state`: a killed run leaves "running" here
    error: str | None = None  # why it failed
    workers: int = 0
    inputs: int = 0
    inputs_done: int = 0
    inputs_failed: int = 0
    inputs_reused: int = 0
    depth: int = 0
    rows: int | None = None
    result: str | None = None  # the fingerprint of the last root, in hex
    marks: str | None = None  # the address of the first stage's names and marks, once they are known
    counters: dict[str, int] = field(default_factory=dict)
    slowest: list[list[Any]] = field(default_factory=list)  # [seconds, shard, input or key], slowest first
    held_up_by: str | None = None
    command: list[str] = field(default_factory=list)  # the words after `mrtree` that started the job
    arguments: list[str] = field(default_factory=list)  # its first few INPUT arguments
    hosts: dict[str, str] = field(default_factory=dict)  # by `str(TaskRecord.worker)`, on a cluster
    tallies: dict[str, int] = field(default_factory=dict)
    failures: int = 0  # of calls and keys, tolerated or not
    tolerated: int = 0
    lost_lines: int = 0  # in chunks whose failure was tolerated
    lost_bytes: int = 0
    resumed: bool = False
    listed: bool = True  # until then, `inputs` counts those found so far
    output_pending: str | None = None  # the output's path, from the last commit until it is in place

    @property
    def from_python(self) -> bool:
        """Whether the job was passed in as an object, so that no command can load it again."""
        return self.kind == "pickle"

    @property
    def runs_commands(self) -> bool:
        """Whether its calls are commands, whose stderr takes the place of a traceback."""
        return self.kind == "shell"

    @property
    def spec(self) -> JobSpec:
        return JobSpec(self.kind, self.target, self.settings)


@dataclass
class ShardRecord:
    stage: int
    path: str  # within its stage
    level: int
    start: int  # items
    stop: int
    children: int
    first: str  # the names of its first and last item
    last: str
    state: ShardState = "waiting"
    done: float = 0.0  # as in `events.ShardChanged`
    reused: float = 0.0
    failures: int = 0
    seconds: float = 0.0
    fingerprint: str | None = None  # of its partial, in hex

    @property
    def log(self) -> bytes:
        return addresses.LOG + addresses.block_id(
            ascii((self.stage, self.level, self.first, self.last)).encode()
        )


@dataclass
class TaskRecord:
    worker: int
    kind: str  # "map" or "merge"
    shard: str  # as `events.shard_path` spells it
    start: float  # seconds since the run began
    stop: float
    died: bool = False


def numbered(prefix: bytes, stage: int, number: int) -> bytes:
    return prefix + stage.to_bytes(2) + number.to_bytes(5)


def dump(record: Any) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode()


def load(kind: type[T], data: bytes | dict[str, Any]) -> T:
    """A field that a later release has added is left out."""
    plain = data if isinstance(data, dict) else json.loads(data)
    return kind(**{it.name: plain[it.name] for it in fields(kind) if it.name in plain})  # type: ignore[arg-type]


def read_job(database: Database) -> JobRecord | None:
    if (data := database.get(JOB)) is None:
        return None
    record = load(JobRecord, data)
    record.stages = [load(StageRecord, stage) for stage in record.stages]  # type: ignore[arg-type]
    return record


def write_list(database: Database, parts: Iterator[Any]) -> bytes:
    """Store plain values under the hash of their content, so that an unchanged list costs no space."""

    def write(data: bytes, needs: Sequence[bytes] = ()) -> bytes:
        address = addresses.MANIFEST + addresses.block_id(data)
        if not database.keys(address, 1):
            database.put(address, data, needs)
        if database.pending_bytes > 16 << 20:
            database.commit()
        return address

    written = [write(pickle.dumps(part, PROTOCOL)) for part in parts]
    return write(pickle.dumps(written, PROTOCOL), written)


def read_list(database: Database, address: bytes) -> Iterator[Any]:
    def read(address: bytes) -> Any:
        if (data := database.get(address)) is None:
            raise damaged(database.folder, "its manifest is missing")
        return pickle.loads(data)

    return map(read, read(address))


def in_parts(names: list[str]) -> Iterator[str]:
    """No name holds a NUL, and one string is much quicker to pickle than many."""
    return ("\0".join(names[at : at + _MANIFEST_PART]) for at in range(0, len(names), _MANIFEST_PART))


def write_manifest(database: Database, names: list[str], roots: list[tuple[int, str]]) -> bytes:
    return write_list(database, chain([roots], in_parts(names)))


def read_manifest(database: Database, address: bytes) -> tuple[Iterator[str], list[tuple[int, str]]]:
    parts = read_list(database, address)
    roots = next(parts)
    return (name for part in parts for name in part.split("\0")), roots


def write_marks(database: Database, names: list[str], marks: bytes) -> bytes:
    """What each item was like, so that a later --dry-run can say what has changed."""
    pieces = (marks[at : at + _MARKS_PART] for at in range(0, len(marks), _MARKS_PART))
    return write_list(database, chain(pieces, in_parts(names)))


def read_marks(database: Database, address: bytes) -> tuple[list[str], bytes]:
    parts = list(read_list(database, address))
    names = [name for part in parts if type(part) is str for name in part.split("\0")]
    return names, b"".join(part for part in parts if type(part) is bytes)
