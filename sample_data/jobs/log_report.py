"""Hits, bytes, visitors and response times by page and status. Up to 1% of the lines may be dirty.

mrtree run sample_data/jobs/log_report.py sample_data/logs -o report.csv

The mapper never asks for its file's name, so a log that was rotated or compressed is not mapped again.
"""

import re

from mrtree import Job, reducers

REQUEST = re.compile(r'(\S+) .*"[A-Z]+ ([^ ?]+)\S* HTTP/[\d.]+" (\d+) (\d+|-) ([\d.]+)$')


def parse(line):
    request = REQUEST.match(line)
    if not request:
        raise ValueError("not a request")
    address, page, status, size, seconds = request.groups()
    fields = {"address": address, "size": None if size == "-" else int(size), "seconds": float(seconds)}
    yield (page, int(status)), fields


job = Job(
    mapper=parse,
    each="line",
    reducer=reducers.agg(
        hits=reducers.count,
        sent=("size", reducers.sum),
        visitors=("address", reducers.approx_distinct),
        median=("seconds", reducers.median),  # exact, so it keeps every value; drop it for very large logs
        p95=("seconds", reducers.approx_quantiles(0.95)),
        slowest=("seconds", reducers.max),
    ),
    key_names=("page", "status"),
    tolerate="1%",
)
