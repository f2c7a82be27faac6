"""The quick parser of `mrtree run`, and the checks of option values."""

import dataclasses
import json
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.main import get_command

from mrtree.cli.app import app
from mrtree.cli.arguments import parse_run
from mrtree.cli.options import OPTIONS
from mrtree.errors import UsageError
from mrtree.options import Options

RUN = get_command(app).commands["run"]
FLAGS = st.sampled_from([flag for option in OPTIONS.values() for flag in option.flags])
WORDS = st.sampled_from(
    ["a", "b c", "", "-", "--", "4", "x=y", "-x", "--wor", "-qj2", "-0m", "-q-", "\udcff"]
)
JOINED = st.tuples(FLAGS, st.sampled_from(["=", ""]), WORDS).map("".join)


def typers_parse(arguments):
    try:
        params = RUN.make_context("run", list(arguments)).params
    except Exception:
        return None
    job, inputs = params.pop("job"), params.pop("inputs") or ()
    given = {name: value for name, value in params.items() if value or value == ""}
    return [job] * (job is not None) + list(inputs), json.loads(json.dumps(given))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(FLAGS | WORDS | JOINED, max_size=5))
def test_the_quick_parser_agrees_with_typer(arguments):
    assert parse_run(["run", *arguments]) == typers_parse(arguments)


def test_a_plain_run_imports_neither_typer_nor_the_shell_parser(mr):
    mr.write("a", "x")
    imported = mr("run", "wordcount", "a", "-q", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "mrtree.cli.running" in imported
    assert not [name for name in ("typer", "pydantic", "tree_sitter") if name in imported]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf_8_passes_through_typer(mr):
    mr.write(name := os.fsdecode(b"\xff.txt"), "x")
    mr("run", "wordcount", name, "--name", "job", "--engine", "inline")
    mr("result", "job", "-o", output := os.fsdecode(b"\xfe.json"))
    assert json.loads((mr.folder / output).read_text()) == {"x": 1}


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("columns", 'a, "b, c"', ("a", "b, c")),
        ("price", "$0.15, 0.6", (0.15, 0.6)),
        ("budget", "10", 10.0),
        ("shard_size", "2K", 2048),
        ("skip", 0, 0),
        ("header", False, False),
        ("model_option", ["t=0.5", "effort=low", "stop=[1]"], (("effort", "low"), ("stop", [1]), ("t", 0.5))),
        ("model_option", {"seed": "7"}, (("seed", "7"),)),
        ("reader", "PNG=ocr --dpi=300 {}", ((".png", "ocr --dpi=300 {}"),)),
    ],
)
def test_an_option_has_one_form_which_survives_json(name, written, value):
    options = Options.parse({name: written})
    assert getattr(options, name) == value
    assert Options.parse(json.loads(json.dumps(dataclasses.asdict(options)))) == options


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"names": "a,b,a"}, "'a' twice"),
        ({"columns": "a,,b"}, "column names"),
        ({"price": "3"}, "IN,OUT"),
        ({"budget": "nan"}, "in dollars"),
        ({"quote": "''"}, "one character"),
        ({"batch": 0}, "at least 1"),
        ({"reader": "png"}, "EXT=COMMAND"),
        ({"model_option": ["a=1", "a=2"]}, "given twice"),
        ({"stream": True, "output": "x.jsonl"}, "-o FILE"),
        ({"shard_size": "1M", "output": "x.jsonl"}, "{shard}"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, told):
    with pytest.raises(UsageError) as refusal:
        Options.parse(options)
    assert told in str(refusal.value)
