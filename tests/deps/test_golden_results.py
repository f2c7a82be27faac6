"""A reader, fold or built-in job that gives other results needs a new revision, or old results stay in use.

If a test here fails because you corrected a result, raise the revision, and add the new digest to
golden_results.json under that number. Never change the digest of a revision that has been released.
"""

import json
from datetime import date
from decimal import Decimal
from importlib import import_module
from pathlib import Path

import pytest
from support.reading import outcome

from mrtree import formats, reducers
from mrtree.deps import cache_key

GOLDEN = json.loads(Path(__file__).with_name("golden_results.json").read_text())
TABLE = 'Sales\n\nname;;note\n"a;b";1,5;"two\nlines"\n\nc;2;é\nshort\n'
TEXTS = {
    "lines": ("a.log", "line", b"\xef\xbb\xbfone\r\n\ntwo \xff\nthree"),
    "csv": ("a.csv", "record", TABLE.encode()),
    "json": ("a.jsonl", "record", b'{"a": 1e3, "b": [null, 12345678901234567890123]}\n\n[1]\n{"a": NaN}\n'),
    "arrow": ("a.csv", "arrow", b"a,b\n1,x\n2,\n"),
}
NUMBERS = [3, 0.1, -2, 1e17, 0.1, -1e17, 7, 3, 0, 2.5]
FOLDS = {
    name: it for name in reducers.__all__ if isinstance(it := getattr(reducers, name), reducers.Reducer)
} | {
    "top": reducers.top(3),
    "quantiles": reducers.quantiles(0.25, 0.9),
    "approx_quantiles": reducers.approx_quantiles(0.25, 0.9),
    "most_common": reducers.most_common(3),
    "fields": reducers.fields(n=reducers.count, most=reducers.max),
    "agg": reducers.agg(n=reducers.count, total=("x", reducers.sum)),
}


def check(name, revision, results):
    assert GOLDEN.get(name, {}).get(str(revision)) == cache_key(repr(results)).hex(), (
        name,
        revision,
        results,
    )


def test_every_fold_is_here():
    assert {*FOLDS, "Reducer"} == set(reducers.__all__)


@pytest.mark.parametrize("name", FOLDS)
def test_a_fold(name):
    result = FOLDS[name]("key", [{"x": it} for it in NUMBERS] if name == "agg" else NUMBERS)
    check(f"fold {name}", FOLDS[name]._fold.revision, sorted(result) if type(result) is set else result)


@pytest.mark.parametrize("name", formats.REVISION)
def test_a_reader(save, name):
    row = {"text": "é", "whole": 7, "half": 0.5, "day": date(2025, 3, 1), "none": None}
    if name == "parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist(
            [row | {"price": Decimal("1.50"), "list": [1]}]
        )
        import_module("pyarrow.parquet").write_table(table, path := save("a.parquet"))
    elif name == "excel":
        book = pytest.importorskip("openpyxl").Workbook()
        book.active.append(list(row)), book.active.append(list(row.values()))
        book.save(path := save("a.xlsx"))
    else:
        path = save(TEXTS[name][0], TEXTS[name][2])
    good, bad = outcome(path, TEXTS.get(name, (None, "record"))[1])
    check(f"reader {name}", formats.REVISION[name], (good, [line for line, _ in bad]))


@pytest.mark.parametrize("name", ["wordcount", "index", "extensions", "duplicates", "stats"])
def test_a_built_in_job(mr, name):
    for copy in "a", "b":
        mr.write(f"in/{copy}.csv", 'k,v\nx y,1\nx y,0.1\né\xa0z,"1,234"\nx y,NA\n')
    settings = ["--set=by=k", "--set=of=v"] * (name == "stats")
    revision = getattr(import_module(f"mrtree.jobs.{name}"), "REVISION", 1)
    check(f"job {name}", revision, mr("run", name, "in", *settings).stdout)
