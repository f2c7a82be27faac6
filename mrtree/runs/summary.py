"""A run's counts, and its last message if it went wrong: the cause, what was kept, and the next command."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mrtree.options import Options
from mrtree.plan.events import Failure
from mrtree.store.records import JobRecord
from mrtree.text import count, duration, printable, shorten

_LISTED = 10
_REMEDY = re.compile(r"\b(pass|give|see)\b.*")  # the part of an error that says what to do
# Options of `run` that an error may advise. `resume` takes none of them.
_RUN_OPTION = re.compile(
    r"--(?:encoding|set|exclude|members|sheet|header|no-header|names|quote|escape|comment|skip|delimiter|reader)\b"
)


class InputCounts(NamedTuple):
    """How far a job's inputs are. `done`, `failed` and `left` make `total`. `done` includes `reused`."""

    total: int
    done: int
    failed: int
    left: int
    reused: int


def counts(record: JobRecord) -> InputCounts:
    """Return the counts that the last message, `status` and the report all show."""
    left = max(record.inputs - record.inputs_done - record.inputs_failed, 0)
    return InputCounts(record.inputs, record.inputs_done, record.inputs_failed, left, record.inputs_reused)


def command(words: str, options: Options) -> str:
    """Return an mrtree command that finds the same store as this run."""
    import shlex

    return f"mrtree {words}" + (f" --state-dir {shlex.quote(options.state_dir)}" if options.state_dir else "")


def one_failure(failure: Failure) -> str:
    """Return a failure's place, error and traceback."""
    return f"{printable(failure.place)}: {printable(failure.error)}\n{failure.traceback}".rstrip()


def fail_fast(calls: int, first: Failure) -> str:
    """Return the message for a run that was stopped because all its first calls failed."""
    return (
        f"Stopped, since the first {calls:,} calls all failed the same way. The first was\n"
        f"{one_failure(first)}\n"
        "To go on regardless, pass --tolerate or --allow-incomplete."
    )


def one_chunk_hint(seconds: float) -> str:
    """Return the advice for a job with `each="chunk"` whose slow mapper left workers idle."""
    return (
        f"One chunk took {duration(seconds)}, and there were fewer chunks than workers. "
        'To use every core, pass a smaller --split-size, or use each="line" with batch=N.'
    )


@dataclass(eq=False, repr=False)
class _Untolerated:
    """What the last message says of the failures that were not tolerated. There can be millions."""

    total: int = 0
    first: list[Failure] = field(default_factory=list)
    traced: Failure | None = None
    has_lines: bool = False
    has_keys: bool = False
    places: int = 0  # keys or shards. The failures of one come together

    @classmethod
    def of(cls, failures: Iterable[Failure]) -> _Untolerated:
        found = cls()
        last_place: object = None
        for failure in failures:
            if failure.tolerated:
                continue
            found.total += 1
            if found.total <= _LISTED:
                found.first.append(failure)
            if not found.traced and failure.traceback:
                found.traced = failure
            found.has_lines |= bool(failure.line)
            found.has_keys |= failure.key is not None
            place = failure.key, failure.key is None and failure.shard
            found.places += place != last_place
            last_place = place
        return found


def incomplete(
    record: JobRecord, all_failures: Iterable[Failure], options: Options, output: str | None
) -> str:
    """Return the last message of a run that ended with failures. It reads them once."""
    failures = _Untolerated.of(all_failures)
    lines = [f"{_what_failed(record, failures)} {_what_was_written(options, output)}"]
    if record.from_python and not options.name:
        lines = [f"{count(failures.total, 'call')} failed. To keep the rest for the next try, pass a name."]
    rows = [(it.shard, shorten(printable(it.place), 200), printable(it.error)) for it in failures.first]
    widths = [min(max((len(row[column]) for row in rows), default=0), 48) for column in (0, 1)]
    lines += [f"  {shard:{widths[0]}}  {place:{widths[1]}}  {error}" for shard, place, error in rows]
    resumable = not options.limit and not record.from_python
    if failures.total > _LISTED:
        more = f"  and {failures.total - _LISTED:,} more"
        lines.append(f"{more}: {command(f'status {record.id}', options)}" if resumable else more)
    if (traced := failures.traced) and (not resumable or record.runs_commands):
        lines.append(traced.traceback)
    elif traced:
        lines.append(f"Tracebacks: {command(f'show {record.id} {traced.shard}', options)}")
    lines += _advice(record, failures)
    if resumable:
        which = "it" if failures.total == 1 else "them"
        lines.append(f"Retry {which}: {command(f'resume {record.id}', options)}")
    return "\n".join(lines)


def _advice(record: JobRecord, failures: _Untolerated) -> list[str]:
    """Return what to change, where retrying the same command cannot help."""
    remedies = (match[0] for it in failures.first if (match := _REMEDY.search(it.error)))
    remedies = (it for it in remedies if "--tolerate" not in it)
    if named := next(filter(None, map(_RUN_OPTION.findall, remedies)), None):
        if named == ["--members"] and record.options.get("members"):
            return ["An archive inside an archive is not opened. Unpack the outer one, or use --exclude."]
        example = " (for Excel, often cp1252)" * (named == ["--encoding"])
        options = " or ".join(dict.fromkeys(named))
        return [f"Add {options}{example} to the `mrtree run` command, and run that again."]
    if failures.has_lines:
        return [f"To skip bad lines, pass --tolerate {failures.total} or more, or a share such as 1%."]
    if record.uses_model and record.inputs_failed and record.inputs_done:
        return [f"To go on without what failed, pass --tolerate {failures.total}."]
    return []


def _what_failed(record: JobRecord, failures: _Untolerated) -> str:
    inputs = counts(record)
    total = count(inputs.total, "input")
    if not inputs.failed:
        noun = "key" if failures.has_keys else "shard"
        return f"{count(failures.places, noun)} failed; the work on all {total} is saved."
    if failures.has_lines:
        return f"{count(failures.total, 'failure')} in {inputs.failed:,} of {total}; the rest is saved."
    saved = "; the other is saved" if inputs.done == 1 else f"; the other {inputs.done:,} are saved"
    return f"{inputs.failed:,} of {total} failed{saved if inputs.done else ''}."


def _what_was_written(options: Options, output: str | None) -> str:
    if options.stream:
        return "The output is incomplete."
    if not options.allow_incomplete:
        return f"{printable(output)} was not written." if output else "There is no output."
    if output:
        missing = printable(missing_file(output))
        return f"{printable(output)} is incomplete, and {missing} lists what it lacks."
    return "The output is incomplete."


def missing_file(output: str) -> str:
    """Return the name of the file that lists what an incomplete output lacks."""
    return f"{output}.missing.json"


def stopped(why: str, record: JobRecord, options: Options) -> str:
    """Return the last message of a run that a signal ended, or an error that is no input's fault."""
    if options.limit or record.from_python:
        return why
    inputs = counts(record)
    total = count(inputs.total, "input") + " found so far" * (not record.listed)
    saved = f"{inputs.done:,} of {total} are saved. " if inputs.done else ""
    if inputs.done and inputs.done == inputs.total and record.listed:  # what is left comes after the map
        saved = "The work so far is saved. "
    return f"{why}\n{saved}Go on: {command(f'resume {record.id}', options)}"
