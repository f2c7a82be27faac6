"""What programs and cron lines are written against. These lists may grow; nothing in them may change."""

import dataclasses
import inspect
import json
import tarfile
from pathlib import Path

import pytest
from support.cli import ROOT
from typer.main import get_command

import mrtree
from mrtree import errors, llm, reducers
from mrtree.cli.app import app
from mrtree.options import Options


def test_the_names():
    assert " ".join(mrtree.__all__) == (
        "Chunk File Incomplete Job MrtreeError Pool Result imap llm mapreduce reducers run scan source"
    )
    assert " ".join(reducers.__all__) == (
        "Reducer agg approx_distinct approx_quantiles collect count count_distinct distinct fields "
        "first last max mean median min most_common quantiles stats sum top"
    )
    assert " ".join(llm.__all__) == (
        "Agent Frame default_model extract from_list read_csv read_dir read_json read_parquet reducer tool"
    )
    assert all(hasattr(module, name) for module in (mrtree, reducers, llm) for name in module.__all__)
    assert callable(mrtree.map)  # which `import *` leaves out


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (
            mrtree.Job,
            "mapper reducer combiner each emits batch setup shared retries timeout concurrency rate tolerate "
            "max_workers encoding delimiter members columns sheet header names quote escape comment skip "
            "key_names depends env map_version",
        ),
        (mrtree.File, "path encoding"),
        (mrtree.run, "job inputs options"),
        (mrtree.mapreduce, "items mapper reducer combiner options"),
        (mrtree.scan, "items op options"),
        (mrtree.map, "f items chunksize options"),
        (mrtree.imap, "f items chunksize options"),
        (mrtree.Pool, "processes initializer initargs maxtasksperchild options"),
        (mrtree.Pool.map, "self func iterable chunksize options"),
        (reducers.Reducer, "prepare combine present"),
        (llm.reducer, "prompt settings"),
    ],
)
def test_the_parameters(function, parameters):
    assert [name for name in inspect.signature(function).parameters if name[0] != "_"] == parameters.split()


INPUT_FLAGS = (
    "--set --each --encoding --delimiter -m --manifest -0 --null --root --include --exclude --hidden --limit "
    "--batch --members --header --no-header --names --quote --escape --comment --skip --columns --sheet"
)
OUTPUT_FLAGS = "-o --output --format --top --allow-incomplete --shard-size --raw-cells"
RUN_FLAGS = (
    "--retries --timeout --memory --tolerate -j --workers --concurrency --rate --engine --address "
    "--api-base --token-budget --price --budget --progress -q --quiet --state-dir"
)
FLAGS = {
    "run": f"{INPUT_FLAGS} {OUTPUT_FLAGS} {RUN_FLAGS} --map --map-output --combine --reduce --merge "
    "--allow-empty --fan-in --leaf-size --split-size --name --depends --checksum --fresh --dry-run "
    "--model --context-tokens --model-option --reader --prune --stream --watch",
    "resume": f"{OUTPUT_FLAGS} {RUN_FLAGS} --keep-done",
    "check": INPUT_FLAGS,
    "status": "--json --state-dir",
    "result": f"{OUTPUT_FLAGS} --state-dir",
    "show": "--state-dir",
    "why": "--all --state-dir",
    "report": "-o --output --state-dir",
    "rm": "--state-dir",
    "gc": "--older-than -q --quiet --state-dir",
}


def test_the_flags_and_the_librarys_options():
    found = {
        name: {flag for param in command.params for flag in param.opts if flag.startswith("-")}
        for name, command in get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}
    spelled = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Options)}
    only_there = "--set --map --combine --reduce --merge --dry-run --progress --quiet --no-header"
    assert spelled == {flag for flag in found["run"] if flag.startswith("--")} - set(only_there.split())


def test_the_exit_codes():
    stops = errors.MrtreeError(), errors.UsageError(), errors.Incomplete("", "", []), errors.AlreadyRunning()
    signals = errors.Interrupted("", 2), errors.Interrupted("", 15)
    assert list(map(errors.exit_code, stops + signals)) == [1, 2, 3, 75, 130, 143]


def names(fields):
    return " ".join(fields)


def test_the_json_fields(mr):
    mr.write("a", "x"), mr.write("b", b"\xff")
    options = "--name", "job", "--progress", "json", "--allow-incomplete", "-o", "out.json"
    events = map(json.loads, mr("run", "wordcount", "a", "b", *options, code=3).stderr.splitlines())
    assert {it["event"]: names(list(it)[2:]) for it in events if it["event"] != "progress"} == {
        "started": "id stages workers",
        "listed": "inputs hidden",
        "stage": "stage name unit total bytes levels",
        "shard": "path state reused seconds",
        "failure": "shard input line error key traceback",
        "ended": "id state inputs reused failed tolerated rows depth seconds held_up_by counters",
        "error": "message exit_code",
    }
    status, [listed] = mr.status("job"), mr.status()
    assert names(listed) == "id state job folder started seconds inputs depth rows store_bytes error"
    assert names(status) == (
        f"{names(listed)} workers counters tallies tolerated lost_lines lost_bytes hosts output_pending "
        "held_up_by stages shards failures"
    )
    assert status["inputs"] == {"total": 2, "done": 1, "failed": 1, "reused": 0}
    assert names(status["stages"][0]) == "name unit total levels"
    assert names(status["failures"][0]) == "shard input line error key traceback tolerated"
    assert status["shards"] == [{"path": "/", "state": "failed", "children": 0, "items": 2}]
    missing = json.loads((mr.folder / "out.json.missing.json").read_text())
    assert (names(missing), missing["inputs"]) == ("id depth shards inputs failures", ["b"])


def test_version_and_completion(mr):
    version, kernel = mr("--version").stdout.splitlines()
    assert version == f"mrtree {mrtree.__version__}" and kernel.startswith("kernel: ")
    mr.write("a")
    mr("run", "wordcount", "a", "--name", "nightly", "--engine", "inline")
    asked = {"_MRTREE_COMPLETE": "complete_bash", "COMP_WORDS": "mrtree resume ni", "COMP_CWORD": "2"}
    assert mr(env=asked).stdout.split() == ["nightly"]


@pytest.mark.parametrize(
    "archive", sorted((ROOT / "tests/fixtures").glob("store-*.tar.xz")), ids=Path.name.fget
)
def test_a_store_of_each_released_format_opens_whole(mr, archive):
    """scripts/store_fixture.py makes one. Its job fails on the value 7 until the file `cured` exists."""
    with tarfile.open(archive) as files:
        files.extractall(mr.folder, filter="data")
    assert [(it["id"], it["state"]) for it in mr.status()] == [("whole", "complete"), ("half", "incomplete")]
    assert mr("result", "whole").stdout == (mr.folder / "whole.jsonl").read_text()
    assert "mapping 0" in mr("show", "whole", "/0/0").stdout
    assert [it["input"] for it in mr.status("half")["failures"]] == ["7"]
    mr.write("cured")
    for name, calls in ("whole", []), ("half", ["7"]):
        mr.write("calls")
        again = mr("run", "job.py", *range(12), "--name", name, "--leaf-size=3", "--fan-in=3")
        assert again.stdout == (mr.folder / "whole.jsonl").read_text()
        assert (mr.folder / "calls").read_text().split() == calls
