"""Shell jobs: builds the plan for `--map`, `--map-output`, `--combine`, `--reduce` and `--merge`.

placeholders  `{}` and the rest, and their variables     syntax        parses a command and rewrites it
dependencies  finds what a command names                 parsing       both of those, as plain data
command       runs one command                           mapping       one call of --map
streaming     key<TAB>value lines, as in Hadoop          merging       --merge, a combiner of whole files
sweeps        the combinations of `:::`                  process       a child process and its pipes
"""

from __future__ import annotations

import pickle
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from mrtree import formats, reducers
from mrtree.errors import UsageError
from mrtree.options import Options
from mrtree.plan.stage import Dependency, Plan, Stage
from mrtree.shell import merging, placeholders, streaming, sweeps
from mrtree.shell.command import Command, ParsedCommand, held
from mrtree.shell.mapping import Mapper
from mrtree.sources.names import NAME_PARTS


def load(settings: Mapping[str, str], options: Options, payload: bytes = b"") -> tuple[Plan, bytes]:
    """Return a shell job's plan, and its parsed commands as a payload for the workers.

    Given that payload, nothing is parsed or hashed again, and the plan lists no dependencies.
    """
    commands = _Commands(settings, pickle.loads(payload) if payload else {})
    plan = _plan(settings, options, commands)
    return plan, payload or pickle.dumps(commands.parsed)


class _Commands:
    """A job's commands by the name of their option. Each is parsed when first asked for."""

    def __init__(self, texts: Mapping[str, str], parsed: dict[str, ParsedCommand]) -> None:
        self._texts, self.parsed = dict(texts), parsed
        self._dependencies: dict[str, tuple[Dependency, ...]] = {}

    def get(self, name: str, allowed: Sequence[str] = (), sources: int = 0, default: str = "") -> Command:
        if name not in self.parsed:
            from mrtree.shell.parsing import parse

            text = self._texts.get(name, default)
            used = {match[0] for match in placeholders.pattern(sources).finditer(text)}
            if sources and not used - {"{out}"}:
                text = f"{text.rstrip()} {{}}"  # GNU parallel appends the words too
            self.parsed[name], self._dependencies[name] = parse(f"--{name}", text, allowed, sources)
        return Command(self.parsed[name])

    def dependencies(self, *names: str) -> tuple[Dependency, ...]:
        return tuple({it.label: it for name in names for it in self._dependencies.get(name, ())}.values())


def _plan(settings: Mapping[str, str], options: Options, commands: _Commands) -> Plan:
    sources = int(settings.get("sources", 0))
    mode = formats.mode("value" if sources else options.each or "file")
    _check(settings, options, mode)
    command = commands.get("map", _map_placeholders(mode, sources), sources) if "map" in settings else None
    pattern, suffix = settings.get("map_output"), merging.suffix_of(options.output)
    files = None
    if pattern:
        from mrtree.output.map_output import MapOutput

        files = MapOutput(pattern, mode.reads_files, sweeps.pattern_placeholders(sources))
    mapper = Mapper(command, files, suffix, sources, reads_lines="merge" not in settings)
    stage = Stage(
        "map",
        mode.name,
        mapper.whole,
        map_version=mapper.version,
        reduce_version="",
        dependencies=commands.dependencies("map"),
        numbered=bool(command and command.parsed.numbered) or "{#}" in (pattern or ""),
        value_stamp=partial(sweeps.file_stamps, lru_cache(4096)(shutil.which)) if sources else None,
        value_files=sweeps.words_of if sources else None,
        map_output=files,
    )
    plan = Plan(
        (stage,),
        shape="raw",
        one_id_for_all_inputs=bool(sources),
    )
    if "merge" in settings:
        merger = merging.Merger(commands.get("merge", ["{in}", "{out}"]), suffix, options.fan_in)
        stage = replace(
            stage,
            function=partial(merging.file_to_merge, mapper),
            reducer=merger.reducer,
            map_version=f"merge {mapper.version}",
            reduce_version=merger.version,
            reduce_dependencies=commands.dependencies("merge"),
            leaf_size=options.fan_in,
        )
        return replace(plan, stages=(stage,))
    if reducer := streaming.built_in(settings.get("reduce", "")):
        if "combine" in settings:
            raise UsageError(f"--reduce {settings['reduce']} combines by itself; leave --combine out")
        numbers = streaming.takes_numbers(settings["reduce"])
        stage = replace(
            stage,
            function=lambda item: streaming.decoded(mapper.output(item), numbers),
            reducer=reducer,
            map_version=f"{'numbers' if numbers else 'texts'} {mapper.version}",
            reduce_version=repr(reducer),
        )
        return replace(plan, stages=(stage,), shape="pairs")
    if "reduce" in settings or "combine" in settings:
        combine = commands.get("combine") if "combine" in settings else None
        return replace(plan, stages=_streaming_stages(stage, mapper, combine, commands))
    return plan


def _streaming_stages(
    stage: Stage, mapper: Mapper, combine: Command | None, commands: _Commands
) -> tuple[Stage, Stage]:
    """Return a stage that groups the mapper's lines by key, and one that pipes them all to --reduce."""
    reduce = commands.get("reduce", default="cat")
    first = replace(
        stage,
        function=lambda item: streaming.combined(streaming.pairs(mapper.output(item)), combine),
        reducer=reducers.collect,
        map_version=f"lines {mapper.version} {combine and combine.version}",
        dependencies=commands.dependencies("map", "combine"),
    )
    second = Stage(
        "reduce",
        "stream",
        lambda groups: [(None, held(streaming.reduced(groups, reduce)))],
        map_version=reduce.version,
        reduce_version="",
        dependencies=commands.dependencies("reduce"),
        adds_depth=False,
        fixed_policy=("tolerate",),  # skipping this one call would leave no answer
    )
    return first, second


def _map_placeholders(mode: formats.Mode, sources: int) -> list[str]:
    """Return the placeholders that --map may use. A chunk has no name, and a line has no number."""
    names = [] if mode.chunks else [*NAME_PARTS, *placeholders.positional(sources)]
    return [*names, *(["{#}"] if mode.one_call else []), "{%}", "{out}"]


def _check(settings: Mapping[str, str], options: Options, mode: formats.Mode) -> None:
    """Raise a `UsageError` for options that cannot go together."""
    for name, text in settings.items():
        if not text.strip():
            raise UsageError(f"--{name.replace('_', '-')} is empty")
    if "merge" in settings and ("reduce" in settings or "combine" in settings):
        raise UsageError("--merge joins whole files, so it cannot go with --reduce or --combine")
    if "map_output" in settings and "map" not in settings:
        raise UsageError("--map-output needs --map")
    if "sources" in settings:
        if "map" not in settings:
            raise UsageError("::: gives its words to a command, so it needs --map")
        if options.each not in (None, mode.name):
            raise UsageError(f"::: gives the command words, so it cannot go with --each {options.each}")
    if mode.records:
        raise UsageError("a command cannot be given a record; use --each chunk, which repeats the header")
    if options.batch:
        raise UsageError("--batch is for a Python mapper. To give a command many lines, use --each chunk")
    if not mode.whole_files and "map" not in settings:
        raise UsageError(f"--each {mode.name} needs --map")
    if "map_output" in settings and not mode.one_call:
        raise UsageError(f"--map-output names a file for each input, so it cannot go with --each {mode.name}")
    if mode.one_call and (options.encoding or options.delimiter):
        option = "--encoding" if options.encoding else "--delimiter"
        raise UsageError(f"a command gets each {mode.name} as it is, so {option} needs --each line or chunk")
