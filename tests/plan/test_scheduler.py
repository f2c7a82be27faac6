"""The scheduler against a simulated pool and store, with events in any order. No process is started.

A block here is a name for a list of (key, positions), and reducing is concatenation, which does not commute.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from mrtree.blocks.codec import BlockRef
from mrtree.blocks.keys import rank
from mrtree.plan.positions import ITEM, Spans
from mrtree.plan.scheduler import PartialMade, Scheduler
from mrtree.plan.stage import Policy
from mrtree.plan.tasks import Cause, Checkpoint, Death, Map, TaskFailure, fingerprint
from mrtree.plan.tree import build_tree


def key_of(position):
    return (position // ITEM + position % ITEM) % 5


class World:
    """The store, the workers, and the scheduler's `Known`."""

    def __init__(self, spans, calls, bad, keyed, chance):
        self.spans, self.calls, self.bad, self.keyed, self.chance = spans, calls, bad, keyed, chance
        self.blocks, self.partials, self.saved = {}, {}, {}
        self.reported = Counter()

    def leaf_fingerprint(self, leaf, kept):
        return fingerprint(leaf.path)

    def parent_fingerprint(self, shard, children):
        return fingerprint(children)

    def leaf(self, leaf):
        return self.partials.get(fingerprint(leaf.path))

    def partial(self, fingerprint):
        return self.partials.get(fingerprint)

    def pieces(self, leaf):
        return [self.saved[start] for start in sorted(self.saved) if leaf.start <= start // ITEM < leaf.stop]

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
            scheduler.merged(task.id, self.write(rows), (), 0.1, now)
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
                scheduler.missed(task.id, TaskFailure(start, self.spans.after(start), Cause("raised")), now)
            return fault == "dies"
        stop = min([task.stop, *ahead[chance.randint(1, 6) :], *(it for it in ahead if it in self.bad)])
        made = [call for call in ahead if call < stop]
        self.reported.update(made)
        run = self.write([(key_of(call), [call]) for call in made])
        self.saved[start] = piece = Checkpoint(start, stop, (run,), chance.random() < 0.8, len(made))
        scheduler.mapped(task.id, piece)
        return False

    def run(self, tree, policy, slots, events):
        """The scheduler, or None if it is killed first."""
        scheduler = Scheduler(tree, self.spans, self, policy, keyed=self.keyed, may_give_up=False)
        running, now = [], 0.0
        for _ in range(events):
            for news in scheduler.news():
                if isinstance(news, PartialMade):
                    self.partials[news.partial.fingerprint] = replace(news.partial)
            if scheduler.finished:
                assert not running
                return scheduler
            while len(running) < slots and (task := scheduler.take(now, slots)):
                running.append(task)
            maps = sorted((scheduler.reached(it.id), it.stop) for it in running if isinstance(it, Map))
            assert all(a[1] <= b[0] for a, b in zip(maps, maps[1:], strict=False))  # noqa: RUF007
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
    tree, policy = build_tree(len(lengths), str, *tree_options), Policy(retries=retries)
    for events in [*kills, 100_000]:
        scheduler = world.run(tree, policy, chance.randint(1, 5), events)
    good = [call for call in calls if call not in bad]
    serial = [(key_of(call), [call]) for call in good]
    assert world.read([scheduler.root.partial.run]) == world.read([world.write(serial)])
    assert world.reported == Counter(good)
    assert sorted(miss.start for node in scheduler.nodes for miss in node.misses) == sorted(bad)
    assert scheduler.root.state == ("failed" if bad else "done")

    world.bad = {}
    resumed = world.run(tree, policy, 2, 100_000)
    serial = [(key_of(call), [call]) for call in calls]
    assert world.read([resumed.root.partial.run]) == world.read([world.write(serial)])
    assert world.reported == Counter(calls)
