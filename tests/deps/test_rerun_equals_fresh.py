"""The rule behind all reuse: after any sequence of edits, a rerun gives the same bytes as --fresh.

Each test walks one job through every kind of edit in a seeded order. MRTREE_TEST_SEEDS=N tries N orders.
"""

import gzip
import os
import random
import shutil
import signal

import pytest

SEEDS = range(int(os.environ.get("MRTREE_TEST_SEEDS", 1)))

PYTHON_JOB = """
import importlib, os, signal, time
from pathlib import Path
from mrtree import Job, reducers, source
import helper

def job(reads: str, scale: int = 1):
    def value(text):
        if os.path.exists("victim") and "kill" in text:
            os.kill(int(Path("victim").read_text()), signal.SIGKILL)
        assert "bad" not in text and not ("flaky" in text and os.path.exists("outage"))
        time.sleep(0.005 * ("slow" in text))
        rules = importlib.import_module("rules_" + "x")
        return [text, EDIT, helper.VALUE, rules.VALUE, Path("table").read_text(), os.environ["WORD"], scale]

    def of_file(file):
        text = file.text
        # Only some calls ask, so that results with and without the name share a store.
        yield "rows", [*value(text), file.name if "name" in text else source().root if "root" in text else ""]

    def of_line(line):
        where = source()
        asked = [getattr(where, field) for field in ("name", "line", "root") if field in line]
        yield "rows", [*value(line), *asked]

    mapper = of_file if reads == "file" else of_line
    return Job(mapper, reducers.collect, each=reads, depends=["table"], env=["WORD"])
"""
SHELL_COMMAND = 'label "$WORD" < {} && greet && sh script.sh && cat table && echo {/}'
LABEL = """#!/bin/sh
text=$(gzip -cdf)
case $text in *kill*) [ -e victim ] && kill -9 "$(cat victim)";; esac
case $text in *bad*) exit 1;; *flaky*) [ -e outage ] && exit 1;; esac
echo "$text" "$1" """
WORDS = ["plain"] * 6 + ["slow", "slow", "slow name", "name", "line", "root", "slow root"]


class World:
    """A job with all that it depends on. Each `edit_` method changes one thing."""

    def __init__(self, mr, kind, chance):
        self.mr, self.kind, self.chance = mr, kind, chance
        self.folder, self.edits, self.options, self.outside = "in", 0, {}, 0
        self.env = {"WORD": "0", "PATH": f"{mr.folder}/bin:{os.environ['PATH']}"}
        for name in "code", "helper", "computed_import", "depends":
            getattr(self, f"edit_{name}")()
        for _ in range(7):
            self.edit_new_input()

    def fresh_number(self):
        self.edits += 1
        return self.edits

    def text(self):
        return "".join(
            f"{self.chance.choice(WORDS)} {self.chance.randrange(10)}\n"
            for _ in range(self.chance.randint(1, 4))
        )

    def some_input(self):
        return self.chance.choice(self.inputs())

    def inputs(self):
        return sorted(path for path in (self.mr.folder / self.folder).iterdir() if not path.is_symlink())

    def plain_input(self):
        path = self.some_input()
        if path.read_bytes().startswith(b"\x1f\x8b"):
            path.write_bytes(gzip.decompress(path.read_bytes()))
            return path.rename(path.with_suffix(""))
        return path

    def new_path(self):
        return self.mr.folder / self.folder / f"{self.chance.randrange(100):02}-{self.fresh_number()}"

    def edit_new_input(self, text=None):
        return self.mr.write(self.new_path(), text or self.text())

    def edit_in_disguise(self):
        path = self.plain_input()
        before, text = path.stat(), path.read_text()
        path.write_text(text[:-2] + f"{(int(text[-2]) + 1) % 10}\n")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def edit_append(self):
        with self.plain_input().open("a") as file:
            file.write(self.text())

    def edit_prepend(self):
        path = self.plain_input()
        path.write_text("plain 1\n" * 2 + path.read_text())

    def edit_remove(self):
        self.some_input().unlink()

    def edit_rename(self):
        for path in self.inputs():
            path.rename(path.with_name(f"r{path.name}"))

    def edit_swap_names(self):
        a, b = self.plain_input(), self.plain_input()
        if a != b:
            a.rename(aside := self.mr.folder / "aside"), b.rename(a), aside.rename(b)

    def edit_copy(self):
        shutil.copy(self.plain_input(), self.new_path())

    def edit_compress(self):
        path = self.plain_input()
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()

    def edit_move_folder(self):
        moved = f"moved-{self.fresh_number()}"
        (self.mr.folder / self.folder).rename(self.mr.folder / moved)
        self.folder = moved

    def edit_link(self):
        """Point a link at another file of the same size and mtime."""
        self.outside += 1
        target = self.mr.write(f"outside/{self.outside}", f"plain {self.outside % 10}\n")
        os.utime(target, (0, 0))
        (link := self.mr.folder / self.folder / "link").unlink(missing_ok=True)
        link.symlink_to(target)

    edit_link_again = edit_link

    def edit_code(self):
        self.mr.write("job.py", f"{PYTHON_JOB}\nEDIT = {self.fresh_number()}")
        self.mr.write("script.sh", f"echo {self.edits}")

    def edit_helper(self):
        self.mr.write("helper.py", f"VALUE = {self.fresh_number()}")
        self.env["BASH_FUNC_greet%%"] = f"() {{ echo {self.edits}; }}"

    def edit_computed_import(self):
        self.mr.write("rules_x.py", f"VALUE = {self.fresh_number()}")
        self.mr.write("bin/label", f"{LABEL}{self.edits}").chmod(0o755)

    def edit_depends(self):
        self.mr.write("table", f"{self.fresh_number()}\n")

    def edit_variable(self):
        self.env["WORD"] = str(self.fresh_number())

    def edit_options(self):
        choices = {"--leaf-size": [1, 3], "--fan-in": [2, 3], "-j": [1, 3]}
        self.options = {name: self.chance.choice(values) for name, values in choices.items()}
        if self.kind != "shell":
            self.options["--set"] = f"scale={self.fresh_number()}"

    def edit_tolerated_failure(self):
        self.edit_new_input("plain 1\nbad 2\nname 3\n")

    def edit_outage_and_resume(self):
        self.edit_new_input("flaky 1\n")
        outage = self.mr.write("outage")
        self.mr(*self.command(), "--name=job", "--tolerate=50%", env=self.env)
        outage.unlink()
        self.mr("resume", "job", env=self.env)

    def edit_kill(self):
        self.edit_new_input(f"slow 1\nkill {self.fresh_number() % 10}\n")
        self.edit_depends()
        run = ["bash", "-c", 'echo $$ >victim; exec "$@"', "bash"]
        assert (
            self.mr(*self.command(), "--name=job", env=self.env, prefix=run, code=None).returncode
            == -signal.SIGKILL
        )
        (self.mr.folder / "victim").unlink()

    def command(self):
        if self.kind == "shell":
            job = "--map", SHELL_COMMAND, "--depends=table"
        else:
            job = "job.py", f"--set=reads={self.kind}", *["--split-size=16"] * (self.kind == "line")
        return "run", *job, self.folder, "-q", *(word for option in self.options.items() for word in option)

    def check(self, history):
        again = self.mr(*self.command(), "--tolerate=50%", "--name=job", env=self.env).stdout
        fresh = self.mr(*self.command(), "--tolerate=50%", "--name=new", "--fresh", env=self.env).stdout
        assert again == fresh and len(again) > 100, history


EDITS = sorted(name for name in vars(World) if name.startswith("edit_"))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [pytest.param("file", marks=pytest.mark.slow), "line", "shell"])
def test_a_rerun_gives_the_same_bytes_as_fresh(mr, kind, seed):
    chance = random.Random(f"{kind} {seed}")
    world, history = World(mr, kind, chance), []
    world.check(history)
    for name in chance.sample(EDITS, len(EDITS)):
        getattr(world, name)()
        history.append(name)
        world.check(history)
