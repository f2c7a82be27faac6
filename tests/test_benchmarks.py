import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from xml.etree import ElementTree

import pytest

CHECKOUT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def benchmarks(scratch, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--scratch", scratch, "--rounds=1", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


@pytest.mark.slow
def test_a_race_and_a_limit_are_measured_saved_and_drawn(tmp_path):
    saved, picture = tmp_path / "results.json", tmp_path / "races.svg"
    done = benchmarks(tmp_path, "wordcount", "one-call", "--scale=0.0005", "--save", saved)
    assert done.returncode == 0, done.stderr
    pool, mrtree, *_ = json.loads(saved.read_text())["results"]["wordcount"]["entries"]
    assert (pool["name"], pool["ratio"], mrtree["name"]) == ("pool", 1, "mrtree")
    assert mrtree["ratio"] == mrtree["seconds"][0] / pool["seconds"][0]
    assert mrtree["memory"] > 1 << 20
    assert benchmarks(tmp_path, "--load", saved, "--chart", picture).stdout == done.stdout
    assert {"Word count of 20 files", f"{mrtree['ratio']:.2f}"} <= set(
        ElementTree.parse(picture).getroot().itertext()
    )


def test_answers_that_disagree_fail_the_race(tmp_path):
    # mrtree skips a hidden file, and the Pool script does not.
    (tiny := tmp_path / "tiny").mkdir()
    (tiny / "seen.txt").write_text("1")
    (tiny / ".hidden.txt").write_text("2")
    done = benchmarks(tmp_path, "tiny", "--data", tmp_path)
    assert done.returncode == 1
    assert "mrtree disagrees at line 1" in done.stderr
    assert "x " not in done.stdout.partition("\n")[2]


@pytest.mark.parametrize(
    ("rows", "agrees"),
    [
        ([("a", 0.1 + 0.2), ("b", 10**12)], True),
        ([("a", 0.31), ("b", 10**12)], False),
        ([("a", 0.3), ("b", 10**12 + 1)], False),
        ([("A", 0.3), ("b", 10**12)], False),
        ([("b", 10**12), ("a", 0.3)], False),
        ([("a", 0.3)], False),
    ],
)
def test_only_the_rounding_of_floats_is_forgiven(tmp_path, monkeypatch, rows, agrees):
    monkeypatch.syspath_prepend(CHECKOUT)
    from benchmarks.races import Invalid, require_same

    for name, pairs in ("expected", [("a", 0.3), ("b", 10**12)]), ("answer", rows):
        (tmp_path / name).write_text("".join(json.dumps({"key": k, "value": v}) + "\n" for k, v in pairs))
    with nullcontext() if agrees else pytest.raises(Invalid, match="disagrees"):
        require_same("it", tmp_path / "answer", tmp_path / "expected")
