"""The one table of what an input can do to a worker, and a job that does it. Every engine is driven with it.

    plant(mr, FAULTS)
    mr("run", "job.py", "in", "--name", "job", *LIMITS, code=3)
    for fault in FAULTS: fault.check(mr.status("job")["failures"])
    cure(mr, FAULTS)
    assert mr.pairs("resume", "job") == answer(mr)

One run for the whole table is cheap, and shows that the faults do not disturb each other.
"""

import os
import re
import textwrap
from dataclasses import dataclass

from support.calls import NOTE_CALL

TIMEOUT = 3  # seconds, which no sound call comes near even on a loaded machine
LIMITS = ("--timeout", TIMEOUT, "--memory", "300M")


@dataclass(frozen=True)
class Fault:
    name: str
    code: str  # run in the mapper, a generator of `file` that has already yielded a pair
    error: str  # a pattern for the whole of the failure's one line
    traceback: str = ""  # a part of what is kept beside it
    tries: int = 1
    touches_input: bool = False

    @property
    def input(self):
        return f"in/{self.name}.txt"

    def check(self, failures):
        """`failures` are those of `status --json`."""
        [failure] = [it for it in failures if it["input"] == self.input]
        # A call that was in flight when another took its worker down has had one more try.
        assert re.fullmatch(self.error + r"( \(2 tries\))?", failure["error"]), failure


_AT = r" \(job\.py:\d+\)"
_THRICE = r" \(3 tries\)"
_TIMED_OUT = f"timed out after {TIMEOUT}s"

FAULTS = [
    Fault("exception", "{}['date']", "KeyError: 'date'" + _AT, "{}['date']"),
    Fault(
        "unpicklable-exception", "raise Awkward(1, threading.Lock())", "Awkward: awkward" + _AT, "raise Awk"
    ),
    Fault("exception-after-many-pairs", "yield from ((n, 1) for n in range(9999)); 1 / 0", "ZeroDiv.*" + _AT),
    Fault("system-exit", "sys.exit(0)", "SystemExit: 0" + _AT),
    Fault("keyboard-interrupt", "raise KeyboardInterrupt", "KeyboardInterrupt" + _AT),
    Fault("recursion", "(again := lambda: again())()", "RecursionError: .*" + _AT),
    Fault("sigsegv", "ctypes.string_at(0)", "killed by SIGSEGV" + _THRICE, "in misbehave", 3),
    Fault("sigkill", "os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL" + _THRICE, tries=3),
    Fault("os-exit", "os._exit(0)", "exited with code 0" + _THRICE, tries=3),
    Fault("background-child", "leave_a_child(); os._exit(7)", "exited with code 7" + _THRICE, tries=3),
    Fault("hang-holding-the-gil", "ctypes.PyDLL(None).sleep(600)", _TIMED_OUT),
    Fault("hang-ignoring-sigterm", "os.system('trap \"\" TERM INT; sleep 600')", _TIMED_OUT),
    Fault("runaway-memory", "hoard()", "used more than --memory 300 MB" + _THRICE, tries=3),
    Fault("invalid-key", "yield ['a', 'list'], 1", r".*key.*list.*"),
    Fault("nan-key", "yield float('nan'), 1", r".*NaN.*"),
    Fault("unpicklable-value", "yield 'lock', threading.Lock()", "a value cannot be pickled: .*lock.*"),
    Fault("not-a-pair", "yield 'word'", "a mapper returns or yields .* gave 'word' as a pair"),
    Fault("vanishes", "file.path.unlink(); file.text", ".*No such file or directory.*", touches_input=True),
    Fault("rewritten", "file.path.write_text('x'); file.text", "changed during the run", touches_input=True),
]
if os.geteuid():  # nothing is unreadable to root
    FAULTS += [
        Fault("unreadable", "file.path.chmod(0); file.text", ".*Permission denied.*", touches_input=True)
    ]

_JOB = """
import ctypes, os, signal, sys, threading, time
from mrtree import Job, reducers

class Awkward(Exception):
    def __init__(self, one, two):
        super().__init__("awkward")
        self.two = two

def leave_a_child():
    if pid := os.fork():
        with open("children", "a") as file:
            print(pid, file=file)
    else:
        time.sleep(600)

def hoard():
    heap = [b"x" * (20 << 20) for _ in range(16)]  # bounded, in case the limit does not work
    time.sleep(600)

def misbehave(file):
    yield "from a call that failed", 1
{cases}

def mapper(file):
    note_call(file.path)
    if os.path.exists("broken") and not file.path.stem.endswith("-sound"):
        yield from misbehave(file)
    yield file.text, 1
    yield "inputs", 1

job = Job(mapper, reducers.sum, {fields})
"""


def plant(mr, faults, fields=""):
    """Write job.py, with `fields` among its own, and in/: an input for each fault, and a sound one."""
    cases = "".join(f"if file.path.stem == {it.name!r}:\n    {it.code}\n" for it in faults)
    mr.write("job.py", NOTE_CALL + _JOB.format(cases=textwrap.indent(cases, "    "), fields=fields))
    mr.write("broken")
    for fault in faults:
        mr.write(fault.input, fault.name)
        mr.write(f"in/{fault.name}-sound.txt", f"{fault.name}-sound")


def cure(mr, faults):
    """From now on every call succeeds. The job file does not change."""
    (mr.folder / "broken").unlink()
    for fault in faults:
        if fault.touches_input:
            (mr.folder / fault.input).unlink(missing_ok=True)
            mr.write(fault.input, fault.name)


def answer(mr, without=()):
    """The job's rows, if the inputs of the faults `without` give nothing."""
    names = {path.stem for path in (mr.folder / "in").iterdir()} - {fault.name for fault in without}
    return sorted([("inputs", len(names)), *((name, 1) for name in names)])
