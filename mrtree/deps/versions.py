"""A job's id, and the version of each stage's code: a hash of all its dependencies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from mrtree.deps.hashing import cache_key
from mrtree.deps.keys import CodeVersion
from mrtree.options import Options
from mrtree.plan.stage import Dependency, JobSpec, Plan

Digests = Mapping[str, str]  # a dependency's label -> its digest in hex

CHOSEN_JOB = "the choice of job from the file"  # a dependency's label


def job_id(spec: JobSpec, plan: Plan, sources: Sequence[str], options: Options) -> str:
    """Return the name of a job's store: --name, or else a hash of the job and of where its inputs are."""
    if options.name:
        return options.name
    filters = options.include, options.exclude, options.hidden, *["members"] * plan.members
    sources = () if plan.one_id_for_all_inputs else sources
    digest = cache_key(spec.kind, spec.target, sorted(spec.settings.items()), filters, sources)
    name = re.sub(r"[^A-Za-z0-9_]+", "-", plan.name).strip("-")[:40] or "job"
    return f"{name}-{digest.hex()[:6]}"


def all_dependencies(plan: Plan) -> dict[str, Dependency]:
    """Return every dependency other than the inputs, by label."""
    of_stages = (it for stage in plan.stages for it in (*stage.dependencies, *stage.reduce_dependencies))
    return {it.label: it for it in (*of_stages, *plan.code, *plan.dependencies)}


def digests(plan: Plan) -> dict[str, str]:
    """Return {label: hash} for every dependency other than the inputs."""
    return {label: it.digest().hex() for label, it in sorted(all_dependencies(plan).items())}


def changes(before: Digests, now: Digests) -> list[str]:
    """Return the labels of the dependencies that differ."""
    return [label for label in {**now, **before} if before.get(label) != now.get(label)]


def labelled(dependencies: Iterable[Dependency], found: Digests) -> list[tuple[str, str]]:
    return sorted({it.label: found[it.label] for it in dependencies}.items())


def code_versions(
    plan: Plan, options: Options, found: Digests, generation: str, chunk_size: int | None
) -> list[CodeVersion]:
    """Return the version of each stage. `chunk_size` is the split size, where results depend on it."""
    code, common = labelled(plan.code, found), labelled(plan.dependencies, found)
    return [
        CodeVersion(
            cache_key(
                *(generation, index, stage.each, chunk_size, stage.batch, stage.records),
                *(common, labelled(stage.dependencies, found)),
                code if stage.map_version is None else stage.map_version,
                (options.model, options.context_tokens) if stage.costly else None,
                stage.map_output and stage.map_output.pattern,
            ),
            cache_key(
                code if stage.reduce_version is None else stage.reduce_version,
                labelled(stage.reduce_dependencies, found),
            ),
        )
        for index, stage in enumerate(plan.stages)
    ]


def accepted_versions(current: CodeVersion, saved: Sequence[CodeVersion]) -> list[CodeVersion]:
    """Return the versions whose results a stage accepts under --keep-done.

    The first is the code that runs. The second is for new work that mixes its results with older code's.
    """
    if not saved or saved[0] == current:
        return list(saved) or [current]
    return [current, CodeVersion(cache_key(current.map, list(map(tuple, saved))), current.reduce), *saved]
