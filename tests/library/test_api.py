import enum
import itertools
import operator
import os
import subprocess
import sys
import threading
from collections import Counter
from functools import partial

import pytest
from support.cli import ROOT, SAMPLES

import mrtree
from mrtree import Job, api, reducers
from mrtree.blocks import codec, portable


class Colour(enum.Enum):
    RED = 1


def words(file):
    return Counter(file.text.split())


def python(mr, *args, **options):
    done = subprocess.run(
        [sys.executable, *args], cwd=mr.folder, env=mr.env, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_run_gives_a_mapping_that_outlives_its_temporary_store(tmp_path):
    expected = Counter(word for path in SAMPLES.glob("docs/*/*") for word in path.read_text().split())
    result = mrtree.run(Job(words, reducers.sum), SAMPLES / "docs", state_dir=tmp_path, leaf_size=4, fan_in=5)
    assert os.listdir(tmp_path) == []
    assert list(result.items()) == sorted(expected.items())
    assert result == expected
    assert (result["ferry"], result.get("no such word"), len(result)) == (
        expected["ferry"],
        None,
        len(expected),
    )
    assert [] not in result and 3 not in result
    assert (result.depth, result.failures) == (3, [])
    with pytest.raises(TypeError):
        result["ferry"] = 0


@pytest.mark.parametrize("reducer", [None, reducers.first, lambda key, values: values[0]])
def test_every_key_is_found_in_a_result_of_many_blocks(reducer):
    pairs = {(n * 7919) % 6007 if n % 3 else f"k{n}": n for n in range(6000)} | {None: -1}
    result = mrtree.run(Job(lambda _: pairs, reducer, each="value"), "x", engine="inline")
    assert len(result._run) > 3
    sample = list(pairs)[::50] + [None]  # noqa: RUF005
    assert [result[key] for key in sample] == [pairs[key] for key in sample]
    assert "k1" not in result and 10**9 not in result


def test_a_repeated_key_is_streamed_whole_and_refused_by_look_up():
    result = mrtree.run(Job(lambda name: [("k", name)], each="value"), ["b", "a"], engine="inline")
    assert (list(result.items()), list(result.values())) == ([("k", "b"), ("k", "a")], ["b", "a"])
    assert result != {"k": "a"}
    with pytest.raises(ValueError, match="2 rows"):
        result["k"]


def test_values_in_blocks_of_their_own_are_copied_too():
    job = Job(lambda _: (("k", n) for n in range(200_000)), reducers.collect, each="value")
    assert mrtree.run(job, "x", engine="inline")["k"] == list(range(200_000))


def test_output_and_top(tmp_path):
    job = Job(lambda name: {name: len(name)}, reducers.sum, each="value")
    result = mrtree.run(job, ["a", "ccc", "bb"], output=tmp_path / "o.csv", top=2, engine="inline")
    assert list(result.items()) == [("ccc", 3), ("bb", 2)]
    assert (tmp_path / "o.csv").read_text().split() == ["key,value", "ccc,3", "bb,2"]


def test_failures_raise_unless_they_are_allowed():
    job = Job(lambda text: {"sum": int(text)}, reducers.sum, each="value")
    with pytest.raises(mrtree.Incomplete, match=r"ValueError.*test_api.py") as raised:
        mrtree.run(job, ["1", "x", "2"])
    assert [failure.input for failure in raised.value.failures] == ["x"]
    assert "saved" not in str(raised.value)
    with pytest.warns(RuntimeWarning, match="1 call failed"):
        result = mrtree.run(job, ["1", "x", "2"], allow_incomplete=True)
    assert (dict(result), [failure.input for failure in result.failures]) == ({"sum": 3}, ["x"])


def test_mapreduce_is_the_same_with_and_without_a_combiner():
    modulus = 7

    def total(key, values):
        return sum(values)

    def run(combiner):
        return mrtree.mapreduce((n for n in range(3000)), lambda n: [(n % modulus, n)], total, combiner)

    assert run(None) == run(total) == {key: sum(range(key, 3000, 7)) for key in range(7)}


def test_mapreduce_of_nothing_is_empty():
    assert mrtree.mapreduce([], words, reducers.sum) == {}


def test_classes_come_back_as_the_callers_own():
    class Local:
        pass

    answer = mrtree.mapreduce([Local()], lambda it: {1: (it, Local(), Colour.RED)}, reducers.first)
    assert [type(it) for it in answer[1]] == [Local, Local, Colour]


def test_a_call_works_from_a_thread():
    answers = []
    thread = threading.Thread(target=lambda: answers.append(mrtree.mapreduce("aba", Counter, reducers.sum)))
    thread.start()
    thread.join()
    assert answers == [{"a": 2, "b": 1}]


def test_scan_runs_in_workers():
    assert mrtree.scan([1, 2, 3, 4], operator.add) == [1, 3, 6, 10]
    assert os.getpid() not in mrtree.scan([0] * 9, lambda a, b: os.getpid())


@pytest.mark.parametrize("count", [0, 1, 2, 3, 513, 1500])
@pytest.mark.parametrize(("op", "make"), [(max, lambda n: n * 7919 % 1009), (operator.add, str)])
def test_scan_equals_accumulate(op, make, count):
    items = list(map(make, range(count)))
    assert mrtree.scan(iter(items), op, engine="inline") == list(itertools.accumulate(items, op))


def _yields_twice(key, values):
    yield 1
    yield 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mrtree.run("wordcount", "."), "takes a Job"),
        (lambda: mrtree.run(Job(words), ".", jobs=2), "unknown option 'jobs'"),
        (lambda: mrtree.run(Job(words), ".", format="csv"), "needs an output"),
        (lambda: mrtree.run(Job(words), ".", raw_cells=True), "raw_cells needs an output"),
        (lambda: mrtree.run(Job(words), ".", watch=True), "no option watch"),
        (lambda: mrtree.mapreduce([1], words, reducers.sum, include="*.txt"), "no option include"),
        (lambda: mrtree.scan([1], max, tolerate=1), "no option tolerate"),
        (lambda: mrtree.mapreduce([threading.Lock()], words, reducers.sum), "an item cannot be pickled"),
        (lambda: mrtree.scan([1], lambda a, b, lock=threading.Lock(): a), "cannot be sent"),  # noqa: B008
        (lambda: mrtree.mapreduce("a", Counter, _yields_twice, engine="inline"), "several rows"),
    ],
)
def test_mistakes_are_refused_by_name(call, message):
    with pytest.raises(mrtree.MrtreeError, match=message):
        call()


SCRIPT = """
    import dataclasses, time, mrtree
    @dataclasses.dataclass
    class Point:
        x: int
    SKIP = {"a", "b", "c", "d"}
    def mapper(name):
        with open("calls", "a") as log:
            log.write(name)
        time.sleep(0.02)
        return {} if name in SKIP else {name: Point(1)}
    result = mrtree.run(mrtree.Job(mapper, each="value"), ["a", "x"], name="kept", workers=1)
    print(dict(result) == {"x": Point(1)})
"""


def test_a_script_needs_no_guard_and_a_named_call_is_reused(mr):
    script = mr.write("script.py", SCRIPT)
    assert python(mr, "script.py") == "True\n"
    script.write_text("# a comment moves every line\n" + script.read_text())
    assert python(mr, "script.py") == "True\n"
    assert (mr.folder / "calls").read_text() == "ax"
    script.write_text(script.read_text().replace('"d"', '"x"'))
    assert python(mr, "script.py") == "False\n"


def test_a_module_may_start_a_job_as_it_is_imported(mr):
    mr.write("script.py", SCRIPT)
    assert python(mr, "-c", "import script") == "True\n"


def test_a_named_call_notices_a_module_that_its_function_imports(mr):
    mr.write("helper.py", "N = 1")
    mr.write(
        "script.py",
        """
        import mrtree
        def mapper(item):
            import helper
            return {item: helper.N}
        print(mrtree.mapreduce("a", mapper, mrtree.reducers.sum, name="kept", workers=1))
        """,
    )
    assert python(mr, "script.py") == "{'a': 1}\n"
    mr.write("helper.py", "N = 2")
    assert python(mr, "script.py") == "{'a': 2}\n"


def test_the_repl(mr):
    lines = "import mrtree\nk = 3\nmrtree.mapreduce([1, 2], lambda n: {'n': n * k}, mrtree.reducers.sum)\n"
    assert python(mr, "-i", input=lines) == "{'n': 9}\n"


def test_a_type_checker_infers_the_results(mr):
    api = pytest.importorskip("mypy.api")
    script = mr.write(
        "typed.py",
        """
        from collections.abc import Iterator
        from typing import assert_type
        import mrtree

        def sizes(file: mrtree.File) -> Iterator[tuple[str, int]]:
            yield file.path.suffix, len(file.bytes)

        def mean(key: str, values: list[int]) -> float:
            return sum(values) / len(values)

        assert_type(mrtree.run(mrtree.Job(sizes, mean), "."), mrtree.Result[str, float])
        assert_type(mrtree.run(mrtree.Job(sizes, mrtree.reducers.count), ".")["a"], int)
        assert_type(mrtree.mapreduce(["a"], lambda word: [(word, 1)], mean), dict[str, float])
        assert_type(mrtree.scan([1, 2], lambda a, b: a + b), list[int])
        """,
    )
    config = mr.write(
        "mypy.ini",
        f"""
        [mypy]
        mypy_path = {ROOT}
        cache_dir = {os.devnull}
        follow_imports = silent
        no_site_packages = True
        """,
    )
    report, _, status = api.run(["--config-file", str(config), str(script)])
    assert status == 0, report


def test_a_named_call_has_the_hash_that_release_0_1_gave_it():
    """Its stored work is found by that hash, though these classes have moved and `Job` has new fields."""
    job = Job(partial(max, mrtree.File, mrtree.Chunk, mrtree.source), reducers.sum, timeout=3)
    assert (
        portable.version(partial(api._of_objects, job), codec.MOVED).hex()
        == "b48ac7f09ae798a8165c7b0813444014"
    )


def test_an_inline_run_that_stops_lets_its_waiting_threads_go(mr):
    script = """
        import threading, mrtree
        from mrtree.worker import context
        both = threading.Barrier(2)
        def mapper(number):
            __import__("__main__").both.wait()
            while number:
                context.count("questions", 1)
            raise mrtree.MrtreeError("stop")
        try:
            mrtree.mapreduce([0, 1], mapper, mrtree.reducers.sum, engine="inline", concurrency=2)
        except mrtree.MrtreeError as error:
            print(error)
    """
    assert python(mr, mr.write("script.py", script)) == "stop\n"
