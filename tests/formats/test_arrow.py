import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reading import arguments, open_item, outcome, ranges_of

from mrtree.errors import CallError

ROWS = [{"n": n, "x": n + 0.5, "word": f"w,{n}"} for n in range(25)]


@pytest.fixture(params=["csv", "jsonl", "json", "parquet"])
def table(request, save):
    path = save(f"a.{request.param}")
    if request.param == "csv":
        path.write_text("n,x,word\n" + "".join('{n},{x},"{word}"\n'.format(**row) for row in ROWS))
    elif request.param == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=7)
    else:
        lines = "\n".join(map(json.dumps, ROWS))
        path.write_text(lines if request.param == "jsonl" else json.dumps(ROWS))
    return path


def test_every_format_gives_the_same_rows_in_batches_of_the_asked_size(table):
    [whole] = ranges_of(table, "arrow", 1 << 20) or [None]
    batches = list(open_item(table, "arrow", whole, rows=10).batches)
    assert [list(batch.offsets) for batch in batches] == [
        list(range(n, min(n + 10, 25))) for n in (0, 10, 20)
    ]
    assert pa.Table.from_batches([batch.arguments for batch in batches]) == pa.Table.from_pylist(ROWS)
    halves = open_item(table, "arrow", whole, 5, 15, rows=10).batches
    assert [batch.arguments.to_pylist() for batch in halves] == [ROWS[5:10], ROWS[10:15]]
    assert arguments(table, "arrow") == arguments(table, "arrow", 50) == ROWS


@pytest.mark.parametrize(
    "cells, values",
    [
        (["1", "", "NA", "-2"], [1, None, None, -2]),
        (["1", "2.5", "1e-3", "1e5", ".5", "+2"], [1.0, 2.5, 0.001, 100000.0, 0.5, 2.0]),
        (["1", "2", "x", "NA", ""], ["1", "2", "x", "NA", ""]),
        (["12", "007"], ["12", "007"]),
        (["1", "9" * 20], ["1", "9" * 20]),
        (["1", str(2**63 - 1)], [1, 2**63 - 1]),
        (["true", "FALSE"], [True, False]),
        (["2024-02-29"], [datetime.date(2024, 2, 29)]),
        (["2024-02-29", "2023-02-29"], ["2024-02-29", "2023-02-29"]),
        (["2024-02-29 10:00:00"], [datetime.datetime(2024, 2, 29, 10)]),
        (["2024-02-29T10:00:00+01:00"], [datetime.datetime(2024, 2, 29, 9, tzinfo=datetime.UTC)]),
    ],
)
def test_the_type_of_a_csv_column_comes_from_all_its_cells(save, cells, values):
    path = save("a.csv", "k,v\n" + "".join(f"x,{cell}\n" for cell in cells))
    found = [record["v"] for record in arguments(path, "arrow", 1)]
    assert (found, list(map(type, found))) == (values, list(map(type, values)))


def test_json_fields_that_come_late_are_in_every_batch(save):
    path = save("a.jsonl", '{"a": 1}\n{"a": 2.5, "b": {"c": []}}\n{"b": {"c": [1], "d": "2024-01-01"}}\n')
    assert arguments(path, "arrow", 1) == [
        {"a": 1.0, "b": None},
        {"a": 2.5, "b": {"c": [], "d": None}},
        {"a": None, "b": {"c": [1], "d": "2024-01-01"}},
    ]


@pytest.mark.parametrize("other", ['"x"', "true", "1" * 30])
@pytest.mark.parametrize("size", [1, 100])
def test_a_json_field_of_two_types_is_refused(save, other, size):
    with pytest.raises(CallError, match="no Arrow type fits all values of 'a'"):
        outcome(save("a.jsonl", f'{{"a": 1.5}}\n{{"a": {other}}}\n'), "arrow", size)


def test_a_bad_row_costs_only_itself(save):
    good, bad = outcome(save("a.csv", 'k,n\n"a\nb",1\nragged\n\nc,2\n'), "arrow", 100, rows=2)
    assert (good, [line for line, _ in bad]) == ([(2, {"k": "a\nb", "n": 1}), (6, {"k": "c", "n": 2})], [4])
