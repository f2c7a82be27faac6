"""The jobs of the checks. Their inputs are empty files, named by number, from which they make their data."""

import asyncio
import random
import time
from pathlib import Path

from mrtree import Job, reducers


def scattered(number):
    """A key for each number below 2**32, so placed that every input has keys in every range."""
    return f"{number * 2654435761 % 2**32:08x}"


def distinct_keys(pairs: int):
    def mapper(file):
        first = int(file.path.stem) * pairs
        for number in range(first, first + pairs):
            yield scattered(number), 1

    return Job(mapper=mapper, reducer=reducers.sum)


def one_call(pairs: int, keys: int):
    def mapper(file):
        for number in range(pairs):
            yield scattered(number % keys), 1

    return Job(mapper=mapper, reducer=reducers.sum)


def slow_first(seconds: float, size: int):
    def mapper(file):
        number = int(file.path.stem)
        if number == 0:
            time.sleep(seconds)
        yield number, "x" * size

    return Job(mapper=mapper)


def hot_key(pairs: int, reducer: str):
    def mapper(file):
        first = int(file.path.stem) * pairs
        for number in range(first, first + pairs):
            yield "hot" if number % 10 else scattered(number % 1_000_000), 1

    return Job(mapper=mapper, reducer=getattr(reducers, reducer))


def many_inputs():
    called = False

    def mapper(file):
        nonlocal called
        if not called:
            called = True
            with Path("first-calls").open("a") as times:
                print(time.time(), file=times)
        yield "inputs", 1 + len(file.bytes)

    return Job(mapper=mapper, reducer=reducers.sum)


def uneven(asynchronous: bool):
    """Each call gives its start and its end."""

    def length(value):
        return random.Random(value).uniform(0.02, 0.6)

    def threads(value):
        began = time.time()
        time.sleep(length(value))
        return [("calls", (began, time.time()))]

    async def coroutines(value):
        began = time.time()
        await asyncio.sleep(length(value))
        return [("calls", (began, time.time()))]

    return Job(coroutines if asynchronous else threads, reducers.collect, each="value", concurrency=64)


def waiting(seconds: float):
    def mapper(file):
        time.sleep(seconds)
        yield "inputs", 1

    return Job(mapper=mapper, reducer=reducers.sum)
