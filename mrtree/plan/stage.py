"""What every kind of job compiles to: a chain of stages.

A stage has a source (`each`), a function, and an order: by key if it has a `reducer`, else that of its
input. The first stage reads the manifest, and each later one the result of the stage before it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from mrtree import text
from mrtree.errors import UsageError

if TYPE_CHECKING:
    from mrtree.blocks.folds import Fold
    from mrtree.options import Options
    from mrtree.reducers import Reducer

LookUp = Callable[[bytes], bytes | None]  # what a call gave to `services.remember`


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(it) or inspect.isasyncgenfunction(it)
        for it in (function, type(function).__call__)
    )


@dataclass(frozen=True)
class Reading:
    encoding: str | None = None  # None is UTF-8, with or without a BOM
    delimiter: str | None = None


@dataclass(frozen=True)
class Policy:
    """How a stage's calls are made. No fingerprint depends on it."""

    retries: int = 0
    timeout: float | None = None
    concurrency: int | None = None
    rate: float | None = None  # calls a second
    tolerate: text.Tolerance = field(default_factory=text.Tolerance)

    def given(self, fields: Any) -> Policy:
        """This policy, with whatever a `Job` or `Options` sets."""
        return Policy(
            self.retries if fields.retries is None else fields.retries,
            fields.timeout or self.timeout,
            fields.concurrency or self.concurrency,
            self.rate if fields.rate is None else text.parse_rate(fields.rate),
            self.tolerate if fields.tolerate is None else text.parse_tolerance(fields.tolerate),
        )


@dataclass(frozen=True)
class Stage:
    """`function` returns or yields pairs. What it is called with depends on `each`:

    file, line, record, chunk, value   one argument, read from the manifest's inputs
    object   one of the objects that a library call was given
    pair     `(key, value)`, a row of the stage before
    group    the same, where that stage has `reducers.collect`. The values come as a list or, if they are
             many, as a `blocks.held.Values`, which has a length and reads from the store as it is iterated
    stream   one call, with an iterator over all the `(key, values)` of such a stage
    """

    name: str
    each: str
    function: Callable[..., Any]
    reducer: Reducer[Any, Any, Any] | None = None
    policy: Policy = field(default_factory=Policy)
    reading: Reading = field(default_factory=Reading)
    setup: Callable[..., Any] | None = None
    shared: Callable[[], Any] | None = None
    # What stands in for the program's source code in the fingerprints of `function`'s results, and in
    # those of `reducer`'s. None means the source code itself.
    map_version: str | None = None
    reduce_version: str | None = None
    adds_depth: bool = True  # False where the stage only finishes the one before it, as a reducer does
    costly: bool = False  # store every call by itself, however quick it was
    numbered: bool = False  # results depend on the item's number, so that is in its fingerprint
    redo: Callable[[str, int, LookUp], bool] | None = None  # must this (name, number) be mapped again?
    leaf_size: int | None = None  # in place of the default
    keeps: tuple[str, ...] = ()  # fields of `policy` that no option overrides

    @property
    def fold(self) -> Fold | None:
        return self.reducer._fold if self.reducer else None

    @property
    def waits(self) -> bool:
        """Whether a worker makes many calls at once."""
        return bool(self.policy.concurrency) or is_async(self.function)


# How the rows of a result are written. "pairs": key and value. "records": the values alone, each a dict.
# "raw": the values joined, each a `str`, `bytes` or `blocks.held.Blob`.
Shape = Literal["pairs", "records", "raw"]


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    shape: Shape = "pairs"
    key_names: tuple[str, ...] = ()
    max_workers: int | None = None
    depends: tuple[str, ...] = ()  # files and folders whose content is in every fingerprint
    env: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()  # of a program that names its own
    output: str | None = None  # likewise; -o wins
    notices: tuple[str, ...] = ()
    uses_model: bool = False  # else the model options are refused
    # Raises if the run could only fail, as without an API key. Called once, before any work.
    check: Callable[[], None] | None = None
    # From the names of a manifest, the places of those that are the job's own outputs, and so no inputs.
    own_outputs: Callable[[Sequence[str]], set[int]] | None = None
    # Lines for --dry-run, from the arguments that the first stage would be called with.
    estimate: Callable[[Iterator[Any]], Iterable[str]] | None = None
    # The depth to report in place of the trees', from the rows of the result.
    depth: Callable[[Iterator[tuple[Any, Any]]], int] | None = None

    def given(self, options: Options) -> Plan:
        """This program, with the options that override its own settings."""

        def overridden(stage: Stage) -> Stage:
            kept: dict[str, Any] = dict.fromkeys(stage.keeps)
            return replace(stage, policy=stage.policy.given(replace(options, **kept)))

        first, *rest = map(overridden, self.stages)
        reading = Reading(
            options.encoding or first.reading.encoding, options.delimiter or first.reading.delimiter
        )
        first = replace(first, each=options.each or first.each, reading=reading)
        if options.split_size and first.each not in ("line", "record", "chunk"):
            raise UsageError(
                f"--split-size is for lines, records and chunks; this job maps each {first.each}"
            )
        return replace(self, stages=(first, *rest), depends=self.depends + options.depends)


@dataclass(frozen=True)
class JobSpec:
    """How to build a program. Every process builds its own, so no function ever crosses a pipe.

    kind       target                                   settings
    file       an absolute path, or path:name           the --set values
    builtin    its name                                 the --set values
    pipeline   the absolute path of a YAML file
    shell                                               map, map_output, combine, reduce, merge
    pickle     a name for the job

    A pickle's `payload` is a `Job`, or a function from `Options` to a `Program`. It may refer to `modules`,
    and `version` stands for it in fingerprints.
    """

    kind: str
    target: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)
    payload: bytes = b""
    modules: tuple[str, ...] = ()
    version: bytes = b""
