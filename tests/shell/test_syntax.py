"""Placeholders and scripts, on real bash but with no job."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mrtree.shell import streaming, syntax
from mrtree.shell.scripts import scripts

HOSTILE = "a b  'c' \"d\" $(touch hit) `touch hit` $HOME * \\ [x] ;\n\x1b[31m \udcff"


@pytest.mark.parametrize(
    ("command", "around"),
    [
        ("printf %s {}", "{}"),
        ("printf %s '<{}>'", "<{}>"),
        ('printf %s "<{}>"', "<{}>"),
        ("printf %s $'\\'{}\\t'", "'{}\t"),
        ('printf %s "it\'s {}"', "it's {}"),
        ('printf %s "\\"{}"', '"{}'),
        ('printf %s "$(printf %s {})"', "{}"),
        ("printf %s \"$(printf %s '{}') {}\"", "{} {}"),
        ('printf %s "`printf %s {}`"', "{}"),
        ("(printf %s 'a$'{})", "a${}"),
        ("sh -c 'printf %s {}'", "{}"),
        ("bash -ec 'printf %s \"<{}>\"'", "<{}>"),
        ('sh -c "printf %s {}"', "{}"),
        ("sh -c \"printf %s '<{}>'\"", "<{}>"),
        ('sh -c "printf %s \\"<{}>\\""', "<{}>"),
        ("eval 'printf %s {}'", "{}"),
        ("bash --norc -o pipefail -c 'printf %s {}'", "{}"),
        ("# it's a comment\nprintf %s {} # {}", "{}"),
        ("cat <<END\nit's {}\nEND\nprintf %s {}", "it's {}\n{}"),
    ],
)
def test_a_name_stays_one_word_of_text_in_any_quotes(command, around, tmp_path):
    env = os.environ | {"MRTREE_INPUT": HOSTILE}
    script = syntax.with_variables(command)
    done = subprocess.run(["bash", "-c", script], env=env, cwd=tmp_path, capture_output=True)
    assert os.fsdecode(done.stdout) == around.replace("{}", HOSTILE)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["echo ${#}", "find . -exec ls \\{} +", "awk '{print $1}'", "a{1}"])
def test_other_braces_are_left_alone(command):
    assert syntax.with_variables(command) == command


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("awk -f rules {}", ["rules"]),
        ("cat {} | LC_ALL=C grep -F -f rules", ["rules"]),
        ("python3 -u a.py --mapper", ["a.py"]),
        ("python rules", ["rules"]),
        ("./rules {}", ["./rules"]),
        ("env A=1 tool {}", ["tool"]),
        ('echo "$(python a.py)"; timeout 5 awk -f rules', ["a.py", "rules"]),
        ("cd . && sh rules", ["./rules"]),
        ("sh -c 'sed -f rules'", ["rules"]),
        ("echo {} >> rules; cat {} > a.py; rm -f rules; tee -a a.py; cc -o tool", []),
    ],
)
def test_scripts_are_those_that_a_command_reads(command, found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "rules", "a.py", "tool":
        (tmp_path / name).write_text("#!/bin/sh\n" * (name == "tool"))
    (tmp_path / "tool").chmod(0o755)
    assert scripts(command) == found


@settings(max_examples=200)
@given(st.lists(st.text("a\t\r\n", max_size=4).map(str.encode)))
def test_lines_do_not_depend_on_how_output_arrives(chunks):
    lines = b"".join(chunks).splitlines()
    assert list(streaming.pairs(chunks)) == [line.partition(b"\t")[::2] for line in lines]
