import random
import resource
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import pytest
from support.calls import take_calls
from support.cli import SAMPLES
from support.model_jobs import pdf

WORDS = "awk '{ for (i = 1; i <= NF; i++) print $i \"\\t\" 1 }'"
ADD = """awk -F '\t' 'NR > 1 && $1"" != key { print key FS n; n = 0 } { key = $1""; n += $2 }
END { if (NR) print key FS n }'"""
MRJOB = """
import os
from mrjob.compat import jobconf_from_env
from mrjob.job import MRJob

class Words(MRJob):
    def mapper(self, _, line):
        self.increment_counter("seen", "lines")
        yield os.path.basename(jobconf_from_env("mapreduce.map.input.file")), 1
        for word in line.split():
            yield word, 1

    def combiner(self, word, counts):
        yield word, sum(counts)

    def reducer(self, word, counts):
        yield word, sum(counts)

Words.run()
"""
DOCUMENTS = sorted((SAMPLES / "docs").rglob("*.md"))[:4]


@pytest.mark.parametrize("how", [["--reduce", ADD], ["--combine", ADD, "--reduce", ADD]])
def test_awk_maps_and_reduces(mr, how):
    counts = Counter(word for path in DOCUMENTS for word in path.read_bytes().split())
    done = mr("run", "--map", WORDS, *how, *DOCUMENTS, "--leaf-size", 1, "--fan-in", 2)
    assert done.stdout.encode() == b"".join(b"%b\t%d\n" % pair for pair in sorted(counts.items()))


def test_a_combiner_gets_each_calls_lines_sorted(mr):
    mr.write("a", "b\t1\na\t2\nb\t3\n"), mr.write("b", "b\t4\n")
    assert mr("run", "--combine", ADD, "a", "b").stdout == "a\t2\nb\t4\nb\t4\n"


def test_the_reducer_reads_one_stream_by_key_bytes_and_input_order(mr):
    mr.write("a", "é\t1\r\nb\t2\tx\nno tab\nB\t9".encode())
    mr.write("b", b"b\t1\n\xff\t0\n")
    assert mr("run", "--reduce", "cat", "a", "b").stdout == "B\t9\nb\t2\tx\nb\t1\nno tab\t\né\t1\n\udcff\t0\n"
    assert mr("run", "--map", "true", "--reduce", "wc -l | xargs", "a").stdout == "0\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sum", 12.5),
        ("max", 10),
        ("count", 3),
        ("collect", ["2", "10", "0.5"]),
        ("top(2)", [10, 2]),
        ("count_distinct", 3),
        ("approx_distinct", 3),
        ("most_common(1)", [["0.5", 1]]),
        ("approx_quantiles(0.5)", pytest.approx(2, rel=0.01)),
    ],
)
def test_a_built_in_reducer_reads_numbers_where_it_needs_them(mr, name, value):
    mr.write("a", "k\t2\nk\t10\n\nk\t0.5\n")
    assert mr.pairs("run", "--reduce", name, "a", "--engine", "inline") == [("k", value)]


def test_a_value_that_is_no_number_fails_its_input(mr):
    mr.write("a", "k\t1\nk\t1,5\n"), mr.write("b", "k\t2\n")
    done = mr("run", "--reduce", "sum", "a", "b", "--allow-incomplete", code=3)
    assert "'k\\t1,5'" in done.stderr and done.stdout == '{"key":"k","value":2}\n'


def test_a_failed_reducer_keeps_the_map(mr):
    mr.write("a", "k\t1\n")
    mr.write("reduce.sh", "echo no good >&2; exit 1")
    command = "run", "--map", "echo >> calls; cat", "--reduce", "sh reduce.sh", "a", "--tolerate", 5
    assert "--reduce exited with code 1: no good" in mr(*command, code=3).stderr
    mr.write("reduce.sh", "cat")
    assert mr(*command).stdout == "k\t1\n" and len(take_calls(mr)) == 1


@pytest.mark.skipif(not find_spec("mrjob"), reason="mrjob does not run on this Python")
def test_an_mrjob_script_gives_what_its_own_runner_gives(mr):
    mr.write("words.py", MRJOB)
    own = [sys.executable, "words.py", "--runner=inline", "--no-conf", *DOCUMENTS[:2]]
    theirs = subprocess.run(own, cwd=mr.folder, capture_output=True, text=True, check=True)
    phases = {"--map": "--mapper", "--combine": "--combiner", "--reduce": "--reducer"}
    steps = [f"{option}={sys.executable} words.py --step-num=0 {phase}" for option, phase in phases.items()]
    ours = mr("run", *steps, *DOCUMENTS[:2], "--name", "job")
    assert sorted(ours.stdout.splitlines()) == sorted(theirs.stdout.splitlines()) != []
    lines = sum(len(path.read_bytes().splitlines()) for path in DOCUMENTS[:2])
    assert mr.status("job")["counters"] == {"seen.lines": lines}


@pytest.mark.slow
def test_ten_thousand_sorted_files_merge_with_few_descriptors(mr):
    chance, lines = random.Random(0), []
    for number in range(10_000):
        lines += (some := sorted(f"{chance.random():.8f}\n" for _ in range(2)))
        mr.write(f"in/{number:05}", "".join(some))
    command = "run", "--merge", "echo $# >> calls; LC_ALL=C sort -m {in}", "in"
    done = mr(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    assert done.stdout == "".join(sorted(lines))
    assert all(2 <= int(width) <= 40 for width in take_calls(mr))
    mr.write("in/05000", "0\n")
    assert mr(*command).stdout.startswith("0\n") and len(take_calls(mr)) == 3


@pytest.mark.skipif(not shutil.which("pdfunite"), reason="needs poppler")
def test_pdfs_merge_in_order(mr):
    for number in range(7):
        mr.write(f"in/{number}.pdf", pdf(f"page{number}"))
    mr("run", "--merge", "pdfunite {in} {out} && [[ {out} = *.pdf ]]", "in", "--fan-in", 3, "-o", "all.pdf")
    text = subprocess.check_output(["pdftotext", mr.folder / "all.pdf", "-"], text=True)
    assert text.split() == [f"page{number}" for number in range(7)]


def test_a_merge_follows_a_map_and_one_file_is_copied(mr):
    mr.write("a", "3\n1\n"), mr.write("-b", "2\n")
    assert mr("run", "--map", "sort {}", "--merge", "sort -m {in}", "--", "a", "-b").stdout == "1\n2\n3\n"
    assert mr("run", "--merge", "cat {in}", "--", "a", "-b").stdout == "3\n1\n2\n"
    assert mr("run", "--merge", "false {in}", "a").stdout == "3\n1\n"


def test_a_failed_merge_names_its_shard_and_shows_stderr(mr):
    for name in "abcd":
        mr.write(f"in/{name}", name)
    mr.write("broken")
    merge = "if [ -e broken ] && grep -q c {in}; then echo bad file >&2; exit 2; fi; echo >> calls; cat {in}"
    done = mr("run", "--merge", merge, "in", "--fan-in", 2, "--name", "job", code=3)
    assert "/1" in done.stderr and "--merge exited with code 2: bad file" in done.stderr
    (mr.folder / "broken").unlink()
    assert mr("resume", "job").stdout == "abcd" and len(take_calls(mr)) == 3


def test_values_larger_than_a_workers_memory_stream_through(mr):
    mr.write("a"), mr.write("b")
    commands = "--map", "head -c 70000000 /dev/zero", "--merge", "cat {in}"
    mr("run", *commands, "a", "b", "--memory", "60M", "-o", "all.bin")
    assert (mr.folder / "all.bin").stat().st_size == 140_000_000
    shutil.rmtree(mr.folder)
