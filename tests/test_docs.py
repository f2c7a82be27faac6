"""The manual's examples run, its links lead somewhere, and the command reference is current.

A page's blocks run in order, in a folder with a copy of sample_data: `sh` under bash, and `python` as a
script. A block whose first line is a comment with a file's name is saved instead. `console` is not run.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support.cli import ROOT, SAMPLES
from support.fake_model import FakeModel

PAGES = [
    ROOT / "README.md",
    SAMPLES / "README.md",
    ROOT / "benchmarks/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def named(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=named)
def test_the_examples_run(mr, page):
    shutil.copytree(SAMPLES, mr.folder / "sample_data")
    with FakeModel() as server:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        env = mr.env | {"PATH": path, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        for language, text in BLOCK.findall(page.read_text()):
            if saved := re.match(r"# (\S+\.(py|yaml))\n", text):
                mr.write(saved[1], text)
            elif "-m venv" not in text:  # .ci/run runs the README's two that install
                command = ["bash", "-e", "-c", text] if language == "sh" else [sys.executable, "-c", text]
                done = subprocess.run(
                    command, cwd=mr.folder, env=env, capture_output=True, text=True, input=""
                )
                assert done.returncode == 0, f"{text}\n{done.stderr}"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (named(page), path, anchor)


def test_the_command_reference_is_current():
    subprocess.run([sys.executable, ROOT / "scripts/command_reference.py", "--check"], check=True)
