"""Every option of the commands that run a job, declared once, in the order of their help.

A name here is a field of `mrtree.options.Options`, unless the command takes it out first.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from mrtree.errors import MrtreeError


@dataclass(frozen=True)
class Option:
    spelling: str  # its flags, and then the name of its value if it takes one: "-o --output FILE"
    help: str
    repeats: bool = False

    @property
    def flags(self) -> list[str]:
        return [word for word in self.spelling.split() if word.startswith("-")]

    @property
    def metavar(self) -> str | None:
        last = self.spelling.split()[-1]
        return None if last.startswith("-") else last

    @property
    def name(self) -> str:
        return self.flags[-1].lstrip("-").replace("-", "_")


SECTIONS = {
    "Job": [
        Option("--set NAME=VALUE", "A parameter of the job. May be repeated.", repeats=True),
        Option("--each file|line|record|chunk|value", "What the mapper is called with."),
        Option("--encoding NAME", "Of the inputs. Default: UTF-8."),
        Option("--delimiter CHAR", "Between a table's cells, such as ';' or tab."),
    ],
    "Shell job, in place of JOB": [
        Option(
            "--map CMD",
            "Run once per item, with {} {.} {/} {//} {/.} {#} {%} as in GNU parallel. "
            "With no placeholder, the item is on stdin.",
        ),
        Option("--map-output PATTERN", "Keep each call's stdout, or its file {out}, under this name."),
        Option("--combine CMD", "Shrink each call's key<TAB>value lines, which it reads sorted."),
        Option("--reduce NAME|CMD", "A built-in reducer, or a command that reads all the sorted lines."),
        Option("--merge CMD", "Merge the files {in} to stdout or {out}, as a tree."),
    ],
    "Inputs": [
        Option("-m --manifest FILE", "One path a line, or CSV or JSON with a path column. - is stdin."),
        Option("-0 --null", "The manifest's paths are separated by NUL."),
        Option("--root DIR", "Where the manifest's relative paths start."),
        Option("--include GLOB", "Take only the files that match. May be repeated.", repeats=True),
        Option("--exclude GLOB", "Leave out the files that match. May be repeated.", repeats=True),
        Option("--hidden", "Walk hidden files and folders too."),
        Option("--allow-empty", "Succeed when there is no input."),
        Option("--limit N", "Try the first N inputs, and leave the full job alone."),
    ],
    "Output": [
        Option("-o --output FILE", "Written atomically, in the format of its extension. Default: stdout."),
        Option("--format NAME", "jsonl, json, csv, tsv, txt, md or pkl."),
        Option("--top N", "Only the N largest values."),
        Option("--allow-incomplete", "Write the output although inputs failed. The exit code stays 3."),
    ],
    "Failures": [
        Option("--retries N", "More tries after an exception or a time-out."),
        Option("--timeout TIME", "For one call, such as 30s or 5m."),
        Option("--memory SIZE", "For one worker, such as 400M or 2G. Past it, the input fails."),
        Option("--tolerate N|P%", "Skip so many failed calls, and still be complete."),
    ],
    "Workers": [
        Option("-j --workers N", "Default: the cores that this process may use."),
        Option("--concurrency N", "Calls in flight in the whole job, for mappers that wait."),
        Option("--rate N/TIME", "Calls started in the whole job, such as 10/s or 600/min."),
        Option("--engine local|inline|dask", "inline is this process, where breakpoint() works."),
        Option("--address URL", "Of the Dask scheduler."),
    ],
    "Tree": [
        Option("--fan-in N", "Most children of a shard. Default: 40."),
        Option("--leaf-size N", "Most items of a leaf. Default: by the inputs' count and size."),
        Option("--split-size SIZE", "Of the ranges that a large input is cut into."),
    ],
    "Reuse": [
        Option("--name ID", "The job's id. Default: made from the job and its inputs."),
        Option("--depends PATH", "Redo the work when this changes. May be repeated.", repeats=True),
        Option("--checksum", "Compare inputs by content, not by times."),
        Option("--fresh", "Reuse nothing."),
        Option("--keep-done", "The code has changed: keep what is done, and run the rest with the new code."),
        Option("--dry-run", "Print the tree, what would run and why. Run nothing."),
    ],
    "Model jobs": [
        Option("--model NAME", "A model of the server, or a .gguf file."),
        Option("--api-base URL", "An OpenAI-compatible server. Default: $OPENAI_BASE_URL."),
        Option("--context-tokens N", "The model's window. Default: asked of the server."),
        Option("--token-budget N", "Stop, resumable, before spending more in this run."),
    ],
    "Options": [
        Option("--progress tree|plain|json|none", "On stderr. Default: tree on a terminal, else plain."),
        Option("-q --quiet", "Print nothing on stderr unless the job fails."),
        Option("--state-dir DIR", "Where jobs are stored. Default: $MRTREE_STATE_DIR, or the user's own."),
    ],
}
OPTIONS = {option.name: option for section in SECTIONS.values() for option in section}


def takes(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options. Those that it does not name as parameters arrive in its `**given`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters.values()
        kept = [param for param in own if param.name not in names and param.kind != param.VAR_KEYWORD]
        command.__signature__ = inspect.Signature([*kept, *_parameters(names)])  # type: ignore[attr-defined]
        return command

    return decorate


def _parameters(names: tuple[str, ...]) -> Iterator[inspect.Parameter]:
    for heading, section in SECTIONS.items():
        for option in (option for option in section if option.name in names):
            kind = bool if not option.metavar else list[str] | None if option.repeats else str | None
            default = typer.Option(
                None if option.metavar else False,
                *option.flags,
                metavar=option.metavar,
                help=option.help,
                rich_help_panel=heading,
            )
            yield inspect.Parameter(
                option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
            )


def typed(given: Mapping[str, Any]) -> dict[str, Any]:
    """Only the options that were given, with whole numbers as `int`. `Options` refuses any that is not."""
    values = {name: value for name, value in given.items() if value or value == ""}
    for name, value in values.items():
        if OPTIONS[name].metavar == "N":
            with suppress(ValueError):
                values[name] = int(value)
    return values


def _job_ids(ctx: typer.Context, incomplete: str) -> list[str]:
    from mrtree.store import jobs

    with suppress(MrtreeError, OSError):
        folders = jobs.folders(jobs.state_folder(ctx.params.get("state_dir")))
        return [folder.name for folder in folders if folder.name.startswith(incomplete)]
    return []


def id_argument(metavar: str = "ID", help: str = "A job's id, or any unique prefix of it.") -> Any:
    return typer.Argument(metavar=metavar, help=help, autocompletion=_job_ids)


JobId = Annotated[str, id_argument()]
