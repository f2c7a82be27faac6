"""A mistake in a pipeline is named with its place, before any call."""

import re
from pathlib import Path

import pytest
from support.model_jobs import documents, inline, mapper, reduce, run, write

LATER = reduce(name="later")


@pytest.mark.parametrize(
    ("changes", "told", "line"),
    [
        ({"fold_promt": "x"}, "fold_promt: unknown key; did you mean 'fold_prompt'?", "fold_promt"),
        (
            {"output": {"schema": {"a": "str"}, "linage": []}},
            "output.linage: unknown key; did you mean 'lineage'?",
            "linage",
        ),
        ({"type": "rank"}, "the operator 'rank' is not supported", "type: rank"),
        ({"tools": []}, "tools: not supported", "tools"),
        ({"prompt": None}, "prompt is missing", "name: later"),
        ({"prompt": "{{ inputs }} {{ reduce_ky }}"}, "the variable 'reduce_ky' is undefined", "reduce_ky"),
        (
            {"prompt": "{{ inputs[0].notes }}"},
            "no row has a field 'notes' here; did you mean 'note'?",
            "notes",
        ),
        ({"prompt": "{% for x in inputs %}{{ x.txet }}{% endfor %}"}, "did you mean 'text'?", "txet"),
        ({"prompt": "{% for x in inputs %}"}, "line 1 of the template", "for x"),
        ({"prompt": "{{ inputs | joyn }}"}, "No filter named 'joyn'", "joyn"),
        ({"prompt": "{{ reduce_key }}"}, "must use 'inputs'", "{{ reduce_key"),
        ({"fold_prompt": "{{ inputs }}{{ output.sumary }}"}, "did you mean 'summary'?", "sumary"),
        ({"input": {"schema": {"note": "str"}}}, "input.schema leaves out the field 'text'", "Sum up"),
        ({"reduce_key": "tem"}, "reduce_key: no row has a field 'tem'", "tem"),
        ({"reduce_key": ["_all", "text"]}, "_all must stand alone", "reduce_key"),
        ({"output": {"schema": {"a": "list"}}}, "output.schema.a: 'list' has", "a: list"),
        ({"fold_batch_size": "ten"}, "should be a valid integer, not 'ten'", "ten"),
        ({"limit": 0}, "should be greater than 0", "limit"),
        ({"validate": ["len(outputs) >"]}, "validate[0]: not a Python expression", "len("),
        ({"validate": ["len(outputs)"]}, "the name 'outputs' is undefined", "len("),
        ({"validate": ["output['sumary']"]}, "no row has a field 'sumary'", "sumary"),
        (
            {"value_sampling": {"enabled": True, "method": "random"}},
            "sample_size is missing",
            "value_sampling",
        ),
        ({"retriever": "kb"}, "no retriever is called 'kb'", "kb"),
        ({"save_retriever_output": True}, "needs a retriever", "save_retriever_output"),
        ({"litellm_completion_kwargs": {"stream": True}}, "mrtree sets this itself", "stream"),
        ({"agent": {"tools": []}}, "should be an instance of Agent", "agent"),
    ],
)
def test_in_an_operation(model, changes, told, line):
    done = run(documents(2), mapper(), LATER | changes)
    assert done.code == 2 and told in done.err and not model.calls
    number = re.search(r"p\.yaml:(\d+): operation 'later'", done.err)[1]
    assert line in Path("p.yaml").read_text().splitlines()[int(number) - 1]


def test_a_field_that_a_reduce_left_behind(model):
    assert "no row has a field 'text'" in run(documents(2), reduce(), mapper()).err and not model.calls


def test_a_field_that_only_a_late_row_has_is_no_mistake():
    assert len(run([{"text": "a"}, {"text": "b", "team": "x"}], reduce(reduce_key="team")).rows) == 2


@pytest.mark.parametrize(
    ("top", "code", "told"),
    [
        ({"default_modle": "x"}, 2, "did you mean 'default_model'?"),
        (
            {"datasets": {"rows": {"type": "file", "path": "gone.json"}}},
            1,
            "dataset 'rows', path: there is no gone.json",
        ),
        ({"steps": [{"name": "s", "input": "row", "operations": []}]}, 2, "did you mean 'rows'?"),
        ({"steps": [{"name": "s", "input": "rows", "operations": ["red"]}]}, 2, "did you mean 'read'?"),
        ({"rate_limits": {"llm_call": [{"count": 1, "unit": "eon"}]}}, 2, "rate_limits.llm_call[0].unit"),
        ({"default_lm_api_base": "127.0.0.1:1"}, 2, "must be like http://"),
    ],
)
def test_in_the_rest_of_a_pipeline(model, top, code, told):
    done = run(documents(1), mapper(), **top)
    assert done.code == code and told in done.err and not model.calls


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "the file is empty"),
        ("- a", "should be a mapping"),
        ("a:\n\tb: 1", "p.yaml:2: not YAML"),
        ("a: 1\nb: 2\na: 3", "p.yaml:3: a is given twice"),
        ("a: !!python/name:os.getcwd", "not YAML"),
    ],
)
def test_in_the_yaml(text, told):
    Path("p.yaml").write_text(text)
    done = inline()
    assert done.code == 2 and told in done.err


def test_a_pipeline_saved_on_windows_runs():
    write(documents(1), mapper())
    Path("p.yaml").write_text("\ufeff" + Path("p.yaml").read_text(), newline="\r\n")
    assert inline().row["note"] == "m0"


def test_keys_for_the_optimiser_get_one_notice():
    done = run(documents(1), mapper(optimize=True), optimizer_config={"any": 1})
    assert done.code == 0 and "no use for DocETL's optimizer_config, optimize" in done.err


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setattr("mrtree.llm.extras.find_spec", lambda name: name != "scipy")
    sampling = {"enabled": True, "method": "cluster", "sample_size": 2}
    assert "pip install 'mrtree[cluster]'" in run(documents(1), reduce(value_sampling=sampling)).err
    monkeypatch.setattr("mrtree.llm.extras.find_spec", lambda name: None)
    assert "pip install 'mrtree[llm]'" in inline().err
    assert "pip install 'mrtree[llm]'" in inline(".", job="summarize").err
