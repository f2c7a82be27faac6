"""Summaries of a job's failures, made in one pass and in bounded memory: there can be millions."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from mrtree.plan.events import Failure
from mrtree.store.jobs import StoredJob

_LISTED = 20
_EXAMPLES = 8  # of one kind
_KINDS = 30  # by message; as many again by exception and line
_VARYING = re.compile(r"""'[^']*'|"[^"]*"|0x[0-9a-f]+|\d+""")
_CODE_LINE = re.compile(r"\([^()]+:\d+\)")  # as in "(job.py:14)"
_EXIT_CODE = re.compile(r"\b(?:exit|exited|status|code|HTTP)\D{0,12}\d+")


@dataclass
class FailureKind:
    """Failures whose errors differ only in numbers, quoted text or the input's name."""

    count: int = 0
    tolerated: int = 0
    messages_differ: bool = False
    examples: list[Failure] = field(default_factory=list)  # the first ones, preferring different messages

    @property
    def example(self) -> Failure:
        return self.examples[0]

    def add(self, failure: Failure) -> None:
        self.count += 1
        self.tolerated += failure.tolerated
        examples = self.examples
        self.messages_differ |= bool(examples) and failure.error != examples[0].error
        if len(examples) < _EXAMPLES:
            examples.append(failure)
        elif failure.error not in (errors := [it.error for it in examples]) and len(set(errors)) < _EXAMPLES:
            del examples[max(at for at, error in enumerate(errors) if error in errors[:at])]
            examples.append(failure)


@dataclass(frozen=True)
class GroupedFailures:
    total: int
    first: list[Failure]
    kinds: list[FailureKind]  # the commonest first, and those that were all tolerated last
    others: int  # failures of no kind in `kinds`, since there were too many kinds


def grouped(failures: Iterable[Failure]) -> GroupedFailures:
    """Group failures by kind, so that a rare error is not hidden behind a common one."""
    kinds: dict[tuple[str, ...], FailureKind] = {}
    first: list[Failure] = []
    total = others = 0
    for total, failure in enumerate(failures, 1):
        if total <= _LISTED:
            first.append(failure)
        name = failure.input or ""
        error = failure.error.replace(name, "") if len(name) > 3 else failure.error
        where = (*_CODE_LINE.findall(error), *_EXIT_CODE.findall(error))
        key = (_VARYING.sub("#", error), *where)
        if key not in kinds and len(kinds) >= _KINDS:  # the messages may quote their input without quotes
            key = (key[0].partition(":")[0], *where, "")
        if key in kinds or len(kinds) < 2 * _KINDS:
            kinds.setdefault(key, FailureKind()).add(failure)
        else:
            others += 1
    ordered = sorted(kinds.values(), key=lambda it: (it.tolerated == it.count, -it.count))
    return GroupedFailures(total, first, ordered, others)


def first_failures(job: StoredJob) -> list[Failure]:
    """Return the few failures to list, those that were not tolerated first. It stops reading early."""
    record = job.record
    wanted = min(record.failures - record.tolerated, _LISTED)
    found = list(islice((it for it in job.iter_failures() if not it.tolerated), wanted))
    wanted = min(record.tolerated, _LISTED - len(found))
    return found + list(islice((it for it in job.iter_failures() if it.tolerated), wanted))
