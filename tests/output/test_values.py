import dataclasses
import enum
import json
import math
from collections import Counter, OrderedDict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mrtree.output import NoForm, json_form, to_json
from mrtree.output.encoders import JsonLines

Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Hit:
    path: Path
    _score: float


class Level(enum.Enum):
    HIGH = 3
    UNKNOWN = math.nan


def reordered():
    value = OrderedDict(a=1, b=2)
    value.move_to_end("a")
    return value


FORMS = [
    (None, "null"),
    (2**64, "18446744073709551616"),
    (-(2**63) - 1, "-9223372036854775809"),
    (0.1, "0.1"),
    (math.nan, '"NaN"'),
    ([None, {"a": (-math.nan, math.inf, -math.inf)}], '[null,{"a":["NaN","Infinity","-Infinity"]}]'),
    (Decimal("0.10000000000000000000001"), "0.10000000000000000000001"),
    (Decimal("NaN"), '"NaN"'),
    (Fraction(1, 3), '"1/3"'),
    (1 + 2j, '"(1+2j)"'),
    (b"\xff\x00", '{"base64":"/wA="}'),
    ({"b", 10, None, "a", 9, (1,)}, '[null,9,10,"a","b",[1]]'),
    ({np.int64(10), np.int64(9)}, "[9,10]"),
    (frozenset({Path("b"), Path("a")}), '["a","b"]'),
    (date(2024, 2, 29), '"2024-02-29"'),
    (datetime(2024, 2, 29, 1, 2, 3, 4, UTC), '"2024-02-29T01:02:03.000004+00:00"'),
    (datetime(1900, 1, 1, tzinfo=timezone(timedelta(seconds=1172))), '"1900-01-01T00:00:00+00:19:32"'),
    (time(1, 2, tzinfo=UTC), '"01:02:00+00:00"'),
    (timedelta(minutes=10), '"PT600S"'),
    (timedelta(seconds=-1.5), '"-PT1.5S"'),
    (Point(1, math.nan), '{"x":1,"y":"NaN"}'),
    (Hit(Path("a/b"), 0.5), '{"path":"a/b","_score":0.5}'),
    (list(Level), '[3,"NaN"]'),
    (UUID(int=1), '"00000000-0000-0000-0000-000000000001"'),
    (deque([range(2)]), "[[0,1]]"),
    (reordered(), '{"b":2,"a":1}'),
    (Counter({404: 1, None: 2, ("a", 1): 3}), '{"404":1,"null":2,"[\\"a\\",1]":3}'),
    ("caf\udce9", '"caf\\udce9"'),
    ({"caf\udce9": Path("\udcff")}, '{"caf\\udce9":"\\udcff"}'),
    (np.uint64(2**64 - 1), "18446744073709551615"),
    (np.float64("nan"), '"NaN"'),
    (np.bool_(True), "true"),
    (np.array([[1.5, np.inf], [3, 4]]).T, '[[1.5,3.0],["Infinity",4.0]]'),
    (np.array(7), "7"),
    (np.ma.array([1, 2], mask=[0, 1]), "[1,null]"),
    (np.array(["2024-01-01T00:00:00.000000001"], "M8[ns]"), '["2024-01-01T00:00:00.000000001"]'),
    (np.timedelta64(5, "ns"), '"5 nanoseconds"'),
    (np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]), '[{"a":1,"b":2.5}]'),
    (np.longdouble(1.5), "1.5"),
]


@pytest.mark.parametrize(("value", "text"), FORMS, ids=[text for _, text in FORMS])
def test_each_kind_of_value_has_one_form_on_every_path(value, text):
    assert to_json(value).decode() == text
    assert orjson.dumps(json_form(value)).decode() == text
    assert (
        JsonLines(records=False)
        .encode(["a", "b"], [1, value])
        .decode()
        .endswith(f'\n{{"key":"b","value":{text}}}\n')
    )


def test_an_integer_past_pythons_limit_on_digits_keeps_them_all():
    assert to_json(10**5000) == b"1" + b"0" * 5000


def test_nesting_past_orjsons_limit_is_written():
    value = []
    for _ in range(350):
        value = [value]
    assert to_json(value) == b"[" * 351 + b"]" * 351


def test_a_value_that_contains_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(NoForm, match="contains itself"):
        to_json(value)


def test_dict_keys_that_would_collide_are_refused():
    with pytest.raises(NoForm, match='both be written "1"'):
        to_json({"a": 0, 1: 1, "1": 2, "b": 0})


TEXT = st.text() | st.sampled_from(["null", ",\0,", ",\1,", "\n"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(TEXT | st.floats(allow_nan=False), VALUES), max_size=5))
def test_json_lines_agree_with_the_standard_library(rows):
    lines = (
        JsonLines(records=False).encode([key for key, _ in rows], [value for _, value in rows]).splitlines()
    )
    expected = json.dumps([{"key": key, "value": value} for key, value in rows])
    assert list(map(json.loads, lines)) == json.loads(expected, parse_constant=str)


def test_a_value_that_looks_like_rows_stays_on_its_line():
    rows = [{"key": 1}, {"key": 2}]
    lines = JsonLines(records=False).encode(["a", "b"], [0, rows]).splitlines()
    assert [json.loads(line)["value"] for line in lines] == [0, rows]
