"""What makes a shell job run again, and its inputs that are not local files."""

import os
import sys
import zipfile

import pytest
from support.calls import take_calls
from support.cli import wait_for
from support.s3 import Server


def test_a_rerun_notices_variables_functions_and_programs_and_nothing_else(mr):
    mr.write("a", "x")
    env = {"WORD": "1", "BASH_FUNC_say%%": "() { echo $1 $INNER\n}", "INNER": "2", "OWN": "0"}
    env["PATH"] = f"{mr.folder}/early:{mr.folder}/bin:{os.environ['PATH']}"

    def program(path, word):
        mr.write(path, f"#!/bin/sh\necho {word}").chmod(0o755)

    def run(**changes):
        env.update(changes)
        command = "echo >> calls; OWN=4; say $WORD; label; echo $OWN"
        printed = mr("run", "--map", command, "--reduce", "cat; echo $LAST", "a", env=env).stdout
        return " ".join(printed.split()), len(take_calls(mr))

    program("bin/label", 3)
    assert run() == ("1 2 3 4", 1)
    assert run(OWN="9", UNNAMED="9", LAST="5") == ("1 2 3 4 5", 0)
    assert run(WORD="0") == ("0 2 3 4 5", 1)
    assert run(INNER="1") == ("0 1 3 4 5", 1)
    assert run(**{"BASH_FUNC_say%%": "() { yes 0 | head -1 && echo 1\n}"}) == ("0 1 3 4 5", 1)
    program("early/label", 2)
    assert run() == ("0 1 2 4 5", 1)


@pytest.mark.parametrize("inputs", [["in"], ["in/a.txt", "in/a.txt.out"]])
def test_map_output_never_replaces_an_input_that_the_job_did_not_write(mr, inputs):
    mr.write("in/a.txt", "data"), mr.write("in/a.txt.out", "precious")
    done = mr("run", "--map", "cat", "--map-output", "{}.out", *inputs, "--engine", "inline", code=2)
    assert "in/a.txt.out" in done.stderr and (mr.folder / "in/a.txt.out").read_text() == "precious"


def test_a_command_inherits_only_its_three_standard_descriptors(mr):
    mr.write("a")
    probe = "for fd in $(seq 3 40); do { true >&$fd; } 2>/dev/null && echo $fd; done; echo end"
    assert mr("run", "--map", probe, "a").stdout.split() in (
        ["end"],
        ["10", "end"],
    )  # bash saves stderr as 10


def test_a_member_is_a_local_copy_that_is_removed_after_the_call(mr):
    with zipfile.ZipFile(mr.folder / "a.zip", "w") as archive:
        archive.writestr("d/x y.txt", "2\n")
        archive.writestr("z.txt", "1\n")
    command = "echo {} >> calls; cat {}; basename {}; echo {.}"
    printed = mr("run", "--map", command, "a.zip", "--members").stdout
    assert printed.splitlines() == ["2", "x y.txt", "a.zip/d/x y", "1", "z.txt", "a.zip/z"]
    assert [os.path.exists(copy) for copy in take_calls(mr)] == [False, False]
    assert mr("run", "--merge", "sort -m {in}", "a.zip", "--members").stdout == "1\n2\n"


@pytest.mark.slow
def test_objects_are_copied_or_piped_and_are_polled_by_watch(mr):
    pytest.importorskip("s3fs"), pytest.importorskip("moto")
    server = Server()
    try:
        mr.env = {name: it for name, it in mr.env.items() if not name.startswith("AWS_")} | server.env
        bucket = server.new_bucket("shell")
        server.put(f"{bucket}/in/a.txt", "one\n")
        printed = mr("run", "--map", "cat; echo $mapreduce_map_input_file", f"{bucket}/in/").stdout
        assert printed.split() == ["one", f"{bucket}/in/a.txt"]
        mr.start("run", "--map", "cat {}", f"{bucket}/in/", "-o", "out", "--watch", "-q")
        wait_for((output := mr.folder / "out").exists)
        server.put(f"{bucket}/in/b.txt", "two\n")
        wait_for(lambda: output.read_text() == "one\ntwo\n")
    finally:
        mr.close()
        server.close()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--map", "head -n {1} {2}", "--map-output", "{2}", ":::", "1", ":::", "data"],
        ["--map", "wc -l < {}", ":::", "./data", "-o", "data"],
        ["--map", "echo {}", "::::", "data", "-o", "data"],
        ["--map", "echo {}", "--each=value", "-m", "data", "-o", "data"],
    ],
)
def test_no_output_replaces_a_file_that_a_sweep_or_a_manifest_reads(mr, arguments):
    data = mr.write("data", "1\n2\n")
    assert "replace" in mr("run", *arguments, code=2).stderr and data.read_text() == "1\n2\n"


@pytest.mark.parametrize(
    ("edited", "arguments"),
    [
        ("bin/program", ["{1}", ":::", "program"]),
        ("bin/library.sh", ["bin/wrapper", "bin/wrapper"]),
        ("module.py", [f"{sys.executable} -B -m module", "bin/wrapper"]),
    ],
)
def test_a_rerun_notices_code_that_is_named_indirectly(mr, edited, arguments):
    mr.write("bin/wrapper", '#!/bin/sh\n. "$(dirname "$0")/library.sh"').chmod(0o755)
    env = {"PATH": f"{mr.folder}/bin:{os.environ['PATH']}"}
    for word in "1", "22":
        mr.write(edited, f"print({word})" if edited.endswith(".py") else f"#!/bin/sh\necho {word}").chmod(
            0o755
        )
        assert mr("run", "--map", *arguments, env=env).stdout == f"{word}\n"


def test_lines_that_go_straight_to_a_reducer_lose_the_zeros_of_copytruncate(mr):
    mr.write("log", bytes(5) + b"4\n4\n")
    assert mr.pairs("run", "--reduce", "count", "log") == [("4", 2)]
