"""Runs pipelines in DocETL's YAML format.

The coordinator and each worker build their own plan, so building is quick, reads no dataset and calls no
model. Every mistake that a pipeline's text can show is raised then, with its line.

config      the file and its settings          compiler          from settings to a plan
datasets    where rows come from               scope             what operators share
retrieval   search and sampling                model_operators, data_operators   the operators
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from mrtree.llm import extras

if TYPE_CHECKING:
    from mrtree.options import Options
    from mrtree.plan.stage import Plan


def build(path: str, options: Options) -> Plan:
    """Return the plan of the pipeline in a YAML file."""
    extras.need("llm", "a pipeline")
    from mrtree.llm.pipeline.compiler import compile_pipeline
    from mrtree.llm.pipeline.config import load

    return compile_pipeline(*load(path), options)
