"""What the store says about the latest run: its job, shards, failures and tasks.

They are JSON by the standard library, since orjson refuses the file names that are not UTF-8.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, TypeVar

from mrtree.blocks.codec import PROTOCOL
from mrtree.plan.events import Failure, JobState, ShardState
from mrtree.plan.stage import JobSpec, Shape
from mrtree.store import addresses
from mrtree.store.database import Database, damaged

JOB, SHARDS, FAILURES, TASKS = b"#job", b"s", b"f", b"t"
ARGUMENTS = b"#arguments"  # all the INPUTs of a run, which `resume` needs if the listing did not end
_FORMAT_1_FIELDS = {"epoch": "generation", "grounds": "dependencies", "eras": "versions"}

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class StageRecord:
    name: str
    each: str
    versions: list[list[str]]  # see `results.ReuseRules`; in hex
    keyed: bool
    unit: str = ""  # these are known once the stage has started
    total: int = 0
    depth: int = 0
    records: bool = False  # it emits records, which have no keys
    format_1: list[Any] | None = None  # the fields of its `deps.format_1.Format1Keys`


@dataclass(eq=False, repr=False)
class JobRecord:
    id: str
    kind: str  # three fields of the `JobSpec`
    target: str
    settings: dict[str, str]
    options: dict[str, Any]
    folder: str  # the working folder
    run_id: str  # the same for a run and its resumes
    generation: str  # of the cache; changed by --fresh
    manifest: str  # its address, in hex; empty until the listing has ended
    dependencies: dict[str, str]  # each one's digest, by its label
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
    marks: str | None = None  # in format 1, the address of the names and versions of the first stage's items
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
    format: int = 1  # of the release that wrote this record
    from_python: bool = False  # see `Plan`
    runs_commands: bool = False

    @property
    def spec(self) -> JobSpec:
        return JobSpec(self.kind, self.target, self.settings)


@dataclass(eq=False, repr=False)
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
    items: str | None = None  # the block of a leaf's `ListedItems`, in hex

    @property
    def log(self) -> bytes:
        return addresses.LOG + addresses.block_id(
            ascii((self.stage, self.level, self.first, self.last)).encode()
        )


@dataclass(eq=False, repr=False)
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
    plain |= {new: plain[old] for old, new in _FORMAT_1_FIELDS.items() if old in plain}
    return kind(**{it.name: plain[it.name] for it in fields(kind) if it.name in plain})  # type: ignore[arg-type]


def read_job(database: Database) -> JobRecord | None:
    if (data := database.get(JOB)) is None:
        return None
    record = load(JobRecord, data)
    record.stages = [load(StageRecord, stage) for stage in record.stages]  # type: ignore[arg-type]
    if record.format == 1:
        record.from_python, record.runs_commands = record.kind == "pickle", record.kind == "shell"
    return record


def read_failures(database: Database) -> Iterator[Failure]:
    """Yield the failures of the latest run, in order. There can be millions, and a record may hold many."""
    for _, data in database.items(FAILURES):
        plain = json.loads(data)
        yield from (load(Failure, it) for it in (plain if isinstance(plain, list) else [plain]))


def write_manifest(database: Database, pages: Sequence[bytes]) -> bytes:
    """Store the list of the blocks that hold a run's inputs, and return its address."""
    data = pickle.dumps(tuple(pages), PROTOCOL)
    database.put(
        address := addresses.MANIFEST + addresses.block_id(data), data, [addresses.BLOCK + it for it in pages]
    )
    return address


def _read(database: Database, address: bytes) -> Any:
    if (data := database.get(address)) is None:
        raise damaged(database.folder, "its manifest is missing")
    return pickle.loads(data)


def read_pages(database: Database, pages: Iterable[bytes]) -> Iterator[tuple[list[str], str]]:
    """Yield the names in these blocks, in runs that each come from one INPUT argument, with that argument."""
    for page in pages:
        joined, roots, _ = _read(database, addresses.BLOCK + page)
        yield from _by_root([] if joined is None else joined.split("\0"), roots)


def _by_root(names: list[str], roots: list[tuple[int, str]]) -> Iterator[tuple[list[str], str]]:
    for (start, root), (stop, _) in pairwise([*roots, (len(names), "")]):
        if start < stop:
            yield names[start:stop], root


def manifest_pages(database: Database, address: bytes, other: bytes = b"") -> Iterator[tuple[list[str], str]]:
    """Yield a stored manifest's names as `read_pages` does, without the pages that it shares with `other`."""
    parts = _read(database, address)
    if isinstance(parts, tuple):
        shared = set(_read(database, other) if other else ())
        return read_pages(database, [page for page in parts if page not in shared])
    roots, *joined = (_read(database, part) for part in parts)  # format 1
    return _by_root([name for part in joined for name in part.split("\0")], roots)


def read_manifest(database: Database, address: bytes) -> Iterator[str]:
    """Return the names of a stored manifest. A run whose listing did not end has the empty address."""
    return (name for names, _ in (manifest_pages(database, address) if address else ()) for name in names)


def read_format_1_items(database: Database, address: bytes) -> list[str]:
    """Return the input of each of the first stage's items, from the `marks` of a record of format 1."""
    parts = (_read(database, part) for part in _read(database, address))
    return [name for part in parts if type(part) is str for name in part.split("\0")]
