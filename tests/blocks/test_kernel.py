"""The compiled kernel against its Python twins, and both against a plain serial fold."""

import math
import random
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, pairwise

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_digest

from mrtree import reducers
from mrtree.blocks import codec, merge, packed, tables, words, writer
from mrtree.blocks.codec import KERNEL, EncodedBlock, decode, decode_keys, json_lines
from mrtree.blocks.held import Values, in_memory
from mrtree.blocks.keys import in_order, rank
from mrtree.blocks.writer import RunWriter
from mrtree.worker.collect import Runs
from mrtree.worker.pairs import checked_columns

pytestmark = [pytest.mark.kernel, pytest.mark.skipif(not KERNEL, reason="the kernel is not built")]
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)


class Memory(dict):
    def get(self, id):
        return self[id]

    def put(self, data, holds=()):
        self[id := xxh3_128_digest(data)] = data
        return id


@contextmanager
def using(kernel, tiny_blocks=False):
    with pytest.MonkeyPatch.context() as patch:
        for module in codec, merge, tables, words:
            patch.setattr(module, "KERNEL", kernel)
        if tiny_blocks:
            patch.setattr(merge, "_PACKED_ROWS", 3)
            for module in merge, writer:
                patch.setattr(module, "LONGEST_LIST", 5)
        yield


def fail(error):
    raise error


def write_run(batches, fold, blocks):
    runs = Runs(fold, blocks)
    for batch in batches:
        keys, values = [key for key, _ in batch], [value for _, value in batch]
        if not runs.table.add_unchecked(keys, values):
            runs.add(checked_columns(keys, values, blocks))
    runs.flush()
    return runs.runs


def merged(runs, fold, blocks, low=None, high=None):
    out = RunWriter(blocks, keyed=True, fold=fold)
    for part in merge.merge_parts(runs, fold, blocks, low, high, fail):
        out.add_block(part) if isinstance(part, EncodedBlock) else out.add(*part)
    return out.finish()


def results(run, fold, blocks):
    rows = []
    for ref in run:
        keys, states = in_memory(decode(blocks[ref.id], blocks))
        assert (ref.first, ref.last, ref.rows) == (keys[0], keys[-1], len(keys))
        assert decode_keys(blocks[ref.id]) == keys
        rows += [(key, fold.present(key, state)) for key, state in zip(keys, states, strict=True)]
    return rows


def exact_sum(values):
    if not any(type(value) is float for value in values):
        return sum(values)
    return float(sum(map(Fraction, values)))


def serial(pairs, finish):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return [(key, finish(groups[key])) for key in in_order(groups)]


texts = st.one_of(
    st.text("ab", max_size=3),
    st.text('a\0"\\\n\x1f\x7fé€\U0001f600', max_size=18),
    st.builds(
        "https://example.org/{}{}".format, st.sampled_from(["", "x" * 140]), st.text("ab\0", max_size=3)
    ),
)
integers = st.integers(-3, 3) | st.sampled_from(
    [2**62, -(2**62), 2**63 - 1, -(2**63), 255, 256, 65536, 2**32]
)
tuples = st.lists(st.text("aé", max_size=2) | integers, max_size=3).map(tuple)
floats = st.floats(-1e290, 1e290) | st.sampled_from([0.1, -0.0, 1e16, 5e-324])
odd = st.sampled_from([None, True, 1.0, b"a", "\ud800", 2**63, ("a\0",), ((1,),), (1.0,)])


def leaves_of(key_kinds, value_kinds):
    """Leaves of batches of pairs. Most cases keep to one kind, as the kernel needs, or have one odd pair."""
    return st.tuples(st.sampled_from(key_kinds), st.sampled_from(value_kinds)).flatmap(
        lambda kinds: st.lists(st.lists(st.lists(st.tuples(*kinds), max_size=12), max_size=3), max_size=4)
    )


KEYS = [texts, texts, integers, tuples, st.one_of(texts, integers, tuples, odd)]
CASES = {
    "sum": (
        exact_sum,
        [st.integers(0, 9), integers, floats, floats | integers | st.booleans() | st.integers()],
    ),
    "count": (len, [integers, odd]),
    "collect": (list, [texts, integers, tuples, st.floats(), st.one_of(texts, odd)]),
}


@pytest.mark.parametrize("name", CASES)
@seeded
@given(data=st.data())
def test_every_mix_of_the_two_kernels_gives_the_serial_result(name, data):
    fold, (finish, value_kinds) = getattr(reducers, name)._fold, CASES[name]
    leaves = data.draw(leaves_of(KEYS, value_kinds))
    expected = serial(chain.from_iterable(chain.from_iterable(leaves)), finish)
    bounds = [None, *[rank(key) for key, _ in expected[1::4]], None]
    for kernels in [KERNEL] * 4, [None] * 4, [KERNEL, KERNEL, None, None], [KERNEL, None, KERNEL, None]:
        blocks, runs = Memory(), []
        for number, batches in enumerate(leaves):
            with using(kernels[number % 2], tiny_blocks=True):
                runs += write_run(batches, fold, blocks)
        with using(kernels[2], tiny_blocks=True):
            runs = [merged(runs[:2], fold, blocks), *runs[2:]]
            root = [ref for span in pairwise(bounds) for ref in merged(runs, fold, blocks, *span)]
        with using(kernels[3]):
            assert repr(results(root, fold, blocks)) == repr(expected)


def packed_blocks(pairs, name):
    blocks = Memory()
    write_run([pairs], getattr(reducers, name)._fold, blocks)
    return [data for data in blocks.values() if data[:1] == packed.MARK]


@seeded
@given(leaves_of([texts, integers, tuples], [texts, integers, tuples]), st.sampled_from(["count", "collect"]))
def test_json_lines_are_those_of_orjson(leaves, name):
    pairs = list(chain.from_iterable(chain.from_iterable(leaves)))
    lines = (
        orjson.dumps({"key": key, "value": value}) + b"\n" for key, value in serial(pairs, CASES[name][0])
    )
    assert b"".join(map(json_lines, packed_blocks(pairs, name))) == b"".join(lines)


def test_every_character_is_escaped_as_orjson_does():
    key = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10100)]))
    assert json_lines(*packed_blocks([(key, 1)], "sum")) == orjson.dumps({"key": key, "value": 1}) + b"\n"


@pytest.mark.parametrize("prefix", ["", "a shared prefix/", "p" * 200])
def test_a_large_table_grows_and_sorts(prefix):
    rng, fold = random.Random(1), reducers.sum._fold
    pairs = [(prefix + "".join(rng.choices("abc\0é", k=rng.randrange(20))), 1) for _ in range(30_000)]
    blocks = Memory()
    runs = [run for at in range(3) for run in write_run([pairs[at::3]], fold, blocks)]
    assert results(merged(runs, fold, blocks), fold, blocks) == serial(pairs, sum)
    assert all(data[:1] == packed.MARK for data in blocks.values())


def test_floats_of_every_size_add_up_exactly():
    rng, fold, blocks = random.Random(2), reducers.sum._fold, Memory()
    values = [math.ldexp(rng.uniform(-1, 1), rng.randrange(-1070, 900)) for _ in range(3000)]
    pairs = [("k", value) for value in [*values, 0.1, *[-value for value in values]]]
    assert results(*write_run([pairs], fold, blocks), fold, blocks) == [("k", 0.1)]


@pytest.mark.parametrize("value", [math.inf, math.nan, 1.7e308])
def test_floats_that_could_overflow_go_back_to_python(value):
    fold, blocks = reducers.sum._fold, Memory()
    [run] = write_run([[("k", 1.5), ("k", 2)], [("k", value)] * 2], fold, blocks)
    assert repr(results(run, fold, blocks)) == repr([("k", value + value)])


@pytest.mark.parametrize(("count", "width"), [(70_000, 1), (3_000, 1_000)])
def test_a_long_list_is_stored_once_however_often_it_is_merged(count, width):
    fold, blocks = reducers.collect._fold, Memory()
    values = [str(number).ljust(width) for number in range(count)]
    [run] = write_run([[("a", "x"), *[("hot", value) for value in values], ("z", "y")]], fold, blocks)
    before = sum(map(len, blocks.values()))
    for _ in range(3):
        run = merged([run, *write_run([[("hot", "more")]], fold, blocks)], fold, blocks)
    assert sum(map(len, blocks.values())) < before + 5_000
    assert Values in {type(state) for ref in run for state in decode(blocks[ref.id], blocks)[1]}
    assert results(run, fold, blocks) == [("a", ["x"]), ("hot", values + ["more"] * 3), ("z", ["y"])]


SPACES = [letter for letter in map(chr, range(sys.maxunicode + 1)) if letter.isspace()]


def test_words_are_those_of_str_split():
    rng = random.Random(3)
    alphabets = ["ab ", "abcdefghijklmnopqrstuvwxyz ", [*map(chr, range(256))], [*SPACES, *"aé€😀\u200b" * 9]]
    cases = ["".join(rng.choices(rng.choice(alphabets), k=size)) for size in [*range(200), *[9_000] * 12]]
    cases += ["x" * 64, "x " * 1024, " x" * 1025 + "y" * 200, "a \udc80 a"]
    cases.append("".join(map(chr, range(0x3100))))
    for text in cases:
        assert words.WordCounts(text) == Counter(text.split())
    assert words.count_words(cases) == Counter(" ".join(cases).split())


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except ValueError:
        return "damaged"


def use_in_every_way(data):
    rows = KERNEL.read_block(data)
    outcome(rows.json_lines)
    packer, both = KERNEL.Packer(rows.kinds, 2, 100, 100), [rows, KERNEL.read_block(data)]
    while all(it.at < it.stop for it in both) and packer.merge(both) != KERNEL.Pause.UNUSUAL_ROW:
        outcome(packer.take_block)
    return rows.columns(0, len(rows))


def test_a_damaged_block_is_refused_or_read_alike_by_both_kernels():
    rng = random.Random(4)
    columns = [["a", "é" * 9, "", "b"], [1, -5, 2**40, 7], [("a", 1), (), (2,), ("b", "c")]]
    sound = [
        data
        for keys in columns
        for values in [*columns, [0.5] * 4]
        for name in ("count", "collect")
        for data in packed_blocks([*zip(keys, values, strict=True)] * 2, name)
    ]
    assert len(sound) == 24
    refused = 0
    for _ in range(8_000):
        data = bytearray(rng.choice(sound))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 1, 9])] = [
                rng.choice([0, 1, 2, 8, 255, rng.randrange(256)])
            ]
        got = outcome(use_in_every_way, bytes(data))
        assert got == outcome(packed.unpack, bytes(data))
        refused += got == "damaged"
    assert 1_000 < refused < 7_900
