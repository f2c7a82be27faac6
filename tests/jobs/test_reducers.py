"""Every reducer, through a real tree, against its plain definition."""

import math
import statistics
from collections import Counter
from datetime import UTC, date, datetime
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mrtree
from mrtree import Job, reducers
from mrtree.blocks.keys import in_order, rank


def through_a_tree(pairs, reducer, combiner=None, **options):
    job = Job(lambda value: [pairs[int(value)]], reducer, combiner, each="value")
    options = {"leaf_size": 2, "fan_in": 3, "engine": "inline", "allow_empty": True} | options
    return list(mrtree.run(job, map(str, range(len(pairs))), **options).items())


def exact_sum(values):
    total = sum(map(Fraction, values))
    return int(total) if all(type(value) is int for value in values) else float(total)


DEFINITIONS = {
    "sum": (reducers.sum, exact_sum),
    "count": (reducers.count, len),
    "min": (reducers.min, min),
    "max": (reducers.max, max),
    "mean": (reducers.mean, lambda values: float(sum(map(Fraction, values)) / len(values))),
    "first": (reducers.first, lambda values: values[0]),
    "last": (reducers.last, lambda values: values[-1]),
    "collect": (reducers.collect, list),
    "distinct": (reducers.distinct, set),
    "top": (reducers.top(3), lambda values: sorted(values, reverse=True)[:3]),
    "median": (reducers.median, statistics.median),
    "own": (
        reducers.Reducer(repr, str.__add__, str.upper),
        lambda values: "".join(map(repr, values)).upper(),
    ),
}
NUMBERS = st.integers(-(10**20), 10**20) | st.floats(-1e30, 1e30)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("ab"), NUMBERS), max_size=30), st.integers(1, 12))
def test_the_reducers_are_exact(pairs, leaf_size):
    every = reducers.fields(**{name: reducer for name, (reducer, _) in DEFINITIONS.items()})
    groups = {key: [value for it, value in pairs if it == key] for key in sorted(dict(pairs))}
    expected = [
        (key, {name: f(values) for name, (_, f) in DEFINITIONS.items()}) for key, values in groups.items()
    ]
    assert through_a_tree(pairs, every, leaf_size=leaf_size) == expected


@pytest.mark.parametrize(
    ("reducer", "values", "expected"),
    [
        (reducers.sum, [1e100, 1.0, -1e100, 0.1, 0.2] * 30, 39.0),
        (reducers.sum, [1e308, 1e308, -1e308] * 3 + [-1e308] * 2, 1e308),
        (reducers.sum, [np.int64(2**62)] * 9, 9 * 2**62),
        (reducers.sum, [Counter("ab"), Counter("b")] * 4, Counter(a=4, b=8)),
        (reducers.sum, [1, True, 2, Fraction(1, 2), 3, 0.25] * 3, 23.25),
        (reducers.stats, [3, 1, 2], {"count": 3, "sum": 6, "min": 1, "max": 3, "mean": 2.0}),
        (reducers.quantiles(0, 0.25, 1), [4, 1, 3, 2], [1, 1.75, 4]),
    ],
)
def test_hard_cases(reducer, values, expected):
    kept = repr(values)
    assert through_a_tree([("k", value) for value in values], reducer) == [("k", expected)]
    assert repr(values) == kept


@pytest.mark.parametrize("reducer", [reducers.min, reducers.max, reducers.sum, reducers.median])
def test_a_nan_is_the_result_wherever_it_stands(reducer):
    pairs = [(at, math.nan if place == at else 1.0) for at in range(5) for place in range(5)]
    assert all(math.isnan(value) for _, value in through_a_tree(pairs, reducer))


def test_a_reducer_sees_every_value_or_one_after_a_combiner_and_may_yield_rows():
    pairs = [("k", letter) for letter in "abcdefg"]
    assert through_a_tree(pairs, lambda key, values: values) == [("k", list("abcdefg"))]
    assert through_a_tree(pairs, lambda key, it: it, lambda key, it: "".join(it)) == [("k", ["abcdefg"])]
    assert through_a_tree(pairs, lambda key, values: (it for it in values[5:])) == [("k", "f"), ("k", "g")]


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("options", [{}, {"concurrency": 1}])
def test_a_mapper_may_return_one_dict_again_refilled(size, options):
    counts = Counter()

    def mapper(value):
        counts.clear()
        counts.update(dict.fromkeys(range(size), int(value)))
        return counts

    result = mrtree.run(
        Job(mapper, reducers.sum, each="value"), map(str, range(50)), engine="inline", **options
    )
    assert result == dict.fromkeys(range(size), 1225)


def test_a_map_only_job_keeps_input_order():
    pairs = [(number % 3, number) for number in range(20, 0, -1)]
    assert through_a_tree(pairs, None) == pairs


def test_keys_have_one_order_and_equal_numbers_are_one_key():
    moment = datetime(2024, 1, 1)
    ordered = [None, -math.inf, 0.5, 1, 10**30, "", "Z", "a", "é", b"a", date(2030, 1, 1), moment]
    ordered += [moment.replace(tzinfo=UTC), (), (None,), (1, "a"), ("a",)]
    pairs = [(key, 1) for key in [*ordered[::-1], 1.0, True, np.int8(1)]]
    assert through_a_tree(pairs, reducers.sum) == [(key, 4 if key == 1 else 1) for key in ordered]


KEYS = st.recursive(st.none() | NUMBERS | st.text(max_size=2), lambda it: st.lists(it, max_size=2).map(tuple))


@given(st.lists(KEYS, max_size=6, unique=True))
def test_the_quick_order_is_the_documented_one(keys):
    assert in_order(keys) == sorted(keys, key=rank)


def test_a_key_with_more_values_than_a_block_holds():
    job = Job(
        lambda value: (("hot", (value, at)) for at in range(50_000)), lambda key, values: values, each="value"
    )
    values = mrtree.run(job, "a b c".split(), leaf_size=1, fan_in=2, engine="inline")["hot"]  # noqa: SIM905
    assert values == [(value, at) for value in "abc" for at in range(50_000)]


def test_agg_takes_the_field_of_a_numpy_row_and_not_its_attribute():
    rows = np.array([(100,), (100,)], [("size", int)])
    metrics = reducers.agg(total=("size", reducers.sum))
    assert mrtree.mapreduce(rows, lambda row: [("k", row)], metrics, engine="inline") == {"k": {"total": 200}}
