"""The parts of model jobs that need no engine."""

import random
from email.utils import formatdate
from itertools import chain
from statistics import median
from time import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mrtree.errors import CallError, MrtreeError
from mrtree.llm import citations, schema, tokens
from mrtree.llm.client import routes
from mrtree.llm.client.errors import TooLong, Transient, Unusable, error_for
from mrtree.llm.templates import ConfigLocation, FieldPath, Template
from mrtree.llm.tokens import BatchEntry, cut_batches

ROUTE = routes.Route("openai", "m", "http://me:hunter22@127.0.0.1:9/v1", "sk-secret-key")
quick = settings(max_examples=60, derandomize=True, deadline=None)


@quick
@given(st.text("ab .\n1é中", max_size=400), st.integers(2, 40))
def test_split_loses_nothing_and_keeps_to_its_size(text, most):
    parts = list(tokens.split(text, most))
    assert "".join(parts) == text
    assert all(0 < tokens.count(part) <= most for part in parts)


def test_split_ends_parts_between_words():
    assert {part[-1] for part in tokens.split("several words " * 200, 30)} == {" "}


def test_digits_and_other_scripts_count_for_more_than_english():
    english, digits, chinese = "the ferry left late " * 30, "1,204,77.5," * 55, "渡轮晚点了" * 40
    assert tokens.count(english) in range(120, 150)
    assert min(tokens.count(digits), tokens.count(chinese)) >= 200


@quick
@given(st.lists(st.integers(1, 30)), st.sampled_from([None, 2, 5]), st.sampled_from([1, 2]))
def test_batches_hold_every_entry_once_within_their_limits(sizes, most, least):
    entries = [BatchEntry(at, size, b"%d" % at) for at, size in enumerate(sizes)]
    batches = list(cut_batches(entries, 40, most, least, salt=1))
    assert list(chain.from_iterable(batches)) == entries
    assert all(len(batch) >= least for batch in batches[:-1])
    assert all(len(batch) <= least or sum(entry.tokens for entry in batch) <= 40 for batch in batches)
    assert all(len(batch) <= (most or 40) for batch in batches)


def test_a_new_entry_changes_few_batches():
    def batches(numbers):
        return {
            tuple(batch)
            for batch in cut_batches((BatchEntry(n, 10, b"%d" % n) for n in numbers), 200, salt=1)
        }

    numbers = list(range(2000))
    places = random.Random(1).sample(numbers, 21)
    assert median(len(batches([*numbers[:at], -1, *numbers[at:]]) - batches(numbers)) for at in places) <= 2


def test_types_nest_and_keep_their_case():
    parsed = schema.parse("List[{fullName: str, kind: enum[Big, small], at: {x: float, tags: list[int]}}]")
    value = [{"fullName": "A", "kind": "Big", "at": {"x": 1, "tags": [2.0]}, "extra": 1}]
    assert schema.conform(value, parsed) == [{"fullName": "A", "kind": "Big", "at": {"x": 1, "tags": [2]}}]


@pytest.mark.parametrize(
    "written", ["list", "list[", "list[str", "strr", "{}", "{a str}", "enum[]", "int x", 3]
)
def test_a_bad_type_is_refused(written):
    with pytest.raises(ValueError, match=r"the types are|empty choice"):
        schema.parse(written)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int", True),
        ("int", 1.5),
        ("int", "1"),
        ("float", float("nan")),
        ("str", None),
        ("bool", "true"),
        ("enum[A]", "a"),
        ("list[str]", [1]),
        ("{a: str}", {}),
    ],
)
def test_a_value_of_another_type_is_a_mismatch(kind, value):
    with pytest.raises(schema.Mismatch):
        schema.conform(value, schema.parse(kind))


def test_templates_are_sandboxed_and_fields_win_over_methods():
    with pytest.raises(CallError, match="unsafe"):
        Template("{{ input.__class__.__mro__ }}", ConfigLocation(), ["input"]).render(input={})
    assert (
        Template("{{ input.items }}", ConfigLocation(), ["input"]).render(input={"items": "{{ 1 }}"})
        == "{{ 1 }}"
    )


def test_a_template_needs_only_the_fields_that_it_does_not_test_for():
    source = """{{ inputs[0].a }} {% for row in inputs %}{{ row["b"].deep }} {{ row.c | default("") }}
        {% if row.d is defined %}{{ row.d }}{% endif %} {% if "e" in row %}{{ row.e }}{% endif %}
        {{ row.get("f") }} {% endfor %} {% for row in inputs[0].a %}{{ row.g }}{% endfor %}"""
    assert Template(source, ConfigLocation(), ["inputs"]).fields() == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "value"), [("a.b", 1), ("c[1]", 3), ("x y", 4), ("p.q", 5), ("a.z.z", None)]
)
def test_a_key_is_a_field_or_a_path(text, value):
    assert FieldPath(text, ConfigLocation()).get({"a": {"b": 1}, "c": [2, 3], "x y": 4, "p.q": 5}) == value


@pytest.mark.parametrize(
    ("status", "said", "limit", "sent"),
    [
        (
            400,
            "maximum context length is 8192 tokens. However, your messages resulted in 9001 tokens",
            8192,
            9001,
        ),
        (400, "maximum context length is 4096 tokens. However, you requested 5000 tokens (4900", 4096, 5000),
        (400, "request (6031 tokens) exceeds the available context size (4096 tokens), try", 4096, 6031),
        (400, "prompt is too long: 210,000 tokens > 200,000 maximum", 200_000, 210_000),
        (429, "Request too large for gpt-4o on tokens per min: Limit 30000, Requested 45000.", 30000, 45000),
        (413, "<html>", None, None),
    ],
)
def test_too_long_errors_are_understood(status, said, limit, sent):
    error = error_for(ROUTE, status, {"message": said}, {})
    assert (type(error), error.limit, error.sent) == (TooLong, limit, sent)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (429, {"code": "insufficient_quota"}, Unusable),
        (429, {"message": "Rate limit reached: Limit 500, Used 500, Requested 1"}, Transient),
        (401, "sk-secret-key or hunter22, as in sk-se****-key", Unusable),
        (404, None, Unusable),
        (503, None, Transient),
        (400, {"message": "bad temperature"}, CallError),
    ],
)
def test_other_errors_are_sorted_and_show_no_secret(status, body, kind):
    error = error_for(ROUTE, status, body, {})
    assert type(error) is kind
    assert "sk-" not in str(error) and "hunter22" not in str(error)


def test_retry_after_is_read_in_each_form():
    def wait(**headers):
        return error_for(ROUTE, 429, None, {name.replace("_", "-"): it for name, it in headers.items()}).wait

    assert (wait(retry_after="2"), wait(retry_after="2", retry_after_ms="250")) == (2, 0.25)
    assert 500 < wait(retry_after=formatdate(time() + 1000, usegmt=True)) <= 1000
    assert wait(retry_after="soon") is None


@pytest.mark.parametrize(
    ("name", "base", "expected"),
    [
        ("gpt-4o", None, ("openai", "gpt-4o", "https://api.openai.com/v1")),
        ("openai/org/m", "http://127.0.0.1/v1/", ("openai", "org/m", "http://127.0.0.1/v1")),
        ("org/m", "http://127.0.0.1/v1", ("openai", "org/m", "http://127.0.0.1/v1")),
        ("hosted_vllm/m", "http://127.0.0.1/v1", ("openai", "m", "http://127.0.0.1/v1")),
        ("ollama/m", None, ("ollama", "m", "http://127.0.0.1:11434/v1")),
        ("anthropic/m", None, ("litellm", "anthropic/m", None)),
        ("claude-3", None, ("litellm", "claude-3", None)),
        ("/m.gguf", None, ("gguf", "/m.gguf", None)),
    ],
)
def test_a_name_finds_its_route(monkeypatch, name, base, expected):
    monkeypatch.delenv("OPENAI_BASE_URL")
    route = routes.find(name, {}, None, base).route
    assert (route.kind, route.model, route.base) == expected


def test_openai_needs_a_key_and_no_other_provider_gets_it(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(MrtreeError, match="OPENAI_API_KEY"):
        routes.find("gpt-4o", {}, None, None).route.check()
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")
    keys = [
        routes.find(name, {}, None, None).route.key for name in ("gpt-4o", "ollama/m", "azure/m", "groq/m")
    ]
    assert keys == ["sk-secret-key", None, None, None]


def test_citations_are_completed_split_or_struck_out():
    sources = citations.CitableSources(["d/a.txt", "d/x, y.md", "d/same.md", "e/same.md"])
    text = "[a.txt; d/x] [d/x, y.md] [same.md] [ghost.pdf](ghost.pdf) [sic] [x] [a site](http://127.0.0.1)"
    assert sources.rewritten(text) == (
        "[d/a.txt] (d/x) [d/x, y.md] [unknown source] [unknown source] [sic] [x] [a site](http://127.0.0.1)"
    )
