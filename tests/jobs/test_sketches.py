"""`agg`, the counting reducers and the sketches, against exact answers. Also sums of arrays."""

import math
import pickle
import random
from collections import Counter, namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mrtree
from mrtree import Job, reducers
from mrtree.blocks.keys import rank
from mrtree.errors import UsageError

SHARES = 0, 0.001, 0.25, 0.5, 0.95, 0.999, 1
Row = namedtuple("Row", "size user")


def through_a_tree(reducer, values, per_call=1, **options):
    def mapper(start):
        return [("key", value) for value in values[int(start) : int(start) + per_call]]

    starts = map(str, range(0, len(values), per_call))
    options = {"leaf_size": 2, "fan_in": 3, "engine": "inline"} | options
    return mrtree.run(Job(mapper, reducer, each="value"), starts, **options)["key"]


@settings(max_examples=20)
@given(st.lists(st.sampled_from([None, 1, 1.0, 2.5, "a", "b", b"a", (1, "a"), date(2020, 1, 1)]), min_size=1))
def test_the_counting_reducers_are_exact(values):
    every = reducers.fields(a=reducers.count_distinct, b=reducers.approx_distinct, c=reducers.most_common(3))
    common = sorted(Counter(values).items(), key=lambda pair: (-pair[1], rank(pair[0])))[:3]
    assert through_a_tree(every, values) == {"a": len(set(values)), "b": len(set(values)), "c": common}


@pytest.mark.parametrize("reducer", [reducers.count_distinct, reducers.approx_distinct])
def test_equal_values_count_once_and_so_do_nans(reducer):
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    alike = [
        [1, True, 1.0, np.uint8(1), np.float32(1), np.bool_(True), Decimal(1)],
        [0.5, Fraction(1, 2), Decimal("0.50")],
        [0, -0.0],
        [float("nan"), float("nan"), np.float64("nan")],
        [math.inf],
        ["1", np.str_("1")],
        ["\udcff"],
        [(1, "a"), (1.0, "a")],
        [noon, noon.astimezone(timezone(timedelta(hours=1)))],
    ]
    assert through_a_tree(reducer, [value for values in alike for value in values] * 2) == len(alike)


def test_agg_takes_one_field_of_dicts_and_objects_and_leaves_out_what_is_missing():
    values = [
        {"size": 10, "user": "a", "ms": 1.0},
        {"size": None, "user": "b"},
        {},
        SimpleNamespace(size=0, user="a", ms=3.0),
        Row(5, None),
        pd.Series({"user": "a"}),  # its attribute `size` is not a field
    ]
    own = reducers.Reducer(str.upper, str.__add__, str)
    reducer = reducers.agg(
        hits=reducers.count,
        sized=("size", reducers.count),
        sent=("size", reducers.sum),
        ms=("ms", reducers.fields(mean=reducers.mean, all=reducers.collect, p50=reducers.median)),
        users=("user", reducers.most_common(1)),
        own=("user", own),
    )
    expected = {"hits": 6, "sized": 3, "sent": 15, "users": [("a", 3)], "own": "ABAA"}
    expected["ms"] = {"mean": 2.0, "all": [1.0, 3.0], "p50": 2.0}
    for leaf_size in 1, 2, 9:
        assert through_a_tree(reducer, values, leaf_size=leaf_size) == expected


def test_a_field_that_no_value_has():
    empty = {
        "count": 0,
        "sum": 0,
        "count_distinct": 0,
        "approx_distinct": 0,
        "collect": [],
        "distinct": set(),
    }
    empty |= dict.fromkeys(["mean", "min", "first", "median"])
    empty["stats"] = {"count": 0, "sum": 0, "min": None, "max": None, "mean": None}
    reducer = reducers.agg(**{name: ("x", getattr(reducers, name)) for name in empty})
    assert through_a_tree(reducer, [{}, {"x": None}, {}]) == empty


@pytest.mark.parametrize(
    "call, error, message",
    [
        (reducers.agg, UsageError, "takes reducers by name"),
        (lambda: reducers.agg(a=("x", sum)), UsageError, "for a, as in"),
        (lambda: reducers.most_common(0), UsageError, "at least 1"),
        (lambda: reducers.approx_quantiles(95), UsageError, "from 0 to 1"),
        (lambda: reducers.agg(a=("x", reducers.sum))("k", [(1, 2)]), TypeError, "not of a tuple"),
        (lambda: reducers.most_common(1)("k", [[1]]), TypeError, "could be keys"),
        (lambda: reducers.approx_distinct("k", [object()]), TypeError, "cannot count a object"),
        (lambda: reducers.approx_quantiles(0.5)("k", ["7"]), TypeError, "takes numbers"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_approx_distinct_is_within_two_percent_for_nineteen_keys_in_twenty():
    chance, errors = random.Random(0), []
    for key in range(40):
        count = int(500 * 300 ** chance.random())
        values = (
            [f"10.{key}.{number}" for number in range(count)]
            if key % 2
            else [*range(key << 32, (key << 32) + count)]
        )
        errors.append(reducers.approx_distinct(key, values + values[:1] * 1000) / count - 1)
    assert sum(abs(error) > 0.02 for error in errors) <= 2
    assert abs(sum(errors)) / len(errors) < 0.003


@pytest.mark.parametrize(
    "draw",
    [
        lambda chance: chance.lognormvariate(0, 3),
        lambda chance: chance.paretovariate(0.5),
        lambda chance: -chance.expovariate(1),
        lambda chance: chance.gauss(0, 1e-9),
        lambda chance: chance.choice([0, 0, 0, -0.0, chance.randrange(-(10**6), 10**6)]),
        lambda chance: chance.choice([-1, 1]) * 10 ** chance.uniform(-300, 300),
        lambda chance: 0.1,
    ],
)
@pytest.mark.parametrize("count", [1, 2, 21, 20_001])
def test_approx_quantiles_are_within_one_percent(draw, count):
    chance = random.Random(count)
    values = [draw(chance) for _ in range(count)]
    found = reducers.approx_quantiles(*SHARES)("key", values)
    assert found == pytest.approx(reducers.quantiles(*SHARES)("key", values), rel=0.01, abs=0)
    assert (found[0], found[-1]) == (min(values), max(values))


def test_approx_quantiles_of_nan_and_infinity():
    median = reducers.approx_quantiles(0.5)
    assert math.isnan(through_a_tree(median, [1, 2, 3, math.nan, 4]))
    assert through_a_tree(median, [-math.inf, math.inf, Decimal(3)]) == 3
    assert through_a_tree(median, [1, math.inf, math.inf]) == math.inf


@pytest.mark.parametrize("distinct", [1024, 1025, 30_000])
def test_a_sketch_does_not_depend_on_the_tree_and_stays_small(distinct):
    values = [*range(-500, distinct - 500)] * 2
    random.Random(0).shuffle(values)
    both = reducers.fields(n=reducers.approx_distinct, q=reducers.approx_quantiles(*SHARES))
    for per_call, leaf_size in (100, 7), (1500, 1):
        assert repr(through_a_tree(both, values, per_call, leaf_size=leaf_size)) == repr(both("key", values))
    assert len(pickle.dumps(both._fold.lift(values))) < 40_000


@pytest.mark.parametrize(
    "make",
    [
        np.array,
        pd.Series,
        lambda array: pd.Series(array).convert_dtypes(),
        lambda array: pd.DataFrame({"a": array}),
        pl.Series,
        lambda array: pl.DataFrame({"a": array}),
    ],
)
@pytest.mark.parametrize("dtype, number", [("uint8", 200), ("int8", -100), ("int32", 2**31 - 1), ("bool", 1)])
def test_arrays_of_small_integers_do_not_wrap_around(make, dtype, number):
    values = [make(np.array([number, 0], dtype))] * 20
    assert np.ravel(np.asarray(reducers.sum("key", values))).tolist() == [20 * number, 0]
    assert np.ravel(np.asarray(reducers.mean("key", values))).tolist() == [number, 0]


def test_other_values_that_would_overflow():
    assert through_a_tree(reducers.mean, [np.full(2, 200, "uint8")] * 9).tolist() == [200, 200]
    nanoseconds = [np.array([2**61, -(2**61)])] * 20
    assert through_a_tree(reducers.sum, nanoseconds).tolist() == [20 * 2**61, -20 * 2**61]
    mean = through_a_tree(reducers.mean, nanoseconds)
    assert (mean.dtype, mean.tolist()) == (float, [2**61, -(2**61)])
    assert reducers.mean("key", [np.full(1, 60_000, "float16")] * 9).tolist() == [60_000]
    assert reducers.sum("key", [Counter(a=np.uint8(200))] * 2) == {"a": 400}
    assert reducers.median("key", [np.int8(-100), np.int8(100)]) == 0
