import random
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.trees import build_tree


@given(st.lists(st.text(max_size=5), max_size=200, unique=True), st.integers(1, 12), st.integers(2, 8))
def test_a_tree_covers_its_items_in_order_within_its_limits(names, leaf_size, fan_in):
    root = build_tree(len(names), names.__getitem__, leaf_size, fan_in)
    assert [item for leaf in root.leaves() for item in range(leaf.start, leaf.stop)] == [*range(len(names))]
    assert all(leaf.level == 1 and leaf.items <= leaf_size for leaf in root.leaves())
    assert all(len(shard.children) <= fan_in for shard in root.walk())


def test_an_insertion_disturbs_few_shards():
    def shards(names):
        root = build_tree(len(names), names.__getitem__, 40, 40)
        return {(it.level, names[it.start], names[it.stop - 1], it.items) for it in root.walk()}

    names, chance = [f"docs/{number}.txt" for number in range(40_000)], random.Random(0)
    before = shards(names)
    places = [0, *chance.sample(range(40_000), 10)]
    assert median(len(shards([*names[:at], "new", *names[at:]]) - before) for at in places) <= 4


@pytest.mark.slow
def test_forty_thousand_inputs_at_forty_a_leaf(mr):
    job = """
        from mrtree import Job, reducers
        each = reducers.fields(all=reducers.collect, sum=reducers.sum)
        job = Job(lambda value: [("k", int(value) / 7)], each, each="value")
    """
    mr.write("job.py", job)
    mr.write("values", "\n".join(map(str, range(40_000))))
    run = "run", "job.py", "-m", "values", "--leaf-size", 40
    assert mr(*run, "-j", 1).stdout == mr(*run, "-j", 3, "--name", "job").stdout
    [(_, value)] = mr.pairs("result", "job")
    assert value["all"] == [number / 7 for number in range(40_000)]
    status = mr.status("job")
    assert status["depth"] == 3
    assert max(it["children"] or it["items"] for it in status["shards"]) == 40
