"""Seeded random tables, as other programs write them, come back cell for cell or are refused."""

import csv
import random
from functools import partial

import duckdb
import pandas
import polars
import pytest
from support.reading import left_out, outcome

from mrtree.errors import CallError

BITS = ["a", "Bo", "é", "7", "1.5", " ", ",", ";", "\t", "|", '"', "'", "\\", "\n", "#", "x y"]


def table(chance):
    names = chance.sample(["id", "name", "net kg", "note", "größe"], chance.randint(1, 4))
    bits = chance.sample(BITS, chance.randint(2, 8))
    columns = [
        chance.choice(
            [
                lambda: str(chance.randint(-50, 5000)),
                lambda: chance.choice(["Oslo", "Rome", "", "New York"]),
                lambda: "".join(chance.choices(bits, k=chance.randint(0, 4))),
            ]
        )
        for _ in names
    ]
    return names, [[cell() for cell in columns] for _ in range(chance.randint(1, 12))]


def with_csv(path, names, rows, delimiter, header, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, **options).writerows([names] * header + rows)


def with_pandas(path, names, rows, delimiter, header, **options):
    pandas.DataFrame(rows, columns=names).to_csv(path, sep=delimiter, header=header, index=False, **options)


def with_polars(path, names, rows, delimiter, header, **options):
    frame = polars.DataFrame(rows, schema=names, orient="row")
    frame.write_csv(path, separator=delimiter, include_header=header, **options)


def with_duckdb(path, names, rows, delimiter, header, **options):
    frame = polars.DataFrame(rows, schema=names, orient="row").to_arrow()
    duckdb.from_arrow(frame).write_csv(str(path), sep=delimiter, header=header, **options)


ESCAPED = {"escape": "\\"}
WRITERS = {  # each with the flags that its dialect needs
    "csv": (with_csv, {}),
    "csv, all quoted": (partial(with_csv, quoting=csv.QUOTE_ALL, lineterminator="\n"), {}),
    "csv, single quotes": (partial(with_csv, quotechar="'"), {"quote": "'"}),
    "csv, backslashes": (partial(with_csv, doublequote=False, escapechar="\\"), ESCAPED),
    "csv, no quotes": (
        partial(with_csv, quoting=csv.QUOTE_NONE, escapechar="\\"),
        ESCAPED | {"quote": "none"},
    ),
    "pandas": (with_pandas, {}),
    "pandas for Excel": (partial(with_pandas, encoding="utf-8-sig", lineterminator="\r\n"), {}),
    "pandas, cp1252": (partial(with_pandas, encoding="cp1252"), {"encoding": "cp1252"}),
    "pandas, UTF-16": (partial(with_pandas, encoding="utf-16"), {"encoding": "utf-16"}),
    "polars": (with_polars, {}),
    "polars, all quoted": (partial(with_polars, quote_style="always", include_bom=True), {}),
    "duckdb": (with_duckdb, {}),
    "duckdb, backslashes": (partial(with_duckdb, escapechar="\\", quoting=csv.QUOTE_ALL), ESCAPED),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_written_table_is_read_back_or_refused(tmp_path, writer, seeds=60):
    write, needed = WRITERS[writer]
    refused = 0
    for seed in range(seeds):
        chance = random.Random(f"{writer} {seed}")
        names, rows = table(chance)
        delimiter, header = chance.choice(",,;\t|"), chance.random() < 0.8
        if writer == "csv, no quotes":  # which cannot write a row of one empty cell
            rows = [row for row in rows if row != [""]] or [["x"]]
        path = tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
        write(path, names, rows, delimiter, header)
        kept = [row for row in rows if any(row) and (len(row) > 1 or row[0].strip())]
        expected = [dict(zip(names, row, strict=True)) for row in kept]
        flags = needed | ({} if header else {"names": tuple(names)})
        size = chance.choice([None, 1, 40])

        settled = {"delimiter": delimiter, "quote": '"'} | flags
        good, bad = outcome(path, "record", size, **settled)
        assert ([record for _, record in good], bad) == (expected, []), (seed, path.read_bytes())
        assert left_out(path, "record", size, **settled).total() == len(rows) - len(kept), seed

        try:
            good, bad = outcome(path, "record", size, **flags)
        except CallError as error:
            bad = [(0, str(error))]
        if bad:
            refused += 1
            assert all("--" in why for _, why in bad), (seed, bad)
        else:
            assert [record for _, record in good] == expected, (seed, path.read_bytes())
    assert refused <= seeds // 6
