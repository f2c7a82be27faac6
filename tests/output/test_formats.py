import csv
import io
import json
import math
import pickle
import sys
import tracemalloc
from collections import Counter
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from mrtree.errors import MrtreeError, UsageError
from mrtree.output import FORMATS, Destination, ResultRows, terminal


def answer(rows, shape="pairs", key_names=(), size=2):
    def blocks():
        yield [], []
        for start in range(0, len(rows), size):
            block = rows[start : start + size]
            yield [key for key, _ in block], [value for _, value in block]

    return ResultRows(blocks, shape, key_names)


@pytest.fixture
def written(tmp_path):
    def write(suffix, rows, shape="pairs", top=None, **more):
        path = tmp_path / f"out.{suffix}"
        Destination(str(path), None, top, shape).write(answer(rows, shape, **more))
        return path.read_bytes()

    return write


def cells(data, delimiter=","):
    return list(csv.reader(io.StringIO(data.decode(), newline=""), delimiter=delimiter))


@pytest.mark.parametrize("keys", ["abc", "cab", ""])
def test_json_is_an_object_when_keys_are_distinct_strings(written, keys):
    assert list(json.loads(written("json", [(key, 1) for key in keys])).items()) == [(key, 1) for key in keys]


@pytest.mark.parametrize("keys", [[1, "1"], ["a", "b", "c", "a"], ["a", "b", "b"], ["\udcff", "a", "\udcff"]])
def test_json_is_an_array_when_an_object_would_lose_a_row(written, keys):
    rows = [(key, f"\u2028{number}\r") for number, key in enumerate(keys)]
    assert json.loads(written("json", rows)) == [{"key": key, "value": value} for key, value in rows]


def test_records_are_written_without_their_keys(written):
    records = [{"a": 1}, {"b": [2], "a": None}, {"c": "x"}]
    rows = list(enumerate(records))
    assert list(map(json.loads, written("jsonl", rows, "records").splitlines())) == records
    assert json.loads(written("json", rows, "records")) == records
    assert pickle.loads(written("pkl", rows, "records")) == records
    assert written("csv", rows, "records") == b"a,b,c\n1,,\n,[2],\n,,x\n"
    assert written("json", [], "records") == b"[]\n"


def test_raw_values_are_joined_whatever_the_suffix(written):
    class Blob:
        def chunks(self):
            yield from (b"\x00", b"\xff")

    assert written("pdf", [(0, "é\udce9"), (1, b"\r\n"), (2, Blob())], "raw") == b"\xc3\xa9\xe9\r\n\x00\xff"


def test_tuple_keys_and_dict_values_spread_into_the_union_of_columns(written):
    rows = [
        (("x", 1), {"n": 1}),
        (("y",), {"n": 2}),
        (("z", 2, 3), {"sum": 0.5, "host": "h", "value": 0}),
        ("w", 9),
    ]
    assert cells(written("csv", rows, key_names=("host", "port"))) == [
        ["host", "port", "key_3", "n", "sum", "value.host", "value", "value.value"],
        ["x", "1", "", "1", "", "", "", ""],
        ["y", "", "", "2", "", "", "", ""],
        ["z", "2", "3", "", "0.5", "h", "0", ""],
        ["w", "", "", "", "", "", "", "9"],
    ]


def test_an_empty_table_has_its_header(written):
    assert written("csv", []) == b"key,value\n"
    assert written("tsv", [], key_names=("a", "b")) == b"a\tb\tvalue\n"


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_formulas_stay_text_and_negative_numbers_stay_numbers(written, suffix, delimiter):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t1", "\r=1", "  =1", "-5\n=1", Path("=x")]
    plain = [-5, -0.25, "-1.5e3", Decimal("-1.10"), np.int8(-3), "a=b", 'a\r,"\tb']
    header, *rows = cells(
        written(suffix, [(v, {"=h": v}) for v in formulas + plain], key_names=("@k",)), delimiter
    )
    assert header == ["'@k", "'=h"]
    assert rows == [[f"'{value}"] * 2 for value in formulas] + [[str(value)] * 2 for value in plain]


def test_a_file_name_that_is_not_utf8_keeps_its_bytes_in_csv(written):
    assert written("csv", [("caf\udce9", 1)]) == b"key,value\ncaf\xe9,1\n"


def test_values_that_are_not_records_are_refused_as_columns(written):
    with pytest.raises(MrtreeError, match=r"16,384 different fields.*\.jsonl"):
        written("csv", [("words", dict.fromkeys(map(str, range(20_000))))])


def test_txt_and_markdown_keep_a_row_on_its_line(written):
    rows = [("a\tb|<i>_x_ y_z", 1), ("c\nd", None)]
    assert written("txt", rows) == b"a\\tb|<i>_x_ y_z\t1\nc\\nd\t\n"
    assert written("md", rows).decode().splitlines() == [
        "| key | value |",
        "| --- | --- |",
        r"| a\\tb\|\<i\>\_x\_ y_z | 1 |",
        "| c<br>d |  |",
    ]


def test_texts_of_several_lines_go_under_headings(written):
    rows = [("a", "one\n*two*\n"), (("b", 1), "three")]
    assert written("md", rows) == b"## a\n\none\n*two*\n\n## b / 1\n\nthree\n"
    assert written("txt", rows) == b"==> a <==\none\n*two*\n\n==> b / 1 <==\nthree\n"


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "txt", "md", "parquet"])
def test_an_unknown_type_is_an_error_that_names_the_key(written, tmp_path, suffix):
    with pytest.raises(MrtreeError, match=r"key 'b\\x1b' .*type object.*\.pkl"):
        written(suffix, [("a", 1), ("b\x1b", [object()])])
    assert not list(tmp_path.iterdir())


def test_a_pickle_gives_the_values_back(written):
    rows = {None: {1: 2, "1": 3}, 1: 2**99, "1": frozenset({Path("a"), 1}), ("a", b"b"): Counter("aab")}
    loaded = pickle.loads(written("pkl", list(rows.items())))
    assert loaded == rows
    assert list(map(type, loaded.values())) == list(map(type, rows.values()))


@pytest.mark.parametrize("keys", [["a", "a"], [1, "x", 1.0], [(True,), None, (Decimal(1),)]])
def test_a_pickle_is_a_list_when_a_key_repeats(written, keys):
    rows = [(key, number) for number, key in enumerate(keys)]
    assert pickle.loads(written("pkl", rows)) == rows


def test_a_value_that_contains_itself_can_be_pickled(written):
    first, second = [1], [2]
    first.append(first)
    second.append(second)
    loaded = pickle.loads(written("pkl", [("a", first), ("b", second)]))
    assert [(value[0], value[1] is value) for value in loaded.values()] == [(1, True), (2, True)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_bytes_depend_on_neither_identity_nor_set_order_nor_blocks(written, suffix):
    def rows(make, members):
        return [(key, [make(), make(), {"set": set(members)}]) for key in "abc"]

    shared = ["text"]
    assert list({0, 8}) != list({8, 0})
    assert written(suffix, rows(lambda: shared, [0, 8]), size=1) == written(
        suffix, rows(lambda: ["".join(["te", "xt"])], [8, 0]), size=3
    )


def test_parquet_keeps_types_and_writes_mixed_columns_as_json(written):
    parquet = pytest.importorskip("pyarrow.parquet")
    day, moment = date(2024, 1, 2), datetime(2024, 1, 2, 3)
    rows = [
        (0, {"n": 1, "x": 1, "tags": ["a"], "day": day, "when": day, "big": 2**70, "inner": {"a": 1}}),
        (1, {"n": np.int32(2), "x": np.float32("inf"), "tags": [], "when": moment, "big": 1, "raw": b"\xff"}),
    ]
    assert parquet.read_table(io.BytesIO(written("parquet", rows, "records"))).to_pydict() == {
        "n": [1, 2],
        "x": [1.0, math.inf],
        "tags": [["a"], []],
        "day": [day, None],
        "when": ['"2024-01-02"', '"2024-01-02T03:00:00"'],
        "big": [str(2**70), "1"],
        "inner": [{"a": 1}, None],
        "raw": [None, b"\xff"],
    }
    assert parquet.read_table(io.BytesIO(written("parquet", []))).column_names == ["key", "value"]


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MrtreeError, match=r"mrtree\[parquet\]"):
        Destination(str(tmp_path / "out.parquet")).check()


def test_top_gives_the_largest_values_with_ties_in_order_and_nan_last(written):
    rows = [("a", math.nan), ("b", 2), ("c", 3.5), ("d", 2), ("e", 2), ("f", -1)]
    assert list(json.loads(written("json", rows, top=3))) == ["c", "b", "d"]
    assert list(json.loads(written("json", rows, top=99))) == list("cbdefa")


@pytest.mark.parametrize("values", [[1, "a"], [1, None], [{1}, {2}], [Counter("a")] * 2, [np.arange(2)] * 2])
def test_top_refuses_values_without_an_order(written, values):
    with pytest.raises(MrtreeError, match="--top needs values that can be compared"):
        written("jsonl", list(enumerate(values)), top=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("out.xlsx", None, None, "pairs"), "out.xlsx names no format"),
        (("out", None, None, "pairs"), "pass --format"),
        ((None, "xml", None, "pairs"), "--format must be one of jsonl"),
        ((None, None, 0, "pairs"), "at least 1"),
        ((None, None, 3, "records"), "--top"),
        ((None, None, 3, "raw"), "--top"),
        ((None, "csv", None, "raw"), "--format"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        Destination(*arguments)


def test_format_wins_over_the_suffix_and_case_is_ignored(written, tmp_path):
    Destination(str(tmp_path / "out.json"), "CSV").write(answer([("a", 1)]))
    assert (tmp_path / "out.json").read_bytes() == written("CSV", [("a", 1)]) == b"key,value\na,1\n"


@pytest.mark.parametrize("suffix", [name for name in FORMATS if name != "parquet"])
def test_no_format_holds_the_whole_answer(tmp_path, suffix):
    def blocks():
        for number in range(200, 0, -1):
            yield [f"{number:050000}"], [str(number) * 20_000]

    tracemalloc.start()
    try:
        Destination(str(tmp_path / f"out.{suffix}")).write(ResultRows(blocks))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / f"out.{suffix}").stat().st_size / 4


def shown(rows, width=40, limit=200, **more):
    return "\n".join(terminal.table(answer(rows, **more), width, limit)).split("\n")


def test_a_table_is_aligned_with_wide_characters_and_escapes():
    rows = [(("日本", 2024), {"n": 1234567, "mean": 1 / 3}), (("\x1b[2J", 2025), {"n": -5})]
    assert shown(rows, key_names=("place", "year")) == [
        "place    year          n     mean",
        "───────  ────  ─────────  ───────",
        "日本     2024  1,234,567  0.33333",
        "\\x1b[2J  2025         -5",
    ]


@pytest.mark.parametrize("width", [1, 12, 30, 80])
def test_a_table_fits_any_width(width):
    rows = [("k" * 200, {f"field{n}": [object()] * 50 for n in range(60)})] * 3
    assert max(map(len, shown(rows, width))) <= width


def test_a_table_says_what_it_left_out_and_cuts_no_number():
    lines = shown([("k" * 200, 10**15)] * 1500, width=80, limit=3, size=500)
    assert len(lines) == 6
    assert lines[2].endswith("…  1,000,000,000,000,000")
    assert lines[-1] == "… 1,497 more rows, cells are cut; -o FILE or a pipe gets everything"


def test_long_texts_are_shown_whole():
    assert shown([("a", "x" * 50 + "\n\x07")], width=10) == ["── a ─────", "x" * 50, "\\x07"]
