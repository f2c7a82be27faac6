"""`:::` and its relatives, compared with GNU parallel."""

import shlex
import shutil
import subprocess

import pytest
from support.calls import take_calls

SHOW = "printf '<%s>'"


@pytest.mark.skipif(not shutil.which("parallel"), reason="needs GNU parallel")
@pytest.mark.parametrize(
    ("command", "sources"),
    [
        (f"{SHOW} {{2}} {{1}} {{-1}} {{#}}", "::: b a ::: 1 2 3"),
        (f"{SHOW} {{1.}} {{1/}} {{1//}} {{1/.}} {{.}} x{{}}y", "::: d/a.tar.gz .rc ::: 'x y.z' \"it's\""),
        (SHOW, "::: a a '' - '#' '$(touch hit)' '*' -1 -.5"),
        (f"{SHOW} {{3}} {{}}", "::: a b c :::+ 1 2 ::: x y"),
        ("echo", ":::: lines lines ::::+ other"),
        ("basename {2} {1}", "::: .x :::: other :::+ p q"),
    ],
)
def test_a_sweep_gives_the_bytes_of_parallel(mr, command, sources):
    mr.write("lines", "one\n\ntwo words\n"), mr.write("other", "é.x\nlast")
    words = shlex.split(sources)
    theirs = subprocess.run(["parallel", "-k", command, *words], cwd=mr.folder, capture_output=True)
    assert mr("run", "--map", command, *words, "-q").stdout == theirs.stdout.decode() != ""


def test_only_new_combinations_and_those_of_a_changed_file_run(mr):
    mr.write("a", "1"), mr.write("b", "2")
    run = "run", "--map", "echo {1}{2} >> calls; sleep 0.01; cat {1}; echo {2}", ":::", "a", "b", ":::", "x"
    assert mr(*run).stdout.split() == ["1x", "2x"] and len(take_calls(mr)) == 2
    assert mr(*run, "y").stdout.split() == ["1x", "1y", "2x", "2y"]
    assert sorted(take_calls(mr)) == ["ay", "by"]
    mr.write("b", "3")
    assert mr(*run, "y").stdout.split() == ["1x", "1y", "3x", "3y"]
    assert sorted(take_calls(mr)) == ["bx", "by"]


def test_a_failed_combination_is_named_and_resumed(mr):
    command = "test {1} = a -o -e mended && echo {1} {2}"
    run = "run", "--map", command, "--map-output", "out/{1}-{2/.}", "--name", "job"
    assert "b d/1.x" in mr(*run, ":::", "a", "b", ":::", "d/1.x", code=3).stderr
    mr.write("mended")
    mr("resume", "job")
    made = {path.name: path.read_text() for path in (mr.folder / "out").iterdir()}
    assert made == {"a-1": "a d/1.x\n", "b-1": "b d/1.x\n"}


def test_numbered_braces_are_left_alone_without_a_sweep(mr):
    assert mr("run", "--map", "echo {1} {}", "--each", "value", "a", "--engine", "inline").stdout == "{1} a\n"


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("--map 'echo {3}' ::: a ::: b", "only 2"),
        ("--map echo x ::: a", "before the first :::"),
        ("--map echo ::: a :::", "no values"),
        ("--map echo :::+ a", "there is none"),
        ("--map echo ::: a --each line", "--each line"),
        ("--map echo ::: a --include a", "--include"),
        ("wordcount ::: a", "needs --map"),
        ("--map echo --batch 2 ::: a", "--batch"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(mr, arguments, told):
    assert told in mr("run", *shlex.split(arguments), "--engine", "inline", code=2).stderr
