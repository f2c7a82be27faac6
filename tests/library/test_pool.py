"""`mrtree.map`, `imap` and `Pool`, with real workers."""

import asyncio
import atexit
import ctypes
import gc
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import psutil
import pytest
from support.cli import SAMPLES, wait_for
from support.processes import descendants, is_alive

import mrtree
from mrtree import Job, reducers

pytestmark = pytest.mark.xdist_group("pool")


@pytest.fixture(scope="module")
def pool():
    with mrtree.Pool(2) as pool:
        yield pool


def script(mr, text, code=0):
    mr.write("script.py", text)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=mr.folder, env=mr.env, capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.mark.parametrize("size", [0, 1, 2, 7, 50_000])
def test_every_method_gives_what_the_built_in_map_does(pool, size):
    expected = [n * 3 for n in range(size)]
    assert pool.map(lambda n: n * 3, iter(range(size))) == expected
    assert pool.map(lambda n: n * 3, range(size), chunksize=1000) == expected
    assert pool.starmap(lambda a, b: a * b, [(n, 3) for n in range(size)]) == expected
    assert list(pool.imap(lambda n: n * 3, range(size))) == expected
    assert sorted(pool.imap_unordered(lambda n: n * 3, range(size))) == expected


def test_a_failure_of_any_kind_costs_only_its_item(pool):
    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__("awkward")

    def throw(error):
        raise error

    faults = {
        100: (lambda: {}["date"], "KeyError: 'date'"),
        200: (lambda: ctypes.string_at(0), "killed by SIGSEGV (3 tries)"),
        300: (lambda: sys.exit(2), "SystemExit: 2"),
        400: (threading.Lock, "the result cannot be pickled"),
        500: (lambda: Awkward(1, 2), "the result cannot be pickled"),
        600: (lambda: throw(Awkward(1, 2)), "Awkward: awkward"),
        700: (lambda: time.sleep(600), "timed out after 2s"),
    }
    with pytest.raises(mrtree.Incomplete, match="7 of 1,000 items failed") as raised:
        pool.map(lambda n: faults[n][0]() if n in faults else -n, range(1000), timeout=2)
    assert raised.value.result == [None if n in faults else -n for n in range(1000)]
    assert repr(raised.value.__cause__) == "KeyError('date')"
    for failure, (index, (_, error)) in zip(raised.value.failures, faults.items(), strict=True):
        assert failure.input == f"item {index}: {index}" and failure.error.startswith(error)


def test_a_crash_among_very_quick_calls_is_blamed_on_its_item(pool):
    with pytest.raises(mrtree.Incomplete, match=r"item 150001: 150001 +exited with code 3") as raised:
        pool.map(lambda n: n if n != 150_001 else os._exit(3), range(200_000))
    assert raised.value.result == [*range(150_001), None, *range(150_002, 200_000)]


def test_failures_may_be_allowed_tolerated_or_retried(pool, tmp_path):
    with pytest.warns(RuntimeWarning, match="1 call failed"):
        assert pool.map(int, "1x3", allow_incomplete=True) == [1, None, 3]
    assert pool.map(int, "1x3", tolerate=1) == [1, None, 3]
    assert pool.map(lambda path: path.exists() or path.touch() or 1 / 0, [tmp_path / "a"], retries=1) == [
        True
    ]
    for method, expected in (pool.imap, {1, None, 3}), (pool.imap_unordered, {1, 3}):
        results = []
        with pytest.warns(RuntimeWarning, match="item 1"), pytest.raises(mrtree.Incomplete):
            results.extend(method(int, "1x3"))
        assert set(results) == expected


def test_mapreduce_reports_failures_as_map_does(pool):
    arguments = "1x3", lambda text: {"sum": int(text)}, reducers.sum
    with pytest.raises(mrtree.Incomplete) as raised:
        pool.mapreduce(*arguments)
    assert raised.value.result == {"sum": 4} and type(raised.value.__cause__) is ValueError
    with pytest.warns(RuntimeWarning, match="1 call failed"):
        assert pool.mapreduce(*arguments, allow_incomplete=True) == {"sum": 4}


def test_imap_reads_a_window_ahead_and_never_waits_for_a_later_item(pool):
    numbers = count()
    results = pool.imap(str, numbers)
    assert list(islice(results, 30_000))[-1] == "29999"
    pool.map(abs, range(1000))  # time enough to run ahead, if it would
    assert next(numbers) < 45_000
    questions = queue.Queue()
    answers = pool.imap(abs, iter(questions.get, None))
    for number in range(1, 4):
        questions.put(-number)
        assert next(answers) == number
    with pytest.raises(multiprocessing.TimeoutError):
        answers.next(0.01)
    questions.put(None)
    assert list(answers) == []


def test_the_error_of_an_iterable_follows_the_results_before_it(pool):
    results = pool.imap(abs, (1 // n for n in (-1, 1, 0)))
    assert [next(results), next(results)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_threads_and_nested_calls_share_a_pool(pool):
    def work(k):
        inner = pool.imap(lambda n: n + k, range(200))
        if k % 2:
            return sum(pool.imap(lambda n: 2 * n, inner))
        return pool.mapreduce(inner, lambda n: {0: 2 * n}, reducers.sum)[0]

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(12))) == [2 * sum(range(k, k + 200)) for k in range(12)]


def test_runs_and_maps_take_turns_on_the_same_workers(pool, tmp_path):
    def meet(name):
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        return os.getpid()

    pids = set(pool.map(meet, "ab"))
    job = Job(lambda file: {os.getpid(): 1}, reducers.sum)
    for _ in range(2):
        assert set(pool.run(job, SAMPLES / "docs")) <= pids
        assert set(pool.map(lambda _: os.getpid(), range(20))) <= pids


def test_setup_and_shared(pool):
    options = {"shared": lambda: np.arange(100_000), "setup": lambda table: table[::-1]}
    assert pool.map(lambda n, table: int(table[n]), [0, 1], **options) == [99_999, 99_998]
    assert pool.mapreduce([0], lambda n, table: {n: int(table[n])}, reducers.sum, **options) == {0: 99_999}
    with pytest.raises(mrtree.MrtreeError, match="setup failed: ZeroDivisionError"):
        pool.map(max, [1], setup=lambda: 1 / 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrent_calls_meet_and_one_that_hangs_times_out(pool, tmp_path, is_async):
    def has_met(number):
        (tmp_path / str(number)).touch()
        return number and len(os.listdir(tmp_path)) == 12

    def in_thread(number):
        while not has_met(number):
            time.sleep(0.02)
        return number

    async def in_loop(number):
        while not has_met(number):
            await asyncio.sleep(0.02)
        return number

    with pytest.raises(mrtree.Incomplete, match="timed out") as raised:
        mrtree.map(in_loop if is_async else in_thread, range(12), workers=2, concurrency=12, timeout=3)
    assert raised.value.result == [None, *range(1, 12)]


def test_a_worker_with_a_hung_thread_still_exits_in_good_order(tmp_path):
    def hang(path):
        atexit.register(path.touch)
        time.sleep(600)

    with pytest.raises(mrtree.Incomplete, match="timed out"):
        mrtree.map(hang, [tmp_path / "exited"], workers=1, concurrency=2, timeout=0.5)
    assert (tmp_path / "exited").exists()


def test_rate(pool):
    began = time.monotonic()
    assert pool.map(abs, range(6), rate="20/s") == list(range(6))
    assert time.monotonic() - began >= 0.25


def test_an_array_travels_with_no_copy_beside_the_sockets(pool):
    import tracemalloc

    array = np.arange(4_000_000)
    tracemalloc.start()
    [back] = pool.map(lambda it: np.add(it, 1, out=it), [array])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(back, array + 1) and back.flags.writeable and peak < 1.2 * array.nbytes


def test_the_inline_engine():
    with mrtree.Pool(engine="inline") as pool:
        assert list(pool.imap(lambda _: os.getpid(), pool.imap(abs, [1, 2]))) == [os.getpid()] * 2
        assert pool.map(int, "1x", tolerate=1, concurrency=2) == [1, None]
        assert pool.mapreduce("aa", lambda key: {key: 1}, reducers.sum) == {"a": 2}


def test_join_finishes_what_nobody_reads_and_maxtasksperchild_replaces_workers(tmp_path):
    pool = mrtree.Pool(1, maxtasksperchild=2)
    pool.imap_unordered(lambda n: (tmp_path / str(n)).write_text(str(os.getpid())), range(6))
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.map(abs, [1])
    pool.join()
    assert len({(tmp_path / str(n)).read_text() for n in range(6)}) == 3


def test_a_pool_changes_nothing_in_its_caller_and_stops_when_it_is_dropped():
    before = dict(os.environ), sys.modules["__main__"], os.chdir
    pool = mrtree.Pool(1)
    [(pid, seed)] = pool.map(lambda _: (os.getpid(), os.environ["PYTHONHASHSEED"]), [0])
    assert (dict(os.environ), sys.modules["__main__"], os.chdir) == before and seed == "0"
    del pool
    gc.collect()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pool: pool.apply_async(abs), AttributeError, "use pool.imap_unordered"),
        (lambda pool: pool.map(abs, [1], workers=1), ValueError, r"pass it to Pool\(\)"),
        (lambda pool: pool.map(abs, [1], output="x"), ValueError, "no option 'output'"),
        (lambda pool: pool.map(abs, [1], 0), ValueError, "chunksize must be"),
        (lambda pool: pool.map(abs, [threading.Lock()]), ValueError, "an item cannot be pickled"),
        (lambda pool: pool.map(lambda _: pool, [1]), ValueError, "cannot be sent to workers"),
        (lambda pool: pool.join(), ValueError, "still running"),
        (lambda pool: mrtree.Pool(0), ValueError, "processes must be"),
        (lambda pool: mrtree.Pool(1, lambda: 1 / 0).map(abs, [1]), mrtree.MrtreeError, "initializer failed"),
        (lambda pool: mrtree.Pool(1, os.abort).map(abs, [1]), mrtree.MrtreeError, "starting: killed by"),
    ],
)
def test_mistakes_are_refused_by_name(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pool)
    assert pool.map(abs, [-1]) == [1]


def test_a_call_sees_current_globals_and_what_the_initializer_set(mr):
    text = """
        import atexit, multiprocessing, pickle
        from mrtree import Pool, reducers

        model, cache, scale = None, {}, 1

        def init(name, seen):
            global model, log
            model, cache["scale"], log = name, scale, open("log", "w")
            work.tag = "tag"
            seen.append(name)
            atexit.register(lambda: print("bye"))

        class Point:
            def size(self):
                return scale

        def work(point):
            log.write("x")
            point = pickle.loads(pickle.dumps(point))
            return model, cache, scale, point.size(), isinstance(point, Point), work.tag

        seen = multiprocessing.get_context("fork").Manager().list()
        with Pool(1, init, ["m", seen]) as pool:
            print(*pool.map(work, [Point()])[0], flush=True)
            scale = 2
            print(*pool.map(work, [Point()])[0], flush=True)
            class Point:
                def size(self):
                    return "new"
            model = "mine"
            print(*pool.mapreduce([Point()], lambda it: {0: work(it)}, reducers.first)[0], flush=True)
        print(open("log").read(), seen[:])
    """
    assert script(mr, text).splitlines() == [
        "m {'scale': 1} 1 1 True tag",
        "m {'scale': 1} 2 2 True tag",
        "mine {'scale': 1} 2 new True tag",
        "bye",
        "xxx ['m']",
    ]


NAMED = """
    import os, time, mrtree, helper
    def work(item):
        with open("calls", "a") as calls:
            calls.write(min(item))
        while "z" in item and os.path.exists("block"):
            time.sleep(0.01)
        return min(item) * helper.N
    words = open("words").read().split()
    print(*mrtree.map(work, [set(word) for word in words], name="kept", workers=1, chunksize=1))
"""


def test_a_named_map_survives_a_kill_and_finds_calls_by_content(mr):
    def run(words):
        mr.write("words", words), mr.write("calls")
        return script(mr, NAMED).strip(), (mr.folder / "calls").read_text()

    (
        mr.write("helper.py", "N = 1"),
        mr.write("script.py", NAMED),
        mr.write("block"),
        mr.write("words", "ax by z"),
    )
    with subprocess.Popen([sys.executable, "script.py"], cwd=mr.folder, env=mr.env) as process:
        try:
            wait_for(lambda: (mr.folder / "calls").exists() and mr.status("kept")["inputs"]["done"] == 2)
            family = descendants(process.pid)
        finally:
            process.kill()
    wait_for(lambda: not any(map(is_alive, family)))
    (mr.folder / "block").unlink()
    assert run("c z yb xa") == ("c z b a", "cz")
    assert mr.status("kept")["state"] == "complete"
    mr("report", "kept", "-o", "report.html"), mr("show", "kept", "/")
    mr.write("helper.py", "N = 2")
    assert run("c z") == ("cc zz", "cz")


def test_ctrl_c_stops_the_calls_at_once_and_the_pool_goes_on(mr):
    text = """
        import os, subprocess, mrtree
        with mrtree.Pool(2) as pool:
            try:
                pool.map(lambda _: subprocess.run("echo $$; exec sleep 600", shell=True), range(9))
            except KeyboardInterrupt:
                print(pool.map(abs, [-1, -2]))
    """
    with subprocess.Popen([sys.executable, mr.write("script.py", text)], stdout=subprocess.PIPE) as process:
        sleepers = [psutil.Process(int(process.stdout.readline())) for _ in range(2)]
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == b"[1, 2]\n"
    wait_for(lambda: not any(map(is_alive, sleepers)))


@pytest.mark.parametrize("progress", ["tree", "plain", "json"])
def test_progress(pool, capsys, progress):
    assert list(pool.imap(time.sleep, [0.1] * 5, progress=progress)) == [None] * 5
    assert "complete" in capsys.readouterr().err
