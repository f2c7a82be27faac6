import gzip
import os
import shutil
import subprocess

import pytest
from support.calls import take_calls
from support.cli import wait_for

NAMES = [
    "a.txt",
    "a b.tar.gz",
    ".bashrc",
    "d.x/plain",
    "d.x/.hid",
    'it\'s "q"',
    "$(touch hit)",
    "[x]*",
    "l\nb",
]


def numbered(mr, count):
    for number in range(count):
        mr.write(f"in/{number:02}.txt", f"{number}\n")


@pytest.mark.skipif(not shutil.which("parallel"), reason="needs GNU parallel")
def test_every_placeholder_gives_the_bytes_of_parallel(mr):
    for name in NAMES:
        mr.write(name)
    command = "printf '<%s>' {} {.} {/} {//} {/.} {#}"
    theirs = subprocess.run(["parallel", "-0k", command, ":::", *NAMES], cwd=mr.folder, capture_output=True)
    assert mr("run", "--map", command, *NAMES).stdout == theirs.stdout.decode() != ""


def test_any_name_is_a_file_to_the_command(mr):
    names = [*NAMES, "-n", "--help", "\x1b[31m", os.fsdecode(b"\xff"), "-"]
    for number, name in enumerate(names):
        mr.write(name, f"{number},")
    done = mr("run", "--map", "cat {} \"{}\" '{}'", "-0", "-m", "-", input="\0".join(names))
    assert done.stdout == "".join(f"{number}," * 3 for number in range(len(names)))
    assert not (mr.folder / "hit").exists()


@pytest.mark.parametrize("how", [("-j", 2), ("--concurrency", 3)])
def test_a_slot_is_held_by_one_call_at_a_time(mr, how):
    numbered(mr, 12)
    done = mr("run", "--map", "mkdir slot{%} && sleep 0.05 && rmdir slot{%} && echo $(({%} + 0))", "in", *how)
    assert len(done.stdout.split()) == 12 and set(map(int, done.stdout.split())) <= {*range(1, how[1] + 1)}


def test_with_no_placeholder_the_item_is_on_stdin(mr):
    mr.write("a.gz", gzip.compress(b"packed\n" * 100_000))
    mr.write("t.csv", "n\n1\n2\n3\n")
    mr.write("urls", "x/1\ny/2\n")
    assert mr("run", "--map", "uniq -c | xargs", "a.gz").stdout == "100000 packed\n"
    assert mr("run", "--map", "head -n 1", "a.gz").stdout == "packed\n"
    chunks = mr("run", "--map", "xargs", "t.csv", "--each", "chunk", "--split-size", 4)
    assert chunks.stdout == "n 1 2\nn 3\n"
    assert mr("run", "--map", "tr 1 -", "t.csv", "--each", "line").stdout == "n\n-\n2\n3\n"
    assert mr("run", "--map", "echo {/}", "-m", "urls", "--each", "value").stdout == "1\n2\n"


def test_long_lines_never_interleave(mr):
    for letter in "abcdef":
        mr.write(f"in/{letter}")
    done = mr("run", "--map", "for _ in 1 2; do head -c 1100000 /dev/zero | tr '\\0' {/}; echo; done", "in")
    assert done.stdout.split() == [letter * 1_100_000 for letter in "aabbccddeeff"]


def test_each_way_to_fail_costs_only_its_input(mr):
    cases = {
        "exit": ("echo half; echo why >&2; exit 4", "exited with code 4: why"),
        "pipe": ("false | cat", "exited with code 1"),
        "signal": ("kill -SEGV $$", "killed by SIGSEGV"),
        "hang": ("sleep 600", "timed out after 3s"),
        "missing": ("no-such-program", "exited with code 127: "),
    }
    for name, (script, _) in cases.items():
        mr.write(f"in/{name}", script)
    mr.write("in/sound", "echo sound")
    done = mr("run", "--map", "echo {} >> calls; . {}", "in", "--timeout", 3, "--name", "job", code=3)
    assert not done.stdout and "why" in done.stderr
    errors = {it["input"]: it["error"] for it in mr.status("job")["failures"]}
    assert len(errors) == 5 and all(errors[f"in/{it}"].startswith(cases[it][1]) for it in cases)
    take_calls(mr)
    for name in cases:
        mr.write(f"in/{name}", f"echo {name}")
    assert mr("resume", "job").stdout.split() == sorted([*cases, "sound"])
    assert sorted(take_calls(mr)) == sorted(f"in/{name}" for name in cases)


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("yes | head -n 1", None),
        ("true && yes | cat | head -n 1", None),
        ("false | yes | head -n 1", "exited with code 1"),
        ("yes | head -n 1 && true", None),
        ("set -e; yes | head -n 1; echo more", "the rest was skipped"),
    ],
)
def test_only_being_cut_off_is_forgiven(mr, command, error):
    mr.write("a")
    done = mr("run", "--map", command, "a", "--engine", "inline", code=1 if error else 0)
    assert error in done.stderr if error else done.stdout == "y\n"


def test_a_time_out_among_concurrent_calls_kills_its_command(mr):
    mr.write("in/a", "sh -c 'sleep 2; touch survived'; true")
    mr.write("in/b", "sleep 0.1")
    options = "--concurrency", 2, "--timeout", 1, "--retries", 2
    assert "timed out" in mr("run", "--map", ". {}", "in", *options, code=3).stderr
    assert not (mr.folder / "survived").exists()


def test_a_script_is_in_the_fingerprint_and_a_written_file_is_not(mr):
    numbered(mr, 3)
    command = "run", "--map", "echo {} >> calls; sleep 0.01; awk -f twice.awk {}", "in"
    mr.write("twice.awk", "{ print $1 * 2 }")
    assert mr(*command).stdout == mr(*command).stdout == "0\n2\n4\n"
    assert len(take_calls(mr)) == 3
    mr.write("in/0.txt", "9\n")
    assert mr(*command).stdout == "18\n0\n2\n4\n" and take_calls(mr) == ["in/0.txt"]
    mr.write("twice.awk", "{ print $1 $1 }")
    assert mr(*command).stdout == "99\n00\n11\n22\n"


def test_a_number_is_not_reused_after_an_insertion(mr):
    numbered(mr, 2)
    command = "run", "--map", "sleep 0.01; echo {#} {/.}", "in"
    mr(*command)
    mr.write("in/0.txt")
    assert mr(*command).stdout == "1 0\n2 00\n3 01\n"


@pytest.mark.parametrize("command", ["cat {}", "cp {} {out}; echo noise"])
def test_kept_outputs_are_made_again_if_missing_and_are_never_inputs(mr, command):
    numbered(mr, 3)
    run = "run", "--map", f"echo {{}} >> calls; sleep 0.01; {command}", "--map-output", "{//}/new/{/}", "in"
    assert mr(*run).stdout == ""
    take_calls(mr)
    (mr.folder / "in/new/01.txt").unlink()
    mr(*run)
    assert take_calls(mr) == ["in/01.txt"]
    made = {path.name: path.read_text() for path in (mr.folder / "in/new").iterdir()}
    assert made == {"00.txt": "0\n", "01.txt": "1\n", "02.txt": "2\n"}


def test_a_kept_output_that_another_job_replaced_is_made_again(mr):
    mr.write("a", "x")
    for word in "one", "other", "one":
        mr("run", "--map", f"echo {word}", "--map-output", "{}.out", "a", "--engine", "inline")
        assert (mr.folder / "a.out").read_text() == f"{word}\n"


def test_a_name_is_never_evaluated_as_arithmetic(mr):
    done = mr("run", "--map", "echo $(( {} + 1 ))", "--each=value", "4", "x[$(touch hit)]", "--tolerate=1")
    assert done.stdout == "5\n" and not (mr.folder / "hit").exists()


def test_a_kept_output_is_whole_or_absent(mr):
    mr.write("a.txt")
    mr.write("block")
    command = "echo half; touch started; while [ -e block ]; do sleep 0.02; done; echo rest # {}"
    process = mr.start("run", "--map", command, "--map-output", "out/{/}", "a.txt", "--name", "job")
    wait_for((mr.folder / "started").exists)
    process.kill()
    process.wait()
    assert not (mr.folder / "out/a.txt").exists()
    (mr.folder / "block").unlink()
    mr("resume", "job")
    assert {it.name: it.read_text() for it in (mr.folder / "out").iterdir()} == {"a.txt": "half\nrest\n"}


@pytest.mark.parametrize(
    ("options", "told"),
    [
        (["--map", "cat", "--map-output", "out/{/}"], "for both a/x and b/x"),
        (["--map", "cat", "--map-output", "{}"], "would replace the input a/x"),
        (["--map", "cat", "--map-output", "out"], "must differ for each input"),
        (["--map-output", "{}.out"], "needs --map"),
        (["--map", "cat {in}"], "{in} means nothing in this --map"),
        (["--map", "cat {}", "--each", "chunk"], "{} means nothing"),
        (["--map", "cat", "--each", "record"], "--each chunk"),
        (["--map", "cat", "--encoding", "cp1252"], "--encoding needs"),
        (["--map", "cat", "--top", "3"], "--top is for keys and values"),
        (["--merge", "sh -c 'cat {in}'"], "cannot stand inside quotes"),
        (["--merge", "sort -m"], "needs {in}"),
        (["--merge", "cat {in}", "--reduce", "sum"], "cannot go with"),
        (["--combine", "cat", "--reduce", "sum"], "combines by itself"),
        (["--reduce", "top"], "top(3)"),
    ],
)
def test_what_cannot_work_is_refused_by_name(mr, options, told):
    mr.write("a/x"), mr.write("b/x")
    assert told in mr("run", *options, "a", "b", "--engine", "inline", code=2).stderr
