"""What a job does about its server: faults, limits, keys, and never paying twice."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from support.fake_model import Choice, Error, FakeModel, calling
from support.model_jobs import MRTREE, apart, documents, here, inline, mapper, reduce, run, write

NOTES = reduce(prompt="{% for row in inputs %}{{ row.note }} {% endfor %}")
TWO = {"schema": {"note": "str", "n": "int"}}


def first_reply(model, reply):
    model.reply = lambda call: reply if len(model.calls) == 1 else None


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Choice({"content": '{"note": "cut of'}, "length"), "cut off"),
        (Choice({"content": '{"note": "whole", "n": 1}'}, "length"), "cut off"),
        (calling("send_output", note="x"), "no field n"),
        (calling("send_output", note="x", n="many"), "n must be of type integer"),
        (Choice({"content": "Sure, here it is"}), "not JSON"),
        (Choice({"content": None}), "no answer"),
    ],
)
def test_a_bad_reply_is_asked_for_again_with_the_reason(model, reply, reason):
    first_reply(model, reply)
    row = run(documents(1), mapper(output=TWO)).row
    assert (row["note"], row["n"]) == ("m0", 1)
    assert reason in model.calls[1].body["messages"][-1]["content"]


def test_plain_text_answers_a_schema_of_one_text(model):
    model.reply = lambda call: Choice({"content": "<think>hm</think> just words"})
    assert run(documents(1), mapper()).row["note"] == "just words"


def test_retry_after_is_honoured(model):
    first_reply(model, Error(429, headers={"Retry-After": "0.4"}))
    assert run(documents(1), mapper()).row["note"] == "m0"
    assert model.calls[1].began - model.calls[0].began >= 0.4


@pytest.mark.parametrize(("status", "tries"), [(500, 5), (429, 12), (400, 1)])
def test_tries_are_bounded_and_the_sdk_adds_none(model, status, tries):
    model.reply = lambda call: Error(status, "broken", {"Retry-After": "0"})
    assert f"answered {status}: broken" in run(documents(1), mapper()).err
    assert len(model.calls) == tries


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        (Error(401, "Incorrect API key provided: sk-very-secret"), "API key"),
        (Error(429, fields={"code": "insufficient_quota"}), "quota"),
        (Error(429, headers={"Retry-After": "3600"}), "wait of 1h00m"),
        (Error(404), "model's name"),
    ],
)
def test_an_error_that_no_try_would_cure_stops_the_job_resumably(model, monkeypatch, error, hint):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    model.reply = lambda call: error if 2 in call.marks else None
    done = run(documents(9), mapper(), options=("--concurrency", 1))
    assert done.code == 1 and hint in done.err and len(model.calls) == 3
    assert model.calls[0].headers["authorization"] == "Bearer sk-very-secret"
    model.reply = lambda call: None
    assert len(here("resume", "job").rows) == len(model.paid) == 9
    stored = b"".join(path.read_bytes() for path in Path(".state").rglob("*") if path.is_file())
    assert b"sk-very-secret" not in stored + done.err.encode()


def test_a_server_that_is_down_blames_no_row():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        base = f"http://127.0.0.1:{unanswered.getsockname()[1]}/v1"
        done = run(documents(3), mapper(), options=("--api-base", base))
    assert done.code == 1 and "cannot reach 127.0.0.1" in done.err


def test_edits_repeat_only_the_calls_that_they_change(model):
    rows = documents(6)
    before = run(rows, mapper(), NOTES).row
    assert len(model.taken()) == 7
    assert run(rows, mapper(timeout=9, name="renamed"), NOTES).row == before and not model.taken()
    run(rows, mapper(), NOTES | {"prompt": "Anew " + NOTES["prompt"]})
    assert len(model.taken()) == 1
    assert run([documents(7)[6], *rows], mapper(), NOTES).row["summary"] == "m0-6"
    assert len(model.taken()) == 2
    run(rows, mapper(), NOTES, options=("--model", "other"))
    assert [call.body["model"] for call in model.taken()] == ["other"] * 7
    run(rows, mapper(), NOTES, options=["--fresh"])
    assert len(model.taken()) == 7


def test_equal_rows_share_one_call(model):
    model.delay = 0.05
    assert len(run([{"text": "same"}] * 8, mapper()).rows) == 8 and len(model.calls) == 1


def test_a_kill_repeats_only_the_calls_in_flight(model):
    write(documents(60), mapper(), NOTES | {"fold_batch_size": 5})
    reached = threading.Event()
    model.reply, model.delay = lambda call: reached.set() if len(model.calls) >= 30 else None, 0.02
    with subprocess.Popen([*MRTREE, "run", "p.yaml", "-q", "--name", "job", "--concurrency", "4"]) as process:
        assert reached.wait(120)
        process.send_signal(signal.SIGKILL)
    assert apart("resume", "job").row["summary"] == "m0-59"
    prompts = Counter(call.prompt for call in model.calls)
    assert prompts.total() - len(prompts) <= 4
    status = json.loads(here("status", "job", "--json").out)
    assert status["depth"] == 3 and status["counters"]["tokens"] > 0


def test_the_token_budget_stops_the_job_and_a_resume_goes_on(model):
    model.delay = 0.02
    done = run(documents(30), mapper(), options=("--token-budget", 2000))
    assert done.code == 1 and "--token-budget 2,000" in done.err
    sizes = [(len(call.text) + len(json.dumps(call.usual()))) // 4 for call in model.calls]
    assert 1000 < sum(sizes) <= 2000
    assert len(here("resume", "job", "--token-budget", 100_000).rows) == len(model.calls) == 30


@pytest.mark.parametrize(
    "limit",
    [
        {"rate_limits": {"llm_call": [{"count": 600, "per": 1, "unit": "minute"}]}},
        {"rate_limits": {"llm_tokens": [{"count": 1500}]}},
        {"options": ("--rate", "10/s")},
    ],
)
def test_rate_limits_space_the_requests_of_one_group(model, limit):
    began = time.monotonic()
    run(documents(6), reduce(fold_batch_size=1), **limit)
    assert model.calls[-1].began - began >= 0.55


def test_fallback_models_are_tried_in_order_and_their_answer_is_kept(model):
    model.reply = lambda call: {"first": Error(503), "second": Error(401)}.get(call.body["model"])
    fallbacks = ["second", {"model_name": "third", "litellm_params": {"temperature": 0}}]
    assert run(documents(1), mapper(model="first"), fallback_models=fallbacks).row["note"] == "m0"
    assert [call.body["model"] for call in model.calls] == ["first", "first", "second", "third"]
    assert model.taken()[0].body["temperature"] == 0
    run(documents(1), mapper(model="first", name="again"), fallback_models=fallbacks)
    assert not model.calls


def test_embeddings_fall_back_as_a_whole_and_have_their_own_address(model):
    sampling = {"enabled": True, "method": "sem_sim", "sample_size": 1, "query_text": "words"}
    with FakeModel() as other:
        other.embed = lambda call: None if call.body["model"] == "spare" else Error(400)
        top = {"fallback_embedding_models": ["spare"], "default_embedding_api_base": other.url}
        assert run(documents(3), reduce(value_sampling=sampling), **top).code == 0
    assert [len(call.body["input"]) for call in other.embeddings] == [4, 4] and not model.embeddings


def test_the_address_is_the_options_then_the_pipelines_then_the_environments(model):
    with FakeModel() as written, FakeModel() as given:
        run(documents(1), mapper(), default_lm_api_base=written.url)
        inline("--api-base", given.url, "--fresh")
    assert [len(server.calls) for server in (model, written, given)] == [0, 1, 1]


def test_azure_needs_its_key_which_may_be_in_a_dotenv_file(model):
    options = "--model", "azure/mine", "--api-base", model.url.removesuffix("/v1")
    done = run(documents(1), mapper(), options=options)
    assert done.code == 1 and "AZURE_API_KEY" in done.err and not model.calls
    Path(".env").write_text("AZURE_API_KEY=from-file\n")
    assert inline(*options).code == 0
    [call] = model.calls
    assert call.path.startswith("/openai/deployments/mine/chat/completions?api-version=")
    assert call.headers["api-key"] == "from-file"


def test_ollama_is_never_sent_more_than_it_would_read(model):
    os.environ["OLLAMA_API_BASE"] = model.url.removesuffix("/v1")
    assert run(documents(200), reduce(model="ollama/small")).row["summary"] == "m0-199"
    assert max(len(call.text) for call in model.calls) < 4096 * 4


def test_system_prompt_is_sent(model):
    run(documents(1), mapper(), system_prompt={"persona": "a purser", "dataset_description": "ferry logs"})
    assert "a purser" in model.calls[0].system and "ferry logs" in model.calls[0].system


def test_dry_run_counts_the_calls_of_each_level_and_makes_none(model):
    write(documents(40), mapper(), reduce(fold_batch_size=1))
    table = {line[:14].strip(): line[14:].split() for line in inline("--dry-run").out.splitlines()}
    assert not model.calls
    assert inline().code == 0
    calls = {name: int(table[name][0]) for name in ("read", "sum, level 1", "sum, level 2", "in all")}
    assert calls == {"read": 40, "sum, level 1": 40, "sum, level 2": 1, "in all": len(model.calls)}
    sent = sum(len(call.text) + len(json.dumps(call.body["tools"])) for call in model.calls) / 4
    assert 0.8 < int(table["in all"][1].replace(",", "")) / sent < 1.6
