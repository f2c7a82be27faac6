"""After the real logrotate has rotated a log, only its new lines are mapped."""

import os
import shutil
import subprocess

import pytest
from support.calls import NOTE_CALL, take_calls

LOGROTATE = shutil.which("logrotate", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
JOB = """
from mrtree import Job, reducers
job = Job(lambda line: note_call(line) or [("sum", int(line))], reducers.sum, each="line")
"""
LINES = 400  # a day


@pytest.mark.skipif(not LOGROTATE, reason="needs logrotate")
@pytest.mark.parametrize("settings", ["create", "copytruncate", "create\ndelaycompress", "create\ndateext"])
def test_only_new_lines_are_mapped_and_a_failure_has_the_present_name(mr, settings):
    mr.write("job.py", NOTE_CALL + JOB)
    log, total = mr.write("logs/access.log", "bad\n"), 0
    log.parent.chmod(0o755)
    for day in range(4):
        numbers = range(day * LINES, (day + 1) * LINES)
        with log.open("a") as file:
            file.writelines(f"{number:09}\n" for number in numbers)
        total += sum(numbers)
        assert mr.pairs("run", "job.py", "logs", "--name=job", "--split-size=1K", "--tolerate=1") == [
            ("sum", total)
        ]
        assert sorted(int(it) for it in take_calls(mr) if it != "bad") == list(numbers)
        [failure] = mr.status("job")["failures"]
        assert (
            failure["line"] == 1
            and subprocess.check_output(["gzip", "-cdf", failure["input"]], cwd=mr.folder)[:3] == b"bad"
        )
        config = mr.write(
            "rotate.conf", f"{log} {{\nrotate 9\ncompress\n{settings}\ndateformat -day{day}-%Y%m%d\n}}\n"
        )
        config.chmod(0o644)
        subprocess.run([LOGROTATE, "--force", "--state", mr.folder / "rotate.state", config], check=True)
