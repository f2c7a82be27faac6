"""Trees of shards, without a run."""

from mrtree.plan.tree import cut, tree_over


def build_tree(count, name, leaf_size, fan_in):
    """The root of the tree over `count` items, with leaves of one size. Its level is the depth."""
    ends = cut(count, name, leaf_size)
    return tree_over(ends, [name(end - 1) if end else "" for end in ends], fan_in)
