"""The scheduler against a simulated pool and store, with events in any order. No process is started.

A block here is a name for a list of (key, positions), and reducing is concatenation, which does not commute.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from mrtree.blocks.codec import BlockRef
from mrtree.blocks.keys import rank
from mrtree.deps import cache_key
from mrtree.plan.positions import ITEM, Spans
from mrtree.plan.scheduler import Scheduler
from mrtree.plan.shards import PartialMade, RowsReady
from mrtree.plan.stage import Policy
from mrtree.plan.tasks import Cause, Checkpoint, Death, Map, Partial, TaskFailure
from mrtree.plan.tree import Leaf, cut


def key_of(position):
    return (position // ITEM + position % ITEM) % 5


class World:
    """The store, the workers, and the scheduler's `ResultCache`."""

    def __init__(self, spans, calls, bad, keyed, chance):
        self.spans, self.calls, self.bad, self.keyed, self.chance = spans, calls, bad, keyed, chance
        self.blocks, self.partials, self.saved = {}, {}, {}
        self.reported = Counter()

    def new_leaf(self, leaf, checkpoints):
        fingerprint = cache_key(leaf.number, leaf.is_root)
        failed = [failure.start for failure in leaf.failures]
        return (
            Partial(cache_key(fingerprint, "failed"), cache_key(fingerprint, failed), ())
            if failed
            else Partial(fingerprint, fingerprint, ())
        )

    def parent_key(self, shard, children):
        return cache_key(children)

    def key_range_key(self, identity, low, high):
        return cache_key(identity, low, high)

    def leaf(self, leaf):
        saved = [
            self.saved[at] for at in sorted(self.saved) if leaf.shard.start <= at // ITEM < leaf.shard.stop
        ]
        return self.partials.get(cache_key(leaf.number, leaf.is_root)) or saved

    def partial(self, fingerprint):
        return self.partials.get(fingerprint)

    def write(self, rows):
        if self.keyed:
            groups = defaultdict(list)
            for key, values in rows:
                groups[key] += values
            rows = sorted(groups.items())
        run = []
        for at in range(0, len(rows), 2):
            self.blocks[id := len(self.blocks).to_bytes(4)] = block = rows[at : at + 2]
            size = self.chance.choice([1, 1, 3 << 20])  # a large one makes a merge split into key ranges
            run.append(BlockRef(id, len(block), size, block[0][0], block[-1][0]))
        return tuple(run)

    def read(self, runs):
        return [row for run in runs for ref in run for row in self.blocks[ref.id]]

    def step(self, scheduler, task, now):
        """One event of a running task. Returns whether it has ended."""
        chance = self.chance
        if chance.random() < 0.05:
            scheduler.died(task.id, Death(None), now)
            return True
        if not isinstance(task, Map):
            rows = [
                it for it in self.read(task.runs) if (task.low or ()) <= rank(it[0]) < (task.high or (9,))
            ]
            stop = chance.randint(1, 5)  # a slow merge stops early
            first, reached = [it for it in rows if it[0] < stop], rank(stop)
            if chance.random() < 0.7 or not 0 < len(first) < len(rows):
                first, reached = rows, None
            scheduler.merged(task.id, self.write(first), (), 0.1, now, reached)
            return True
        start = scheduler.reached(task.id)
        if start == task.stop or (start > task.start and chance.random() < 0.2):
            scheduler.ended(task.id, chance.random())
            return True
        ahead = [call for call in self.calls if start <= call < task.stop]
        if ahead and ahead[0] == start and (fault := self.bad.get(start)):
            if fault == "dies":
                scheduler.died(task.id, Death(Cause("died"), (start,)), now)
            else:
                scheduler.failed(task.id, TaskFailure(start, self.spans.after(start), Cause("raised")), now)
            return fault == "dies"
        stop = min([task.stop, *ahead[chance.randint(1, 6) :], *(it for it in ahead if it in self.bad)])
        made = [call for call in ahead if call < stop]
        self.reported.update(made)
        run = self.write([(key_of(call), [call]) for call in made])
        self.saved[start] = piece = Checkpoint(start, stop, (run,), chance.random() < 0.8, len(made))
        scheduler.mapped(task.id, piece)
        return False

    def run(self, tree, policy, slots, events):
        """The scheduler, or None if it is killed first. The leaves come while the first are being mapped."""
        leaves, fan_in = tree
        scheduler = Scheduler(self, policy, keyed=self.keyed, fan_in=fan_in, streams=not self.keyed)
        running, now, coming, self.streamed = [], 0.0, list(leaves), []
        for _ in range(events):
            while coming and (not running or self.chance.random() < 0.3):
                scheduler.add_leaf(coming.pop(0))
                if not coming:
                    scheduler.close()
                elif self.chance.random() < 0.5:
                    break
            for news in scheduler.changes():
                if isinstance(news, RowsReady):
                    self.streamed += news.runs
                if isinstance(news, PartialMade):
                    self.partials[news.partial.fingerprint] = replace(news.partial)
            if scheduler.finished:
                assert not running
                return scheduler
            while len(running) < slots and (task := scheduler.take(now, slots)):
                running.append(task)
            maps = sorted((scheduler.reached(it.id), it.stop) for it in running if isinstance(it, Map))
            assert all(a[1] <= b[0] for a, b in zip(maps, maps[1:], strict=False))  # noqa: RUF007
            if not running and coming:
                continue
            if not running:
                assert scheduler.wake_at > now, "stuck"
                now = scheduler.wake_at
            elif self.step(scheduler, task := self.chance.choice(running), now):
                running.remove(task)
        return None


@settings(max_examples=300)
@given(
    lengths=st.lists(st.integers(1, 6), max_size=40),
    single=st.booleans(),
    keyed=st.booleans(),
    tree_options=st.tuples(st.integers(1, 9), st.integers(2, 6)),
    faults=st.dictionaries(st.integers(0, 60), st.sampled_from(["raises", "dies"]), max_size=4),
    retries=st.integers(0, 2),
    kills=st.lists(st.integers(1, 60), max_size=3),
    chance=st.randoms(use_true_random=True),
)
def test_any_order_of_events_gives_the_serial_result(
    lengths, single, keyed, tree_options, faults, retries, kills, chance
):
    lengths = [1] * len(lengths) if single else lengths
    calls = [item * ITEM + offset for item, length in enumerate(lengths) for offset in range(length)]
    bad = {calls[at]: fault for at, fault in faults.items() if at < len(calls)}
    world = World(Spans(len(lengths), None if single else lengths), calls, bad, keyed, chance)
    ends = cut(len(lengths), str, tree_options[0])
    leaves = [
        Leaf(b - a, last=str(b), spans=None if single else lengths[a:b]) for a, b in pairwise([0, *ends])
    ]
    tree, policy = (leaves, tree_options[1]), Policy(retries=retries)
    for events in [*kills, 100_000]:
        scheduler = world.run(tree, policy, chance.randint(1, 5), events)
    good = [call for call in calls if call not in bad]
    serial = [(key_of(call), [call]) for call in good]
    assert world.read([scheduler.root.partial.run]) == world.read([world.write(serial)])
    assert keyed or world.read(world.streamed) == serial
    assert world.reported == Counter(good)
    assert sorted(it.start for shard in scheduler.shards.values() for it in shard.failures) == sorted(bad)
    assert scheduler.root.state == ("failed" if bad else "done")

    world.bad = {}
    resumed = world.run(tree, policy, 2, 100_000)
    serial = [(key_of(call), [call]) for call in calls]
    assert world.read([resumed.root.partial.run]) == world.read([world.write(serial)])
    assert world.reported == Counter(calls)
