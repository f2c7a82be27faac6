"""The rule that no output replaces an input, unless this job wrote that very file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from mrtree import formats
from mrtree.deps import versions
from mrtree.deps.dependencies import FileDependency
from mrtree.errors import UsageError
from mrtree.runs import delivery, summary
from mrtree.runs.prepare import Prepared
from mrtree.sources.folders import Filters
from mrtree.sources.urls import is_url, resolved
from mrtree.store import addresses, records
from mrtree.store.database import Database
from mrtree.store.records import JobRecord
from mrtree.text import printable

if TYPE_CHECKING:
    from mrtree.output.map_output import MapOutputCheck
    from mrtree.output.receipts import Receipt
    from mrtree.runs.scan import Dropper

_READ = "a file that the job reads"
_WRITING_TIME = 3600  # seconds after its last record in which release 0.1 may have finished its output


class OwnFiles:
    """The files that one run writes. `before` is the record of the job's last run."""

    def __init__(self, job: Prepared, database: Database, before: JobRecord | None) -> None:
        self._job, self._database, self._before = job, database, before
        self._files = job.loaded.plan.stages[0].map_output
        self._check: MapOutputCheck | None = None
        first = job.loaded.plan.stages[0]
        if before:
            for receipt in _format_1_receipts(before):  # that record is about to be replaced
                database.put(receipt.address, receipt.dump())
        if job.manifest and job.output and before and formats.mode(first.each).reads_files:
            refuse_listed(database, before, job.output)
        if first.value_files and job.output and os.path.isfile(job.output):
            values = records.read_manifest(database, job.manifest) if job.manifest else job.arguments
            for name in set(chain.from_iterable(map(first.value_files, values))):
                if _is_same_file(name, job.output):
                    _refuse_unless_written(database, job.id, before, os.path.abspath(job.output))

        old_output = job.output if job.output and os.path.isfile(job.output) else None
        if old_output and any(_is_same_file(it, old_output) for it in _other_files(job)):
            _refuse_unless_written(database, job.id, before, os.path.abspath(old_output), _READ)

    def refuse_to_replace(self, outputs_found: Iterable[str]) -> None:
        """Raise if an output that the listing met among the inputs is not the job's own."""
        outputs = delivery.output_paths(self._job.output) if self._job.output and outputs_found else ()
        for path in outputs_found:
            if path in outputs:
                _refuse_unless_written(self._database, self._job.id, self._before, path)

    @property
    def dropper(self) -> Dropper | None:
        """A function that finds the job's own --map-output files among the inputs, if that option is set."""
        return self._check_map_output if self._files else None

    def _check_map_output(self, names: list[str], roots: list[tuple[int, str]]) -> set[int]:
        from mrtree.output.map_output import MapOutputCheck

        before = self._before
        generation = before.generation if before else ""
        was_stopped = before and before.state not in ("complete", "incomplete")
        self._check = MapOutputCheck(
            self._files,
            names,
            roots,
            self._database,
            lambda key: self._database.get(addresses.entry(generation, key)),
            (before.started, before.updated) if before and was_stopped else None,
            self._job.loaded.plan.stages[0].value_files,
            _other_files(self._job),
        )
        return self._check.own_outputs

    @property
    def is_stale(self) -> Callable[[int, list[bytes]], bool] | None:
        return self._check.is_stale if self._check else None

    def prunable(self) -> int:
        return len(self._check.prunable(self._passes_filters)) if self._check else 0

    def prune(self) -> int:
        return self._check.prune(self._database, self._passes_filters) if self._check else 0

    def _passes_filters(self, name: str) -> bool:
        return any(Filters(self._job.options.include, self._job.options.exclude).listed([name]))


def _other_files(job: Prepared) -> Iterator[str]:
    """Yield the files that a run reads beside its listed inputs: code, `depends`, the manifest and stdin."""
    yield from (path for path, _ in job.loaded.sources.values())
    yield from filter(None, [job.options.manifest, job.listing and job.listing.has_stdin and "/dev/stdin"])
    for dependency in versions.all_dependencies(job.loaded.plan).values():
        for path in dependency.paths if isinstance(dependency, FileDependency) else ():
            yield path
            yield from (os.path.join(folder, it) for folder, _, names in os.walk(path) for it in names)


def _is_same_file(a: str, b: str) -> bool:
    return os.path.isfile(a) and os.path.isfile(b) and os.path.samefile(a, b)


def refuse_other_files(database: Database, record: JobRecord, output: str) -> None:
    """Raise if `output` is the file of a stored job, its manifest, or one that `--depends` named."""
    job_file = record.target if os.path.isabs(record.target) else ""
    named = job_file, job_file.rpartition(":")[0], record.options.get("manifest") or ""
    for path in (*named, *(record.options.get("depends") or ())):
        if _is_same_file(os.path.join(record.folder, path), output):
            _refuse_unless_written(database, record.id, record, os.path.abspath(output), _READ)


def refuse_listed(database: Database, record: JobRecord, output: str) -> None:
    """Raise if writing `output` would replace one of the inputs of a stored job."""
    paths = delivery.output_paths(output)
    targets = {
        resolved(path): path for path in paths if is_url(resolved(path)) or os.path.isfile(resolved(path))
    }
    if not targets or not record.manifest:
        return
    lasts = {os.path.basename(path) for path in (*targets, *targets.values())}
    for name in records.read_manifest(database, bytes.fromhex(record.manifest)):
        if name.rpartition("/")[2] in lasts and (
            path := targets.get(resolved(name if is_url(name) else os.path.join(record.folder, name)))
        ):
            _refuse_unless_written(database, record.id, record, path)


def _refuse_unless_written(
    database: Database, id: str, record: JobRecord | None, path: str, role: str = "an INPUT"
) -> None:
    from mrtree.output import receipts

    if receipts.written_by(database)(path) or receipts.is_marked(path, id):
        return
    if record and any(resolved(it.path) == resolved(path) for it in _format_1_receipts(record)):
        return
    shown = path if "://" in path or os.path.relpath(path).startswith("..") else os.path.relpath(path)
    raise UsageError(
        f"{printable(shown)} is both {role} and the output, and would be replaced. "
        "Write to another file or, if it is an old output, remove it"
    )


def _format_1_receipts(record: JobRecord) -> Iterator[Receipt]:
    """Yield receipts for the output of a run of release 0.1, which kept none."""
    if record.format > 1 or not (output := record.options.get("output")):
        return
    from mrtree.output.receipts import Receipt, stamp_of

    for name in output, summary.missing_file(output):
        path = os.path.abspath(os.path.join(record.folder, name))
        if os.path.isfile(path) and os.path.getmtime(path) < record.updated + _WRITING_TIME:
            yield Receipt(path, stamp_of(path) or "")
