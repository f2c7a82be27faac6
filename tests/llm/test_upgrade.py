"""Answers that release 0.1 stored are not paid for again.

That release made model-store-1.tar.xz, by `PYTHONPATH=tests python tests/llm/test_upgrade.py ITS_MRTREE`.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from support.fake_model import FakeModel, marks
from support.model_jobs import documents, docx, folder, here, many, mapper, pdf, reduce, write

ARCHIVE = Path(__file__).resolve().with_name("model-store-1.tar.xz")
SUMMARY = "summarize", "d", "--context-tokens", "600", "--set", "question=Why?", "--concurrency", "1"
ANSWERED = 20  # calls of the job "killed"


def write_inputs():
    many(30)
    folder(
        a_pdf=pdf("m30"), b_docx=docx("m31", "m32"), c_html="<h1>m33</h1>", long_txt="m34 some words. " * 200
    )
    sampling = {"enabled": True, "method": "sem_sim", "sample_size": 5, "query_text": "words"}
    sampled = reduce(value_sampling=sampling, fold_batch_size=2)
    write(documents(8), mapper(gleaning={"num_rounds": 1, "validation_prompt": "Good?"}), sampled)


@pytest.fixture(autouse=True)
def upgraded(model):
    write_inputs()
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")


def rerun(name, *arguments):
    done = here("run", *arguments, "--engine", "inline", "--name", name)
    assert done.code == 0, done.err
    return done.out


def test_a_complete_job_is_read_and_rerun_without_a_call(model):
    assert "notes: m30" in here("why", "whole", "d/a.pdf").out
    assert "Left out, as already stored" in rerun("whole", *SUMMARY, "--dry-run")
    assert rerun("whole", *SUMMARY).startswith("m0-34\n")
    rerun("pipeline", "p.yaml")
    assert Path("out.json").read_text() == Path("released.json").read_text()
    assert not model.calls and not model.embeddings


def test_a_killed_job_makes_only_the_calls_that_it_lacks(model):
    assert marks(rerun("killed", *SUMMARY)) == set(range(35))
    resumed = len(model.taken())
    rerun("killed", *SUMMARY, "--fresh")
    assert resumed == len(model.calls) - ANSWERED


def test_they_are_not_reused_for_another_server(model, monkeypatch):
    rerun("addressed", "p.yaml")
    assert len(model.taken()) >= 16
    rerun("pipeline", "p.yaml")
    with FakeModel() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        rerun("pipeline", "p.yaml")
    assert len(other.calls) >= 16 and not model.calls


def make_archive(program):
    write_inputs()
    with FakeModel() as server:
        os.environ.update(OPENAI_BASE_URL=server.url, MRTREE_STATE_DIR=".state")
        run = [program, "run", "-q", "-j", "1", "--name"]
        subprocess.run([*run, "whole", *SUMMARY], check=True)
        subprocess.run([*run, "addressed", "p.yaml", "--api-base", server.url], check=True)
        subprocess.run([*run, "pipeline", "p.yaml", "-o", "released.json"], check=True)
        server.taken()
        with subprocess.Popen([*run, "killed", *SUMMARY]) as process:

            def kill_when_due(call):
                if len(server.calls) > ANSWERED:
                    subprocess.run(["sleep", "3"])  # for the earlier answers to be committed
                    process.kill()

            server.reply = kill_when_due
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ".state", "released.json":
            archive.add(name, filter=lambda it: None if "lock.mdb" in it.name else it)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_archive(sys.argv[1])
