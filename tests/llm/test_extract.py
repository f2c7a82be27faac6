"""`extract`, and what a model job costs."""

import csv
import json
import re
import time
from datetime import date
from pathlib import Path

import pyarrow.parquet
import pytest
from support.cli import wait_for
from support.fake_model import Choice, Error
from support.model_jobs import folder, here, inline, local, many

import mrtree
from mrtree import llm

FIELDS = "party, amount float?, signed date, terms list, n int, paid bool"


def extract(fields, *options):
    return inline("d", "--set", f"fields={fields}", *options, job="extract")


def records(done):
    assert done.code == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]


def test_each_document_gives_one_typed_record_in_any_format_for_one_call(model):
    many(3)
    model.reply = lambda call: {"amount": None} if 1 in call.marks else None
    first = {"party": "m0", "amount": 1.0, "signed": "2025-03-10", "terms": ["m0"], "n": 1, "paid": True}
    found = records(extract(FIELDS))
    assert found[0] == {"path": "d/000.txt", **first} and found[1]["amount"] is None and len(found) == 3
    assert len(model.taken()) == 3
    assert extract(FIELDS, "-o", "out.csv").code == extract(FIELDS, "-o", "out.parquet").code == 0
    with open("out.csv") as table:
        assert next(csv.reader(table)) == ["path", *first]
    assert pyarrow.parquet.read_table("out.parquet").to_pylist()[0]["signed"] == date(2025, 3, 10)
    Path("d/000.txt").rename("d/moved.txt")
    assert records(extract(FIELDS))[2] == {"path": "d/moved.txt", **first} and not model.calls


def test_a_missing_field_fails_its_document_and_making_it_optional_costs_no_call(model):
    many(3)
    model.reply = lambda call: {"party": " "} if 1 in call.marks else None
    done = local("d", "--set", "fields=party, n int", job="extract")
    assert done.code == 3 and "d/001.txt" in done.err and "found no party" in done.err and not done.out
    assert all("null" in kind["type"] for kind in model.taken()[0].schema["properties"].values())
    assert [it["party"] for it in records(extract("party?, n int"))] == ["m0", None, "m2"] and not model.calls


@pytest.mark.parametrize("wrong", [{"signed": "10 March"}, {"signed": "2025-02-30"}, {"n": "3"}, {"n": 1.5}])
def test_a_value_of_the_wrong_type_is_asked_for_again_and_never_converted(model, wrong):
    many(1)
    model.reply = lambda call: wrong
    done = extract("signed date, n int?")
    assert done.code != 0 and f"{next(iter(wrong))} must be" in done.err and len(model.calls) == 3


def test_a_long_document_is_read_in_parts_and_merged(model):
    filler = "The usual terms apply to this.\n\n" * 150
    folder(long_txt=f"party=Ann term=a amount=5\n\n{filler}term=b term=a\n\n{filler}amount=9 in the end")

    def reply(call):
        if not call.document:
            assert "amount=9 in the end" in call.prompt
            return {"amount": 9}
        stated = {name: re.findall(rf"{name}=(\w+)", call.document) for name in ("party", "amount", "term")}
        amount = int(stated["amount"][0]) if stated["amount"] else None
        return {"party": "".join(stated["party"]), "amount": amount, "terms": stated["term"], "n": None}

    model.reply, model.window = reply, 1000
    [record] = records(extract("party, amount int, terms list, n int?"))
    assert record == {"path": "d/long.txt", "party": "Ann", "amount": 9, "terms": ["a", "b"], "n": None}
    assert "part 2" in here("why", "job", "d/long.txt").out


def test_conflicting_values_that_do_not_fit_in_one_prompt_are_chosen_in_rounds(model):
    filler = "The usual terms apply to this.\n\n" * 70
    folder(long_txt="".join(f"amount={number} {filler}" for number in [*range(10, 25), 99, *range(25, 40)]))

    def reply(call):
        numbers = re.findall(r"amount=(\d+)", call.document) if call.document else None
        numbers = re.findall(r"^- (\d+)", call.prompt, re.MULTILINE) if numbers is None else numbers
        return dict.fromkeys(call.schema["properties"], max(map(int, numbers), default=None))

    model.reply, model.window = reply, 1000
    assert records(extract("amount int, total int")) == [{"path": "d/long.txt", "amount": 99, "total": 99}]


@pytest.mark.parametrize("wrong", ['{"size": NaN}', '{"size": 1e999}', '{"day": "soon"}'])
def test_a_value_that_a_schema_lets_through_but_no_column_can_hold_is_asked_for_again(model, wrong):
    many(1)
    kinds = {"size": {"type": "number"}, "day": {"type": "string", "format": "date"}}
    script = [wrong, '{"size": 2}']
    model.reply = lambda call: Choice({"content": script.pop(0)})
    given = {"$schema": "http://json-schema.org/draft-04/schema#", "properties": kinds}
    assert llm.extract("d", schema=given, engine="inline") == [{"path": "d/000.txt", "size": 2, "day": None}]


def test_a_quote_must_occur_in_the_document(model):
    folder(a_txt="Paid by\n  Ann today")
    script = ["Paid by Bob", "by Ann"]
    model.reply = lambda call: {"party": "Ann", "party_quote": script.pop(0), "n": None, "n_quote": "x"}
    [record] = records(extract("party, n int?", "--set", "quotes=true"))
    assert record == {
        "path": "d/a.txt",
        "party": "Ann",
        "party_quote": "by\n  Ann",
        "n": None,
        "n_quote": None,
    }
    model.reply = lambda call: {"party_quote": "never said"}
    assert "party_quote must be words that occur" in extract("party", "--set", "quotes=true").err


SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["lease", "sale"], "description": "What sort of contract"},
        "buyer": {"$ref": "#/$defs/person"},
        "rooms": {"type": "integer", "minimum": 1},
    },
    "required": ["kind"],
    "$defs": {"person": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}},
}


def test_a_json_schema_is_sent_with_its_descriptions_and_enforced(model):
    many(1)
    Path("s.json").write_text(json.dumps(SCHEMA))
    script = [{"buyer": {}}, {"buyer": None, "rooms": 0}, {"buyer": {"name": "Ann"}, "rooms": None}]
    model.reply = lambda call: script.pop(0)
    [record] = records(inline("d", "--set", "schema=s.json", job="extract"))
    assert record == {"path": "d/000.txt", "kind": "lease", "buyer": {"name": "Ann"}, "rooms": None}
    assert "What sort of contract" in json.dumps(model.calls[0].schema) and "minimum" in model.calls[2].text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either"),
        ({"fields": "a", "schema": SCHEMA}, "either"),
        ({"fields": "a money"}, "the types are"),
        ({"fields": "a, a int"}, "twice"),
        ({"fields": " , "}, "no field"),
        ({"fields": "path"}, "writes that column"),
        ({"fields": "a, a_quote", "quotes": True}, "writes that column"),
        ({"schema": {"type": "string"}}, "properties"),
        ({"schema": {"properties": {"a": {"type": "text"}}}}, "not a JSON Schema"),
        ({"schema": {"properties": {"a": {"$ref": "http://127.0.0.1:9/a.json"}}}}, "its own"),
        ({"schema": {"properties": {"a": {"$ref": "#/$defs/gone"}}}}, "its own"),
        ({"fields": "a", "budget": 1}, "needs --price"),
        ({"fields": "a", "model_option": {"api_key": "x"}}, "cannot set api_key"),
        ({"fields": "a", "model_option": {"extra_body": {"stream": True}}}, "extra_body must be"),
        ({"fields": "a", "model_option": {"extra_body": 3}}, "extra_body must be"),
        ({"fields": ["a", "b"]}, "must be one text"),
    ],
)
def test_a_mistake_is_refused_before_any_call(model, arguments, message):
    many(1)
    with pytest.raises(mrtree.MrtreeError, match=message):
        llm.extract("d", engine="inline", **arguments)
    assert not model.calls


def test_the_function_returns_records_and_a_second_call_is_free(model):
    many(2)
    found = llm.extract("d", "party, signed date", workers=1, output="out.jsonl")
    assert found[1] == {"path": "d/001.txt", "party": "m1", "signed": date(2025, 3, 10)}
    assert len(Path("out.jsonl").read_text().splitlines()) == len(model.taken()) == 2
    assert llm.extract([Path("d")], "party, signed date", engine="inline") == found and not model.calls


def test_model_options_are_sent_and_are_part_of_the_key(model):
    many(1)
    for temperature, calls in (0, 1), (0.5, 1), (0, 0):
        extract("party", "--model-option", f"temperature={temperature}", "--model-option", "effort=low")
        assert [(it.body["temperature"], it.body["effort"]) for it in model.taken()] == [
            (temperature, "low")
        ] * calls


def test_a_budget_stops_the_job_and_the_dry_run_prices_what_is_left(model):
    many(40)
    model.delay, price = 0.01, ("--price", "1000,2000")
    model.reply = lambda call: Choice({"content": '{"party": "Ann"}'})

    def planned():
        out = extract("party", "--dry-run", *price).out
        calls, sent, received, cost = re.search(r"in all +(\S+) +(\S+) +(\S+) +\$(\S+)", out).groups()
        tokens = [int(it.replace(",", "")) for it in (sent, received)]
        assert float(cost) == pytest.approx(tokens[0] / 1000 + tokens[1] / 500, abs=0.006)
        return int(calls)

    assert planned() == 40
    done = local("d", "--set", "fields=party", *price, "--budget", 1.5, job="extract")
    assert done.code == 1 and "--budget $1.50 is reached" in done.err
    spent = sum(len(call.text) // 4 / 1000 + 9 / 500 for call in model.paid)  # the reply has 9 tokens
    assert 1.2 < spent <= 1.5
    assert json.loads(here("status", "job", "--json").out)["counters"]["dollars"] == pytest.approx(
        spent, rel=0.05
    )
    assert planned() == 40 - len(model.paid)
    done = here("resume", "job", "--budget", 100)
    assert len(records(done)) == len(model.calls) == 40 and "$" in done.err and planned() == 0


def test_answers_in_flight_are_kept_when_another_request_stops_the_job(model):
    def reply(call):
        if 0 in call.marks:
            wait_for(lambda: model.in_flight == 8)
            return Error(402)
        time.sleep(1)
        return None

    many(8)
    model.reply, run = reply, ("run", "extract", "d", "--set=fields=party", "--name=job", "-j2")
    assert here(*run).code == 1
    model.reply, model.calls = lambda call: None, []
    assert here(*run).code == 0 and [call.marks for call in model.calls] == [{0}]


def test_a_budget_allows_for_long_replies(model):
    many(12)
    model.reply = lambda call: {"party": "word " * 3000}
    done = extract("party", "--price=0,10", "--budget=0.1")
    assert done.code == 1 and "--budget" in done.err and len(model.paid) <= 3


@pytest.mark.parametrize("option", ["--batch=3", "--model-option=max_tokens=abc"])
def test_an_option_that_cannot_work_is_refused(option):
    many(1)
    done = extract("party", option)
    assert done.code == 2 and option.split("=")[0] in done.err
