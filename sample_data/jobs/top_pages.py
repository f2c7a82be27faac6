"""The pages that sent the most bytes, by chaining: one job adds up each page, and the next ranks them.

mrtree run sample_data/jobs/top_pages.py sample_data/logs --set n=3
"""

import re

from mrtree import Job, reducers

REQUEST = re.compile(r'"[A-Z]+ ([^ ?]+)\S* HTTP/[\d.]+" \d+ (\d+) ')


def sizes(line):
    if request := REQUEST.search(line):
        yield request[1], int(request[2])


def by_bytes(page, totals):
    yield "top", (totals["bytes"], page, totals["hits"])


def job(n: int = 5) -> Job:
    totals = Job(mapper=sizes, each="line", reducer=reducers.fields(hits=reducers.count, bytes=reducers.sum))
    return totals.then(Job(mapper=by_bytes, reducer=reducers.top(n)))
