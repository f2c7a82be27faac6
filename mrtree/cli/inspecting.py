"""What `status`, `show`, `why` and `report` do. They only read the store, even during a run."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from mrtree.errors import UsageError
from mrtree.store import jobs
from mrtree.text import printable
from mrtree.views.lines import page_width, print_lines


def _opened(id: str, state_dir: str | None) -> jobs.StoredJob:
    return jobs.StoredJob(jobs.find(jobs.state_folder(state_dir), id))


def status(id: str | None, as_json: bool, state_dir: str | None) -> None:
    from mrtree.views.log import dumps
    from mrtree.views.status import details_json, job_lines, list_lines, summaries

    if id is None:
        state = jobs.state_folder(state_dir)
        if as_json:
            print(dumps(summaries(state)))
        else:
            print_lines(list_lines(summaries(state), state))
        return
    with _opened(id, state_dir) as job:
        if as_json:
            sys.stdout.writelines(details_json(job))
        else:
            print_lines(job_lines(job, page_width()))


def show(id: str, shard: str, state_dir: str | None) -> None:
    from mrtree.views.shard import shard_lines

    with _opened(id, state_dir) as job:
        print_lines(shard_lines(job, shard, page_width()))


def why(id: str, key: str, everything: bool, state_dir: str | None) -> None:
    from mrtree.views.why import why_lines

    with _opened(id, state_dir) as job:
        print_lines(why_lines(job, key, everything, page_width(), _model_trace))


def _model_trace(*arguments: Any) -> Iterator[str] | None:
    from mrtree.llm import trace

    return trace.lines(*arguments)


def report(id: str, output: str, state_dir: str | None) -> None:
    """Write the report to a file, or with `-` to stdout. The only file that it replaces is another report."""
    from mrtree.output import check_writable, write_atomically
    from mrtree.output.files import is_stream
    from mrtree.views.report import is_report, page

    if "://" in output:
        raise UsageError("a report is written to a local file, or with -o - to stdout")
    path = "/dev/stdout" if output == "-" else os.path.abspath(output)
    check_writable(path)
    if not is_stream(path) and os.path.isfile(path) and os.path.getsize(path) and not is_report(path):
        raise UsageError(
            f"{printable(output)} exists and is not a report, so it was left alone. "
            "Choose another name, such as report.html"
        )
    with _opened(id, state_dir) as job:
        html = page(job)
    write_atomically(path, [html.encode()])
