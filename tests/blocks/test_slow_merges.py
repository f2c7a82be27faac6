"""A slow merge ends early, so that what it has done is stored."""

import signal

from support.calls import NOTE_CALL, take_calls
from support.cli import wait_for

HASTY = """
from mrtree import Job, reducers
from mrtree.worker import reduce

reduce._LONGEST = 0.0

def numbers(file):
    return [(int(word), 1) for word in file.text.split()]

def fussy_sum(key, values):
    if key == 3 and len(values) > 1:
        raise ValueError("not this key")
    return sum(values)

fussy = Job(numbers, combiner=fussy_sum)
chain = Job(numbers, reducers.mean).then(Job(lambda key, value: [(key % 2, 2 * value)], reducers.sum))
"""


def test_a_merge_that_ends_after_every_key_loses_and_repeats_none(mr):
    for name in "abcde":
        mr.write(f"in/{name}", "0 1 2 3 4 5 6")
    mr.write("job.py", HASTY)
    options = "in", "--leaf-size=1", "--fan-in=2"
    for _ in range(2):  # the second time, from the stored parts
        rows = mr.pairs("run", "job.py:fussy", *options, "--allow-incomplete", code=3)
        assert rows == [(key, 5) for key in (0, 1, 2, 4, 5, 6)]
    assert mr.pairs("run", "job.py:chain", *options) == [(0, 8.0), (1, 6.0)]


def test_resume_does_not_repeat_the_slow_keys_of_an_interrupted_merge(mr):
    mr.write("in/a", "1 2 3")
    job = """
import os, time
from mrtree import Job

def slow_sum(key, values):
    note_call(key)
    if not os.path.exists("hurry"):
        if key == 3:
            open("reached", "w").close()
        time.sleep({1: 1.8, 2: 0, 3: 600}[key])
    return sum(values)

job = Job(lambda file: [(int(word), 1) for word in file.text.split()], combiner=slow_sum)
"""
    mr.write("job.py", NOTE_CALL + job)
    process = mr.start("run", "job.py", "in", "--name=slow", "-j1")
    wait_for((mr.folder / "reached").exists)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert take_calls(mr) == ["1", "2", "3"]
    mr.write("hurry")
    assert mr.pairs("resume", "slow") == [(1, 1), (2, 1), (3, 1)]
    assert take_calls(mr) == ["2", "3"]
