"""Hits and response times by page and status. Dirty lines are skipped and listed, up to 1% of all.

mrtree run sample_data/jobs/log_report.py sample_data/logs -o report.csv
"""

import re

from mrtree import Job, reducers

REQUEST = re.compile(r'"[A-Z]+ (?P<page>[^ ?]+)\S* HTTP/[\d.]+" (?P<status>\d+) \d+ (?P<seconds>[\d.]+)$')


def response_time(line):
    request = REQUEST.search(line)
    if not request:
        raise ValueError("not a request")
    yield (request["page"], int(request["status"])), float(request["seconds"])


job = Job(
    mapper=response_time,
    each="line",
    reducer=reducers.fields(hits=reducers.count, median=reducers.median, slowest=reducers.max),
    key_names=("page", "status"),
    tolerate="1%",
)
