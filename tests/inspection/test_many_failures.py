"""Grouping failures by kind, and reading very many of them without holding them."""

import json
import tracemalloc
from contextlib import closing

import pytest

from mrtree.inspection.failures import grouped
from mrtree.options import Options
from mrtree.plan.events import Failure
from mrtree.runs import summary
from mrtree.store import records
from mrtree.store.database import Database
from mrtree.store.jobs import StoredJob
from mrtree.views import report, shard, status


def kinds(*errors):
    found = grouped(Failure("/", f"docs/{n}.txt", None, error.format(n=n)) for n, error in enumerate(errors))
    assert found.total == len(errors) == sum(kind.count for kind in found.kinds) + found.others
    return found.kinds


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        ("KeyError: 'date' (job.py:14)", "KeyError: 'date' (job.py:20)"),
        ("ValueError: invalid literal: 'x{n}' (job.py:3)", "ValueError: too short (job.py:3)"),
        ("cannot read docs/{n}.txt", "killed by SIGSEGV (3 tries)"),
        ("exit status 1", "exit status 127"),
    ],
)
def test_one_different_error_is_a_kind_of_its_own(common, rare):
    assert [kind.count for kind in kinds(*[common] * 200, rare)] == [200, 1]


def test_a_rare_message_of_a_common_kind_is_among_its_examples():
    (kind,) = kinds(*["KeyError: 'date' (job.py:14)"] * 200, "KeyError: 'name' (job.py:14)")
    assert kind.messages_differ and "'name'" in kind.examples[-1].error


def test_errors_that_all_differ_do_not_hide_another_exception():
    errors = [f"ValueError: {'x' * length} (job.py:3)" for length in range(500)]
    found = kinds(*errors, "OSError: gone (job.py:9)")
    assert len(found) < 40 and "OSError: gone (job.py:9)" in [kind.example.error for kind in found]


def test_no_command_holds_all_the_failures(mr):
    many = 2500
    mr.write("job.py", "from mrtree import *\njob = Job(lambda it: [(1, 1 / int(it))], each='value')")
    mr("run", "job.py", 0, 1, "--name", "job", code=3)
    with closing(Database(str(mr.state / "job"))) as database:
        database.delete_prefix(records.FAILURES)
        for number in range(many):
            failure = Failure("/", "a", number + 1, f"ValueError: {number}", traceback="x" * 4000)
            database.put(records.numbered(records.FAILURES, 0, number), records.dump(failure))
        record = records.read_job(database)
        record.failures = many
        database.put(records.JOB, records.dump(record))
        database.commit()
    with StoredJob(mr.state / "job") as job:
        assert len(json.loads("".join(status.details_json(job)))["failures"]) == many
        readers = [
            lambda: str(status.job_lines(job, 80)),
            lambda: str(list(shard.shard_lines(job, "/", 80))),
            lambda: report.page(job),
            lambda: summary.incomplete(job.record, job.iter_failures(), Options(), None),
            lambda: f"{sum(part.count('ValueError') for part in status.details_json(job)):,} failures",
        ]
        for read in readers:
            tracemalloc.start()
            said, peak = read(), tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert "2,500 failures" in said and peak < many * 4000 / 3
