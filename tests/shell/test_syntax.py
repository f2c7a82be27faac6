"""Placeholders and scripts, on real bash but with no job."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mrtree.shell import streaming, syntax
from mrtree.shell.dependencies import Names
from mrtree.shell.parsing import parse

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
        ("sh -c 'printf %s '{}", "{}"),
        ("eval printf %s {}", "{}"),
        ("x=1; printf %s $x{} é{}", "1{}é{}"),
        ('printf %s "${unset_name:-{}}"', "{}"),
        ("printf %s {} | cat | (cat)", "{}"),
        ("cat <<END | cat\n$(printf %s {})\nEND", "{}\n"),
        ("case a in a|b) printf %s {};; esac", "{}"),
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
    assert sorted(Names(syntax.Script(command, 0)).scripts) == found


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("if yes | grep -q y; then echo a; else echo b; fi", "a"),
        ("if seq 9 | grep -q y; then echo a; else echo b; fi", "b"),
        ("if ! yes | cat | grep -m1 y >/dev/null; then echo b; else echo a; fi", "a"),
        ("yes 2>&1 | head -1 >/dev/null && echo a || echo b", "a"),
        ("true && yes 2>/dev/null | head -1 2>&1 | grep -q y && echo a", "a"),
        ("false && yes 2>/dev/null | head -1; echo $?", "1"),
        ("until yes | grep -q y; do echo b; break; done; echo a", "a"),
        ("has() { yes | grep -q $1; }; has y && echo a", "a"),
        ("x=$(yes | head -1) && echo $x", "y"),
        ("yes |& head -1 >/dev/null; echo $?", "0"),
        ("while echo y; do :; done | head -1 && echo a", "y a"),
        ("eval 'yes | head -1' && eval \"yes | head -1\" && echo a", "y y a"),
        ("set -e; if yes | grep -q y; then echo a; fi", "a"),
        ("if perl -e '$SIG{PIPE}=sub{die}; print qq(y\\n) while 1' | grep -q y; then echo a; fi", "a"),
        ("if (echo y; exit 3) | cat; then echo a; else echo $?; fi", "y 3"),
        ("false | yes | head -1; echo $?", "y 1"),
        ("time yes | head -1; echo $? $((1 | 2))", "y 0 3"),
        ("yes | # a comment\n cat | head -1; echo $?", "y 0"),
    ],
)
def test_a_producer_that_is_cut_off_has_not_failed(command, printed):
    script = syntax.with_variables(command)
    done = subprocess.run(["bash", "-o", "pipefail", "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == printed.split(), script


@pytest.mark.parametrize(
    "command",
    ["echo $(( {} ))", "(( {} > 1 ))", "[[ {} -gt 1 ]]", "let x={}", "echo ${x:{}}", "sh -c 'echo $(({}))'"],
)
def test_a_placeholder_in_arithmetic_is_known_as_one(command):
    assert parse("--map", command, ["{}"])[0].numbers == {"{}"}


@pytest.mark.parametrize(
    ("command", "is_plain"),
    [
        ("tool -c {} '' é \"a {}\"'*'", True),
        ("tool --name={/.}.txt", True),
        *((f"tool {it}", False) for it in ["*", "~", "$HOME", "{a,b}", "a > b", "a; b", "a | b", '"$(a)"']),
        *((it, False) for it in ["echo {}", "A=1 tool", "{} a", "time tool"]),
    ],
)
def test_a_plain_command_gets_the_arguments_that_bash_would_give_it(command, is_plain):
    parsed = parse("--map", command, ["{}", "{/.}"])[0]
    assert bool(parsed.words) == is_plain
    if is_plain:
        variables = {"MRTREE_INPUT": HOSTILE, "MRTREE_BASE_ROOT": "a b"}
        script = f"tool() {{ printf '%s\\0' tool \"$@\"; }}; {parsed.script}"
        printed = subprocess.check_output(["bash", "-c", script], env=os.environ | variables)
        words = ["".join(variables.get(piece, piece) for piece in word) for word in parsed.words]
        assert words == os.fsdecode(printed).split("\0")[:-1]


@pytest.mark.parametrize(
    ("command", "labels"),
    [
        ("echo \"$A\" ${B:-$C} $((D + 1)) '$E'", "variable A, variable B, variable C, variable D"),
        ("A=1; for B in x; do echo $A $B; done; read C; echo $C $RANDOM $1 $PARALLEL_SEQ", ""),
        ("A=${A:-1}; test -e x && B=1; (C=1); echo $B $C", "variable A, variable B, variable C"),
        ("if true; then A=1; else echo $A; fi", "variable A"),
        ("echo ${!POINTER} ~/x", "variable HOME, variable POINTER, variable WORD"),
        ("cat <<END\n$A\nEND", "variable A, program cat"),
        (
            "awk '{ print ENVIRON[\"WORD\"] }' | printenv A",
            "variable A, variable WORD, program awk, program printenv",
        ),
        ("sh -c 'cat $A'", "variable A, program cat, program sh"),
        ("timeout 5 env A=1 cat", "program cat, program env, program timeout"),
        ("$TOOL {}", "variable TOOL, program cat"),
        ("shout {}", "variable WORD, function shout, program tr"),
        ("wrapper {}", "variable INNER, program sort, program wrapper"),
        ("PATH=other:$PATH hidden", "variable PATH, program hidden, script other/hidden"),
        ("s=other/hidden; sh -e $s", "program sh, script other/hidden"),
        ("cp {} other/hidden; sh other/hidden", "program cp, program sh"),
    ],
)
def test_a_command_depends_on_what_it_names(command, labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"bin/wrapper": "#!/bin/sh\nsort $INNER $1", "other/hidden": "true"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    exported = {"POINTER": "WORD", "WORD": "x", "TOOL": "cat -n", "BASH_FUNC_shout%%": "() { tr a $WORD\n}"}
    for name, value in (exported | {"PATH": f"bin:{os.defpath}"}).items():
        monkeypatch.setenv(name, value)
    found = parse("--map", command, ["{}"])[1]
    assert ", ".join(it.label.removeprefix("the ") for it in found) == labels


@settings(max_examples=200)
@given(st.lists(st.text("a\t\r\n", max_size=4).map(str.encode)))
def test_lines_do_not_depend_on_how_output_arrives(chunks):
    lines = b"".join(chunks).splitlines()
    assert list(streaming.pairs(chunks)) == [line.partition(b"\t")[::2] for line in lines]
