"""The coordinator's side of listing and probing: it hands out those tasks, and collects the leaves.

The coordinator lists the first few thousand inputs itself, while the workers start, and for most jobs that is
all of them. A longer listing goes to a worker. Either way, the coordinator keeps no input's name.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from mrtree import formats
from mrtree.deps.keys import ShardKeys
from mrtree.errors import MrtreeError
from mrtree.plan.tasks import Death
from mrtree.plan.tree import Leaf
from mrtree.runs import delivery
from mrtree.runs.prepare import Prepared
from mrtree.sources.source import Page
from mrtree.sources.urls import is_url
from mrtree.store import records
from mrtree.store.database import Database
from mrtree.worker import context, scan
from mrtree.worker.context import CallContext, RunContext
from mrtree.worker.scan import Deferred, ListResult, NamePage, Paging, Probe, Probed, ReadResult, ReadTask

_LISTED_HERE = 2048  # inputs
_SLOW_LISTING = 0.2  # seconds. A listing that took longer is not started again in a worker
_PROBED_HERE = 1 << 20  # bytes that the coordinator reads
_PAGE_NAMES, _PAGE_NAMES_TO_SPLIT = 8192, 1024

# From all the names, and where each INPUT argument starts among them, to the indexes of those to leave out.
Dropper = Callable[[list[str], list[tuple[int, str]]], set[int]]


class ScanTask(NamedTuple):
    """A function to call in a worker, and what to do when it has ended or died."""

    function: Callable[[Any], Any]
    argument: Any
    done: Callable[[Any], None]
    died: Callable[[Death], None]


@dataclass(eq=False, repr=False)
class _DeferredProbe:
    probe: Probe
    unfinished: int
    read_results: dict[int, ReadResult] = field(default_factory=dict)


class Scan:
    """Turns a job's inputs into leaves. `run` is the coordinator's own context.

    `dropper` names inputs to leave out once it has seen them all, as --map-output needs to.
    """

    def __init__(
        self,
        job: Prepared,
        database: Database,
        run: RunContext,
        lists_in_worker: bool,
        dropper: Dropper | None = None,
    ) -> None:
        self._job, self._database, self._run = job, database, run
        stage = job.loaded.plan.stages[0]
        page_size = _PAGE_NAMES_TO_SPLIT if formats.mode(stage.each).split_size else _PAGE_NAMES
        leaf_size = job.options.leaf_size or stage.leaf_size
        if not leaf_size and stage.batch and stage.batch > 16 and formats.mode(stage.each).one_call:
            leaf_size = max(4 * stage.batch, 256)  # a batch never spans two leaves
        self._paging = Paging(leaf_size, page_size)
        self.blocks: list[bytes] = []  # of the pages so far
        self.entries: list[bytes] = []  # the addresses of the cached splits and hashes that were used
        self.inputs = 0
        self.result: ListResult | None = None  # once the listing has ended
        self._unprobed: deque[tuple[int, NamePage]] = deque()
        self._tasks: deque[ScanTask] = deque()
        self._probed: dict[int, Probed] = {}
        self._taken = 0  # pages whose leaves have been handed over
        self._look_up: tuple[Sequence[ShardKeys], Sequence[int]] = (), ()
        self._worker_lists = False
        self._paused: Iterator[NamePage] | None = None  # our listing, until the worker's has overtaken it
        self._repeated: int | None = None  # of a listing that was started again, the pages that have come
        self._listing: Iterator[NamePage] | None = scan.name_pages(self._pages(dropper), self._paging)
        self._list_first_pages(lists_in_worker and not dropper and not job.options.limit)

    def _here(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with context.entered(CallContext(self._run)):
            return function(*arguments)

    # Listing

    def _pages(self, dropper: Dropper | None) -> Iterator[Page]:
        job = self._job
        pages: Iterable[Page] = job.pages or ()
        if job.listing:
            pages = job.listing.pages(self._run.sources)
        elif job.manifest:
            pages = (Page(*it, None, {}) for it in records.manifest_pages(self._database, job.manifest))
        if dropper:
            pages = _without_dropped(list(pages), dropper)
        left = job.options.limit
        for page in (rest := iter(pages)):
            yield page if left is None else _part_of(page, range(min(left, len(page.names))))
            if left is not None and (left := left - len(page.names)) <= 0:
                break
        # Only a whole listing shows whether the output would replace an input.
        if job.output and any(is_url(it) or os.path.exists(it) for it in delivery.output_paths(job.output)):
            deque(rest, maxlen=0)

    def _list_first_pages(self, may_hand_over: bool) -> None:
        began = time.monotonic()
        # Listing a tar reads all of it, and the coordinator would serve no worker meanwhile.
        reads_archives = self._job.options.members or self._job.loaded.plan.members
        most = 0 if reads_archives and may_hand_over and self._job.listing else _LISTED_HERE
        while self._listing and self.inputs < most:
            self.list_next_page()
        listing = self._job.listing
        if self._listing and listing and may_hand_over and time.monotonic() - began < _SLOW_LISTING:
            self._paused, self._listing, self._repeated = self._listing, None, 0
            argument = listing, self._paging
            self._tasks.append(ScanTask(scan.list_inputs, argument, self._worker_ended, self._worker_died))
            self._worker_lists = True

    @property
    def lists_here(self) -> bool:
        """Whether the coordinator has more to list, by calls of `list_next_page`."""
        return self._listing is not None

    def list_next_page(self) -> None:
        if page := self._here(next, self._listing, None):
            self._add_page(page)
            return
        listing, self._listing = self._job.listing, None
        self.result = (
            ListResult(listing.hidden, listing.filtered, listing.outputs_found) if listing else ListResult()
        )

    def page_listed(self, page: NamePage) -> None:
        """Take the next page of the worker that lists."""
        if self._worker_lists:
            self._add_page(page)

    def _add_page(self, page: NamePage) -> None:
        """Take the next page. A listing that was started again must first repeat the pages that we have."""
        if self._repeated is None or self._repeated == len(self.blocks):
            self._repeated = self._paused = None
            self._unprobed.append((len(self.blocks), page))
            self.blocks.append(page.block)
            self.inputs += page.inputs
        elif page.block == self.blocks[self._repeated]:
            self._repeated += 1
        elif self._paused:  # a file has come or gone, so the two listings do not fit together
            self._listing, self._paused, self._repeated, self._worker_lists = self._paused, None, None, False
        else:
            raise MrtreeError("the inputs changed while they were being listed. Run the job again")

    def _worker_ended(self, result: ListResult) -> None:
        if self._worker_lists:
            self.result = result

    def _worker_died(self, death: Death) -> None:
        if self._worker_lists:
            self._listing = self._paused or scan.name_pages(self._pages(None), self._paging)
            self._repeated = None if self._paused else 0
            self._paused, self._worker_lists = None, False

    # Probing

    def look_up_by_content(self, shard_keys: Sequence[ShardKeys], reads: Iterable[int]) -> None:
        """Have the probes hash the files that the store does not know by their stamps."""
        self._look_up = shard_keys, sorted(reads)

    def probe_here(self, everything: bool) -> None:
        """Probe in the coordinator, if the job is small or there is no worker to do it."""
        if everything or (self.result and self.inputs <= _LISTED_HERE // 2):
            while self._unprobed:
                number, page = self._unprobed.popleft()
                probe = Probe(page, 1 << 62 if everything else _PROBED_HERE, *self._look_up)
                self._probe_done(number, self._here(scan.probe, probe))

    def take(self) -> ScanTask | None:
        """Return the next task for a worker, if there is one."""
        if self._tasks:
            return self._tasks.popleft()
        if not self._unprobed:
            return None
        number, page = self._unprobed.popleft()
        # While few pages are left, one page's reading is shared out rather than done by one worker.
        budget = scan.READ_TASK_BYTES if len(self._unprobed) > 4 else _PROBED_HERE
        return self._probe_task(number, Probe(page, budget, *self._look_up))

    def _probe_task(self, number: int, probe: Probe) -> ScanTask:
        def died(death: Death) -> None:
            if death.cause and not probe.budget:
                self._probe_done(number, self._here(scan.probe, probe))
            else:  # with no budget it reads nothing, so an input that kills its reader is found out
                self._tasks.append(self._probe_task(number, probe._replace(budget=0)))

        return ScanTask(scan.probe, probe, partial(self._probe_done, number), died)

    def _probe_done(self, number: int, result: Probed | Deferred) -> None:
        if isinstance(result, Probed):
            self._probed[number] = result
            return
        waiting = _DeferredProbe(result.probe, len(result.tasks), dict(result.probe.read_results))
        self._tasks += (self._read_task(number, waiting, task) for task in result.tasks)

    def _read_task(self, number: int, waiting: _DeferredProbe, task: ReadTask, deaths: int = 0) -> ScanTask:
        def done(found: dict[int, ReadResult]) -> None:
            waiting.read_results |= found
            waiting.unfinished -= 1
            if not waiting.unfinished:
                self._tasks.appendleft(
                    self._probe_task(number, waiting.probe._replace(read_results=waiting.read_results))
                )

        def died(death: Death) -> None:
            if death.cause and len(task.inputs) == 1 and deaths:
                [(index, _, stamp)] = task.inputs
                done({index: ReadResult(stamp, error=f"{death.cause.error} while it was being read")})
                return
            half = len(task.inputs) // 2
            parts = [task._replace(inputs=some) for some in (task.inputs[:half], task.inputs[half:]) if some]
            waiting.unfinished += len(parts) - 1
            self._tasks += (
                self._read_task(number, waiting, it, int(not half and bool(death.cause))) for it in parts
            )

        return ScanTask(scan.read_inputs, task, done, died)

    def leaves(self) -> Iterator[Leaf]:
        """Yield the leaves that have become known, in input order."""
        while probed := self._probed.pop(self._taken, None):
            self._taken += 1
            self.entries += probed.entries
            yield from probed.leaves

    @property
    def finished(self) -> bool:
        return self.result is not None and self._taken == len(self.blocks)


def _part_of(page: Page, indexes: Sequence[int]) -> Page:
    size = len(page.stamps or b"") // max(len(page.names), 1)
    stamps = page.stamps and b"".join(page.stamps[at * size : (at + 1) * size] for at in indexes)
    errors = {new: page.errors[at] for new, at in enumerate(indexes) if at in page.errors}
    return Page([page.names[at] for at in indexes], page.root, stamps, errors)


def _without_dropped(pages: list[Page], dropper: Dropper) -> Iterator[Page]:
    names: list[str] = []
    roots = []
    for page in pages:
        roots.append((len(names), page.root))
        names += page.names
    dropped = dropper(names, roots)
    for page, ((first, _), (stop, _)) in zip(pages, pairwise([*roots, (len(names), "")]), strict=True):
        kept = (
            _part_of(page, [at - first for at in range(first, stop) if at not in dropped])
            if dropped
            else page
        )
        if kept.names:
            yield kept
