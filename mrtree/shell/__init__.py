"""Shell jobs: `--map`, `--map-output`, `--combine`, `--reduce` and `--merge`, as stages like any others.

syntax     a command's quotes and placeholders      scripts    the files that go into its fingerprint
running    one command in bash                      mapping    one call of --map
streaming  key<TAB>value lines, as in Hadoop        keeping    --map-output
merging    --merge, as a combiner of whole files
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from mrtree import reducers
from mrtree.errors import UsageError
from mrtree.options import Options
from mrtree.plan.stage import Plan, Stage
from mrtree.shell import merging, streaming
from mrtree.shell.mapping import Mapper
from mrtree.shell.running import Command, held


def build(settings: Mapping[str, str], options: Options) -> Plan:
    _check(settings, options)
    each = options.each or "file"
    suffix = merging.suffix_of(options.output)
    mapper = Mapper(settings.get("map"), settings.get("map_output"), each, suffix)
    stage = Stage(
        "map",
        each,
        mapper.whole,
        map_version=mapper.version,
        reduce_version="",
        numbered=mapper.numbered,
        redo=mapper.kept.is_stale if mapper.kept else None,
    )
    plan = Plan((stage,), shape="raw", own_outputs=mapper.kept.own_outputs if mapper.kept else None)
    if "merge" in settings:
        merge = merging.Merger(settings["merge"], suffix, options.fan_in)
        stage = replace(
            stage,
            function=partial(merging.file_to_merge, mapper),
            reducer=merge.reducer,
            map_version=f"merge {mapper.version}",
            reduce_version=merge.version,
            leaf_size=options.fan_in,
        )
        return replace(plan, stages=(stage,))
    if reducer := streaming.built_in(settings.get("reduce", "")):
        if "combine" in settings:
            raise UsageError(f"--reduce {settings['reduce']} combines by itself; leave --combine out")
        numbers = streaming.takes_numbers(reducer)
        stage = replace(
            stage,
            function=lambda item: streaming.decoded(mapper.output(item), numbers),
            reducer=reducer,
            map_version=f"{'numbers' if numbers else 'texts'} {mapper.version}",
            reduce_version=repr(reducer),
        )
        return replace(plan, stages=(stage,), shape="pairs")
    if "reduce" in settings or "combine" in settings:
        return replace(plan, stages=_streaming(stage, mapper, settings))
    return plan


def _streaming(stage: Stage, mapper: Mapper, settings: Mapping[str, str]) -> tuple[Stage, Stage]:
    combine = Command("--combine", settings["combine"]) if "combine" in settings else None
    reduce = Command("--reduce", settings.get("reduce", "cat"))
    first = replace(
        stage,
        function=lambda item: streaming.combined(streaming.pairs(mapper.output(item)), combine),
        reducer=reducers.collect,
        map_version=f"lines {mapper.version} {combine and combine.version}",
    )
    second = Stage(
        "reduce",
        "stream",
        lambda groups: [(None, held(streaming.reduced(groups, reduce)))],
        map_version=reduce.version,
        reduce_version="",
        adds_depth=False,
        keeps=("tolerate",),  # skipping this one call would leave no answer
    )
    return first, second


def _check(settings: Mapping[str, str], options: Options) -> None:
    each = options.each or "file"
    for name, text in settings.items():
        if not text.strip():
            raise UsageError(f"--{name.replace('_', '-')} is empty")
    if "merge" in settings and ("reduce" in settings or "combine" in settings):
        raise UsageError("--merge joins whole files, so it cannot go with --reduce or --combine")
    if "map_output" in settings and "map" not in settings:
        raise UsageError("--map-output needs --map")
    if each == "record":
        raise UsageError("a command cannot be given a record; use --each chunk, which repeats the header")
    if each != "file" and "map" not in settings:
        raise UsageError(f"--each {each} needs --map")
    if each in ("file", "value") and (options.encoding or options.delimiter):
        option = "--encoding" if options.encoding else "--delimiter"
        raise UsageError(f"a command gets each {each} as it is, so {option} needs --each line or chunk")
