"""The state of a run, added up from its events. There is no I/O here, and the time is an argument.

An event costs one step per level of the tree: totals are carried up to the root as they change, so that no
view has to walk it. A shard that no event has touched has no node.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mrtree.plan import events
from mrtree.plan.events import ShardChanged, ShardState
from mrtree.plan.tree import Shard

if TYPE_CHECKING:
    from mrtree.inspection.stored import StoredTree

STATES: tuple[ShardState, ...] = ("waiting", "mapping", "reducing", "done", "failed")
RUNNING = ("mapping", "reducing")
ENDED = ("done", "failed")

_RATE_SAMPLES = 100  # twenty seconds of a quick job, and longer for one whose count seldom moves
_RECENT_FAILURES = 5


class ShardProgress:
    """How far a shard is. `done`, `reused`, `failures`, `running` and `seconds` include those below it."""

    def __init__(self, shard: Shard, parent: ShardProgress | None = None, index: int = 0) -> None:
        self.shard, self.parent, self.index = shard, parent, index
        self.last = ShardChanged(0, shard.path, "waiting", 0)
        self.ahead = 0.0
        # A failure arrives twice, as its own event and in a shard's count, and either may come first.
        self.own_failures = self.announced = 0
        self.done = self.reused = self.seconds = 0.0
        self.failures = self.running = 0
        # By child, so that a long row of them is summed up without a loop in Python.
        self.child_states = bytearray(len(shard.children))
        self.child_done = [0.0] * len(shard.children)

    @property
    def state(self) -> ShardState:
        """The state to show. A shard that waits for running children is shown as running too."""
        return "mapping" if self.last.state == "waiting" and self.running else self.last.state

    def lineage(self) -> Iterator[ShardProgress]:
        """Yield this node, its parent, and so on up to the root."""
        node: ShardProgress | None = self
        while node:
            yield node
            node = node.parent

    def add(
        self, done: float = 0, reused: float = 0, seconds: float = 0, failures: int = 0, running: int = 0
    ) -> None:
        """Add to the totals of this shard and of all above it."""
        for node in self.lineage():
            node.done += done
            node.reused += reused
            node.seconds += seconds
            node.failures += failures
            node.running += running
            if node.parent:
                node.parent.child_states[node.index] = STATES.index(node.state)
                node.parent.child_done[node.index] = node.done


class StageProgress:
    """How far a stage is: its shards' progress, its rate, and what is running or has failed."""

    def __init__(self, start: events.StageStarted) -> None:
        self.start = start
        self.root = ShardProgress(start.root)
        self.shards = level_widths(start.root)
        self.ended: Counter[int] = Counter()  # by level
        self.running: dict[str, ShardProgress] = {}
        self.failing: deque[ShardProgress] = deque(maxlen=_RECENT_FAILURES)
        self.calls: Mapping[str, str] = {}
        self._nodes = {"/": self.root}
        self._ahead: Mapping[str, float] = {}
        self._samples: deque[tuple[float, float]] = deque(maxlen=_RATE_SAMPLES)

    def node(self, path: str) -> ShardProgress:
        if path not in self._nodes:
            above, _, index = path.rpartition("/")
            parent = self.node(above or "/")
            self._nodes[path] = ShardProgress(parent.shard.children[int(index)], parent, int(index))
        return self._nodes[path]

    def scaled(self, items: float) -> float:
        """Convert a number of items to the stage's unit."""
        return items * self.start.total / max(self.root.shard.items, 1)

    def whole(self, items: float) -> int:
        """Convert items to the stage's unit, rounding down so that nothing looks finished before it is."""
        return int(self.scaled(items) + 1e-6)

    @property
    def mapped(self) -> bool:
        return self.whole(self.root.done) >= self.start.total

    def rate(self, now: float) -> float | None:
        """Return the recent units per second, if known. Reused work does not count."""
        if not self._samples:
            return None
        then, before = self._samples[0]
        made = self.root.done - self.root.reused - before
        return self.scaled(made) / (now - then) if made > 1e-6 and now - then >= 1 else None

    def seconds_left(self, now: float) -> float | None:
        rate = self.rate(now)
        return (
            self.scaled(self.root.shard.items - self.root.done) / rate if rate and not self.mapped else None
        )

    def change(self, event: ShardChanged) -> None:
        node = self.node(event.path)
        last, node.last = node.last, event
        if event.state == "done":
            # A subtree that is found whole in the store needs no event for each of its shards.
            for child in node.shard.children:
                if self.node(child.path).state not in ENDED:
                    done = 1 if child.children else child.items
                    self.change(ShardChanged(event.stage, child.path, "done", done, reused=done))
        if not node.shard.children:
            # What is now reported as done was counted as ahead until here.
            self._set_ahead(node, 0 if event.state in ENDED else max(node.ahead - event.done + last.done, 0))
            node.add(done=event.done - last.done, reused=event.reused - last.reused)
        running = (event.state in RUNNING) - (last.state in RUNNING)
        node.add(seconds=event.seconds - last.seconds, running=running)
        self._set_failures(node, max(event.failures, node.own_failures))
        self.ended[node.shard.level] += (event.state in ENDED) - (last.state in ENDED)
        if event.state in RUNNING:
            self.running[event.path] = node
        else:
            self.running.pop(event.path, None)

    def fail(self, path: str) -> None:
        node = self.node(path)
        node.announced += 1
        self._set_failures(node, max(node.announced, node.own_failures))

    def work(self, event: events.Working, now: float) -> None:
        for path in self._ahead.keys() | event.ahead.keys():
            node = self.node(path)
            self._set_ahead(node, min(event.ahead.get(path, 0), node.shard.items - node.last.done))
        self.calls, self._ahead = event.calls, dict(event.ahead)
        made = self.root.done - self.root.reused
        if not self._samples or abs(made - self._samples[-1][1]) > 1e-6:
            self._samples.append((now, made))

    def _set_ahead(self, node: ShardProgress, ahead: float) -> None:
        if ahead != node.ahead:
            node.add(done=ahead - node.ahead)
            node.ahead = ahead

    def _set_failures(self, node: ShardProgress, failures: int) -> None:
        if failures != node.own_failures:
            node.add(failures=failures - node.own_failures)
            node.own_failures = failures
            if node not in self.failing:
                self.failing.append(node)


@dataclass
class RunProgress:
    """How far a whole run is."""

    began: float
    start: events.RunStarted | None = None
    listing: events.ListingProgress | None = None
    listed: events.Listed | None = None
    stages: dict[int, StageProgress] = field(default_factory=dict)
    recent: deque[events.Failure] = field(default_factory=lambda: deque(maxlen=_RECENT_FAILURES))
    failures: int = 0
    counters: Mapping[str, int] = field(default_factory=dict)

    @property
    def stage(self) -> StageProgress | None:
        """The stage that started last."""
        return next(reversed(self.stages.values()), None)

    def apply(self, event: events.Event, now: float) -> None:
        match event:
            case ShardChanged():
                self.stages[event.stage].change(event)
            case events.Working() if event.stage in self.stages:
                self.stages[event.stage].work(event, now)
            case events.Failed():
                if event.stage in self.stages:
                    self.stages[event.stage].fail(event.path)
                self.recent.append(event.failure)
                self.failures += 1
            case events.RunStarted():
                vars(self).update(
                    vars(RunProgress(now if self.start else self.began, event))
                )  # --watch runs again
            case events.ListingProgress():
                self.listing = event
            case events.Listed():
                self.listed = event
            case events.StageStarted():
                self.stages[event.stage] = StageProgress(event)
            case events.Counted():
                self.counters = event.counters


def replayed(tree: StoredTree) -> StageProgress:
    """Rebuild a stage's progress from its stored records."""
    about = tree.stage
    stage = StageProgress(events.StageStarted(tree.index, about.name, tree.root, about.unit, about.total, 0))
    for it in reversed(tree.records.values()):  # children first
        stage.change(ShardChanged(it.stage, it.path, it.state, it.done, it.reused, it.failures, it.seconds))
    return stage


def level_widths(root: Shard) -> list[int]:
    """Return how many shards each level of a tree has, from the leaves up."""
    widths, level = [1], [root]
    while level[0].children:
        level = [child for shard in level for child in shard.children]
        widths.append(len(level))
    return widths[::-1]
