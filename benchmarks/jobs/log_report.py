import re

from mrtree import Job, reducers

REQUEST = re.compile(r'(\S+) .*"[A-Z]+ ([^ ?]+)\S* HTTP/[\d.]+" \d+ (\d+) ([\d.]+)$')


def parse(line):
    address, page, size, seconds = REQUEST.match(line).groups()
    yield page, {"address": address, "size": int(size), "seconds": float(seconds)}


metrics = reducers.agg(
    hits=reducers.count,
    sent=("size", reducers.sum),
    visitors=("address", reducers.approx_distinct),
    p95=("seconds", reducers.approx_quantiles(0.95)),
)
job = Job(parse, metrics, each="line")
