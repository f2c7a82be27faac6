"""Programs that run on either `multiprocessing.Pool` or `mrtree.Pool`: LIBRARY PROGRAM WORKERS SCALE.

Each writes its answer to answer.jsonl. Start-up counts, as it does for a user.
"""

import json
import random
import statistics
import sys
import time
from functools import partial
from importlib import import_module
from itertools import count, islice


def increment(number):
    return number + 1


def trivial(pool, scale):
    return sum(pool.map(increment, list(range(int(1_000_000 * scale)))))


def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    return seconds


def uneven(pool, scale):
    draw = random.Random(1)
    return sum(pool.map(spin, [10 ** draw.uniform(-3, -1) for _ in range(int(2000 * scale))]))


def assign(centres, points):
    """Yield each centre's number, with the sum and the count of the points that are nearest to it."""
    import numpy as np

    nearest = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)
    for number in range(len(centres)):
        own = points[nearest == number]
        yield number, np.append(own.sum(axis=0), len(own))


def assigned(centres, points):
    return list(assign(centres, points))


def kmeans(pool, scale, by_mapreduce=False):
    import numpy as np

    points = np.random.default_rng(1).normal(size=(int(80_000 * scale), 8))
    parts, centres = np.array_split(points, 16), points[:10]
    for _ in range(20):
        if by_mapreduce and hasattr(pool, "mapreduce"):
            from mrtree import reducers

            sums = pool.mapreduce(parts, partial(assign, centres), reducers.sum)
        else:
            sums = {}
            for pairs in pool.map(partial(assigned, centres), parts):
                for number, row in pairs:
                    sums[number] = sums.get(number, 0) + row
        centres = np.array([row[:-1] / row[-1] for row in sums.values()])
    return round(float(centres.sum()), 6)


def small(pool, scale):
    """Return the median milliseconds of a small map on a warm pool."""
    times = []
    for _ in range(max(int(300 * scale), 20)):
        began = time.perf_counter()
        pool.map(increment, range(100))
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def endless(pool, scale):
    """Return how many MB this process grew by while a slow reader took nine tenths of the results."""
    import psutil

    results, sizes = pool.imap(bytes.upper, (b"%01000d" % number for number in count())), []
    for _ in range(10):
        for number, _ in enumerate(islice(results, int(100_000 * scale))):
            if not number % 2000:
                time.sleep(0.01)
        sizes.append(psutil.Process().memory_info().rss)
    return (max(sizes) - sizes[0]) / 2**20


PROGRAMS = {it.__name__: it for it in (trivial, uneven, kmeans, small, endless)}
PROGRAMS["kmeans-mapreduce"] = partial(kmeans, by_mapreduce=True)

if __name__ == "__main__":
    library, program, workers, scale = sys.argv[1:]
    with import_module(library).Pool(int(workers)) as pool, open("answer.jsonl", "w") as file:
        print(json.dumps({"key": program, "value": PROGRAMS[program](pool, float(scale))}), file=file)
