"""The words for a run that did not end well: the input, the cause, what was kept, and the next command."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mrtree.options import Options
from mrtree.plan.events import Failure
from mrtree.store.records import JobRecord
from mrtree.text import count, printable, shorten

_LISTED = 10
_RUN_OPTION = re.compile(r"--(?:encoding|set|exclude)\b")  # `resume` takes none of these


def command(words: str, options: Options) -> str:
    """A command that finds the same store."""
    import shlex

    return f"mrtree {words}" + (f" --state-dir {shlex.quote(options.state_dir)}" if options.state_dir else "")


def one_failure(failure: Failure) -> str:
    return f"{printable(failure.place)}: {printable(failure.error)}\n{failure.traceback}".rstrip()


def hopeless(calls: int, first: Failure) -> str:
    return (
        f"Stopped, since the first {calls:,} calls all failed the same way. The first was\n"
        f"{one_failure(first)}\n"
        "To go on regardless, pass --tolerate or --allow-incomplete."
    )


def incomplete(
    record: JobRecord, all_failures: Sequence[Failure], options: Options, output: str | None
) -> str:
    failures = [failure for failure in all_failures if not failure.tolerated]
    lines = [f"{_what_failed(record, failures)} {_what_was_written(options, output)}"]
    if record.kind == "pickle" and not options.name:
        lines = [f"{count(len(failures), 'call')} failed. To keep the rest for the next try, pass a name."]
    rows = [(it.shard, shorten(printable(it.place), 200), printable(it.error)) for it in failures[:_LISTED]]
    widths = [min(max(len(row[column]) for row in rows), 48) for column in (0, 1)]
    lines += [f"  {shard:{widths[0]}}  {place:{widths[1]}}  {error}" for shard, place, error in rows]
    stored = not options.limit and record.kind != "pickle"
    if len(failures) > _LISTED:
        more = f"  and {len(failures) - _LISTED:,} more"
        lines.append(f"{more}: {command(f'status {record.id}', options)}" if stored else more)
    traced = next((failure for failure in failures if failure.traceback), None)
    if traced and (not stored or record.kind == "shell"):
        lines.append(traced.traceback)
    elif traced:
        lines.append(f"Tracebacks: {command(f'show {record.id} {traced.shard}', options)}")
    lines += _advice(record, failures)
    if stored:
        lines.append(
            f"Retry {'it' if len(failures) == 1 else 'them'}: {command(f'resume {record.id}', options)}"
        )
    return "\n".join(lines)


def _advice(record: JobRecord, failures: Sequence[Failure]) -> list[str]:
    """What to do where trying again as it is cannot help."""
    named = (it for failure in failures[:_LISTED] for it in _RUN_OPTION.findall(failure.error))
    if option := next(named, None):
        example = " (for Excel, often cp1252)" * (option == "--encoding")
        return [f"Add {option}{example} to the `mrtree run` command, and run that again."]
    if any(failure.line for failure in failures):
        return [f"To skip bad lines, pass --tolerate {len(failures)} or more, or a share such as 1%."]
    if record.uses_model and record.inputs_failed and record.inputs_done:
        return [f"To go on without what failed, pass --tolerate {len(failures)}."]
    return []


def _what_failed(record: JobRecord, failures: Sequence[Failure]) -> str:
    inputs = count(record.inputs, "input")
    if not record.inputs_failed:
        keys = len({(failure.key, failure.key is None and failure.shard) for failure in failures})
        noun = "key" if any(failure.key is not None for failure in failures) else "shard"
        return f"{count(keys, noun)} failed; the work on all {inputs} is saved."
    if any(failure.line for failure in failures):
        return (
            f"{count(len(failures), 'failure')} in {record.inputs_failed:,} of {inputs}; the rest is saved."
        )
    others = record.inputs - record.inputs_failed
    saved = (
        "" if not others else "; the other is saved" if others == 1 else f"; the other {others:,} are saved"
    )
    return f"{record.inputs_failed:,} of {inputs} failed{saved}."


def _what_was_written(options: Options, output: str | None) -> str:
    if not options.allow_incomplete:
        return f"{printable(output)} was not written." if output else "There is no output."
    if output:
        return (
            f"{printable(output)} is incomplete, and {printable(missing_file(output))} lists what it lacks."
        )
    return "The output is incomplete."


def missing_file(output: str) -> str:
    return f"{output}.missing.json"


def stopped(why: str, record: JobRecord, options: Options) -> str:
    """For an interrupt, or an error that is no input's fault."""
    if options.limit or record.kind == "pickle":
        return why
    saved = (
        f"{record.inputs_done:,} of {count(record.inputs, 'input')} are saved. " if record.inputs_done else ""
    )
    return f"{why}\n{saved}Go on: {command(f'resume {record.id}', options)}"
