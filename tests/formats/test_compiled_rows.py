"""The compiled row reader against its Python twin, on seeded random and malformed bytes."""

import random

import pytest

from mrtree.blocks.kernel import compiled
from mrtree.formats import framing
from mrtree.formats.batches import gather
from mrtree.formats.header import Header
from mrtree.formats.rows import CsvReader

native = compiled("mrtree.formats._rows")
pytestmark = [pytest.mark.kernel, pytest.mark.skipif(not native, reason="the kernel is not compiled")]

CELLS = [b"a", b"k", b"v", b" k", b"", b"12", b"\xc3\xa9", b'"x,y"', b'"a""b"', b'"l\nm"', b'""', b"z" * 15]
JUNK = [b'"', b",", b"\n", b"\r", b"\r\n", b" ", b"#", b"\0", b"\xff", b"\xc3", b"\xef\xbb\xbf", b"\xc2\xa0"]
NAMES = [("k",), ("k", "v"), ("k", None), (None, "v"), ("k", "v", "w")]


def random_piece(chance, width, rows, junk):
    def cell():
        return chance.choice(CELLS) + (chance.choice(JUNK) if chance.random() < junk else b"")

    ends = chance.choice([[b"\n"], [b"\n", b"\r\n"]])
    return b"".join(b",".join(cell() for _ in range(width)) + chance.choice(ends) for _ in range(rows))


def flat(batches):
    batches = list(batches)
    calls = [(at, list(it.items())) for b in batches for at, it in zip(b.offsets, b.arguments, strict=True)]
    return calls, [it for b in batches for it in b.bad], [it for b in batches for it in b.left_out]


def test_compiled_bulk_and_row_by_row_reading_agree():
    compiled_rows = 0
    for seed in range(4000):
        chance = random.Random(seed)
        names = chance.choice(NAMES)
        named = tuple(filter(None, names))
        header = Header(",", names, False, 0)._replace(
            quote=chance.choice(['"', '"', None]),
            comment=chance.choice([None, "#", "a,"]),
            repeats=chance.choice([(), tuple(name or "" for name in names if name or names[-1])]),
            columns=chance.choice([(), named[::-1], named[:1]]),
            doubts_quotes=chance.random() < 0.2,
        )
        reader = CsvReader(header, None)
        piece = random_piece(chance, len(names), chance.randint(1, 6), chance.choice([0, 0.1, 0.5]))
        rows, offsets = header.quoting().rows(piece), [5]
        for row in rows[:-1]:
            offsets.append(offsets[-1] + row.count(b"\n") + 1)
        expected = flat([gather(zip(offsets, map(reader.record, rows), strict=True))])
        batches = list(reader.batches(piece, 5))
        assert flat(batches) == flat([reader.parse(piece, 5)]) == expected, (header, piece)
        compiled_rows += sum(len(batch.offsets) for batch in batches if batch.raw)
    assert compiled_rows > 3000


def test_a_large_batch_can_be_sliced_and_gives_its_cells():
    chance = random.Random(1)
    rows = [[str(chance.randrange(9000)) * chance.randint(1, 5), "é\0"[n % 2] * (n % 9)] for n in range(9000)]
    piece = "".join(",".join(row) + "\n" for row in rows).encode()
    [batch] = CsvReader(Header(",", ("k", "v"), False, 0), None).batches(piece, 0)
    records = [{"k": k, "v": v} for k, v in rows]
    assert list(batch.arguments) == list(batch.arguments) == records
    assert (batch.arguments[-1], list(batch.arguments[7:3])) == (records[-1], [])
    part = batch.within(10, 12)
    assert list(part.arguments) == records[10:12]
    assert part.raw == (b"".join(cell.encode() + b"\xff" for row in rows[10:12] for cell in row), ("k", "v"))


def test_counting_agrees():
    for seed in range(500):
        chance = random.Random(seed)
        data = bytes(chance.choices(chance.choice([b'\n"a\x8a\x0b', b"\n"]), k=chance.randrange(400)))
        assert native.count_lines(data) == framing.count_lines_in_python(data)
        short = data[: chance.randrange(12)]
        assert native.has_odd_line(short, b'"') == framing.has_odd_line_in_python(short, b'"')


def test_the_dicts_of_an_arrow_batch_are_those_that_pyarrow_makes():
    pa = pytest.importorskip("pyarrow")
    chance = random.Random(2)
    words = ["", "\0", "\0\0", "é", "x" * 15, "x" * 16, "x" * 17, *map(str, range(5000))]
    values = {
        pa.int8(): [-128, 7],
        pa.int32(): [-(2**31), 7],
        pa.int64(): [-(2**63), 2**63 - 1],
        pa.float64(): [0.1, float("inf")],
        pa.bool_(): [True, False],
        pa.string(): words[:7] * 500 + words,
        pa.large_string(): words,
    }
    for rows, nulls in (0, []), (1, [None] * 9), (70, [None]), (6000, []), (6000, [None] * 99):
        table = pa.record_batch(
            {str(it): pa.array(chance.choices(values[it] + nulls, k=rows), it) for it in values}
        )
        for part in table, table[3:], table[9:-2]:
            records = native.ArrowIterator(part, part.schema.names, lambda array: array.to_pylist())
            assert list(records) == part.to_pylist()
