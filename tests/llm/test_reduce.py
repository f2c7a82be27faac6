"""Reduce: its plans, and a test for each option."""

import random
from pathlib import Path
from statistics import median

import pytest
from support.fake_model import Choice, Error, marks
from support.model_jobs import EACH, documents, here, inline, local, mapper, reduce, run, write

SMALL = ("--context-tokens", 1500)
FOLD = "So far: {{ output.summary }}\n" + EACH
MERGE = "Merge {% for each in outputs %}{{ each.summary }} {% endfor %}"
PLANS = {
    "one call": {},
    "tree": {"merge_prompt": MERGE, "fold_batch_size": 3, "merge_batch_size": 2},
    "derived tree": {"fold_batch_size": 3},
    "fold": {"fold_prompt": FOLD, "fold_batch_size": 3},
    "derived fold": {"associative": False, "fold_batch_size": 3},
}
every_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)


def read(calls):
    """The documents whose text was sent, as often as it was."""
    lines = (line for call in calls for line in call.prompt.splitlines() if "some words" in line)
    return sorted(mark for line in lines for mark in marks(line))


def test_a_group_that_fits_takes_one_call(model):
    row = run(documents(5), reduce()).row
    assert row == {"summary": "m0-4", "_counts_prereduce_sum": 5, "_depth_sum": 1}
    [call] = model.calls
    assert call.prompt == "Sum up:\n" + "".join(f"{each['text']}\n" for each in documents(5))


@pytest.mark.parametrize("associative", [True, False])
@pytest.mark.parametrize("window", ["given", "stated", "learned", "not told", "stated, but tokens are short"])
def test_a_group_larger_than_the_window_loses_nothing(model, window, associative):
    model.window, model.tells_window = 2000, "stated" in window
    model.bytes_per_token = 2 if "short" in window else 4
    if window == "not told":
        model.window = None
        model.reply = lambda call: Error(400, "Input is too long") if len(call.text) > 8000 else None
    options = ("--context-tokens", 2000) if window == "given" else ()
    row = run(documents(400), reduce(associative=associative), options=options).row
    assert row["summary"] == "m0-399"
    assert read(model.paid) == list(range(400))
    assert row["_depth_sum"] == (2 if associative else len(model.paid)) or "short" in window
    refused = len(model.calls) - len(model.paid)
    assert refused <= {"given": 0, "stated": 0, "learned": 2, "not told": 12}.get(window, 20)


def test_a_new_document_repeats_few_calls(model):
    rows, chance, repeated = documents(400), random.Random(4), []
    run(rows, reduce(), options=SMALL)
    assert len(model.taken()) > 20
    for number, at in enumerate([0, *chance.sample(range(400), 8)], 400):
        rows.insert(at, documents(number + 1)[-1])
        assert run(rows, reduce(), options=SMALL).row["summary"] == f"m0-{number}"
        repeated.append(len(model.taken()))
    assert 2 <= median(repeated) <= 6


def test_one_group_fills_the_call_window_and_no_more(model):
    model.delay = 0.3
    run(documents(24), reduce(fold_batch_size=2), options=("--concurrency", 6, *SMALL))
    assert model.most_in_flight == 6


def test_a_failed_batch_names_its_key_and_resume_does_only_what_is_missing(model):
    model.reply = lambda call: Error(400, "no thanks") if 12 in call.marks else None
    write(documents(24, team=["red", "blue"]), reduce(reduce_key="team", **PLANS["fold"]))
    done = local()
    assert done.code == 3 and "'red'" in done.err and "no thanks" in done.err
    assert not Path("out.json").exists()
    assert read(model.taken()) == [*range(12), *range(13, 24, 2)]
    model.reply = lambda call: None
    assert [marks(row["summary"]) for row in here("resume", "job").rows] == [
        set(range(1, 24, 2)),
        set(range(0, 24, 2)),
    ]
    assert read(model.calls) == list(range(12, 24, 2)) and len(model.calls) == 2


def test_the_other_batches_of_a_tree_finish_when_one_fails(model):
    model.reply = lambda call: Error(400) if 0 in call.marks else None
    assert run(documents(12), reduce(fold_batch_size=1)).code != 0
    assert read(model.taken()) == list(range(1, 12))


def test_tolerance_never_turns_the_only_group_into_an_empty_answer(model):
    model.reply = lambda call: Error(400)
    write(documents(3), reduce())
    assert local("--tolerate", 5).code == 3


def test_a_row_that_cannot_fit_is_named(model):
    model.window = 500
    done = run([*documents(2), {"text": "word " * 900}], reduce())
    assert done.code != 0 and "rows.json:3 alone is too long" in done.err


def test_reduce_key_takes_lists_paths_and_missing_values(model):
    rows = documents(4, who=[{"name": "b"}, {"name": "a"}], tags=[[2, 1], [1, 2]])
    rows[3].pop("tags")
    result = run(rows, reduce(reduce_key=["who.name", "tags"], prompt="{{ reduce_key.tags }} " + EACH)).rows
    assert [(row["who.name"], row["tags"], row["summary"]) for row in result] == [
        ("a", None, "m3"),
        ("a", [1, 2], "m1"),
        ("b", [1, 2], "m0 m2"),
    ]
    assert sorted(call.prompt[:4] for call in model.calls) == ["None", "[1, ", "[1, "]


def test_key_fields_win_over_the_models(model):
    output = {"schema": {"team": "str", "n": "int", "kinds": "list[enum[A, b]]"}}
    row = run(documents(2, team=["x"]), reduce(reduce_key="team", output=output)).row
    assert (row["team"], row["n"], row["kinds"]) == ("x", 2, ["A"])


def test_no_rows_give_no_group(model):
    assert run([], reduce()).rows == [] and not model.calls


def test_a_prompt_without_jinja_is_followed_by_the_inputs(model):
    run([{"text": "m1"}], reduce(prompt="Sum up."))
    assert model.calls[0].prompt == "Sum up.\n\ninputs: [{'text': 'm1'}]"


def test_sample_takes_the_first_rows_before_grouping():
    assert run(documents(9), reduce(sample=4)).row["summary"] == "m0-3"


def test_limit_keeps_the_smallest_groups_and_then_the_earliest():
    rows = run(documents(6, team="zzyxxw"), reduce(reduce_key="team", limit=3)).rows
    assert [row["team"] for row in rows] == ["w", "y", "z"]


def test_model_and_its_settings_reach_the_server(model):
    settings = {"temperature": 0.25, "extra_body": {"top_k": 3}, "extra_headers": {"X-Team": "blue"}}
    run(documents(1), reduce(model="openai/big", litellm_completion_kwargs=settings), default_model="small")
    [call] = model.calls
    assert [call.body[name] for name in ("model", "temperature", "top_k")] == ["big", 0.25, 3]
    assert call.headers["x-team"] == "blue"


def test_input_narrows_the_prompt_but_not_pass_through_or_lineage(model):
    output = {"schema": {"summary": "str"}, "lineage": ["id"]}
    settings = {"input": {"schema": {"text": "str"}}, "pass_through": True, "output": output}
    row = run(documents(2, 0, id=["i", "j"]), reduce(prompt="{{ inputs }}", **settings)).row
    assert model.calls[0].prompt == "[{'text': 'm0 '}, {'text': 'm1 '}]"
    assert (row["id"], row["sum_lineage"]) == ("i", [{"id": "i"}, {"id": "j"}])


def test_a_fold_goes_in_order_and_carries_its_scratchpad(model):
    model.reply = lambda call: {"updated_scratchpad": f"notes {len(model.calls)}"}
    row = run(documents(8), reduce(**PLANS["fold"])).row
    assert row == {"summary": "m0-7", "_counts_prereduce_sum": 8, "_depth_sum": 3}
    assert [call.prompt.split("\n")[0] for call in model.calls] == ["Sum up:", "So far: m0-2", "So far: m0-5"]
    assert [call.system.split("\n")[-1] for call in model.calls] == ["(none yet)", "notes 1", "notes 2"]


def test_associative_false_folds_even_with_a_merge_prompt(model):
    done = run(documents(8), reduce(**PLANS["fold"], merge_prompt=MERGE, associative=False))
    assert done.row["summary"] == "m0-7" and "merge_prompt: not used" in done.err
    assert not any("Merge" in call.prompt for call in model.calls)


def test_merge_prompt_joins_at_most_merge_batch_size_results(model):
    row = run(documents(8), reduce(merge_prompt=MERGE, fold_batch_size=1, merge_batch_size=2)).row
    assert (row["summary"], row["_depth_sum"]) == ("m0-7", 4)
    assert model.calls[-1].prompt == "Merge m0-3 m4-7 " and len(model.calls) == 15


def test_the_derived_merge_has_the_task_and_the_key_but_no_template(model):
    prompt = "List the faults of {{ inputs[0].team }}.\n" + EACH
    run(documents(4, team=["red"]), reduce(reduce_key="team", prompt=prompt, fold_batch_size=2))
    last = model.calls[-1].prompt
    assert "List the faults" in last and '"team": "red"' in last and "from 2 inputs" in last
    assert "{{" not in last and "some words" not in last


TOPICS = ["storm wind gale", "ticket fare refund", "engine fuel smoke"]
VARIED = [{"text": f"m{at}", "about": f"{TOPICS[at // 6]} " * 4 + "abcdef"[at % 6] * 3} for at in range(18)]


def sampled(rows=VARIED, **settings):
    sampling = {"enabled": True, "sample_size": 3, "embedding_keys": ["about"], **settings}
    row = run(rows, reduce(value_sampling=sampling), options=["--fresh"]).row
    assert row["_counts_prereduce_sum"] == len(rows)
    return sorted(marks(row["summary"]))


def test_value_sampling_first_n_and_off():
    assert sampled(method="first_n") == [0, 1, 2]
    assert sampled(method="first_n", enabled=False) == list(range(18))


def test_value_sampling_random_is_seeded_and_stable():
    chosen = sampled(method="random")
    assert len(chosen) == 3 and chosen != [0, 1, 2]
    assert len(set(chosen) & set(sampled([{"text": "m99", "about": ""}, *VARIED], method="random"))) >= 2


def test_value_sampling_cluster_takes_one_of_each_kind(model):
    assert [at // 6 for at in sampled(method="cluster", embedding_model="near")] == [0, 1, 2]
    [call] = model.embeddings
    assert (call.body["model"], call.body["input"]) == ("near", [row["about"] for row in VARIED])


@pytest.mark.parametrize("method", ["sem_sim", "semantic_similarity"])
def test_value_sampling_by_similarity(method):
    assert [at // 6 for at in sampled(method=method, query_text="a fare refund")] == [1, 1, 1]


@every_plan
def test_intermediates_and_observability_have_every_call(model, plan):
    row = run(documents(8), reduce(persist_intermediates=True, enable_observability=True, **plan)).row
    steps = row["_sum_intermediates"]
    assert [step["iter"] for step in steps] == list(range(len(model.calls)))
    assert steps[-1]["intermediate"] == {"summary": "m0-7"}
    assert sorted(row["_observability_sum"]["prompts"]) == sorted(call.prompt for call in model.calls)


@every_plan
def test_retrieved_context_reaches_every_call(model, plan):
    facts = [{"fact": "red means port"}, {"fact": "green means starboard"}]
    phrases = {"index_phrase": "{{ input.fact }}", "query_phrase": "{{ reduce_key.team }}"}
    row = run(
        documents(8, team=["red"]),
        reduce(reduce_key="team", retriever="kb", save_retriever_output=True, **plan),
        datasets={"facts": {"type": "memory", "path": facts}},
        retrievers={"kb": {"type": "lancedb", "dataset": "facts", "index_types": ["fts"], "fts": phrases}},
    ).row
    assert row["_sum_retrieved_context"] == "- [1] red means port"
    assert all(call.prompt.count("red means port") == 1 for call in model.calls)


@pytest.mark.parametrize("verbose", [True, False])
def test_verbose_prints_each_answer(verbose):
    done = run(documents(2), reduce(verbose=verbose))
    assert ('sum, level 1: {"summary": "m0-1"}' in done.out + done.err) is verbose


@pytest.mark.parametrize("more", [0, 1])
def test_timeout_ends_a_request_and_allows_so_many_more(model, more):
    model.delay = 5
    done = run(documents(1), reduce(timeout=0.5, max_retries_per_timeout=more))
    assert "did not answer in 0.5 s" in done.err and len(model.calls) == 1 + more


def test_bypass_cache_pays_again_in_a_new_run_but_not_in_a_resume(model):
    write(documents(6), reduce(bypass_cache=True, **PLANS["fold"]))
    inline()
    assert len(model.taken()) == 2
    model.reply = lambda call: Error(401) if 5 in call.marks else None
    assert inline().code == 1 and len(model.taken()) == 1
    model.reply = lambda call: None
    assert here("resume", "job").row["summary"] == "m0-5" and len(model.taken()) == 1


def test_validate_asks_again_with_the_reason(model):
    model.reply = lambda call: {"summary": "long enough" if len(model.calls) == 3 else "short"}
    rule = "len(output['summary']) > 5 and output['team'] == 'x'"
    assert (
        run(documents(1, team="x"), reduce(reduce_key="team", validate=[rule])).row["summary"]
        == "long enough"
    )
    assert rule in model.calls[1].body["messages"][-1]["content"]


def test_an_answer_that_never_validates_fails_and_is_not_stored(model):
    write(documents(1), reduce(validate=["output['summary'] == 'right'"], num_retries_on_validate_failure=1))
    assert "fails the rule" in inline().err and len(model.taken()) == 2
    model.reply = lambda call: {"summary": "right"}
    assert inline().row["summary"] == "right" and len(model.taken()) == 1


def test_a_stored_answer_must_pass_a_new_rule(model):
    run(documents(1), reduce())
    model.reply = lambda call: {"summary": "right"}
    assert run(documents(1), reduce(validate=["output['summary'] == 'right'"])).row["summary"] == "right"


@pytest.mark.parametrize(
    ("condition", "answer", "calls"), [("True", "better 2", 5), ("'m0' in output['summary']", "better 1", 3)]
)
def test_gleaning_refines_for_its_rounds_while_its_condition_holds(model, condition, answer, calls):
    def reply(call):
        if "should_refine" in call.fields:
            return {"should_refine": True, "improvements": "add dates"}
        return {"summary": f"better {len(model.calls) // 2}"} if "add dates" in call.text else None

    model.reply = reply
    gleaning = {"num_rounds": 2, "validation_prompt": "Is {{ output.summary }} dated?", "model": "judge"}
    assert run(documents(1), reduce(gleaning=gleaning | {"if": condition})).row["summary"] == answer
    assert len(model.calls) == calls
    assert model.calls[1].body["model"] == "judge" and "Is m0 dated?" in model.calls[1].text


def test_gleaning_stops_when_the_judge_is_content(model):
    run(documents(1), reduce(gleaning={"num_rounds": 3, "validation_prompt": "Good?"}))
    assert len(model.calls) == 2


@pytest.mark.parametrize(
    ("settings", "teams"),
    [
        ({"optimize": True}, ["New York", "Paris"]),
        ({"optimize": True, "synthesize_resolve": False}, ["NYC", "New York", "Paris"]),
        ({}, ["NYC", "New York", "Paris"]),
    ],
)
def test_synthesize_resolve_joins_keys_that_a_model_worded(model, settings, teams):
    def reply(call):
        if "is_match" in call.fields:
            return {"is_match": "Paris" not in call.prompt}
        if call.fields == ["city"]:
            return {"city": ["NYC", "New York", "Paris", "Paris"][min(call.marks, default=1)]}
        return None

    model.reply = reply
    rows = run(
        documents(4), mapper(output={"schema": {"city": "str"}}), reduce(reduce_key="city", **settings)
    ).rows
    assert [row["city"] for row in rows] == teams


def test_structured_output_uses_the_response_format(model):
    output = {"schema": {"summary": "str"}, "mode": "structured_output"}
    model.reply = lambda call: Choice({"content": '```json\n{"summary": "fenced"}\n```'})
    assert run(documents(1), reduce(output=output)).row["summary"] == "fenced"
    assert (
        "tools" not in model.calls[0].body and model.calls[0].body["response_format"]["json_schema"]["strict"]
    )
