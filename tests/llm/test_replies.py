"""What each kind of reply means, and what a job then does: one example for every row of the table."""

import socket
import time

import pytest
from support.fake_model import Choice, Error, FakeModel, marks
from support.model_jobs import documents, folder, inline, mapper, reduce, run, summarize

from mrtree.errors import CallError
from mrtree.llm import extras
from mrtree.llm.client import errors, routes
from mrtree.llm.client.errors import Meaning

ROUTE = routes.Route("openai", "m", "http://127.0.0.1:9/v1")
TWO = {"schema": {"note": "str", "n": "int"}}


def said(message, **fields):
    return {"error": {"message": message, **fields}}


EXAMPLES = [
    ("filtered reply", 200, "content_filter", errors.Refused),
    ("broken-off reply", 200, "error", Meaning.TRY_AGAIN),
    ("broken-off reply", 200, "abort", Meaning.TRY_AGAIN),
    ("filtered prompt", 400, said("The prompt was filtered", code="content_filter"), errors.Refused),
    ("filtered prompt", 403, said('Your input was flagged for "violence".'), errors.Refused),
    ("no access", 401, said("no"), errors.Unusable),
    ("no access", 403, "<html>Forbidden</html>", errors.Unusable),
    ("bad key", 400, [said("API key not valid.", status="INVALID_ARGUMENT")], errors.Unusable),
    ("payment required", 402, said("add credits"), errors.Unusable),
    ("no credit", 429, said("no", code="insufficient_quota"), errors.Unusable),
    ("no credit", 400, said("Your credit balance is too low"), errors.Unusable),
    ("no credit", 400, said("You have reached your specified API usage limits."), errors.Unusable),
    ("no such model", 404, said("The model `m` does not exist."), errors.Unusable),
    ("over the rate by itself", 429, said("Request too large on tokens per min"), errors.TooLong),
    ("rate limit", 429, {"message": "Tokens per minute limit exceeded - too many tokens"}, Meaning.SLOW_DOWN),
    ("rate limit", 529, said("Overloaded"), Meaning.SLOW_DOWN),
    ("throttled", 400, {"message": "Too many tokens, please wait before trying again."}, Meaning.SLOW_DOWN),
    ("model is loading", 503, said("Loading model", type="unavailable_error"), Meaning.LOADING),
    ("shared context is full", 500, said("Context size has been exceeded."), Meaning.CROWDED),
    ("body too large", 413, {"message": "batch size 256 > maximum allowed 32"}, errors.TooLong),
    ("prompt too long", 400, said("no", type="exceed_context_size_error"), errors.TooLong),
    ("batch too large", 400, [said("at most 100 requests can be in one batch")], errors.TooLong),
    ("answer format", 400, {"error": "Invalid tool_choice type: 'object'."}, errors.WrongFormat),
    ("answer format", 400, said("requires --tool-call-parser to be set"), errors.WrongFormat),
    ("server error", 502, "Bad Gateway", Meaning.TRY_AGAIN),
    ("other error", 400, said("bad temperature"), CallError),
]


@pytest.mark.parametrize(("name", "status", "body", "meaning"), EXAMPLES)
def test_each_rule_decides_its_example(monkeypatch, name, status, body, meaning):
    def outcome():
        if status != 200:
            return errors.error_for(ROUTE, status, body, {})
        with pytest.raises(Exception, match=r"refused|broke off") as raised:
            errors.check_choice(ROUTE, {"finish_reason": body})
        return raised.value

    error = outcome()
    assert getattr(error, "meaning", type(error)) is meaning
    names = [rule.name for rule in errors.RULES]
    monkeypatch.setattr(errors, "RULES", errors.RULES[: names.index(name) + 1])
    assert str(outcome()) == str(error)  # no later rule is needed
    monkeypatch.setattr(errors, "RULES", errors.RULES[:-1])
    with pytest.raises((AssertionError, pytest.fail.Exception)):  # and no earlier one matches
        outcome()


def test_every_rule_has_an_example():
    assert {rule.name for rule in errors.RULES} == {name for name, *_ in EXAMPLES}


def test_faults_that_pass_cost_no_row_and_leave_no_partial_answer(model):
    script = [
        Error(503, "Loading model"),
        Error(429, "too many tokens processed", {"Retry-After": "0"}),
        Error(500, "Context size has been exceeded."),
        Choice({"content": "half an ans"}, "error"),
        Choice({"content": "half an ans"}, "abort"),
    ]
    model.reply = lambda call: script.pop(0) if script else None
    assert run(documents(1), mapper()).row["note"] == "m0" and len(model.calls) == 6


def test_the_window_is_asked_for_once_the_model_has_loaded(model):
    replies = [Error(503, "Loading model")] * 20
    model.window = 1000
    model.pages["/v1/models"] = lambda: replies.pop() if replies else {"data": [{"max_model_len": 1000}]}
    assert run(documents(60), reduce()).row["summary"] == "m0-59" and model.calls == model.paid


def test_retry_after_zero_still_backs_off(model):
    model.reply = lambda call: Error(429, headers={"Retry-After": "0"}) if len(model.calls) < 10 else None
    assert run(documents(1), mapper()).code == 0
    assert model.calls[-1].began - model.calls[0].began >= 0.75 * 0.001 * (2**9 - 1)


def test_a_full_shared_context_lowers_the_concurrency(model):
    model.delay = 0.02
    model.reply = lambda call: Error(500, "Context size has been exceeded.") if model.in_flight > 1 else None
    assert len(run(documents(24), mapper()).rows) == 24


def test_waiting_in_a_servers_queue_is_no_timeout():
    with FakeModel(delay=0.1, slots=1) as server:
        options = "--api-base", server.url, "--concurrency", 20
        assert (
            len(run(documents(20), mapper(timeout=1, max_retries_per_timeout=0), options=options).rows) == 20
        )
    assert len(server.calls) == 20


def test_a_request_that_hangs_times_out_while_others_are_answered(model):
    model.reply = lambda call: time.sleep(60) if 0 in call.marks and len(model.calls) < 3 else None
    assert len(run(documents(9), mapper(timeout=0.5), options=("--concurrency", 2)).rows) == 9
    assert sum(0 in call.marks for call in model.calls) == 2


def test_an_error_for_every_request_stops_the_job_but_bad_rows_do_not(model):
    model.reply = lambda call: Error(400, "closed for good") if len(model.calls) > 5 else None
    done = run(documents(200), mapper(), options=("--tolerate", "100%"))
    assert done.code == 1 and "closed for good" in done.err and len(model.calls) < 100
    model.reply = lambda call: Error(400, "bad row") if call.marks & set(range(5, 35)) else None
    assert len(run(documents(40), mapper(), options=("--tolerate", 30, "--fresh")).rows) == 10


@pytest.mark.parametrize(
    ("refuses", "used"),
    [
        (lambda body: isinstance(body.get("tool_choice"), dict), "tools"),
        (lambda body: "tools" in body, "response_format"),
    ],
    ids=["a named function", "all functions"],
)
def test_fields_are_asked_for_in_a_way_that_the_server_takes(model, refuses, used):
    model.reply = lambda call: Error(400, "Invalid tool_choice") if refuses(call.body) else None
    assert len(run(documents(6), mapper(output=TWO), options=("--concurrency", 1)).rows) == 6
    assert len(model.calls) <= 8 and all(used in call.body for call in model.taken())
    assert run(documents(6), mapper(output=TWO, name="again")).code == 0 and not model.calls


def test_a_model_that_answers_in_prose_is_given_a_response_format(model):
    model.reply = lambda call: Choice({"content": "Well now."}) if "tools" in call.body else None
    assert len(run(documents(4), mapper(output=TWO), options=("--concurrency", 1)).rows) == 4
    assert len(model.calls) == 6 and '"note"' in model.calls[-1].system


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Let me see.\n</think>\n\nplain", "plain"),
        ('<tool_call>\n{"name": "send_output", "arguments": {"note": "called"}}\n</tool_call>', "called"),
        ('hm</think>{"name": "send_output", "parameters": {"note": "called"}}', "called"),
        ("<tool_call>{broken", "m0"),
        ("<think>and on and on", "m0"),
    ],
)
def test_reasoning_and_unparsed_calls_are_never_the_answer(model, content, note):
    model.reply = lambda call: Choice({"content": content}) if len(model.calls) == 1 else None
    assert run(documents(1), mapper()).row["note"] == note


def test_a_closing_tag_that_the_document_has_is_kept(model):
    model.reply = lambda call: Choice({"content": "It ends in </think> too"})
    assert run([{"text": "a </think> b"}], mapper()).row["note"] == "It ends in </think> too"


LONG = "".join(
    f"Paragraph m{at} says that the boat left on time and the sea was calm.\n\n" for at in range(400)
)


@pytest.mark.parametrize(("window", "kept"), [(4096, 4096), (4096, 2050), (1500, 1500), (6000, 2048)])
def test_a_prompt_that_is_cut_is_never_taken_for_read(model, window, kept):
    model.window, model.cuts_to = window, kept
    folder(long_txt=LONG)
    assert marks(summarize()) == set(range(400))
    done = run([{"text": LONG}], mapper())
    assert "cut a prompt" in done.err and "--context-tokens" in done.err and done.code != 0


def test_a_frugal_tokenizer_costs_one_test_and_no_split(model):
    model.bytes_per_token = 8
    rows = [{"text": f"m{at} {LONG[:8000]}"} for at in range(6)]
    assert len(run(rows, mapper()).rows) == 6
    assert [call.body.get("max_tokens") for call in model.calls].count(1) == 1 and len(model.calls) == 7


def test_ollama_is_recognised_and_asked_for_its_window(model):
    loaded = []
    model.window = model.cuts_to = 2000
    model.pages = {
        "/": "Ollama is running",
        "/api/ps": lambda: {"models": loaded},
        "/api/generate": lambda: loaded.append({"name": "small:latest", "context_length": 2000}) or {},
    }
    assert run([{"text": it} for it in LONG.split("\n\n")], reduce(model="small")).row["summary"] == "m0-399"
    assert all("response_format" in call.body and len(call.text) < 8000 for call in model.calls)


@pytest.mark.parametrize(
    ("name", "listed", "sent"),
    [
        ("openai/oss", "openai/oss", "openai/oss"),
        ("openai/oss", "oss", "oss"),
        ("deepseek/r1", "deepseek/r1", "deepseek/r1"),
    ],
)
def test_an_id_with_a_slash_is_sent_as_the_server_lists_it(model, name, listed, sent):
    model.pages["/v1/models"] = {"data": [{"id": listed}]}
    assert run(documents(1), mapper(model=name), options=("--api-base", model.url)).code == 0
    assert model.calls[0].body["model"] == sent


@pytest.mark.parametrize("error", [Error(413), Error(400, "in words of its own")])
def test_a_batch_of_embeddings_is_halved_until_it_is_taken(model, error):
    model.embed = lambda call: error if len(call.body["input"]) > 10 else None
    rows = [*documents(99), {"text": "m99 storm"}]
    sampling = {"enabled": True, "method": "sem_sim", "sample_size": 1, "query_text": "storm"}
    assert run(rows, reduce(value_sampling=sampling)).row["summary"] == "m99"
    assert sum(call.status != 200 for call in model.embeddings) <= 5


@pytest.mark.parametrize("plan", [{}, {"associative": False}], ids=["tree", "fold"])
def test_a_refused_group_names_the_row_to_blame(model, plan):
    model.reply = lambda call: Choice({}, "content_filter") if "m13 some" in call.prompt else None
    done = run(documents(30), reduce(**plan))
    assert done.code != 0 and "rows.json:14: the model refused" in done.err and len(model.calls) < 16


def test_answers_are_reused_only_for_the_server_that_gave_them(model):
    model.reply = lambda call: {"note": "first"}
    assert run(documents(2), mapper()).rows[0]["note"] == "first"
    with FakeModel(lambda call: {"note": "second"}) as other:
        assert inline("--api-base", other.url).rows[0]["note"] == "second"
    assert inline().rows[0]["note"] == "first" and len(model.calls) == 2


def test_a_jobs_model_reducer_follows_the_server_and_the_options(model, tmp_path):
    (tmp_path / "a.txt").write_text("m0")
    (tmp_path / "job.py").write_text(
        "from mrtree import Job, llm\njob = Job(lambda it: [('k', it.text)], llm.reducer('{{ inputs }}'))\n"
    )
    with FakeModel(lambda call: f"other {call.body.get('stop')}") as other:
        runs = [(), ("--api-base", other.url), ("--api-base", other.url, "--model-option", 'stop=["x"]')]
        outputs = [inline("a.txt", *options, job="job.py").out for options in runs]
    assert [it.split('"')[-2] for it in outputs] == ["m0", "other None", "other ['x']"]


@pytest.mark.skipif(not extras.has("litellm"), reason="needs the litellm extra")
def test_a_connection_error_through_litellm_blames_no_row(monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "dummy-key")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        base = f"http://127.0.0.1:{unanswered.getsockname()[1]}/v1"
        done = run(documents(1), mapper(model="deepseek/deepseek-chat"), options=("--api-base", base))
    assert done.code == 1 and "cannot reach 127.0.0.1" in done.err and "500" not in done.err.split(":")[-2:]
