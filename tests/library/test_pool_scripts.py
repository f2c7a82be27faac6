"""Ordinary `multiprocessing.Pool` programs, as scripts, with only the import changed."""

import subprocess
import sys

import numpy as np

import mrtree


def script(mr, text):
    mr.write("script.py", text)
    command = [sys.executable, "-B", "script.py"]
    done = subprocess.run(command, cwd=mr.folder, env=mr.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_classes_and_decorators_of_a_script(mr):
    text = """
        import dataclasses, enum, functools, mrtree

        @dataclasses.dataclass(slots=True, frozen=True)
        class Point:
            x: int = 3

        class Planet(enum.Enum):
            EARTH = 6, 7
            def __init__(self, mass, radius):
                self.radius = radius

        class Square:
            @functools.cached_property
            def area(self):
                return 4

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def kind(value):
            return "other"

        @kind.register
        def _(value: list):
            return [kind(it) for it in value]

        with mrtree.Pool(1) as pool:
            print(pool.map(Point, [1]) == [Point(1)], pool.map(lambda it: it.x, [Point(2)]))
            print(pool.map(lambda it: (it.radius, it), Planet) == [(7, Planet.EARTH)])
            print(pool.map(lambda it: it.area, [Square()]), pool.map(kind, [[1]]))
            print(pool.map(fibonacci, [80], name="named"), pool.map(lambda f: f(5), [fibonacci]))
    """
    assert script(mr, text) == ["True [2]", "True", "[4] [['other']]", "[23416728348467685] [5]"]


def test_the_methods_of_items_share_the_globals_of_the_function_and_the_initializer(mr):
    text = """
        import mrtree, operator
        RATE, MISSING, CALLS, OWN = 0, object(), [], 2

        def init(rate):
            global RATE
            RATE = rate

        class Order:
            def total(self):
                CALLS.append(1)
                return RATE * OWN
            def get(self):
                return MISSING

        with mrtree.Pool(1, init, [5]) as pool:
            print(pool.map(lambda it: (it.total(), len(CALLS), it.get() is MISSING), [Order(), Order()]))
            OWN = 3
            print(pool.map(operator.methodcaller("total"), [Order()]))
    """
    assert script(mr, text) == ["[(10, 1, True), (10, 2, True)]", "[15]"]


def test_a_call_sees_the_current_globals_of_a_local_module(mr):
    library = """
        SCALE = 1
        MISSING = object()
        handle = None
        def init():
            global handle
            handle = "open"
        def _scale(default=MISSING):
            return SCALE if default is MISSING else default
        def work(n):
            return n * _scale(), handle
    """
    mr.write("library.py", library)
    text = """
        import library, mrtree
        library.SCALE = 2
        with mrtree.Pool(1, library.init) as pool:
            for library.SCALE in 2, 3, 1:
                print(pool.map(library.work, [1], name="named"), pool.map(lambda n: library.SCALE, [1]))
    """
    assert script(mr, text) == [f"[({scale}, 'open')] [{scale}]" for scale in (2, 3, 1)]


def test_a_global_is_found_behind_decorators_tables_and_defaults(mr):
    library = """
        import enum, functools
        SCALE = 1
        def logged(function):
            return lambda n: function(n)
        def _plain(n):
            return n * SCALE
        _decorated, _partial, _table = logged(_plain), functools.partial(_plain), {"f": _plain}
        _dispatched = functools.singledispatch(_plain)
        class Color(enum.Enum):
            RED = 1
        class Settings:
            size = 1
            def read(self):
                return self.size
        def a(n): return _decorated(n)
        def b(n): return _partial(n)
        def c(n): return _table["f"](n)
        def d(n, function=_plain): return function(n)
        def e(n): return _dispatched(n)
        def f(n): return Settings().read() * Color.RED.value
    """
    mr.write("library.py", library)
    text = """
        import library, mrtree
        with mrtree.Pool(1) as pool:
            for number, name in enumerate("abcdef", 2):
                library.SCALE = library.Settings.size = number
                print(*pool.map(getattr(library, name), [1]))
    """
    assert script(mr, text) == list("234567")


def test_the_globals_that_the_caller_left_alone_stay_the_workers_own(mr):
    library = """
        import pathlib, time
        DATA = pathlib.Path("a")
        SCALE = None
        NOW = time.time()
        MISSING = object()
        DEFAULTS = {"a": MISSING, "tags": {"x", "y", "z"}}
        OPTIONS = {"n": 1}
        get = OPTIONS.get
        CALLBACK = None
        def work(n):
            print("called" * bool(NOW))
            return SCALE, DEFAULTS["a"] is MISSING, len(OPTIONS), get("n"), str(DATA), CALLBACK.name
    """
    mr.write("library.py", library)
    text = """
        import library, mrtree
        class Callback:
            name = "mine"
        def init():
            setattr(__import__("lib" + "rary"), "SCA" + "LE", 10)
        library.OPTIONS["n"], library.CALLBACK = 2, Callback()
        library.DATA /= "b"
        with mrtree.Pool(1, init) as pool:
            print(pool.map(library.work, [1], name="named"))
    """
    result = "[(10, True, 1, 2, 'a/b', 'mine')]"
    assert script(mr, text) == ["called", result] and script(mr, text) == [result]


def test_an_edit_to_the_module_of_an_item_or_a_reloaded_one_is_seen(mr):
    mr.write("shapes.py", "class Square:\n    def area(self): return 1\n")
    text = """
        import importlib, pathlib, mrtree, shapes
        with mrtree.Pool(1) as pool:
            for name in "named", None, "named":
                print(pool.map(lambda it: it.area(), [shapes.Square()], name=name))
                path = pathlib.Path("shapes.py")
                path.write_text(path.read_text().rstrip() + "0\\n")
                importlib.reload(shapes)
    """
    assert script(mr, text) == ["[1]", "[10]", "[100]"]


def test_a_generator_may_fill_its_buffer_again():
    def buffers():
        items, array = [], np.zeros(1)
        for number in range(50):
            items[:], array[0] = [number], number
            yield items, array

    results = mrtree.imap(lambda pair: pair[0][0] + pair[1][0], buffers(), workers=1)
    assert list(results) == list(range(0, 100, 2))
