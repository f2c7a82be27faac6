"""What `status`, `show`, `why` and `report` do. They only read the store, even during a run."""

from mrtree.store import jobs
from mrtree.views.printing import page_width, print_lines


def _opened(id: str, state_dir: str | None) -> jobs.StoredJob:
    return jobs.StoredJob(jobs.find(jobs.state_folder(state_dir), id))


def status(id: str | None, as_json: bool, state_dir: str | None) -> None:
    from mrtree.views import status
    from mrtree.views.jsonl import dumps

    if id is None:
        state = jobs.state_folder(state_dir)
        summaries = status.summaries(state)
        if as_json:
            print(dumps(summaries))
        else:
            print_lines(status.list_lines(summaries, state))
        return
    with _opened(id, state_dir) as job:
        if as_json:
            print(dumps(status.details(job)))
        else:
            print_lines(status.job_lines(job, page_width()))


def show(id: str, shard: str, state_dir: str | None) -> None:
    from mrtree.views.shard import shard_lines

    with _opened(id, state_dir) as job:
        print_lines(shard_lines(job, shard, page_width()))


def why(id: str, key: str, everything: bool, state_dir: str | None) -> None:
    from mrtree.views.why import why_lines

    with _opened(id, state_dir) as job:
        print_lines(why_lines(job, key, everything, page_width()))


def report(id: str, output: str, state_dir: str | None) -> None:
    from mrtree.output import check_writable, write_atomically
    from mrtree.views.report import page

    check_writable(output)
    with _opened(id, state_dir) as job:
        write_atomically(output, [page(job).encode()])
