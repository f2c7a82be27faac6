"""From a recipe to a program. The coordinator and every worker each do this for themselves."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from mrtree import jobs
from mrtree.errors import MrtreeError, UsageError
from mrtree.inputs import code
from mrtree.job import Job, compile_job
from mrtree.loading.parameters import call_with
from mrtree.options import Options
from mrtree.planning.stages import Program, Recipe
from mrtree.tasks.blame import explain

JOB_MODULE = "mrtree_job"  # stored values name their classes by it, so it must not change
_MODEL_OPTIONS = ("model", "api_base", "context_tokens", "token_budget")


@dataclass(frozen=True)
class Loaded:
    recipe: Recipe
    program: Program
    sources: code.Sources = field(default_factory=dict)


def recipe_for(job: str, settings: Mapping[str, str]) -> Recipe:
    """`job` is as on the command line: job.py, job.py:name, pipeline.yaml, or a built-in job."""
    if job in jobs.NAMES and not os.path.isfile(job):
        return Recipe("builtin", job, settings)
    path, _ = _path_and_name(job)
    if not os.path.isfile(path):
        what = "is a folder" if os.path.isdir(path) else "does not exist"
        raise MrtreeError(
            f"the job file {path} {what}. JOB comes first, and is a .py or .yaml file, "
            f"or one of {', '.join(jobs.NAMES)}"
        )
    if not path.lower().endswith((".yaml", ".yml")):
        return Recipe("file", os.path.abspath(job), settings)
    if settings:
        raise UsageError("--set is for a job's parameters; a pipeline has none")
    return Recipe("pipeline", os.path.abspath(job))


def _path_and_name(target: str) -> tuple[str, str]:
    path, _, name = target.rpartition(":")
    return (path, name) if path and name.isidentifier() and not os.path.isfile(target) else (target, "job")


def job_name(recipe: Recipe) -> str:
    if recipe.kind in ("file", "pipeline"):
        path, name = _path_and_name(recipe.target)
        return os.path.splitext(os.path.basename(path))[0] if name == "job" else name
    return recipe.target or recipe.kind


def job_folder(recipe: Recipe) -> str | None:
    return os.path.dirname(_path_and_name(recipe.target)[0]) if recipe.kind in ("file", "pipeline") else None


def load(recipe: Recipe, options: Options, sources: code.Sources | None = None) -> Loaded:
    """A worker passes the `sources` that the coordinator read."""
    reading = sources is None
    sources = sources or {}
    if not reading and sources:
        code.Importer(sources).install()
    try:
        program = _build(recipe, options, sources).given(options)
    except UsageError as error:
        if recipe.kind == "file" and (cause := explain(error)).detail:  # the job file's own mistake
            raise MrtreeError(f"cannot load {job_name(recipe)}: {cause.error.partition(': ')[2]}") from None
        raise
    except MrtreeError:
        raise
    except (Exception, SystemExit) as error:
        cause = explain(error)
        what = _path_and_name(recipe.target)[0] or "the job"
        raise MrtreeError(f"cannot load {what}: {cause.error}\n{cause.detail}".rstrip()) from None
    if reading:
        code.gather(sources, recipe.modules)
    for name in () if program.uses_model else _MODEL_OPTIONS:
        if getattr(options, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} is for model jobs, and this job calls no model")
    return Loaded(recipe, program, dict(sources))


def make_importable(recipe: Recipe, sources: code.Sources) -> None:
    """Let the job file be imported, as it must be to read values of a class that it defines."""
    if recipe.kind == "file":
        path = _path_and_name(recipe.target)[0]
        if JOB_MODULE not in sources:
            with open(path, "rb") as file:
                sources[JOB_MODULE] = path, file.read()
        if (folder := os.path.dirname(os.path.realpath(path))) not in sys.path:
            sys.path.insert(0, folder)
        code.Importer(sources).install()


def _build(recipe: Recipe, options: Options, sources: code.Sources) -> Program:
    found: Any
    match recipe.kind:
        case "shell":
            from mrtree.shell import build as build_shell

            return build_shell(recipe.settings, options)
        case "pipeline":
            from mrtree.llm.pipeline import build as build_pipeline

            return build_pipeline(recipe.target, options)
        case "pickle":
            found = pickle.loads(recipe.payload)
            found = found if isinstance(found, Job) else found(options)
        case "builtin":
            found = import_module(f"mrtree.jobs.{recipe.target}").job
        case _:
            found = _from_file(recipe, sources)
    if not isinstance(found, Job | Program):
        extras = {"options": options} if recipe.kind == "builtin" else {}
        found = call_with(found, recipe.settings, extras, job_name(recipe))
    elif recipe.settings:
        raise UsageError(f"{job_name(recipe)} has no parameters, so it takes no --set")
    if isinstance(found, Job):
        return compile_job(found, options)
    if not isinstance(found, Program):
        raise MrtreeError(f"{job_name(recipe)} must return a Job, not {type(found).__name__}")
    return found


def _from_file(recipe: Recipe, sources: code.Sources) -> Any:
    path, name = _path_and_name(recipe.target)
    make_importable(recipe, sources)
    sys.modules.pop(JOB_MODULE, None)
    names = vars(import_module(JOB_MODULE))
    if name not in names:
        others = [f"{path}:{other}" for other, value in names.items() if isinstance(value, Job)]
        advice = (
            f"Did you mean {' or '.join(others)}?"
            if others
            else f"Add: {name} = Job(mapper=..., reducer=...)"
        )
        raise MrtreeError(f"{path} defines no {name!r}. {advice}")
    if not isinstance(names[name], Job) and not callable(names[name]):
        kind = type(names[name]).__name__
        raise MrtreeError(f"{name!r} in {path} must be a Job or a function that returns one, not {kind}")
    return names[name]
