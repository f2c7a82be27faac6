"""Model jobs against real servers and real embeddings. `.ci/real-model` sets them up and runs this.

The tests that have "ollama" in their name also need Ollama, which `.ci/real-servers` installs.
The model is far too small to judge quality with, so these assert shape alone.
"""

import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.fake_model import marks
from support.model_jobs import apart, folder, here, inline, mapper, reduce, run, summarize

import mrtree
from mrtree import llm

GGUF, SERVER = os.environ.get("MRTREE_TEST_GGUF"), os.environ.get("MRTREE_TEST_LLAMA_SERVER")
OLLAMA = os.environ.get("MRTREE_TEST_OLLAMA")
WINDOW = 768
ROWS = [{"text": f"The {ship} left {port} late."} for ship in ("ferry", "tug") for port in ("Oban", "Wick")]
# Without a bound the model may write on to the end of its window.
BRIEF = {"litellm_completion_kwargs": {"temperature": 0, "max_tokens": 120}}
SHAPED = {"schema": {"mood": "enum[calm, Upset]", "late": "bool"}, "mode": "structured_output"}

pytestmark = pytest.mark.skipif(not (GGUF and SERVER), reason="needs the real model; run .ci/real-model")


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def serving(command, port, ready, **variables):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | variables, **quiet) as process:
        try:
            while True:
                assert process.poll() is None, f"{command[0]} did not start"
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{ready}"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def llama_server(*options):
    port = free_port()
    command = [SERVER, "-m", GGUF, "--host", "127.0.0.1", "--port", port, "-t", 1, "-c", WINDOW, *options]
    return serving(command, port, "/health")


@pytest.fixture(scope="module")
def llama():
    with llama_server("-np", 1) as url:
        yield url


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not OLLAMA:
        pytest.skip("needs Ollama; run .ci/real-servers")
    home, port = tmp_path_factory.mktemp("ollama"), free_port()
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_NUM_PARALLEL": "1"}
    variables |= {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    turns = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    (home / "Modelfile").write_text(
        f'FROM {GGUF}\nTEMPLATE """{turns}<|im_start|>assistant\n"""\n'
        f"PARAMETER num_ctx {WINDOW}\nPARAMETER num_thread 1\n"
    )
    with serving([OLLAMA, "serve"], port, "/", **variables) as url:
        command = [OLLAMA, "create", "smol", "-f", home / "Modelfile"]
        subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
        yield url


@pytest.fixture(params=["llama", "ollama"])
def served(request):
    """The options for a server with one slot, and four requests in flight."""
    url = request.getfixturevalue(request.param)
    return "--api-base", url, "--model", "smol", "--concurrency", 4, "--model-option", "temperature=0"


def letters():
    folder(**{f"{at}_txt": row["text"] for at, row in enumerate(ROWS)})


def counters():
    return json.loads(here("status", "job", "--json").out)["counters"]


def shaped(row):
    return row["mood"] in ("calm", "Upset") and type(row["late"]) is bool


def test_summarize_covers_every_document(served):
    letters()
    one_sentence = "--model-option", 'stop=[".", ","]', "--model-option", "max_tokens=120"
    assert "Covers 4 documents" in summarize(*served, *one_sentence)


def test_extract_gives_typed_records(served):
    letters()
    fields = {"late": {"type": "boolean"}, "port": {"enum": ["Oban", "Wick"]}}
    Path("s.json").write_text(json.dumps({"properties": fields}))
    done = inline("d", "--set", "schema=s.json", *served, "--model-option", "max_tokens=60", job="extract")
    assert done.code == 0, done.err
    records = [json.loads(line) for line in done.out.splitlines()]
    assert [it["path"] for it in records] == [f"d/{at}.txt" for at in range(4)]
    assert all(it["late"] in (True, False, None) and it["port"] in ("Oban", "Wick", None) for it in records)
    assert counters()["model calls"] == 4


@pytest.mark.parametrize("mode", ["structured_output", None])
def test_a_map_keeps_to_its_schema(served, mode):
    rows = run(ROWS, mapper(output=SHAPED | {"mode": mode}, **BRIEF), options=served).rows
    assert [row["text"] for row in rows] == [row["text"] for row in ROWS] and all(map(shaped, rows))


def test_the_dry_run_estimates_english_within_a_fifth(llama):
    pages = sorted((Path(__file__).parents[2] / "sample_data/docs/handbook").glob("*.md"))[:3]
    folder(**{f"{at}_txt": page.read_text()[:1200] for at, page in enumerate(pages)})
    options = "d", "--set", "fields=urgent bool?", "--api-base", llama, "--price", "1000000,0"
    estimated = int(
        re.search(r"in all +3 +(\S+)", inline(*options, "--dry-run", job="extract").out)[1].replace(",", "")
    )
    assert inline(*options, "--model-option", "temperature=0", job="extract").code == 0
    print(f"estimated {estimated}, counted {counters()['dollars']:.0f}")  # at a dollar for each token sent
    assert estimated == pytest.approx(counters()["dollars"], rel=0.2)


def test_a_prompt_that_ollama_cuts_is_not_taken_for_read(ollama):
    """Digits are more tokens than estimated, so this passes for short enough."""
    options = "--api-base", ollama, "--model", "smol"
    done = run([{"text": "1234567890" * 90}], mapper(output=SHAPED, **BRIEF), options=options)
    assert done.code != 0 and "cut a prompt" in done.err


@pytest.mark.skipif(not OLLAMA, reason="slow; run .ci/real-servers")
def test_slots_that_share_one_context_lose_no_row():
    rows = [{"text": f"Sailing {at} was late. " * 45} for at in range(4)]
    with llama_server("-np", 4, "--kv-unified") as url:
        assert all(map(shaped, run(rows, mapper(output=SHAPED, **BRIEF), default_lm_api_base=url).rows))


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
