"""Write tests/fixtures/upgrade-1.tar.xz: jobs that release 0.1 finished, failed or was killed in.

    python scripts/upgrade_fixture.py PATH/TO/RELEASE-0.1/bin/mrtree

The jobs map values, or files with --checksum, since a file's ctime cannot be put in an archive.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ARCHIVE = Path(__file__).parent.parent / "tests" / "fixtures" / "upgrade-1.tar.xz"
JOB = """\
import os, signal, time
from mrtree import Job, reducers, source

def slow(text):
    with open("calls", "a") as calls:
        print(text.split()[0], file=calls)
    time.sleep(0.02)
    if text.split()[0] == "50" and not os.path.exists("cured"):
        time.sleep(1)
        os.kill(int(open("pid").read()), signal.SIGKILL)
        time.sleep(60)
    return [("sum", sum(map(int, text.split())))]

values = Job(slow, reducers.sum, each="value")
files = Job(lambda file: slow(file.text), reducers.sum)
lines = Job(lambda line: source() and slow(line), reducers.sum, each="line")
chunks = Job(lambda chunk: slow(chunk.text), reducers.sum, each="chunk")
"""
SHELL = 'echo {} >>calls; [ {} != 3 -o -e cured ] && echo "$WORD" {}'
RUNS = {
    "values": ["job.py:values", *map(str, range(60))],
    "files": ["job.py:files", "in", "--checksum"],
    "lines": ["job.py:lines", "numbers"],
    "chunks": ["job.py:chunks", "numbers", "--split-size=3"],
    "shell": ["--each=value", "--map", SHELL, "--map-output", "out/{}.txt", *"12345"],
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("job.py").write_text(JOB)
        Path("in").mkdir()
        for number in range(60):
            Path(f"in/{number:02}").write_text(str(number))
        Path("numbers").write_text("".join(f"{number}\n" for number in range(10, 60)))
        for name, words in RUNS.items():
            command = [sys.argv[1], "run", *words, "-j1", "--name", name, "--state-dir=.state"]
            subprocess.run(["sh", "-c", 'echo $$ >pid; exec env WORD=old "$@"', "sh", *command])
        times = {str(path): path.stat().st_mtime_ns for path in Path("out").iterdir()}
        Path("about.json").write_text(json.dumps({"folder": os.getcwd(), "runs": RUNS, "mtimes": times}))
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for name in "about.json", "job.py", "in", "numbers", "out", ".state":
                archive.add(name, filter=lambda it: None if it.name.endswith(("lock.mdb", "scratch")) else it)
