"""The Python form, agents, and a model as a job's reducer."""

import json
import threading
from pathlib import Path

import pytest
from support.fake_model import calling
from support.model_jobs import EACH, documents, here, inline

import mrtree
from mrtree import llm

SUMMARY = {"reduce_key": "_all", "prompt": EACH, "output": {"schema": {"summary": "str"}}}


def test_a_frame_runs_its_operations_and_a_second_collect_is_free(model, monkeypatch):
    monkeypatch.setattr(llm, "default_model", "mine")
    Path("rows.json").write_text(json.dumps(documents(4, teams=[["a", "b"], ["b"]])))
    model.reply = lambda call: {"keep": 3 not in call.marks} if "keep" in call.fields else None
    frame = (
        llm.read_json("rows.json")
        .filter(prompt="{{ input.text }}?", output={"schema": {"keep": "bool"}})
        .map(prompt="{{ input.text }}", output={"schema": {"text": "str"}})
        .unnest(unnest_key="teams")
        .reduce(**SUMMARY | {"reduce_key": "teams"})
    )
    rows = frame.collect(engine="inline")
    assert [(row["teams"], row["summary"]) for row in rows] == [("a", "m0 m2"), ("b", "m0-2")]
    assert {call.body["model"] for call in model.taken()} == {"mine"}
    assert frame.collect(engine="inline") == rows and not model.calls


def test_a_mistake_is_raised_by_the_method_that_has_it():
    with pytest.raises(ValueError, match="did you mean 'pass_through'"):
        llm.from_list([]).reduce(**SUMMARY, passthrough=True)
    with pytest.raises(ValueError, match="did you mean 'fold_prompt'"):
        llm.reducer(EACH, fold_promt="x")


def test_an_agent_calls_its_tools_in_a_worker_and_then_answers(model):
    prices = {"tea": 3}

    @llm.tool
    def price(item: str, count: int = 1) -> int:
        """What some of an item cost."""
        return prices[item] * count

    script = [calling("price", item="cake"), calling("price", item="tea", count="2"), calling("other"), None]
    model.reply = lambda call: script[len(model.calls) - 1]
    frame = llm.from_list(documents(2)).reduce(**SUMMARY, agent=llm.Agent([price]))
    assert frame.collect(workers=1)[0]["summary"] == "m0-1" and price("tea") == 3
    offered = model.calls[0].body["tools"][0]["function"]
    assert (offered["description"], offered["parameters"]["required"]) == (price.function.__doc__, ["item"])
    results = [
        message["content"] for message in model.calls[-1].body["messages"] if message["role"] == "tool"
    ]
    assert results[:2] == ["Error: KeyError: 'cake'", "6"] and "the tools are price" in results[2]


@pytest.mark.parametrize(("limits", "ran"), [({"max_turns": 3}, 2), ({"max_tool_calls": 1}, 1), ({}, 4)])
def test_an_agent_must_answer_at_its_limits(model, limits, ran):
    def look() -> str:
        return "nothing"

    model.reply = lambda call: calling("look") if call.body["tool_choice"] == "auto" else None
    frame = llm.from_list(documents(1)).reduce(**SUMMARY, agent=llm.Agent([look], **limits))
    assert frame.collect(engine="inline")[0]["summary"] == "m0"
    assert model.calls[-1].text.count("nothing") == ran


def test_a_tool_that_hangs_is_given_up():
    never = threading.Event()

    def wait() -> None:
        never.wait()

    assert llm.tool(wait).run("{}", 0.01) == "Error: no result in 0.01 s"
    never.set()


def test_a_model_reduces_what_a_job_has_counted(model):
    Path("words.txt").write_text("a b a")
    Path("job.py").write_text(
        "from mrtree import Job, llm, reducers\n"
        "counts = Job(lambda file: [(word, 1) for word in file.text.split()], reducers.sum)\n"
        "top = Job(lambda word, n: [('all', (word, n))], llm.reducer('{{ reduce_key }}: {{ inputs }}'))\n"
        "job = counts.then(top)\n"
    )
    model.reply = lambda call: f"{call.body['model']} read {call.prompt}"
    for name in "big", "small":
        done = inline("words.txt", "--model", name, job="job.py")
        assert json.loads(done.out) == {"key": "all", "value": f"{name} read all: [('a', 2), ('b', 1)]"}
    assert "('b', 1)" in here("why", "job", "all").out.splitlines()[-1]


def test_a_jobs_reducer_makes_a_tree_of_a_large_group(model):
    reducer = llm.reducer("{{ inputs | join(' ') }}", output={"schema": {"seen": "str"}}, fold_batch_size=9)
    result = mrtree.mapreduce(range(60), lambda n: [(n // 50, f"m{n}")], reducer, workers=1)
    assert result == {0: {"seen": "m0-49"}, 1: {"seen": "m50-59"}}
    assert max(call.prompt.count("m") for call in model.calls if "task" not in call.prompt) <= 9
