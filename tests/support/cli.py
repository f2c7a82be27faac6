"""The real command, run in a scratch folder with a store of its own."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_data"
COMMAND = [sys.executable, "-m", "mrtree"]


def wait_for(condition, seconds=60):
    """The first true value of `condition()`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


class Mrtree:
    def __init__(self, folder):
        self.folder = folder
        self.state = folder / ".state"
        self.env = os.environ | {"MRTREE_STATE_DIR": str(self.state)}
        self._started = []

    def write(self, name, content=""):
        """Text is dedented; bytes are written as they are."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def _popen_options(self, env, options):
        return {"cwd": self.folder, "env": self.env | (env or {}), "errors": "surrogateescape"} | options

    def __call__(self, *args, code=0, env=None, prefix=(), **options):
        """Run to the end, which must be with exit code `code`, unless that is None."""
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        options = self._popen_options(env, options)
        done = subprocess.run([*prefix, *COMMAND, *map(str, args)], capture_output=True, **options)
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stderr}"
        return done

    def start(self, *args, env=None, **options):
        """Run in the background. It is killed when the test ends."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([*COMMAND, *map(str, args)], **self._popen_options(env, pipes | options))
        self._started.append(process)
        return process

    def pairs(self, *args, **options):
        """The (key, value) rows that a command prints."""
        rows = map(json.loads, self(*args, **options).stdout.split("\n")[:-1])
        return [(row["key"], row["value"]) for row in rows]

    def status(self, *id):
        return json.loads(self("status", *id, "--json").stdout)

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
