"""The loader, which builds a job's plan from its spec. The coordinator and every worker each do so."""

from __future__ import annotations

import os
import pickle
import sys
from dataclasses import replace
from importlib import import_module
from typing import Any

from mrtree.deps import FileDependency, Revision, Value, Variable, modules
from mrtree.deps.versions import CHOSEN_JOB
from mrtree.errors import MrtreeError, UsageError
from mrtree.job import Job, compile_job
from mrtree.loader.parameters import call_with
from mrtree.options import Options
from mrtree.plan.stage import Dependency, JobSpec, LoadedJob, ModuleSources, Plan
from mrtree.worker.errors import explain

JOB_MODULE = "mrtree_job"  # stored values name their classes by it, so it must not change
# The ends of the variables that name a model's server. A worker must call the one that the cache keys name.
_SERVER_VARIABLES = "_API_BASE", "_BASE_URL", "AZURE_OPENAI_ENDPOINT"
_MODEL_OPTIONS = (
    "model",
    "api_base",
    "context_tokens",
    "token_budget",
    "price",
    "budget",
    "model_option",
    "reader",
)


def path_and_name(target: str) -> tuple[str, str]:
    """Split job.py:name into the file and the job's name in it, which is `job` if none is given."""
    path, _, name = target.rpartition(":")
    return (path, name) if path and name.isidentifier() and not os.path.isfile(target) else (target, "job")


def job_name(spec: JobSpec) -> str:
    if spec.kind in ("file", "pipeline"):
        path, name = path_and_name(spec.target)
        return os.path.splitext(os.path.basename(path))[0] if name == "job" else name
    return spec.target or spec.kind


def load(spec: JobSpec, options: Options, sources: ModuleSources | None = None) -> LoadedJob:
    """Build a job's plan. A worker passes the `sources` that the coordinator read."""
    in_worker = sources is not None
    sources = sources or {}
    if in_worker and sources:
        modules.Importer(sources).install()
    try:
        if spec.kind == "shell":
            plan, payload = _function("mrtree.shell:load")(spec.settings, options, spec.payload * in_worker)
            spec = replace(spec, payload=payload)
        else:
            plan = _build(spec, options, sources)
        plan = plan.given(options)
    except UsageError as error:
        if spec.kind == "file" and (cause := explain(error)).detail:  # the job file's own mistake
            raise MrtreeError(f"cannot load {job_name(spec)}: {cause.error.partition(': ')[2]}") from None
        raise
    except MrtreeError:
        raise
    except (Exception, SystemExit) as error:
        cause = explain(error)
        what = path_and_name(spec.target)[0] or "the job"
        raise MrtreeError(f"cannot load {what}: {cause.error}\n{cause.detail}".rstrip()) from None
    for name in () if plan.uses_model else _MODEL_OPTIONS:
        if getattr(options, name) not in (None, ()):
            raise UsageError(f"--{name.replace('_', '-')} is for model jobs, and this job calls no model")
    if options.map_output or options.prune or options.stream:
        from mrtree.worker.encode import with_map_output

        plan = with_map_output(plan, options)
    if not in_worker:
        modules.gather(sources, spec.modules)
        plan = _described(plan, spec, sources)
    return LoadedJob(spec, plan, dict(sources))


def _function(name: str) -> Any:
    """Return "module:function" of a kind of job. Each kind is imported only when it is used."""
    module, _, function = name.partition(":")
    return getattr(import_module(module), function)


def _described(plan: Plan, spec: JobSpec, sources: ModuleSources) -> Plan:
    """Return the plan with all that follows from its kind, so that nothing else needs to know the kind."""
    code: list[Dependency] = [
        Value("the job file" if name == JOB_MODULE else f"the module {name}", source)
        for name, (_, source) in sources.items()
    ]
    required, folder = list(plan.depends), ""
    match spec.kind:
        case "pickle":
            code.append(Value("the job", spec.version))
        case "builtin":
            number = getattr(sys.modules[f"mrtree.jobs.{spec.target}"], "REVISION", 1)
            code.append(Revision(f"{spec.target} job", number))
        case "pipeline":
            code.append(FileDependency("the pipeline file", spec.target))
            required.append(spec.target)
        case "shell":
            required.append(".")
    if spec.kind in ("file", "pipeline"):
        folder = os.path.dirname(path_and_name(spec.target)[0])
    first, parameters = plan.stages[0], {} if spec.kind == "shell" else spec.settings
    layout = first.reading.chosen()
    encoding, delimiter = layout.pop("encoding", None), layout.pop("delimiter", None)
    dependencies: list[Dependency] = [
        *(Value(f"the parameter {name}", value) for name, value in parameters.items()),
        *(FileDependency(f"the file {path}", path, folder) for path in plan.depends),
        *map(Variable, plan.env),
        Value("the reading options", (first.each, encoding, delimiter)),
        *([Value("the table options", list(layout.items()))] if layout else ()),
    ]
    # With --name, several jobs of one file may take turns in one store.
    if spec.kind == "file" and (name := path_and_name(spec.target)[1]) != "job":
        dependencies.append(Value(CHOSEN_JOB, name))
    return replace(
        plan,
        name=job_name(spec),
        code=tuple(code),
        dependencies=(*plan.dependencies, *dependencies),
        required_paths=tuple(required),
        sent_env=tuple(name for name in os.environ if plan.uses_model and name.endswith(_SERVER_VARIABLES)),
        from_python=spec.kind == "pickle",
        runs_commands=spec.kind == "shell",
    )


def make_importable(spec: JobSpec, sources: ModuleSources) -> None:
    """Let the job file be imported, as it must be to read values of a class that it defines."""
    if spec.kind == "file":
        path = path_and_name(spec.target)[0]
        if JOB_MODULE not in sources:
            with open(path, "rb") as file:
                sources[JOB_MODULE] = path, file.read()
        if (folder := os.path.dirname(os.path.realpath(path))) not in sys.path:
            sys.path.insert(0, folder)
        modules.Importer(sources).install()


def _build(spec: JobSpec, options: Options, sources: ModuleSources) -> Plan:
    found: Any
    match spec.kind:
        case "pipeline":
            found = _function("mrtree.llm.pipeline:build")(spec.target, options)
        case "pickle":
            found = pickle.loads(spec.payload)
            found = found if isinstance(found, Job) else found(options)
        case "builtin":
            module = import_module(f"mrtree.jobs.{spec.target}")
            found = getattr(module, "plan", module.job)
        case _:
            found = _from_file(spec, sources)
    if not isinstance(found, Job | Plan):
        extras = {"options": options} if spec.kind == "builtin" else {}
        found = call_with(found, spec.settings, extras, job_name(spec))
    elif spec.settings:
        raise UsageError(f"{job_name(spec)} has no parameters, so it takes no --set")
    if isinstance(found, Job):
        return compile_job(found, options)
    if not isinstance(found, Plan):
        raise MrtreeError(f"{job_name(spec)} must return a Job, not {type(found).__name__}")
    return found


def _from_file(spec: JobSpec, sources: ModuleSources) -> Any:
    path, name = path_and_name(spec.target)
    make_importable(spec, sources)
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
