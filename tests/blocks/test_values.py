"""Values as people really return them, and blocks that earlier versions stored."""

import pickle
from collections import defaultdict, namedtuple
from datetime import datetime
from decimal import Decimal

import pytest

from mrtree import reducers
from mrtree.blocks.codec import checked_pickle, content_digest, decode, decode_keys, encode, loads
from mrtree.blocks.keys import plain
from mrtree.blocks.tables import RowBuffer
from mrtree.errors import CallError
from mrtree.output.values import NoForm, table_records
from mrtree.sources.file import Chunk
from mrtree.worker.pairs import checked_columns, chunks


def pairs_of(result):
    return [pair for chunk in chunks(result, None) for pair in zip(chunk.keys, chunk.values, strict=True)]


def stored(value):
    checked_pickle([value], None)
    return decode(encode(["key"], [value])[0], None)[1][0]


def test_a_series_is_a_mapping_from_its_index():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"city": ["Oslo", "Rome", "Oslo"], "year": [1, 1, 2], "kg": [3, 4, 5]})
    for series, expected in [
        (table.groupby("city")["kg"].sum(), [("Oslo", 8), ("Rome", 4)]),
        (table.groupby(["year", "city"])["kg"].mean().head(1), [((1, "Oslo"), 3.0)]),
        (table["year"].value_counts(), [(1, 2), (2, 1)]),
        (table["city"].head(2), [(0, "Oslo"), (1, "Rome")]),
        (pandas.Series([1, 2], ["a", "a"]), [("a", 1), ("a", 2)]),
        (pandas.Series([], dtype=int), []),
        (pandas.Series([(1, 2)], ["a"]), [("a", (1, 2))]),
        # Version 0.1 iterated a Series, so one of pairs gave those pairs.
        (pandas.Series([("a", 1), ("b", 2)]), [("a", 1), ("b", 2)]),
    ]:
        assert repr(pairs_of(series)) == repr(expected)


@pytest.mark.parametrize(
    ("module", "name"), [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")]
)
def test_a_table_is_refused_with_the_way_to_return_it(module, name):
    table = getattr(pytest.importorskip(module), name)({"ab": [1, 2], "cd": [3, 4]})
    with pytest.raises(CallError, match='emits="records"'):
        pairs_of(table)


def test_rows_of_itertuples_keep_their_fields_and_share_a_class():
    table = pytest.importorskip("pandas").DataFrame({"city": ["Oslo"], "not a name": [3]})
    rows = [next(table.itertuples()) for _ in range(2)]
    first, second = map(stored, rows)
    assert repr(first) == repr(stored(first)) == "Pandas(Index=0, city='Oslo', _2=3)"
    assert type(first) is type(second)
    assert content_digest(rows[0]) == content_digest(rows[1])


def test_a_named_tuple_whose_class_has_no_name_in_its_module_is_copied():
    assert stored(namedtuple("Nowhere", "x y", module="json")(1, 2))._asdict() == {"x": 1, "y": 2}


def test_a_defaultdict_keeps_its_default():
    start = 7
    nested = defaultdict(lambda: defaultdict(lambda: start))
    nested["a"]["b"] += 1
    back = stored(stored(nested))
    assert back == {"a": {"b": 8}}
    assert (back["a"]["new"], back["new"]["new"]) == (7, 7)


def test_records_that_were_pickled_to_be_checked_become_a_block_as_they_are():
    records = [{"text": str(number) * 99} for number in range(500)]
    buffer = RowBuffer()
    for part in records[:2], records[2:499], records[499:]:
        buffer.add(checked_columns([None] * len(part), part, None))
    before, block, after = buffer.parts
    assert decode_keys(block.data) == [None] * block.rows
    assert before[1] + decode(block.data, None)[1] + after[1] == records


class Nested:
    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return pickle.loads, (self.data,)


def test_a_moved_class_is_found_in_a_block_and_in_a_pickle_within_one():
    old = b"cmrtree.inputs.file\nChunk\n."
    assert loads(old) is Chunk
    assert decode(pickle.dumps(["key"]) + pickle.dumps([Nested(old)]), None) == (["key"], [Chunk])


def test_a_key_never_loses_its_nanoseconds():
    pandas = pytest.importorskip("pandas")
    assert plain(pandas.Timestamp(1000)) == datetime(1970, 1, 1, microsecond=1)
    with pytest.raises(CallError, match="round it to microseconds"):
        plain(pandas.Timestamp(1001))


def test_an_index_that_differs_from_the_column_of_its_name_is_not_dropped():
    frame = pytest.importorskip("pandas").DataFrame({"page": ["a", "a", "b"]})
    with pytest.raises(NoForm, match="two columns named 'page'"):
        table_records(frame.groupby("page").agg({"page": "count"}))


def test_decimals_are_summed_exactly():
    values = [Decimal("12345678901234567890.123456789012345678"), Decimal("1e-18"), 1]
    assert reducers.sum("k", values) == Decimal("12345678901234567891.123456789012345679")


@pytest.mark.parametrize("reducer", [reducers.count_distinct, reducers.approx_distinct])
def test_all_missing_values_count_as_one_even_inside_tuples(reducer):
    assert reducer("k", [("a", (float("nan"),)) for _ in range(5)]) == 1
    assert reducer("k", [pytest.importorskip("pandas").NaT, float("nan")]) == 1
