"""Real runs with and without the compiled kernel."""

import random
from collections import Counter

import pytest

from mrtree.blocks.codec import KERNEL

pytestmark = pytest.mark.skipif(not KERNEL, reason="the kernel is not built")
COMPILED, PURE = {"MRTREE_PURE": "0"}, {"MRTREE_PURE": "1"}


def test_the_version_says_which_kernel_is_in_use(mr):
    assert mr("--version").stdout.splitlines()[1] == "kernel: compiled"
    assert mr("--version", env=PURE).stdout.splitlines()[1] == "kernel: pure Python (MRTREE_PURE is set)"


@pytest.mark.parametrize("job", ["wordcount", "index"])
def test_either_kernel_carries_on_with_what_the_other_stored(mr, job):
    rng = random.Random(1)
    texts = ["".join(rng.choices('abcé"\\ \n\x1c\u2003', k=2_000)) for _ in range(30)]
    texts[3] = "long " * 300_000  # more than is read whole
    outputs = []
    for number, text in enumerate(texts):
        mr.write(f"in/{number:02}.txt", text.encode())
    for env in COMPILED, PURE, COMPILED:
        outputs.append(mr("run", job, "in", "--leaf-size=4", "-j1", env=env).stdout)
        mr.write(f"in/{len(outputs)}5-empty.txt")
    assert outputs == [mr("run", job, "in", "--fresh", "-j1", env=PURE).stdout] * 3
    if job == "wordcount":
        assert dict(mr.pairs("run", job, "in", env=PURE)) == Counter(" ".join(texts).split())


def test_wordcount_blames_bad_utf8_and_counts_none_of_that_file(mr):
    for number in range(9):
        mr.write(f"in/{number}.txt", b"lost \xff" if number == 5 else b"kept")
    done = mr("run", "wordcount", "in", "--tolerate=1", "--leaf-size=9", "-j1")
    assert done.stdout == '{"key":"kept","value":8}\n'
    assert "5.txt" in done.stderr and "not UTF-8 at byte 5" in done.stderr


def test_a_bad_pair_among_many_quick_calls_fails_its_own_call(mr):
    mr.write("in.txt", "".join(f"{number}\n" for number in range(30_000)))
    mr.write(
        "job.py",
        """
        from mrtree import Job, reducers

        def mapper(line):
            yield "calls", 1
            if line == "20000":
                yield ["no key"], 1
            if line == "25000":
                raise KeyError("after a pair")

        job = Job(mapper, reducers.sum, each="line")
        """,
    )
    for env in COMPILED, PURE:
        done = mr("run", "job.py", "in.txt", "--tolerate=2", "--fresh", "-j1", env=env)
        assert done.stdout == '{"key":"calls","value":29998}\n'
        assert "in.txt:20001" in done.stderr and "in.txt:25001" in done.stderr
        assert ".pyx" not in done.stderr
