"""What `rm` and `gc` do."""

import time
from contextlib import suppress
from pathlib import Path

from mrtree import text
from mrtree.errors import AlreadyRunning, MrtreeError
from mrtree.store import jobs


def remove(ids: list[str], state_dir: str | None) -> None:
    """Remove the stores of these jobs. An unknown id is refused before anything is removed."""
    for folder in dict.fromkeys(jobs.find(jobs.state_folder(state_dir), id) for id in ids):
        jobs.remove(folder)


def collect_garbage(older_than: str | None, quiet: bool, state_dir: str | None) -> None:
    """Compact every job's store, and remove the jobs that were last run more than `older_than` ago."""
    since = None if older_than is None else time.time() - text.parse_duration(older_than, "--older-than")
    problems = []
    for folder in jobs.folders(jobs.state_folder(state_dir)):
        try:
            done = _collect(folder, since)
        except AlreadyRunning:
            done = "in use, left alone"
        except (MrtreeError, OSError) as error:
            problems.append(str(error))
            continue
        if not quiet:
            print(f"{text.printable(folder.name)}: {done}")
    if problems:
        raise MrtreeError("\n".join(problems))


def _collect(folder: Path, since: float | None) -> str:
    """Remove or compact one store, and return what was done, in words."""
    before = jobs.size(folder)
    if since is not None:
        last_run = folder.stat().st_mtime  # if the store has no readable record
        with suppress(MrtreeError), jobs.StoredJob(folder) as job:
            last_run = max(job.record.started, job.record.updated)
        if last_run < since:
            jobs.remove(folder)
            return f"removed, {text.size(before)}"
    jobs.compact(folder)
    return f"{text.size(before)} to {text.size(jobs.size(folder))}"
