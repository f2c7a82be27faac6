"""Each sample job is run by the command in its docstring, and compared with a serial computation."""

import csv
import gzip
import json
import os
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import numpy
import pytest

CHECKOUT = Path(__file__).parents[1]
SAMPLES = CHECKOUT / "sample_data"
DOCS = {path.relative_to(CHECKOUT): path.read_text("utf-8") for path in sorted(SAMPLES.glob("docs/*/*"))}


@pytest.fixture
def mrtree(tmp_path):
    (tmp_path / "sample_data").symlink_to(SAMPLES)
    environment = {**os.environ, "MRTREE_STATE_DIR": str(tmp_path / "state")}

    def run(*arguments):
        command = [sys.executable, "-m", "mrtree", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def command(job):
    lines = (SAMPLES / "jobs" / f"{job}.py").read_text().splitlines()
    [line] = (line for line in lines if line.startswith("mrtree run "))
    return shlex.split(line)[1:]


def rows(output):
    return [(row["key"], row["value"]) for row in map(json.loads, output.splitlines())]


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def requests():
    """Page, status, bytes and seconds of each clean line."""
    for path in sorted(SAMPLES.glob("logs/*")):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for words in map(str.split, data.decode().splitlines()):
            if len(words) == 11:
                yield words[6].partition("?")[0], int(words[8]), int(words[9]), float(words[10])


def passengers():
    totals = Counter()
    for sailing in table(SAMPLES / "sailings.csv"):
        totals[sailing["route"]] += int(sailing["passengers"])
    return totals


def test_word_count(mrtree):
    counts = Counter(" ".join(DOCS.values()).split())
    assert (
        rows(mrtree(*command("word_count"))) == sorted(sorted(counts.items()), key=lambda row: -row[1])[:10]
    )


def test_the_documents_make_a_tree_of_two_levels_at_forty_a_leaf(mrtree):
    mrtree("run", "wordcount", "sample_data/docs", "--leaf-size", "40", "--name", "words")
    assert json.loads(mrtree("status", "words", "--json"))["depth"] == 2


def test_the_manifest_lists_the_handbook_and_the_incidents(mrtree):
    listed = [text for path, text in DOCS.items() if path.parent.name in ("handbook", "incidents")]
    output = mrtree("run", "sample_data/jobs/word_count.py", "--manifest", "sample_data/manifest.txt")
    assert dict(rows(output)) == Counter(" ".join(listed).split())


def test_log_report(mrtree, tmp_path):
    times = defaultdict(list)
    for page, status, _, seconds in requests():
        times[page, status].append(seconds)
    mrtree(*command("log_report"), "--name", "logs")
    report = table(tmp_path / "report.csv")
    assert [(row["page"], int(row["status"]), int(row["hits"]), float(row["slowest"])) for row in report] == [
        (*key, len(times[key]), max(times[key])) for key in sorted(times)
    ]
    assert [float(row["median"]) for row in report] == pytest.approx(
        [median(times[key]) for key in sorted(times)]
    )
    sent = Counter()
    for page, status, size, _ in requests():
        sent[page, status] += size
    assert [int(row["sent"]) for row in report] == [sent[key] for key in sorted(times)]
    p95 = [numpy.quantile(times[key], 0.95) for key in sorted(times)]
    assert [float(row["p95"]) for row in report] == pytest.approx(p95, rel=0.01)
    assert all(1 <= int(row["visitors"]) <= int(row["hits"]) for row in report)
    failures = json.loads(mrtree("status", "logs", "--json"))["failures"]
    assert sorted(failure["line"] for failure in failures) == [58, 119, 204]


def test_search(mrtree):
    expected = [
        ([str(path), number], line)
        for path, text in DOCS.items()
        for number, line in enumerate(text.split("\n"), 1)
        if "dogs" in line.lower()
    ]
    assert expected
    assert rows(mrtree(*command("search"))) == expected


def test_join(mrtree):
    carried = passengers()
    assert dict(rows(mrtree(*command("join")))) == {
        route["route"]: {
            "to": route["to"],
            "passengers": carried[route["route"]],
            "revenue": carried[route["route"]] * float(route["fare"]),
        }
        for route in table(SAMPLES / "routes.csv")
    }


def test_top_pages(mrtree):
    sizes, hits = Counter(), Counter()
    for page, _, size, _ in requests():
        sizes[page] += size
        hits[page] += 1
    top = [[size, page, hits[page]] for page, size in sizes.most_common(3)]
    assert rows(mrtree(*command("top_pages"))) == [("top", top)]


def test_histogram(mrtree):
    expected = defaultdict(lambda: [0] * 13)
    for path, text in DOCS.items():
        for word in text.split():
            expected[path.parent.name][min(len(word), 12)] += 1
    assert dict(rows(mrtree(*command("histogram")))) == expected


def test_polars_chunks(mrtree):
    pytest.importorskip("polars")
    assert dict(rows(mrtree(*command("polars_chunks"), "--split-size", "4K"))) == passengers()


def test_slow_service(mrtree):
    topics = {"weather": "fog gale storm wind", "money": "fare pay refund", "delays": "delay late"}
    spaced = {path.name: " " + " ".join(text.lower().split()) for path, text in DOCS.items()}
    assert dict(rows(mrtree(*command("slow_service")))) == {
        topic: [name for name, text in spaced.items() if any(f" {stem}" in text for stem in stems.split())]
        for topic, stems in topics.items()
    }
