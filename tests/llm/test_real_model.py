"""The protocol, against llama.cpp and real embeddings. `.ci/real-model` sets them up and runs this.

The model is far too small to judge quality with, so these assert shape alone.
"""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from support.fake_model import marks
from support.model_jobs import apart, mapper, reduce, run

import mrtree
from mrtree import llm

GGUF, SERVER = os.environ.get("MRTREE_TEST_GGUF"), os.environ.get("MRTREE_TEST_LLAMA_SERVER")
WINDOW = 768
ROWS = [{"text": f"The {ship} left {port} late."} for ship in ("ferry", "tug") for port in ("Oban", "Wick")]
# Without a bound the model may write on to the end of its window.
BRIEF = {"litellm_completion_kwargs": {"temperature": 0, "max_tokens": 120}}
SHAPED = {"schema": {"mood": "enum[calm, Upset]", "late": "bool"}, "mode": "structured_output"}

pytestmark = pytest.mark.skipif(not (GGUF and SERVER), reason="needs the real model; run .ci/real-model")


@pytest.fixture(scope="module")
def llama():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [SERVER, "-m", GGUF, "--host", "127.0.0.1", "--port", port, "-c", WINDOW, "-np", 1, "-t", 1]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, "llama-server did not start"
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def shaped(row):
    return row["mood"] in ("calm", "Upset") and type(row["late"]) is bool


def test_a_map_keeps_to_its_schema(llama):
    rows = run(ROWS, mapper(output=SHAPED, **BRIEF), default_lm_api_base=llama).rows
    assert [row["text"] for row in rows] == [row["text"] for row in ROWS] and all(map(shaped, rows))


def test_a_reduce_of_two_levels(llama):
    row = run(ROWS, reduce(output=SHAPED, fold_batch_size=2, **BRIEF), default_lm_api_base=llama).row
    assert shaped(row) and (row["_depth_sum"], row["_counts_prereduce_sum"]) == (2, 4)


@pytest.mark.parametrize("options", [(), ("--context-tokens", 100_000)], ids=["asked", "refused"])
def test_a_group_that_is_too_long_is_split(llama, options):
    rows = [{"text": f"Sailing {at} was late. " * 14} for at in range(8)]
    operation = reduce(output=SHAPED, enable_observability=True, **BRIEF)
    row = run(rows, operation, default_lm_api_base=llama, options=options).row
    prompts = row["_observability_sum"]["prompts"]
    assert row["_depth_sum"] == 2 and [sum(each["text"] in it for it in prompts) for each in rows] == [1] * 8


def test_a_row_that_is_too_long_fails_with_the_servers_words(llama):
    done = run([{"text": "late " * 2000}], mapper(), default_lm_api_base=llama)
    assert "needs a split" in done.err and f"({WINDOW} tokens)" in done.err


def test_a_reply_that_is_cut_off_is_no_answer(llama):
    cut = mapper(
        output=SHAPED, litellm_completion_kwargs={"max_tokens": 3}, num_retries_on_validate_failure=0
    )
    assert "cut off" in run(ROWS[:1], cut, default_lm_api_base=llama).err


def test_a_tool_is_called_and_its_result_goes_back(llama):
    def weather(city: str) -> str:
        """The weather in a city."""
        Path("asked").write_text(city)
        return "sunny"

    def example(city, answer):
        call = json.dumps({"name": "weather", "arguments": {"city": city}})
        turns = [
            f"assistant\n<tool_call>{call}</tool_call>",
            f"user\n{answer}",
            f"assistant\nIt is {answer}.",
        ]
        return "<|im_end|>\n<|im_start|>".join([f"What is the weather in {city}?", *turns, "user\n"])

    # So small a model calls a tool only after it has seen one called, in the turns of its own template.
    prompt = example("Paris", "rainy") + example("Oslo", "cold") + "{{ inputs[0] }}"
    reducer = llm.reducer(prompt, agent=llm.Agent([weather], 2), **BRIEF)
    questions = ["What is the weather in Rome?"]
    answers = mrtree.mapreduce(questions, lambda it: [("k", it)], reducer, engine="inline", api_base=llama)
    assert Path("asked").read_text() == "Rome" and "sunny" in answers["k"]


def test_a_gguf_is_served_in_process():
    run(ROWS[:2], mapper(output=SHAPED, **BRIEF), options=["--dry-run"])
    assert all(map(shaped, apart("run", "p.yaml", "--model", GGUF).rows))


TOPICS = [
    ["A gale is blowing at sea.", "High winds and big waves today.", "The storm is getting worse."],
    ["I want my money back.", "Please refund the payment.", "The fee was charged twice."],
    ["My puppy loves his walks.", "Dogs must be kept on a lead.", "A terrier was barking."],
]


@pytest.mark.parametrize(
    ("settings", "topics"),
    [({"method": "cluster"}, [0, 1, 2]), ({"method": "sem_sim", "query_text": "pets"}, [2, 2, 2])],
)
def test_sampling_on_real_embeddings(settings, topics):
    rows = [{"text": f"m{at}", "about": TOPICS[at // 3][at % 3]} for at in range(9)]
    local = {"embedding_model": "sentence-transformer", "embedding_keys": ["about"]}
    row = run(rows, reduce(value_sampling={"enabled": True, "sample_size": 3, **local, **settings})).row
    assert [at // 3 for at in sorted(marks(row["summary"]))] == topics
