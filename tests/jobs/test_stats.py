"""The built-in stats: missing cells, similar groups, and the kernel held equal to the mapper."""

import json
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mrtree
from mrtree import reducers
from mrtree.blocks.kernel import compiled
from mrtree.errors import CallError
from mrtree.formats import Batch, Cells
from mrtree.jobs import numerals
from mrtree.jobs.stats import ColumnStats, job, similar_groups
from mrtree.sources.items import ListedItems
from mrtree.worker import context

KERNEL = compiled("mrtree.jobs._stats")
needs_kernel = pytest.mark.skipif(not KERNEL, reason="the kernel is not built")
FOLD = reducers.stats._fold

KEYS = st.sampled_from(["a", "b", " a", "", "é", "a long name of a group", "a long name of a grouq", "Total"])
PLAIN = st.from_regex(r"-?[0-9]{1,17}([.,][0-9]{1,16})?", fullmatch=True)
ODD = st.sampled_from(
    ["", " ", "NA", "1e300", "1e-300", "-0", "-0.0", "1,234", "1.234", ".5", "5.", "-", "x"]
)
CELLS = st.one_of(st.integers(-3, 3).map(str), st.sampled_from(["1.0", "0.1", "-3.0"]), PLAIN, ODD)


def both_ways(stats, raw, records, delimiter=","):
    """The results and the count of missing cells from the kernel, or None; and those from the mapper."""
    call = context.CallContext(None, items=ListedItems(["in"], [(0, "")], False), delimiter=delimiter)
    with context.entered(call):
        if found := stats.measure_batch(Batch(range(len(records)), records, raw=raw)):
            keys, states, tallies = found
            results = {key: repr(FOLD.present(key, state)) for key, state in zip(keys, states, strict=True)}
            found = results, sum(count for _, count in tallies)
        groups = defaultdict(list)
        try:
            for key, value in (pair for record in records for pair in stats.measure(record)):
                groups[key].append(value)
        except CallError:
            return found, None
    return found, (
        {key: repr(FOLD.apply(key, values)) for key, values in groups.items()},
        len(call.log.tallies),
    )


def cells_of(rows, names):
    data = b"".join(cell.encode() + b"\xff" for row in rows for cell in row)
    return Cells(data, names), [dict(zip(names, row, strict=True)) for row in rows]


@needs_kernel
@pytest.mark.kernel
@settings(max_examples=300)
@given(
    st.lists(st.tuples(KEYS, CELLS, KEYS), max_size=6),
    st.sampled_from([("k",), ("j", "k")]),
    st.sampled_from([None, ".", ","]),
    st.sampled_from(",;\t"),
)
def test_the_kernel_folds_cells_as_the_mapper_does_or_stands_aside(rows, by, decimal, delimiter):
    quick, slow = both_ways(ColumnStats(by, "v", decimal), *cells_of(rows, ("k", "v", "j")), delimiter)
    assert quick in (None, slow)


@needs_kernel
@pytest.mark.kernel
def test_the_kernel_takes_an_ordinary_table_of_many_groups():
    rows = [(f"key {n % 5000}", "NA" if n % 97 == 0 else f"{n / 7 - 900:.{n % 5}f}") for n in range(20_000)]
    quick, slow = both_ways(ColumnStats(["k"], "v", None), *cells_of(rows, ("k", "v")))
    assert quick == slow and len(quick[0]) == 5000


@needs_kernel
@pytest.mark.kernel
@settings(max_examples=150)
@given(st.data(), st.booleans(), st.integers(0, 9), st.booleans())
def test_the_kernel_folds_arrow_columns_as_the_mapper_does(data, whole, skipped, encoded):
    pa = pytest.importorskip("pyarrow")
    values = (
        st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9) if whole else st.floats() | st.floats(-9, 9)
    )
    rows = data.draw(
        st.lists(st.tuples(KEYS, st.integers(0, 2), st.none() | values), min_size=1, max_size=14)
    )
    keys, numbers, cells = zip(*rows, strict=True)
    columns = [
        pa.array(keys),
        pa.array(numbers, pa.int16()),
        pa.array(cells, pa.int64() if whole else pa.float64()),
    ]
    columns[0] = columns[0].dictionary_encode() if encoded else columns[0]
    table = pa.record_batch(columns, ["k", "n", "v"]).slice(min(skipped, len(rows) - 1))
    quick, slow = both_ways(ColumnStats(["k", "n"], "v", None), table, table.to_pylist())
    is_ordinary = all(it is None or it == 0 or 1e-3 < abs(it) < 1e9 for it in cells) and not {"", " a"} & {
        *keys
    }
    assert quick == slow or (quick is None and not is_ordinary)


@needs_kernel
@pytest.mark.kernel
@given(
    st.lists(st.sampled_from([b"\xff", b"1", b".", b"-", b"\xc3", b"a"])).map(b"".join), st.integers(-1, 4)
)
def test_malformed_cells_are_refused_or_counted_right(data, width):
    try:
        _, states, missing = KERNEL.fold_cells(data, width, [0], 1, True, True, True, lambda cell: None)
    except ValueError:
        return
    assert (sum(state[0] for state in states) + missing) * width == data.count(b"\xff")


def test_what_pandas_reads_as_missing_is_left_out_and_counted_on_every_run(mr):
    missing = ["", "NA", "n/a", " NaN ", "NULL", "#N/A", "<NA>", "None", "-1.#IND"]
    mr.write("in.csv", "city,kg\nOslo,3\n" + "".join(f"Oslo,{cell}\n" for cell in missing) + "Oslo,5\n")
    for env in {}, {}, {"MRTREE_PURE": "1", "MRTREE_STATE_DIR": str(mr.folder / ".pure")}:
        done = mr("run", "stats", "in.csv", "--set=by=city", "--set=of=kg", "--name=job", env=env)
        assert json.loads(done.stdout)["value"] == {"count": 2, "sum": 8, "min": 3, "max": 5, "mean": 4.0}
        assert "9 missing cells" in done.stderr


def test_a_row_of_numbers_is_the_header_if_it_has_the_columns_that_are_asked_for(mr):
    mr.write("in.csv", "host,200,404\na,1,2\na,3,4\n")
    assert (
        json.loads(mr("run", "stats", "in.csv", "--set=by=Host", "--set=of=404").stdout)["value"]["sum"] == 6
    )
    mr.write("bare.csv", "2,1\n1,5\n1,7\n")
    assert "looks like data" in mr("run", "stats", "bare.csv", "--set=by=1", "--set=of=2", code=3).stderr


def test_stats_is_also_a_job_for_the_library(mr):
    table = mr.write("in.csv", "city,kg\nOslo,3\nOslo,5\n")
    assert mrtree.run(job("city", "kg"), table, workers=1)["Oslo"]["mean"] == 4


def test_typed_values_are_read_as_their_text_would_be():
    from decimal import Decimal

    read = [numerals.to_number(it, None, "v") for it in (Decimal("7"), Decimal("7.50"), float("nan"), None)]
    assert repr(read) == "[7, 7.5, None, None]"


@pytest.mark.parametrize(
    ("keys", "similar"),
    [
        (["Oslo", "OSLO"], True),
        (["New Haven", "New\xa0 Haven"], True),
        (["Link\xf6ping", "Linko\u0308ping"], True),
        (["7190", "7190.0"], True),
        ([7190, "7190"], True),
        ([("a", "x"), ("A", "x")], True),
        (["7190", "71900", "7190.01", "Oslo", "Osl0"], False),
    ],
)
def test_groups_that_differ_only_in_spelling_are_named(keys, similar):
    notices = list(similar_groups((key, None) for key in keys))
    assert [repr(keys[1]) in notice for notice in notices] == [True] * similar
