import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reading import arguments, left_out, outcome

from mrtree.errors import CallError
from mrtree.formats import json as json_records

RECORDS = [{"a": 1, "b": ["x\n]", {"c": None}]}, {"a": 2.5, "b": "é\u2028"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

SAVED = {
    "lines": LINES,
    "windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "array": json.dumps(RECORDS),
    "indented array": "\ufeff\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "joined arrays": json.dumps(RECORDS[:1]) + "\n[]\n" + json.dumps(RECORDS[1:]),
    "as jq prints": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["a.json", "A.JSONL", "a.log", "-"])
def test_json_in_any_of_its_forms_gives_the_same_records(save, form, name):
    path = save("spool", SAVED[form])
    assert arguments(path, name=name) == arguments(path, split_size=1, name=name) == RECORDS


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
@pytest.mark.parametrize("number", [2**63, 2**64, -(2**63) - 1, 10**40 + 1, math.inf, 0.1])
def test_numbers_come_back_exactly(save, form, number):
    [record] = arguments(save("a.json", form.format(json.dumps({"n": number}))))
    assert repr(record["n"]) == repr(number)


@pytest.mark.parametrize(
    "line, why",
    [
        (b'{"a": ', "not JSON: Expecting value at character 7"),
        (b"[1]", "this is an array"),
        (b"null", "this is null"),
        (b'{"a": "\xe9"}', "not UTF-8; pass --encoding"),
        (b'{"a": 1e999}', "too large for a float"),
        (b'{"a": %b}' % (b"9" * 5000), "4300 digits"),
        (b'{"a": %b}' % (b"[" * 100_000 + b"]" * 100_000), "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_line_costs_only_itself(save, line, why):
    good, bad = outcome(save("a.jsonl", b'{"a": 1}\n\n%b\n{"a": 2}' % line))
    assert good == [(1, {"a": 1}), (4, {"a": 2})]
    assert [line for line, _ in bad] == [3]
    assert why in bad[0][1]


def test_a_bad_first_line_costs_only_itself(save):
    good, bad = outcome(save("a.jsonl", '{"a": \n{"a": 2}\n'))
    assert (good, [line for line, _ in bad]) == ([(2, {"a": 2})], [1])


@pytest.mark.parametrize("element", ['{"a": tru, "b": "}"}', "7", "nope", '{"a": [1,]}'])
def test_a_bad_element_costs_only_itself(save, element):
    good, bad = outcome(save("a.json", f'[{{"a": 1}}, {element}, {{"a": 2}}]'))
    assert good == [(1, {"a": 1}), (3, {"a": 2})]
    assert [number for number, _ in bad] == [2]


@pytest.mark.parametrize(
    "content, message",
    [
        ('[{"a": 1},\n{"a": 2}', "line 2: it ends inside an array"),
        ('[{"a": 1},\n{"a": "x', "line 2: it ends inside this element"),
        ('[{"a": 1},', "it ends inside"),
        ('[{"a": 1}\n\n{"a": 2}]', "line 3: a comma is missing"),
        ('[{"a": 1}]]', "unexpected ]"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_broken_array_fails_as_a_whole(save, content, message):
    with pytest.raises(CallError, match=message):
        outcome(save("a.json", content))


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text('a"\\]},\n😀', max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("k]", max_size=2), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(values, max_size=4), st.sampled_from([None, 1]))
def test_an_array_is_the_same_in_blocks_of_any_size(elements, indent):
    text = json.dumps(elements, indent=indent)
    for size in range(1, 12):
        blocks = (text[at : at + size] for at in range(0, len(text), size))
        assert [value for value, _ in json_records.documents(blocks)] == elements


def test_an_endless_element_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(json_records, "LIMIT", 1000)
    blocks = iter(['[{"a": "', *["x" * 100] * 1000])
    with pytest.raises(CallError, match="an element is longer than"):
        list(json_records.documents(blocks))
    assert len(list(blocks)) > 980


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "events-2024"])
def test_objects_on_one_line_are_a_record_each(save, name):
    path = save(name, '{"a":1}{"a":"}{"} {"a":4}')
    assert arguments(path) == arguments(path, split_size=1) == [{"a": 1}, {"a": "}{"}, {"a": 4}]


@pytest.mark.parametrize("size", [1, 20, 1000])
def test_files_joined_without_a_last_line_end_keep_their_records_and_lines(save, size):
    path = save("a.jsonl", '{"a":"é}{"}\n{"a":2}\ufeff{"a":3}{"a":4}\n\n{"a":5} {"a":\n{"a":6}{"a":7}')
    good, bad = outcome(path, "record", size)
    lines = [(1, "é}{"), (2, 2), (2, 3), (2, 4), (4, 5), (5, 6), (5, 7)]
    assert ([(line, record["a"]) for line, record in good], [line for line, _ in bad]) == (lines, [4])
    assert left_out(path, "record", size) == {"empty line": 1}
