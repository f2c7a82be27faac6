"""Finds the job that the JOB argument of a command names."""

import os
from collections.abc import Mapping

from mrtree.errors import MrtreeError, UsageError
from mrtree.jobs import NAMES
from mrtree.loader import path_and_name
from mrtree.plan.stage import JobSpec


def spec_for(job: str, settings: Mapping[str, str]) -> JobSpec:
    """Return the spec of job.py, job.py:name, pipeline.yaml, or a built-in job."""
    if job in NAMES and not os.path.isfile(job):
        return JobSpec("builtin", job, settings)
    path, _ = path_and_name(job)
    if not os.path.isfile(path):
        what = "is a folder" if os.path.isdir(path) else "does not exist"
        raise MrtreeError(
            f"the job file {path} {what}. JOB comes first, and is a .py or .yaml file, "
            f"or one of {', '.join(NAMES)}"
        )
    if not path.lower().endswith((".yaml", ".yml")):
        return JobSpec("file", os.path.abspath(job), settings)
    if settings:
        raise UsageError("--set is for a job's parameters; a pipeline has none")
    return JobSpec("pipeline", os.path.abspath(job))
