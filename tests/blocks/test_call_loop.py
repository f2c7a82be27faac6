"""The compiled loop around a mapper against its Python twin."""

import random
import time
from collections import Counter, OrderedDict, namedtuple
from itertools import islice

import pytest

from mrtree.worker.pairs import CALLS
from mrtree.worker.serial import PythonCallLoop

pytestmark = pytest.mark.kernel
LOOPS = [PythonCallLoop, *([CALLS.CallLoop] if CALLS else [])]
Pair = namedtuple("Pair", "key value")


def raising_after(pairs):
    yield from pairs
    raise KeyError("late")


# Each makes a mapper's result from some pairs.
FORMS = [
    *[list, dict, iter, OrderedDict, raising_after],
    lambda pairs: None,
    lambda pairs: Counter(dict(pairs)),
    lambda pairs: (pair for pair in pairs),
    lambda pairs: [list(pair) for pair in pairs],
    lambda pairs: [Pair(*pair) for pair in pairs],
    lambda pairs: [*pairs, "ab"],
    lambda pairs: [*pairs, (1, 2, 3), ()],
    lambda pairs: 1 / 0,
]


def new_loop(kind, function, after_call=None, disturbed=(), restore=list, slow=60.0):
    cursor = memoryview(bytearray(8)).cast("q")
    return kind(function, cursor, after_call, disturbed or [], restore, None, slow), cursor


def plain(result):
    items = result.items() if isinstance(result, dict) else result or ()
    return [item if isinstance(item, str) else tuple(item) for item in items]


def drive(kind, cases, most):
    """Return {offset: its pairs, or its error}, finishing unsettled calls as the runner does."""
    loop, cursor = new_loop(kind, lambda case: case[0](case[1]))
    calls, found, stopped = enumerate(cases), {}, True
    while stopped:
        stopped, start = loop.run(calls, 10, most, 60.0), 0
        pairs = list(zip(loop.keys, loop.values, strict=True))
        assert len(pairs) <= most
        for offset, end in loop.calls():
            found[offset], start = pairs[start:end], end
        assert (loop.end, loop.count) == (start, len(loop.calls()))
        if type(stopped) is tuple:
            offset, argument, rest, _, error = stopped
            assert cursor[0] == offset and argument is cases[offset]
            found[offset] = repr(error) if error else attempt(lambda: pairs[start:] + plain(rest))  # noqa: B023
        loop.clear()
    return found


def attempt(function):
    try:
        return function()
    except Exception as error:
        return repr(error)


@pytest.mark.parametrize("kind", LOOPS)
@pytest.mark.parametrize("most", [0, 4, 40])
def test_each_call_gets_its_own_pairs_or_error(kind, most):
    rng = random.Random(most)
    cases = [
        (rng.choice(FORMS), [(key, rng.random()) for key in range(rng.randrange(9))]) for _ in range(999)
    ]
    expected = [attempt(lambda case=case: plain(case[0](case[1]))) for case in cases]
    assert drive(kind, cases, most) == dict(enumerate(expected))


@pytest.mark.parametrize("kind", LOOPS)
def test_calls_that_give_nothing_do_not_pile_up(kind):
    loop, _ = new_loop(kind, lambda argument: None)
    calls = enumerate(range(20_000))
    assert loop.run(islice(calls, 10_000), 10, 10, 60.0) is True


@pytest.mark.parametrize("kind", LOOPS)
def test_a_slow_call_is_noticed_among_very_quick_ones(kind):
    loop, _ = new_loop(kind, lambda seconds: time.sleep(seconds) if seconds else None, slow=0.003)
    calls, slow = enumerate([0] * 500 + [0.05] + [0] * 500), {}
    while stopped := loop.run(calls, 10, 10, 60.0):
        slow[stopped[0]] = stopped[3]
    assert slow[500] > 0.025


@pytest.mark.parametrize("kind", LOOPS)
def test_the_process_is_restored_before_a_file_is_checked_and_a_failed_check_is_the_calls(kind):
    seen = []

    def check(argument):
        seen.append(argument)
        if argument == "changed":
            raise OSError

    loop, _ = new_loop(kind, lambda name: {name: 1}, check, [True], lambda: seen.append("restored"))
    offset, _, _, _, error = loop.run(enumerate(["sound", "changed"]), 10, 10, 60.0)
    assert seen == ["restored", "sound", "restored", "changed"]
    assert (offset, type(error), loop.calls()) == (1, OSError, [(0, 1)])
