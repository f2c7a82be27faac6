"""Where a pattern occurs: a map-only job, with parameters that --set fills.

mrtree run sample_data/jobs/search.py sample_data/docs --set pattern=dogs --set ignore_case=true
"""

import re

from mrtree import Job


def job(pattern: str, ignore_case: bool = False) -> Job:
    wanted = re.compile(pattern, re.IGNORECASE if ignore_case else 0)

    def matches(file):
        for number, line in enumerate(file.text.splitlines(), 1):
            if wanted.search(line):
                yield (str(file.path), number), line

    return Job(mapper=matches, key_names=("path", "line"))
