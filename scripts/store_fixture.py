"""Write tests/fixtures/store-N.tar.xz, for the present store format. Do so once for each format."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from mrtree.store.opening import FORMAT

ARCHIVE = Path(__file__).parent.parent / "tests" / "fixtures" / f"store-{FORMAT}.tar.xz"
JOB = """\
import os, time
from mrtree import Job, reducers

def mapper(value):
    with open("calls", "a") as calls:
        print(value, file=calls)
    print("mapping", value)
    time.sleep(0.02 * (value == "6"))
    if value == "7" and not os.path.exists("cured"):
        raise ValueError
    return [("floats", int(value) / 7), ("ints", int(value)), *[("many", 1)] * 7000]

every = reducers.fields(stats=reducers.stats, median=reducers.median, distinct=reducers.distinct)
job = Job(mapper, every, each="value").then(Job(lambda *row: [row], lambda key, values: values))
"""


def run(folder: Path, name: str, *options: str) -> int:
    command = [sys.executable, "-m", "mrtree", "run", "job.py", *map(str, range(12)), "--state-dir=.state"]
    return subprocess.call([*command, "--leaf-size=3", "--fan-in=3", "--name", name, *options], cwd=folder)


if __name__ == "__main__":
    if ARCHIVE.exists():
        sys.exit(f"{ARCHIVE} exists, and later releases must open it as it is")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.py").write_text(JOB)
        (folder / "cured").touch()
        assert run(folder, "whole", "-o", "whole.jsonl") == 0
        (folder / "cured").unlink()
        assert run(folder, "half") == 3
        ARCHIVE.parent.mkdir(exist_ok=True)
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for name in "job.py", "whole.jsonl", ".state":
                archive.add(folder / name, name, filter=lambda it: None if "lock.mdb" in it.name else it)
